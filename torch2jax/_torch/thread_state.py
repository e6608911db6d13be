"""The one state in which torch code runs, whichever thread makes the call.

A call trusts nothing that it finds on its thread, and leaves the thread as it was, even if Ctrl-C
arrives at the worst moment. All such changes follow one rule. They are made inside
`protected(locks, body)`, and `body` first appends to the list `undo` a function that takes the
change back, and only then makes the change. That function must do no harm if the change was never
made, or if it runs twice. `cpp/protected.h` runs the list.
"""

import contextlib
import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch2jax import _native
from torch2jax._torch import torch_private

Undo = list[Callable[[], object]]
Lock = contextlib.AbstractContextManager[object]

protected = _native.protected

PROCESS_LOCK = threading.RLock()


class Switch(NamedTuple):
    """A thread-local setting, and the value that it has during a call."""

    read: Callable[[], object]
    write: Callable[[Any], object]
    in_call: object


class Stack(NamedTuple):
    """A thread-local stack, which is empty when a call begins."""

    depth: Callable[[], int]
    pop: Callable[[], object]
    push: Callable[[Any], object]


def _autocast_dtype(kind: str, default: torch.dtype) -> Switch:
    read, write = torch.get_autocast_dtype, torch.set_autocast_dtype
    return Switch(functools.partial(read, kind), functools.partial(write, kind), default)


# Grad mode, inference mode, autocast and our own dispatch keys are not listed, because one torch
# guard restores them all.
_SWITCHES = [
    _autocast_dtype("cpu", torch.bfloat16),
    _autocast_dtype("cuda", torch.float16),
    Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, True),
    Switch(*torch_private.SCRIPT_OPTIMIZER, True),
    Switch(*torch_private.SAVED_TENSOR_HOOKS_REFUSAL, None),
    Switch(torch_private.are_overrides_off, torch_private.switch_overrides_off, False),
]
# A thread is nearly always in this state already, so a call writes only what differs.
_READS = [switch.read for switch in _SWITCHES]
_IN_CALL = [switch.in_call for switch in _SWITCHES]
# Those that every call must set. The JAX side appends the one that shuts JAX out.
FLAGS: list[Switch] = []
_STACKS = [Stack(*methods) for methods in torch_private.STACKS]


def locks_for(option: bool | Lock) -> tuple[Lock, ...]:
    """The locks that the `lock=` option asks for."""
    if isinstance(option, bool):
        return (PROCESS_LOCK,) if option else ()
    return (option,)


def let_others_call(seconds: float) -> None:
    """Sleep without the process-wide lock, if this thread holds it."""
    try:
        threading.Condition(PROCESS_LOCK).wait(seconds)
    except RuntimeError:  # It does not.
        time.sleep(seconds)


def make_neutral(undo: Undo, shuts_out_jax: bool = True) -> None:
    """Grad mode on; no inference mode, autocast, mode or transform; the user's thread count."""
    torch.init_num_threads()
    if any(map(operator.call, torch_private.SIGNS_OF_A_STACK)):
        for stack in _STACKS:
            _set_aside(undo, stack)
    found = [*map(operator.call, _READS)]
    autograd_state = torch_private.default_autograd_state()
    undo.append(functools.partial(_restore, found, autograd_state))
    autograd_state.__enter__()
    reset_modes()
    if found != _IN_CALL:
        _write(found, _IN_CALL)
    for read, write, in_call in FLAGS if shuts_out_jax else ():
        undo.append(functools.partial(write, read()))
        write(in_call)


def _restore(found: list[object], autograd_state: Lock) -> None:
    if any(map(operator.call, torch_private.SIGNS_OF_A_STACK)):
        _empty_stacks()
    autograd_state.__exit__(None, None, None)
    if (left := [*map(operator.call, _READS)]) != found:
        _write(left, found)


def _write(old: list[object], new: list[object]) -> None:
    for index, value in enumerate(new):
        if value != old[index]:
            _SWITCHES[index].write(value)


def _empty_stacks() -> None:
    for stack in _STACKS:
        while stack.depth():
            stack.pop()


def _set_aside(undo: Undo, stack: Stack) -> None:
    # Each item moves inside a single call of a built-in, so that no interrupt can drop it.
    items: list[object] = []
    undo.append(lambda: list(map(stack.push, _calls(items.pop, len(items)))))
    while depth := stack.depth():
        items.extend(_calls(stack.pop, depth))


def _calls(function: Callable[[], object], count: int) -> Iterator[object]:
    return itertools.starmap(function, itertools.repeat((), count))


def reset_modes() -> None:
    """Grad mode on and autocast off, whatever the user's code has left them at."""
    if not torch.is_grad_enabled():
        torch.set_grad_enabled(True)
    if torch_private.is_any_autocast_enabled():
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_enabled("cuda", False)


def reset_after_native_call() -> None:
    """Make the thread neutral again after the user's code has left it otherwise."""
    _empty_stacks()
    reset_modes()
    torch_private.SAVED_TENSOR_HOOKS_REFUSAL[1](None)
