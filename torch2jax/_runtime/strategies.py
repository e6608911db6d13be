"""Finds, once for each program, the fastest route that works, and runs it."""

import contextlib
import traceback
import warnings
import weakref
from typing import Any

import torch

from torch2jax import _errors
from torch2jax._errors import FallbackWarning
from torch2jax._optimizations import shared_weights
from torch2jax._optimizations.in_place_gradients import Destinations, large_results
from torch2jax._programs import tape
from torch2jax._programs.graph import WouldLoseTerms
from torch2jax._programs.program import Attempt, Program, Route, Run, Tensors
from torch2jax._programs.user_function import Habits
from torch2jax._runtime import writing
from torch2jax._runtime.conditions import Conditions
from torch2jax._runtime.input_guard import Lease, Loan, OperandChanged
from torch2jax._torch import thread_state

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


class _TryAgain(Exception):
    """The attempt taught something that changes how the program runs."""


def _routes(program: Program) -> list[Route]:
    """From the fastest to the plainest. Autograd may enclose `torch.vmap`, not the reverse."""
    options, habits = program.function.options, program.function.habits
    depth = len(program.rows)
    stay_compiled = habits.compiled and not program.higher_order
    if not program.differentiates:
        engines = [False]
    elif stay_compiled or habits.why_autograd or program.extensible or not options.use_torch_vjp:
        engines = [True]
    else:
        engines = [False, True]
    fewest = depth if stay_compiled or options.vmap_method == "sequential" else 0
    routes = [Route(engine, loops) for loops in range(fewest, depth + 1) for engine in engines]
    if depth and program.passes:
        routes.append(Route(True, depth, share_graph=False))
    return routes[routes.index(program.plan.route) :] if program.plan.route in routes else routes


def settled_route(program: Program) -> Route | None:
    """The route that last worked, unless something learnt since could rule it out."""
    plan = program.plan
    return plan.route if plan.chosen_for == program.function.habits.route_limits else None


def _adapt_to(error: Exception, habits: Habits) -> bool:
    """Change how the function is called, if that would avoid this error."""
    # Autograd stops a write to an input before it happens.
    wrote = "in-place" in str(error) and "leaf" in str(error) and not habits.isolate
    habits.isolate |= wrote
    cudnn = "cudnn_rnn" in str(error).lower().replace(" ", "_") and not habits.avoid_cudnn
    habits.avoid_cudnn |= cudnn
    return wrote or cudnn


def may_recover(program: Program, attempt: Attempt, error: Exception) -> bool:
    """Act on an error of the program's usual route, and say whether `Execution` could succeed."""
    if isinstance(error, torch.OutOfMemoryError):
        tape.shrink(attempt.device, 0)
        return True
    return (
        _adapt_to(error, program.function.habits)
        or attempt.used_tape
        or thread_state.transforming.met_compiled
        or len(_routes(program)) > 1
    )


def _keep_pages(result_bytes: int) -> None:
    """Spare each call the page faults of its results.

    glibc gives memory back once twice its largest freed block, up to 32 MiB, lies free. Torch's
    result and XLA's copy are just over that, until one larger block has come and gone.
    """
    torch.empty(min(2 * result_bytes, 31 * 2**20), dtype=torch.uint8, device="cpu")


