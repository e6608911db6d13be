"""Reads and rebuilds ordinary Python objects without running any of their code."""

import collections
import contextlib
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# What an object holds: each attribute's value under its name, and any members under `ITEMS`.
Contents = dict[str, tuple[object, ...]]
ITEMS = "[items]"

ATOMS = frozenset((type(None), bool, int, str, bytes))

# The built-in types whose members can be read and written here, subclasses first.
_STORAGE: tuple[type, ...] = (
    *(collections.OrderedDict, collections.defaultdict, dict, collections.deque),
    *(list, tuple, set, frozenset, types.SimpleNamespace, object),
)
# Loggers, threads, paths and the like keep caches and handles that must not be copied.
_CLOSED_PACKAGES = {*sys.stdlib_module_names, "jax", "jaxlib", "numpy", "torch2jax"} - {
    *("__main__", "abc", "argparse", "collections", "typing")
}


def per_class(compute: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answers for the latest classes."""
    return functools.lru_cache(1024)(compute)


@per_class
def _storage(kind: type) -> Any:
    return next(base for base in _STORAGE if issubclass(kind, base))


@per_class
def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name != "__dict__"
    }


@per_class
def can_open(kind: type) -> bool:
    """Whether attributes and members are all that an instance has, so that a copy can stand in."""
    if kind is object or issubclass(kind, enum.Enum) or hasattr(kind, "__del__"):
        return False
    own = [base for base in kind.__mro__ if base not in _STORAGE]
    if any(str(base.__module__).partition(".")[0] in _CLOSED_PACKAGES for base in own):
        return False
    try:
        blank(kind)
    except TypeError:  # Python refuses this for a class that keeps state in C.
        return False
    return True


def contents(value: Any) -> Contents:
    kind = type(value)
    found: Contents = {}
    if kind.__dictoffset__:
        found = {name: (held,) for name, held in _attributes(value).items()}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = (slot.__get__(value),)
    storage = _storage(kind)
    if issubclass(storage, dict):
        found[ITEMS] = tuple(part for pair in storage.items(value) for part in pair)
    elif storage is collections.deque:
        found[ITEMS] = (value.maxlen, *storage.__iter__(value))
    elif storage not in (object, types.SimpleNamespace):
        found[ITEMS] = tuple(storage.__iter__(value))
    return found


def _attributes(value: object) -> dict[str, object]:
    return object.__getattribute__(value, "__dict__")


def is_immutable(kind: type) -> bool:
    """Whether the members must be given to `blank`, because `fill` cannot add them."""
    return issubclass(kind, tuple | frozenset)


def blank(kind: type, members: tuple[object, ...] = ()) -> object:
    storage = _storage(kind)
    return storage.__new__(kind, members) if is_immutable(kind) else storage.__new__(kind)


def fill(target: object, held: Contents) -> None:
    """Set these attributes and members of `target`, and leave its others."""
    kind: type = type(target)
    storage, slots = _storage(kind), _slots(kind)
    for name, values in held.items():
        if name in slots:
            slots[name].__set__(target, values[0])
        elif name != ITEMS:
            _attributes(target)[name] = values[0]
        elif issubclass(storage, dict):
            storage.clear(target)
            for key, value in zip(values[::2], values[1::2], strict=True):
                storage.__setitem__(target, key, value)
        elif storage is collections.deque:
            _storage(kind).__init__(target, values[1:], values[0])
        elif not is_immutable(kind):
            storage.__init__(target, values)


def is_importable(value: object, module: str, qualname: str) -> bool:
    """Whether this name finds this very object, as pickle requires of a class or a function."""
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found is value


def token(value: object) -> Hashable:
    """Equal for values that a function cannot tell apart. The caller must keep `value` alive."""
    kind: type = type(value)
    if kind in ATOMS:
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if isinstance(value, float | complex | slice):  # 0.0 equals -0.0, and NaN equals nothing.
        return kind, repr(value)
    if not isinstance(value, torch.Tensor):  # Tensors hash, but compare element by element.
        with contextlib.suppress(TypeError):
            hash(value)
            return kind, value
    return kind, id(value)
