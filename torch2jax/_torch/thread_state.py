"""The one state in which torch code runs, whichever thread makes the call."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from torch2jax._jax import jax_private
from torch2jax._torch import torch_private

PROCESS_LOCK = threading.RLock()

# JAX refuses to run anything while its flag has this value, which also marks the thread as ours.
INSIDE_CALL = "inside a torch2jax call"

_AUTOCAST_DEFAULTS = {"cpu": torch.bfloat16, "cuda": torch.float16}


def lock_for(option: Any) -> contextlib.AbstractContextManager[Any]:
    if isinstance(option, bool):
        return PROCESS_LOCK if option else contextlib.nullcontext()
    return option


def lock_methods(lock: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """How the handler takes a lock and gives it back."""
    leave = functools.partial(lock.__exit__, None, None, None)
    return lock.__enter__, lock.release if lock is PROCESS_LOCK else leave


def inside_call() -> bool:
    return jax_private.no_execution_flag.value is INSIDE_CALL


def reset() -> None:
    """Undo the switches that the user's function left flipped."""
    if not torch.is_grad_enabled():
        torch.set_grad_enabled(True)
    if torch_private.any_autocast_enabled():
        for kind in _AUTOCAST_DEFAULTS:
            torch.set_autocast_enabled(kind, False)


# What `cpp/shortcut.h` needs to do the work of `Neutral` for a plain call.
NATIVE_HOOKS = types.SimpleNamespace(
    grad_enabled=torch.is_grad_enabled,
    inference_enabled=torch.is_inference_mode_enabled,
    autocast_enabled=torch_private.any_autocast_enabled,
    function_modes=torch_private.function_modes_active,
    reset=reset,
    adopt_thread_count=torch.init_num_threads,
    swap_jax_flag=jax_private.swap_no_execution,
    inside_call=INSIDE_CALL,
    main_thread=threading.main_thread().ident,
)


class Neutral:
    """Grad mode on, no inference mode or autocast, the user's thread count, and no JAX."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> None:
        torch.init_num_threads()
        self._switched = None
        if (
            not torch.is_grad_enabled()
            or torch.is_inference_mode_enabled()
            or torch_private.any_autocast_enabled()
            or torch_private.function_modes_active()
            or self._device.type != "cpu"
        ):
            self._switched = self._switch()
        self._jax_flag = jax_private.swap_no_execution(INSIDE_CALL)

    def __exit__(self, *_: object) -> None:
        jax_private.swap_no_execution(self._jax_flag)
        reset()
        if self._switched is not None:
            self._switched.close()

    def _switch(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(torch_private.default_autograd_state())
        if torch_private.any_autocast_enabled():
            reset()
            # The caller's autocast block would keep our casts of weights past this call.
            stack.callback(torch.clear_autocast_cache)
            for kind, default in _AUTOCAST_DEFAULTS.items():
                stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
                torch.set_autocast_dtype(kind, default)
        if self._device.type != "cpu" or torch_private.function_modes_active():
            stack.enter_context(self._device)
        return stack


class Transforming(threading.local):
    """Watches this thread for code that `torch.func` and `torch.autograd.grad` get wrong."""

    eager = False
    differentiating = False
    met_compiled = False

    def run_eagerly(self) -> bool:
        self.met_compiled |= self.eager
        return self.eager

    def refuse_reentrant(self) -> None:
        # When none of its arguments needs a gradient, torch drops the weights' with a mere warning.
        if self.differentiating:
            raise RuntimeError(
                "torch.utils.checkpoint cannot be differentiated here with use_reentrant=True. "
                "Pass use_reentrant=False."
            )


transforming = Transforming()
_compiled_code_hook = torch_private.compiled_code_hook(transforming.run_eagerly)
_checkpoint_hook = torch_private.reentrant_checkpoint_hook(transforming.refuse_reentrant)


class Uncompiled:
    """Runs compiled code eagerly and notes it: under `torch.func` it would stay eager for good."""

    def __enter__(self) -> None:
        _compiled_code_hook.__enter__()
        self._optimized = torch_private.script_is_optimized()
        torch_private.optimize_script(False)
        transforming.eager, transforming.met_compiled = True, False

    def __exit__(self, *_: object) -> None:
        transforming.eager = False
        torch_private.optimize_script(self._optimized)
        _compiled_code_hook.__exit__()


class NoReentrantCheckpoint:
    """Refuses what `torch.autograd.grad` cannot differentiate. `torch.func` does so by itself."""

    def __enter__(self) -> None:
        _checkpoint_hook.__enter__()
        transforming.differentiating = True

    def __exit__(self, *_: object) -> None:
        transforming.differentiating = False
        _checkpoint_hook.__exit__()


class BackwardOnThisThread:
    """Keeps backward passes where the call's generator and modes are."""

    def __enter__(self) -> None:
        self._threaded = torch_private.backward_is_threaded()
        torch_private.thread_backward(False)

    def __exit__(self, *_: object) -> None:
        torch_private.thread_backward(self._threaded)
