"""The programs that derivatives are made of: a taped forward, its pullback and its pushforward."""

from collections.abc import Callable

import torch

from torch2jax._optimizations.hessian_products import Product, Pushes
from torch2jax._optimizations.shared_weights import Trust
from torch2jax._programs import tape
from torch2jax._programs.graph import Graph, LinearMap
from torch2jax._programs.program import Derived, Indices, Program, Run, Spec, Tensors, pick
from torch2jax._torch import remedies, torch_private


def _token_spec(program: Program) -> Spec:
    levels = tuple(range(len(program.rows)))
    return Spec("token", (*program.rows, 2), torch.int32, levels, is_token=True)


def _renamed(specs: list[Spec], role: str) -> tuple[Spec, ...]:
    return tuple(spec._replace(name=f"the {role} of {spec.name}") for spec in specs)


def _split(tensors: Tensors, token: int) -> tuple[Tensors, torch.Tensor, Tensors]:
    return tensors[:token], tensors[token], tensors[token + 1 :]


class Taped(Derived):
    """inputs -> outputs, token. The token finds this run's graph on the tape."""

    label = "taped"

    def __init__(self, inner: Program, wrt: Indices) -> None:
        super().__init__(inner, wrt)
        self.wrt = wrt
        self.shelf = inner.derive(tape.Shelf, wrt)
        self.outputs = (*inner.outputs, _token_spec(inner))
        self.records = True
        self.extensible = isinstance(inner, Taped)  # A Hessian product may follow.
        if not self.higher_order and torch_private.CAN_MOVE_STORAGE:
            self.trust = Trust()

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        taping = run.held is None and run.attempt.taping
        if not (taping and self.shelf.has_room(run.attempt.device)):
            return [*self.inner(run, tensors), tape.blank_token(run)]
        graph = Graph(run, self.inner, tensors, self.wrt)
        token = self.shelf.put(run, graph, tensors)
        if self.extensible and graph.autograd:  # `Pushes` goes by the inner token, which is blank.
            return [*graph.outputs[:-1], tape.mirrored(token), token]
        return [*graph.outputs, token]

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
        self.shelf = inner.derive(tape.Shelf, wrt)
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


class Pushforward(Linear):
    """From the inputs' tangents to the outputs'. As the pullback's transpose, it agrees with it."""

    label = "jvp"

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of)
        self._product = self._pushes = None
        if isinstance(inner, Taped):
            self._pushes = inner.inner.derive(Pushes, inner.wrt, wrt)
        elif isinstance(inner, Pullback):
            token = len(inner.inner.inputs)
            moved = tuple(index for index in wrt if index < token)
            moved_outputs = tuple(inner.of[index - token - 1] for index in wrt[len(moved) :])
            wanted = tuple(pick(inner.wrt, of))
            self._product = Product(inner.inner, inner.of, moved, moved_outputs, wanted)
            self._pushes = inner.inner.derive(Pushes, inner.wrt, moved)

    def _specs(self, wrt: list[Spec], of: list[Spec]) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
        self.passes += 2
        return _renamed(wrt, "tangent"), _renamed(of, "tangent")

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        if self._pushes is None or run.held is not None or run.vmapped:
            return super().__call__(run, tensors)
        operands, token, tangents = _split(tensors, self._token)
        taped, results = self._take(run, token), None
        if self._product:
            primals, inner_token, cotangents = _split(operands, len(self._product.forward.inputs))
            results = self._pushes.product(
                run, self._product, tape.mirrored(inner_token), primals, cotangents, tangents
            )
        elif taped:
            results = self._pushes.push(run, taped, token, self.of, tangents)
        return results or self._at(run, operands, taped)(run, tangents, False)

    def _take(self, run: Run, token: torch.Tensor) -> Graph | None:
        taped = super()._take(run, token)
        # Compiled code and fused layers record graphs that are good for one pass only.
        if taped and (self.function.habits.compiled or any(map(remedies.replaces, taped.nodes))):
            return None
        return taped

    def _at(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        if self._product:
            inner_primals, _, cotangents = _split(primals, len(self._product.forward.inputs))
            if product := self._product.by_two_backwards(run, inner_primals, cotangents):
                return product
        return (taped or Graph(run, self.inner, primals, self.wrt)).pushforward(run, self.of)

    def transposed(self, results: Indices) -> Program:
        return self.inner.derive(Pullback, self.wrt, tuple(pick(self.of, results)))
