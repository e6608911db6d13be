"""Takes a function's result apart, into the tensors that JAX expects."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from jax.tree_util import PyTreeDef

from torch2jax import _dtypes
from torch2jax._errors import BridgeError
from torch2jax._programs.program import replaced
from torch2jax._programs.user_function import check_crosses, mismatch
from torch2jax._tracing import numbers, objects, sparse, trees

Output = tuple[str, tuple[int, ...], torch.dtype]  # A leaf's name, shape and dtype.

_ONE_LEAF = jax.tree.structure(0)


def describe(result: object, device: torch.device) -> tuple[PyTreeDef, list[Output]]:
    leaves, structure = jax.tree.flatten_with_path(trees.open_results(result))
    outputs: list[Output] = []
    for path, leaf in leaves:
        name = f"output{jax.tree_util.keystr(path)}"
        if not isinstance(leaf, torch.Tensor):
            outputs.append((name, (), numbers.dtype_of(_number(name, leaf), name)))
            continue
        check_crosses(name, leaf, device)
        if leaf.dtype not in _dtypes.TO_JAX:
            raise BridgeError(
                f"{name} has dtype {leaf.dtype}, which JAX lacks. Cast it with .to()."
            )
        outputs.append((name, tuple(map(int, leaf.shape)), leaf.dtype))
    return structure, outputs


def _number(name: str, leaf: object) -> numbers.Number:
    """A leaf that is no tensor must be a number."""
    if isinstance(leaf, numbers.Number):
        return leaf
    kind = type(leaf).__name__
    remedy = "Leave it out, or convert it with torch.as_tensor."
    if objects.can_open(type(leaf)):
        remedy = f"If it holds tensors, call torch2jax.register_container({kind})."
    raise BridgeError(
        f"{name} is of type {kind}, but only tensors and numbers can cross to JAX. {remedy}"
    )


class Expected:
    """The result that tracing found, or that `output_shapes` declares."""

    def __init__(
        self, structure: PyTreeDef, outputs: Sequence[Output], declared: bool, loose: bool
    ) -> None:
        """With `loose`, any structure with the right number of leaves will do."""
        self.structure, self.outputs = structure, outputs
        self.declared, self._loose = declared, loose
        self.one_tensor = structure == _ONE_LEAF
        self.matrices = list(sparse.find(structure))

    def leaves(self, result: object) -> list[torch.Tensor]:
        """One for each output. The caller checks their shapes, dtypes and devices."""
        if self.one_tensor and type(result) is torch.Tensor:
            return [result]
        leaves = self._in_order(result)
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, torch.Tensor):
                name, _, dtype = self.outputs[index]
                leaves[index] = numbers.as_tensor(_number(name, leaf), dtype, name)
        for matrix in self.matrices:
            name, shape, _ = self.outputs[matrix.start + 1]
            room, name = shape[matrix.entry_axis(shape)], name.rpartition("[")[0]
            leaves[matrix.leaves] = sparse.padded(matrix, leaves[matrix.leaves], room, name)
        return leaves

    def _in_order(self, result: object) -> list[Any]:
        structure: PyTreeDef
        found: PyTreeDef
        leaves, structure = jax.tree.flatten(result)
        if structure == self.structure and not self.one_tensor:
            return leaves
        leaves, structure = jax.tree.flatten(trees.open_results(result))
        count = self.structure.num_leaves
        if structure == self.structure or (self._loose and len(leaves) == count):
            return leaves
        if self.declared:
            order, wanted = jax.tree.flatten(trees.plain(self.structure.unflatten(range(count))))
            leaves, found = jax.tree.flatten(trees.plain(structure.unflatten(leaves)))
            if found == wanted:
                return replaced(leaves, tuple(order), leaves)
        outlines = trees.outline(structure), trees.outline(self.structure)
        remedy = "JAX needs a structure that does not depend on values: always return the same one."
        raise mismatch("output", "structure", *outlines, self.declared, remedy)
