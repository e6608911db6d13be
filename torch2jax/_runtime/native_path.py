"""What `cpp/native_path.h` needs to make a plain CPU call without `call.py`."""

import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torch2jax import _settings
from torch2jax._calling.user_function import UserFunction
from torch2jax._errors import TryAgain
from torch2jax._programs.attempt import Attempt, Observed, Plan
from torch2jax._programs.program import Program, Run
from torch2jax._programs.records import Strategy
from torch2jax._runtime.input_guard import move_kept
from torch2jax._torch import read_only, signals, thread_state, torch_private
from torch2jax._torch.devices import Device


class NativeCall(NamedTuple):
    """The handler reads these by position."""

    call: Callable[..., object]  # Takes the operands.
    leaves: Callable[[object], Sequence[object]]  # Takes what that returned.
    is_one_tensor: bool
    conform: Callable[[int, object], torch.Tensor]  # For a result that it cannot copy as it is.
    weights: int  # How many of the operands a write to must not go unnoticed.
    is_module: bool  # Whether it may get read-only tensors other than its operands.
    copied_bytes: int  # Larger operands are shared, read-only.
    enter_lock: Callable[[], object]
    exit_lock: Callable[[], object]


def native_call_for(program: Program) -> NativeCall | None:
    """None unless `run_call`, after the first run, would do no more than call it."""
    if not isinstance(program, UserFunction) or "native_path" in _settings.DISABLED:
        return None
    options = program.options
    if program.seeded or program.output_aliases or options.autocast or options.stateful:
        return None
    caller, expected, traits = program.caller, program.expected, program.traits
    limit = _settings.THRESHOLDS.copied_input_bytes
    shared = {index for index, spec in enumerate(program.inputs) if spec.nbytes > limit}
    # With read-only tensors it may have to give up, and could not undo what the call had done.
    if (traits.writes_to_captured or traits.may_keep_state) and (shared or caller.target.is_module):
        return None
    if shared and not torch_private.CAN_MOVE_STORAGE:
        return None

    def conform(index: int, result: object) -> torch.Tensor:
        return program.conform(index, result, Device.torch_device).detach()

    locks = thread_state.locks_for(options.lock)
    rest = conform, program.weights, program.is_module, limit, *_lock_methods(locks)
    is_direct = caller.is_positional and not (caller.target.is_module or caller.statics.is_pinned)
    prepares = program.widened or traits.needs_grad_inputs or shared & program.cloned_inputs()
    if is_direct and not (prepares or caller.uses_sparse):
        return NativeCall(caller.target.source, expected.leaves, expected.one_tensor, *rest)
    run = Run(Attempt(Plan(), Device(), (), Observed()), Strategy())

    def call(*operands: torch.Tensor) -> object:
        leaves = program.leaves(program.as_arguments(operands), operands, run)
        return leaves[0] if len(leaves) == 1 else leaves

    is_one = len(program.outputs) == 1
    return NativeCall(call, (lambda y: [y]) if is_one else list, is_one, *rest)  # type: ignore[arg-type]


def _needs_general_way(error: BaseException, was_refused: bool) -> bool:
    if not isinstance(error, Exception) or signals.interruption(error):
        return False
    return was_refused or isinstance(error, TryAgain) or read_only.RESIZE_REFUSED in str(error)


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
        make_read_only=read_only.mark,
        storage_of=torch.Tensor.untyped_storage,
        move_kept=move_kept,
        needs_general_way=_needs_general_way,
        main_thread=threading.main_thread().ident,
    )
