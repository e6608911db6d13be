"""The programs that derivatives are made of: a taped forward, its pullback and its pushforward."""

import functools
import math
from collections.abc import Callable

import torch

from torch2jax._errors import BridgeError, TryAgain
from torch2jax._programs import audit, repeated_effects, stored_tensors, tape, written_state
from torch2jax._programs.graph import Graph, LinearMap
from torch2jax._programs.program import Body, Derived, Indices, Program, Run, Spec, Tensors, pick
from torch2jax._programs.records import Strategy
from torch2jax._torch import remedies, signals, torch_private
from torch2jax._torch.tensors import unwrap

# Forward mode by pulls takes one backward pass for each number in the result.
MOST_PULLS = 4096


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
        self.tape = inner.derive(tape.Tape, wrt)
        self.outputs = (*inner.outputs, _token_spec(inner))
        self.records = True

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        if run.attempt.plan.first_run or run.held is not None:
            repeated_effects.gave_tokens.add(self.function)
        if run.held is not None:
            return [*self.inner(run, tensors), tape.blank_token(run) + repeated_effects.RAN]
        # A taped derivative is a repeat, whose effects are taken back from under its graph.
        is_taken_back = self.passes and self.function.traits.writes_to_captured
        if is_taken_back or not (run.attempt.plan.may_tape and self.tape.has_room(run)):
            outputs = self.inner(run, tensors)
            return [*outputs, self.tape.note_forward(run, outputs)]
        graph = stored_tensors.record(run, self.inner, tensors, self.wrt)
        return self._results(graph, self.tape.put(run, graph, tensors))

    def _results(self, graph: Graph, token: torch.Tensor) -> Tensors:
        return [*graph.outputs, token]

    def untaped(self) -> Program:
        return (
            self.inner.derive(Tracked, self.wrt) if self.function.options.stateful else self.inner
        )


class Tracked(Derived):
    """A stateful forward without a backward. Autograd shows if a later call uses what it stores."""

    label = "tracked"

    def __init__(self, inner: Program, wrt: Indices) -> None:
        super().__init__(inner, wrt)
        self.wrt = wrt
        self.records = True

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        return stored_tensors.record(run, self.inner, tensors, self.wrt).outputs


class Skipped(Derived):
    """A taped forward of which only tokens are read. They are blank, and the backward runs it."""

    label = "skipped"
    skipped = True

    def __init__(self, inner: Program, tokens: Indices) -> None:
        super().__init__(inner, tokens)
        self.outputs = tuple(pick(inner.outputs, tokens))


