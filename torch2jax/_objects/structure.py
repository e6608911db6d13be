"""The one walker of a user's objects.

A `Structure` records what some objects hold, at any depth. It can then tell what has changed since,
put that back, make copies with other parts in them, and describe it all as a hashable key.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch2jax import _native
from torch2jax._objects import kinds
from torch2jax._objects.kinds import ATOMS, ITEMS, REACHES, Contents, Kind
from torch2jax._objects.reach import Reach

# Given an object and what it holds: the entries to record, or None to leave the object closed.
Select = Callable[[Any, Contents], Contents | None]
Array = torch.Tensor | np.ndarray

SCALARS = (int, float, complex, str, bytes, np.generic)


class Node(NamedTuple):
    """One object that was looked into."""

    value: Any
    kind: Kind
    held: Contents


class Change(NamedTuple):
    """One entry that differs from its record. An entry that does not exist has no parts."""

    node: Node
    name: str
    old: tuple[Any, ...]
    new: tuple[Any, ...]


def everything(value: object, held: Contents) -> Contents:
    """Also the user's own classes, with their methods and the globals that those use."""
    if not kinds.is_a(value, type) and kinds.kind_of(type(value)):
        held[REACHES] = (*held.get(REACHES, ()), type(value))
    return held


def replaceable(value: object, held: Contents) -> Contents | None:
    """All that a copy of the roots could hold a copy of."""
    held.pop(REACHES, None)
    return None if kinds.is_a(value, type) else held


