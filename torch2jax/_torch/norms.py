"""Normalisation layers from elementary operators, for derivatives beyond the first.

torch's fused ones treat their saved statistics as constants in the second backward, so a third is
silently wrong. So is any derivative of their backward under `torch.vmap`.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch2jax._torch import torch_private


def _precise(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardized(x: torch.Tensor, axes: Sequence[int], eps: float) -> torch.Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred * (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _affine(x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    x: torch.Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> torch.Tensor:
    return _affine(_standardized(_precise(x), range(-len(shape), 0), eps), weight, bias)


def _channel_norm(first_axes: list[int], x: torch.Tensor, *args: Any) -> torch.Tensor:
    mean: Any
    variance: Any
    weight, bias, mean, variance = (
        tensor if tensor is None else tensor.reshape(-1, *[1] * (x.dim() - 2))
        for tensor in args[:4]
    )
    own_statistics, _, eps = args[4:7]
    if own_statistics:
        return _affine(
            _standardized(_precise(x), [*first_axes, *range(2, x.dim())], eps), weight, bias
        )
    return _affine((_precise(x) - mean) * (_precise(variance) + eps).rsqrt(), weight, bias)


def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return v * (g / torch.norm_except_dim(_precise(v), 2, dim))


_ELEMENTARY = torch_private.Replacements(
    {
        "layer_norm": _layer_norm,
        "batch_norm": functools.partial(_channel_norm, [0]),
        "instance_norm": functools.partial(_channel_norm, []),
        "_weight_norm": _weight_norm,
    }
)


def elementary() -> contextlib.AbstractContextManager[Any]:
    return _ELEMENTARY.on_this_thread()
