"""A call's arguments, and the examples for them, as flat operands and a key."""

import dataclasses
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from jax.tree_util import KeyPath, PyTreeDef

from torch2jax import _dtypes
from torch2jax._calling import special_arrays, trees
from torch2jax._calling.static_values import StaticValue
from torch2jax._calling.target import Target
from torch2jax._jax import convert, jax_private
from torch2jax._objects import kinds
from torch2jax._tracing.probe import Sample

Operand = jax.Array | np.ndarray
Mesh = jax.sharding.Mesh | jax.sharding.AbstractMesh
Arguments = tuple[Sequence[object], Mapping[str, object]]


class Call(NamedTuple):
    """One call's arguments, flattened."""

    arguments: Arguments
    structure: PyTreeDef  # Of `arguments`.
    leaves: list[object]
    operands: list[Operand]  # The weights, the array leaves, and the key if there is one.
    seeded: bool
    key: Hashable  # Equal for calls that one program serves, as far as `mutable` allows.
    mutable: list[object]  # The static leaves whose contents count too.
    mesh: Mesh | None = None  # Set where `out_specs` has split the operands into shards.


def flatten_call(
    weights: Sequence[Operand], args: Sequence[object], kwargs: Mapping[str, object], rng: object
) -> Call:
    arguments = (args, kwargs)
    structure: PyTreeDef
    leaves, structure = jax.tree_util.tree_flatten(arguments)
    operands, mutable = list(weights), []
    # The static parts of a user's pytree may hold tensors, which JAX cannot compare.
    is_flat = structure.num_nodes == len(leaves) + 3
    key: list[Hashable] = [structure if is_flat else StaticValue(structure)]
    key += jax_private.x64_flag.value, rng is None
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype):
            operands.append(leaf)
        elif isinstance(leaf, trees.ARRAY_TYPES):
            if _is_special(leaf, arguments):
                return flatten_call(weights, *_opened(arguments), rng)
            operands.append(
                leaf if isinstance(leaf, jax.Array) else as_operand(leaf, "an argument")
            )
        elif type(leaf) in kinds.ATOMS or type(leaf) is float:
            key.append((position, kinds.token(leaf)))
        elif trees.hides_arrays(leaf):
            return flatten_call(weights, *_opened(arguments), rng)
        elif kinds.kind_of(leaf) and not isinstance(leaf, type):
            key.append(position)
            mutable.append(leaf)
        else:
            key.append((position, kinds.token(leaf)))
    if rng is not None:
        operands.append(_key_data(rng))
    key += [(operand.shape, operand.dtype) for operand in operands]
    # Half the time of calling `Call`, whose `__new__` is written in Python.
    fields = (arguments, structure, leaves, operands, rng is not None, tuple(key), mutable, None)
    return tuple.__new__(Call, fields)


def _is_special(leaf: object, arguments: Arguments) -> bool:
    """Whether an array among the leaves must yet be taken apart."""
    if special_arrays.is_key(leaf):
        return not any(leaf is argument for argument in (*arguments[0], *arguments[1].values()))
    if not special_arrays.is_subclass(leaf) or leaf.layout != torch.strided:  # type: ignore[attr-defined]
        return False
    if special_arrays.take_apart(leaf) is None:
        raise TypeError(
            f"an argument is a {type(leaf).__name__}, a tensor subclass that has no memory of its "
            "own and no __tensor_flatten__, so JAX cannot carry it. Pass the plain tensors in it, "
            "or let the function capture it."
        )
    return True


def _opened(arguments: Arguments) -> Arguments:
    """A key that is an argument by itself stays, to be refused: it was probably meant as `rng=`."""

    def opened(argument: object) -> object:
        return argument if special_arrays.is_key(argument) else trees.open_arguments(argument)

    args, kwargs = arguments
    return tuple(map(opened, args)), {name: opened(value) for name, value in kwargs.items()}


