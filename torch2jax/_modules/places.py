"""Where a value with a dotted name, such as `cell.hidden.0`, has its place in a module."""

import re
import types
from typing import Any

import torch

from torch2jax._torch import torch_private

# The object that holds a value, its table, and the key there. Assigning to the table changes that
# object, so for an entry of a tuple it is the holder of the tuple.
Place = tuple[object, Any, Any]


def is_sequence(value: object) -> bool:
    """Whether it is a list, a tuple or a named tuple, whose entries are named by number."""
    kind = type(value)
    return kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def route_to(module: torch.nn.Module, name: str) -> list[Any]:
    """The objects from the module down to the one that has the value."""
    return _route(module, _steps(name))


def place_of(module: torch.nn.Module, name: str) -> Place:
    return _place(module, _steps(name))


def find_place(module: torch.nn.Module, name: str) -> Place | None:
    try:
        return place_of(module, name)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def value_at(module: torch.nn.Module, name: str) -> object:
    """None if there is none."""
    place = find_place(module, name)
    return place[1][place[2]] if place and place[2] in place[1] else None


def _steps(name: str) -> list[str]:
    """A key that is no word is spelt as in `totals['train/loss']`."""
    return [key or word for key, word in re.findall(r"\['(.+?)'\]|([^.[]+)", name)]


def _route(module: torch.nn.Module, steps: list[str]) -> list[Any]:
    route: list[Any] = [module]
    for step in steps[:-1]:
        holder = route[-1]
        if not (is_sequence(holder) or isinstance(holder, dict)):
            route.append(getattr(holder, step))
        elif isinstance(holder, dict) and _key(holder, step) not in holder:
            raise KeyError(step)  # A `defaultdict` would make the entry.
        else:
            route.append(holder[_key(holder, step)])
    return route


def _place(module: torch.nn.Module, steps: list[str]) -> Place:
    holder, step = _route(module, steps)[-1], steps[-1]
    if isinstance(holder, dict):
        return holder, holder, _key(holder, step)
    if not is_sequence(holder):
        if isinstance(getattr(type(holder), step, None), types.MemberDescriptorType):
            return holder, _Slots(holder), step
        tables = torch_private.module_tables(holder) if isinstance(holder, torch.nn.Module) else ()
        return holder, next((t for t in tables if step in t), None) or vars(holder), step
    index = _key(holder, step)
    holder[index]  # So that one that is missing raises here.
    if isinstance(holder, tuple):
        outer = _place(module, steps[:-1])
        return outer[0], _TupleEntries(holder, *outer[1:]), index
    return holder, _Entries(holder), index


def _key(collection: Any, step: str) -> Any:
    is_numbered = is_sequence(collection) or (step.isdigit() and int(step) in collection)
    return int(step) if is_numbered else step


class _Slots:
    """An object with `__slots__`, as a table."""

    def __init__(self, holder: object) -> None:
        self._holder = holder

    def __contains__(self, name: str) -> bool:
        return hasattr(self._holder, name)

    def __getitem__(self, name: str) -> object:
        return getattr(self._holder, name)

    def __setitem__(self, name: str, value: object) -> None:
        object.__setattr__(self._holder, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._holder, name)


class _Entries:
    """A list, for which `in` asks about an index as it does about a dict's key."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __contains__(self, index: int) -> bool:
        return index < len(self._items)

    def __getitem__(self, index: int) -> object:
        return self._items[index]

    def __setitem__(self, index: int, value: object) -> None:
        self._items[index] = value


class _TupleEntries(_Entries):
    """An assignment puts a new tuple in the place of `table[key]`."""

    def __init__(self, items: Any, table: Any, key: object) -> None:
        super().__init__(items)
        self._table, self._key = table, key

    def __getitem__(self, index: int) -> object:
        return self._current()[index]

    def __setitem__(self, index: int, value: object) -> None:
        old = self._current()
        entries = [*old[:index], value, *old[index + 1 :]]
        self._table[self._key] = getattr(old, "_make", tuple)(entries)

    def _current(self) -> Any:
        """Another entry may have been assigned since. A default of the class is in no table."""
        is_assigned = self._key in self._table
        return self._table[self._key] if is_assigned else self._items
