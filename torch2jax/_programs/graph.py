"""A recorded forward pass, and pulling cotangents or pushing tangents through it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from torch2jax._errors import BridgeError, StrategyCannotWork
from torch2jax._programs import audit
from torch2jax._programs.masked_poles import push_past_poles
from torch2jax._programs.other_threads import on_this_thread
from torch2jax._programs.program import Body, Indices, Run, Spec, Tensors, pick, replaced
from torch2jax._torch import randomness, torch_private

# Takes the linear operands, and whether the graph will be needed again.
LinearMap = Callable[[Run, Tensors, bool], Tensors]

# For a cotangent whose value does not matter. Zero would hide a part that leaves autograd.
ARBITRARY = 2.0**-4


class CannotBeAudited(StrategyCannotWork):
    """The strategy would run, but could lose a term of a derivative without saying so."""


class Graph:
    """`forward(inputs)`, recorded for derivatives with respect to the inputs at `wrt`.

    Cotangents are in torch's convention, the conjugate of JAX's.
    """

    leaves: Tensors  # The inputs at `wrt`, as autograd tracks them.
    roots: Tensors  # The results, as autograd tracks them.
    outputs: Tensors  # The results, for use outside this derivative.
    stored: Sequence[list[Any]] = ()  # What the forward left in captured objects, held weakly.

    def __init__(self, run: Run, forward: Body, inputs: Tensors, wrt: Indices) -> None:
        self.autograd, self.wrt = run.strategy.autograd, wrt
        if self.autograd and run.vmapped:  # Batched results would all seem not to require grad.
            raise CannotBeAudited("takes its gradients from torch.autograd.grad")
        self.held = [] if run.held is None else run.held
        inside, hooks = run.inside_graph(self.held, not self.autograd), run.attempt.observed.hooks
        next_hook, cuts = RemovableHandle.next_id, hooks.detached_gradients
        if run.strategy.stands_in:  # This is the call's only graph, so it may have the inputs.
            self.leaves = [inputs[index].requires_grad_() for index in wrt]
            self.roots = self.outputs = forward(inside, inputs)
        elif self.autograd:
            # A view keeps this derivative apart from an enclosing one through the same tensor.
            self.leaves = [
                x.view_as(x) if (x := inputs[index]).requires_grad else x.detach().requires_grad_()
                for index in wrt
            ]
            self.roots = self.outputs = forward(inside, replaced(inputs, wrt, self.leaves))
        else:
            torch.func.vjp(functools.partial(self._record, inside, forward, inputs))
        self._took_detached_gradient = hooks.detached_gradients != cuts
        # A hook can change a gradient as a custom backward can, but leaves no node to tell by.
        self.has_hooks = RemovableHandle.next_id != next_hook
        self._generators = randomness.current().snapshot()
        self._read_nodes()
        audit.run_checks(self.held, self.nodes)
        if run.strategy.stands_in and any(map(torch_private.is_old_style, self.custom_nodes)):
            raise StrategyCannotWork("has taken a branch that torch.func.vjp must judge")
        run.attempt.observed.met_custom_backward |= bool(self.custom_nodes)
        # This one is true also if an inner derivative has met it.
        self.met_custom_backward = run.attempt.observed.met_custom_backward

    def _record(self, run: Run, forward: Body, inputs: Tensors) -> torch.Tensor:
        # `torch.func.vjp` walks its arguments and results as pytrees, five times in all, and
        # refuses results that are integers. So they enter and leave its transform here instead.
        level = torch_private.transform_depth()
        self.leaves = torch_private.leaves_at_level(pick(inputs, self.wrt), level)
        tracked = functools.partial(forward, run, replaced(inputs, self.wrt, self.leaves))
        self.roots = on_this_thread(tracked, self.leaves, bool(run.vmapped))
        self.outputs = [torch_private.unwrap_level(root, level) for root in self.roots]
        return self.leaves[0]

    def _read_nodes(self) -> None:
        # On every call, because any call may be the first to take a branch.
        self.nodes = audit.nodes_between(self.roots, map(audit.node_of, self.leaves))
        foreign = audit.foreign_nodes(self.nodes)
        self.custom_nodes = list(filter(audit.is_custom, foreign)) if foreign else []
        for node in foreign:
            audit.guard_missing_derivative(node)

    @property
    def has_custom_backward(self) -> bool:
        """Whether the user's code runs in the backward, which may then be no true gradient."""
        return self.has_hooks or bool(self.custom_nodes)

    def refuse_detached(self, outputs: Indices, specs: Sequence[Spec]) -> None:
        """A result without a graph counts as a constant, but not where torch itself would raise."""
        for index in outputs if self._took_detached_gradient else ():
            if not self.roots[index].requires_grad:
                raise BridgeError(
                    f"{specs[index].name} has no derivative: the function took a gradient of its "
                    "own without create_graph=True. Pass that to torch.autograd.grad, which a "
                    "force field may do when called with training=True. If the result is meant as "
                    "a constant, apply jax.lax.stop_gradient to it."
                )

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
            if self.has_custom_backward:
                randomness.before_user_code()
        if self.custom_nodes:
            if not enclosed:
                return gradients(*arguments)
            if not self.autograd:
                raise CannotBeAudited("has a custom backward, which must be checked row by row")
            with audit.differentiable_backwards(self.custom_nodes, self.nodes):
                return gradients(*arguments)
        unhooks = []
        for plugin in () if enclosed and for_values else run.attempt.plugins:
            unhooks += plugin.hook_backward(self.nodes, for_values)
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
        audited = run.attempt.plan.first_run or self.has_hooks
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
    tracked, seeds = [], []
    for position, root in enumerate(roots):
        if root.requires_grad:
            tracked.append(root)
            seeds.append(cotangents[position])
    found: audit.Gradients = [None] * len(leaves)
    if tracked:
        found = torch_private.grad(tracked, leaves, seeds, keep or differentiable, differentiable)
    return list(map(_dense, found, leaves))


def _dense(gradient: torch.Tensor | None, leaf: torch.Tensor) -> torch.Tensor:
    if gradient is None:
        return torch.zeros_like(leaf)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()
