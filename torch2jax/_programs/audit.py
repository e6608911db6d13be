"""Reads an autograd graph: what it holds, and where a derivative would silently go missing."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.autograd.graph import Node

from torch2jax import _native
from torch2jax._errors import BridgeError
from torch2jax._objects.kinds import Contents
from torch2jax._objects.structure import Structure, without_globals
from torch2jax._programs.program import Nodes, Tensors
from torch2jax._torch import read_only, torch_private
from torch2jax._torch.tensors import has_memory, is_batched, unwrap

Gradients = Sequence[torch.Tensor | None]

_BYTES_PER_NODE = 1024
# The class of every node that torch has no Python class for, those of C++ extensions included.
_UNREGISTERED = "CppFunction"
# The classes of torch's own formulas that have been met. There are some hundreds in all.
_own_formulas: set[type] = set()

node_of = operator.attrgetter("grad_fn")


class NotDifferentiable(BridgeError):
    """A backward pass cannot itself be differentiated."""

    def __init__(self, culprit: str) -> None:
        super().__init__(
            f"{culprit} cannot itself be differentiated: it is once_differentiable, leaves "
            "autograd (through NumPy, say), or is not linear in its cotangent. Second derivatives "
            "need it in differentiable torch operations; first ones do not."
        )


def nodes_between(roots: Tensors, stops: Iterable[Node | None]) -> list[Node]:
    """The nodes that `roots` were computed by, up to but without `stops`."""
    return nodes_behind(map(node_of, roots), stops)


def nodes_behind(last: Iterable[Node | None], stops: Iterable[Node | None]) -> list[Node]:
    """The `last` nodes and all that they lead to, up to but without `stops`.

    Each comes after all that it leads to. Python frees a list from its end, so each node then goes
    while its inputs are still held. In any other order torch may free a whole chain by recursion,
    and overflow the stack.
    """
    return _native.nodes_behind(list(last), list(stops))


def leaves_of(nodes: Nodes) -> list[torch.Tensor]:
    """The leaf tensors whose gradients these nodes accumulate."""
    of_leaves = [kind for kind in set(map(type, nodes)) if kind.__name__ == "AccumulateGrad"]
    return [node.variable for node in nodes if type(node) in of_leaves]  # type: ignore[attr-defined]


class NodeCheck(NamedTuple):
    """Put among what a graph holds, this gets the graph's nodes, which spares it another walk."""

    check: Callable[[Nodes], None]


def run_checks(held: list[object], nodes: Nodes) -> None:
    """Each row of a loop adds an equal check, which runs once. No enclosing graph runs it again."""
    checks = {each for each in held if type(each) is NodeCheck}
    if checks:
        held[:] = [each for each in held if type(each) is not NodeCheck]
        for each in checks:
            each.check(nodes)


def foreign_nodes(nodes: Nodes) -> list[Node]:
    """Those that are not known by their class to be one of torch's own formulas."""
    if _own_formulas.issuperset(map(type, nodes)):
        return []
    _own_formulas.update(
        kind
        for kind in set(map(type, nodes))
        if kind.__name__ != _UNREGISTERED
        and not issubclass(kind, torch.autograd.function.BackwardCFunction)
    )
    return [node for node in nodes if type(node) not in _own_formulas]


def is_custom(foreign: Node) -> bool:
    """Whether the backward is a user's code, in Python or C++."""
    return type(foreign).__name__ != _UNREGISTERED or "CppNode" in foreign.name()


def guard_missing_derivative(foreign: Node) -> None:
    """If this stands for an operator without a backward, make running it an error."""

    def refuse(cotangents: Gradients) -> None:
        if any(cotangent is not None for cotangent in cotangents):
            raise BridgeError(
                "calls a custom operator that has no backward, which torch would count as zero. "
                "Give it one with torch.library.register_autograd, or detach its inputs."
            )

    if foreign.name().endswith("WarnNotImplemented"):
        foreign.register_prehook(refuse)


