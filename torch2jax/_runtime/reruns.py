"""A short way to run a settled program on the CPU: on copies, which need no guard."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch2jax._optimizations.in_place_gradients import large_results
from torch2jax._programs import tape
from torch2jax._programs.derivatives import Pullback
from torch2jax._programs.program import Attempt, Program, Run, Tensors
from torch2jax._runtime import strategies, writing
from torch2jax._runtime.conditions import Conditions
from torch2jax._torch import thread_state, torch_private

_CPU = torch.device("cpu")
# Copying this much takes about as long as guarding it would.
_COPY_BYTES = 2**20
# A taped run copies anyway. Beyond this size, what the long way leaves uncopied matters more.
_TAPED_BYTES = 16 * 2**20


class Rerun(NamedTuple):
    """How the handler itself makes such a call. It reads these by position."""

    # Takes the device's ordinal and the copies. Returning None asks for the long way.
    call: Callable[..., Tensors | None]
    first: int  # The first operand that it needs.
    write: Callable[..., None]  # For a result that the handler could not copy as it was.
    enter_lock: Callable[[], Any]
    exit_lock: Callable[[], Any]


def rerun_for(program: Program, lock: Any, many_devices: bool) -> Rerun | None:
    rows, chunk_size = program.rows, program.function.options.chunk_size
    if rows and (many_devices or 0 in rows or max(rows) > (chunk_size or math.inf)):
        return None
    nbytes = sum(spec.nbytes for spec in program.inputs)
    if nbytes > _TAPED_BYTES or large_results(program):
        return None
    body: Callable[[Run, Tensors], Tensors | None]
    if isinstance(program, Pullback) and nbytes > _COPY_BYTES:
        body, first = program.from_tape, len(program.inner.inputs)
    else:
        body, first = program, 0
    if not program.records and sum(spec.nbytes for spec in program.inputs[first:]) > _COPY_BYTES:
        return None
    habits = program.function.habits

    def spoilt(copies: Tensors) -> bool:
        """Rows and derivatives read an operand more than once, so it must not change."""
        wrote = program is not program.function and any(map(torch_private.version, copies))
        habits.isolate |= wrote
        return wrote

    def call(ordinal: int, *tensors: torch.Tensor) -> Tensors | None:
        route = strategies.settled_route(program)
        if route is None:
            return None
        attempt = Attempt(_CPU, ordinal, False, program.records and nbytes < tape.limit(_CPU))
        conditions = Conditions(program, route, _CPU, not first)
        try:
            with conditions:
                results = body(Run(attempt, route, rows), tensors)
        except Exception as error:
            if spoilt(tensors) or strategies.may_recover(program, attempt, error):
                return None
            raise
        if spoilt(tensors) or (thread_state.transforming.met_compiled and not habits.compiled):
            return None
        conditions.check_draws()
        return results

    return Rerun(call, first, writing.write, *thread_state.lock_methods(lock))
