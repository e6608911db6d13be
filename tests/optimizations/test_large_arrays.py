"""Arrays large enough that the bridge copies them in parallel, or avoids the copy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import address, assert_close, normal
from torch import nn

from torch2jax import torch2jax, wrap_module

ERRORS = (RuntimeError, ValueError)  # JAX's fast path turns a failed call into a ValueError.

VIEWS = {
    "whole": lambda x: x,
    "swapped": lambda x: x.swapaxes(0, 1),
    "reversed axes": lambda x: x.swapaxes(0, 2),
    "sliced": lambda x: x[1:, ::2, 3:],
    "one column": lambda x: x[:, 2:3],
    "expanded": lambda x: x[:1] + 0 * x if isinstance(x, np.ndarray) else x[:1].expand(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(3, 5, 67), (37, 61, 131), (65, 257, 192), (67, 129, 301)])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_results_of_any_layout_arrive_whole(view, shape, dtype):
    f = jax.jit(torch2jax(lambda x: (VIEWS[view](x + 1), VIEWS[view](x))))
    for seed in range(2):
        x = np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)
        for result, expected in zip(f(x), (x + 1, x), strict=True):
            np.testing.assert_array_equal(result, VIEWS[view](expected))


def per_row(f):
    return jax.jit(jax.vmap(jax.grad(f), (None, 0)))


def two_layers(tanh):
    return lambda ws, x: tanh(ws[1] @ tanh(ws[0] @ x)).sum()


def rows(seed):
    """Each weight's gradients take 8 MiB."""
    return [normal(seed + n, 64, 64) / 8 for n in (0, 10)], normal(seed + 20, 512, 64)


@pytest.mark.parametrize(
    "model",
    [
        two_layers,
        lambda tanh: lambda ws, x: tanh(x[None] @ ws[0].T @ ws[1]).sum(),
        lambda tanh: lambda ws, x: tanh((ws[0] + ws[1]) @ x).sum(),
        lambda tanh: lambda ws, x: tanh((ws[0] + ws[1].T) @ x).sum(),
        lambda tanh: lambda ws, x: tanh(ws[0] @ tanh(ws[0] @ x) * ws[1][0]).sum(),
    ],
    ids=["two layers", "transposed", "one gradient twice", "and its transpose", "tied"],
)
def test_large_gradients_per_row(model):
    step = per_row(torch2jax(model(torch.tanh)))
    results = [step(*rows(seed)) for seed in range(3)]
    for seed, result in enumerate(results):
        assert_close(result, per_row(model(jnp.tanh))(*rows(seed)), 1e-4)


def test_large_gradients_when_a_branch_swaps_the_weights():
    def f(ws, x):
        return two_layers(torch.tanh)(ws if ws[0][0, 0] > 0 else ws[::-1], x)

    step = per_row(torch2jax(f))
    for sign in (1, 1, -1, 1):
        (first, second), xs = rows(0)
        ws = [first.at[0, 0].set(0.1 * sign), second]
        expected = per_row(two_layers(jnp.tanh))(ws[::sign], xs)[::sign]
        assert_close(step(ws, xs), expected, 1e-4)


class Hooked:
    """Sees the memory of an 8 MiB gradient, and keeps it from a given call on."""

    def __init__(self, first_kept):
        self.first_kept, self.addresses, self.kept = first_kept, [], []

    def __call__(self, w, x):
        if w.requires_grad:
            w.register_hook(self.hook)
        return (x @ w).sum()

    def hook(self, gradient):
        self.addresses.append(gradient.data_ptr())
        if len(self.addresses) > self.first_kept:
            self.kept.append(gradient)

    def gradients(self, count):
        step = jax.jit(jax.grad(torch2jax(self, use_torch_vjp=False)))
        return (step(jnp.ones((2048, 1024)), jnp.full((2, 2048), n + 1.0)) for n in range(count))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU computes in place")
@pytest.mark.needs_optimization("in_place_gradients")
def test_a_large_gradient_is_computed_in_jaxs_array():
    hooked = Hooked(first_kept=9)
    *_, last = hooked.gradients(2)
    assert last.unsafe_buffer_pointer() == hooked.addresses[-1]


@pytest.mark.parametrize("first_kept", [0, 2])
def test_a_gradient_that_a_hook_keeps_stays_valid(first_kept):
    hooked = Hooked(first_kept)
    for n, gradient in enumerate(hooked.gradients(5)):
        assert (gradient == 2 * (n + 1)).all()
        assert gradient.unsafe_buffer_pointer() not in [g.data_ptr() for g in hooked.kept]
    assert [g.unique().tolist() for g in hooked.kept] == [[2 * n + 2] for n in range(first_kept, 5)]


class Wide(nn.Module):
    """Has 20 MB of weights, and shows them to `watch`."""

    def __init__(self, watch):
        super().__init__()
        self.weight, self.watch = nn.Parameter(torch.zeros(5, 2**20)), watch

    def forward(self):
        self.watch(self.weight)
        return (self.weight * self.weight)[:, :2]


