"""Reads an autograd graph: what it holds, and where a derivative would silently go missing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._programs.program import Tensors
from torch2jax._torch import torch_private

_BYTES_PER_NODE = 1024


def nodes(roots: Tensors, leaves: Tensors = (), since: int = 0) -> list[Any]:
    """The nodes between `roots` and `leaves`, leaving out those numbered below `since`."""
    seen: set[Any] = {None, *(leaf.grad_fn for leaf in leaves)}
    pending: list[Any] = [root.grad_fn for root in roots]
    found = []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if not since or torch_private.node_number(node) >= since:
                found.append(node)
                pending += [following for following, _ in node.next_functions]
    return found


def bytes_held(graph_nodes: Sequence[Any], others: Tensors) -> int:
    """The memory that keeping a graph costs. A module's parameters exist without it."""
    tensors = [torch_private.unwrap(tensor) for tensor in others]
    for node in graph_nodes:
        tensors += torch_private.saved_tensors(node)
    sizes = {}
    for tensor in tensors:
        if not torch_private.is_parameter(tensor):
            try:
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
            except RuntimeError:  # Sparse and other tensors without one storage.
                continue
    return sum(sizes.values()) + _BYTES_PER_NODE * len(graph_nodes)


def refuse_missing_derivatives(graph_nodes: Sequence[Any]) -> None:
    if any(map(torch_private.is_missing_derivative, graph_nodes)):
        raise BridgeError(
            "calls a custom operator that has no backward, which torch would count as zero. "
            "Give it one with torch.library.register_autograd, or detach its inputs."
        )


class _Backward:
    """One run of a custom backward whose results will be differentiated."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.cotangents: Sequence[Any] = ()
        self.results: Sequence[Any] = ()
        self.since = 0

    def before(self, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        # Each gets a node of its own, to look for behind the results.
        self.since = torch_private.next_node_number()
        self.cotangents = [
            c if c is None else (c if c.requires_grad else c.detach().requires_grad_()).clone()
            for c in cotangents
        ]
        self._marks = {c.grad_fn for c in self.cotangents if c is not None}
        return tuple(self.cotangents)

    def after(self, results: Sequence[Any], _: Any) -> None:
        edges = self.node.next_functions
        self.results = [
            r for r, (edge, _) in zip(results, edges, strict=True) if edge and r is not None
        ]

    def check(self) -> None:
        cut = [r for r in self.results if self._marks.isdisjoint(nodes([r], since=self.since))]
        cotangents = [c for c in self.cotangents if c is not None]
        if (cut and not self._are_constant_zeros(cut)) or loses_a_part(self.results, cotangents):
            raise not_differentiable(f"the backward of {self.node.name().removesuffix('Backward')}")

    def _are_constant_zeros(self, cut: Tensors) -> bool:
        if any(result.requires_grad or result.any() for result in cut):
            return False
        # Zeros by coincidence do not stay zeros when the cotangent is NaN.
        poison = [
            c if c is None else torch.full_like(c, torch.nan).requires_grad_()
            for c in self.cotangents
        ]
        with torch.enable_grad():
            again = torch_private.run_backward(self.node, poison)
        return sum(r is not None and not r.requires_grad and not r.any() for r in again) >= len(cut)


def loses_a_part(results: Tensors, cotangents: Tensors) -> bool:
    """For a linear h(c), <h, h> = <d<h, h0>/dc, c>. A part outside autograd breaks that."""
    if not results or any(torch_private.is_batched(t) for t in (*results, *cotangents)):
        return False
    values = [result.detach() for result in results]
    pairs = [pair for pair in zip(results, values, strict=True) if pair[0].requires_grad]
    back: Any = [None] * len(cotangents)
    if pairs:
        roots, seeds = zip(*pairs, strict=True)
        try:
            back = torch_private.grad(roots, cotangents, seeds, keep=True, differentiable=False)
        except RuntimeError:  # If the requested derivative needs this one, it will say so itself.
            return False
    whole, followed = _dot(values, values), _dot(back, cotangents)
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (*results, *cotangents))
    # Where the terms of h cancel, as a softmax's do, all that is left of it is rounding.
    rounding = min(1000 * eps, 0.1) * (_dot(back, back) * _dot(cotangents, cotangents)) ** 0.5
    return abs(whole - followed) > (0.01 if eps < 1e-6 else 0.2) * whole + rounding + 1e-20


def _dot(left: Sequence[Any], right: Sequence[Any]) -> float:
    total = 0.0
    for a, b in zip(left, right, strict=True):
        if a is not None:
            a, b = (torch_private.unwrap(tensor).detach() for tensor in (a, b))
            total += (
                (a.conj() * b.to(torch.promote_types(b.dtype, torch.float64))).sum().real.item()
            )
    return total


def not_differentiable(culprit: str) -> BridgeError:
    return BridgeError(
        f"{culprit} cannot itself be differentiated: it is once_differentiable, leaves autograd "
        "(through NumPy, say), or is not linear in its cotangent. Forward mode and higher "
        "derivatives need it in differentiable torch operations; jax.grad and jax.jacrev do not."
    )


@contextlib.contextmanager
def differentiable_backwards(custom_nodes: Sequence[Any]) -> Iterator[None]:
    """Refuse a backward pass in which a custom node cuts its result off from its cotangent."""
    backwards = [_Backward(node) for node in custom_nodes]
    with contextlib.ExitStack() as hooks:
        for backward in backwards:
            hooks.enter_context(backward.node.register_prehook(backward.before))
            hooks.enter_context(backward.node.register_hook(backward.after))
        yield
    for backward in backwards:
        if backward.results:
            backward.check()
