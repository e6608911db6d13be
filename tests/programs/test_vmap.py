import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from modes import PAIRWISE, in_modes
from support import Counted, assert_close, normal
from torch_code import NewSine, OldSine

from torch2jax import torch2jax

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

SINES = {
    "plain": torch.sin,
    "old-style": OldSine.apply,
    "item": lambda x: x.sin() + 0 * x.sum().item(),
    "branch": lambda x: x.sin() if x.sum() > 0 else -(-x).sin(),
}


def layer(sine):
    return lambda w, x: sine(w @ x) * x.sum()


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("sine", SINES)
def test_any_in_axes_inside_and_outside_grad(sine, chunk_size):
    f, g = torch2jax(layer(SINES[sine]), chunk_size=chunk_size), layer(jnp.sin)
    w, x, ws, xs = normal(0, 2, 3), normal(1, 3), normal(2, 2, 5, 3), normal(3, 3, 5)
    total = lambda f: lambda *args: (f(*args) ** 2).sum()
    for axes, args in [((None, 1), (w, xs)), ((1, None), (ws, x)), ((1, -1), (ws, xs))]:

        def everything(f, args=args, axes=axes):
            outside = jax.vmap(jax.value_and_grad(total(f), (0, 1)), axes)
            inside = jax.value_and_grad(total(jax.vmap(f, axes)), (0, 1))
            return jax.vmap(f, axes, 1)(*args), outside(*args), inside(*args)

        assert_close(jax.jit(lambda: everything(f))(), everything(g), 1e-4)


@in_modes(PAIRWISE)
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("sine", SINES)
def test_nested(sine, chunk_size, mode):
    def outer(f):
        table = jax.vmap(jax.vmap(f, (None, 0)), (0, None))
        return jax.value_and_grad(lambda *args: jnp.sin(table(*args)).sum(), (0, 1))

    args = normal(0, 5, 2, 3), normal(1, 3, 3)
    f = mode.wrap(layer(SINES[sine]), chunk_size=chunk_size)
    mode.assert_matches(outer(f), outer(layer(jnp.sin)), *args, tol=1e-4)


@pytest.mark.parametrize(
    ("options", "calls"), [({}, 1), ({"chunk_size": 4}, 3), ({"vmap_method": "sequential"}, 10)]
)
def test_how_many_calls_a_batch_takes(options, calls):
    counted = Counted(lambda x: x.sin().sum())
    f, xs = torch2jax(counted, **options), normal(0, 10, 3)
    assert counted.calls_in(lambda: jax.vmap(f)(xs)) == calls
    grad = jax.jit(jax.grad(lambda xs: jax.vmap(f)(xs).sum()))
    assert counted.calls_in(lambda: grad(xs)) == calls


def test_a_loop_is_one_custom_call():
    f = jax.jit(jax.vmap(torch2jax(SINES["item"])))
    hlo = f.lower(normal(0, 10, 3)).as_text()
    assert hlo.count("torch2jax_call") == 1 and "while" not in hlo


@pytest.mark.parametrize("method", ["expand_dims", "broadcast_all"])
def test_derivatives_of_a_function_that_takes_the_batch_itself(method):
    def f(w, x):
        assert x.dim() == w.dim() == 2
        return (w * x).sin().sum(1)

    wrapped = torch2jax(f, output_shapes=jax.ShapeDtypeStruct((), "float32"), vmap_method=method)
    w, xs = normal(0, 3), normal(1, 4, 3)
    for transform in (
        lambda f: jax.vmap(jax.value_and_grad(f, (0, 1)), (None, 0)),
        lambda f: jax.grad(lambda *args: jax.vmap(f, (None, 0))(*args).sum(), (0, 1)),
    ):
        assert_close(transform(wrapped)(w, xs), transform(lambda w, x: jnp.sin(w * x).sum())(w, xs))


@in_modes(PAIRWISE)
def test_an_empty_batch(mode):
    f = mode.wrap(layer(torch.sin))
    grad = jax.grad(lambda w: jax.vmap(f, (None, 0))(w, jnp.zeros((0, 3))).sum())
    mode.assert_matches(grad, np.zeros_like, normal(0, 2, 3))


def test_integer_rows_and_constant_results(mode):
    f = jax.vmap(mode.wrap(lambda x, i: (x.gather(0, i), x.argmax(), torch.ones(2))))
    native = lambda x, i: (jnp.take_along_axis(x, i, 1), x.argmax(1), np.ones((2, 2)))
    mode.assert_matches(f, native, normal(0, 2, 3), jnp.array([[2], [0]]))


@pytest.mark.parametrize("use_torch_vjp", [True, False])
@pytest.mark.parametrize("sine", [torch.sin, NewSine.apply])
def test_derivatives_of_per_row_gradients_of_a_shared_weight(sine, use_torch_vjp, jit):
    def penalties(f):
        rows = jax.vmap(jax.grad(lambda w, x: f(w, x).sum()), (None, 0))
        penalty = lambda w: (rows(w, normal(1, 4, 3)) ** 2).sum()
        return lambda w: (jax.value_and_grad(penalty)(w), jax.jacfwd(penalty)(w))

    f, w = torch2jax(layer(sine), use_torch_vjp=use_torch_vjp), normal(0, 2, 3)
    assert_close(jit(penalties(f))(w), penalties(layer(jnp.sin))(w), 1e-3)


def test_rows_of_a_loop_do_not_share_a_grad(mode):
    def inner_gradient(w, x):
        (w.requires_grad_() * x).sum().backward()
        return w.grad.clone()

    f = jax.vmap(mode.wrap(inner_gradient), (None, 0))
    mode.assert_matches(f, lambda _, xs: xs, jnp.ones(3), normal(0, 4, 3))


def test_code_that_asks_for_requires_grad_is_told_the_truth():
    f = torch2jax(lambda x: x.sin() if x.requires_grad else x.detach().sin())
    xs = normal(0, 4, 3)
    assert_close(jax.grad(lambda xs: jax.vmap(f)(xs).sum())(xs), jnp.cos(xs))


def test_a_loop_sums_a_shared_bfloat16_gradient_as_a_batch_does():
    f = jax.vmap(torch2jax(torch.mul, vmap_method="sequential"), (None, 0))
    rows = jnp.ones(1000, "bfloat16")
    assert jax.grad(lambda w: f(w, rows).sum())(rows[0]) == 1000
