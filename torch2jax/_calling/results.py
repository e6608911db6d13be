"""Takes a function's result apart, into the tensors that JAX expects."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef

from torch2jax import _dtypes
from torch2jax._calling import numbers, sparse, special_arrays, trees
from torch2jax._calling.records import StaticStr
from torch2jax._calling.static_values import StaticValue, are_equal
from torch2jax._errors import BridgeError, OutgrownError
from torch2jax._objects import kinds
from torch2jax._programs.program import replaced

Output = tuple[str, tuple[int, ...], torch.dtype]  # A leaf's name, shape and dtype.

_CPU = torch.device("cpu")
_ONE_LEAF = jax.tree.structure(0)


def describe(result: object, device: torch.device) -> tuple[PyTreeDef, list[Output]]:
    leaves, structure = jax.tree.flatten_with_path(trees.open_results(result))
    if not leaves and (statics := _static_values(structure)):
        name, value = next(iter(statics.items()))
        raise BridgeError(
            f"returns {name} = {value!r}, but no tensor or number. JAX drops a call that computes "
            "no array, so that value would never change. Return an array too, or call it directly."
        )
    outputs: list[Output] = []
    for path, leaf in leaves:
        name = f"output{jax.tree_util.keystr(path)}"
        if isinstance(leaf, np.ndarray):
            outputs.append((name, leaf.shape, _dtypes.to_torch(leaf.dtype, name)))
            continue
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
    if trees.is_static(leaf):
        raise BridgeError(
            f"{name} is of type {kind}, but JAX expects an array there. It needs a structure that "
            "does not depend on values: always return the same one."
        )
    remedy = "Leave it out, or return the tensors in it as a list or a dict."
    if kinds.is_plain_class(type(leaf)):
        remedy = f"It holds tensors, so call torch2jax.register_container({kind})."
    raise BridgeError(f"{name} is of type {kind}, which cannot cross to JAX. {remedy}")


class Expected:
    """The result that tracing found, or that `output_shapes` declares."""

    def __init__(
        self,
        structure: PyTreeDef,
        outputs: Sequence[Output],
        *,
        declared: bool = False,
        loose: bool = False,
        on_stand_ins: bool = False,
    ) -> None:
        """With `loose`, any structure with the right number of leaves will do."""
        self.structure, self.outputs = structure, outputs
        self.declared, self._loose, self.on_stand_ins = declared, loose, on_stand_ins
        self.one_tensor = structure == _ONE_LEAF
        self.matrices = list(sparse.find(structure))
        self.numbers: set[int] = set()  # The outputs that a call has given as Python numbers.

    def leaves(self, result: object, device: torch.device = _CPU) -> list[torch.Tensor]:
        """One for each output. The caller checks their shapes, dtypes and devices."""
        if self.one_tensor and type(result) is torch.Tensor:
            return [result]
        leaves = self._in_order(result)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray):
                leaves[index] = numbers.from_numpy(leaf, self.outputs[index][0]).to(device)
            elif not isinstance(leaf, torch.Tensor):
                name, _, dtype = self.outputs[index]
                self.numbers.add(index)
                leaves[index] = numbers.as_tensor(_number(name, leaf), dtype, name, device)
        for matrix in self.matrices:
            name, shape, _ = self.outputs[matrix.start + 1]
            room, name = shape[matrix.entry_axis(shape)], name.rpartition("[")[0]
            leaves[matrix.leaves] = sparse.padded(matrix, leaves[matrix.leaves], room, name)
        return leaves

    def _in_order(self, result: object) -> list[Any]:
        structure: PyTreeDef
        found: PyTreeDef
        leaves, structure = jax.tree.flatten(result)
        is_plain = not (self.one_tensor or any(map(special_arrays.is_subclass, leaves)))
        if is_plain and are_equal(structure, self.structure):
            return leaves
        leaves, structure = jax.tree.flatten(trees.open_results(result))
        count = self.structure.num_leaves
        if are_equal(structure, self.structure) or (
            len(leaves) == count and (self._loose or not count)
        ):
            return leaves
        if self.declared:
            order, wanted = jax.tree.flatten(trees.plain(self.structure.unflatten(range(count))))
            leaves, found = jax.tree.flatten(trees.plain(structure.unflatten(leaves)))
            if are_equal(found, wanted):
                return replaced(leaves, tuple(order), leaves)
        error = self._other_structure(structure)
        # Outside `jit` the values are there, so that a new trace finds the new static values.
        raise error if self.declared or len(leaves) != count else OutgrownError(str(error))

    def _other_structure(self, structure: PyTreeDef) -> BridgeError:
        found, traced = _static_values(structure), _static_values(self.structure)
        for name in found:
            if name in traced and not are_equal(found[name], traced[name]):
                remedy = (
                    "Under jit, only tensors and numbers may depend on values: return a number "
                    "that stands for it, or leave it out."
                )
                values = repr(found[name]), repr(traced[name])
                return mismatch(name, "the value", *values, self.declared, remedy)
        outlines = trees.outline(structure), trees.outline(self.structure)
        remedy = "JAX needs a structure that does not depend on values: always return the same one."
        return mismatch("output", "structure", *outlines, self.declared, remedy)


def _static_values(structure: PyTreeDef) -> dict[str, object]:
    """The strings and the like in a result of this structure, by name."""
    tree = trees.plain(structure.unflatten(range(structure.num_leaves)))
    is_static = lambda node: isinstance(node, StaticStr | StaticValue)  # noqa: E731
    found = jax.tree.flatten_with_path(tree, is_leaf=is_static)[0]
    return {f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in found if is_static(leaf)}


def mismatch(
    name: str, trait: str, found: object, wanted: object, declared: bool, remedy: str
) -> BridgeError:
    if declared:
        return BridgeError(
            f"{name} has {trait} {found}, but output_shapes declares {trait} {wanted}.\n"
            "Correct output_shapes, make it a function of the inputs, or leave it out."
        )
    return BridgeError(
        f"{name} has {trait} {found}, but had {trait} {wanted} when it was traced.\n{remedy}"
    )


def check_crosses(name: str, value: object, device: torch.device) -> torch.Tensor:
    """The value, if it is a tensor that JAX can take."""
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise BridgeError(f"{name} is of type {kind}, but only a tensor can cross to JAX.")
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise BridgeError(
            f"{name} has layout {layout}, but JAX needs a dense (torch.strided) tensor. "
            "Call .to_dense() on it, or pad it."
        )
    if value.device != device:
        raise BridgeError(
            f"{name} is on device {value.device}, but the call runs on {device}. "
            "Move it there with .to(), using the device of an input."
        )
    return value
