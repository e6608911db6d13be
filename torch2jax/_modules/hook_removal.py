"""Refuses a hook that removes itself, before it has done so.

Its handle would remove it from the user's module, although it has run on a twin. The user's module
would then lack what the hook does to it, and a template would keep the hook.
"""

import threading
from collections.abc import Callable, Container
from typing import TypeVar

from torch.utils.hooks import RemovableHandle

from torch2jax._errors import BridgeError
from torch2jax._torch import patches
from torch2jax._torch.thread_state import Undo, protected

T = TypeVar("T")


class _Call(threading.local):
    hooks: Container[int] = ()
    own_tables: Container[int] = ()


_call = _Call()


def _checked(remove: Callable[[RemovableHandle], None]) -> Callable[[RemovableHandle], None]:
    def checked_remove(handle: RemovableHandle) -> None:
        if handle.id in _call.hooks and id(handle.hooks_dict_ref()) not in _call.own_tables:
            raise BridgeError(
                "removes one of its hooks when it is called, which JAX cannot carry to the next "
                "call. Call the module once in torch before wrapping it."
            )
        remove(handle)

    return checked_remove


_CHECKED_REMOVE = patches.Patch(patches.attribute(RemovableHandle, "remove", _checked))


def keeping_hooks(hooks: Container[int], own_tables: Container[int], action: Callable[[], T]) -> T:
    """`hooks` has the handles' numbers, and `own_tables` the ids of the twin's own tables."""

    def body(undo: Undo) -> T:
        undo.append(vars(_call).clear)
        _call.hooks, _call.own_tables = hooks, own_tables
        _CHECKED_REMOVE.hold(undo)
        return action()

    return protected((), body)
