"""The values of the tensors and NumPy arrays inside a user's objects."""

import ctypes
import mmap
from collections.abc import Hashable

import numpy as np
import torch

from torch2jax import _native
from torch2jax._objects.structure import Array
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory, same_bits


def is_readable(array: Array) -> bool:
    """Whether its values are in one block of memory, to be compared and copied."""
    return not array.dtype.hasobject if isinstance(array, np.ndarray) else has_memory(array)


def can_change(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return is_readable(array) and array.flags.writeable and not _is_in_a_file(array)
    return is_readable(array)


def checksum(array: Array) -> Hashable:
    """Equal for equal values. All of them are read."""
    if isinstance(array, np.ndarray):
        flat = _bytes_of(array) if is_readable(array) and not _is_in_a_file(array) else b""
        return array.shape, array.dtype.str, _native.checksum(memoryview(flat))  # type: ignore[arg-type]
    with torch_private.plain_tensors():
        if array.is_nested:
            return tuple(map(checksum, torch_private.parts_of(array) or array.unbind()))
        if array.is_mkldnn:
            return checksum(array.to_dense())
        if array.layout != torch.strided:
            coo = array.detach().to_sparse_coo().coalesce()
            return (
                str(array.layout),
                tuple(array.shape),
                *map(checksum, (coo.indices(), coo.values())),
            )
        if array.is_quantized:
            return checksum(array.dequantize())
        if not is_readable(array):
            return tuple(map(checksum, torch_private.parts_of(array)))
        return tuple(array.shape), str(array.dtype), torch_private.checksum(array)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    """A view whose elements overlap, such as sliding windows, is not expanded."""
    start, end = np.lib.array_utils.byte_bounds(array)
    if end - start < array.nbytes:
        return np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def memory_owner(array: np.ndarray) -> object:
    """What it is a view of in the end, such as a file or a tensor. None if that is an array."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base


def _is_in_a_file(array: np.ndarray) -> bool:
    """It may be larger than memory, and other processes may write to it."""
    return isinstance(memory_owner(array), mmap.mmap)


def copy_of(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array.copy()
    with torch_private.plain_tensors():
        return array.detach().clone()


def same_values(array: Array, copy: Array) -> bool:
    if isinstance(array, np.ndarray):
        return checksum(array) == checksum(copy)
    with torch_private.plain_tensors():
        return isinstance(copy, torch.Tensor) and same_bits(array, copy)