def wide(watch=lambda weight: None, **options):
    apply, _, state = wrap_module(Wide(watch), **options)
    return lambda weight: apply({"weight": weight}, state)[0].sum()


def weights(value):
    return jnp.full((5, 2**20), float(value))


def assert_gradient(gradient, value):
    assert (gradient[:, :2] == 2 * value).all() and not gradient[:, 2:].any()


def train(loss, steps=3, jit=jax.jit):
    step = jit(jax.value_and_grad(loss))
    for value in range(1, steps + 1):
        weight = weights(value)
        assert_gradient(step(weight)[1], value)
        assert (weight == value).all()
    return step, weight


@pytest.mark.needs_optimization("shared_inputs")
def test_a_training_step_does_not_copy_large_weights(jit):
    addresses = []
    loss = wide(lambda weight: addresses.append(address(weight)))
    _, weight = train(loss, jit=jit)
    assert addresses[-1] == weight.unsafe_buffer_pointer()


def test_a_backward_whose_weights_have_moved_is_right():
    loss = wide()
    train(loss, jit=lambda f: f)
    weight = weights(7)
    pull = jax.tree.map(jnp.copy, jax.vjp(loss, weight)[1])
    jax.block_until_ready(pull)
    overwritten = jax.jit(lambda weight: -weight, donate_argnums=0)(weight).block_until_ready()
    assert_gradient(pull(1.0)[0], 7)
    assert (overwritten == -7).all()


@pytest.mark.parametrize("first_kept", [1, 4])
def test_weights_that_the_module_keeps_stay_valid(first_kept):
    kept = []

    def watch(weight):
        if weight[0, 0] >= first_kept:
            kept.append((weight[0, 0].item(), weight.detach()[1:]))

    loss = wide(watch)
    step = jax.jit(lambda w: (jax.value_and_grad(loss)(w), -w), donate_argnums=0)
    for value in range(1, 7):
        assert_gradient(step(weights(value))[0][1], value)
    assert {value for value, _ in kept} == set(range(first_kept, 7))
    assert all((tensor == value).all() for value, tensor in kept)


def test_a_module_that_clamps_its_weights_never_gets_jaxs():
    step, _ = train(wide(lambda weight: weight.data.clamp_(max=5), mutable=["weight"]))
    weight = weights(9)
    assert_gradient(step(weight)[1], 5)
    assert (weight == 9).all()


@pytest.mark.parametrize("part", [lambda weight: weight, lambda weight: weight.detach()[1:]])
def test_a_weight_kept_by_a_forward_without_a_backward_stays_valid(part):
    kept = []
    loss = wide(lambda weight: kept.append(part(weight)) if weight[0, 0] == 7 else None)
    train(loss, jit=lambda f: f)
    weight = weights(7)
    jax.vjp(loss, weight)[0].block_until_ready()
    overwritten = jax.jit(lambda weight: -weight, donate_argnums=0)(weight).block_until_ready()
    assert (kept[0] == 7).all() and (overwritten == -7).all()


def test_an_activation_that_is_first_kept_in_a_warm_step_keeps_its_graph_valid():
    kept = []

    def loss(weight, x):
        y = (x @ weight.T).sin()
        if weight[0, 0] > 4:
            kept.append(y)
        return y.sum()

    step, x = jax.jit(jax.value_and_grad(torch2jax(loss), (0, 1))), normal(0, 2, 256) / 16
    for value in range(1, 8):
        weight = jnp.full((256, 256), float(value))
        expected = jax.value_and_grad(lambda w, x: jnp.sin(x @ w.T).sum(), (0, 1))(weight, x)
        assert_close(step(weight, x), expected, 1e-2)
    assert len(kept) >= 3


def test_a_hook_that_writes_to_a_weight_never_gets_jaxs():
    def watch(weight):
        if weight.requires_grad:
            alias = weight.detach()
            weight.register_hook(lambda _: (alias.zero_(), None)[1])

    train(wide(watch), steps=4)


def test_a_late_write_to_a_lent_weight_is_refused_before_it_happens():
    step, _ = train(wide(lambda weight: weight.data.zero_() if weight[0, 0] > 5 else None))
    weight = weights(9)
    with pytest.raises(ERRORS, match=r"writes to its parameter weight.*mutable=\('weight',\)"):
        jax.block_until_ready(step(weight))
    assert (weight == 9).all()


@pytest.mark.parametrize("size", [3, 20_000, 1_000_000])
def test_a_late_write_under_vmap_is_harmless(size):
    late = []
    f = jax.jit(jax.vmap(torch2jax(lambda x: (x.mul_(2) if late else x).sum())))
    for _ in range(2):
        assert_close(f(jnp.ones((2, size))), jnp.full(2, size))
    late.append(True)
    x = jnp.ones((2, size))
    assert_close([f(x), x], [jnp.full(2, 2 * size), np.ones(x.shape)])
