"""Classes of other libraries as JAX pytrees: those that are registered here, or with torch."""

import dataclasses
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
import torch

from torch2jax._torch import torch_private
from torch2jax._tracing import objects, sparse
from torch2jax._tracing.objects import ITEMS

T = TypeVar("T", bound=type)
Children = list[tuple[Hashable, object]]  # Each with the key that names it in a path.

# Registered without being asked. Most of these caches derive from `Cache`, and a few do not.
_BY_DEFAULT = re.compile(r"transformers\..*\.(\w*Cache|BatchEncoding)")
_DEFAULT_MODULES = ("transformers.cache_utils", "transformers.tokenization_utils_base")

# The attribute in which a rebuilt container keeps its `_Notes`.
_NOTES = "_torch2jax_notes"

_registered: set[type] = set()
_seen_in_torch: set[type] = set()


class Layout(Hashable, Protocol):
    """All of a container but its children. JAX compares layouts to compare structures."""

    def build(self, children: Sequence[object]) -> object: ...


def register_container(cls: T) -> T:
    """Let instances of a class, and of its subclasses, cross between JAX and torch as pytrees.

    The arrays and tensors in an instance's attributes, at any depth, are its leaves, and the rest
    is static. A mapping's leaves are its values. A wrapped function gets a copy that it may change.
    Hugging Face's caches, and classes in torch's own pytree registry, need no call of this.

    Args:
        cls: A class written in Python. One that is a JAX pytree already stays as it is.

    Returns:
        `cls`, so that this works as a decorator.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from torch2jax import register_container, torch2jax

        @register_container
        class Graph:
            def __init__(self, features, name):
                self.features, self.name = features, name

        double = torch2jax(lambda graph: Graph(2 * graph.features, graph.name))
        assert jax.jit(double)(Graph(jnp.ones(3), "path")).features.sum() == 6
        ```
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_container takes a class, not a {type(cls).__name__} instance.")
    if cls.__module__ == "builtins" or not (objects.can_open(cls) or issubclass(cls, Mapping)):
        raise TypeError(
            f"{cls.__name__} cannot be rebuilt from its attributes. Tell torch how to take it "
            "apart instead, with torch.utils._pytree.register_pytree_node."
        )
    _registered.add(cls)
    family: list[type] = [cls]
    for member in family:
        make_pytree(member, _flatten)
        family += type.__subclasses__(member)
    return cls


def register_loaded() -> None:
    """Register what is known so far, since `jax.jit` meets arguments before a wrapper does."""
    for name in _DEFAULT_MODULES:
        for kind in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if isinstance(kind, type) and _is_default(kind) and kind not in _registered:
                register_container(kind)
    for kind in set(torch_private.PYTREE_NODES) - _seen_in_torch:
        if isinstance(kind, type):  # The function `namedtuple` stands for all named tuples.
            adopt(kind)
        _seen_in_torch.add(kind)


@objects.per_class
def _is_default(kind: type) -> bool:
    return bool(_BY_DEFAULT.fullmatch(f"{kind.__module__}.{kind.__name__}"))


def _is_registered(kind: type) -> bool:
    return any(base in _registered or _is_default(base) for base in kind.__mro__)


def known_to_torch(kind: type) -> bool:
    return kind in torch_private.PYTREE_NODES


def adopt(kind: type) -> bool:
    """Make a class a JAX pytree if it is a container that JAX does not know. Say if it was."""
    is_container = _is_registered(kind) or (known_to_torch(kind) and _keeps_its_class(kind))
    return is_container and make_pytree(kind, _flatten)


def _keeps_its_class(kind: type) -> bool:
    """Results that are mappings or dataclasses become records, and Python's types are not ours."""
    if issubclass(kind, Mapping) or dataclasses.is_dataclass(kind):
        return False
    package = kind.__module__.partition(".")[0]
    return package == "__main__" or package not in {"torch", *sys.stdlib_module_names}


def make_pytree(kind: type, flatten: Callable[[Any], tuple[Children, Layout]]) -> bool:
    """Register a class with JAX, unless it is a pytree already."""
    try:
        jax.tree_util.register_pytree_with_keys(kind, flatten, _unflatten)
    except ValueError:
        return False
    return True


def _flatten(container: object) -> tuple[Children, Layout]:
    if not _is_registered(type(container)):
        return flatten_as_torch_does(container)
    if isinstance(container, Mapping) and not dataclasses.is_dataclass(container):
        return flatten_fields(container)
    return _flatten_attributes(container)


def _unflatten(layout: Layout, children: Iterable[object]) -> object:
    return layout.build(list(children))


# Mappings and dataclasses


