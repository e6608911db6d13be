"""A call's arguments, and the examples for them, as flat operands and a key."""

import copy
import dataclasses
import inspect
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch2jax import _dtypes
from torch2jax._jax import jax_private
from torch2jax._tracing import convert, trees
from torch2jax._tracing.calling import Target
from torch2jax._tracing.probe import Sample

_BY_VALUE = (str, int, bool, bytes)


class Call(NamedTuple):
    """One call's arguments, flattened."""

    structure: Any  # Of `(args, kwargs)`.
    leaves: list[Any]
    operands: list[Any]  # The weights, the array leaves, and the key if there is one.
    seeded: bool
    key: tuple[Any, ...]  # Equal for calls that one program serves.
    mesh: Any = None  # Set where `out_specs` has split the operands into shards.


def flatten_call(weights: Sequence[Any], args: Any, kwargs: Any, rng: Any) -> Call:
    leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
    operands = list(weights)
    key: list[Any] = [structure, jax_private.x64_flag.value, rng is None]
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            operands.append(leaf)
        elif isinstance(leaf, trees.ARRAY_TYPES):
            operands.append(as_operand(leaf, "an argument"))
        elif trees.hides_arrays(leaf):
            args, kwargs = trees.open_arguments((args, kwargs))
            return flatten_call(weights, args, kwargs, rng)
        else:
            key.append((position, type(leaf), _static_key(leaf)))
    if rng is not None:
        operands.append(_key_data(rng))
    key += [(operand.shape, operand.dtype) for operand in operands]
    return Call(structure, leaves, operands, rng is not None, tuple(key))


def as_operand(array: Any, what: str) -> Any:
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


def _static_key(leaf: Any) -> Any:
    if type(leaf) in _BY_VALUE:
        return leaf
    if isinstance(leaf, float | complex | slice):  # 0.0 equals -0.0, and NaN equals nothing.
        return repr(leaf)
    try:
        hash(leaf)
    except TypeError:
        if isinstance(leaf, set):
            return frozenset(leaf)
        if _is_record(leaf):
            return tuple((name, type(v), _static_key(v)) for name, v in vars(leaf).items())
        return id(leaf)  # The signature holds the leaf, so its id stays its own.
    return leaf


def _is_record(leaf: Any) -> bool:
    is_plain = isinstance(leaf, types.SimpleNamespace) or dataclasses.is_dataclass(leaf)
    return is_plain and type(leaf).__hash__ is None and hasattr(leaf, "__dict__")


def as_of_now(leaf: Any) -> Any:
    """A static leaf for the signature to hold. One that is keyed by its contents must keep them."""
    return copy.copy(leaf) if isinstance(leaf, set) or _is_record(leaf) else leaf


def _key_data(rng: Any) -> Any:
    dtype = getattr(rng, "dtype", None)
    if isinstance(rng, jax.Array) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if not rng.shape:
            return jax.random.key_data(rng)
    elif isinstance(rng, jax.Array | np.ndarray) and dtype == np.uint32 and rng.ndim == 1:
        return rng
    found = type(rng).__name__ if dtype is None else f"{dtype} of shape {rng.shape}"
    raise TypeError(
        f"rng must be one JAX key, such as jax.random.key(0), but got {found}. "
        "For many keys, use jax.vmap."
    )


class Examples:
    """The example arguments, found by the parameter that they stand for."""

    def __init__(self, target: Target, args: Sequence[Any], kwargs: Any) -> None:
        try:
            parameters = list(inspect.signature(target.code).parameters.values())
        except (TypeError, ValueError):  # Built-in functions have no signature.
            parameters = []
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._by_path = {}
        opened = trees.open_arguments((tuple(args), dict(kwargs or {})))
        for path, leaf in jax.tree.flatten_with_path(opened)[0]:
            if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
                dtype = _dtypes.to_torch(leaf.dtype, f"the example for {self.name(path)}")
                has_values = isinstance(leaf, trees.ARRAY_TYPES) and not (
                    isinstance(leaf, jax.core.Tracer) or getattr(leaf, "is_meta", False)
                )
                sample = Sample(tuple(leaf.shape), dtype, leaf if has_values else None)
                self._by_path[self._spelling(path)] = sample

    def _spelling(self, path: Any) -> str:
        _, first, *rest = path
        if hasattr(first, "key"):
            root = first.key
        else:
            root = self._names[first.idx] if first.idx < len(self._names) else f"args[{first.idx}]"
        return f"{root}{jax.tree_util.keystr(tuple(rest))}"

    def name(self, path: Any) -> str:
        spelling = self._spelling(path)
        by_position = f"args{jax.tree_util.keystr(path[1:])}"
        both = path[0].idx == 0 and spelling != by_position
        return f"argument {spelling} ({by_position})" if both else f"argument {spelling}"

    def as_keywords(self) -> dict[str, object]:
        """Keyword examples that mean the same as these. Pickles store them, so spellings last."""
        return {
            spelling: torch.empty(shape, dtype=dtype, device="meta") if value is None else value
            for spelling, (shape, dtype, value) in self._by_path.items()
        }

    def find(self, path: Any) -> Sample | None:
        return self._by_path.get(self._spelling(path))
