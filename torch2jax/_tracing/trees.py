"""Containers that torch code uses and JAX does not know, as pytrees."""

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, torch.Tensor)


@jax.tree_util.register_pytree_with_keys_class
class Record(dict[str, Any]):
    """A result with named fields, such as a `ModelOutput`: read by key, attribute or position."""

    def __init__(self, items: Any = (), absent: tuple[str, ...] = ()) -> None:
        super().__init__(items)
        self._absent = absent

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in self.__dict__.get("_absent", ()):
            return None
        raise AttributeError(f"the result has no field {name!r}, only {list(self)}")

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return self.to_tuple()[key]
        raise KeyError(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(key), value) for key, value in self.items()]
        return children, (tuple(self), self._absent)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> "Record":
        return cls(zip(static[0], children, strict=True), static[1])


@jax.tree_util.register_pytree_with_keys_class
class _Opened:
    """A mapping or dataclass among the arguments. Unflattening rebuilds the original type."""

    def __init__(self, container: Any) -> None:
        self.kind = type(container)
        self.fields = {key: open_arguments(value) for key, value in _fields(container).items()}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(key), value) for key, value in self.fields.items()]
        return children, (self.kind, tuple(self.fields))

    @staticmethod
    def tree_unflatten(static: Any, children: Iterable[Any]) -> Any:
        kind, fields = static[0], dict(zip(static[1], children, strict=True))
        if not dataclasses.is_dataclass(kind):
            return kind(fields)
        if issubclass(kind, Mapping):  # type: ignore[arg-type]
            return kind(**fields)  # type: ignore[operator]
        rebuilt = object.__new__(kind)  # type: ignore[arg-type]
        for name, value in fields.items():
            object.__setattr__(rebuilt, name, value)
        return rebuilt


def _fields(value: Any) -> dict[Any, Any]:
    """The contents of a mapping or a dataclass; nothing for any other value."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def hides_arrays(leaf: Any) -> bool:
    inside = jax.tree.leaves(list(_fields(leaf).values()))
    return any(isinstance(value, ARRAY_TYPES) or hides_arrays(value) for value in inside)


def open_arguments(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: _Opened(leaf) if hides_arrays(leaf) else leaf, tree)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> Any:
        return _make_named_tuple, (name, fields, tuple(self))

    base = collections.namedtuple(name, fields)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})


def _make_named_tuple(name: str, fields: tuple[str, ...], values: Iterable[Any]) -> Any:
    return _named_tuple(name, fields)(*values)


def _open_result(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, PackedSequence):  # Its constructor takes tensors only.
        return _make_named_tuple("PackedSequence", leaf._fields, leaf)
    if type(leaf).__module__ == "torch.return_types":
        values = map(open_results, leaf)
        return _make_named_tuple(type(leaf).__name__, type(leaf).__match_args__, values)
    if fields := _fields(leaf):
        declared = dataclasses.fields(leaf) if dataclasses.is_dataclass(leaf) else ()
        absent = tuple(field.name for field in declared if field.name not in fields)
        return Record({key: open_results(value) for key, value in fields.items()}, absent)
    return leaf


def open_results(tree: Any) -> Any:
    return jax.tree.map(_open_result, tree, is_leaf=lambda node: isinstance(node, PackedSequence))


def plain(tree: Any) -> Any:
    """The same tree in lists and dicts only, for comparing structures."""
    if isinstance(tree, list | tuple):
        return [plain(child) for child in tree]
    if isinstance(tree, Mapping):
        return {key: plain(child) for key, child in tree.items()}
    return tree


def outline(structure: Any) -> str:
    return str(structure).removeprefix("PyTreeDef(").removesuffix(")").replace("*", "tensor")


def register_tokenizer_output() -> None:
    """Let Hugging Face's `BatchEncoding` be an argument of `jax.jit`, if it is in use."""
    kind = getattr(sys.modules.get("transformers.tokenization_utils_base"), "BatchEncoding", None)
    if kind is not None:
        with contextlib.suppress(ValueError):  # Already registered.
            jax.tree_util.register_pytree_with_keys(
                kind, lambda batch: _Opened(batch).tree_flatten_with_keys(), _Opened.tree_unflatten
            )
