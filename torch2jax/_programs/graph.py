"""A recorded forward pass, and pulling cotangents or pushing tangents through it."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch2jax._optimizations import node_hooks
from torch2jax._programs import audit
from torch2jax._programs.program import Indices, Run, Tensors, pick, replaced
from torch2jax._torch import randomness, torch_private

Forward = Callable[[Run, Tensors], Tensors]
# Takes the linear operands, and whether the graph will be needed again.
LinearMap = Callable[[Run, Tensors, bool], Tensors]


class WouldLoseTerms(Exception):
    """The route would run, but could lose a term without saying so."""


class Graph:
    """`forward(inputs)`, recorded for derivatives with respect to the inputs at `wrt`.

    Cotangents are in torch's convention, the conjugate of JAX's.
    """

    def __init__(self, run: Run, forward: Forward, inputs: Tensors, wrt: Indices) -> None:
        self.autograd, self.wrt = run.route.autograd, wrt
        if self.autograd and run.vmapped:  # Batched results would all seem not to require grad.
            raise WouldLoseTerms
        self.held: list[Any] = [] if run.held is None else run.held
        inside = run._replace(held=self.held)
        first_node = torch_private.next_node_number()

        def record(leaves: Tensors) -> Tensors:
            self.leaves = leaves
            self.roots = list(forward(inside, replaced(inputs, wrt, leaves)))
            return self.roots

        chosen = pick(inputs, wrt)
        self.outputs: Any
        if self.autograd:
            # A view keeps this derivative apart from an enclosing one through the same tensor.
            self.outputs = record(
                [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in chosen]
            )
        elif run.attempt.learning:
            self.outputs = torch.func.vjp(lambda xs: (xs[0], record(xs)), chosen, has_aux=True)[-1]
        else:
            self.outputs = torch_private.record_like_vjp(record, chosen)
        self.node_count = torch_private.next_node_number() - first_node
        self._generators = randomness.current().snapshot()
        if run.attempt.learning:
            audit.refuse_missing_derivatives(self.nodes)

    @functools.cached_property
    def nodes(self) -> list[Any]:
        return audit.nodes(self.roots, self.leaves)

    @functools.cached_property
    def custom_nodes(self) -> list[Any]:
        return list(filter(torch_private.is_custom_node, self.nodes))

    def extended(self, roots: Tensors, first_node: int) -> "Graph":
        """This graph with other roots, which autograd has computed from it since `first_node`."""
        graph = copy.copy(self)
        vars(graph).pop("nodes", None)
        graph.roots = graph.outputs = list(roots)
        graph.node_count += torch_private.next_node_number() - first_node
        return graph

    def pull(self, run: Run, outputs: Indices, cotangents: Tensors, keep: bool) -> Tensors:
        """The cotangents of the leaves. Without `keep`, this frees the graph."""
        enclosed = run.held is not None
        hooks: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if enclosed and self.custom_nodes:
            if not self.autograd:
                raise WouldLoseTerms
            hooks = audit.differentiable_backwards(self.custom_nodes)
        elif run.attempt.destinations and not enclosed and not self.custom_nodes:
            hooks = run.attempt.destinations.during(self.nodes)
        if self._generators:
            randomness.current().resume(self._generators)
        with hooks:
            return gradients(pick(self.roots, outputs), self.leaves, cotangents, keep, enclosed)

    def pushforward(self, run: Run, outputs: Indices) -> LinearMap:
        """The map from the leaves' tangents to the outputs': the transpose of `pull`."""
        # `pull` is linear, so any cotangents do.
        point = [torch.full_like(y, node_hooks.ARBITRARY) for y in pick(self.outputs, outputs)]
        # Only its graph is used, except by the audits.
        audited = run.attempt.learning or self.custom_nodes
        with node_hooks.without_products(() if audited else self.nodes):
            backward = Graph(
                run._replace(route=run.route._replace(autograd=self.autograd)),
                lambda inside, given: self.pull(inside, outputs, [c.clone() for c in given], True),
                point,
                tuple(range(len(point))),
            )
        # Hooks leave no node to audit, so the first run checks the whole pass.
        if run.attempt.learning and audit.loses_a_part(backward.roots, backward.leaves):
            raise audit.not_differentiable("a hook or a backward in it")
        everything = tuple(range(len(self.leaves)))
        return lambda run, tangents, keep: backward.pull(run, everything, tangents, keep)


def gradients(
    roots: Tensors, leaves: Tensors, cotangents: Tensors, keep: bool, differentiable: bool
) -> Tensors:
    """What the function from `torch.func.vjp` does, but for any subset of the outputs.

    Zeros for the others would not do: zero times an infinite derivative is NaN.
    """
    pairs = [pair for pair in zip(roots, cotangents, strict=True) if pair[0].requires_grad]
    found: Any = [None] * len(leaves)
    if pairs:
        roots, cotangents = zip(*pairs, strict=True)
        found = torch_private.grad(
            roots, leaves, cotangents, keep or differentiable, differentiable
        )
    return [
        torch.zeros_like(leaf) if g is None else g if g.layout == torch.strided else g.to_dense()
        for leaf, g in zip(leaves, found, strict=True)
    ]
