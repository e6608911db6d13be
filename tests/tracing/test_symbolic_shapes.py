"""Symbolic shapes serve `jax.eval_shape`, and are refused where torch would have to run."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax import ShapeDtypeStruct

from torch2jax import torch2jax, wrap_module


def symbolic(*shapes):
    scope = jax.export.SymbolicScope()
    return [
        ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), "float32")
        for shape in shapes
    ]


# Each is written for torch and for JAX.
CASES = {
    "a batch": (["b, 3", "3, 5"], lambda x, w: x @ w, lambda x, w: x @ w),
    "a reduction": (["b, 3"], lambda x: (x.sum(), x.sum(0)), lambda x: (x.sum(), x.sum(0))),
    "two variables": (["n, 2", "m, 2"], torch.cdist, lambda x, y: x @ y.T),
    "a sum": (
        ["n", "2*m"],
        lambda x, y: torch.cat([x, y, x])[1:],
        lambda x, y: jnp.concatenate([x, y, x])[1:],
    ),
    "a product": (["b, t, 4"], lambda x: x.reshape(-1, 2), lambda x: x.reshape(-1, 2)),
    "related": (["b", "b + 1"], lambda x, y: x * y[1:], lambda x, y: x * y[1:]),
}


@pytest.mark.parametrize("name", CASES)
def test_output_shapes_are_those_of_native_jax(name):
    shapes, function, native = CASES[name]
    f = torch2jax(function)
    for _ in range(2):  # Each has a scope of its own.
        args = symbolic(*shapes)
        assert jax.eval_shape(f, *args) == jax.eval_shape(native, *args)


def test_a_function_that_needs_large_sizes():
    (x,) = symbolic("b, 1, n")
    y = jax.eval_shape(torch2jax(lambda x: F.conv1d(x, torch.ones(1, 1, 21))[..., -1]), x)
    assert y.shape == x.shape[:2]


@pytest.mark.parametrize(
    "function", [lambda x: x[::2], lambda x: x[:10], lambda x: x.triu()[x > 0]]
)
def test_a_size_without_a_simple_formula_is_a_new_variable(function):
    (x,) = symbolic("n, n")
    first, second = jax.eval_shape(torch2jax(lambda x: (function(x), function(x))), x)
    assert str(first.shape[0]).startswith("torch_size") and first == second


def test_a_module_and_its_derivatives():
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    apply, params, state = wrap_module(net)
    (x,) = symbolic("b, 3")
    y, new_state = jax.eval_shape(apply, params, state, x)
    assert y.shape == (x.shape[0], 4) and new_state["1.running_mean"].shape == (4,)
    loss = lambda params, x: apply(params, state, x)[0].sum()
    grads = jax.eval_shape(jax.jit(jax.grad(loss, (0, 1))), params, x)
    assert grads[0]["0.weight"].shape == (4, 3) and grads[1].shape == x.shape
    (rows,) = symbolic("r, b, 3")
    assert jax.eval_shape(jax.vmap(loss, (None, 0)), params, rows).shape == rows.shape[:1]
    assert jax.jit(apply)(params, state, jnp.ones((5, 3)))[0].shape == (5, 4)


@pytest.mark.parametrize("declare", [lambda x: lambda x: x, lambda x: x, lambda x: x.shape])
def test_output_shapes_may_be_symbolic(declare):
    (x,) = symbolic("b, 3")
    assert jax.eval_shape(torch2jax(torch.sin, output_shapes=declare(x)), x).shape == x.shape


def test_a_structure_that_depends_on_a_symbolic_size_is_refused():
    with pytest.raises(RuntimeError, match="the structure of the result depends on"):
        jax.eval_shape(torch2jax(torch.unbind), *symbolic("b, 3"))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_an_export_with_symbolic_shapes_is_refused(transform):
    f = jax.jit(transform(torch2jax(lambda x: x.sin().sum())))
    with pytest.raises(TypeError, match=r"argument x \(args\[0\]\) has a symbolic shape"):
        jax.export.export(f)(*symbolic("b, 3"))