class Structure:
    def __init__(
        self,
        roots: Sequence[object],
        select: Select = replaceable,
        reach: Reach | None = None,
        keeps_unnamed: Callable[[object], bool] | None = None,
    ) -> None:
        """With a `reach`, it does not look into the entries that no code names.

        Their values are recorded all the same, as a copy needs them, unless `keeps_unnamed` is
        given and refuses them.
        """
        self.roots, self._select, self.reach = roots, select, reach
        self.nodes: dict[int, Node] = {}  # By id, nearest first.
        self.closed: dict[int, Any] = {}  # All other objects that were met, but for atoms.
        # For each of them: the id of its first holder, and that one's name for it.
        self._found_in: dict[int, tuple[int, str] | None] = {}
        self._places: dict[tuple[int, str], dict[int, int]] = {}  # For `path`, in a long list.
        # An attribute of these types leads nowhere, so it needs no look unless it may be left out.
        self._dead_ends = ATOMS - {str} if keeps_unnamed in (None, is_scalar) else frozenset()
        entries = self._visit([(root, None) for root in roots])
        while True:
            followed, entries = self._split_by_reach(entries)
            if not followed:
                break
            entries += self._visit(self._parts_of(followed))
        if reach and keeps_unnamed:
            self._select = functools.partial(_select_named, select, reach, keeps_unnamed)
            for node, name in entries:
                if not all(map(keeps_unnamed, node.held[name])):
                    del node.held[name]
        self.watch_only(self.nodes)

    def _visit(self, values: Iterable[tuple[object, Any]]) -> list[tuple[Node, str]]:
        """Record these objects, each with where it was found. Returns their entries."""
        entries, reach = [], self.reach
        for value, found_in in values:
            identity = id(value)
            if identity in self._found_in or type(value) in ATOMS:
                continue
            self._found_in[identity] = found_in
            if reach:
                reach.meet(value)
            kind = kinds.kind_of(value)
            held = None if kind is None else self._select(value, kind.read(value))
            if kind is None or held is None:
                self.closed[identity] = value
            else:
                node = self.nodes[identity] = Node(value, kind, held)
                entries += [
                    (node, name)
                    for name, parts in held.items()
                    if len(parts) > 1 or (parts and type(parts[0]) not in self._dead_ends)
                ]
        return entries

    def _split_by_reach(self, entries: list[tuple[Node, str]]) -> tuple[list[Any], list[Any]]:
        """The entries to look into now, and those whose names may yet come up."""
        if self.reach is None:
            return entries, []
        self.reach.settle()
        followed: list[tuple[Node, str]] = []
        waiting: list[tuple[Node, str]] = []
        follows = self.reach.follows
        for node, name in entries:
            is_followed = follows(node.value, name, node.held[name])
            (followed if is_followed else waiting).append((node, name))
        return followed, waiting

    def _parts_of(self, entries: list[tuple[Node, str]]) -> Iterator[tuple[object, Any]]:
        for node, name in entries:
            parts = node.held[name]
            if len(parts) >= 64 and _are_plain(parts):
                continue
            place = id(node.value), name
            for part in parts:
                if type(part) not in ATOMS:
                    yield part, place
                elif self.reach and type(part) is str:
                    self.reach.meet_string(part)

    def watch_only(self, identities: Container[int]) -> None:
        """From now on, look for changes in these nodes alone."""
        nodes = [node for identity, node in self.nodes.items() if identity in identities]
        self._polled = [node for node in nodes if node.kind.is_polled]
        self._watched: list[object] = []
        self._owners: list[Node] = []
        for node in nodes:
            watched = node.kind.watched(node.value) if node.held or _may_gain(node) else []
            self._watched += watched
            self._owners += [node] * len(watched)
        self._stamps = self.stamps()

    def values(self) -> Iterator[Any]:
        yield from (node.value for node in self.nodes.values())
        yield from self.closed.values()

    def arrays(self) -> list[Array]:
        """The tensors and NumPy arrays. `changes` does not look at their values."""
        return [value for value in self.values() if kinds.is_a(value, Array)]

    # Changes.

    def stamps(self) -> bytes:
        """Equal for as long as no node gains, loses or exchanges a part."""
        return _native.stamps(self._watched)

    def is_unchanged(self, since: bytes) -> bool:
        """Whether `stamps` alone can show that nothing has changed."""
        return not self._polled and _native.stamps(self._watched) == since

    def changes(
        self, since: bytes | None = None, swapped: Mapping[int, object] | None = None
    ) -> list[Change]:
        """What differs from the record, in a microsecond for each hundred nodes if nothing does.

        A caller that has itself `swapped` some parts for others passes the `stamps` from then.
        """
        before, now = since or self._stamps, self.stamps()
        if before == now and not self._polled:
            return []
        found = []
        for node in self._suspects(before, now):
            held = self._select(node.value, node.kind.read(node.value))
            for name in (node.held | held) if held is not None else ():
                old, new = node.held.get(name, ()), held.get(name, ())  # type: ignore[union-attr]
                if swapped:
                    old = tuple([swapped.get(id(part), part) for part in old])
                if not same_parts(old, new):
                    found.append(Change(node, name, old, new))
        if not found and since is None:  # As when a global that no function mentions has changed.
            self._stamps = now
        return found

    def refresh(self, reads_all: bool = False) -> list[Change]:
        """As `changes`, but the record then has the new entries. Their parts are not looked into.

        Another thread may have changed a node between the walk and its first stamp, which only a
        refresh that `reads_all` finds.
        """
        before, now = bytes(len(self._stamps)) if reads_all else self._stamps, self.stamps()
        if before == now and not self._polled:
            return []
        found = []
        for node in self._suspects(before, now):
            held = self._select(node.value, node.kind.read(node.value)) or {}
            for name in node.held | held:
                old, new = node.held.get(name, ()), held.get(name, ())
                if not same_parts(old, new):
                    found.append(Change(node, name, old, new))
                if name in held:  # Also an equal number, which keeps its address from being reused.
                    node.held[name] = new
                else:
                    del node.held[name]
        # A node that has changed again meanwhile gets no stamp, and is read again the next time.
        first, second = (np.frombuffer(stamps, np.uint64) for stamps in (now, self.stamps()))
        self._stamps = (first * (first == second)).tobytes()
        return found

    def _suspects(self, before: bytes, now: bytes) -> Iterable[Node]:
        first, second = (np.frombuffer(stamps, np.uint64) for stamps in (before, now))
        differing = [self._owners[index] for index in np.flatnonzero(first != second)]
        return {id(node.value): node for node in (*differing, *self._polled)}.values()

    # Routes.

    def holders(self) -> dict[int, list[tuple[int, str]]]:
        """For the id of each object: the nodes that hold it, each with its name for the object."""
        found: dict[int, list[tuple[int, str]]] = {}
        for identity, node in self.nodes.items():
            for name, parts in node.held.items():
                for part in parts:
                    if type(part) not in ATOMS:
                        found.setdefault(id(part), []).append((identity, name))
        return found

    def reachable(self, starts: Iterable[int], follows: Callable[[Node, str], bool]) -> set[int]:
        """`starts`, and all that they lead to by the entries that `follows` accepts."""
        found, pending = set(), list(starts)
        for identity in pending:
            if identity not in found:
                found.add(identity)
                if node := self.nodes.get(identity):
                    for name, parts in node.held.items():
                        if follows(node, name):
                            pending += [id(part) for part in parts if type(part) not in ATOMS]
        return found

    def leading_to(self, ends: Iterable[int], follows: Callable[[Node, str], bool]) -> set[int]:
        """The nodes that must be copied if the objects at `ends` are to be replaced."""
        holders, found, pending = self.holders(), set(), list(ends)
        for identity in pending:
            for holder, name in holders.get(identity, ()):
                node = self.nodes[holder]
                if holder not in found and node.kind.can_copy and follows(node, name):
                    found.add(holder)
                    pending.append(holder)
        return found

    def path(self, identity: int) -> str:
        """Where an object is, as the user would write it after the name of its root."""
        steps = []
        while (found_in := self._found_in[identity]) is not None:
            holder, name = self.nodes[found_in[0]], found_in[1]
            parts = holder.held[name]
            if found_in not in self._places:
                self._places[found_in] = {id(p): i for i, p in reversed([*enumerate(parts)])}
            steps.append(step(holder.value, name, parts, self._places[found_in][identity]))
            if self.reach and identity in self.reach.variables:
                steps[-1] = f".{self.reach.variables[identity]}"
            identity = found_in[0]
        return "".join(reversed(steps))

    def nearest_name(self, identity: int) -> str:
        """The attribute or the variable that holds an object, or holds the collection with it."""
        while True:
            if self.reach and identity in self.reach.variables:
                return self.reach.variables[identity]
            if (found_in := self._found_in[identity]) is None:
                return ""
            identity, name = found_in
            if (variable := kinds.variable_of(name)) is not None:
                return variable

    def copies(self, chosen: Container[int], given: Mapping[int, object]) -> dict[int, Any]:
        """As `copies_of`, for the `chosen` nodes. A function's copy shares its globals."""
        nodes = {
            identity: node._replace(held=without_globals(node.held))
            for identity, node in self.nodes.items()
            if identity in chosen
        }
        return copies_of(nodes, given)

    def key(self, identify: Callable[[Any], Hashable]) -> Hashable:
        """Equal for two structures whose objects `identify` matches, and that hold equal values."""
        numbers = {identity: number for number, identity in enumerate(self.nodes)}

        def tokens(parts: Sequence[object]) -> Hashable:
            classes = set(map(type, parts)) if len(parts) >= 64 else None
            if classes and classes <= {str, int, type(None)}:  # No two of these are ever equal.
                return "plain", tuple(parts)
            if classes == {float}:
                return "floats", np.array(parts).tobytes()
            return tuple([numbers[id(p)] if id(p) in numbers else kinds.token(p) for p in parts])

        described = [
            (identify(node.value), tuple(node.held), *map(tokens, node.held.values()))
            for node in self.nodes.values()
        ]
        return tokens(self.roots), *described


