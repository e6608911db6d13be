"""The state of torch in which a route gives right results."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._programs.program import Program, Route
from torch2jax._torch import randomness, remedies, thread_state, torch_private


class Conditions:
    """Holds for one attempt.

    Kernels leave the caches cold, and there `ExitStack` and generators are slow for a small step.
    """

    def __init__(
        self, program: Program, route: Route, device: torch.device, forward: bool = True
    ) -> None:
        """Without `forward`, the attempt only pulls through a graph from the tape."""
        function = program.function
        self._program = program
        self._parts: list[Any] = []
        self._entered: list[Any] = []
        self._draws = None
        if program is function and not function.seeded:
            return
        refusal = randomness.SHARED if program.shared else None
        if program.differentiates:
            refusal = None if function.seeded else randomness.DIFFERENTIATED
            self._parts.append(thread_state.BackwardOnThisThread())
            if route.autograd or program.higher_order:
                self._parts.append(thread_state.NoReentrantCheckpoint())
        uses_func = program.differentiates and forward and not route.autograd
        if uses_func or route.loops < len(program.rows) or program.higher_order:
            self._parts.append(thread_state.Uncompiled())
        if program.rows or program.higher_order or function.habits.avoid_cudnn:
            self._parts += _other_kernels(program, device)
        self._draws = randomness.Draws(device, seeded=function.seeded, refusal=refusal)
        self._parts.append(self._draws)

    def __enter__(self) -> None:
        thread_state.transforming.met_compiled = False
        try:
            for part in self._parts:
                part.__enter__()
                self._entered.append(part)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            while self._entered:
                self._entered.pop().__exit__(None, None, None)
        finally:
            if self._entered:
                self.__exit__()

    def check_draws(self) -> None:
        program = self._program
        compiled = program.higher_order and program.function.habits.compiled
        if compiled and self._draws and self._draws.happened:
            raise BridgeError(
                "draws random numbers in code made by torch.compile. Forward mode and higher "
                "derivatives run that code eagerly, with other draws: wrap it uncompiled."
            )


def _other_kernels(
    program: Program, device: torch.device
) -> list[contextlib.AbstractContextManager[Any]]:
    """Switches to the kernels that batches and higher derivatives need."""
    function, habits = program.function, program.function.habits
    switches: list[contextlib.AbstractContextManager[Any]] = []
    if program.rows:  # Nobody who calls `jax.jacrev` can act on that warning.
        switches.append(torch_private.QuietVmap())
    switches.append(_with_remedies(program))
    same_draws = device.type == "cpu" or not function.seeded or habits.draws is False
    if habits.avoid_cudnn and same_draws:
        switches.append(_without_cudnn())
    return switches


@contextlib.contextmanager
def _with_remedies(program: Program) -> Iterator[None]:
    batched, differentiated = bool(program.rows), program.differentiates
    nested = batched and differentiated and program.function.habits.takes_gradients
    try:
        remedies.switch_on(
            batched=batched,
            differentiated=differentiated,
            higher_order=program.higher_order or nested,
        )
        yield
    finally:
        remedies.switch_off()


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
