"""Which changes to a static argument, a function or a frozen module a traced call follows.

*Values* are namespaces, dataclasses and the built-in collections inside them. A call always reads
them as they were when it was made. All other objects are *references*. Compiled code follows those
as they change from one run to the next, except for the entries that traced code itself changes.
"""

import contextlib
import dataclasses
import enum
import operator
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch2jax import _native
from torch2jax._calling import statics
from torch2jax._calling.statics import Entry, Statics
from torch2jax._calling.target import Target
from torch2jax._errors import BridgeError
from torch2jax._jax import jax_private
from torch2jax._modules.frozen import Frozen
from torch2jax._objects import arrays, kinds, structure
from torch2jax._objects.kinds import ITEMS, Contents
from torch2jax._objects.structure import Array, Structure, is_global

_COLLECTIONS = (list, tuple, dict, set, frozenset)


class Timing(enum.Enum):
    """When the programs of a call run."""

    NOW = enum.auto()  # An eager call: before it returns, so nothing can change first.
    SOON = enum.auto()  # Under eager `grad` or `vmap`: a backward pass may follow later.
    COMPILED = enum.auto()  # Under `jit` or `scan`: any number of times, without another call.


def timing_now() -> Timing:
    if jax_private.is_eager():
        return Timing.NOW
    return Timing.SOON if jax_private.outermost_jaxpr_trace() is None else Timing.COMPILED


def is_value(value: object) -> bool:
    kind = type(value)
    if kind in _COLLECTIONS or issubclass(kind, types.SimpleNamespace | tuple | set):
        return True
    return dataclasses.is_dataclass(kind) and kind.__hash__ is not object.__hash__


def _only_values(value: object, held: Contents) -> Contents | None:
    return statics.without_written(value, held) if is_value(value) else None


class _Key:
    """A large tuple that is hashed only once."""

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is _Key and self._parts == other._parts)


def _key_of(recorded: Structure) -> _Key:
    def identify(value: object) -> Any:
        # A function's writes must reach this very object, and an empty list may be there for them.
        held = recorded.nodes[id(value)].held
        if statics.is_written(value) or (type(value) in (list, dict) and not held.get(ITEMS)):
            return id(value)
        return type(value) if is_value(value) else id(value)

    return _Key(recorded.key(identify))


@dataclasses.dataclass
class Observation:
    """The objects of one call, as they are when it is made."""

    timing: Timing
    key: Hashable
    recorded: Structure | None = None
    mutable: Sequence[object] = ()  # The static arguments that can be looked into.
    checksums: dict[int, Hashable] = dataclasses.field(default_factory=dict)
    shares_state: bool = False  # Whether compiled code gets state that a wrapped function updates.


_UNCHANGING = Observation(Timing.NOW, None)