def _select_named(
    select: Select, reach: Reach, keeps: Callable[[object], bool], value: object, held: Contents
) -> Contents | None:
    chosen = select(value, held)
    return chosen and {
        name: parts
        for name, parts in chosen.items()
        if all(map(keeps, parts)) or reach.follows(value, name, parts)
    }


def copies_of(nodes: Mapping[int, Node], given: Mapping[int, object]) -> dict[int, Any]:
    """New objects for the `nodes`, by the originals' ids, which share all else with them.

    They hold each other, and the `given` objects, wherever the originals hold those they stand for.
    """
    made = dict(given)

    def stand_in(value: object) -> object:
        identity = id(value)
        if identity not in made and identity in nodes:
            _, kind, held = nodes[identity]
            blank = kind.blank(type(value), held, stand_in, value)
            made.setdefault(identity, blank)
        return made.get(identity, value)

    # Farthest first, so that a dict's key is complete by the time that it is hashed.
    for node in reversed(list(nodes.values())):
        held = {name: tuple(map(stand_in, parts)) for name, parts in node.held.items()}
        node.kind.fill(stand_in(node.value), held)
    return made


def is_global(name: str) -> bool:
    """Whether an entry is reached by a name that all code shares, and not through its holder."""
    return name == REACHES or name.startswith((kinds.GLOBAL, kinds.METHOD))


def without_globals(held: Contents) -> Contents:
    return {name: parts for name, parts in held.items() if not is_global(name)}


def undo(changes: Iterable[Change]) -> None:
    for node, name, old, _ in changes:
        node.kind.fill(node.value, {name: old})


def keeps_nothing(value: object) -> bool:
    return False


def is_scalar(value: object) -> bool:
    return value is None or kinds.is_a(value, SCALARS)


def same_parts(old: Sequence[object], new: Sequence[object]) -> bool:
    if len(old) != len(new):
        return False
    return all(map(operator.is_, old, new)) or all(map(_same, old, new))


def _same(old: object, new: object) -> bool:
    return old is new or (kinds.is_a(old, SCALARS) and kinds.token(old) == kinds.token(new))


def _are_plain(parts: Sequence[Any]) -> bool:
    """Whether a long collection holds only numbers, words or tuples of them, like a vocabulary."""
    classes = set(map(type, parts))
    if tuple in classes:
        tuples = (part for part in parts if type(part) is tuple)
        if not {str, int}.issuperset(map(type, itertools.chain.from_iterable(tuples))):
            return False
    return classes <= {*ATOMS, float, tuple}


def _may_gain(node: Node) -> bool:
    """Whether an object with no entries can get some. A list whose members were left out cannot."""
    return type(node.value) not in (list, dict, set)


def step(holder: object, name: str, parts: Sequence[object], place: int) -> str:
    """What the part at `place` adds to the path of its holder. No two parts add the same."""
    if name != ITEMS:
        variable = kinds.variable_of(name)
        return "" if variable is None else f".{variable}"
    if not kinds.is_a(holder, dict):
        return f"[{place}]"
    index, key = place // 2, parts[place // 2 * 2]
    if place % 2 == 0:
        return f".keys()[{index}]"
    return f"[{key!r}]" if type(key) in ATOMS else f".values()[{index}]"
