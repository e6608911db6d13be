"""Refuses a derivative that would pass from one call to another through a captured object.

A recurrent cell may keep its hidden state, and read it in the next call. JAX sees two unrelated
calls, so it would drop that term of the gradient. A tensor that is only stored, as a hook stores
features, does no harm. Nor does one whose call has had its backward: that was another derivative.
"""

import weakref
from collections.abc import Hashable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch2jax._errors import BridgeError
from torch2jax._programs import audit
from torch2jax._programs.graph import Graph
from torch2jax._programs.program import Body, Indices, Program, Run, Tensors
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import unwrap

# For an entry of a captured object: the tensors that a differentiated call has left in it. That
# call's graph has the same list in `Graph.stored`, which its backward empties.
_pending: dict[Hashable, list[weakref.ref[torch.Tensor]]] = {}
# The differentiated inputs of stateful calls. Nothing watches where such a call stores a tensor,
# but plain autograd records it, so that whatever it stores leads back to these.
_inputs_of_stateful_calls = WeakIdKeyDictionary()

_REFUSAL = (
    "reads a tensor that an earlier call has left in a captured object, and JAX cannot "
    "differentiate from one call to the other that way. Wrap the whole loop as one function, or "
    "pass that state in and return it. If it is meant as a constant, store its .detach(), or "
    "apply jax.lax.stop_gradient to that call's arguments."
)


def record(run: Run, forward: Program, inputs: Tensors, wrt: Indices) -> Graph:
    """The graph of a program that calls the user's function."""
    if run.held is not None:  # The outermost derivative answers for this one.
        return Graph(run, forward, inputs, wrt)
    if _pending and (earlier := _still_pending()):
        graph = _record_beside(earlier, run, forward, inputs, wrt)
    else:
        graph = Graph(run, forward, inputs, wrt)
    if writes := run.attempt.observed.writes:
        left = writes.with_gradients().items()
        stored = {entry: [*map(weakref.ref, found)] for entry, found in left}
        graph.stored = list(stored.values())
        _pending.update(stored)
    if _inputs_of_stateful_calls:
        sources = (*graph.roots, *audit.leaves_of(graph.nodes))
        if any(source in _inputs_of_stateful_calls for source in sources):
            raise BridgeError(_REFUSAL)
    if forward.function.options.stateful:
        _inputs_of_stateful_calls.update(dict.fromkeys(graph.leaves))
    return graph


def forget(graph: Graph) -> None:
    """Its backward has begun, so a later call belongs to another derivative."""
    for references in graph.stored:
        references.clear()


def _still_pending() -> list[torch.Tensor]:
    found = []
    for entry, references in list(_pending.items()):
        alive = [unwrap(tensor) for each in references if (tensor := each()) is not None]
        found += alive
        if not alive:
            _pending.pop(entry, None)
    return found


def _record_beside(
    earlier: Tensors, run: Run, forward: Body, inputs: Tensors, wrt: Indices
) -> Graph:
    # What `torch.func.vjp` has tracked is a constant once that has returned. Plain autograd, which
    # records beneath the transform, then shows whether the results depend on it.
    constants = [tensor for tensor in earlier if not tensor.requires_grad]
    try:
        torch_private.require_grad_in_transform(constants)
        with torch_private.outside_transforms():
            edges = list(map(torch.autograd.graph.get_gradient_edge, earlier))
        graph = Graph(run, forward, inputs, wrt)
        with torch_private.outside_transforms():
            is_refused = _depends(list(map(unwrap, graph.outputs)), edges)
    finally:
        for tensor in constants:
            if tensor.is_leaf:
                tensor.requires_grad = False
    if is_refused:
        raise BridgeError(_REFUSAL)
    return graph


def _depends(results: Tensors, edges: list[torch.autograd.graph.GradientEdge]) -> bool:
    results = [result for result in results if result.requires_grad]
    ends = {edge.node for edge in edges}
    nodes = audit.nodes_between(results, ends)
    met = {*map(audit.node_of, results), *(n for node in nodes for n, _ in node.next_functions)}
    if not (edges := [edge for edge in edges if edge.node in met]):
        return False
    # A buffer that the call has overwritten in place is in its graph too, with a zero gradient.
    cotangents = [
        torch.arange(1, y.numel() + 1, device=y.device).sin().to(y.dtype).view(y.shape)
        for y in results
    ]
    slopes = torch.autograd.grad(results, edges, cotangents, retain_graph=True, allow_unused=True)
    return any(slope is not None and bool(slope.any()) for slope in slopes)