def bytes_held(nodes: Nodes, others: Tensors) -> int:
    """The memory that keeping a graph costs. A module's parameters exist without it."""
    saved = [tensor for node in nodes for tensor in torch_private.saved_tensors(node)]
    # A checkpoint saves nothing in its nodes, and keeps its arguments in the closure of a hook.
    hooks = [hook for node in nodes for hook in torch_private.unpack_hooks(node)]
    on_contexts = [vars(node) for node in nodes if hasattr(node, "__dict__")]
    found = [*Structure([*hooks, *on_contexts], _outside_modules).values()]
    found += [part for value in found for part in torch_private.saved_in(value)]
    captured = [value for value in found if issubclass(type(value), torch.Tensor)]
    sizes = {id(array): array.nbytes for array in found if type(array) is np.ndarray}
    for tensor in map(unwrap, (*others, *saved, *captured)):
        if has_memory(tensor) and not torch_private.is_parameter(tensor):
            storage = tensor.untyped_storage()
            sizes[torch_private.identity(storage)] = (
                0 if read_only.is_alias(storage) else storage.nbytes()
            )
    hidden = sum(map(torch_private.hidden_bytes, nodes))
    return sum(sizes.values()) + hidden + _BYTES_PER_NODE * len(nodes)


def _outside_modules(value: object, held: Contents) -> Contents | None:
    """A module, a class and a global are there whether or not a graph refers to them."""
    return None if issubclass(type(value), torch.nn.Module | type) else without_globals(held)


@contextlib.contextmanager
def differentiable_backwards(custom_nodes: Nodes, forward: Nodes) -> Iterator[None]:
    """Refuse a backward pass in which a custom node cuts its result off from its cotangent."""
    backwards = [_CustomBackward(node) for node in custom_nodes]
    with contextlib.ExitStack() as hooks:
        for backward in backwards:
            hooks.enter_context(backward.node.register_prehook(backward.before))
            hooks.enter_context(backward.node.register_hook(backward.after))
        yield
    stops = {*forward, *(mark for backward in backwards for mark in backward.marks)}
    for backward in backwards:
        if backward.results:
            backward.check(stops - backward.marks)


class _CustomBackward:
    """One run of a custom backward whose results will be differentiated."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.cotangents: Gradients = ()
        self.marks: set[Node | None] = set()
        self.results: Tensors = ()

    def before(self, cotangents: Gradients) -> Gradients:
        # Each gets a node of its own, to look for behind the results.
        self.cotangents = tuple(
            c if c is None else (c if c.requires_grad else c.detach().requires_grad_()).clone()
            for c in cotangents
        )
        self.marks = {c.grad_fn for c in self.cotangents if c is not None}
        return self.cotangents

    def after(self, results: Gradients, _: Gradients) -> None:
        edges = self.node.next_functions
        self.results = [
            r for r, (edge, _) in zip(results, edges, strict=True) if edge and r is not None
        ]

    def check(self, stops: set[Node | None]) -> None:
        cut = [r for r in self.results if self.marks.isdisjoint(nodes_between([r], stops))]
        cotangents = [c for c in self.cotangents if c is not None]
        if (cut and not self._are_constant_zeros(cut)) or loses_a_part(self.results, cotangents):
            raise NotDifferentiable(f"the backward of {self.node.name().removesuffix('Backward')}")

    def _are_constant_zeros(self, cut: Tensors) -> bool:
        if any(result.requires_grad or result.any() for result in cut):
            return False
        # Zeros by coincidence do not stay zeros when the cotangent is NaN.
        poison = [
            c if c is None else torch.full_like(c, torch.nan).requires_grad_()
            for c in self.cotangents
        ]
        again = getattr(self.node, "apply", self.node)(*poison)  # type: ignore[operator]
        again = again if isinstance(again, tuple) else (again,)
        return sum(r is not None and not r.requires_grad and not r.any() for r in again) >= len(cut)


def loses_a_part(results: Tensors, cotangents: Tensors) -> bool:
    """Whether part of the way from `cotangents` to `results` lies outside autograd.

    A backward h is linear in its cotangent c. So with h0 the value of h(c) as a constant,
    <h, h0> = <d<h, h0>/dc, c>. Autograd's derivative misses any part that it cannot see.
    """
    if not results or any(map(is_batched, (*results, *cotangents))):
        return False
    values = [result.detach() for result in results]
    pairs = [pair for pair in zip(results, values, strict=True) if pair[0].requires_grad]
    back: Gradients = [None] * len(cotangents)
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


def _dot(left: Gradients, right: Gradients) -> float:
    total = 0.0
    for a, b in zip(left, right, strict=True):
        if a is not None and b is not None:
            a, b = unwrap(a).detach(), unwrap(b).detach()
            wide = torch.promote_types(b.dtype, torch.float64)
            total += (a.conj() * b.to(wide)).sum().real.item()
    return total
