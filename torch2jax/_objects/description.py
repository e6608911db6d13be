"""Describes objects by their values alone: to tell architectures apart, and to name a function."""

import dataclasses
import hashlib
import pickle
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch2jax._objects import arrays, kinds, structure
from torch2jax._objects.kinds import ATOMS, ITEMS, Contents
from torch2jax._objects.reach import Reach
from torch2jax._objects.structure import Array, Structure
from torch2jax._torch import signals, torch_private

CLASS_DATA = "[data]"  # The entry with a class's attributes that are no methods.
# Python adds these to a class by itself, the last when an instance is first copied.
_ADDED_TO_CLASSES = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__")


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An object that equals only itself: it cannot be looked into, or may yet change."""

    identity: int = dataclasses.field(repr=False)
    value: object = dataclasses.field(compare=False, repr=False)  # Keeps the id from being reused.
    label: str = dataclasses.field(compare=False)  # All that another process could know of it.

    @classmethod
    def of(cls, value: object) -> "Opaque":
        return cls(id(value), value, torch_private.script_code(value) or type(value).__qualname__)


def describe(recorded: Structure, names: Mapping[int, Hashable]) -> Iterator[tuple[int, Hashable]]:
    """A token for each node, with its id. Its `repr` is the same in every process.

    An object whose id is in `names` is described by that name instead of its value.
    """
    numbers: dict[int, int] = {}

    def token(value: Any) -> Hashable:
        if id(value) in names:
            return names[id(value)]
        node = recorded.nodes.get(id(value))
        if node is None:
            return _value_of(value)
        if type(value) in (tuple, frozenset):  # Whether two of these are one object is chance.
            return members(value, ITEMS, node.held[ITEMS])
        return "object", numbers.setdefault(id(value), len(numbers))

    def members(holder: object, name: str, parts: Sequence[object]) -> Hashable:
        tokens = parts if {*map(type, parts)} == {str} else [*map(token, parts)]
        return tuple(sorted(tokens, key=repr) if kinds.is_a(holder, set | frozenset) else tokens)

    yield 0, tuple(map(token, recorded.roots))
    for identity, (value, _, held) in recorded.nodes.items():
        if type(value) not in (tuple, frozenset):
            entries = tuple((name, members(value, name, parts)) for name, parts in held.items())
            own = None if identity in names else _own_value(value)
            yield identity, (token(value), token(type(value)), own, entries)


def comparable(value: object, held: Contents) -> Contents:
    """What a description is made of. In which order attributes were set does not count."""
    held = dict(sorted(structure.everything(value, held).items()))
    if kinds.is_a(value, type):
        members = {n: m for n, m in vars(value).items() if n not in _ADDED_TO_CLASSES}
        data = [(n, m) for n, m in members.items() if not hasattr(type(m), "__get__")]
        held[ITEMS] = tuple(members)
        held[CLASS_DATA] = tuple(part for pair in data for part in pair if pair[0][:2] != "__")
    elif kinds.is_a(value, torch.nn.Module):
        held = torch_private.without_handle_numbers(held)
    elif type(value) is kinds.MEMOIZED:  # What it has been asked so far is chance.
        del held[kinds.REACHES]
    return held


def _without_class_data(value: object, held: Contents) -> Contents:
    """A class's members are entries of their own too, which a `Reach` can leave out."""
    listings = (CLASS_DATA, ITEMS) if kinds.is_a(value, type) else ()
    return {name: parts for name, parts in comparable(value, held).items() if name not in listings}


def digest(roots: Sequence[object], names: Mapping[int, Hashable]) -> str:
    """Equal in two processes for the same code, with the same captured values."""
    hashed = hashlib.sha256()
    reach = Reach(roots, for_reading=True)
    recorded = Structure(roots, _without_class_data, reach, structure.is_scalar)
    for _, token in describe(recorded, names):
        hashed.update(repr(token).encode(errors="replace"))
    return hashed.hexdigest()


def _own_value(value: Any) -> Hashable:
    """What an object is, apart from the entries that it holds."""
    if kinds.is_a(value, torch.Tensor):
        return arrays.checksum(value), value.requires_grad
    if kinds.is_a(value, type):
        return value.__module__, value.__qualname__
    if type(value) is types.FunctionType:
        if torch_private.uncompiled(value) is not None:  # Its options cannot be read.
            return Opaque.of(value)
        return value.__globals__.get("__name__"), _value_of(value.__code__)
    return Opaque.of(value) if kinds.is_a(value, torch.jit.ScriptModule) else None


def _value_of(value: Any) -> Hashable:
    """An object that was not looked into."""
    kind = type(value)
    if kind in ATOMS or kind in (float, complex, torch.dtype, torch.device, torch.Size):
        return kind.__name__, repr(value)
    if kind is types.CodeType:
        constants = [_value_of(constant) for constant in value.co_consts]
        return value.co_code, value.co_names, value.co_varnames, value.co_argcount, *constants
    if kind in (tuple, frozenset):  # Among the constants of code.
        return tuple(map(_value_of, value if kind is tuple else sorted(value, key=repr)))
    if kinds.is_a(value, Array) and not (kinds.is_a(value, np.ndarray) and value.dtype.hasobject):
        return arrays.checksum(value)
    if kinds.is_a(value, types.ModuleType):
        return "module", kinds.attributes(value).get("__name__")
    if kinds.is_a(value, type) and kinds.is_installed(value.__module__):
        return value.__module__, value.__qualname__
    if name := torch_private.operator_name(value):
        return name
    if kinds.kind_of(value) is None and not torch_private.is_machinery(kind.__module__):
        # Pickle knows a function by its name, and a path, a pattern or a generator by its state.
        with signals.suppress_errors():
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
    return Opaque.of(value)
