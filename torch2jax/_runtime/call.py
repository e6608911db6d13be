"""The one way through a call, of any size, on any device, first or thousandth."""

import functools
import sys
import traceback
from collections.abc import Callable, Sequence

from torch2jax._programs.program import Attempt, Plugin, Program
from torch2jax._runtime import conditions, writing
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.input_guard import InputGuard
from torch2jax._runtime.learning import StrategySearch
from torch2jax._torch import thread_state
from torch2jax._torch.devices import Device

# One optimization, for one program. It makes its plugin for each attempt.
Optimizer = Callable[[Attempt, Buffers], Plugin]


def run_call(
    program: Program, buffers: Buffers, device: Device, optimizers: Sequence[Optimizer] = ()
) -> None:
    """Run `program` from the operands in `buffers` to the results in them."""
    locks = thread_state.locks_for(program.function.options.lock)
    if device.generator_locks and conditions.uses_generator(program):
        locks += device.generator_locks
    search = StrategySearch(program, device)
    device.prepare_for_lock()
    while True:
        attempt = search.next_attempt()
        attempt.plugins = [optimizer(attempt, buffers) for optimizer in optimizers]
        try:
            thread_state.protected(locks, functools.partial(_attempt, program, buffers, attempt))
        except Exception as error:
            if not search.can_recover(attempt, error):
                raise
        else:
            return search.succeeded(attempt)


def _attempt(program: Program, buffers: Buffers, attempt: Attempt, undo: thread_state.Undo) -> None:
    # 1. Order torch's work after XLA's, and put the thread in a known state.
    attempt.device.enter(undo)
    thread_state.make_neutral(undo)
    attempt.device.make_default()
    # 2. Set what the strategy needs of torch.
    draws = conditions.apply(undo, program, attempt)
    # 3. Copy or share each input.
    guard = InputGuard(program, attempt, buffers)
    undo.append(guard.release)
    guard.take_inputs()
    # 4. Run the program, and 5. write its results. A batch in chunks does the two in turns.
    callers_error = sys.exception()
    try:
        writing.run_and_write(program, attempt, guard.inputs, buffers)
    except BaseException as error:
        _unwind(error, callers_error, keep_frames=program.finds_shapes)
        guard.check_writes()
        raise
    # 6. Verify: no input written, no refused draw, no input kept.
    guard.check_writes()
    conditions.verify(program, attempt, draws)
    guard.check_nothing_kept()
    attempt.device.finish()


def _unwind(error: BaseException, callers_error: BaseException | None, keep_frames: bool) -> None:
    """Let go of what an error holds, and raise the interrupt behind it, if there is one."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link is not callers_error and link not in chain:
        chain.append(link)
        link = link.__context__
    # Interrupted at the wrong line, torch's own `finally` blocks fail with another error.
    interrupt = next((link for link in chain if isinstance(link, KeyboardInterrupt)), None)
    # The frames' variables would look like inputs that were kept. They may also hold a context
    # manager that was left half open, and that would otherwise end in the middle of a later call.
    # While tracing no memory is XLA's, and a debugger may want them.
    if interrupt or not keep_frames:
        for link in chain:
            traceback.clear_frames(link.__traceback__)
    if interrupt:
        raise interrupt