def as_operand(array: Operand | np.generic | torch.Tensor, what: str) -> Operand:
    """A tensor or NumPy array in a form that JAX takes, with no integer cut short."""
    if isinstance(array, torch.Tensor):
        return convert.copy_to_jax(array, what)
    array = np.asarray(array)
    wide = _dtypes.to_torch(array.dtype, what)
    narrow = _dtypes.canonical(wide, jax_private.x64_flag.value)
    if narrow == wide:
        return array
    if not _dtypes.is_inexact(wide):
        return convert.copy_to_jax(convert.j2t(array), what)
    return array.astype(_dtypes.TO_JAX[narrow])


def _key_data(rng: object) -> Operand:
    found = type(rng).__name__
    if isinstance(rng, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(rng.dtype, jax.dtypes.prng_key) and not rng.shape:
            return jax.random.key_data(rng)
        if rng.dtype == np.uint32 and rng.ndim == 1:
            return rng
        found = f"{rng.dtype} of shape {rng.shape}"
    raise TypeError(
        f"rng must be one JAX key, such as jax.random.key(0), but got {found}. "
        "For many keys, use jax.vmap."
    )


def _is_subclass_node(node: object) -> bool:
    return type(node) is trees.Opened and type(node.layout) is special_arrays.SubclassLayout


class Examples:
    """The example arguments, found by the parameter that they stand for."""

    def __init__(
        self, target: Target, args: Sequence[object], kwargs: Mapping[str, object] | None
    ) -> None:
        try:
            parameters = list(inspect.signature(target.code).parameters.values())
        except (TypeError, ValueError):  # Built-in functions have no signature.
            parameters = []
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._weight_count, self._by_path = target.weight_count, {}
        opened = _opened((args, kwargs or {}))
        for path, leaf in jax.tree.flatten_with_path(opened)[0]:
            if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
                dtype = _dtypes.to_torch(leaf.dtype, f"the example for {self.name(path)}")
                has_values = isinstance(leaf, trees.ARRAY_TYPES) and not (
                    isinstance(leaf, jax.core.Tracer) or getattr(leaf, "is_meta", False)
                )
                sample = Sample(tuple(leaf.shape), dtype, leaf if has_values else None)
                self._by_path[self._spelling(path)] = sample
        # The examples that are of a tensor subclass, which no JAX array can be.
        self.subclasses = {
            self._spelling(path): node
            for path, node in jax.tree.flatten_with_path(opened, is_leaf=_is_subclass_node)[0]
            if _is_subclass_node(node)
        }

    def with_classes(self, call: Call) -> Call:
        """The call, with each plain array given the class and the attributes of its example."""

        def with_class(path: KeyPath, leaf: object) -> object:
            example = self.subclasses.get(self._spelling(path))
            if example is None or not isinstance(leaf, trees.ARRAY_TYPES):
                return leaf
            return dataclasses.replace(example, children=[(example.children[0][0], leaf)])

        args, kwargs = jax.tree.map_with_path(with_class, call.arguments, is_leaf=_is_subclass_node)
        rng = call.operands[-1] if call.seeded else None
        return flatten_call(call.operands[: self._weight_count], args, kwargs, rng)

    def _spelling(self, path: KeyPath) -> str:
        _, first, *rest = path
        if hasattr(first, "key"):
            root = first.key
        else:
            root = self._names[first.idx] if first.idx < len(self._names) else f"args[{first.idx}]"
        return f"{root}{jax.tree_util.keystr(tuple(rest))}"

    def name(self, path: KeyPath) -> str:
        spelling = self._spelling(path)
        by_position = f"args{jax.tree_util.keystr(path[1:])}"
        both = path[0].idx == 0 and spelling != by_position
        return f"argument {spelling} ({by_position})" if both else f"argument {spelling}"

    def as_keywords(self) -> dict[str, object]:
        """Keyword examples that mean the same as these. Pickles store them, so spellings last."""
        return {
            spelling: torch.empty(shape, dtype=dtype, device="meta") if value is None else value
            for spelling, (shape, dtype, value, _) in self._by_path.items()
        } | {spelling: node.container for spelling, node in self.subclasses.items()}

    def find(self, path: KeyPath) -> Sample | None:
        return self._by_path.get(self._spelling(path))
