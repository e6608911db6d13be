"""The user's objects in a traced call: its static arguments, and the function or module itself.

A traced call runs later, when the caller may have changed those objects again. Some of their
entries are therefore *pinned* to what they held at the call; `_tracing/pinning.py` decides which. A
run gets the caller's own objects wherever they still hold that, and copies with the old contents
elsewhere.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, ClassVar

from torch2jax._objects import arrays, kinds, structure
from torch2jax._objects.captured_use import CapturedUse
from torch2jax._objects.kinds import Contents
from torch2jax._objects.reach import Reach
from torch2jax._objects.structure import Array, Change, Node, Structure, is_global
from torch2jax._objects.write_log import Places, tables_of, tensors_of

Entry = tuple[int, str]  # The id of an object, and the name of one of its entries.
_ITEMS = frozenset([kinds.ITEMS])


@dataclasses.dataclass
class _Writes:
    """What wrapped functions write to in one object, such as a log or a counter."""

    value: object
    names: frozenset[str] = frozenset()
    in_place: bool = False  # For an array.
    is_state: bool = False  # Whether calls build on those writes, unlike on a record or a cache.
    count: ClassVar[int] = 0  # How often any of them has grown.

    def add(self, names: frozenset[str]) -> None:
        """No names stand for a write in place."""
        if not (names <= self.names if names else self.in_place):
            self.names, self.in_place = self.names | names, self.in_place or not names
            _Writes.count += 1


# Each lasts while a signature holds its object.
_writes: weakref.WeakValueDictionary[int, _Writes] = weakref.WeakValueDictionary()


def known_writes() -> int:
    """A number that changes whenever `is_written` or `without_written` learns of another write."""
    return _Writes.count


def is_written(value: object) -> bool:
    found = _writes.get(id(value))
    return found is not None and (found.in_place or bool(found.names))


def holds_state(recorded: Structure) -> bool:
    return any((found := _writes.get(id(value))) and found.is_state for value in recorded.values())


def without_written(value: object, held: Contents) -> Contents | None:
    """What a function writes to is passed as it is. It is neither pinned nor part of a key."""
    if (found := _writes.get(id(value))) is not None:
        held = {name: parts for name, parts in held.items() if name not in found.names}
    return structure.replaceable(value, held)


def reach_from(roots: Sequence[object], values: Container[int]) -> Reach:
    """For a walk of all that a call can read. `values` are followed in every attribute."""
    return Reach(roots, values, for_reading=True)


def written_values(recorded: Structure) -> dict[tuple[int, str], Hashable]:
    """The numbers, words and arrays that `without_written` leaves out, by holder and place."""
    found: dict[tuple[int, str], Hashable] = {}
    for identity, (value, kind, _) in recorded.nodes.items():
        names = writes.names if (writes := _writes.get(identity)) else ()
        for name, parts in kind.read(value).items() if names else ():
            is_scalar_table = name != kinds.ITEMS or kinds.is_a(value, dict)
            # What has changed during a run may also have been another thread's doing.
            if name in names and is_scalar_table and _is_assigned(recorded, identity, name):
                found |= {
                    (identity, structure.step(value, name, parts, place)): kinds.token(part)
                    for place, part in enumerate(parts)
                    if kinds.is_a(part, structure.SCALARS) and (name != kinds.ITEMS or place % 2)
                }
    written = (a for a in recorded.arrays() if is_written(a) and arrays.can_change(a))
    return found | {(id(array), ""): arrays.checksum(array) for array in written}


def _is_assigned(recorded: Structure, identity: int, name: str) -> bool:
    """Whether the code that the walk has met assigns this entry, or changes what it holds."""
    variable = kinds.variable_of(name) or recorded.nearest_name(identity)
    return recorded.reach is not None and variable in recorded.reach.written


def _entries_at(places: Places) -> Iterable[tuple[int, frozenset[str]]]:
    """As `_Writes.add` takes them, each after the id of its object."""
    yield from ((id(tensor), frozenset()) for tensor in places.tensors.values())
    for (_, name), (reference, is_in_place) in places.attributes.items():
        if (module := reference()) is None:
            continue
        own, *tables = tables_of(module)
        holder = next((table for table in tables if name in table), None)
        yield (id(module), frozenset([name])) if holder is None else (id(holder), _ITEMS)
        if type(own.get(name)) is list:
            yield id(own[name]), _ITEMS
        if is_in_place and name in tensors_of(module):
            yield id(tensors_of(module)[name]), frozenset()


def note_changes(changes: Iterable[Change]) -> None:
    for change in changes:
        if (found := _writes.get(id(change.node.value))) is not None:
            found.add(frozenset([change.name]))


class Statics:
    def __init__(
        self, leaves: Sequence[object], recorded: Structure | None, values: Container[int] = ()
    ) -> None:
        """`leaves` are what a call takes. `recorded` has what they held, if they can change.

        `values` has the ids of the namespaces, dataclasses and collections among the arguments.
        """
        self.leaves, self.recorded, self.values = list(leaves), recorded, values
        self.lock = threading.RLock()
        held = recorded.values() if recorded else ()
        self._writes = [_writes.setdefault(id(value), _Writes(value)) for value in held]
        self._pinned: set[Entry] = set()
        self._pinned_arrays: set[int] = set()
        self._restarted: set[Entry] = set()
        self.saved_arrays: dict[int, Array] = {}  # The values of those that can be pinned.
        self.is_pinned = False
        self._view: _PinnedView | None = None
        self.end_tracing: Callable[[], object] = lambda: None  # Settles what is pinned, once.

    def writes_to_others(self, leaves: Sequence[object]) -> bool:
        """Whether a run would write to its own objects, where these equal ones are meant."""
        is_same = all(
            own is leaf or own is None for own, leaf in zip(self.leaves, leaves, strict=False)
        )
        return not is_same and any(each.names or each.in_place for each in self._writes)

    def holds(self, value: object) -> bool:
        return any(each.value is value for each in self._writes)

    def callers_changes(self) -> list[Change]:
        """What has changed since the call, but for what wrapped functions write to."""
        changes = self.recorded.changes() if self.recorded else []
        return [c for c in changes if c.name not in _writes[id(c.node.value)].names]

    def is_outdated(self) -> bool:
        return bool(self.callers_changes())

    def note(self, use: CapturedUse) -> None:
        """What a run writes to, or what changes beside it, cannot be pinned."""
        changed = [(identity, frozenset([name])) for identity, name in use.changed]
        for identity, names in (*changed, *_entries_at(use.places)):
            if (found := _writes.get(identity)) is not None:
                found.add(names)

    def note_state(self, places: Places) -> None:
        """Calls build on each other's writes to these, so their readers need order too."""
        for identity, _ in _entries_at(places):
            if (found := _writes.get(identity)) is not None:
                found.is_state = True

    def note_declared_state(self) -> None:
        """No run shows what a stateful function writes to, so that is whatever its code assigns."""
        assert self.recorded is not None
        for identity, node in self.recorded.nodes.items():
            names = {
                name
                for name, parts in node.held.items()
                if _is_assigned(self.recorded, identity, name)
                # In `env.counts[0] += 1` it is the list that changes, and not `env.counts`.
                if name == kinds.ITEMS or not (parts and id(parts[0]) in self.recorded.nodes)
            }
            if names:
                _writes[identity].add(frozenset(names))
        for each in self._writes:
            if kinds.is_a(each.value, structure.Array):  # No name shows a write by an operator.
                each.add(frozenset())
            each.is_state |= bool(each.names) or each.in_place

    def pin(self, entries: Iterable[Entry], changed_arrays: Iterable[int] = ()) -> None:
        assert self.recorded is not None
        self._pinned |= {entry for entry in entries if entry[0] in self.recorded.nodes}
        self._pinned_arrays |= self.saved_arrays.keys() & set(changed_arrays)
        self.is_pinned, self._view = bool(self._pinned or self._pinned_arrays), None

    def pin_whole(self, identities: set[int]) -> None:
        """Also the entries that these objects do not have yet."""
        self.pin([(identity, _ALL) for identity in identities], identities)

    def restart(self, entries: Iterable[Entry]) -> None:
        """Pin entries that the function writes to, so that every run starts from the same."""
        self._restarted |= set(entries)
        if self._restarted:
            self.pin(self._restarted)

    def for_run(self) -> "_PinnedView":
        """Its `leaves` are what to call the function with. Tell it when the run has ended."""
        view = self._view
        if view is None or not view.is_current():
            view = self._view = self._make_view()
        return view

    def _make_view(self) -> "_PinnedView":
        assert self.recorded is not None
        old: dict[int, Contents] = {}
        for node, name, parts, _ in self.callers_changes():
            identity = id(node.value)
            is_pinned = not self._pinned.isdisjoint([(identity, name), (identity, _ALL)])
            if is_pinned:
                old.setdefault(identity, {})[name] = parts
        for identity, name in self._restarted:
            old.setdefault(identity, {})[name] = self.recorded.nodes[identity].held.get(name, ())
        watched = [
            (array, self.saved_arrays[id(array)])
            for array in self.recorded.arrays()
            if id(array) in self._pinned_arrays and not is_written(array)
        ]
        return _PinnedView(self, old, watched, self._restarted)


