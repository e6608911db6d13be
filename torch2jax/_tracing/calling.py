"""Calls the user's code on flat tensors: builds its arguments, and takes its result apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import torch

from torch2jax import _dtypes
from torch2jax._errors import BridgeError
from torch2jax._programs.program import Indices, Run, Tensors, replaced
from torch2jax._programs.user_function import check_crosses, mismatch
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import same_bits, unwrap
from torch2jax._tracing import trees

_ONE_LEAF = jax.tree.structure(0)


class Weight(NamedTuple):
    """A module's tensor that JAX supplies on each call."""

    name: str
    example: torch.Tensor
    trainable: bool
    is_buffer: bool


class Target:
    """What is wrapped. This base is a plain function; modules add weights."""

    weights: Sequence[Weight] = ()
    # Weights that were seen to change although the run while tracing left them alone.
    volatile: frozenset[int] = frozenset()

    def __init__(self, source: Any) -> None:
        self.source = source
        named = getattr(source, "func", source)
        self.name: str = getattr(named, "__name__", None) or type(named).__name__

    @property
    def variant(self) -> Any:
        """What, besides the arguments, calls for a new signature when it changes."""
        return self.volatile

    @property
    def code(self) -> Any:
        """The callable whose parameters name the arguments."""
        return self.source

    @property
    def identity(self) -> Any:
        return self.source

    def __call__(
        self, weights: Tensors, args: Any, kwargs: Any, run: Run | None
    ) -> tuple[Any, Tensors]:
        """The result, and the weights as the call left them."""
        return self.source(*args, **kwargs), weights


class Caller:
    """One signature's way in and out of a target."""

    def __init__(self, target: Target, arguments: Any, statics: list[Any], slots: Indices) -> None:
        self.target, self.name, self.source = target, target.name, target.source
        self._arguments, self._statics, self._slots = arguments, statics, slots
        self.positional = type(target) is Target and arguments == jax.tree.structure(
            ((0,) * len(slots), {})
        )
        self.declared = False
        self.updated: Indices = ()

    @property
    def identity(self) -> tuple[Any, ...]:
        return (self.target.identity, self._statics, self._slots, self._arguments.num_nodes)

    def expect(self, structure: Any, updated: Indices, declared: bool, loose: bool = False) -> None:
        """Fix the result's structure and the weights that come back. `loose` counts leaves only."""
        self.structure, self.updated, self.declared = structure, updated, declared
        self._loose = loose
        self.one_tensor = structure == _ONE_LEAF
        self._untouched = [
            index
            for index, weight in enumerate(self.target.weights)
            if not weight.trainable and index not in updated
        ]

    def invoke(self, tensors: Tensors, run: Run | None) -> tuple[Any, Tensors]:
        count = len(self.target.weights)
        leaves = replaced(self._statics, self._slots, tensors[count:])
        args, kwargs = self._arguments.unflatten(leaves)
        return self.target(tensors[:count], args, kwargs, run)

    def describe(
        self, tensors: Tensors, run: Run
    ) -> tuple[Any, list[tuple[str, tuple[int, ...], torch.dtype]], Indices]:
        """Call the target to find its result's structure and leaves, and the weights it rebinds."""
        result, weights = self.invoke(tensors, run)
        leaves, structure = jax.tree.flatten_with_path(trees.open_results(result))
        outputs = []
        for path, leaf in leaves:
            name = f"output{jax.tree_util.keystr(path)}"
            check_crosses(name, leaf, run.attempt.device.torch_device)
            if leaf.dtype not in _dtypes.TO_JAX:
                raise BridgeError(
                    f"{name} has dtype {leaf.dtype}, which JAX lacks. Cast it with .to()."
                )
            outputs.append((name, tuple(map(int, leaf.shape)), leaf.dtype))
        rebound = tuple(index for index, left in enumerate(weights) if left is not tensors[index])
        return structure, outputs, rebound

    def call(self, tensors: list[torch.Tensor], run: Run | None) -> list[Any]:
        if self.positional:
            return self.leaves(self.source(*tensors))
        marks = [self._mark(index, tensors[index]) for index in self._untouched]
        result, weights = self.invoke(tensors, run)
        for index, mark in zip(self._untouched, marks, strict=True):
            self._check_untouched(index, tensors[index], weights[index], *mark)
        return [*self.leaves(result), *(weights[index] for index in self.updated)]

    def leaves(self, result: Any) -> list[Any]:
        if self.one_tensor and type(result) is torch.Tensor:
            return [result]
        structure: Any
        found: Any
        leaves, structure = jax.tree.flatten(result)
        if structure == self.structure and not self.one_tensor:
            return leaves
        leaves, structure = jax.tree.flatten(trees.open_results(result))
        if structure == self.structure or (
            self._loose and len(leaves) == self.structure.num_leaves
        ):
            return leaves
        if self.declared:
            order, wanted = jax.tree.flatten(
                trees.plain(self.structure.unflatten(range(self.structure.num_leaves)))
            )
            leaves, found = jax.tree.flatten(trees.plain(structure.unflatten(leaves)))
            if found == wanted:
                return replaced(leaves, tuple(order), leaves)
        found, wanted = trees.outline(structure), trees.outline(self.structure)
        remedy = "JAX needs a structure that does not depend on values: always return the same one."
        raise mismatch("output", "structure", found, wanted, self.declared, remedy)

    def _mark(self, index: int, tensor: torch.Tensor) -> tuple[int, torch.Tensor | None]:
        raw = unwrap(tensor)
        # The version counter misses writes through `.data`, a common way to update a buffer.
        cheap = self.target.weights[index].is_buffer and raw.nbytes <= THRESHOLDS.copied_input_bytes
        with torch_private.outside_transforms():
            return torch_private.version(raw), raw.clone() if cheap and raw.is_cpu else None

    def _check_untouched(
        self, index: int, given: torch.Tensor, left: Any, version: int, copy: torch.Tensor | None
    ) -> None:
        raw = unwrap(given)
        same = left is given and torch_private.version(raw) == version
        if not same or (copy is not None and not same_bits(raw, copy)):
            self.target.volatile |= {index}
            raise BridgeError(
                f"changed state[{self.target.weights[index].name!r}], which it left alone when it "
                "was traced, so the update would be lost. Pass copy_inputs=True to wrap_module, "
                "which returns all of the state from every call."
            )
