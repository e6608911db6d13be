"""Copies an input without waking OpenMP's threads.

After torch's own copy of a large tensor they spin for some 20 ms, on the cores that XLA then needs.
"""

import ctypes
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

# Torch copies fewer elements than this on the calling thread.
_GRAIN_SIZE = 2**15


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() >= _GRAIN_SIZE and _is_plain_memory(tensor):
        return _SerialCopy.apply(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and get_proxy_mode() is None
    if not is_plain or torch.func.debug_unwrap(tensor) is not tensor:
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg()
    is_dense = tensor.is_cpu and tensor.is_contiguous() and not is_lazy
    return is_dense and tensor.data_ptr() != 0  # One that torch knows to be zero has no memory.


class _SerialCopy(torch.autograd.Function):
    generate_vmap_rule = True  # The tensor has no rows, but a `vmap` may be active.

    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        copy = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        return copy

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return cotangent

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor) -> torch.Tensor:
        return tangent
