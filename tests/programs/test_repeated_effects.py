"""What a function does to the modules that it captures happens once, however often it is run."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor
from torch import nn

from torch2jax import set_tape_limit, torch2jax

X = normal(0, 4, 2)


@pytest.fixture(params=[None, 0], ids=["tape", "no tape"])
def either_tape(request):
    set_tape_limit(request.param)
    yield
    set_tape_limit(None)


def pulled_twice(f):
    def run(x):
        y, pull = jax.vjp(f, x)
        return y, pull(1.0), pull(2.0)

    return run


TRANSFORMS = {
    "grad": jax.grad,
    "value_and_grad": jax.value_and_grad,
    "two pulls": pulled_twice,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "hessian": jax.hessian,
    "jvp of grad": lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,)),
    "grad of grad": lambda f: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_captured_batch_norm_is_updated_once(name, either_tape):
    norm = nn.BatchNorm1d(2)
    plain, wrapped = copy.deepcopy(norm), torch2jax(lambda x: norm(x), use_torch_vjp=False)

    def native(x):
        return (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + norm.eps)

    step, reference = (
        jax.jit(TRANSFORMS[name](lambda x, f=f: jnp.sum(f(x) ** 3))) for f in (wrapped, native)
    )
    for x in (X, 2 * X, X + 1):
        assert_close(step(x), reference(x), 1e-3)
        plain(tensor(x))
        assert_close(dict(norm.state_dict()), dict(plain.state_dict()))


def test_the_effects_of_a_forward_that_was_skipped_stay(either_tape):
    norm = nn.BatchNorm1d(2)
    f = torch2jax(lambda x: norm(x).pow(3).sum(), use_torch_vjp=False)
    for count, transform in enumerate([jax.grad, jax.value_and_grad, jax.grad, jax.hessian], 1):
        jax.block_until_ready(jax.jit(transform(f))(X))
        assert norm.num_batches_tracked == count


@pytest.mark.parametrize("order", [1, 2])
def test_a_captured_scratch_buffer_holds_the_repeats_values_in_the_backward(order, either_tape):
    scratch = torch.zeros(4, 2)

    def fill_and_use(x):
        return (scratch.copy_(x.detach()) * x * x).sum()

    def derivative(f):
        first = jax.value_and_grad(lambda x: f(x) + f(3 * x))
        second = jax.value_and_grad(lambda x: jnp.sum(first(x)[1] ** 2) + first(x)[0])
        return first if order == 1 else second

    step = derivative(torch2jax(fill_and_use, use_torch_vjp=False))
    reference = derivative(lambda x: jnp.sum(jax.lax.stop_gradient(x) * x * x))
    for x in (X, -X / 2, X / 3):
        assert_close(step(x), reference(x), 1e-4)
        assert_close(scratch, 3 * x)


def test_what_a_hook_writes_and_a_logs_entries_stay(either_tape):
    class Probe(nn.Module):
        forwards, slope = 0, None

        def forward(self):
            self.forwards, self.slope = self.forwards + 1, torch.zeros(())

    probe, log = Probe(), []

    def f(x):
        probe()
        y = x.sin()
        log.append(x.requires_grad)
        if y.requires_grad:
            y.register_hook(lambda slope: setattr(probe, "slope", slope.clone()))
        return y

    wrapped = torch2jax(f, use_torch_vjp=False)
    y, pull = jax.block_until_ready(jax.vjp(wrapped, X))
    for cotangent in (X, y):
        log.clear()
        assert_close(pull(cotangent)[0], cotangent * jnp.cos(X))
        assert_close(probe.slope, cotangent)
        assert probe.forwards == 1
    assert log == [True]
