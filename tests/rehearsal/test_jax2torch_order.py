"""`jax2torch` on a GPU, where XLA and torch each have a stream, and neither waits by itself."""

import contextlib
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close

from rehearsal.machine import Stream
from rehearsal.test_converters import converting
from torch2jax import jax2torch
from torch2jax._jax import convert
from torch2jax._jax2torch import autograd, computations


@contextlib.contextmanager
def jax_on_a_stream(gpu):
    """DLPack makes the consumer's stream wait for the producer's. Nothing else orders the two."""
    cuda, xla, lent = gpu.cuda, Stream(gpu.machine, 0, "XLA's stream"), []

    def to_jax(tensor):
        xla.wait_stream(cuda.current_stream())
        lent.append(cuda.memory_of(tensor))
        xla.launch("the computation", reads=lent[-1:])
        return jax.dlpack.from_dlpack(tensor)

    def block_until_ready(arrays):
        xla.synchronize()
        return jax.block_until_ready(arrays)

    simulated = types.SimpleNamespace(**vars(jax))
    simulated.dlpack = types.SimpleNamespace(from_dlpack=to_jax)
    simulated.block_until_ready = block_until_ready
    with converting(gpu) as seen, pytest.MonkeyPatch.context() as patch:
        for module in (convert, autograd):
            patch.setattr(module, "jax", simulated)
        patch.setattr(computations.Context, "on_cpu", False)
        yield types.SimpleNamespace(stream=xla, lent=lent, results=seen.memory)


def test_a_step_on_the_users_stream_is_ordered_with_xlas(gpu):
    f = jax2torch(lambda x: jnp.sin(x) * x)
    with jax_on_a_stream(gpu) as xla, gpu.cuda.on_new_stream():
        x = torch.arange(64.0).requires_grad_()
        for _ in range(2):
            given = x * 2
            y = f(given)
            given.zero_()
            (slope,) = torch.autograd.grad(y.square().sum(), x)
            xla.stream.launch("the next user of XLA's memory", writes=xla.results)
        expected = (2 * x).sin() * 2 * x
        assert_close((y, slope), (expected, torch.autograd.grad(expected.square().sum(), x)), 1e-3)
    assert len(xla.lent) == 6 and not gpu.machine.races


def test_an_input_may_be_overwritten_as_soon_as_the_call_returns(gpu):
    with jax_on_a_stream(gpu) as xla, gpu.cuda.on_new_stream():
        x = torch.arange(64.0)
        y = jax2torch(jnp.square)(x)
        assert xla.lent == [gpu.cuda.memory_of(x)]
        x.zero_()
        assert y.tolist() == [n * n for n in range(64)]
    assert not gpu.machine.races


def test_tensors_on_the_host_wait_for_no_gpu(gpu):
    assert jax2torch(jnp.square)(torch.arange(3.0)).tolist() == [0, 1, 4]
    assert not gpu.machine.waits