class Observer:
    """Observes the calls of one wrapper."""

    def __init__(self, target: Target) -> None:
        self.target = target
        # To walk a large module or a vocabulary takes a while, so the last such walks are kept.
        self._last: dict[Timing, tuple[Structure, _Key, int]] = {}
        # The signatures of an object that changes in each step share the copies of its arrays.
        self._copies: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
        # Traced code runs later, when a loop around the line that wraps has changed its variables.
        self._is_wrapped_in_trace = not (jax_private.is_eager() or target.is_module)

    def observe(self, mutable: Sequence[object]) -> Observation:
        timing, target = timing_now(), self.target
        if timing is Timing.NOW:
            if not mutable:
                return _UNCHANGING
            recorded, key = self._walk(mutable, timing, mutable)
            return Observation(timing, key, recorded, mutable)
        # What a plain function captures changes often, and a backward that repeats it is checked.
        follows_target = (
            timing is Timing.COMPILED or isinstance(target, Frozen) or self._is_wrapped_in_trace
        )
        roots = [*mutable, *(target.roots if follows_target else ())]
        if not roots:
            return Observation(timing, timing)
        recorded, key = self._walk(roots, timing, mutable)
        saved = _savable(recorded, mutable)
        checked = [
            array
            for array in recorded.arrays()
            if (timing is Timing.COMPILED or id(array) in saved) and arrays.can_change(array)
            if not statics.is_written(array)
        ]
        protected = target.protected_tensors
        checksums = {id(a): arrays.checksum(a) for a in checked if id(a) not in protected}
        in_key = tuple(checksum for identity, checksum in checksums.items() if identity in saved)
        shares_state = timing is Timing.COMPILED and statics.holds_state(recorded)
        whole_key = timing, key, in_key, shares_state
        return Observation(timing, whole_key, recorded, mutable, checksums, shares_state)

    def _walk(
        self, roots: Sequence[object], timing: Timing, mutable: Sequence[object]
    ) -> tuple[Structure, _Key]:
        writes = statics.known_writes()  # A walk leaves these out.
        if (last := self._last.get(timing)) and last[2] == writes:
            recorded, key, _ = last
            is_same = len(recorded.roots) == len(roots)
            if is_same and all(map(operator.is_, recorded.roots, roots)) and not recorded.changes():
                return recorded, key
        if timing is Timing.NOW:
            recorded = Structure(roots, _only_values)
        else:
            recorded = self._named(roots, mutable, timing)
        self._last[timing] = recorded, (key := _key_of(recorded)), writes
        return recorded, key

    def _named(
        self, roots: Sequence[object], mutable: Sequence[object], timing: Timing
    ) -> Structure:
        """All in `roots` that the function's code can read."""
        own = self.target.roots
        reach = statics.reach_from(own, _values_among(mutable))
        if not (roots and roots[-1] is own[-1]):  # The code must still be met, for its names.
            Structure(own if roots else (), reach=reach)
        # A library may read a number under a name that no walk sees. Compiled code would then get
        # the wrong one in silence, where any other call has run by the time that it changes.
        keeps = structure.is_scalar if timing is Timing.COMPILED else structure.keeps_nothing
        return Structure(roots, statics.without_written, reach, keeps)

    def statics_for(self, leaves: Sequence[object], seen: Observation) -> Statics:
        """For a new signature. `leaves` are those of its arguments, with None for each array."""
        recorded, target = seen.recorded, self.target
        roots = [*seen.mutable, *(target.roots if isinstance(target, Frozen) else ())]
        if seen.timing is Timing.NOW:  # All that the key leaves out, to tell a change by.
            recorded = self._named(roots, seen.mutable, seen.timing)
        found = Statics([*leaves, *target.roots], recorded, _values_among(seen.mutable))
        if recorded is None or seen.timing is Timing.NOW:
            return found
        saved = _savable(recorded, seen.mutable)
        found.saved_arrays = {id(a): self._copy(a) for a in recorded.arrays() if id(a) in saved}
        if seen.timing is Timing.SOON:
            found.pin_whole(recorded.reachable(map(id, roots), lambda _, name: not is_global(name)))
        else:
            found.pin_whole(_values_among(seen.mutable))
        if self._is_wrapped_in_trace and seen.timing is Timing.SOON:
            glue = [(i, node) for i, node in recorded.nodes.items() if node.kind.is_glue]
            found.pin([(identity, name) for identity, node in glue for name in node.held])
        return found

    def _copy(self, array: Array) -> Array:
        key = id(array), arrays.checksum(array)
        found = self._copies.get(key)
        return self._copies.setdefault(key, arrays.copy_of(array)) if found is None else found


def _values_among(mutable: Sequence[object]) -> set[int]:
    return set(Structure(mutable, _only_values).nodes)


def with_own_values(original: Statics, mutable: Sequence[object]) -> "OwnValues":
    """For extra runs: the same objects, but copies of the values, which a run may write to."""
    found = Structure(mutable, lambda value, held: held if is_value(value) else None)
    made = found.copies(found.nodes, {})
    leaves = [made.get(id(leaf), leaf) for leaf in original.leaves]
    originals = {id(copy): identity for identity, copy in made.items()}
    copies = Structure(
        [*made.values()], lambda value, held: held if id(value) in originals else None
    )
    on_copies = Statics(leaves, None, originals)
    on_copies.saved_arrays = original.saved_arrays
    return OwnValues(on_copies, copies, originals)


class OwnValues(NamedTuple):
    statics: Statics
    copies: Structure
    originals: dict[int, int]  # For the id of each copy, that of the caller's value.

    def in_originals(self, entries: Iterable[Entry]) -> frozenset[Entry]:
        return frozenset(
            (self.originals.get(identity, identity), name) for identity, name in entries
        )