class Execution:
    """One call of a program, from XLA's operands to XLA's results."""

    def __init__(
        self,
        program: Program,
        inputs: Tensors,
        shared: list[int],
        outputs: list[torch.Tensor],
        device: torch.device,
        ordinal: int,
        lease: Lease,
    ) -> None:
        self.program, self.inputs, self.shared, self.outputs = program, inputs, shared, outputs
        self.device, self.ordinal, self.lease = device, ordinal, lease
        self.weights = shared_weights.places(
            inputs, [i for i in shared if i < program.function.weights]
        )
        self.rows = writing.row_counts(program, [*inputs, *outputs])
        self.chunk_size = program.function.options.chunk_size or max(self.rows, default=1)
        whole = max(self.rows, default=0) <= self.chunk_size
        # A graph for every chunk would take the memory that chunks are there to save.
        self.taping = (
            program.records
            and whole
            and sum(inputs[index].nbytes for index in shared) < tape.limit(device)
        )
        promising = whole and program.plan.guesses != {} and device.type == "cpu"
        self.direct = large_results(program) if promising else []
        if self.direct:
            lease.add_outputs(outputs, self.direct)
        elif promising:  # The results' sizes are fixed, so later calls need not look.
            program.plan.guesses = {}

    def run(self) -> None:
        if 0 in self.rows:
            for output in self.outputs:
                output.zero_()
            return
        if self.program.plan.learning and self.device.type == "cpu":
            _keep_pages(sum(output.nbytes for output in self.outputs))
        failures: dict[Route, str] = {}
        route = settled_route(self.program)
        while True:
            route = route or self._untried(failures)[0]
            try:
                self._attempt(route)
                break
            except _TryAgain:
                failures.clear()
            except OperandChanged:
                raise
            except torch.OutOfMemoryError:
                if not self.taping and not tape.bytes_used(self.device):
                    raise
                tape.shrink(self.device, 0)
                self.taping = False
            except Exception as error:
                failures[route] = (
                    "" if isinstance(error, WouldLoseTerms) else _errors.summary(error)
                )
                if not self._untried(failures):
                    raise
                traceback.clear_frames(error.__traceback__)
            route = None
        if route is not self.program.plan.route:
            self._remember(route, failures)

    def _untried(self, failures: dict[Route, str]) -> list[Route]:
        return [route for route in _routes(self.program) if route not in failures]

    def _attempt(self, route: Route) -> None:
        program, habits = self.program, self.program.function.habits
        attempt, loan = self._prepare(route)
        conditions = Conditions(program, route, self.device)
        try:
            with conditions:
                run = Run(attempt, route, self.rows)
                writing.write_in_chunks(program, run, loan.tensors, self.outputs, self.chunk_size)
        except Exception as error:
            adapted = _adapt_to(error, habits)
            if self._learnt_something(loan) or adapted or attempt.used_tape:
                raise _TryAgain from None
            raise
        if self._learnt_something(loan):
            raise _TryAgain
        loan.note_kept()
        conditions.check_draws()
        if attempt.custody and attempt.custody.filed:
            self.lease.hand_over(attempt.custody)
        if attempt.destinations and program.plan.guesses is None:
            program.plan.guesses = attempt.destinations.guesses()

    def _prepare(self, route: Route) -> tuple[Attempt, Loan]:
        program, plan, trust = self.program, self.program.plan, self.program.trust
        attempt = Attempt(self.device, self.ordinal, plan.learning, self.taping)
        attempt.weights, attempt.claimed = self.weights, self.lease.claimed
        if self.direct:
            attempt.destinations = Destinations(self.outputs, self.direct, plan.guesses)
        # Only under `torch.func` does the version counter see a write through `.data`.
        guarded = not (route.autograd or program.function.habits.isolate)
        if not (trust and self.weights and self.taping and guarded):
            return attempt, Loan(program, self.inputs, self.shared, self.taping)
        borrowed = set() if plan.learning else set(trust.earned) - trust.lost - set(plan.copied)
        borrowed &= set(self.weights)
        loan = Loan(program, self.inputs, self.shared, True, borrowed)
        attempt.custody = shared_weights.Custody(trust, self.weights, loan.tensors, borrowed)
        return attempt, loan

    def _learnt_something(self, loan: Loan) -> bool:
        habits = self.program.function.habits
        newly_compiled = thread_state.transforming.met_compiled and not habits.compiled
        habits.compiled |= newly_compiled
        return loan.check_writes() or newly_compiled

    def _remember(self, route: Route, failures: dict[Route, str]) -> None:
        plan, function = self.program.plan, self.program.function
        reason = failures.get(route._replace(autograd=False))
        if reason:
            if not self.program.higher_order:
                function.habits.why_autograd = reason
            _warn_once(function.flat.source, function.name, reason)
        if route.loops and not plan.why_loop:
            plan.why_loop = next(
                (why for tried, why in failures.items() if why and not tried.loops), ""
            )
        plan.route, plan.learning = route, False
        plan.chosen_for = function.habits.route_limits


def _warn_once(source: Any, name: str, reason: str) -> None:
    with contextlib.suppress(TypeError):  # Not every callable takes a weak reference.
        if source in _warned:
            return
        _warned.add(source)
    warnings.warn(
        f"{name}: torch.func.vjp failed, so its gradients come from torch.autograd.grad.\n"
        f"They are the same gradients; pass use_torch_vjp=False to silence this.\n({reason})",
        FallbackWarning,
        stacklevel=1,
    )
