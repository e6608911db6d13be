"""Makes pytrees of the arguments and results that JAX would take for single leaves."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MappingView, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from torch.nn.utils.rnn import PackedSequence

from torch2jax._calling import containers, layouts, numbers, records, sparse, special_arrays
from torch2jax._calling.records import Record, StaticStr, named_tuple
from torch2jax._calling.static_values import StaticValue
from torch2jax._objects import kinds, structure
from torch2jax._objects.kinds import Contents
from torch2jax._objects.structure import Structure

T = TypeVar("T")

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, torch.Tensor)
_ARRAY_CLASSES = (*ARRAY_TYPES, jax.core.Tracer)  # Only its instances are `jax.Array`s.


@dataclasses.dataclass
class Static:
    """Makes one static leaf of a collection without arrays, which may be long or hold itself."""

    value: object


@dataclasses.dataclass(eq=False)
class Opened:
    """A mapping, a dataclass or a special array, taken apart. Unflattening rebuilds its class."""

    container: Any
    children: layouts.Children
    layout: layouts.Layout


class _Unboxing(NamedTuple):
    layout: layouts.Layout

    def build(self, children: Sequence[object]) -> object:
        return self.layout.build([c.value if type(c) is Static else c for c in children])


containers.make_pytree(Opened, lambda opened: (opened.children, opened.layout))


def _opened_field(value: object, container: object) -> object:
    if value is container:
        return Static(value)
    if type(value) in (list, tuple, dict) and not hides_arrays(value):
        return Static(value)
    return open_arguments(value)


def _as_arguments(value: object, held: Contents) -> Contents | None:
    """Only through what a call takes apart. Any other object is static, with all that it holds."""
    kind = type(value)
    is_open = issubclass(kind, Mapping) or dataclasses.is_dataclass(kind)
    return (
        structure.replaceable(value, held) if is_open or jax.tree_util.is_tree_node(kind) else None
    )


def hides_arrays(leaf: object) -> bool:
    """Whether it is a mapping or a dataclass with arrays inside, or a new container."""
    if type(leaf) is Static:
        return False
    recorded = Structure([leaf], _as_arguments)
    for kind in {*map(type, recorded.values())}:
        if (
            issubclass(kind, (*_ARRAY_CLASSES, Opened))
            or sparse.is_jax_format(kind)
            or containers.adopt(kind)
        ):
            return True
    # Such as a `MappingProxyType`, which shows its values only by its own methods.
    closed = [value for value in recorded.closed.values() if kinds.is_a(value, Mapping)]
    return any(hides_arrays(list(layouts.fields(mapping).values())) for mapping in closed)


def open_arguments(tree: T) -> T:
    return jax.tree.map(_open_argument, tree, is_leaf=lambda node: type(node) is Opened)


def _open_argument(leaf: object) -> object:
    if parts := special_arrays.take_apart(leaf):
        return Opened(leaf, [(key, _open_argument(part)) for key, part in parts[0]], parts[1])
    if isinstance(leaf, (*ARRAY_TYPES, Opened)):
        return leaf
    containers.adopt(type(leaf))
    if jax.tree_util.is_tree_node(type(leaf)):
        return open_arguments(leaf)
    if not hides_arrays(leaf):
        return leaf
    children, layout = layouts.by_fields(leaf, with_attributes=True)
    children = [(key, _opened_field(child, leaf)) for key, child in children]
    return Opened(leaf, children, _Unboxing(layout))


def open_results(value: Any) -> object:
    """A result as a pytree whose leaves are its tensors and numbers. All else is its structure."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if parts := special_arrays.returned_key(value):
            return Opened(value, *parts)
        tensor = special_arrays.without_class(value)
        return sparse.to_parts(tensor) if sparse.is_torch_format(tensor) else tensor
    if kind in (list, tuple):
        return records.sequence(kind, [open_results(child) for child in value])
    if kind in (dict, OrderedDict):
        opened = kind((key, open_results(child)) for key, child in value.items())
        return Record(opened.items()) if StaticValue in map(type, opened.values()) else opened
    if kind is str:
        return StaticStr(value)
    if kind in (StaticValue, Opened):
        return value
    if isinstance(value, PackedSequence):  # Its constructor takes tensors only.
        return named_tuple("PackedSequence", value._fields, value)
    if kind.__module__ == "torch.return_types":
        return named_tuple(kind.__name__, kind.__match_args__, map(open_results, value))
    if kind is torch.Size:
        return tuple(value)
    containers.adopt(kind)
    if jax.tree_util.is_tree_node(kind):
        return jax.tree.map(open_results, value, is_leaf=lambda child: child is not value)
    if fields := layouts.fields(value):
        declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        absent = tuple(field.name for field in declared if field.name not in fields)
        lends_members = containers.known_to_torch(kind) or (declared and _has_properties(kind))
        items = [(name, open_results(child)) for name, child in fields.items()]
        return Record(items, absent, kind if lends_members else None)
    if containers.known_to_torch(kind):  # Such as a deque, which is not ours to register with JAX.
        return open_results([child for _, child in layouts.by_torchs_registry(value)[0]])
    if parts := special_arrays.take_apart(value):  # A key in `output_shapes`.
        return Opened(value, *parts)
    return StaticValue(value) if is_static(value) else value


def is_static(leaf: object) -> bool:
    """Whether a leaf of a result is neither data nor a holder of any."""
    if isinstance(leaf, numbers.Number | Iterator | MappingView):
        return False
    is_array = (
        hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type | str)
    )
    return not (is_array or Structure([leaf]).arrays())


@kinds.per_class
def _has_properties(kind: type) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(isinstance(member, property) for member in members)


def plain(tree: object) -> object:
    """The same tree in lists and dicts only, for comparing structures."""
    if isinstance(tree, list | tuple):
        return [plain(child) for child in tree]
    if isinstance(tree, Mapping):
        return {key: plain(child) for key, child in layouts.fields(tree).items()}
    is_leaf = not jax.tree_util.is_tree_node(type(tree))
    return StaticValue(tree) if is_leaf and is_static(tree) else tree


def outline(structure: PyTreeDef) -> str:
    return str(structure).removeprefix("PyTreeDef(").removesuffix(")").replace("*", "tensor")
