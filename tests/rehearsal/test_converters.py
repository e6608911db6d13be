"""`t2j` and `j2t` on a GPU, where a copy is a kernel that the host does not wait for."""

import contextlib
import types

import jax.numpy as jnp
import pytest
import torch

from rehearsal.machine import Stream
from torch2jax import j2t, t2j
from torch2jax._jax import convert


@contextlib.contextmanager
def converting(gpu):
    """The converters take what JAX shares, and what kernels make, for CUDA tensors."""
    cuda, seen = gpu.cuda, types.SimpleNamespace(memory=[], devices=[])

    def from_dlpack(array):
        shared = torch.from_dlpack(array)
        seen.memory.append(cuda.share(shared))
        return shared

    simulated = types.SimpleNamespace(**vars(torch))
    simulated.from_dlpack = from_dlpack
    simulated.cuda = types.SimpleNamespace(
        current_stream=lambda device: cuda.current_stream(),
        device=lambda device: seen.devices.append(device) or contextlib.nullcontext(),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "torch", simulated)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda x: not x.is_cpu))
        yield seen


def test_jax_may_reuse_an_arrays_memory_once_j2t_has_returned(gpu):
    with converting(gpu) as seen, gpu.cuda.on_new_stream():
        copy = j2t(jnp.arange(3.0))
        Stream(gpu.machine, 0, "XLA's stream").launch("the next user", writes=seen.memory)
        assert copy.is_cuda and copy.tolist() == [0, 1, 2]
    assert not gpu.machine.races


def test_j2t_does_not_wait_where_it_shares(gpu):
    array = jnp.arange(3.0)
    with converting(gpu), gpu.cuda.on_new_stream():
        assert j2t(array, copy=False).data_ptr() == array.unsafe_buffer_pointer()
    assert not gpu.machine.waits


@pytest.mark.parametrize("copy", [True, False])
def test_t2j_stays_on_the_gpu_and_shares_only_if_asked_to(gpu, copy):
    source = torch.arange(64.0)
    gpu.cuda.allocate(source)
    with converting(gpu) as seen:
        array = t2j(source, copy=copy)
    assert seen.devices == [source.device] and not gpu.machine.waits
    assert array.is_ready() and array.tolist() == list(range(64))
    assert (array.unsafe_buffer_pointer() != source.data_ptr()) == copy


def test_t2j_lends_nothing_of_a_tensor_that_a_transform_holds(gpu):
    source = torch.arange(64.0)
    gpu.cuda.allocate(source)
    with converting(gpu) as seen, pytest.raises(RuntimeError, match="needs a plain tensor"):
        torch.func.vmap(t2j)(source)
    assert not seen.devices


def test_t2j_by_way_of_the_host_waits_for_the_gpu(gpu):
    source = torch.arange(64.0)
    gpu.cuda.allocate(source)
    with converting(gpu) as seen:
        array = t2j(source, via="host")
    source.zero_()
    assert array.tolist() == list(range(64)) and len(gpu.machine.waits) == 1 and not seen.devices


def test_j2t_by_way_of_the_host_keeps_the_values(gpu):
    with converting(gpu) as seen:
        assert j2t(jnp.arange(3.0), via="host").tolist() == [0, 1, 2]
    assert not seen.memory


def test_a_jax_device_is_the_gpu_of_its_hardware_number(gpu):
    device = lambda platform, number: types.SimpleNamespace(
        platform=platform, id=0, local_hardware_id=number
    )
    assert convert.torch_device(device("gpu", 3)) == convert.torch_device(device("cuda", 3))
    with pytest.raises(RuntimeError, match=r"on GPU 4.*sees 4 GPUs"):
        convert.torch_device(device("gpu", 4))
    with pytest.raises(RuntimeError, match="runs on CPU and CUDA devices"):
        convert.torch_device(device("tpu", 0))
