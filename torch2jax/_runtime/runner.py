"""The Python side of the custom call: what the handler in `cpp/` finds by id and runs."""

import atexit
import contextlib
import hashlib
import itertools
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch

from torch2jax import _errors, _native
from torch2jax._errors import BridgeError
from torch2jax._programs.program import Derived, Program
from torch2jax._programs.user_function import Function
from torch2jax._runtime import shutdown
from torch2jax._runtime.fingerprint import fingerprint
from torch2jax._runtime.input_guard import Lease, Loan
from torch2jax._runtime.reruns import rerun_for
from torch2jax._runtime.strategies import Execution
from torch2jax._torch import cuda, thread_state, torch_private

TARGET = "torch2jax_call"

_CPU = torch.device("cpu")
_runners: dict[int, weakref.ref["Runner"]] = {}
_numbering = threading.Lock()


class Shortcut(NamedTuple):
    """How the handler itself makes a plain call on the CPU. It reads these by position."""

    call: Callable[..., Any]  # Takes the operands.
    leaves: Callable[[Any], list[Any]]  # Takes what that returned.
    is_one_tensor: bool
    enter_lock: Callable[[], Any]
    exit_lock: Callable[[], Any]


class Runner:
    """Runs one program for the executables that own it."""

    def __init__(self, program: Program, many_devices: bool) -> None:
        self.program, self.many_devices = program, many_devices
        self.function = function = program.function
        self._lock = thread_state.lock_for(function.options.lock)
        is_plain = program is function and not (
            function.seeded or function.options.autocast or function.habits.needs_grad_inputs
        )
        self.shortcut = _shortcut(function, self._lock) if is_plain else None
        self.rerun = None if is_plain else rerun_for(program, self._lock, many_devices)
        self.id = _register(self, _identity(program))

    def __call__(self) -> None:
        """JAX keeps only callables alive with an executable. It never calls this one."""

    def write(self, index: int, result: Any, output: torch.Tensor) -> None:
        """Write a result of the shortcut that the handler could not copy as it was."""
        output.copy_(self.function.conform(index, result, _CPU).detach())

    def run(
        self,
        inputs: list[torch.Tensor],
        shared: list[int],
        outputs: list[torch.Tensor],
        ordinal: int,
        stream: int | None,
    ) -> str | None:
        """Any call. `shared` lists the inputs on XLA's own memory. Returns an error's message."""
        device, ordering = _CPU, contextlib.nullcontext()
        if stream is not None:
            device = cuda.device(ordinal)
            ordering = cuda.ordered(device, stream, self.many_devices)  # type: ignore[assignment]
        in_inference = torch.is_inference_mode_enabled()
        with ordering, self._lock, thread_state.Neutral(device):
            if in_inference:  # The handler made these in the caller's mode, which marks them.
                inputs[:], outputs[:] = [*map(_ordinary, inputs)], [*map(_ordinary, outputs)]
            lease = Lease(self.program, inputs, shared)
            try:
                Execution(self.program, inputs, shared, outputs, device, ordinal, lease).run()
            except BaseException as error:
                message = self._end(lease, error)
                if isinstance(error, KeyboardInterrupt):
                    raise
                return message
            return self._end(lease, None)

    def lend(self, inputs: list[torch.Tensor], shared: list[int]) -> Callable[..., Any] | None:
        """Guard shared inputs during the shortcut, if they are known to need no copies.

        Returns what ends the guard: it takes the call's exception, if any, and gives a message.
        """
        plan, habits = self.program.plan, self.function.habits
        if plan.learning or plan.copied or habits.writes or habits.isolate:
            return None
        loan = Loan(self.program, inputs, shared, taping=False)
        lease = Lease(self.program, inputs, shared)

        def end(error: BaseException | None) -> str | None:
            try:
                loan.check_writes()
            except BridgeError as write:
                return self._end(lease, write, loan)
            return self._end(lease, error, loan)

        return end

    def _end(
        self, lease: Lease, error: BaseException | None, loan: Loan | None = None
    ) -> str | None:
        message = None
        if loan:
            loan.tensors.clear()
        if error is not None:
            message = self.describe(error)
            # Its frames hold the inputs, which would look as if the function had kept them.
            traceback.clear_frames(error.__traceback__)
        try:
            lease.end()
        except BridgeError as kept:
            return message or self.describe(kept)
        return message

    def describe(self, error: BaseException) -> str:
        return _errors.describe(self.function.name, error)


def _shortcut(function: Function, lock: Any) -> Shortcut:
    flat, lock_methods = function.flat, thread_state.lock_methods(lock)
    if flat.positional and not function.widened:
        return Shortcut(flat.source, flat.leaves, flat.one_tensor, *lock_methods)

    def call(*operands: torch.Tensor) -> list[Any]:
        tensors = list(operands)
        function.widen(tensors)
        return flat.call(tensors, None)

    return Shortcut(call, list, False, *lock_methods)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return twin.set_(tensor.untyped_storage(), 0, tensor.shape, tensor.stride())


def _identity(program: Program) -> str:
    if isinstance(program, Derived):
        return f"{program.label}{program.args}{_identity(program.inner)}"
    function = program.function
    traits = (function.inputs, function.outputs, function.widened, function.options.autocast)
    return f"{traits}{fingerprint(*function.flat.identity)}"


def _register(runner: Runner, identity: str) -> int:
    """An id for the HLO. It is the same in another process only for the same function."""
    with _numbering:
        for twins in itertools.count():
            digest = hashlib.blake2b(f"{twins}{identity}".encode(), digest_size=8).digest()
            number = int.from_bytes(digest) >> 1
            if number not in _runners:
                break
        _runners[number] = weakref.ref(runner, lambda _, forget=_runners.pop: forget(number))  # type: ignore[misc]
    return number


_native.initialize(
    torch.Tensor,
    torch_private.is_zero_tensor,
    torch_private.TORCH_LIBRARY,
    thread_state.NATIVE_HOOKS,
    _runners,
    shutdown.interrupt_is_fatal,
)
atexit.register(shutdown.drain)
jax.ffi.register_ffi_target(TARGET, _native.cpu_handler, platform="cpu")
jax.ffi.register_ffi_target(TARGET, _native.cuda_handler, platform="CUDA")
