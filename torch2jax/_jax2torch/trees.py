"""Splits a pytree into its arrays and all else, and puts it together again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

Path = tuple[Any, ...]


class Skeleton(NamedTuple):
    """A pytree without its arrays. It is hashable if its static leaves are."""

    structure: Any
    statics: tuple[tuple[int, Any], ...]  # Each leaf that is no array, after its position.
    # Python holds 1, 1.0 and True to be equal, and 0.0 and -0.0 too. A function may not.
    spellings: tuple[object, ...]
    # Torch has no dtype for keys, so a key is split off as raw data. This is its position and kind.
    keys: tuple[tuple[int, Any], ...]

    def fill(self, arrays: Iterable[Any]) -> Any:
        leaves = list(arrays)
        for position, value in self.statics:
            leaves.insert(position, value)
        for position, impl in self.keys:
            leaves[position] = jax.random.wrap_key_data(leaves[position], impl=impl)
        return self.structure.unflatten(leaves)

    def paths(self) -> dict[int, Path]:
        """The path of the leaf at each position."""
        numbered = self.structure.unflatten(range(self.structure.num_leaves))
        return {position: path for path, position in jax.tree.leaves_with_path(numbered)}

    def array_paths(self) -> list[Path]:
        statics = dict(self.statics)
        return [path for position, path in self.paths().items() if position not in statics]


def split(tree: Any, *others: type) -> tuple[list[Any], Skeleton]:
    """The arrays of JAX and NumPy and the instances of `others`, and what is left."""
    leaves, structure = jax.tree.flatten(tree)
    arrays, statics, spellings, keys = [], [], [], []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, (*others, np.ndarray)):
            arrays.append(leaf)
        elif not isinstance(leaf, jax.Array):
            statics.append((position, leaf))
            is_inexact = isinstance(leaf, float | complex | np.inexact)
            spellings.append(repr(leaf) if is_inexact else type(leaf))
        elif jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            arrays.append(jax.random.key_data(leaf))
            keys.append((position, jax.random.key_impl(leaf)))
        else:
            arrays.append(leaf)
    return arrays, Skeleton(structure, tuple(statics), tuple(spellings), tuple(keys))
