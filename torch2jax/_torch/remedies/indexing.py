"""Operators that pick elements, and whose batching rules are wrong.

Most keep the value, and a gradient is wrong only if it is of the whole batch: `grad(vmap(f))`.
"""

import torch

from torch2jax._torch.remedies.row import Operator, Remedy, When, with_derivatives_of


def _embedding(
    original: Operator,
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    # JAX gets a dense gradient anyway, and a sparse one cannot be batched.
    rows = original(weight, indices)
    if by_frequency and indices.numel():
        flat = indices.flatten().long()
        counts = flat.new_zeros(len(weight)).scatter_add(0, flat, torch.ones_like(flat))
        rows = with_derivatives_of(rows / counts.gather(0, flat).view(*indices.shape, 1), rows)
    if padding >= 0:
        rows = torch.where((indices == padding).unsqueeze(-1), rows.detach(), rows)
    return rows


def _select_scatter(
    original: Operator, x: torch.Tensor, source: torch.Tensor, dim: int, index: int
) -> torch.Tensor:
    if x.select(dim, index).shape != source.shape:  # Let torch say so.
        return original(x, source, dim, index)
    dim, index = dim % x.dim(), index % x.shape[dim]
    return torch.slice_scatter(x, source.to(x.dtype).unsqueeze(dim), dim, index, index + 1)


def _index_fill(
    original: Operator, x: torch.Tensor, dim: int, index: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    if value.dim():  # Let torch say so.
        return original(x, dim, index, value)
    chosen = torch.zeros(x.shape, dtype=torch.bool, device=x.device).index_fill(dim, index, True)
    return torch.where(chosen, value.to(x), x)


def _extreme(name: str, over_axes: Operator) -> Remedy:
    return Remedy(
        name,
        When.BATCHED_DERIVATIVE,
        lambda original, x: over_axes(x.flatten(), 0) if x.numel() else original(x),
        "Its batching rule gives the first of tied elements the gradient that they should share.",
    )


ROWS = (
    Remedy(
        "embedding",
        When.BATCHED_DERIVATIVE,
        _embedding,
        "Its batching rule joins the rows' tables and indices, so padding_idx holds only for the "
        "first table, and scale_grad_by_freq counts over the whole batch.",
    ),
    Remedy(
        "select_scatter",
        When.BATCHED_DERIVATIVE,
        _select_scatter,
        "Its batching rule writes the source once for each index along the axis, and the "
        "gradient counts each write.",
    ),
    Remedy(
        "index_fill.int_Tensor",
        When.BATCHED,
        _index_fill,
        "Its batching rule can fill every row with one row's value, or drop the value's gradient.",
    ),
    _extreme("max", torch.amax),
    _extreme("min", torch.amin),
)
