"""Torch's work is ordered with XLA's, with the caller's, and with collectives.

The `gpu` fixture also fails a test in which any kernel could run too early or too late.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from support import assert_close, normal

from torch2jax import torch2jax
from torch2jax._torch.devices import Cuda


def test_results_are_ordered_between_their_producer_and_their_consumer(gpu):
    step = jax.jit(lambda x, double=torch2jax(lambda x: 2 * x): double(x + 1) + 1)
    for value in range(3):
        assert_close(step(jnp.full(8, 1.0 * value)), np.full(8, 2.0 * value + 3))


def keops_steps(gpu):
    """Values and gradients of sum(x / scale), where KeOps reads a reciprocal that torch made."""

    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(factor)
            return gpu.keops(torch.mul, x, factor)

        @staticmethod
        def backward(ctx, cotangent):
            return gpu.keops(torch.mul, cotangent, *ctx.saved_tensors), None

    loss = torch2jax(lambda x, scale: Multiply.apply(x, 1 / scale).sum(), use_torch_vjp=False)
    step = jax.jit(jax.value_and_grad(loss))
    return lambda scale: jax.block_until_ready(step(jnp.ones(4), scale))


def test_a_library_on_the_null_stream_sees_what_torch_computed(gpu):
    step = keops_steps(gpu)
    for scale in (1.0, 2.0, 4.0):
        assert_close(step(scale), (4 / scale, np.full(4, 1 / scale)))


def test_a_call_that_raises_leaves_no_work_behind_on_xlas_memory(gpu):
    fails = False

    def double(x):
        y = 2 * x
        if fails:
            raise ValueError("half way")
        return y

    wrapped, x = torch2jax(double), jnp.ones(8)
    jax.block_until_ready([wrapped(x), wrapped(x)])
    fails = True
    with pytest.raises(RuntimeError, match="half way"):
        wrapped(x).block_until_ready()
    assert not gpu.machine.races


def test_a_call_is_ordered_with_the_callers_own_stream(gpu):
    """XLA makes a small eager call on the caller's thread, as it does every call on a GPU."""
    seen = set()
    with gpu.cuda.on_new_stream() as stream:
        weight = torch.zeros(4)

        @torch2jax
        def scale(x):
            seen.add(gpu.cuda.current_stream())
            return weight * x

        for value in range(4):
            weight.fill_(value)
            assert_close(scale(np.ones(4, np.float32)), np.full(4, value))
            assert gpu.cuda.current_stream() is stream
    assert seen == {gpu.cuda.default_stream(0)}
    assert not gpu.machine.races


def test_each_gpu_is_current_for_its_calls_only(gpu):
    current = torch2jax(lambda x: x + gpu.cuda.current_device())
    for ordinal, device in enumerate(jax.devices()):
        assert current(jax.device_put(0.0, device)) == ordinal
        assert gpu.cuda.current_device() == 0


def on_two_gpus(function):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))


def test_keops_does_not_hold_the_gil_while_a_collective_waits_for_another_gpu(gpu):
    square = torch2jax(lambda x: gpu.keops(torch.square, x))
    step, x = on_two_gpus(lambda x: square(square(x))), normal(0, 4)
    step(x).block_until_ready()
    gpu.xla.overlaps_collectives_of = 2
    # The second GPU joins only once the first is waiting for it.
    gpu.xla.before_collective = lambda ordinal: ordinal and gpu.machine.is_blocked.wait(20)
    assert_close(step(x), x**4)
    assert gpu.machine.is_blocked.is_set()


def test_a_process_with_one_gpu_does_not_wait_for_those_of_others(gpu, monkeypatch):
    monkeypatch.setattr(gpu.cuda, "device_count", lambda: 1)
    Cuda(0, 1, one_of_many=True).prepare_for_lock()
    assert not gpu.machine.waits
    with pytest.raises(RuntimeError, match=r"on GPU 1.*sees 1 GPUs"):
        Cuda(1)
