"""Two ways to push tangents through a pullback in fewer passes than `Graph.pushforward` takes.

With torch's own formulas a pullback is a true gradient, so its Jacobian is symmetric, and pushing a
tangent through it is the same as pulling it. That takes two backward passes instead of three. When
the loss is in JAX, `jvp(grad(loss))` first asks for the outputs' tangents, and their graph then
gives the product in one. A custom backward or a hook need not give a true gradient, so both ways
refuse those.
"""

from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from torch2jax._programs import audit, tape
from torch2jax._programs.derivatives import Pullback, Pushforward, Taped
from torch2jax._programs.graph import Graph, LinearMap, gradients
from torch2jax._programs.program import Indices, Program, Run, Tensors, pick, replaced


class _ExtensibleTaped(Taped):
    """Under `jvp(grad(f))` a taped forward is taped again, and later calls add to its graph."""

    def __init__(self, inner: Program, wrt: Indices) -> None:
        super().__init__(inner, wrt)
        self.needs_autograd = isinstance(inner, Taped)

    def _results(self, graph: Graph, token: torch.Tensor) -> Tensors:
        if not (self.needs_autograd and graph.autograd):
            return [*graph.outputs, token]
        # The product gets only the inner token, which is blank. So that carries this one, negated
        # to miss on the inner program's own tape.
        return [*graph.outputs[:-1], -token, token]


