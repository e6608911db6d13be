"""`jvp(grad(loss))` with the loss in JAX, which reuses the graph of the outputs' tangents."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import Counted, assert_close, normal, tensor
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_code import OldSine

from torch2jax import set_tape_limit, torch2jax, wrap_module

pytestmark = pytest.mark.usefixtures("x64")


def loss_of(f):
    return lambda *args: sum((jnp.abs(y - 1) ** 4).sum() for y in jax.tree.leaves(f(*args)))


def product(f):
    return lambda x, v: jax.jvp(jax.grad(loss_of(f)), (x,), (v,))[1]


PAIRS = {
    "elementwise": (lambda x: x.sin() * x, lambda x: jnp.sin(x) * x),
    "product": (lambda x: (x @ x.T).tanh(), lambda x: jnp.tanh(x @ x.T)),
    "softmax": (lambda x: x.softmax(-1), jax.nn.softmax),
    "two outputs": (lambda x: (x.exp(), x.sum(0)), lambda x: (jnp.exp(x), x.sum(0))),
    "detached": (lambda x: x.detach() * x.cos(), lambda x: jax.lax.stop_gradient(x) * jnp.cos(x)),
    "linear": (lambda x: 3 * x, lambda x: 3 * x),
    "identity": (lambda x: x, lambda x: x),
    "old-style": (lambda x: OldSine.apply(x) * x, lambda x: jnp.sin(x) * x),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("rows", [False, True])
def test_products_match_jax_call_after_call(name, rows, jit):
    ours, native = PAIRS[name]
    ours = torch2jax(ours, use_torch_vjp=name != "old-style")
    if rows:
        ours, native = jax.vmap(ours), jax.vmap(native)
    step, shape = jit(product(ours)), (2, 3, 4) if rows else (3, 4)
    for seed in range(3):
        x, v = normal(seed, *shape), normal(seed + 9, *shape)
        assert_close(step(x, v), product(native)(x, v), 1e-9)


def test_complex_products_match_jax(jit):
    step = jit(product(torch2jax(lambda z: z.sin() * z.conj())))
    for seed in range(3):
        z, v = (normal(seed + n, 3) + 1j * normal(seed + n + 20, 3) for n in (0, 9))
        assert_close(step(z, v), product(lambda z: jnp.sin(z) * z.conj())(z, v), 1e-9)


@pytest.mark.needs_optimization("hessian_products")
def test_under_jit_the_forward_runs_once():
    counted = Counted(lambda x: x.sin() * x)
    step = jax.jit(product(torch2jax(counted)))
    assert counted.calls_in(lambda: step(normal(0, 5), normal(1, 5))) == 1


def test_an_unused_output_and_a_constant_input(jit):
    def products(f):
        loss = lambda x, y: (f(x, y)[1] ** 3).sum()
        return lambda x, y, v: jax.jvp(lambda x: jax.grad(loss, (0, 1))(x, y), (x,), (v,))[1]

    step = jit(products(torch2jax(lambda x, y: (x.exp(), x.sin() * y))))
    native = products(lambda x, y: (jnp.exp(x), jnp.sin(x) * y))
    for seed in range(3):
        args = [normal(seed + n, 4) for n in (0, 10, 20)]
        assert_close(step(*args), native(*args), 1e-9)


@pytest.mark.parametrize("limit", [None, 0])
def test_a_linearized_gradient_takes_any_number_of_directions(limit, jit):
    set_tape_limit(limit)
    try:
        x = normal(0, 5)
        f = torch2jax(lambda x: x.sin() * x)
        linear = jit(jax.linearize(jax.grad(loss_of(f)), x)[1])
        for v in (normal(1, 5), jnp.zeros(5), normal(2, 5)):
            assert_close(linear(v), product(lambda x: jnp.sin(x) * x)(x, v), 1e-9)
    finally:
        set_tape_limit(None)


def test_a_graph_for_other_tangents_is_not_used():
    def split(f, x, v, w):
        """Pushes `v` through the forward, and `w` through the backward that shares its token."""
        (_, pull), push = jax.linearize(lambda x: jax.vjp(f, x), x)
        push(v)
        return jax.jvp(lambda pull: pull(x), (pull,), (jax.tree.map(tangent(w), pull),))[1]

    def tangent(w):
        return lambda leaf: w if leaf.dtype == w.dtype else jnp.zeros(leaf.shape, jax.float0)

    f, x, v, w = torch2jax(torch.sin), normal(0, 4), normal(1, 4), normal(2, 4)
    for pushed in (w, w, v):
        assert_close(split(f, x, pushed, w), -jnp.sin(x) * w * x, 1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True),
        lambda: nn.Sequential(nn.Conv1d(5, 6, 3), nn.GroupNorm(2, 6), nn.SiLU(), nn.MaxPool1d(2)),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.Softplus(), nn.LogSigmoid()),
        lambda: nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 3)),
    ],
    ids=["transformer", "convolution", "rms", "wide"],
)
def test_a_modules_products_match_torchs_double_backward(make):
    net, x = make().double(), normal(0, 4, 5, 8)
    apply, params, state = wrap_module(net)
    step = jax.jit(product(lambda params: apply(params, state, x)[0]))
    weights = dict(net.named_parameters())
    for seed in range(3):
        v = {name: normal(seed, *weight.shape) for name, weight in weights.items()}
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            loss = ((net(tensor(x)) - 1) ** 4).sum()
        slopes = torch.autograd.grad(loss, [*weights.values()], create_graph=True)
        expected = torch.autograd.grad(slopes, [*weights.values()], [*map(tensor, v.values())])
        assert_close(step(params, v), dict(zip(weights, expected, strict=True)), 1e-6)


def test_tangents_through_large_matrix_products(jit):
    def tangents(f):
        return lambda *args: jax.jvp(f, args[:2], args[2:])[1]

    step = jit(tangents(torch2jax(lambda x, w: ((x @ w).tanh() @ w.mT).softmax(-1) @ w)))
    native = tangents(lambda x, w: jax.nn.softmax(jnp.tanh(x @ w) @ w.mT) @ w)
    for batch in ((), (2,)):
        for seed in range(3):
            args = [normal(seed + n, *batch, 200, 200) / 10 for n in (0, 10, 20, 30)]
            assert_close(step(*args), native(*args), 1e-9)


def test_products_through_a_checkpoint_that_recomputes_large_matrix_products():
    def block(tanh):
        return lambda x: tanh(x @ x.T) @ tanh(x.T @ x)

    f = torch2jax(
        lambda x: checkpoint(block(torch.tanh), x, use_reentrant=False), use_torch_vjp=False
    )
    step = jax.jit(product(f))
    for seed in range(3):
        x, v = normal(seed, 200, 200) / 20, normal(seed + 9, 200, 200)
        assert_close(step(x, v), product(block(jnp.tanh))(x, v), 1e-8)


@pytest.mark.parametrize("size", [3, 2**20])
def test_the_zero_curvature_of_an_l1_penalty(size):
    """Torch gives it as a tensor without memory."""
    grad = jax.grad(torch2jax(lambda xs: torch.cat(xs).abs().sum()))
    xs = [normal(0, size), normal(1, size)]
    for _ in range(3):
        assert_close(jax.jvp(grad, (xs,), (xs,))[1], [jnp.zeros(size)] * 2)


def test_a_reentrant_checkpoint_is_refused_under_a_nested_derivative():
    f = torch2jax(lambda w: checkpoint(w.mul, torch.ones(3), use_reentrant=True).sum() + w.sum())
    with pytest.raises(Exception, match="use_reentrant=False"):
        jax.grad(lambda w: jax.vjp(f, w)[0])(jnp.ones(3)).block_until_ready()