_ALL = "[all]"


class _PinnedView:
    """The objects for a run, while they and the caller's own stay as they are."""

    def __init__(
        self,
        statics: Statics,
        old: dict[int, Contents],
        saved: list[tuple[Array, Array]],
        restarted: set[Entry],
    ) -> None:
        self._saved, self._restarted = saved, restarted
        self._differing = self._differing_arrays()
        leaves, values = statics.leaves, statics.values
        # A copy has the unnamed entries too, such as a log, and is outdated once one is replaced.
        keeps_unnamed = None if old or self._differing else structure.keeps_nothing
        self._live = Structure(leaves, without_written, reach_from(leaves, values), keeps_unnamed)
        self.leaves, self._copies = leaves, None
        self._originals: dict[int, Any] = {}
        given = {
            id(array): arrays.copy_of(copy) for array, copy in saved if id(array) in self._differing
        }
        if not (old or given):
            return

        def as_pinned(value: object, held: Contents) -> Contents | None:
            return structure.replaceable(value, held | old.get(id(value), {}))

        wanted = Structure(leaves, as_pinned, reach_from(leaves, values))
        changed = {i for i in old if i in wanted.nodes and wanted.nodes[i].kind.can_copy}
        chosen = changed | wanted.leading_to([*changed, *given], lambda node, name: True)

        def with_needed_globals(identity: int, node: Node) -> Node:
            """Only a function that needs other globals gets a table of its own."""
            held = {
                name: parts
                for name, parts in node.held.items()
                if not is_global(name)
                or name in old.get(identity, ())
                or any(id(part) in chosen or id(part) in given for part in parts)
            }
            return node._replace(held=held)

        nodes = {i: with_needed_globals(i, node) for i, node in wanted.nodes.items() if i in chosen}
        made = structure.copies_of(nodes, given)
        self.leaves = [made.get(id(leaf), leaf) for leaf in leaves]
        self._originals = {id(made[i]): node.value for i, node in nodes.items()}
        self._copies = Structure(
            [made[identity] for identity in nodes],
            lambda value, held: (
                structure.replaceable(value, held) if id(value) in self._originals else None
            ),
        )

    def _differing_arrays(self) -> set[int]:
        return {id(array) for array, copy in self._saved if not arrays.same_values(array, copy)}

    def is_current(self) -> bool:
        is_used = self._copies is not None and bool(self._copies.changes())
        return not (is_used or self._live.changes()) and self._differing == self._differing_arrays()

    def end_run(self) -> None:
        """Note what the function wrote to, and pass its writes to copies on to the originals."""
        note_changes(self._live.changes())
        for node, name, *parts in self._copies.changes() if self._copies else ():
            original = self._originals[id(node.value)]
            if (id(original), name) not in self._restarted:
                old, new = (tuple(self._originals.get(id(p), p) for p in each) for each in parts)
                change = Change(Node(original, node.kind, {}), name, old, new)
                _repeat_change(change)
                note_changes([change])


def _repeat_change(change: Change) -> None:
    """Change only the items that the run changed in its copy. Others may have changed the rest."""
    (original, kind, _), name, old, new = change
    is_list = name == kinds.ITEMS and type(original) is list
    if name == kinds.ITEMS and kinds.is_a(original, dict):
        before, after = (dict(zip(each[::2], each[1::2], strict=True)) for each in (old, new))
        for key in before.keys() - after.keys():
            original.pop(key, None)
        for key, value in after.items():
            if key not in before or before[key] is not value:
                original[key] = value
    elif is_list and structure.same_parts(old, new[: len(old)]):
        original += new[len(old) :]
    else:
        kind.fill(original, {name: new})
