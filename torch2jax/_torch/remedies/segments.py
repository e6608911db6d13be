"""Derivatives of every order for lookups and reductions over segments."""

import torch
import torch.nn.functional as F

from torch2jax._torch.remedies.row import (
    Operator,
    Remedy,
    When,
    precise,
    where_recorded,
    with_derivatives_of,
)

_SUM, _MEAN, _MAX = range(3)


def _segments(starts: torch.Tensor, count: int) -> torch.Tensor:
    """For each of `count` items, how many segments start at it or before."""
    items = torch.arange(count, dtype=starts.dtype, device=starts.device)
    items = items.expand(*starts.shape[:-1], count).contiguous()
    return torch.searchsorted(starts.contiguous(), items, right=True)


def _cotangents_of_items(
    grad: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, padding: int
) -> torch.Tensor:
    """Each item gets the cotangent of its bag. Padding gets zero, as do items after all bags."""
    rows = F.pad(precise(grad), (0, 0, 1, 1))[_segments(offsets, len(indices))]
    return rows.masked_fill((indices == padding).unsqueeze(1), 0)


def _bag_backward(
    original: Operator,
    grad: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    bags: torch.Tensor,
    sizes: torch.Tensor,
    winners: torch.Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    item_weights: torch.Tensor | None,
    padding: int = -1,
) -> torch.Tensor:
    total = precise(grad).new_zeros(count, grad.shape[1])
    bag_sizes = sizes[: len(grad), None]
    if mode == _MAX:
        rows = precise(grad).masked_fill(bag_sizes == 0, 0)
        return total.scatter_add(0, winners[: len(grad)].long().clamp(min=0), rows).to(grad.dtype)
    shares = precise(grad) / bag_sizes.clamp(min=1) if mode == _MEAN else grad
    rows = _cotangents_of_items(shares, indices, offsets, padding)
    rows = rows if item_weights is None else rows * item_weights.unsqueeze(1)
    total = total.index_add(0, indices.long(), rows)
    if by_frequency:
        # The CPU's kernel divides some rows by the count of another row. Forward mode must agree
        # with the gradient all the same, so the kernel is asked for its factors.
        ones = torch.ones(len(grad), 1, dtype=total.dtype, device=grad.device)
        lookup = (ones, indices, offsets, bags, sizes, winners, count)
        scaled, plain = (original(*lookup, on, _SUM, False, None, padding) for on in (True, False))
        total = total * (scaled / plain.clamp(min=1))
    return total.to(grad.dtype)


def _item_weights_backward(
    _: Operator,
    grad: torch.Tensor,
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    bags: torch.Tensor,
    mode: int,
    padding: int = -1,
) -> torch.Tensor:
    rows = _cotangents_of_items(grad, indices, offsets, padding)
    return (rows * table[indices.long()]).sum(1).to(grad.dtype)


def _embedding_backward(
    original: Operator,
    grad: torch.Tensor,
    indices: torch.Tensor,
    count: int,
    padding: int,
    by_frequency: bool,
    sparse: bool,
) -> torch.Tensor:
    if by_frequency:
        flat = indices.reshape(-1).long()
        counts = flat.new_zeros(count).scatter_add(0, flat, torch.ones_like(flat))
        grad = grad / counts[flat].reshape(*indices.shape, 1)
    return original(grad, indices, count, padding, False, False)


def _segment_reduce(
    original: Operator,
    data: torch.Tensor,
    reduce: str,
    *,
    lengths: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    **rest: object,
) -> torch.Tensor:
    value = original(
        data.detach(), reduce, lengths=lengths, offsets=offsets, axis=axis, initial=initial, **rest
    )
    if offsets is None:
        assert lengths is not None  # The original has checked that.
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
    axis %= data.dim()
    segments = _segments(offsets, data.shape[axis])
    segments = segments.reshape(*segments.shape, *[1] * (data.dim() - axis - 1)).expand(data.shape)
    shape = list(value.shape)
    shape[axis] += 2  # For the items before the first segment, and after the last.
    reduced = data.new_full(shape, initial or 0).scatter_reduce(
        axis,
        segments,
        data,
        {"max": "amax", "min": "amin"}.get(reduce, reduce),
        include_self=initial is not None and reduce != "mean",
    )
    return with_derivatives_of(reduced.narrow(axis, 1, value.shape[axis]), value)


ROWS = (
    Remedy(
        "_embedding_bag_backward",
        When.HIGHER_ORDER,
        where_recorded(_bag_backward),
        "It has no derivative.",
    ),
    Remedy(
        "_embedding_bag_per_sample_weights_backward",
        When.HIGHER_ORDER,
        where_recorded(_item_weights_backward),
        "It has no derivative.",
    ),
    Remedy(
        "embedding_backward",
        When.HIGHER_ORDER,
        where_recorded(_embedding_backward),
        "Its derivative forgets scale_grad_by_freq, and a sparse result cannot be pushed through.",
    ),
    Remedy(
        "segment_reduce",
        When.HIGHER_ORDER,
        _segment_reduce,
        "Its backward has no derivative.",
        nodes="SegmentReduce",
    ),
)
