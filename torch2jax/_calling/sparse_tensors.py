"""Builds torch's sparse tensors and reads their entries, with derivatives of every order.

The backward of `torch.sparse_coo_tensor`, and that of a CSR tensor's `values()`, cannot be
differentiated again: their results are cut off from autograd. Forward mode is built on just that
second derivative. `_Assemble` and `_Gather` do the same work, and each is the other's backward.

`indices` is always as in a COO tensor: one row for each batch axis and each sparse axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._torch import torch_private


def assemble(
    indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int], layout: torch.layout
) -> torch.Tensor:
    """A tensor of these entries, which may come in any order. Duplicates are summed."""
    if layout == torch.strided:
        first = indices.new_zeros(indices.shape[1])  # There may be no sparse axis to index.
        return values.new_zeros(1, *shape).index_put((first, *indices), values, accumulate=True)[0]

    def build() -> torch.Tensor:
        coo = _coo(indices.clone(), values.detach().clone(), shape).coalesce()
        return _as_csr(coo) if layout == torch.sparse_csr else coo

    return _Assemble.apply(values, indices, build)


def entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values, sorted and without duplicates."""
    indices = _entries(tensor.detach())[0]
    return indices, _gather(tensor, indices)


def _gather(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    # While it records a backward pass, torch cannot add a dense cotangent, such as that of
    # `tensor @ x`, to the sparse one from here. With a node of its own, they meet as values.
    if made_from := getattr(tensor.grad_fn, "made_from", None):
        tensor = _Assemble.apply(*made_from, tensor.detach)
    return _Gather.apply(tensor, indices)


def _entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if tensor.layout != torch.sparse_csr:
        tensor = (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()
        return tensor.indices(), tensor.values()
    indices = _stored_indices(tensor)
    return _entries(_coo(indices, tensor.values().flatten(0, len(indices) - 2), tensor.shape))


def _stored_indices(csr: torch.Tensor) -> torch.Tensor:
    """Those of a CSR tensor, in the order of its values."""
    columns = csr.col_indices().long()
    rows = torch.repeat_interleave(csr.crow_indices().long().diff().flatten())
    return torch.stack([*unravel(rows, csr.shape[: columns.dim()]), columns.flatten()])


def unravel(positions: torch.Tensor, shape: Sequence[int]) -> list[torch.Tensor]:
    """`torch.unravel_index`, which imports SymPy and refuses empty shapes."""
    strides = [max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return [positions // stride % max(n, 1) for stride, n in zip(strides, shape, strict=True)]


def _coo(indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=True)


def _positions(indices: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Each entry's position in row-major order."""
    positions = indices.new_zeros(indices.shape[1])
    for index, size in zip(indices, shape, strict=False):
        positions = positions * size + index
    return positions


def row_pointers(indices: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Where each row starts and ends in its matrix, for sorted entries."""
    rows = shape[: len(indices) - 1]
    counts = torch.bincount(_positions(indices[:-1], rows), minlength=math.prod(rows))
    return torch.nn.functional.pad(counts.view(rows).cumsum(-1), (1, 0))


def _as_csr(coo: torch.Tensor) -> torch.Tensor:
    indices, values = coo.indices(), coo.values()
    pointers = row_pointers(indices, coo.shape)
    counts = pointers[..., -1].unique().tolist() or [0]
    if len(counts) > 1:
        raise BridgeError(
            f"the matrices of a batched BCSR have from {counts[0]} to {counts[-1]} entries, but "
            "torch needs the same number in each. Pass a BCOO, or map over them with jax.vmap."
        )
    each = (*pointers.shape[:-1], counts[0])
    columns, values = indices[-1].reshape(each), values.reshape(*each, *values.shape[1:])
    return torch.sparse_csr_tensor(pointers, columns, values, coo.shape, check_invariants=False)


class _Assemble(torch.autograd.Function):
    """The sparse tensor from `build()`, as a function of the `values` that it has at `indices`."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, indices: torch.Tensor, build: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        ctx.save_for_backward(indices)
        ctx.made_from = values, indices
        return build()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Gather.apply(cotangent, *ctx.saved_tensors), None, None


class _Gather(torch.autograd.Function):
    """A tensor's elements at `indices`, whatever its layout and whichever entries it stores."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(indices)
        ctx.shape, ctx.layout = tuple(tensor.shape), tensor.layout
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            stored, values = _entries(tensor)
            if len(stored) == len(indices):
                have, want = _positions(stored, ctx.shape), _positions(indices, ctx.shape)
                found = torch.searchsorted(have, want)
                is_stored = torch.cat([have, have.new_full((1,), -1)])[found] == want
                zero = values.new_zeros(1, *values.shape[1:])
                return torch.cat([values, zero])[torch.where(is_stored, found, len(have))]
            tensor = tensor.to_dense()
        return tensor[None][(indices.new_zeros(indices.shape[1]), *indices)]

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (indices,) = ctx.saved_tensors
        return assemble(indices, cotangent, ctx.shape, ctx.layout), None


class TwiceDifferentiable(torch.overrides.TorchFunctionMode):
    """Gives the function's sparse constructors, `values()` and `to_dense()` those derivatives."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[torch.Tensor] = []

    def refuse_lost_writes(self) -> None:
        """torch's `values()` is a view and ours a copy, so a write to it would change nothing."""
        if any(map(torch_private.version, self._copies)):
            raise BridgeError(
                "writes to the values() of a sparse tensor that is being differentiated. "
                "Build a new sparse tensor from the new values instead."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.Tensor.values and result.requires_grad:
            tensor = args[0]
            if tensor.layout in (torch.sparse_coo, torch.sparse_csr):
                indices = tensor.indices() if tensor.is_sparse else _stored_indices(tensor)
                self._copies.append(_gather(tensor, indices).view(result.shape))
                return self._copies[-1]
        elif func is torch.Tensor.to_dense and result.requires_grad:
            # With options, or for a tensor that is not ours, keep torch's own first derivative.
            if len(args) + len(kwargs) == 1 and hasattr(args[0].grad_fn, "made_from"):
                return assemble(*entries(args[0]), result.shape, torch.strided)
        elif func in (torch.sparse_coo_tensor, torch.sparse_csr_tensor) and result.requires_grad:
            position = 1 if result.is_sparse else 2
            values = args[position] if len(args) > position else kwargs["values"]
            if isinstance(values, torch.Tensor) and values.requires_grad:
                if result.is_sparse:
                    given = args[0] if args else kwargs["indices"]
                    indices = torch.as_tensor(given, dtype=torch.int64, device=result.device)
                else:
                    indices = _stored_indices(result)
                    values = values.flatten(0, len(indices) - 2)
                return _Assemble.apply(values.to(result.dtype), indices, result.detach)
        return result
