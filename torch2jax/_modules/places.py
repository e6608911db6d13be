"""Where a value with a dotted name, such as `cell.hidden.0`, has its place in a module."""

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
    route: list[Any] = [module]
    for step in name.split(".")[:-1]:
        is_collection = is_sequence(holder := route[-1]) or isinstance(holder, dict)
        route.append(holder[_key(holder, step)] if is_collection else getattr(holder, step))
    return route


def place_of(module: torch.nn.Module, name: str) -> Place:
    holder, (holders_name, _, key) = route_to(module, name)[-1], name.rpartition(".")
    if not (is_sequence(holder) or isinstance(holder, dict)):
        tables = torch_private.module_tables(holder) if isinstance(holder, torch.nn.Module) else ()
        return holder, next((table for table in tables if key in table), None) or vars(holder), key
    index = _key(holder, key)
    holder[index]  # So that one that is missing raises here.
    if isinstance(holder, tuple):
        outer = place_of(module, holders_name)
        return outer[0], _TupleEntries(holder, *outer[1:]), index
    return holder, _Entries(holder) if type(holder) is list else holder, index


def _key(collection: object, step: str) -> Any:
    return int(step) if is_sequence(collection) else step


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
