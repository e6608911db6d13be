"""Static arguments that can change: how calls tell them apart, and what a later run is given.

A traced call runs later, when the caller may have changed its configuration again. So a signature
notes what each object held. A run gets the caller's own objects wherever they still hold that, and
copies with the old contents wherever they do not.

*Values* are namespaces, dataclasses and the built-in collections inside them. They are always read
as they were at the call. *References* are all other objects, arrays and tensors, and whatever is
reached through them. Compiled code follows those as they change from one run to the next.
"""

import contextlib
import dataclasses
import enum
import types
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch2jax._jax import jax_private
from torch2jax._torch import torch_private
from torch2jax._tracing import objects
from torch2jax._tracing.objects import ITEMS, Contents

# Reading a whole data set on each call would cost more than the call. Whatever lies beyond these
# limits is passed as it is when the function runs.
_MOST_ENTRIES = 20_000
_MOST_BYTES = 2**22

_COLLECTIONS = (list, tuple, dict, set, frozenset)


class Timing(enum.Enum):
    """When the programs of a call run."""

    NOW = enum.auto()  # An eager call: before it returns, so no reference can change first.
    SOON = enum.auto()  # Under eager `grad` or `vmap`: a backward pass may follow later.
    COMPILED = enum.auto()  # Under `jit` or `scan`: any number of times, without another call.


def _timing() -> Timing:
    if jax_private.is_eager():
        return Timing.NOW
    # An operation without operands gives a tracer only where JAX is building a program.
    return Timing.COMPILED if isinstance(jax.lax.iota(int, 1), jax.core.Tracer) else Timing.SOON


@dataclasses.dataclass
class _History:
    """What has been seen to happen to one object. It lasts while a signature holds the object."""

    value: object
    # What wrapped functions write to, such as a log or a counter. That is never put back.
    written: frozenset[str] = frozenset()
    # Whether traced code changes it, in which case compiled code must not follow it.
    changed_in_trace: bool = False


_histories: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()


def _is_value(value: object) -> bool:
    kind = type(value)
    if kind in _COLLECTIONS or isinstance(value, types.SimpleNamespace | tuple | set):
        return True
    return dataclasses.is_dataclass(kind) and kind.__hash__ is not object.__hash__


def _is_array(value: object) -> bool:
    if type(value) is torch.Tensor:
        plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        return plain and not (value.requires_grad or value.is_meta)
    return type(value) is np.ndarray and not value.dtype.hasobject


def _read(value: object) -> Contents:
    if isinstance(value, np.ndarray):
        return {ITEMS: (value.tobytes(), value.dtype, *value.shape)}
    if isinstance(value, torch.Tensor):
        with torch_private.outside_transforms():
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            flat.view(value.shape).copy_(value.detach())
            return {ITEMS: (flat.view(torch.uint8).numpy().tobytes(), value.dtype, *value.shape)}
    return objects.contents(value)


def _array_like(original: np.ndarray | torch.Tensor, held: Contents) -> object:
    parts: tuple[Any, ...] = held[ITEMS]
    data, dtype, *shape = parts
    if isinstance(original, np.ndarray):
        return np.frombuffer(data, dtype).reshape(shape).copy()
    with torch_private.outside_transforms():
        flat = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        return flat.view(dtype).view(shape).to(original.device)


def _written(value: object) -> frozenset[str]:
    history = _histories.get(id(value))
    return history.written if history else frozenset()


def _walk(roots: Sequence[object], references: bool) -> dict[int, tuple[object, Contents]]:
    """The objects reachable from `roots`, by id and nearest first, each with what it holds."""
    found: dict[int, tuple[object, Contents]] = {}
    pending, entries, nbytes = list(roots), 0, 0
    for position, value in enumerate(pending):
        if id(value) in found or not (references or _is_value(value)):
            continue
        if _is_array(value):
            if nbytes + value.nbytes > _MOST_BYTES:  # type: ignore[attr-defined]
                continue
            nbytes += value.nbytes  # type: ignore[attr-defined]
        elif not objects.can_open(type(value)):
            continue
        elif position >= len(roots):
            size = 1 + (len(value) if type(value) in _COLLECTIONS else 0)  # type: ignore[arg-type]
            if entries + size > _MOST_ENTRIES:
                continue
            entries += size
        written = _written(value)
        held = {name: parts for name, parts in _read(value).items() if name not in written}
        found[id(value)] = value, held
        pending += [p for parts in held.values() for p in parts if type(p) not in objects.ATOMS]
    return found


def key(roots: Sequence[object]) -> Hashable:
    """Equal for static arguments that one signature can serve."""
    timing = _timing()
    found = _walk(roots, references=timing is not Timing.NOW)
    numbers = {identity: number for number, identity in enumerate(found)}

    def tokens(values: Sequence[object]) -> Hashable:
        return tuple(numbers[id(v)] if id(v) in numbers else objects.token(v) for v in values)

    def identity(value: object, held: Contents) -> Hashable:
        # A function's writes must reach this very object, and an empty list may be there for them.
        if _written(value) or (type(value) in (list, dict) and not held[ITEMS]):
            return id(value)
        return objects.token(type(value) if _is_value(value) else value)

    described = [
        (identity(value, held), tuple(held), *map(tokens, held.values()))
        for value, held in found.values()
    ]
    return timing, tokens(roots), *described


