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
import threading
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
# guard restores them all. The JAX side appends the switch that shuts JAX out.
SWITCHES = [
    _autocast_dtype("cpu", torch.bfloat16),
    _autocast_dtype("cuda", torch.float16),
    Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, True),
    Switch(*torch_private.SCRIPT_OPTIMIZER, True),
    Switch(*torch_private.SAVED_TENSOR_HOOKS_REFUSAL, None),
]
_STACKS = [Stack(*methods) for methods in torch_private.STACKS]


def locks_for(option: bool | Lock) -> tuple[Lock, ...]:
    """The locks that the `lock=` option asks for."""
    if isinstance(option, bool):
        return (PROCESS_LOCK,) if option else ()
    return (option,)


def make_neutral(undo: Undo) -> None:
    """Grad mode on; no inference mode, autocast, mode or transform; the user's thread count."""
    torch.init_num_threads()
    for stack in _STACKS:
        if stack.depth():
            _set_aside(undo, stack)
    found = [switch.read() for switch in SWITCHES]
    autograd_state = torch_private.default_autograd_state()
    undo.append(functools.partial(_restore, found, autograd_state))
    autograd_state.__enter__()
    reset_modes()
    for switch, value in zip(SWITCHES, found, strict=True):
        if value is not switch.in_call:
            switch.write(switch.in_call)


def _restore(found: list[object], autograd_state: Lock) -> None:
    _empty_stacks()
    autograd_state.__exit__(None, None, None)
    for switch, value in zip(SWITCHES, found, strict=True):
        switch.write(value)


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
    torch.set_autocast_enabled("cpu", False)
    torch.set_autocast_enabled("cuda", False)


def reset_after_native_call() -> None:
    """Make the thread neutral again after the user's code has left it otherwise."""
    _empty_stacks()
    reset_modes()
    torch_private.SAVED_TENSOR_HOOKS_REFUSAL[1](None)
