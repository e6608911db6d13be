"""Finds differentiable work that the function hands to another thread.

`torch.func.vjp` records only on its own thread, and gives such work a zero gradient. Plain autograd
records on any. So where another thread could take work, the plain tensors beneath the transform's
wrappers record too. An operator on this thread then adds one node to each of the two graphs, and an
operator on another thread adds one to the plain graph alone.

Under `torch.vmap` that holds only for tensors without rows, since a batching rule runs other
operators on the plain tensors. That is enough: torch refuses one with rows on another thread.
"""

import _thread
import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from torch2jax import _native
from torch2jax._programs import audit
from torch2jax._programs.program import Tensors
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import is_batched, tensors_in, unwrap


class UsedAnotherThread(Exception):
    """Not proof that `torch.func.vjp` cannot work: a library may only have been starting up."""

    def __init__(self) -> None:
        super().__init__("torch.func.vjp cannot see work on another thread")


def on_this_thread(forward: Callable[[], Tensors], leaves: Tensors, is_vmapped: bool) -> Tensors:
    """`forward()`, or `UsedAnotherThread`. Call it inside the transform that tracks `leaves`."""
    if not _thread._count():  # Then only a thread that the function starts could do any work.
        started = _native.threads_started()
        results = forward()
        if _native.threads_started() != started:
            raise UsedAnotherThread
        return results

    leaves = [leaf for leaf in leaves if not is_batched(leaf)]
    if not leaves:
        return forward()
    plain_leaves = list(map(unwrap, leaves))
    torch_private.require_grad_in_transform([x for x in plain_leaves if not x.requires_grad])
    roots = _RootsWithoutRows()
    if is_vmapped:
        with roots:
            results = forward()
    else:
        results = forward()
    with torch_private.without_overrides():
        roots.add(results)
        if _count_dependents(roots.wrapped, leaves) != _count_dependents(roots.plain, plain_leaves):
            raise UsedAnotherThread
    return results


class _RootsWithoutRows(torch.overrides.TorchFunctionMode):
    """The last nodes of the part of both graphs that has no rows. As a mode it sees operands."""

    def __init__(self) -> None:
        super().__init__()
        self._level = torch_private.transform_depth()
        self.wrapped: list[Node | None] = []
        self.plain: list[Node | None] = []

    def add(self, values: Sequence[object]) -> None:
        for tensor in tensors_in(values):
            if not is_batched(tensor):
                wrapper = torch_private.wrapper_at_level(tensor, self._level)
                self.wrapped.append(None if wrapper is None else wrapper.grad_fn)
                self.plain.append(unwrap(tensor).grad_fn)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with torch_private.without_overrides():
            # The bridge asks questions of plain tensors, which would pass for another thread's. An
            # operator that matters gives a result with a node, or assigns as `__setitem__` does.
            if result is None or any(unwrap(each).grad_fn for each in tensors_in(result)):
                self.add([*args, *kwargs.values()])
        return result


def _count_dependents(roots: Sequence[Node | None], leaves: Tensors) -> int:
    """The nodes between `roots` and `leaves`. Captured tensors add others to the plain graph."""
    ends = [leaf.grad_fn for leaf in leaves if leaf.grad_fn is not None]
    identities = set(map(id, leaves))
    users: dict[Node | None, list[Node]] = collections.defaultdict(list)
    for node in audit.nodes_behind(roots, ends):
        if id(getattr(node, "variable", None)) in identities:
            ends.append(node)
        for following, _ in node.next_functions:
            users[following].append(node)
    dependents: set[Node] = set()
    pending = list(ends)
    for node in pending:
        dependents.update(found := users.pop(node, ()))
        pending += found
    return len(dependents)