class _HessianPushforward(Pushforward):
    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of)
        self._product = self._tangent_graphs = None
        if isinstance(inner, Taped):
            self._tangent_graphs = inner.inner.derive(_TangentGraphs, inner.wrt, wrt)
        elif isinstance(inner, Pullback):
            moved = tuple(index for index in wrt if index < inner.token)
            moved_outputs = tuple(inner.of[i - inner.token - 1] for i in wrt[len(moved) :])
            wanted = tuple(pick(inner.wrt, of))
            self._product = _Product(inner.inner, inner.of, moved, moved_outputs, wanted)
            self._tangent_graphs = inner.inner.derive(_TangentGraphs, inner.wrt, moved)

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        graphs = self._tangent_graphs
        if graphs is None or run.held is not None or run.vmapped or run.strategy.by_pulls:
            return super().__call__(run, tensors)
        operands, token = tensors[: self.token], tensors[self.token]
        tangents = self.linear_operands(tensors)
        taped, results = self.take_graph(run, token), None
        if self._product:
            primals, inner_token, cotangents = self._split(operands)
            results = graphs.product(
                run, self._product, -inner_token, primals, cotangents, tangents
            )
        elif taped:
            results = graphs.push(run, taped, token, self.of, tangents)
        return results or self.linear_map(run, operands, taped)(run, tangents, False)

    def linear_map(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        if self._product and self._tangent_graphs and self._tangent_graphs.is_true_gradient:
            inner_primals, _, cotangents = self._split(primals)
            if product := self._product.by_two_backwards(run, inner_primals, cotangents):
                return product
            self._tangent_graphs.is_true_gradient = not self._product.moved
        return super().linear_map(run, primals, taped)

    def _split(self, operands: Tensors) -> tuple[Tensors, torch.Tensor, Tensors]:
        """The pullback's primals, its token, and cotangents that its backward may write to."""
        assert isinstance(self.inner, Pullback)
        token = self.inner.token
        return operands[:token], operands[token], self.inner.linear_operands(operands)


REPLACEMENTS: dict[object, type] = {Taped: _ExtensibleTaped, Pushforward: _HessianPushforward}


class _Product(NamedTuple):
    """The gradient of <cotangents, outputs' tangents> + <cotangents' tangents, outputs>."""

    forward: Program
    pulled: Indices  # The outputs that have cotangents.
    moved: Indices  # The inputs that have tangents.
    moved_outputs: Indices  # The outputs whose cotangents have tangents.
    wanted: Indices  # The inputs to take the gradient for.

    def by_two_backwards(self, run: Run, primals: Tensors, cotangents: Tensors) -> LinearMap | None:
        both = tuple(sorted({*self.moved, *self.wanted}))

        def gradient_and_value(run: Run, primals: Tensors) -> Tensors:
            next_hook = RemovableHandle.next_id
            outputs = self.forward(run, primals)
            nodes = audit.nodes_between(outputs, (x.grad_fn for x in pick(primals, both)))
            foreign = audit.foreign_nodes(nodes)
            if next_hook != RemovableHandle.next_id or any(map(audit.is_custom, foreign)):
                return []
            for node in foreign:
                audit.guard_missing_derivative(node)
            roots, leaves = pick(outputs, self.pulled), pick(primals, self.moved)
            slopes = gradients(roots, leaves, cotangents, True, True)
            # All outputs follow, unpulled, so that `Graph` sees if another thread has made one.
            return [*slopes, *pick(outputs, self.moved_outputs), *outputs]

        graph = Graph(run, gradient_and_value, primals, both) if self.moved else None
        if graph is None or not graph.roots:
            return None

        def apply(run: Run, tangents: Tensors, keep: bool) -> Tensors:
            results = graph.pull(run, tuple(range(len(tangents))), tangents, keep)
            return pick(replaced(primals, both, results), self.wanted)

        return apply


class _TangentGraphs:
    """The graphs of the outputs' tangents, kept for the Hessian product that follows them."""

    def __init__(self, forward: Program, wrt: Indices, moved: Indices) -> None:
        """`wrt`, the inputs of the inner derivative, only tells such stores apart."""
        self.is_true_gradient = True  # As far as has been seen. Each product checks it again.
        self._moved = moved
        self._tape = tape.Tape(forward, moved)
        self._outputs = len(forward.outputs)
        self._of = tuple(i for i, spec in enumerate(forward.outputs) if spec.differentiable)
        self._agrees: dict[tuple[object, ...], bool] = {}  # For each size of graph.

    def push(
        self, run: Run, graph: Graph, token: torch.Tensor, of: Indices, tangents: Tensors
    ) -> Tensors | None:
        """The tangents of the outputs at `of`, or None where keeping their graph is no use."""
        if of != self._of or not all(self._agrees.values()):
            return None
        if not graph.autograd or graph.has_custom_backward or not self._tape.has_room(run):
            return None
        tangents = [tangent.clone() for tangent in tangents]  # The graph outlives XLA's buffers.
        moved = graph.pushforward(run, of)(run._replace(held=graph.held), tangents, True)
        outputs = graph.roots[: self._outputs]
        pushed = graph.with_roots([*outputs, *replaced(outputs, of, moved), *tangents])
        self._tape.put(run, pushed, graph.leaves, tape.serial_of(token, run.attempt.device))
        return moved

    def product(
        self,
        run: Run,
        product: _Product,
        token: torch.Tensor,
        primals: Tensors,
        cotangents: Tensors,
        tangents: Tensors,
    ) -> Tensors | None:
        """The product, if these very tangents were pushed through the forward of `token`."""
        graph = self._tape.take(run, token)
        if graph is None or not set(product.wanted) <= set(self._moved):
            return None
        count = len(self._moved)
        if not all(map(torch.equal, graph.roots[-count:], tangents)):
            return None
        roots = (*(self._outputs + index for index in product.pulled), *product.moved_outputs)
        case = (*product[1:], len(graph.nodes))
        try:
            slopes = graph.pull(run, roots, [*cotangents, *tangents[count:]], False)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # This way needs one more derivative of each operator.
            self._agrees[case] = False
            return None
        results = [slopes[self._moved.index(index)] for index in product.wanted]
        # Zero times infinity can arise on this way where it does not on the other.
        if not torch.stack([result.sum() for result in results]).sum().isfinite():
            return None
        if case not in self._agrees:  # Torch tests its formulas to the second order only.
            other_way = product.by_two_backwards(run, primals, cotangents)
            expected = other_way(run, tangents, False) if other_way else None
            if expected is None or any(tensor.any() for tensor in expected):
                self._agrees[case] = expected is not None and _close(results, expected)
            if not self._agrees.get(case):
                return expected
        return results


def _close(results: Tensors, expected: Tensors) -> bool:
    norms = [float(torch.linalg.vector_norm(tensor.detach())) for tensor in expected]
    floor = 0.01 * max(norms)  # A part that should be zero holds only rounding.
    return all(
        torch.dist(result, reference)
        <= min(1000 * torch.finfo(result.dtype).eps, 1e-3) * (norm + floor)
        for result, reference, norm in zip(results, expected, norms, strict=True)
    )
