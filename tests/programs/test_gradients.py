import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from modes import PAIRWISE, in_modes
from support import Counted, assert_close, normal, tensor
from torch_code import NewSine, OldSine

from torch2jax import FallbackWarning, torch2jax


def test_reverse_mode_matches_native_jax(mode):
    f = mode.wrap(lambda x, p: torch.tanh(p["w"] @ x) * p["b"])
    g = lambda x, p: jnp.tanh(p["w"] @ x) * p["b"]
    args = normal(0, 3), {"w": normal(1, 2, 3), "b": normal(2, 2)}
    for transform in (
        lambda f: jax.value_and_grad(lambda *args: f(*args).sum(), (0, 1)),
        lambda f: lambda *args: jax.vjp(f, *args)[1](jnp.array([1.0, -2.0])),
        lambda f: jax.jacrev(f, (0, 1)),
    ):
        mode.assert_matches(transform(f), transform(g), *args)


@pytest.mark.parametrize("use_torch_vjp", [True, False])
def test_use_torch_vjp_chooses_the_route(use_torch_vjp, monkeypatch):
    vjp = Counted(torch.func.vjp)
    monkeypatch.setattr(torch.func, "vjp", vjp)
    assert jax.grad(torch2jax(torch.exp, use_torch_vjp=use_torch_vjp))(jnp.zeros(())) == 1
    assert vjp.calls == use_torch_vjp


def test_old_style_functions_fall_back_with_one_short_warning(mode):
    f = mode.wrap(lambda x: OldSine.apply(x).sum())
    with pytest.warns(FallbackWarning, match=r"torch\.autograd\.grad") as caught:
        for x in (normal(0, 3), normal(0, 3), normal(1, 4)):
            assert_close(mode.jit(jax.grad(f))(x), jnp.cos(x))
            assert_close(jax.vmap(jax.grad(f))(x), jnp.cos(x))
    assert len(caught) == 1 and len(str(caught[0].message).splitlines()) <= 3


@pytest.mark.parametrize(
    "make", [lambda: NewSine.apply, lambda: lambda x, net=torch.nn.LSTM(3, 2): net(x)[0]]
)
def test_what_torch_func_can_differentiate_never_falls_back(make):
    if jax.default_backend() == "gpu" and make() != NewSine.apply:
        pytest.skip("cuDNN's recurrent layers do not run under torch.func")
    code, x = make(), normal(0, 4, 3)
    leaf = tensor(x, requires_grad=True)
    code(leaf).sum().backward()
    grad = jax.grad(torch2jax(lambda x: code(x).sum()))
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        assert_close([grad(x), grad(x)], [leaf.grad] * 2)


def test_a_branch_first_taken_later_falls_back_then(mode):
    f = mode.jit(jax.value_and_grad(mode.wrap(lambda x: OldSine.apply(x) if x < 0 else x * x)))
    for x in (2, 3, 4):
        assert_close(f(jnp.float32(x)), (x * x, 2 * x))
    with pytest.warns(FallbackWarning):
        for x in (-1, -2, -3):
            assert_close(f(jnp.float32(x)), (np.sin(x), np.cos(x)))


@in_modes(PAIRWISE)
@pytest.mark.parametrize("use_torch_vjp", [True, False])
def test_unused_integer_and_bool_values_pass_through_silently(mode, use_torch_vjp):
    def f(x, unused, index, mask):
        return (x[index] * mask).sum(), (x.argmax(), x > 0, torch.ones(2))

    wrapped = mode.wrap(f, use_torch_vjp=use_torch_vjp)
    args = jnp.array([1.0, 3.0]), jnp.ones(3), jnp.array([1, 1, 0]), jnp.array([True, True, False])
    expected = lambda x, *_: ((np.array([0, 2]), np.zeros(3)), (x.argmax(), x > 0, np.ones(2)))
    with warnings.catch_warnings(action="error"):
        mode.assert_matches(jax.grad(wrapped, (0, 1), has_aux=True), expected, *args)


def test_an_unused_output_with_an_infinite_slope_adds_no_nan(mode):
    grad = jax.grad(mode.wrap(lambda x: (x.sum(), x.sqrt())), has_aux=True)
    mode.assert_matches(grad, lambda x: (np.ones(2), x), jnp.zeros(2))


def test_the_same_array_twice_and_an_input_as_output(mode):
    f = mode.wrap(lambda x, y: (x, x * y))
    mode.assert_matches(jax.grad(lambda x: sum(f(x, x)).sum()), lambda x: 1 + 2 * x, normal(0, 3))


@in_modes(PAIRWISE)
def test_sparse_gradients_become_dense(mode):
    f = mode.wrap(lambda w, i: torch.nn.functional.embedding(i, w, sparse=True).sum())
    counts = lambda *_: np.array([[2], [0], [1]])
    mode.assert_matches(jax.grad(f), counts, jnp.ones((3, 1)), jnp.array([0, 0, 2]))


def test_a_widened_argument_gets_a_gradient_of_its_own_dtype():
    f = torch2jax(lambda x: (x + 1e9 - 1e9).square().sum(), torch.ones(1, dtype=torch.float64))
    grad = jax.grad(f)(jnp.full(2, 1.5))
    assert grad.dtype == "float32" and grad.tolist() == [3, 3]