def fields(value: object) -> dict[str, object]:
    """The contents of a mapping or a dataclass; nothing for any other value."""
    # A field may be called `keys` or `items`, so neither method can be used.
    if isinstance(value, dict) and dataclasses.is_dataclass(value):
        return {name: dict.__getitem__(value, name) for name in value}
    if isinstance(value, Mapping):
        return {name: value[name] for name in value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {}


class _FieldLayout(NamedTuple):
    kind: type
    names: tuple[str, ...]

    def build(self, children: Sequence[object]) -> object:
        named = dict(zip(self.names, children, strict=True))
        if issubclass(self.kind, Mapping):
            make: Callable[..., object] = self.kind
            return make(**named) if dataclasses.is_dataclass(make) else make(named)
        rebuilt: object = object.__new__(self.kind)
        for name, value in named.items():
            object.__setattr__(rebuilt, name, value)
        return rebuilt


def flatten_fields(container: object) -> tuple[Children, Layout]:
    named = fields(container)
    children: Children = [(jax.tree_util.DictKey(name), value) for name, value in named.items()]
    return children, _FieldLayout(type(container), tuple(named))


# Classes in torch's registry


@dataclasses.dataclass(frozen=True)
class _TorchLayout:
    kind: type
    context: object = dataclasses.field(hash=False)  # Often a list.

    def build(self, children: Sequence[object]) -> object:
        return torch_private.PYTREE_NODES[self.kind].unflatten_fn(children, self.context)


def flatten_as_torch_does(container: object) -> tuple[Children, Layout]:
    values, context = torch_private.PYTREE_NODES[type(container)].flatten_fn(container)
    children: Children = [(jax.tree_util.SequenceKey(i), value) for i, value in enumerate(values)]
    return children, _TorchLayout(type(container), context)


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
class _Constant:
    value: object = dataclasses.field(compare=False)
    token: Hashable

    def __repr__(self) -> str:
        return repr(self.value)


class _Part(NamedTuple):
    """One object inside a container. An int among its entries is the index of another part."""

    kind: type
    entries: tuple[tuple[str, tuple[Place | _Constant | int, ...]], ...]


class _Notes(NamedTuple):
    """What a rebuilt container must remember, so that it flattens as the original did."""

    # JAX fills containers with axes, flags and `None` too, which would pass for static values.
    places: dict[str, Place]
    # The static numbers that torch's side was given, by path. One that it changes is a counter,
    # and becomes a leaf: were it static, no two steps of a loop would have the same structure.
    numbers: dict[str, object]


@dataclasses.dataclass(frozen=True)
class _AttributeLayout:
    parts: tuple[_Part, ...]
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

        def resolve(entry: Place | _Constant | int) -> object:
            if not isinstance(entry, int):
                return leaves[entry] if isinstance(entry, Place) else entry.value
            if entry not in built:
                kind, entries = self.parts[entry]
                members = dict(entries)[ITEMS] if objects.is_immutable(kind) else ()
                built[entry] = objects.blank(kind, tuple(map(resolve, members)))
            return built[entry]

        for index, part in reversed(list(enumerate(self.parts))):
            held = {name: tuple(map(resolve, entries)) for name, entries in part.entries}
            objects.fill(resolve(index), held)

        places = {
            place.path: place
            for place, leaf in leaves.items()
            if place.number is not None or not _is_leaf(leaf)
        }
        for_torch = all(isinstance(leaf, torch.Tensor) for leaf in children)
        notes = _Notes(places, self.numbers if for_torch else {})
        if any(notes) and hasattr(built[0], "__dict__"):
            objects.fill(built[0], {_NOTES: (notes,)})
        return built[0]


def _as_number(leaf: object) -> object:
    return leaf.item() if isinstance(leaf, torch.Tensor) and not leaf.dim() else leaf


def _is_leaf(value: object) -> bool:
    """An array of any kind, a description of one, or the bare object that JAX uses for one."""
    arrays = jax.Array | np.ndarray | np.generic | torch.Tensor | jax.ShapeDtypeStruct
    return isinstance(value, arrays) or type(value) is object or sparse.is_jax_format(type(value))


def _flatten_attributes(container: object) -> tuple[Children, Layout]:
    notes = getattr(container, "__dict__", {}).get(_NOTES) or _Notes({}, {})
    children: dict[Place, object] = {}
    numbers: dict[str, object] = {}
    pending = [(container, "")]
    indices = {id(container): 0}

    def entry_for(value: object, path: str) -> Place | _Constant | int:
        number = value if type(value) is int or type(value) is float else None
        if number is not None and repr(notes.numbers.get(path, number)) != repr(number):
            place = Place(path, number)
        elif path in notes.places:
            place = notes.places[path]
            place = place if None in (number, place.number) else Place(path, number)
        elif _is_leaf(value):
            place = Place(path)
        elif objects.can_open(type(value)) and not isinstance(value, torch.nn.Module):
            if id(value) not in indices:
                indices[id(value)] = len(pending)
                pending.append((value, path))
            return indices[id(value)]
        else:
            if number is not None:
                numbers[path] = value
            return _Constant(value, objects.token(value))
        children[place] = value
        return place

    parts = []
    for value, path in pending:
        held = objects.contents(value)
        held.pop(_NOTES, None)
        entries = []
        # By name, since the order in which attributes were first set is no part of a structure.
        for name in sorted(held):
            steps = _steps(value, name, held[name])
            pairs = zip(held[name], steps, strict=True)
            entries.append((name, tuple(entry_for(part, path + step) for part, step in pairs)))
        parts.append(_Part(type(value), tuple(entries)))
    return list(children.items()), _AttributeLayout(tuple(parts), tuple(children), numbers)


def _steps(holder: object, name: str, parts: tuple[object, ...]) -> list[str]:
    """What each of these parts adds to the path of its holder. No two are the same."""
    if name != ITEMS:
        return [f".{name}"]
    if not isinstance(holder, dict):
        return [f"[{index}]" for index in range(len(parts))]
    steps = []
    for index, key in enumerate(parts[::2]):
        is_plain = type(key) in objects.ATOMS
        steps += [f".keys()[{index}]", f"[{key!r}]" if is_plain else f".values()[{index}]"]
    return steps