def numbers_in_values(seen: Observation) -> list[Entry]:
    """Where no run shows what is written: the numbers that a static argument holds directly."""
    if seen.timing is not Timing.COMPILED or seen.recorded is None:
        return []
    nodes = [seen.recorded.nodes[id(value)] for value in seen.mutable if is_value(value)]
    return [
        (id(node.value), name)
        for node in nodes
        for name, parts in node.held.items()
        if name != ITEMS and type(parts[0]) in (int, float)
    ]


def _savable(recorded: Structure, mutable: Sequence[object]) -> set[int]:
    """The arrays in static arguments, of which a signature keeps copies. A weight is too large."""
    if not mutable:
        return set()
    inside = recorded.reachable(map(id, mutable), lambda node, _: not node.kind.is_glue)
    return {
        id(array)
        for array in recorded.arrays()
        if id(array) in inside and arrays.can_change(array) and not statics.is_written(array)
        if not (kinds.is_a(array, torch.nn.Parameter) or getattr(array, "requires_grad", False))
    }


class _Trace:
    """The calls in one trace. What changes between them, or after the last, is pinned in all."""

    def __init__(self, trace: object) -> None:
        # JAX drops its trace as soon as the traced function has returned. If a leaked tracer
        # keeps it alive, the first lowering is the next sign that tracing has ended.
        self.end = weakref.finalize(trace, self._pin_changes)
        self.end.atexit = False
        self._members: list[Statics] = []
        self._entries: set[Entry] = set()
        self._checksums: dict[int, Hashable] = {}
        self._arrays: set[int] = set()
        self._written: dict[tuple[int, str], Hashable] = {}
        self._calls_ended = _native.calls_ended()

    def add(self, name: str, member: Statics, seen: Observation) -> None:
        assert seen.recorded is not None
        self.refuse_overwriting(name, seen.recorded)
        for array in seen.recorded.arrays():
            checksum = seen.checksums.get(id(array))
            if checksum is None or statics.is_written(array):
                continue
            if self._checksums.setdefault(id(array), checksum) != checksum:
                holders = [m for m in (*self._members, member) if m.holds(array)]
                if any(id(array) not in holder.saved_arrays for holder in holders):
                    path = seen.recorded.path(id(array)).lstrip(".") or "an array"
                    raise BridgeError(
                        f"{name}: the values of {path} changed in place between two calls in one "
                        "trace, but both calls run later and would see the last values. Pass it as "
                        "an argument, or use wrap_module."
                    )
                self._arrays.add(id(array))
        if not any(member is other for other in self._members):
            self._members.append(member)
        self._pin_changes()

    def forget_written(self) -> None:
        self._written = {}

    def refuse_overwriting(self, name: str, recorded: Structure) -> None:
        """What a function writes to cannot be pinned, or its writes would not reach the caller."""
        ended, now = _native.calls_ended(), statics.written_values(recorded)
        # If a compiled call has run meanwhile, or is running, the change may be its own.
        if not _native.seconds_idle() or _native.calls_ended() != self._calls_ended:
            self._written, self._calls_ended = {}, ended
        for (identity, place), value in now.items():
            if self._written.setdefault((identity, place), value) != value:
                path = (recorded.path(identity) + place).lstrip(".") or "an array"
                raise BridgeError(
                    f"{name}: {path} changed between two calls in one trace, and a wrapped "
                    "function writes there too. Both calls run later and would see the last value. "
                    "Pass it as an array, and return its new value."
                )

    def _pin_changes(self) -> None:
        for member in self._members:
            self._entries |= {(id(c.node.value), c.name) for c in member.callers_changes()}
        if self._entries or self._arrays:
            for member in self._members:
                member.pin(self._entries, self._arrays)


_traces: weakref.WeakKeyDictionary[object, _Trace] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def extra_runs(name: str, seen: Observation) -> Iterator[None]:
    """What changes inside this block is the function's doing, and not the traced code's."""
    trace = (
        _traces.get(jax_private.outermost_jaxpr_trace()) if seen.timing is Timing.COMPILED else None
    )
    if trace and seen.recorded:
        trace.refuse_overwriting(name, seen.recorded)
    yield
    if trace:
        trace.forget_written()


def note_call(name: str, member: Statics, seen: Observation) -> None:
    """Compiled code is about to get a call with these objects."""
    if seen.recorded is None or not seen.recorded.nodes:
        return
    trace = jax_private.outermost_jaxpr_trace()
    if trace not in _traces:
        _traces[trace] = _Trace(trace)
    _traces[trace].add(name, member, seen)
    member.end_tracing = _traces[trace].end
