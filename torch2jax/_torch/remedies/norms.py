"""Normalisation layers: from elementary operators, for derivatives beyond the first."""

import functools
from collections.abc import Sequence

import torch

from torch2jax._errors import StrategyCannotWork
from torch2jax._torch.remedies.row import Operator, Remedy, When, like_original, precise
from torch2jax._torch.tensors import unwrap


def _standardized(x: torch.Tensor, axes: Sequence[int], eps: float) -> torch.Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred * (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _affine(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None
) -> torch.Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> torch.Tensor:
    return _affine(_standardized(precise(x), range(-len(shape), 0), eps), weight, bias)


def _channel_norm(
    first_axes: list[int],
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> torch.Tensor:
    weight, bias, mean, variance = (
        tensor if tensor is None else tensor.reshape(-1, *[1] * (x.dim() - 2))
        for tensor in (weight, bias, mean, variance)
    )
    if own_statistics or mean is None or variance is None:
        axes = [*first_axes, *range(2, x.dim())]
        return _affine(_standardized(precise(x), axes, eps), weight, bias)
    return _affine((precise(x) - mean) * (precise(variance) + eps).rsqrt(), weight, bias)


_batch_norm = functools.partial(_channel_norm, [0])


def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return v * (g / torch.norm_except_dim(precise(v), 2, dim))


def _updates_both_statistics(original: Operator, *args: torch.Tensor) -> torch.Tensor:
    mean, variance, training = args[3:6]
    if training and mean is not None and variance is not None:
        levels = {unwrap(tensor).dim() for tensor in (mean, variance, mean + variance)}
        if len(levels) > 1:
            raise StrategyCannotWork("maps only one of a norm layer's two running statistics")
    return original(*args)


def _row(operator: str, formula: Operator, nodes: str) -> Remedy:
    reason = (
        "The second backward treats the saved statistics as constants, so a third is silently "
        "wrong. So is any derivative of the backward under torch.vmap. Torch 2.16 refuses a third "
        "for batch_norm and instance_norm."
    )
    issue = "https://github.com/pytorch/pytorch/issues/186256"
    return Remedy(operator, When.HIGHER_ORDER, like_original(formula), reason, issue, nodes)


ROWS = (
    _row("layer_norm", _layer_norm, "LayerNorm"),
    _row("batch_norm", _batch_norm, "BatchNorm"),
    _row("instance_norm", functools.partial(_channel_norm, []), "BatchNorm"),
    *(
        Remedy(
            operator,
            When.BATCHED,
            _updates_both_statistics,
            "If only one running statistic has rows, vmap updates a copy of the other.",
        )
        for operator in ("batch_norm", "instance_norm")
    ),
    _row("_weight_norm", _weight_norm, "WeightNorm"),
    # Exported graphs call these directly.
    _row("native_layer_norm", _layer_norm, "LayerNorm"),
    _row("native_batch_norm", _batch_norm, "BatchNorm"),
    _row("_native_batch_norm_legit", _batch_norm, "BatchNorm"),
    _row(
        "_native_batch_norm_legit.no_stats",
        lambda *args: _batch_norm(*args[:3], None, None, *args[3:]),
        "BatchNorm",
    ),
    _row(
        "_batch_norm_with_update",
        lambda *args: _batch_norm(*args[:5], True, *args[5:]),
        "BatchNorm",
    ),
)
