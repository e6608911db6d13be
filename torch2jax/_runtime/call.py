"""The one way through a call, of any size, on any device, first or thousandth."""

import sys
import traceback
from collections.abc import Callable, Sequence

from torch2jax._errors import ImpureFunction, OutgrownError
from torch2jax._programs import repeated_effects
from torch2jax._programs.attempt import Attempt, Observed, Plan, Plugin
from torch2jax._programs.program import Program, Tensors
from torch2jax._runtime import conditions, writing
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.conditions import Conditions
from torch2jax._runtime.input_guard import InputGuard
from torch2jax._runtime.learning import StrategySearch
from torch2jax._torch import signals, thread_state
from torch2jax._torch.devices import Device
from torch2jax._torch.global_generators import AliasInquiry

# One optimization, for one program. It makes its plugin for each attempt.
Optimizer = Callable[[Plan, Buffers], Plugin]


def run_call(
    program: Program, buffers: Buffers, device: Device, optimizers: Sequence[Optimizer] = ()
) -> None:
    """Run `program` from the operands in `buffers` to the results in them."""
    locks = thread_state.locks_for(program.function.options.lock)
    if device.generator_locks and conditions.uses_generator(program):
        locks += device.generator_locks
    search = StrategySearch(program, device)
    device.prepare_for_lock()
    arguments = program, buffers, device, search, optimizers
    search.succeeded(thread_state.protected(locks, _attempts, *arguments))


def _attempts(
    program: Program,
    buffers: Buffers,
    device: Device,
    search: StrategySearch,
    optimizers: Sequence[Optimizer],
    _: thread_state.Undo,
) -> Attempt:
    inquiry = AliasInquiry()
    while True:
        plan, needs = search.next_plan()
        plugins = [optimizer(plan, buffers) for optimizer in optimizers] if optimizers else ()
        attempt = Attempt(plan, device, plugins, Observed())
        try:
            arguments = program, buffers, attempt, needs, inquiry
            is_repeat = thread_state.protected((), _attempt, *arguments)
        except BaseException as error:
            is_fault = isinstance(error, Exception) and not signals.is_interruption(error)
            again = is_fault and search.can_recover(attempt, error)  # type: ignore[arg-type]
            # A call that fails for good leaves its effects, as in torch. But an eager one whose
            # result has outgrown its trace is made again.
            leaves_effects = not isinstance(error, OutgrownError | ImpureFunction)
            if again or program.leaves_no_trace or not leaves_effects:
                _take_back(attempt)
            if not again:
                raise
            if attempt.observed.overwritten_inputs:
                raise search.refuse_repeat(attempt, error) from error
        else:
            if is_repeat or program.leaves_no_trace:
                _take_back(attempt)
            return attempt


def _take_back(attempt: Attempt) -> None:
    if attempt.observed.writes:
        attempt.observed.writes.take_back()


def _attempt(
    program: Program,
    buffers: Buffers,
    attempt: Attempt,
    needs: Conditions,
    inquiry: AliasInquiry,
    undo: thread_state.Undo,
) -> bool:
    """Says whether it has repeated a forward that had already run."""
    # 1. Order torch's work after XLA's, and put the thread in a known state.
    attempt.device.enter(undo)
    thread_state.make_neutral(undo)
    attempt.device.prepare_thread(program.function.traits.needs_default_device)
    # 2. Set what the strategy needs of torch.
    draws = needs.apply(undo, attempt) if needs.are_needed else None
    # 3. Copy or share each input.
    guard = InputGuard(program, attempt, buffers)
    undo.append(guard.release)
    guard.take_inputs()
    function, observed = program.function, attempt.observed
    if function.captured.reads_own_writes and program.passes:
        observed.must_not_run = function.options.stateful or repeated_effects.follows_a_forward(
            program, attempt, guard.inputs
        )

    def verify(results: Tensors) -> None:
        guard.check_writes()
        if observed.hooks.met_compiled_code:
            needs.verify_compiled_code()
        if draws:
            conditions.verify(program, attempt, draws, inquiry, results)

    # 4. Run the program. 5. Verify that no write or draw was refused, and write the results.
    callers_error = sys.exception()
    try:
        writing.run_and_write(program, attempt, guard.inputs, buffers, verify)
    except BaseException as error:
        _unwind(error, callers_error, keep_frames=program.finds_shapes)
        # The error may only be the consequence of a write, a draw, or the refusal of either.
        guard.check_writes()
        if draws:
            draws.ask_for_retry()
        raise
    is_repeat = False
    if observed.writes and observed.writes.writes and program.passes:
        is_repeat = repeated_effects.follows_a_forward(program, attempt, guard.inputs)
    # 6. Verify that no input was kept, and that the function keeps no state of its own.
    if observed.watched and function.captured.is_transformed and observed.watched.may_keep_state:
        function.rule_out_state(attempt)
    guard.check_nothing_kept()
    attempt.device.finish()
    return is_repeat


def _unwind(error: BaseException, callers_error: BaseException | None, keep_frames: bool) -> None:
    """Let go of what an error holds, and raise the interruption behind it, if there is one."""
    interruption = signals.interruption(error, callers_error)
    # The frames' variables would look like inputs that were kept. They may also hold a context
    # manager that was left half open, and that would otherwise end in the middle of a later call.
    # While tracing no memory is XLA's, and a debugger may want them.
    if interruption or not keep_frames:
        for link in signals.chain(error, callers_error):
            traceback.clear_frames(link.__traceback__)
    if interruption:
        raise interruption
