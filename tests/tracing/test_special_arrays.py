"""Tensor subclasses among the arguments, and JAX's typed keys inside them."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor
from torch.testing._internal.two_tensor import TwoTensor

from torch2jax import check, register_container, torch2jax, wrap_module
from torch2jax._calling import special_arrays

X = normal(0, 3)


class Angle(torch.Tensor):
    """Its product is a sum, in a unit that an attribute gives."""

    def __mul__(self, other):
        self.history.append("turned")
        return self.as_subclass(torch.Tensor) * self.unit["scale"].item() + other


def angle(values, scale=2.0):
    made = tensor(values).as_subclass(Angle)
    made.unit, made.history = {"scale": torch.tensor(scale, dtype=torch.float64)}, []
    return made


def turn(a, x):
    assert not a.history and a.unit["scale"].dtype == torch.float64
    return (a * x).sin()


def test_a_subclass_arrives_with_its_class_and_attributes(mode):
    f = mode.wrap(turn, jax.ShapeDtypeStruct((3,), "float32"))
    for scale in (2.0, 3.0, 2.0):
        a = angle(X, scale)
        ours, theirs = (lambda x, a=a: f(a, x)), (lambda x, s=scale: jnp.sin(X * s + x))
        mode.assert_matches(ours, theirs, X)
        assert not a.history
    mode.assert_matches(jax.vmap(jax.jacrev(ours)), jax.vmap(jax.jacrev(theirs)), normal(1, 2, 3))


def test_an_attribute_that_is_changed_in_place_is_seen():
    f, a = torch2jax(turn), angle(X)
    assert_close(f(a, X), jnp.sin(3 * X))
    a.unit["scale"].add_(1)
    assert_close(f(a, X), jnp.sin(4 * X))


@dataclasses.dataclass
class Holder:
    a: object


@register_container
class Registered:
    def __init__(self, a):
        self.a = a


@pytest.mark.parametrize("holder", [Holder, Registered])
def test_a_subclass_inside_a_container(holder):
    f = torch2jax(lambda held, x: turn(held.a, x))
    assert_close(f(holder(angle(X)), X), jnp.sin(3 * X))
    assert check(f, holder(angle(X)), X)
    by_example = torch2jax(lambda held, x: turn(held.a, x), holder(angle(X)))
    assert_close(by_example(holder(-X), X), jnp.sin(-X))


def test_an_example_gives_its_class_to_jax_arrays(jit):
    f, native = torch2jax(turn, angle(X)), lambda a, x: jnp.sin(2 * a + x)
    rows = normal(1, 2, 3)
    for transform in (lambda g: g, jax.jacrev, jax.jacfwd):
        ours = jit(jax.vmap(transform(f)))
        assert_close(
            [ours(rows, -rows) for _ in range(3)], [jax.vmap(transform(native))(rows, -rows)] * 3
        )
    assert_close(f(angle(X, 5.0), X), jnp.sin(6 * X))  # An argument's own attributes come first.
    assert_close(pickle.loads(pickle.dumps(f))(X, X), native(X, X))
    assert check(f, X, X)


def test_a_module_takes_a_subclass_and_returns_a_plain_array(jit):
    class Net(torch.nn.Linear):
        def forward(self, a):
            return super().forward(a * 1).as_subclass(Angle)

    net = Net(3, 1)
    apply, params, state = wrap_module(net)
    grads = jit(jax.grad(lambda params: apply(params, state, angle(X))[0][0]))(params)
    assert_close(grads["weight"][0], 2 * X + 1)


def test_check_does_not_take_the_bridges_word_for_a_class(monkeypatch):
    f = lambda: torch2jax(lambda a, x: a * x)
    assert check(f(), angle(X), X)
    monkeypatch.setattr(special_arrays.SubclassLayout, "build", lambda _, children: children[0])
    assert not check(f(), angle(X), X)


def test_a_subclass_that_wraps_other_tensors(jit):
    def f(pair, x):
        assert type(pair) is TwoTensor and pair.a.dtype == torch.int32
        return x * pair.a + pair.b

    wrapped = torch2jax(f)
    for start in (0, 5):
        a = torch.arange(start, start + 3, dtype=torch.int32)
        ours = lambda x, pair=TwoTensor(a, -a): wrapped(pair, x)
        assert_close(jit(ours)(X), f(TwoTensor(a, -a), tensor(X)))
        assert_close(jit(jax.jacrev(ours))(X), torch.diag(a))


def test_a_subclass_that_cannot_be_taken_apart_is_refused():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    with pytest.raises(TypeError, match="is a Opaque, a tensor subclass that has no memory"):
        torch2jax(torch.sin)(torch.Tensor._make_wrapper_subclass(Opaque, (3,)))


@dataclasses.dataclass
class State:
    x: jax.Array
    key: jax.Array


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_key_inside_an_argument_passes_through(impl, jit):
    step = torch2jax(lambda state: {"x": state["x"].sin(), "key": state["key"].clone()})
    native = lambda state: {"x": jnp.sin(state["x"]), "key": state["key"]}

    def rollout(step, x, key):
        def body(state, _):
            key, own = jax.random.split(state["key"])
            return step({"x": state["x"] + jax.random.normal(own, (3,)), "key": key}), None

        state = jax.lax.scan(body, step({"x": x, "key": key}), length=2)[0]
        return state["x"].sum(), state["key"]

    keys = jax.random.split(jax.random.key(0, impl=impl), 2)
    ours, theirs = (
        jit(jax.vmap(jax.grad(lambda *a, f=f: rollout(f, *a), has_aux=True), (None, 0)))(X, keys)
        for f in (step, native)
    )
    assert_close(ours[0], theirs[0])
    assert ours[1].dtype == keys.dtype and (ours[1] == theirs[1]).all()


def test_keys_in_a_dataclass_and_in_output_shapes(jit):
    keys = jax.random.split(jax.random.key(0), 3)
    reverse = lambda state: State(state.x + state.key[0, 0].float() * 0, state.key[[2, 1, 0]])
    for shapes in (None, lambda state: state):
        f = torch2jax(reverse, output_shapes=shapes)
        out = jit(lambda x, keys, f=f: f(State(x, keys)))(X, keys)
        assert (out.key == keys[::-1]).all()
        assert_close(out.x, X)
    assert check(torch2jax(reverse), State(X, keys))


def test_a_key_that_is_an_argument_by_itself_was_meant_as_rng():
    key = jax.random.key(0)
    with pytest.raises(TypeError, match="rng="):
        torch2jax(lambda state, key: state.x)(State(X, key), key)
