"""What `cpp/native_path.h` needs to make a plain, small CPU call without `call.py`."""

import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torch2jax import _settings
from torch2jax._programs.program import Program
from torch2jax._programs.user_function import UserFunction
from torch2jax._torch import thread_state, torch_private
from torch2jax._torch.devices import Device


class NativeCall(NamedTuple):
    """The handler reads these by position."""

    call: Callable[..., object]  # Takes copies of the operands.
    leaves: Callable[[object], Sequence[object]]  # Takes what that returned.
    is_one_tensor: bool
    conform: Callable[[int, object], torch.Tensor]  # For a result that it cannot copy as it is.
    enter_lock: Callable[[], object]
    exit_lock: Callable[[], object]


def native_call_for(program: Program) -> NativeCall | None:
    """None unless `run_call`, after the first run, would do no more than call it on copies."""
    if not isinstance(program, UserFunction) or "native_path" in _settings.DISABLED:
        return None
    is_small = all(
        spec.nbytes <= _settings.THRESHOLDS.copied_input_bytes for spec in program.inputs
    )
    if not is_small or program.seeded or program.options.autocast:
        return None
    flat = program.flat

    def conform(index: int, result: object) -> torch.Tensor:
        return program.conform(index, result, Device.torch_device).detach()

    locking = _lock_methods(thread_state.locks_for(program.options.lock))
    if flat.positional and not (program.widened or program.traits.needs_grad_inputs):
        return NativeCall(flat.source, flat.leaves, flat.one_tensor, conform, *locking)

    def call(*operands: torch.Tensor) -> Sequence[object]:
        return flat.call(program.as_arguments(operands), None)

    return NativeCall(call, list, False, conform, *locking)  # type: ignore[arg-type]


def _lock_methods(
    locks: Sequence[thread_state.Lock],
) -> tuple[Callable[[], object], Callable[[], object]]:
    if not locks:
        return tuple, tuple  # The cheapest calls that do nothing.
    (lock,) = locks
    if lock is thread_state.PROCESS_LOCK:
        return lock.acquire, lock.release
    return lock.__enter__, functools.partial(lock.__exit__, None, None, None)


def hooks(swap_jax_flag: Callable[[object], object], inside_call: object) -> object:
    """The handler asks these instead of `thread_state.make_neutral`, which would take too long."""
    return types.SimpleNamespace(
        grad_enabled=torch.is_grad_enabled,
        settings=torch_private.SIGNS_OF_A_SETTING,
        contexts=(torch.is_inference_mode_enabled, *torch_private.SIGNS_OF_A_CONTEXT),
        reset=thread_state.reset_after_native_call,
        adopt_thread_count=torch.init_num_threads,
        swap_jax_flag=swap_jax_flag,
        inside_call=inside_call,
        main_thread=threading.main_thread().ident,
    )
