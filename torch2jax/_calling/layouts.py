"""The three ways to take a container apart. A layout is all of it but its children."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import torch

from torch2jax._calling import sparse
from torch2jax._calling.static_values import are_equal
from torch2jax._objects import kinds, structure
from torch2jax._objects.kinds import ITEMS, Contents
from torch2jax._objects.structure import Structure
from torch2jax._torch import signals, torch_private

Children = list[tuple[Hashable, object]]  # Each with the key that names it in a path.

# The attribute in which a rebuilt container keeps `Notes`.
NOTES = "_torch2jax_notes"

_ARRAYS = jax.Array | np.ndarray | np.generic | torch.Tensor


class Layout(Hashable, Protocol):
    """JAX compares layouts to compare structures."""

    def build(self, children: Sequence[object]) -> object: ...


# Mappings and dataclasses


def fields(value: object) -> dict[str, object]:
    """The contents of a mapping or a dataclass; nothing for any other value."""
    # A field may be called `keys` or `items`, so neither method can be taken from the instance.
    if isinstance(value, dict) and dataclasses.is_dataclass(value):
        return {name: dict.__getitem__(value, name) for name in value}
    if isinstance(value, Mapping):
        return {name: value[name] for name in type(value).keys(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {}


def other_attributes(value: object) -> dict[str, object]:
    """What a mapping or a dataclass holds besides its `fields`, as `__post_init__` may set."""
    kind = kinds.kind_of(value)
    if kind is None or not kinds.is_plain_class(type(value)):
        return {}
    held = {
        name: parts[0] for name, parts in kind.read(value).items() if name not in (ITEMS, NOTES)
    }
    own = fields(value)
    if isinstance(value, Mapping) and not isinstance(value, dict):
        # It keeps its items in one of its attributes.
        is_store = lambda part: isinstance(part, dict) and part.keys() == own.keys()  # noqa: E731
        return {name: part for name, part in held.items() if not is_store(part)}
    return {name: part for name, part in held.items() if name not in own or own[name] is not part}


class FieldLayout(NamedTuple):
    kind: type
    names: tuple[str, ...]
    attributes: tuple[str, ...] = ()  # These follow the fields among the children.
    # For a dict or a `UserDict` that is rebuilt without its constructor: the items that are its
    # attributes too, and whether it is its own table of attributes.
    mirrored: tuple[str, ...] | None = None
    is_own_table: bool = False

    def build(self, children: Sequence[object]) -> object:
        named = dict(zip(self.names, children, strict=False))
        others = dict(zip(self.attributes, children[len(named) :], strict=True))
        make: Callable[..., object] = self.kind
        kind = kinds.kind_of_class(self.kind)
        if not issubclass(self.kind, Mapping):
            rebuilt, others = object.__new__(self.kind), named | others
        elif dataclasses.is_dataclass(make):
            rebuilt = make(**named)
        elif kind and self.mirrored is not None:
            # Its constructor may want other arguments, from which it has made those attributes.
            rebuilt = kind.blank(self.kind, {}, lambda part: part)
            is_dict = isinstance(rebuilt, dict)
            kind.fill(rebuilt, {ITEMS: sum(named.items(), ())} if is_dict else {"data": (named,)})
            others |= {name: named[name] for name in self.mirrored}
            if self.is_own_table:
                object.__setattr__(rebuilt, "__dict__", rebuilt)
        else:
            rebuilt = make(named)
        for name, value in others.items():
            if kind:
                kind.fill(rebuilt, {name: (value,)})
            else:
                object.__setattr__(rebuilt, name, value)
        return rebuilt


def by_fields(container: object, with_attributes: bool = False) -> tuple[Children, Layout]:
    named, others = fields(container), other_attributes(container) if with_attributes else {}
    children: Children = [(jax.tree_util.DictKey(name), value) for name, value in named.items()]
    children += [(jax.tree_util.GetAttrKey(name), value) for name, value in others.items()]
    layout = FieldLayout(type(container), tuple(named), tuple(others))
    is_table = isinstance(container, dict | collections.UserDict)
    if with_attributes and is_table and kinds.is_plain_class(type(container)):
        own = kinds.attributes(container) if type(container).__dictoffset__ else {}
        mirrored = tuple(name for name in named if name in own and own[name] is named[name])
        layout = layout._replace(mirrored=mirrored, is_own_table=own is container)
    return children, layout


# Classes in torch's registry


@dataclasses.dataclass(frozen=True, eq=False)
class TorchLayout:
    """Some containers are batches: their `batch_size` is how the shapes of all their leaves begin.

    `vmap` and `scan` add and remove leading axes, and expect the structure to stay the same. So a
    batch's structure has its `feature_axes`, the number of its first leaf's axes that follow the
    batch's, and its size is read off the leaves when it is built.
    """

    kind: type
    context: Any
    feature_axes: int | None = None

    def __hash__(self) -> int:
        return hash(self.kind)

    def __eq__(self, other: object) -> bool:
        return type(other) is TorchLayout and are_equal(self._compared(), other._compared())

    def _compared(self) -> tuple[object, ...]:
        if self.feature_axes is None or type(self.context) is not dict:
            return self.kind, self.feature_axes, self.context
        return self.kind, self.feature_axes, self.context | {"batch_size": None}

    def build(self, children: Sequence[object]) -> object:
        leaves = _leaves(children)
        if all(isinstance(leaf, _ARRAYS) for leaf in leaves):
            return self._unflatten(children, leaves)
        with signals.suppress_errors():
            if type(rebuilt := self._unflatten(children, leaves)) is self.kind:
                return rebuilt
        # JAX fills containers with axes, `None` and bare objects, which the class need not accept.
        # It only flattens those again, so an empty instance that remembers them will do.
        blank: object = object.__new__(self.kind)
        kinds.attributes(blank)[NOTES] = self, children
        return blank

    def _unflatten(self, children: Sequence[object], leaves: Sequence[Any]) -> object:
        # A class may write to its context while it is rebuilt.
        context = dict(self.context) if type(self.context) is dict else self.context
        rebuilt = torch_private.PYTREE_NODES[self.kind].unflatten_fn(children, context)
        if self.feature_axes is None or not leaves:
            return rebuilt
        with signals.suppress_errors():  # The leaves have no shapes, or none that begin alike.
            shape = leaves[0].shape
            size = tuple(shape[: max(len(shape) - self.feature_axes, 0)])
            if rebuilt.batch_size != size:
                rebuilt.batch_size = size
        if _feature_axes(rebuilt, children) != self.feature_axes:
            kinds.attributes(rebuilt)[NOTES] = self, None
        return rebuilt


def _leaves(children: Sequence[object]) -> list[Any]:
    return jax.tree.leaves(children, is_leaf=lambda child: child is None)


def by_torchs_registry(container: object) -> tuple[Children, Layout]:
    kind = type(container)
    noted, values = (kind.__dictoffset__ and kinds.attributes(container).get(NOTES)) or (None, None)
    layout: Any = noted
    if values is None:
        values, context = _flatten_with_arrays(container)
        axes = noted.feature_axes if noted else _feature_axes(container, values)
        is_batch = axes is not None and type(context) is dict
        if is_batch and isinstance(container, Mapping) and not _leaves(values):
            # No leaf tells the size of an empty batch, so that is part of its structure.
            context, axes = context | {"size": container.batch_size}, None  # type: ignore[attr-defined]
        layout = TorchLayout(kind, context, axes)
    return [(jax.tree_util.SequenceKey(i), value) for i, value in enumerate(values)], layout


def _flatten_with_arrays(container: Any) -> tuple[list[object], Any]:
    """Torch's way to flatten it, but a JAX array that was assigned to one of its keys is a child.

    A mapping of tensors may file anything else as static. So a copy that has tensors in the arrays'
    places is flattened instead.
    """
    node = torch_private.PYTREE_NODES[type(container)]
    values, context = node.flatten_fn(container)
    if not isinstance(container, MutableMapping) or all(isinstance(v, _ARRAYS) for v in values):
        return values, context
    children = set(map(id, values))
    hidden = {
        key: value
        for key, value in fields(container).items()
        if isinstance(value, jax.Array) and id(value) not in children
    }
    if not hidden:
        return values, context
    copy = node.unflatten_fn(values, context)
    for key, array in hidden.items():
        copy[key] = torch.empty((), device="cpu").expand(array.shape)
    arrays = {id(copy[key]): array for key, array in hidden.items()}
    values, context = node.flatten_fn(copy)
    return [arrays.get(id(value), value) for value in values], context


def _feature_axes(container: Any, children: Sequence[object]) -> int | None:
    if not hasattr(type(container), "batch_size") or type(container.batch_size) is not torch.Size:
        return None
    leaves = _leaves(children)
    if not leaves:
        return 0
    shape = getattr(leaves[0], "shape", None)
    return None if shape is None else len(shape) - len(container.batch_size)


# Registered classes, taken apart by their attributes


@dataclasses.dataclass(frozen=True)
class Place:
    """Where in a container a leaf is, such as `.layers[0].keys`."""

    path: str
    # For a counter, which torch's side holds as a Python number: a value that it has had. That
    # stands in for it while tracing, where zero would contradict the shapes of its neighbours.
    number: int | float | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        return self.path

    __repr__ = __str__


@dataclasses.dataclass(frozen=True, repr=False)
class Constant:
    value: object = dataclasses.field(compare=False)
    token: Hashable

    def __repr__(self) -> str:
        return repr(self.value)


class Part(NamedTuple):
    """One object inside a container. An int among its entries is the index of another part."""

    kind: type
    entries: tuple[tuple[str, tuple[Place | Constant | int, ...]], ...]


class Notes(NamedTuple):
    """What a rebuilt container must remember, so that it flattens as the original did."""

    # JAX fills containers with axes, flags and `None` too, which would pass for static values.
    places: dict[str, Place]
    # The static numbers that torch's side was given, by path. One that it changes is a counter,
    # and becomes a leaf: were it static, no two steps of a loop would have the same structure.
    numbers: dict[str, object]


@dataclasses.dataclass(frozen=True)
class AttributeLayout:
    parts: tuple[Part, ...]
    places: tuple[Place, ...] = dataclasses.field(compare=False, repr=False)
    numbers: dict[str, object] = dataclasses.field(compare=False, repr=False)

    def __repr__(self) -> str:
        return "; ".join(f"{part.kind.__name__} {dict(part.entries)}" for part in self.parts)

    def build(self, children: Sequence[object]) -> object:
        leaves = {
            place: leaf if place.number is None else _as_number(leaf)
            for place, leaf in zip(self.places, children, strict=True)
        }
        built: dict[int, object] = {}
        resolve = functools.partial(self._resolve, leaves, built)
        for index, part in reversed(list(enumerate(self.parts))):
            held = {name: tuple(map(resolve, entries)) for name, entries in part.entries}
            _kind(part.kind).fill(resolve(index), held)

        places = {
            place.path: place
            for place, leaf in leaves.items()
            if place.number is not None or not _is_leaf(leaf)
        }
        for_torch = all(isinstance(leaf, torch.Tensor) for leaf in children)
        notes = Notes(places, self.numbers if for_torch else {})
        if any(notes) and type(built[0]).__dictoffset__:
            kinds.attributes(built[0])[NOTES] = notes
        return built[0]

    def _resolve(self, leaves: dict[Place, object], built: dict[int, object], entry: Any) -> object:
        """A recursive closure would be a cycle, and keep the leaves until the next collection."""
        if not isinstance(entry, int):
            return leaves[entry] if isinstance(entry, Place) else entry.value
        if entry not in built:
            cls, entries = self.parts[entry]
            resolve = functools.partial(self._resolve, leaves, built)
            built[entry] = _kind(cls).blank(cls, dict(entries), resolve)
        return built[entry]


def _kind(cls: type) -> kinds.Kind:
    kind = kinds.kind_of_class(cls)
    assert kind is not None
    return kind


def _as_number(leaf: object) -> object:
    return leaf.item() if isinstance(leaf, torch.Tensor) and not leaf.dim() else leaf


def _is_leaf(value: object) -> bool:
    """An array of any kind, a description of one, or the bare object that JAX uses for one."""
    arrays = _ARRAYS | jax.ShapeDtypeStruct
    return isinstance(value, arrays) or type(value) is object or sparse.is_jax_format(type(value))


def _data(value: object, held: Contents) -> Contents | None:
    """By name, since the order in which attributes were first set is no part of a structure."""
    if not kinds.is_plain_class(type(value)) or kinds.is_a(value, torch.nn.Module):
        return None
    return {name: held[name] for name in sorted(held) if name != NOTES}


def by_attributes(container: object) -> tuple[Children, Layout]:
    has_table = type(container).__dictoffset__
    notes = (has_table and kinds.attributes(container).get(NOTES)) or Notes({}, {})
    nodes = Structure([container], _data).nodes
    children: dict[Place, object] = {}
    numbers: dict[str, object] = {}
    pending, indices = [(container, "")], {id(container): 0}

    def entry_for(value: object, path: str) -> Place | Constant | int:
        number = value if type(value) is int or type(value) is float else None
        if number is not None and repr(notes.numbers.get(path, number)) != repr(number):
            place = Place(path, number)
        elif path in notes.places:
            place = notes.places[path]
            place = place if None in (number, place.number) else Place(path, number)
        elif _is_leaf(value):
            place = Place(path)
        elif id(value) in nodes or (type(value) is weakref.ref and id(value()) in nodes):
            if id(value) not in indices:
                indices[id(value)] = len(pending)
                pending.append((value, path))
            return indices[id(value)]
        else:
            if number is not None:
                numbers[path] = value
            return Constant(value, kinds.token(value))
        children[place] = value
        return place

    parts = []
    for value, path in pending:
        # A weak reference counts only if it points back into the container, as to a parent.
        held = nodes[id(value)].held if id(value) in nodes else _kind(weakref.ref).read(value)
        entries = []
        for name, members in held.items():
            paths = (path + structure.step(value, name, members, i) for i in range(len(members)))
            entries.append((name, tuple(map(entry_for, members, paths))))
        parts.append(Part(type(value), tuple(entries)))
    return list(children.items()), AttributeLayout(tuple(parts), tuple(children), numbers)
