"""Two ways to push tangents through a pullback in fewer passes than `Graph.pushforward` takes.

With torch's own formulas a pullback is a true gradient, so its Jacobian is symmetric. A custom
backward need not be one, so both ways refuse it.
"""

from typing import NamedTuple

import torch

from torch2jax._programs import audit, tape
from torch2jax._programs.graph import Graph, LinearMap, gradients
from torch2jax._programs.program import Indices, Program, Run, Tensors, pick, replaced
from torch2jax._torch import torch_private


class Product(NamedTuple):
    """The gradient of <cotangents, outputs' tangents> + <cotangents' tangents, outputs>."""

    forward: Program
    pulled: Indices  # The outputs that have cotangents.
    moved: Indices  # The inputs that have tangents.
    moved_outputs: Indices  # The outputs whose cotangents have tangents.
    wanted: Indices  # The inputs to take the gradient for.

    def by_two_backwards(self, run: Run, primals: Tensors, cotangents: Tensors) -> LinearMap | None:
        habits = self.forward.function.habits
        both = tuple(sorted({*self.moved, *self.wanted}))

        def gradient_and_value(run: Run, primals: Tensors) -> Tensors:
            outputs = self.forward(run, primals)
            nodes = audit.nodes(outputs, pick(primals, both))
            habits.custom_backward |= any(map(torch_private.is_custom_node, nodes))
            if habits.custom_backward:
                return []
            roots, leaves = pick(outputs, self.pulled), pick(primals, self.moved)
            slopes = gradients(roots, leaves, cotangents, True, True)
            return [*slopes, *pick(outputs, self.moved_outputs)]

        if not self.moved or habits.custom_backward or habits.isolate:
            return None
        graph = Graph(run, gradient_and_value, primals, both)
        if habits.custom_backward:
            return None

        def apply(run: Run, tangents: Tensors, keep: bool) -> Tensors:
            results = graph.pull(run, tuple(range(len(tangents))), tangents, keep)
            return pick(replaced(primals, both, results), self.wanted)

        return apply


class Pushes:
    """The graphs of the outputs' tangents, kept for the Hessian product that follows them.

    When the loss is in JAX, `jvp(grad(loss))` first asks for those tangents. With their graph the
    product takes one backward pass instead of a forward and two.
    """

    def __init__(self, forward: Program, wrt: Indices, moved: Indices) -> None:
        """`wrt`, the inputs of the inner derivative, only tells such stores apart."""
        self._habits, self._moved = forward.function.habits, moved
        self._shelf = tape.Shelf(forward, moved)
        self._outputs = len(forward.outputs)
        self._of = tuple(i for i, spec in enumerate(forward.outputs) if spec.differentiable)
        self._agrees: dict[tuple[object, ...], bool] = {}  # For each size of graph.

    def push(
        self, run: Run, graph: Graph, token: torch.Tensor, of: Indices, tangents: Tensors
    ) -> Tensors | None:
        """The tangents of the outputs at `of`, or None where keeping their graph is no use."""
        if of != self._of or self._habits.isolate or not all(self._agrees.values()):
            return None
        if not graph.autograd or graph.custom_nodes or not self._shelf.has_room(run.attempt.device):
            return None
        tangents = [tangent.clone() for tangent in tangents]  # The graph outlives XLA's buffers.
        first_node = torch_private.next_node_number()
        moved = graph.pushforward(run, of)(run._replace(held=graph.held), tangents, True)
        outputs = graph.roots[: self._outputs]
        pushed = graph.extended([*outputs, *replaced(outputs, of, moved), *tangents], first_node)
        self._shelf.put(run, pushed, graph.leaves, like=token)
        return moved

    def product(
        self,
        run: Run,
        product: Product,
        token: torch.Tensor,
        primals: Tensors,
        cotangents: Tensors,
        tangents: Tensors,
    ) -> Tensors | None:
        """The product, if these very tangents were pushed through the forward of `token`."""
        graph = self._shelf.take(run, token)
        if graph is None or not set(product.wanted) <= set(self._moved):
            return None
        count = len(self._moved)
        if not all(map(torch.equal, graph.roots[-count:], tangents)):
            return None
        roots = (*(self._outputs + index for index in product.pulled), *product.moved_outputs)
        case = (*product[1:], graph.node_count)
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
