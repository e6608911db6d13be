"""Strings and other static values in results, and tensors in the static part of a pytree."""

import collections
import copy
import dataclasses
import enum
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import Counted, assert_close, normal, tensor
from torch.utils import _pytree as torch_pytree

from torch2jax import check, torch2jax, wrap_module

X = normal(0, 3)


class Phase(enum.Enum):
    SOLID, LIQUID = 1, 2


@dataclasses.dataclass
class Reading:
    energy: torch.Tensor
    unit: str
    phase: Phase


STATICS = {
    "str": lambda: "eV",
    "bytes": lambda: b"eV",
    "enum": lambda: Phase.LIQUID,
    "dtype": lambda: torch.float32,
    "device": lambda: torch.device("cpu"),
    "class": lambda: np.float32,
    "set": lambda: {"a", "b"},
    "strings": lambda: ["a", ("b", Phase.SOLID)],
    "namespace": lambda: types.SimpleNamespace(order=2),
}
HOLDERS = {
    "dict": lambda energy, static: {0: energy, 1: static},
    "tuple": lambda energy, static: (energy, static),
    "list": lambda energy, static: [energy, static],
}
TRANSFORMS = {
    "eager": lambda f: f(X),
    "jit": lambda f: jax.jit(f)(X),
    "grad": lambda f: jax.jit(jax.grad(lambda x: (f(x)[0], f(x)), has_aux=True))(X)[1],
    "jvp": lambda f: jax.jvp(f, [X], [X])[0],
    "vmap": lambda f: jax.tree.map(lambda y: y[0], jax.jit(jax.vmap(f))(jnp.stack([X, -X]))),
    "scan": lambda f: jax.tree.map(lambda y: y[0], jax.lax.map(f, jnp.stack([X, -X]))),
    "cond": lambda f: jax.lax.cond(True, f, lambda x: f(-x), X),
    "checkpoint": lambda f: jax.vjp(jax.checkpoint(f), X)[0],
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("static", STATICS)
def test_a_static_value_comes_back(static, holder, jit):
    f = jit(torch2jax(lambda x: HOLDERS[holder](x.sum(), STATICS[static]())))
    for scale in (1, 2, 3):
        out = f(scale * X)
        assert isinstance(out, type(HOLDERS[holder](0, 0))) and out[1] == STATICS[static]()
        assert_close(jax.tree.leaves(out), [scale * X.sum()])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_transformation_returns_static_values(transform):
    def f(x):
        return x.sin().sum(), "eV", Phase.SOLID, Reading(x * 2, "K", Phase.LIQUID)

    energy, unit, phase, reading = TRANSFORMS[transform](torch2jax(f))
    assert (unit, reading.unit) == ("eV", "K") and isinstance(unit, str)
    assert phase is Phase.SOLID and reading.phase is Phase.LIQUID
    assert_close([energy, reading.energy], [np.sin(X).sum(), 2 * X])


def test_a_result_with_static_values_is_an_argument_and_a_carry():
    start = torch2jax(lambda x: {"x": x, "unit": "m", "dtype": x.dtype})
    step = torch2jax(lambda s: {**s, "x": (s["x"] * len(s["unit"] + "m")).to(s["dtype"])})
    out = jax.lax.fori_loop(0, 3, lambda _, state: step(state), start(X))
    assert_close(out["x"], 8 * X)
    for again in (pickle.loads(pickle.dumps(out)), copy.deepcopy(out)):
        assert again["unit"] == "m" and again["dtype"] is torch.float32
    assert b"torch2jax._" not in pickle.dumps([out, torch2jax(lambda x: (x, x.dtype))(X)])


def test_a_module_returns_static_values():
    net = torch.nn.Linear(3, 1)
    net.register_forward_hook(lambda module, args, y: {"y": y, "modality": "text"})
    apply, params, state = wrap_module(net)
    out = jax.jit(apply)(params, state, X)[0]
    assert out["modality"] == "text"
    assert_close(out["y"], net(tensor(X))["y"])
    assert check(apply, params, state, X)


@pytest.mark.parametrize("values", [("up", "down"), (Phase.SOLID, Phase.LIQUID)])
def test_a_static_value_may_change_only_outside_jit(values):
    f = torch2jax(lambda x: {"x": x, "sign": values[int(x < 0)]})
    assert [f(jnp.array(x))["sign"] for x in (1.0, -1.0, 2.0)] == [*values, values[0]]
    compiled = jax.jit(f)
    assert compiled(jnp.array(1.0))["sign"] == values[0]
    with pytest.raises(Exception, match=r"output\['sign'\] has the value .*when it was traced"):
        jax.block_until_ready(compiled(jnp.array(-1.0)))


def test_an_ordered_dict_with_a_static_value_keeps_its_order(jit):
    out = jit(torch2jax(lambda x: collections.OrderedDict(x=x, dtype=x.dtype)))(X)
    assert list(out) == ["x", "dtype"] and out["dtype"] is torch.float32


def test_a_result_of_nothing_but_static_values_is_refused(jit):
    with pytest.raises(RuntimeError, match="returns output = 'up', but no tensor or number"):
        jit(torch2jax(lambda x: "up" if x > 0 else "down"))(jnp.ones(()))


def test_output_shapes_may_declare_static_values(jit):
    shapes = {"x": jax.ShapeDtypeStruct((3,), "float32"), "unit": "eV", "phase": Phase.SOLID}
    f = lambda x, unit: {"x": x, "unit": unit, "phase": Phase.SOLID}
    f = jit(torch2jax(f, output_shapes=shapes), static_argnums=1)
    assert f(X, "eV")["unit"] == "eV" and f(X, "eV")["phase"] is Phase.SOLID
    with pytest.raises(RuntimeError, match="'J', but output_shapes declares the value 'eV'"):
        jax.block_until_ready(f(X, "J"))


@pytest.mark.parametrize(
    "hide", [lambda x: lambda: x, lambda x: iter([x]), lambda x: {1: x}.values()]
)
@pytest.mark.filterwarnings("ignore:Python iterable type")
def test_what_holds_a_tensor_is_never_static(hide):
    with pytest.raises(RuntimeError, match="output is of type"):
        torch2jax(hide)(X)


class Graph:
    def __init__(self, x, edges):
        self.x, self.edges = x, edges


class TorchGraph(Graph):
    pass


jax.tree_util.register_pytree_node(
    Graph, lambda g: ([g.x], {"edges": g.edges}), lambda aux, x: Graph(*x, **aux)
)
torch_pytree.register_pytree_node(
    TorchGraph, lambda g: ([g.x], [g.edges]), lambda x, context: TorchGraph(*x, *context)
)


@pytest.mark.parametrize("array", [torch.tensor, np.array])
@pytest.mark.parametrize("kind", [Graph, TorchGraph])
def test_the_static_part_of_a_pytree_may_hold_indices(kind, array, jit):
    gather = Counted(lambda g: kind(g.x[g.edges] ** 2, g.edges[[1, 0]]))
    f = torch2jax(gather)
    for edges in ([0, 1], [2, 2], [1, 0, 2], [0, 1]):
        out = f(kind(X, array(edges)))
        assert out.edges.tolist() == edges[1::-1]
        assert_close(out.x, X[np.array(edges)] ** 2)
        slope = jit(jax.grad(lambda x, e=edges: f(kind(x, array(e))).x.sum()))(X)
        assert_close(slope, 2 * X * np.bincount(edges, minlength=3))
    assert gather.calls_in(lambda: f(kind(X, array([2, 2]))).x) == 1  # Equal ones share a trace.