def _differences(old: Contents, new: Contents) -> set[str]:
    def same(a: object, b: object) -> bool:
        is_scalar = isinstance(a, int | float | complex | str | bytes | np.generic | np.dtype)
        return a is b or (is_scalar and objects.token(a) == objects.token(b))

    return {*(old.keys() ^ new.keys())} | {
        name
        for name in old.keys() & new.keys()
        if len(old[name]) != len(new[name]) or not all(map(same, old[name], new[name]))
    }


class _Noted(NamedTuple):
    """One object, and what it held when the call was traced."""

    history: _History
    held: Contents
    is_value: bool

    def has_changed(self, now: Contents) -> bool:
        return bool(_differences(self.held, now) - self.history.written)


class Snapshot:
    """The static leaves of one signature's arguments."""

    def __init__(self, leaves: Sequence[object]) -> None:
        self.leaves = [_own_copy(leaf) for leaf in leaves]
        roots = [leaf for leaf in self.leaves if objects.can_open(type(leaf))]
        self._originals = leaves  # Keys name them by id, which must not be reused.
        self._timing = _timing() if roots else Timing.NOW
        values = _walk(roots, references=False)
        self._noted = {
            identity: _Noted(
                _histories.setdefault(identity, _History(value)), held, identity in values
            )
            for identity, (value, held) in (values | _walk(roots, references=True)).items()
        }
        self.can_change = bool(self._noted)
        self.just_traced = True  # Whether no run has followed the latest call yet.

    def is_outdated(self) -> bool:
        """Whether a reference has changed that the key of an eager call does not look into."""
        return self._timing is Timing.NOW and any(
            not noted.is_value and noted.has_changed(_read(noted.history.value))
            for noted in self._noted.values()
        )

    def _is_fixed(self, noted: _Noted) -> bool:
        """Whether a run must see the object as it was, rather than as it is."""
        if noted.is_value or self._timing is Timing.SOON:
            return True
        return self._timing is Timing.COMPILED and noted.history.changed_in_trace

    @contextlib.contextmanager
    def for_run(self) -> Iterator[list[object]]:
        """The leaves to call the function with. Notes what it writes to."""
        first = self.just_traced and self._timing is not Timing.NOW
        self.just_traced = False
        watched = {i: noted for i, noted in self._noted.items() if first or self._is_fixed(noted)}
        before = {identity: _read(noted.history.value) for identity, noted in watched.items()}
        changed = {i for i, noted in watched.items() if noted.has_changed(before[i])}
        if self._timing is Timing.COMPILED and first:
            for identity in changed:
                watched[identity].history.changed_in_trace = True
        copies = self._copies(changed) if changed else {}
        before |= {identity: _read(twin) for identity, twin in copies.items()}
        try:
            yield [copies.get(id(leaf), leaf) for leaf in self.leaves]
        finally:
            for identity, old in before.items():
                history = self._noted[identity].history
                new = _read(copies.get(identity, history.value))
                if names := _differences(old, new):
                    history.written |= names
                    if identity in copies and not _is_array(history.value):
                        objects.fill(history.value, {n: new[n] for n in names & new.keys()})

    def _copies(self, changed: set[int]) -> dict[int, object]:
        """Stand-ins, by id, for the changed objects and for all that lead to them."""
        holders: dict[int, list[int]] = {}
        for identity, noted in self._noted.items():
            for parts in noted.held.values():
                for part in parts:
                    holders.setdefault(id(part), []).append(identity)
        wanted: dict[int, Contents] = {}
        pending = list(changed)
        for identity in pending:
            if identity not in wanted:
                history, held, _ = self._noted[identity]
                now = _read(history.value)
                live = {name: now[name] for name in history.written & now.keys()}
                wanted[identity] = held | live if identity in changed else now
                pending += holders.get(identity, ())

        copies: dict[int, object] = {}

        def stand_in(value: Any) -> object:
            identity = id(value)
            if identity not in wanted or identity in copies:
                return copies.get(identity, value)
            if _is_array(value):
                return copies.setdefault(identity, _array_like(value, wanted[identity]))
            members = wanted[identity][ITEMS] if objects.is_immutable(type(value)) else ()
            twin = objects.blank(type(value), tuple(map(stand_in, members)))
            return copies.setdefault(identity, twin)

        # Farthest first, so that a dict's key is complete by the time that it is hashed.
        for identity in reversed(self._noted):
            value = self._noted[identity].history.value
            twin = stand_in(value)
            if identity in wanted and not _is_array(value):
                held = wanted[identity]
                objects.fill(twin, {name: tuple(map(stand_in, held[name])) for name in held})
        return copies


def _own_copy(leaf: object) -> object:
    """A signature serves all equal values, so what the function sets on one stays on a copy."""
    is_mutable_value = type(leaf).__hash__ is None and _is_value(leaf)
    if not (is_mutable_value and objects.can_open(type(leaf))):
        return leaf
    twin = objects.blank(type(leaf))
    objects.fill(twin, objects.contents(leaf))
    return twin