class Linear(Derived):
    """inputs, token, linear operands -> results. Relates the inputs at `wrt` to outputs at `of`."""

    def __init__(
        self, inner: Program, wrt: Indices, of: Indices, operands: tuple[Spec, ...]
    ) -> None:
        super().__init__(inner, wrt, of)
        self.wrt, self.of = wrt, of
        self.tape = inner.derive(tape.Tape, wrt)
        self.records = False
        self.inputs = (*inner.inputs, _token_spec(inner), *operands)
        self.token = len(inner.inputs)
        self.linear = tuple(range(self.token + 1, len(self.inputs)))

    def linear_map(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        """The map at `primals`. Without a graph from the tape, the forward runs again."""
        raise NotImplementedError

    def take_graph(self, run: Run, token: torch.Tensor) -> Graph | None:
        # An enclosing derivative must see the forward, and a taped graph hides it.
        taped = self.tape.take(run, token) if run.held is None else None
        return None if taped and run.strategy.is_fallback and not taped.autograd else taped

    def record(self, run: Run, primals: Tensors, wrt: Indices = ()) -> Graph:
        """Run the forward again. It must then give what it gave when its token was made."""
        attempt = run.attempt
        graph = stored_tensors.record(run, self.inner, primals, wrt or self.wrt)
        if run.held is None and attempt.observed.first_results is not None:
            is_exact = not self.higher_order  # Else other kernels run, which round in other ways.
            attempt.observed.first_results.verify(run, self.inner.outputs, graph.outputs, is_exact)
        return self.checked(graph)

    def checked(self, graph: Graph) -> Graph:
        if not self.inner.passes:  # A gradient without a graph is one that is constant.
            graph.refuse_detached(self.of, self.inner.outputs)
        return graph

    def graph_at(self, run: Run, primals: Tensors, taped: Graph | None) -> Graph:
        graph = self.checked(taped) if taped else self.record(run, primals)
        if run.attempt.plan.first_run and not self.inner.passes:
            observed = run.attempt.observed
            if observed.lacks_graph is not False:  # In a loop, one row with a graph decides.
                observed.lacks_graph = self._lacks_graph(run, primals, graph)
        return graph

    def _lacks_graph(self, run: Run, primals: Tensors, graph: Graph) -> bool:
        """Whether the function seems to leave autograd, rather than to be constant."""
        if any(root.requires_grad for root in graph.roots):
            return False
        if _are_whole(pick(graph.outputs, self.of)) and not _are_whole(pick(primals, self.wrt)):
            return False  # A mask, a count or a label, whose derivative is zero indeed.
        every = tuple(i for i, spec in enumerate(self.inner.inputs) if spec.differentiable)
        if run.attempt.observed.lacks_graph or every == self.wrt:
            return True
        # It may just not use the inputs at `wrt`, as a vector field need not use the time.
        if not run.vmapped:  # A taped graph does not say by which strategy it could be recorded.
            run = run._replace(strategy=Strategy(autograd=True, loops=len(run.rows)))
        with signals.suppress_errors():
            return not any(root.requires_grad for root in self.record(run, primals, every).roots)
        return False

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        return self._map_at(run, tensors)(run, self.linear_operands(tensors), False)

    def for_rows(self, run: Run, tensors: Tensors, varying: Indices) -> Body:
        if not run.strategy.share_graph or any(index <= self.token for index in varying):
            return self
        # All rows have the same primals, as in `jacrev`, so one forward serves them.
        apply = self._map_at(run._replace(rows=run.rows[len(run.rows) - len(self.rows) :]), tensors)
        return lambda run, row: apply(run, self.linear_operands(row), True)

    def _map_at(self, run: Run, tensors: Tensors) -> LinearMap:
        taped = self.take_graph(run, tensors[self.token])
        return self.linear_map(run, tensors[: self.token], taped)

    def linear_operands(self, tensors: Tensors) -> Tensors:
        function, operands = self.function, tensors[self.token + 1 :]
        traits = function.traits
        if traits.writes_to_cotangents or traits.needs_addresses or function.options.copy_inputs:
            return [operand.clone() for operand in operands]
        return operands


class Pullback(Linear):
    """From the outputs' cotangents to the inputs', in torch's convention."""

    label = "vjp"

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of, _renamed(pick(inner.outputs, of), "cotangent"))
        self.outputs = _renamed(pick(inner.inputs, wrt), "gradient")
        self.passes += 1
        self.inputs_in_graph = 0 if self.rows else self.token  # Rows are counted on the inputs.

    def linear_map(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        if not taped and primals[0] is None:  # See `Plan.expects_graph`.
            raise TryAgain("has to run its forward again")
        graph = self.graph_at(run, primals, taped)
        if graph.stored:
            stored_tensors.forget(graph)
        if not (self.function.weights and graph.has_custom_backward):
            return lambda run, cotangents, keep: graph.pull(run, self.of, cotangents, keep)

        def pull(run: Run, cotangents: Tensors, keep: bool) -> Tensors:
            with written_state.refusing_writes(graph.held, run.attempt.plan.first_run):
                return graph.pull(run, self.of, cotangents, keep)

        return pull

    def transposed(self, results: Indices) -> Program:
        return self.inner.derive(Pushforward, tuple(pick(self.wrt, results)), self.of)


class Pushforward(Linear):
    """From the inputs' tangents to the outputs'. As the pullback's transpose, it agrees with it."""

    label = "jvp"

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of, _renamed(pick(inner.inputs, wrt), "tangent"))
        self.outputs = _renamed(pick(inner.outputs, of), "tangent")
        self.passes += 2
        self.can_push_by_pulls = not inner.passes

    def take_graph(self, run: Run, token: torch.Tensor) -> Graph | None:
        taped = super().take_graph(run, token)
        if taped is None or run.strategy.by_pulls:
            return taped
        # Compiled code and fused layers record graphs whose backward cannot be differentiated.
        fused = self.function.traits.calls_compiled_code or any(map(remedies.replaces, taped.nodes))
        return None if fused else taped

    def linear_map(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        record = functools.partial(self.record, run, primals)
        graph = self.graph_at(run, primals, taped)
        if not run.strategy.by_pulls:
            return graph.pushforward(run, self.of)
        shapes = [(y.shape, y.dtype) for y in pick(graph.outputs, self.of)]
        _refuse_too_many_pulls(shapes)
        for_each_pull = (lambda: graph) if run.strategy.share_graph else record
        if graph.has_hooks and sum(math.prod(shape) for shape, _ in shapes) > 1:
            _refuse_nonlinear_hook(run, for_each_pull, self.of, pick(graph.outputs, self.of))
        return lambda run, tangents, _: [
            _push_by_pulls(run, for_each_pull, index, *shape, tangents)
            for index, shape in zip(self.of, shapes, strict=True)
        ]

    def transposed(self, results: Indices) -> Program:
        return self.inner.derive(Pullback, self.wrt, tuple(pick(self.of, results)))

    def restricted(self, results: Indices) -> Program:
        return self.inner.derive(Pushforward, self.wrt, tuple(pick(self.of, results)))


def _are_whole(tensors: Tensors) -> bool:
    """Whether they hold only whole numbers."""
    with torch_private.outside_transforms():
        values = [unwrap(tensor).detach().real.double() for tensor in tensors]
        return all(torch.equal(value, value.round()) for value in values)


def _refuse_too_many_pulls(outputs: list[tuple[torch.Size, torch.dtype]]) -> None:
    pulls = sum(math.prod(shape) * (1 + dtype.is_complex) for shape, dtype in outputs)
    if pulls > MOST_PULLS:
        raise BridgeError(
            "has a backward that cannot itself be differentiated, so forward mode takes one "
            f"backward pass for each number in the result. That would be {pulls:,} passes, and the "
            f"most is {MOST_PULLS:,}. Reduce the result inside the torch function, or use jax.vjp."
        )


def _refuse_nonlinear_hook(run: Run, graph: Callable[[], Graph], of: Indices, ys: Tensors) -> None:
    """What a hook such as `grad.sign()` makes of unit vectors is no Jacobian."""
    whole, half = (
        graph().pull(run, of, [torch.full_like(y, c) for y in ys], True) for c in (1, 0.5)
    )
    if not all(
        torch.allclose(a, 2 * b, 0.01, equal_nan=True) for a, b in zip(whole, half, strict=True)
    ):
        raise audit.NotDifferentiable("a hook or a backward in it")


def _push_by_pulls(
    run: Run,
    graph: Callable[[], Graph],
    output: int,
    shape: torch.Size,
    dtype: torch.dtype,
    tangents: Tensors,
) -> torch.Tensor:
    """One output's tangent, as the Jacobian's rows times `tangents`.

    Pulling the unit vector e gives the row g with Re<e, J t> = Re<g, t>. A complex entry takes a
    second pull, of i e, for its imaginary part.
    """

    def along(entry: int, unit: complex) -> torch.Tensor:
        cotangent = torch.zeros(math.prod(shape), dtype=dtype, device=tangents[0].device)
        cotangent[entry].fill_(unit)
        rows = graph().pull(run, (output,), [cotangent.view(shape)], True)
        terms = [
            (_precise(row).conj() * tangent).real.sum()
            for row, tangent in zip(rows, tangents, strict=True)
        ]
        return sum(terms[1:], terms[0]) * unit

    entries = [
        along(entry, 1) + along(entry, 1j) if dtype.is_complex else along(entry, 1)
        for entry in range(math.prod(shape))
    ]
    flat = torch.stack(entries) if entries else torch.zeros(0, device=tangents[0].device)
    return flat.to(dtype).view(shape)


def _precise(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor
