"""Finds out whether a call reads what an earlier call has left in an attribute of a twin.

A `Tripwire` takes the value's place. The call may replace it, and may add to a collection through
it. Any other use raises. The twin's classes stay as they are, so no other code can tell.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from torch2jax._modules.places import find_place
from torch2jax._objects import kinds

_ADDING = frozenset(("append", "appendleft", "extend", "add", "update"))
# The special methods by which code reads a number, a tensor or a collection.
_READING = {name for name in (*vars(int), *vars(list)) if name.startswith("__")} - {*vars(object)}
_READING |= {"__matmul__", "__rmatmul__", "__call__", "__setattr__", "__format__", "__str__"}
_READING |= {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__"}


def is_collection(value: object) -> bool:
    return kinds.is_a(value, list | dict | set | collections.deque)


class Tripwire:
    _value: Any
    _trip: Callable[[], NoReturn]
    _disarm: Callable[[], None]
    _assigned: list[object]  # The keys that the call has set, and so may read.
    _length: int

    def __init__(
        self, value: Any, trip: Callable[[], NoReturn], disarm: Callable[[], None]
    ) -> None:
        length = len(value) if is_collection(value) else 0
        vars(self).update(_value=value, _trip=trip, _disarm=disarm, _assigned=[], _length=length)

    def _collection(self, kind: Any = object) -> Any:
        if not (is_collection(self._value) and kinds.is_a(self._value, kind)):
            self._trip()
        return self._value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks for it.
        return type(self._collection())

    def __getattr__(self, name: str) -> object:
        if name == "clear":
            self._disarm()
        elif name not in _ADDING:
            self._trip()
        return getattr(self._collection(), name)

    def __iadd__(self, more: Iterable[object]) -> "Tripwire":
        self._collection(list).extend(more)
        return self

    def __contains__(self, key: object) -> bool:
        return key in self._collection(dict)

    def __setitem__(self, key: object, value: object) -> None:
        self._collection()[key] = value
        self._assigned.append(key)

    def __delitem__(self, key: object) -> None:
        del self._collection()[key]

    def __getitem__(self, key: Any) -> object:
        collection = self._collection()
        if not kinds.is_a(collection, dict):
            is_appended = type(key) is int and self._length - len(collection) <= key < 0
            return collection[key] if is_appended else self._trip()
        if key in self._assigned:
            return collection[key]
        try:
            entry = collection[key]
        except KeyError:
            self._trip()
        if is_collection(entry):
            return Tripwire(entry, self._trip, self._trip)
        return entry if type(entry) is Tripwire else self._trip()


for _name in _READING - {*vars(Tripwire)}:
    setattr(Tripwire, _name, lambda self, *args, **kwargs: self._trip())


@contextlib.contextmanager
def armed(
    module: torch.nn.Module, names: Iterable[str], error_for: Callable[[str], Exception]
) -> Iterator[None]:
    """Raises the error for the first of `names` that is read, even if the module has caught it."""
    errors: list[Exception] = []

    def trip(name: str) -> NoReturn:
        errors.append(error_for(name))
        raise errors[0]

    with contextlib.ExitStack() as disarming:
        for name, place in [(name, find_place(module, name)) for name in names]:
            if place:
                disarming.callback(_arm(place[1], place[2], functools.partial(trip, name)))
        try:
            yield
        except Exception:
            if not errors:
                raise
    if errors:
        raise errors[0] from None


def _arm(table: Any, key: object, trip: Callable[[], NoReturn]) -> Callable[[], None]:
    """Returns how to put the value back, unless the call has assigned another."""
    exists = key in table
    value = table[key] if exists else None

    def disarm() -> None:
        if key in table and type(table[key]) is Tripwire:
            if exists:
                table[key] = value
            else:
                del table[key]

    table[key] = Tripwire(value, trip, disarm)
    return disarm
