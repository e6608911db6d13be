"""Real pykeops and geomloss against dense references.

KeOps compiles each formula and each of its derivatives once for every dimension, dtype and number
of batch axes, so these tests share a few formulas, all in three dimensions and float32.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import ShapeDtypeStruct
from support import assert_close, normal, tensor

from torch2jax import FallbackWarning, torch2jax, torch2jax_with_vjp

# Two processes must not compile one formula at once, so what uses KeOps goes to one of them.
pytestmark = [pytest.mark.clients, pytest.mark.slow, pytest.mark.xdist_group("keops")]

LazyTensor = pytest.importorskip("pykeops.torch").LazyTensor

RIDGE = 1.0


def lazy_kernel(x, y):
    return (-LazyTensor(x[..., :, None, :]).sqdist(LazyTensor(y[..., None, :, :]))).exp()


def dense_kernel(x, y):
    return jnp.exp(-jnp.sum((x[..., :, None, :] - y[..., None, :, :]) ** 2, -1))


def keops_rbf_loss(x, y):
    return lazy_kernel(x, y).sum(1).sum(0)


def dense_rbf_loss(x, y):
    return dense_kernel(x, y).sum().reshape(1)


def keops_scaled(x, y, length_scale):
    inverse = 1.0 / length_scale
    return lazy_kernel(x * inverse, y * inverse).sum(2)[..., 0]


def dense_scaled(x, y, length_scale):
    return dense_kernel(x / length_scale, y / length_scale).sum(2)


def keops_solve(x, b):
    return lazy_kernel(x, x).solve(LazyTensor(b[:, None, :]), alpha=RIDGE, eps=1e-7)


def dense_solve(x, b):
    return jnp.linalg.solve(dense_kernel(x, x) + RIDGE * jnp.eye(len(x)), b)


def sinkhorn(backend):
    geomloss = pytest.importorskip("geomloss")
    return geomloss.SamplesLoss("sinkhorn", p=2, blur=0.3, backend=backend)


def with_gradients(f):
    """`f`, and the gradient of a function of it that gives each entry its own cotangent."""

    def run(*args):
        value, pull = jax.vjp(f, *args)
        return value, pull(jnp.cos(value))

    return run


def with_torch_gradients(f, *args):
    inputs = [tensor(arg, requires_grad=True) for arg in args]
    value = f(*inputs)
    return value, torch.autograd.grad(value, inputs, value.detach().cos())


@pytest.mark.parametrize("last", [{"use_torch_vjp": False}, {}], ids=["autograd", "default"])
def test_an_equinox_mlp_trains_as_it_does_on_the_dense_kernel(last):
    eqx, optax = pytest.importorskip("equinox"), pytest.importorskip("optax")

    def bridged_rbf_loss(x, y):
        return torch2jax_with_vjp(
            keops_rbf_loss,
            ShapeDtypeStruct(x.shape, x.dtype),
            ShapeDtypeStruct(y.shape, y.dtype),
            output_shapes=ShapeDtypeStruct((1,), x.dtype),
            depth=2,
            **last,
        )(x, y)

    def train(rbf_loss):
        x, y = normal(0, 100, 3), normal(1, 200, 3)
        mlp = eqx.nn.MLP(3, 3, 128, 2, activation=jnp.tanh, key=jax.random.key(0))
        optimizer = optax.adabelief(1e-3)
        opt_state = optimizer.init(eqx.filter(mlp, eqx.is_array))

        @eqx.filter_jit
        def step(mlp, opt_state):
            loss, grads = eqx.filter_value_and_grad(lambda m: -rbf_loss(jax.vmap(m)(x), y)[0])(mlp)
            updates, opt_state = optimizer.update(grads, opt_state)
            return eqx.apply_updates(mlp, updates), opt_state, loss, grads

        history = []
        for _ in range(10):
            mlp, opt_state, loss, grads = step(mlp, opt_state)
            # The loss sums 20,000 pairs: compare it, and its gradient, per pair.
            history.append(jax.tree.map(lambda a: a / (len(x) * len(y)), (loss, grads)))
        assert history[-1][0] < history[0][0]
        return history, eqx.filter(mlp, eqx.is_array)

    assert_close(train(bridged_rbf_loss), train(dense_rbf_loss))


def rbf_arguments(seed):
    return normal(seed, 7, 3), normal(seed + 1, 9, 3)


def scaled_arguments(seed):
    return normal(seed, 2, 7, 3), normal(seed + 1, 2, 9, 3), jnp.exp(0.2 * normal(seed + 2, 3))


def solve_arguments(seed):
    return normal(seed, 7, 3), normal(seed + 1, 7, 1)


DENSE_CASES = {
    "rbf": (torch2jax(keops_rbf_loss), dense_rbf_loss, rbf_arguments),
    "length_scale": (torch2jax(keops_scaled), dense_scaled, scaled_arguments),
    "solve": (torch2jax(keops_solve, use_torch_vjp=False), dense_solve, solve_arguments),
}
IN_AXES = {"all": (0, 0, 0), "first": (0, None, None), "rest": (None, 1, 0), "mixed": (-1, 0, None)}


def batch_of(arguments, in_axes, rows=3):
    columns = zip(*(arguments(10 * row) for row in range(rows)), strict=True)
    pairs = list(zip(columns, in_axes, strict=False))
    batch = [column[0] if axis is None else jnp.stack(column, axis) for column, axis in pairs]
    return batch, in_axes[: len(batch)]


@pytest.mark.parametrize("case", DENSE_CASES)
def test_value_and_gradient_match_dense_jax(case, jit):
    wrapped, dense, arguments = DENSE_CASES[case]
    args = arguments(0)
    assert_close(jit(wrapped)(*args), dense(*args))
    assert_close(jit(with_gradients(wrapped))(*args), with_gradients(dense)(*args))


@pytest.mark.parametrize("axes", IN_AXES)
@pytest.mark.parametrize("case", DENSE_CASES)
def test_vmap_matches_dense_jax_inside_and_outside_grad(case, axes, jit):
    wrapped, dense, arguments = DENSE_CASES[case]
    args, in_axes = batch_of(arguments, IN_AXES[axes])
    for transform in (
        lambda f: jax.vmap(f, in_axes),
        lambda f: jax.vmap(with_gradients(f), in_axes),
        lambda f: with_gradients(jax.vmap(f, in_axes)),
    ):
        assert_close(jit(transform(wrapped))(*args), jax.jit(transform(dense))(*args))


def test_nested_vmap_gives_the_loss_between_every_pair_of_clouds():
    xs, ys = normal(0, 2, 7, 3), normal(1, 3, 9, 3)
    pairs = lambda f: with_gradients(jax.vmap(jax.vmap(f, (None, 0)), (0, None)))
    assert_close(jax.jit(pairs(torch2jax(keops_rbf_loss)))(xs, ys), pairs(dense_rbf_loss)(xs, ys))


def test_solve_finds_the_fallback_by_itself_and_warns_once(jit):
    wrapped = torch2jax(lambda x, b: keops_solve(x, b))
    args = solve_arguments(0)
    with pytest.warns(FallbackWarning, match=r"torch\.autograd\.grad") as caught:
        result = jax.block_until_ready(jit(with_gradients(wrapped))(*args))
    assert_close(result, with_gradients(dense_solve)(*args))
    (warning,) = [w for w in caught if w.category is FallbackWarning]
    assert len(str(warning.message).splitlines()) <= 3

    batch, in_axes = batch_of(solve_arguments, IN_AXES["all"])
    batched = lambda f: jax.vmap(with_gradients(f), in_axes)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert_close(jit(batched(wrapped))(*batch), batched(dense_solve)(*batch))


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("backend", ["online", "tensorized"])
def test_one_sinkhorn_wrapper_serves_two_sizes_with_no_examples(backend, jit):
    run = jit(with_gradients(torch2jax(sinkhorn(backend))))
    for n, m in ((20, 30), (45, 12)):
        x, y = normal(0, n, 3), normal(1, m, 3)
        assert_close(run(x, y), with_torch_gradients(sinkhorn(backend), x, y))


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("axes", IN_AXES)
def test_vmap_of_sinkhorn_matches_a_loop_in_torch(axes, jit):
    loss = sinkhorn("online")
    wrapped = torch2jax(loss)
    args, in_axes = batch_of(rbf_arguments, IN_AXES[axes])

    def row(n, arrays):
        pairs = zip(arrays, in_axes, strict=True)
        return [
            a if axis is None else a[(slice(None),) * (axis % a.ndim) + (n,)] for a, axis in pairs
        ]

    def looped(*tensors):
        return torch.stack([loss(*(t.contiguous() for t in row(n, tensors))) for n in range(3)])

    expected = with_torch_gradients(looped, *args)
    assert_close(jit(jax.vmap(wrapped, in_axes))(*args), expected[0])
    assert_close(jit(with_gradients(jax.vmap(wrapped, in_axes)))(*args), expected)

    rows = [with_torch_gradients(loss, *row(n, args)) for n in range(3)]
    stacked = jax.tree.map(lambda *tensors: torch.stack(tensors), *rows)
    assert_close(jit(jax.vmap(with_gradients(wrapped), in_axes))(*args), stacked)


def descend(f):
    def run(x):
        return jax.lax.scan(lambda x, _: (x - 0.1 * jax.grad(f)(x), f(x)), x, length=3)[1].sum()

    return run


def accumulate(f):
    def run(x):
        step = lambda total, shift: (total + f(x + shift), None)
        return jax.lax.scan(step, 0.0, jnp.linspace(0, 1, 4))[0]

    return run


def along(f):
    return lambda x: jax.jvp(f, (x,), (jnp.cos(x),))


TRANSFORMS = {
    "jvp": along,
    "jacfwd": jax.jacfwd,
    "jvp_of_grad": lambda f: along(jax.grad(f)),
    "hessian": jax.hessian,
    "checkpoint": lambda f: jax.value_and_grad(jax.checkpoint(lambda x: jnp.sin(f(x)))),
    "grad_of_scan": lambda f: jax.value_and_grad(accumulate(f)),
    "grad_of_scan_of_grad": lambda f: jax.value_and_grad(descend(f)),
}


# The second derivatives of `solve` are left out: KeOps compiles scores of formulas for them.
# A Hessian through a custom backward loops over its rows, and says so.
@pytest.mark.filterwarnings("ignore:.*loops over its rows:torch2jax.FallbackWarning")
@pytest.mark.parametrize(
    ("case", "name"),
    [("rbf", name) for name in TRANSFORMS]
    + [("solve", name) for name in ("jvp", "checkpoint", "grad_of_scan")],
)
def test_transformations_match_dense_jax(case, name, jit):
    wrapped, dense, arguments = DENSE_CASES[case]
    x, other = arguments(0)
    transform = lambda f: TRANSFORMS[name](lambda x: f(x, other).sum())
    assert_close(jit(transform(wrapped))(x), jax.jit(transform(dense))(x))


def test_numpy_clouds_are_accepted():
    x, y = map(np.asarray, rbf_arguments(0))
    assert_close(torch2jax(keops_rbf_loss)(np.asfortranarray(x), y), dense_rbf_loss(x, y))
