"""The programs that derivatives are made of: a taped forward, its pullback and its pushforward."""

from collections.abc import Callable

import torch

from torch2jax import _audit, _internals, _tape
from torch2jax._graph import Graph, gradients
from torch2jax._program import Derived, Indices, Program, Run, Spec, Tensors, pick, replaced

# Takes the linear operands, and whether the graph will be needed again.
LinearMap = Callable[[Run, Tensors, bool], Tensors]


def _token_spec(program: Program) -> Spec:
    levels = tuple(range(len(program.rows)))
    return Spec("token", (*program.rows, 2), torch.int32, levels, is_token=True)


def _renamed(specs: list[Spec], role: str) -> tuple[Spec, ...]:
    return tuple(spec._replace(name=f"the {role} of {spec.name}") for spec in specs)


class Taped(Derived):
    """inputs -> outputs, token. The token finds this run's graph on the tape."""

    label = "taped"

    def __init__(self, inner: Program, wrt: Indices) -> None:
        super().__init__(inner, wrt)
        self.wrt = wrt
        self.shelf = inner.derive(_tape.Shelf, wrt)
        self.outputs = (*inner.outputs, _token_spec(inner))
        self.records = True

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        if run.held is not None or not self.shelf.has_room(run):
            return [*self.inner(run, tensors), _tape.blank_token(run)]
        graph = Graph(run, self.inner, tensors, self.wrt)
        return [*graph.outputs, self.shelf.put(run, graph, tensors)]

    def untaped(self) -> Program:
        return self.inner


class Skipped(Derived):
    """A taped forward of which only tokens are read. They are blank, and the backward runs it."""

    label = "skipped"
    skipped = True

    def __init__(self, inner: Program, tokens: Indices) -> None:
        super().__init__(inner, tokens)
        self.outputs = tuple(pick(inner.outputs, tokens))


class Linear(Derived):
    """inputs, token, linear operands -> results. Relates the inputs at `wrt` to outputs at `of`."""

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of)
        self.wrt, self.of = wrt, of
        self.shelf = inner.derive(_tape.Shelf, wrt)
        self.records = False
        operands, self.outputs = self._specs(pick(inner.inputs, wrt), pick(inner.outputs, of))
        self.inputs = (*inner.inputs, _token_spec(inner), *operands)
        self._token = len(inner.inputs)
        self.linear = tuple(range(self._token + 1, len(self.inputs)))

    def _specs(self, wrt: list[Spec], of: list[Spec]) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
        raise NotImplementedError

    def _at(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        raise NotImplementedError

    def _take(self, run: Run, token: torch.Tensor) -> Graph | None:
        # An enclosing derivative must see the forward, and a taped graph hides it.
        taped = self.shelf.take(run, token) if run.held is None else None
        return None if taped and run.route.autograd and not taped.autograd else taped

    def _map(self, run: Run, tensors: Tensors) -> LinearMap:
        return self._at(run, tensors[: self._token], self._take(run, tensors[self._token]))

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        return self._map(run, tensors)(run, tensors[self._token + 1 :], False)

    def for_rows(
        self, run: Run, tensors: Tensors, varying: Indices
    ) -> Callable[[Run, Tensors], Tensors]:
        if not run.route.share_graph or any(index <= self._token for index in varying):
            return self
        apply = self._map(run._replace(rows=run.rows[len(run.rows) - len(self.rows) :]), tensors)
        return lambda run, row: apply(run, row[self._token + 1 :], True)


class Pullback(Linear):
    """From the outputs' cotangents to the inputs', in torch's convention."""

    label = "vjp"

    def _specs(self, wrt: list[Spec], of: list[Spec]) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
        self.passes += 1
        return _renamed(of, "cotangent"), _renamed(wrt, "gradient")

    def _at(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        graph = taped or Graph(run, self.inner, primals, self.wrt)
        habits = self.function.habits

        def apply(run: Run, cotangents: Tensors, keep: bool) -> Tensors:
            if habits.isolate:
                cotangents = [cotangent.clone() for cotangent in cotangents]
            return graph.pull(run, self.of, cotangents, keep)

        return apply

    def from_tape(self, run: Run, tensors: Tensors) -> Tensors | None:
        """The results from just the token and the cotangents, if the graph is still on the tape."""
        taped = self._take(run, tensors[0])
        return self._at(run, (), taped)(run, tensors[1:], False) if taped else None

    def transposed(self, results: Indices) -> Program:
        return self.inner.derive(Pushforward, tuple(pick(self.wrt, results)), self.of)

    def hessian_product(
        self, run: Run, tensors: Tensors, wrt: Indices, of: Indices
    ) -> LinearMap | None:
        """This program's pushforward, in two backward passes instead of three.

        With torch's own formulas a pullback is a true gradient, so its Jacobian is symmetric.
        A custom backward need not be one: then this gives None.
        """
        habits = self.function.habits
        moved = tuple(index for index in wrt if index < self._token)
        moved_outputs = tuple(self.of[index - self._token - 1] for index in wrt[len(moved) :])
        wanted = tuple(pick(self.wrt, of))
        both = tuple(sorted({*moved, *wanted}))
        cotangents = tensors[self._token + 1 :]

        def value_and_gradient(run: Run, primals: Tensors) -> Tensors:
            outputs = self.inner(run, primals)
            nodes = _audit.nodes(outputs, pick(primals, both))
            habits.custom_backward |= any(map(_internals.is_custom_node, nodes))
            if habits.custom_backward:
                return []
            slopes = gradients(pick(outputs, self.of), pick(primals, moved), cotangents, True, True)
            return [*slopes, *pick(outputs, moved_outputs)]

        if not moved or habits.custom_backward or habits.isolate:
            return None
        graph = Graph(run, value_and_gradient, tensors[: self._token], both)
        if habits.custom_backward:
            return None

        def apply(run: Run, tangents: Tensors, keep: bool) -> Tensors:
            results = graph.pull(run, tuple(range(len(wrt))), tangents, keep)
            return pick(replaced(tensors, both, results), wanted)

        return apply


class Pushforward(Linear):
    """From the inputs' tangents to the outputs'. As the pullback's transpose, it agrees with it."""

    label = "jvp"

    def _specs(self, wrt: list[Spec], of: list[Spec]) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
        self.passes += 2
        return _renamed(wrt, "tangent"), _renamed(of, "tangent")

    def _at(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        inner = self.inner
        if isinstance(inner, Pullback) and (
            product := inner.hessian_product(run, primals, self.wrt, self.of)
        ):
            return product
        # Compiled code and fused layers record graphs that are good for one pass only.
        if taped and (
            self.function.habits.compiled or any(map(_internals.is_fused_layer, taped.nodes))
        ):
            taped = None
        return (taped or Graph(run, inner, primals, self.wrt)).pushforward(run, self.of)

    def transposed(self, results: Indices) -> Program:
        return self.inner.derive(Pullback, self.wrt, tuple(pick(self.of, results)))
