"""Finds what has changed among the objects that a function names. It only ever reads them.

No snapshot says who made a change. So each `Difference` also tells whether the function's code
assigns that name, and whether it reads it.
"""

import types
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch2jax._objects import arrays, kinds, positions, structure
from torch2jax._objects.kinds import ITEMS
from torch2jax._objects.reach import Reach
from torch2jax._objects.structure import Change, Structure
from torch2jax._torch.dataflow import storage_key

# Code with one of these names takes items from an iterator or a file.
_TAKES_ITEMS = frozenset(("next", "__next__", "send", "islice", "read", "readline"))
# Code with one of these names may give another result on each call, without keeping any state.
_ENTROPY = frozenset(
    (
        *("default_rng", "RandomState", "SeedSequence", "Random", "SystemRandom", "urandom"),
        *("token_bytes", "randbits", "uuid4", "time", "time_ns", "perf_counter", "monotonic"),
    )
)


class Difference(NamedTuple):
    path: str
    old: object
    new: object
    is_written: bool  # Whether the function's code assigns it, or changes what it holds.
    is_read: bool  # Whether that code uses its value.
    # Whether only code with an assignment of that name could have made it. A collection or an
    # array may have been changed under another name.
    is_assignment: bool = False
    is_counted: bool = (
        False  # Whether it is the length of a collection, and the code asks for that.
    )


class Snapshot:
    def __init__(
        self, roots: Sequence[object], values: Container[int] = (), with_arrays: bool = False
    ) -> None:
        """Changes to the objects whose ids are in `values` are no `differences`.

        Unless it is `with_arrays`, only the NumPy arrays that the code writes to are read.
        """
        self.reach, self._values = Reach(roots, values, for_reading=True), values
        self.structure = found = Structure(
            roots, structure.everything, self.reach, structure.is_scalar
        )
        self.modules = [v for v in found.values() if kinds.is_a(v, torch.nn.Module)]
        self.tensors = [v for v in found.values() if kinds.is_a(v, torch.Tensor)]
        self._positions = [
            (value, positions.position_of(value))
            for value in found.closed.values()
            if positions.has_position(value)
        ]
        self._checksums: list[tuple[np.ndarray, Hashable]] = [
            (array, arrays.checksum(array))
            for array in found.closed.values()
            if kinds.is_a(array, np.ndarray)
            if with_arrays or found.nearest_name(id(array)) in self.reach.written
        ]

    def names_entropy(self) -> bool:
        """Whether the code can read a clock, or seed a generator from the operating system."""
        functions = (v for v in self.structure.closed.values() if callable(v))
        names = {getattr(v, "__name__", "") for v in functions if _has_plain_name(v)}
        return not _ENTROPY.isdisjoint(names | self.reach.named)

    def path_of(self, tensor: torch.Tensor) -> str:
        key = storage_key(tensor)
        found = (self._path(id(each)) for each in self.tensors if storage_key(each) == key)
        return next(found, f"a captured tensor of shape {tuple(tensor.shape)}")

    def _path(self, identity: int, step: str = "") -> str:
        return (self.structure.path(identity) + step).lstrip(".") or "a captured object"

    def moved(self) -> list[Difference]:
        """The iterators, files and generators that have given an item or a draw since."""
        takes_items = not _TAKES_ITEMS.isdisjoint(self.reach.read)
        return [
            Difference(self._path(id(v)), 0, 1, takes_items or positions.is_generator(v), True)
            for v, old in self._positions
            if not structure.same_parts(old, positions.position_of(v))
        ]

    def still_holds(self, value: object) -> bool:
        """Whether an attribute or a variable has this very object, and not just an equal one."""
        return any(
            parts[0] is value and kind.read(holder).get(name, (None,))[0] is value
            for holder, kind, held in self.structure.nodes.values()
            for name, parts in held.items()
            if parts and name != ITEMS
        )

    def differences(self, allowed: Container[int] = ()) -> list[Difference]:
        """Changes to the objects whose ids are `allowed` are left out."""
        changes = [
            change
            for change in self.structure.changes()
            if id(change.node.value) not in self._values and id(change.node.value) not in allowed
        ]
        found = [difference for change in changes for difference in self._explain(change)]
        for array, old in self._checksums:
            if (new := arrays.checksum(array)) != old:
                name = self.structure.nearest_name(id(array))
                found.append(
                    Difference(self._path(id(array)), hash(old), hash(new), *self._uses(name))
                )
        return found + self.moved()

    def _uses(self, name: str) -> tuple[bool, bool]:
        return name in self.reach.written, name in self.reach.read

    def _explain(self, change: Change) -> Iterator[Difference]:
        (holder, _, _), name, old, new = change
        if name != ITEMS:
            is_variable = type(holder) is types.CellType
            step = "" if is_variable else structure.step(holder, name, new, 0)
            uses = self._uses(self.structure.nearest_name(id(holder)) if is_variable else step[1:])
            before, after = (parts[0] if parts else None for parts in (old, new))
            yield Difference(self._path(id(holder), step), before, after, *uses, is_assignment=True)
            return
        nearest = self.structure.nearest_name(id(holder))
        is_written, is_read = self._uses(nearest)
        if len(old) != len(new) or kinds.is_a(holder, set):
            path, is_counted = self._path(id(holder)), nearest in self.reach.counted
            yield Difference(path, holder, holder, is_written, is_read, is_counted=is_counted)
            return
        for place, pair in enumerate(zip(old, new, strict=True)):
            if not structure.same_parts(pair[:1], pair[1:]):
                key = new[place - 1] if kinds.is_a(holder, dict) and place % 2 else None
                writes_key, reads_key = self._uses(key) if type(key) is str else (False, False)
                path = self._path(id(holder), structure.step(holder, name, new, place))
                uses = is_written or writes_key, is_read and (reads_key or not writes_key)
                yield Difference(path, *pair, *uses)


def _has_plain_name(value: Any) -> bool:
    """To ask any other object for its `__name__` might run its code."""
    is_compiled = type(value).__name__ == "cython_function_or_method"
    return is_compiled or kinds.is_a(value, type | types.BuiltinFunctionType | types.FunctionType)
