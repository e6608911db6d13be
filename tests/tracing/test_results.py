"""Results with named fields, and Python numbers among results."""

import collections
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import ShapeDtypeStruct
from support import assert_close, normal

from torch2jax import Record, check, torch2jax

NAMES = ["values", "keys", "items", "get", "copy", "pop", "update", "to_tuple", "tree_unflatten"]


@dataclasses.dataclass
class Moments:
    mean: torch.Tensor
    square: torch.Tensor

    @property
    def variance(self):
        return self.square - self.mean**2


@pytest.mark.parametrize("kind", ["dataclass", "mapping"])
def test_a_field_may_have_the_name_of_a_dict_method(kind, jit):
    make = dataclasses.make_dataclass("Out", NAMES) if kind == "dataclass" else collections.UserDict
    f = torch2jax(lambda x: make(**{name: x * i for i, name in enumerate(NAMES)}))
    out = jit(f)(jnp.ones(()))
    for result in (out, jax.tree.map(lambda x: x, out), pickle.loads(pickle.dumps(out))):
        for index, name in enumerate(NAMES):
            assert getattr(result, name) == result[name] == result[index] == index
    assert list(dict(out)) == NAMES
    assert jit(jax.grad(lambda x: f(x).items))(jnp.ones(())) == 2
    assert torch2jax(lambda out: out.values + out.get)(out) == 3


def test_a_record_has_the_properties_of_its_class(jit):
    out = jit(torch2jax(lambda x: Moments(x.mean(), (x * x).mean())))(jnp.array([1.0, 3.0]))
    assert isinstance(out, Record) and list(out.keys()) == ["mean", "square"]
    assert out.variance == pickle.loads(pickle.dumps(out)).variance == 1
    with pytest.raises(AttributeError, match="no field 'median'"):
        _ = out.median


def test_a_pickled_result_names_no_private_module():
    def f(x):
        @dataclasses.dataclass
        class Local(Moments):
            pass

        return Local(x.max(0), x)

    out = torch2jax(f)(jnp.arange(3.0))
    data = pickle.dumps(out)
    assert b"torch2jax" in data and b"torch2jax._" not in data
    assert pickle.loads(data).mean.indices == 2


def metrics(x):
    top = x.max().item()
    return {
        "loss": (x * x).sum(),
        "float": top,
        "int": int(x.argmax()),
        "bool": top > 1,
        "complex": top * 1j,
        "numpy": np.float16(top),
        "shape": x.shape,
    }


def expected_metrics(x):
    top = jax.lax.stop_gradient(x.max())
    return {
        "loss": (x * x).sum(),
        "float": top,
        "int": x.argmax(),
        "bool": top > 1,
        "complex": top * 1j,
        "numpy": top.astype("float16"),
        "shape": (jnp.array(len(x)),),
    }


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda x: (f(x)["loss"] * f(x)["float"], f(x)), has_aux=True),
    "jacfwd": lambda f: jax.jacfwd(lambda x: [f(x)["loss"], f(x)["float"]]),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    "scan": lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x])),
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore:.*loops over its rows")
def test_numbers_come_back_fresh_and_without_a_gradient(transform, declared, jit):
    shapes = jax.eval_shape(expected_metrics, jnp.ones(4)) if declared else None
    f = jit(TRANSFORMS[transform](torch2jax(metrics, output_shapes=shapes)))
    reference = jax.jit(TRANSFORMS[transform](expected_metrics))
    for seed in range(3):
        found, expected = f(normal(seed, 4)), reference(normal(seed, 4))
        assert_close(found, expected)
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, found, expected))


def test_a_bare_number_keeps_its_digits(x64, jit):
    f = torch2jax(lambda x: x.item() / 3)
    assert [jit(f)(jnp.array(v)) for v in (1.0, 2.0)] == [1 / 3, 2 / 3]
    assert check(f, jnp.array(1.0)).ok


def test_a_float_may_be_an_int_or_a_tensor_on_other_calls(jit):
    f = jit(torch2jax(lambda x: max(0, x.item()) if x < 5 else x * x))
    assert [f(jnp.array(v)) for v in (0.5, -1.0, 6.0)] == [0.5, 0, 36]
    assert jax.grad(f)(jnp.array(6.0)) == 12


def test_an_int_that_becomes_a_float_is_never_cut_short():
    clipped = lambda x: max(0, -x.item())
    f = torch2jax(clipped)
    assert [f(jnp.array(v)) for v in (1.0, -0.5, 1.0)] == [0, 0.5, 0]
    for g in (jax.jit(torch2jax(clipped)), torch2jax(clipped, output_shapes=np.int32(0))):
        with pytest.raises(RuntimeError, match=r"is the float 0.5, but JAX expects int.*float\("):
            g(jnp.array(-0.5)).block_until_ready()


@pytest.mark.parametrize("declared", [None, ShapeDtypeStruct((), "int32")])
def test_an_int_that_does_not_fit_is_refused(declared):
    with pytest.raises(RuntimeError, match=r"jax_enable_x64|overflow"):
        torch2jax(lambda x: 2**40, output_shapes=declared)(jnp.ones(1)).block_until_ready()
