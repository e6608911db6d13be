"""Lets a twin's submodule find what a table holds for the user's own.

Hooks often keep tables by module, as in `outputs[names[module]] = output`. Such a table is shared,
since other code reads it, and a twin is another object. So there, and only there, the twin gets a
subclass whose instance equals the user's submodule.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torch2jax._modules.ownership import Ownership
from torch2jax._objects import kinds
from torch2jax._objects.kinds import ITEMS

_STANDS_FOR = "__torch2jax_stands_for__"
_WEAK_TABLES = weakref.WeakKeyDictionary, weakref.WeakSet


class SubmoduleKeys:
    """The submodules of one blueprint that are keys in shared tables."""

    def __init__(
        self, ownership: Ownership, copied: set[int], users_module: torch.nn.Module
    ) -> None:
        self._tables = [
            value
            for value in ownership.structure.values()
            if id(value) not in copied and (_is_table(value) or type(value) in _WEAK_TABLES)
        ]
        originals = dict(users_module.named_modules())
        self._pairs = {
            id(part): (originals[prefix], type(part))
            for prefix, part in ownership.module.named_modules()
            if prefix in originals and type(part).__hash__ is object.__hash__
            if not isinstance(part, torch.jit.ScriptModule)
        }
        keys = {id(key) for table in self._tables for key in _keys_of(table)}
        self._classes = {
            identity: _class_equal_to(*pair)
            for identity, pair in self._pairs.items()
            if id(pair[0]) in keys
        }

    def assign(self, made: Mapping[int, Any]) -> None:
        """Give the twins among `made` their classes. That changes their hashes in its tables."""
        tables = [(t, kinds.kind_of(t)) for t in made.values() if self._classes and _is_table(t)]
        contents = [(table, kind, kind.read(table)[ITEMS]) for table, kind in tables if kind]
        for identity, cls in self._classes.items():
            object.__setattr__(made[identity], "__class__", cls)
        for table, kind, items in contents:
            kind.fill(table, {ITEMS: items})

    def take_out(self, made: Mapping[int, Any]) -> bool:
        """Remove the twins that a call has filed in a table, and say whether there were any.

        The table did not yet have the user's submodule. New twins will equal that.
        """
        twins = {id(made[i]): i for i in self._pairs.keys() - self._classes.keys()}
        filed = [(t, key) for t in self._tables for key in _keys_of(t) if id(key) in twins]
        for table, key in filed:
            identity = twins[id(key)]
            self._classes[identity] = _class_equal_to(*self._pairs[identity])
            if kinds.is_a(table, set | weakref.WeakSet):
                table.discard(key)
            else:
                del table[key]
        return bool(filed)


def _is_table(value: object) -> bool:
    return kinds.is_a(value, dict | set)


def _keys_of(table: Any) -> Iterable[object]:
    base = next(base for base in (dict, set, *_WEAK_TABLES) if kinds.is_a(table, base))
    return list(base.__iter__(table))


def _class_equal_to(original: torch.nn.Module, base: type) -> type:
    """It also equals `base`, for the tables that hooks keep by the class of a module."""
    identity, hashed = id(original), hash(original)

    class EqualToBase(type(base)):  # type: ignore[misc]
        def __eq__(cls, other: object) -> bool:
            return other is cls or other is base

        def __hash__(cls) -> int:
            return hash(base)

    def is_equal(self: object, other: object) -> bool:
        return identity in (id(other), getattr(type(other), _STANDS_FOR, None))

    members = {"__eq__": is_equal, "__hash__": lambda self: hashed, _STANDS_FOR: identity}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__slots__": ()}
    return EqualToBase(base.__name__, (base,), members | names)
