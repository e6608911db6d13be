"""Derivatives of every order for `cdist` and `pdist`. At zero distance all of them are zero."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch2jax._torch.remedies.row import Operator, Remedy, When, where_recorded

Tensors = tuple[torch.Tensor, ...]
# The differences of all pairs in all coordinates are never held at once, beyond this many.
_MOST_DIFFERENCES = 2**22


class _Recomputed(torch.autograd.Function):
    """`function(*tensors)`, which saves only its inputs, in derivatives of any order.

    `torch.utils.checkpoint` does that for the first order alone, and not under `torch.func`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Callable[..., Tensors], *tensors: torch.Tensor) -> Tensors:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        function, inputs = ctx.function, ctx.saved_tensors
        count = len(inputs)

        def pullback(*tensors: torch.Tensor) -> Tensors:
            return torch.func.vjp(function, *tensors[:count])[1](tensors[count:])

        return None, *_Recomputed.apply(pullback, *inputs, *cotangents)


def _pull(
    p: float, grad: torch.Tensor, x: torch.Tensor, y: torch.Tensor, distance: torch.Tensor
) -> Tensors:
    """The cotangent of `x`, with torch's choices at ties and zeros."""
    difference, distance = x.unsqueeze(-2) - y.unsqueeze(-3), distance.unsqueeze(-1)
    if p == 1:
        slope = difference.detach().sign()
    elif p == math.inf:
        slope = difference.detach().sign() * (difference.abs() == distance)
    else:
        ratio = difference / distance.masked_fill(distance == 0, 1)
        grad = grad.masked_fill(distance.squeeze(-1) == 0, 0)
        if p % 2 == 0:
            slope = ratio if p == 2 else ratio ** (p - 1)
        else:  # Masking only the result would leave zero times infinity in its derivative.
            slope = ratio.detach().sign() * ratio.abs().masked_fill(ratio == 0, 1) ** (p - 1)
    return ((grad.unsqueeze(-1) * slope).sum(-2),)


def _cdist_backward(
    _: Operator,
    grad: torch.Tensor,
    x: torch.Tensor,
    y: torch.Tensor,
    p: float,
    distance: torch.Tensor,
) -> torch.Tensor:
    differences = distance.numel() * x.shape[-1]
    if p == 0 or not differences:
        return x.new_zeros((*distance.shape[:-1], x.shape[-1]))
    pull = functools.partial(_pull, p)
    if differences <= _MOST_DIFFERENCES:
        return pull(grad, x, y, distance)[0]
    rows = max(x.shape[-2] * _MOST_DIFFERENCES // differences, 1)
    parts = zip(*(tensor.split(rows, -2) for tensor in (grad, x, distance)), strict=True)
    return torch.cat([_Recomputed.apply(pull, g, part, y, d)[0] for g, part, d in parts], -2)


def _pdist_backward(
    original: Operator, grad: torch.Tensor, x: torch.Tensor, p: float, distance: torch.Tensor
) -> torch.Tensor:
    count = x.shape[0]
    i = torch.arange(count, device=x.device)
    low, high = torch.minimum(i, i[:, None]), torch.maximum(i, i[:, None])
    # Each pair's place in the flat upper triangle, after a zero for the diagonal.
    place = (low * (2 * count - low - 3) // 2 + high) * (low != high)
    grad, distance = (F.pad(flat, (1, 0))[place] for flat in (grad, distance))
    return _cdist_backward(original, grad, x, x, p, distance)


def _euclidean_dist(_: Operator, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """torch's own product, so that the rounding is the same."""
    x_norm, y_norm = x.square().sum(-1, keepdim=True), y.square().sum(-1, keepdim=True)
    left = torch.cat([x * -2, x_norm, torch.ones_like(x_norm)], -1)
    right = torch.cat([y, torch.ones_like(y_norm), y_norm], -1)
    square = left @ right.mT
    zero = square <= 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def _batched_alike(
    original: Operator,
    grad: torch.Tensor,
    x: torch.Tensor,
    y: torch.Tensor,
    p: float,
    distance: torch.Tensor,
) -> torch.Tensor:
    zero = grad.new_zeros(()) + distance.new_zeros(())  # It has the batch axes of both.
    return original((grad + zero).contiguous(), x + zero, y + zero, p, distance + zero)


ROWS = (
    Remedy(
        "_cdist_backward",
        When.HIGHER_ORDER,
        where_recorded(_cdist_backward),
        "It has no derivative.",
        "https://github.com/pytorch/pytorch/issues/83510",
    ),
    Remedy(
        "_cdist_backward",
        When.BATCHED_DERIVATIVE,
        _batched_alike,
        "Where the cotangent is batched and the points are not, every row gets the first's result.",
    ),
    Remedy(
        "_pdist_backward",
        When.HIGHER_ORDER,
        where_recorded(_pdist_backward),
        "It has no derivative.",
        "https://github.com/pytorch/pytorch/pull/188901",
    ),
    Remedy(
        "_euclidean_dist",
        When.HIGHER_ORDER,
        _euclidean_dist,
        "Its backward divides by a zero distance and masks the result, whose derivative is NaN.",
        nodes="EuclideanDist",
    ),
)
