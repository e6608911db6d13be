"""A recorded forward pass, and pulling cotangents or pushing tangents through it."""

import copy
import functools
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from torch2jax._programs import audit
from torch2jax._programs.masked_poles import push_past_poles
from torch2jax._programs.program import Body, Indices, Run, Tensors, pick, replaced
from torch2jax._torch import randomness, torch_private
from torch2jax._torch.transform_watch import StrategyCannotWork

# Takes the linear operands, and whether the graph will be needed again.
LinearMap = Callable[[Run, Tensors, bool], Tensors]

# For a cotangent whose value does not matter. Zero would hide a part that leaves autograd.
ARBITRARY = 2.0**-4


class CannotBeAudited(StrategyCannotWork):
    """The strategy would run, but could lose a term of a derivative without saying so."""


class UsedAnotherThread(Exception):
    """Not proof that `torch.func.vjp` cannot work: a library may only have been starting up."""


class Graph:
    """`forward(inputs)`, recorded for derivatives with respect to the inputs at `wrt`.

    Cotangents are in torch's convention, the conjugate of JAX's.
    """

    leaves: Tensors  # The inputs at `wrt`, as autograd tracks them.
    roots: Tensors  # The results, as autograd tracks them.
    outputs: Tensors  # The results, for use outside this derivative.

    def __init__(self, run: Run, forward: Body, inputs: Tensors, wrt: Indices) -> None:
        self.autograd, self.wrt = run.strategy.autograd, wrt
        if self.autograd and run.vmapped:  # Batched results would all seem not to require grad.
            raise CannotBeAudited("takes its gradients from torch.autograd.grad")
        self.held = [] if run.held is None else run.held
        inside = run._replace(held=self.held, func_levels=run.func_levels + (not self.autograd))
        hooks = run.attempt.hooks
        next_hook, handovers = RemovableHandle.next_id, hooks.thread_handovers

        def record(*leaves: torch.Tensor) -> tuple[torch.Tensor, Tensors]:
            self.leaves = leaves
            self.roots = list(forward(inside, replaced(inputs, wrt, leaves)))
            # The results leave `torch.func.vjp` as its auxiliary value, which may hold integers.
            return leaves[0], self.roots

        chosen = pick(inputs, wrt)
        if self.autograd:
            # A view keeps this derivative apart from an enclosing one through the same tensor.
            fresh = (
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in chosen
            )
            self.outputs = record(*fresh)[1]
        else:
            self.outputs = torch.func.vjp(record, *chosen, has_aux=True)[-1]  # type: ignore[assignment]
            if hooks.thread_handovers != handovers:
                raise UsedAnotherThread("torch.func.vjp cannot see work on another thread")
        # A hook can change a gradient as a custom backward can, but leaves no node to tell by.
        self.has_hooks = RemovableHandle.next_id != next_hook
        self._generators = randomness.current().snapshot()
        self._read_nodes()
        run.attempt.met_custom_backward |= bool(self.custom_nodes)

    def _read_nodes(self) -> None:
        # On every call, because any call may be the first to take a branch.
        self.nodes = audit.nodes_between(self.roots, (leaf.grad_fn for leaf in self.leaves))
        foreign = audit.foreign_nodes(self.nodes)
        self.custom_nodes = list(filter(audit.is_custom, foreign))
        for node in foreign:
            audit.guard_missing_derivative(node)

    @property
    def has_custom_backward(self) -> bool:
        """Whether the user's code runs in the backward, which may then be no true gradient."""
        return self.has_hooks or bool(self.custom_nodes)

    def with_roots(self, roots: Tensors) -> "Graph":
        """This graph, extended to tensors that autograd has since computed from it."""
        graph = copy.copy(self)
        graph.roots = graph.outputs = list(roots)
        graph._read_nodes()
        return graph

    def pull(
        self, run: Run, outputs: Indices, cotangents: Tensors, keep: bool, for_values: bool = True
    ) -> Tensors:
        """The cotangents of the leaves. Without `keep`, this frees the graph."""
        enclosed = run.held is not None
        arguments = pick(self.roots, outputs), self.leaves, cotangents, keep, enclosed
        if self._generators:
            randomness.current().resume(self._generators)
        if self.custom_nodes:
            if not enclosed:
                return gradients(*arguments)
            if not self.autograd:
                raise CannotBeAudited("has a custom backward, which must be checked row by row")
            with audit.differentiable_backwards(self.custom_nodes, self.nodes):
                return gradients(*arguments)
        plugins = run.attempt.plugins if not (enclosed and for_values) else ()
        unhooks = [undo for p in plugins for undo in p.hook_backward(self.nodes, for_values)]
        try:
            return gradients(*arguments)
        finally:
            for unhook in unhooks:
                unhook()

    def pushforward(self, run: Run, outputs: Indices) -> LinearMap:
        """The map from the leaves' tangents to the outputs', as the transpose of `pull`.

        `pull` is linear in the cotangents, so its derivative with respect to them is its transpose,
        at any point. `torch.func.jvp` would not do: it drops the term of a `custom_op` that has
        only a backward, and it differentiates through `no_grad`.
        """
        audited = run.attempt.first_run or self.has_hooks
        if self.has_hooks and run.vmapped:
            raise CannotBeAudited("has a gradient hook, which must be checked row by row")

        def pull(inside: Run, given: Tensors) -> Tensors:
            return self.pull(inside, outputs, [c.clone() for c in given], True, for_values=audited)

        point = [torch.full_like(y, ARBITRARY) for y in pick(self.outputs, outputs)]
        same_engine = run._replace(strategy=run.strategy._replace(autograd=self.autograd))
        backward = Graph(same_engine, pull, point, tuple(range(len(point))))
        if audited and audit.loses_a_part(backward.roots, backward.leaves):
            raise audit.NotDifferentiable("a hook or a backward in it")
        everything = tuple(range(len(self.leaves)))

        def push(run: Run, tangents: Tensors, keep: bool) -> Tensors:
            once = functools.partial(backward.pull, run, everything, tangents, True)
            if run.held is not None:
                return once()
            gradient = functools.partial(self.pull, run, outputs, point, True)
            return push_past_poles(run.attempt.device, once, gradient, backward.nodes)

        return push


def gradients(
    roots: Tensors, leaves: Tensors, cotangents: Tensors, keep: bool, differentiable: bool
) -> Tensors:
    """What the function from `torch.func.vjp` does, but for any subset of the outputs.

    Zeros for the others would not do: zero times an infinite derivative is NaN.
    """
    pairs = [pair for pair in zip(roots, cotangents, strict=True) if pair[0].requires_grad]
    found: audit.Gradients = [None] * len(leaves)
    if pairs:
        roots, seeds = zip(*pairs, strict=True)
        found = torch_private.grad(roots, leaves, seeds, keep or differentiable, differentiable)
    return [
        torch.zeros_like(leaf) if g is None else g if g.layout == torch.strided else g.to_dense()
        for leaf, g in zip(leaves, found, strict=True)
    ]
