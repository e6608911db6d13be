"""Makes pytrees of the arguments and results that JAX would take for single leaves."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from torch.nn.utils.rnn import PackedSequence

from torch2jax._tracing import containers, objects, sparse
from torch2jax._tracing.records import Record, named_tuple

T = TypeVar("T")

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, torch.Tensor)


class _Opened:
    """A mapping or a dataclass among the arguments. Unflattening rebuilds its class."""

    def __init__(self, container: object) -> None:
        children, self.layout = containers.flatten_fields(container)
        self.children = [(key, open_arguments(child)) for key, child in children]


containers.make_pytree(_Opened, lambda opened: (opened.children, opened.layout))


def hides_arrays(leaf: object) -> bool:
    """Whether it is a mapping or a dataclass with arrays inside, or a new container."""
    seen: dict[int, object] = {}  # A configuration may refer to itself.

    def is_repeat(node: object) -> bool:
        known = id(node) in seen
        seen[id(node)] = node
        return known

    pending, opened = [leaf], set()
    for value in pending:
        if isinstance(value, ARRAY_TYPES) or containers.adopt(type(value)):
            return True
        if id(value) not in opened and type(value) not in (list, tuple, dict):
            opened.add(id(value))
            children = list(containers.fields(value).values())
            pending += jax.tree.leaves(children, is_leaf=is_repeat)
    return False


def open_arguments(tree: T) -> T:
    def open_leaf(leaf: object) -> object:
        if isinstance(leaf, ARRAY_TYPES):
            return leaf
        containers.adopt(type(leaf))
        if jax.tree_util.is_tree_node(type(leaf)):
            return open_arguments(leaf)
        return _Opened(leaf) if hides_arrays(leaf) else leaf

    return jax.tree.map(open_leaf, tree)


def open_results(tree: object) -> object:
    return jax.tree.map(_open_result, tree, is_leaf=lambda node: isinstance(node, PackedSequence))


def _open_result(leaf: Any) -> object:
    kind = type(leaf)
    if isinstance(leaf, torch.Tensor):
        return sparse.to_parts(leaf) if sparse.is_torch_format(leaf) else leaf
    if isinstance(leaf, PackedSequence):  # Its constructor takes tensors only.
        return named_tuple("PackedSequence", leaf._fields, leaf)
    if kind.__module__ == "torch.return_types":
        return named_tuple(kind.__name__, kind.__match_args__, map(open_results, leaf))
    if kind is torch.Size:
        return tuple(leaf)
    containers.adopt(kind)
    if jax.tree_util.is_tree_node(kind):
        return open_results(leaf)
    if fields := containers.fields(leaf):
        declared = dataclasses.fields(leaf) if dataclasses.is_dataclass(leaf) else ()
        absent = tuple(field.name for field in declared if field.name not in fields)
        lends_members = containers.known_to_torch(kind) or (declared and _has_properties(kind))
        items = [(name, open_results(value)) for name, value in fields.items()]
        return Record(items, absent, kind if lends_members else None)
    if containers.known_to_torch(kind):  # Such as a deque, which is not ours to register with JAX.
        return [open_results(child) for _, child in containers.flatten_as_torch_does(leaf)[0]]
    return leaf


@objects.per_class
def _has_properties(kind: type) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(isinstance(member, property) for member in members)


def plain(tree: object) -> object:
    """The same tree in lists and dicts only, for comparing structures."""
    if isinstance(tree, list | tuple):
        return [plain(child) for child in tree]
    if isinstance(tree, Mapping):
        return {key: plain(tree[key]) for key in tree}
    return tree


def outline(structure: PyTreeDef) -> str:
    return str(structure).removeprefix("PyTreeDef(").removesuffix(")").replace("*", "tensor")
