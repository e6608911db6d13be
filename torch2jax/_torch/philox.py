"""The common random operators on the CPU, for all rows of a `Stream` at once.

`cpp/philox.h` computes each element from the row's seed, the draw's number and the element's index.
So a row gets the same values in a batch as alone, however its tensors are laid out in memory.

Each function here returns None for arguments that are unusual or invalid. Torch's own kernel then
makes the draw, or raises its own error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch2jax import _native
from torch2jax._torch import torch_private
from torch2jax._torch.seeding import Stream
from torch2jax._torch.tensors import has_memory, is_plain, unwrap
from torch2jax._torch.torch_private import RandomCall

_KERNELS = _native.CounterDraws(torch_private.TORCH_LIBRARY)
# The dtype in which the values of each are made.
_FLOATS = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.float32,
    torch.bfloat16: np.float32,
}
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8

# Gives the values of an operator's tensor as a new plain one, contiguous, with the rows in front.
RowsOf = Callable[[torch.Tensor], torch.Tensor]


def draw(call: RandomCall, stream: Stream, rows_of: RowsOf) -> torch.Tensor | None:
    """The values that the operator would write or return, with the rows in front."""
    operator = _OPERATORS.get(call.name)
    if operator is None or stream.generators or "out" in call.arguments:
        return None
    arguments = [value for name, value in call.arguments.items() if name != "generator"]
    if not all(_is_dense_on_cpu(x) for x in arguments if isinstance(x, torch.Tensor)):
        return None
    values = operator(stream, rows_of, *arguments)
    if values is None:
        return None
    stream.count += 1
    with torch_private.plain_draws():
        return torch.from_numpy(values)


def result_dtype(call: RandomCall) -> torch.dtype:
    """Of an operator that returns its draw."""
    if call.name == "multinomial":
        return torch.int64
    return next(x.dtype for x in call.arguments.values() if isinstance(x, torch.Tensor))


def _run(
    kernel: Callable[..., object], stream: Stream, shape: torch.Size, dtype: Any, *arguments: object
) -> np.ndarray:
    values = np.empty((len(stream.seeds), *shape), dtype)
    kernel(stream.seeds, stream.count, values, *arguments)
    return values


def _as_array(rows: torch.Tensor) -> np.ndarray:
    with torch_private.plain_draws():
        return (rows.float() if rows.itemsize < 4 else rows).numpy()


def _is_dense_on_cpu(tensor: torch.Tensor) -> bool:
    plain = unwrap(tensor)
    is_dense = (is_plain(plain) and not plain.is_nested) or has_memory(plain)
    return is_dense and plain.is_cpu


def _uniform(
    stream: Stream, _: RowsOf, like: torch.Tensor, low: float = 0.0, high: float = 1.0
) -> np.ndarray | None:
    if like.dtype not in _FLOATS:
        return None
    is_unit = (low, high) == (0, 1)
    if not is_unit:
        is_finite = max(-low, high, high - low) <= torch.finfo(like.dtype).max
        if like.itemsize < 4 or not (low <= high and is_finite):
            return None
    values = _run(_KERNELS.uniform, stream, like.shape, _FLOATS[like.dtype], low, high)
    if like.itemsize < 4:  # Rounding to the nearest would sometimes give 1.
        step = torch.finfo(like.dtype).eps / 2
        return np.floor(values / step) * step
    return values


def _fill_normal(
    stream: Stream, _: RowsOf, like: torch.Tensor, mean: float = 0.0, std: float = 1.0
) -> np.ndarray | None:
    if like.dtype not in _FLOATS or not std >= 0:
        return None
    return _run(_KERNELS.normal, stream, like.shape, _FLOATS[like.dtype], mean, std)


def _normal(stream: Stream, rows_of: RowsOf, mean: Any, std: Any = 1.0) -> np.ndarray | None:
    tensors = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
    if not all(x.dtype in _FLOATS and x.dtype == tensors[0].dtype for x in tensors):
        return None
    like = torch.broadcast_tensors(*tensors)[0]
    mean, std = (
        _as_array(rows_of(x.expand_as(like))) if isinstance(x, torch.Tensor) else x
        for x in (mean, std)
    )
    if not np.min(std, initial=0) >= 0:
        return None
    values = _run(_KERNELS.normal, stream, like.shape, _FLOATS[like.dtype], 0.0, 1.0)
    with np.errstate(all="ignore"):  # Torch does not warn of an infinite result.
        values *= std
        values += mean
    return values


def _exponential(
    stream: Stream, _: RowsOf, like: torch.Tensor, rate: float = 1.0
) -> np.ndarray | None:
    if like.dtype not in _FLOATS or not rate > 0:
        return None
    return _run(_KERNELS.exponential, stream, like.shape, _FLOATS[like.dtype], rate)


def _bernoulli(
    stream: Stream, rows_of: RowsOf, like: torch.Tensor, p: Any = 0.5
) -> np.ndarray | None:
    if not (like.dtype in _FLOATS or like.dtype in _INTEGERS or like.dtype == torch.bool):
        return None
    if not isinstance(p, torch.Tensor):
        # Torch converts bytes to floats faster than it does booleans.
        return _run(_KERNELS.bernoulli, stream, like.shape, np.uint8, p) if 0 <= p <= 1 else None
    if p.dtype not in _FLOATS:
        return None
    chances = _as_array(rows_of(p.expand(like.shape)))
    if not (chances.min(initial=0) >= 0 and chances.max(initial=0) <= 1):
        return None
    uniform = _run(_KERNELS.uniform, stream, like.shape, chances.dtype, 0.0, 1.0)
    return (uniform < chances).view(np.uint8)


def _integers(stream: Stream, _: RowsOf, like: torch.Tensor, *bounds: Any) -> np.ndarray | None:
    if not bounds or bounds[-1] is None:
        return None
    low, high = (0, *bounds)[-2:]
    if like.dtype in _FLOATS:  # Beyond these, it has no room for every integer.
        most = int(2 / torch.finfo(like.dtype).eps)
        least = -most
    elif like.dtype in _INTEGERS:
        least, most = torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max
    else:
        return None
    if not least <= low < high <= most + 1:
        return None
    return _run(_KERNELS.integers, stream, like.shape, np.int64, low, high)


def _multinomial(
    stream: Stream, rows_of: RowsOf, weights: torch.Tensor, count: int, replacement: bool = False
) -> np.ndarray | None:
    if not (weights.dtype in _FLOATS and weights.dim() in (1, 2) and weights.numel()):
        return None
    *distributions, categories = weights.shape
    if count <= 0 or (count > categories and not replacement):
        return None
    table = _as_array(rows_of(weights)).reshape(len(stream.seeds), -1, categories)
    samples = np.empty((*table.shape[:2], count), np.int64)
    if not _KERNELS.multinomial(stream.seeds, stream.count, samples, table, replacement):
        return None
    return samples.reshape(len(samples), *distributions, count)


_OPERATORS: dict[str, Callable[..., np.ndarray | None]] = {
    "uniform_": _uniform,
    "normal_": _fill_normal,
    "normal": _normal,
    "exponential_": _exponential,
    "bernoulli_": _bernoulli,
    "random_": _integers,
    "multinomial": _multinomial,
}
