"""Calls the user's code on flat tensors: builds its arguments, and takes its result apart."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch
from jax.tree_util import PyTreeDef

from torch2jax._errors import BridgeError
from torch2jax._programs.program import Indices, Run, Spec, Tensors, replaced
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import same_bits, unwrap
from torch2jax._tracing import results, sparse, sparse_tensors
from torch2jax._tracing.results import Expected, Output
from torch2jax._tracing.statics import Snapshot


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

    def __init__(self, source: Callable[..., object]) -> None:
        self.source = source
        named = getattr(source, "func", source)
        self.name: str = getattr(named, "__name__", None) or type(named).__name__

    @property
    def variant(self) -> Hashable:
        """What, besides the arguments, calls for a new signature when it changes."""
        return self.volatile

    @property
    def code(self) -> Callable[..., object]:
        """The callable whose parameters name the arguments."""
        return self.source

    @property
    def identity(self) -> object:
        return self.source

    def note_vmap(self, row_shapes: Sequence[tuple[int, ...]]) -> None:
        """A `jax.vmap` maps arguments with rows of these shapes, and none of the weights."""

    def __call__(
        self,
        weights: Tensors,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        run: Run | None,
    ) -> tuple[object, Tensors]:
        """The result, and the weights as the call left them."""
        return self.source(*args, **kwargs), weights


class Caller:
    """One signature's way in and out of a target."""

    def __init__(
        self, target: Target, arguments: PyTreeDef, statics: Snapshot, slots: Indices
    ) -> None:
        """`slots` says which leaves of the arguments are arrays."""
        self.target, self.name, self.source = target, target.name, target.source
        self._statics, self._slots = statics, slots
        self.sparse_arguments = list(sparse.find(arguments))
        self._arguments = sparse.as_leaves(arguments) if self.sparse_arguments else arguments
        self.uses_sparse = bool(self.sparse_arguments)
        self.positional = type(target) is Target and arguments == jax.tree.structure(
            ((0,) * len(slots), {})
        )
        self.declared = False
        self.updated: Indices = ()

    @property
    def identity(self) -> tuple[object, ...]:
        return (self.target.identity, self._statics.leaves, self._slots, self._arguments.num_nodes)

    def note_vmap(self, inputs: Sequence[Spec], mapped: Indices) -> None:
        count = len(self.target.weights)
        arguments = [index for index in mapped if index < count + len(self._slots)]
        if arguments and min(arguments) >= count:
            self.target.note_vmap([inputs[index].shape for index in arguments])

    def expect(self, expected: Expected, updated: Indices) -> None:
        """Fix what the result is like, and the weights that come back after it."""
        self.updated, self.declared = updated, expected.declared
        self.leaves, self.one_tensor = expected.leaves, expected.one_tensor
        self.uses_sparse |= bool(expected.matrices)
        self.positional &= not self.uses_sparse
        self._untouched = [
            index
            for index, weight in enumerate(self.target.weights)
            if not weight.trainable and index not in updated
        ]

    def invoke(self, tensors: Tensors, run: Run | None) -> tuple[object, Tensors]:
        if not self._statics.can_change:
            return self._invoke(self._statics.leaves, tensors, run)
        with self._statics.for_run() as statics:
            return self._invoke(statics, tensors, run)

    def _invoke(
        self, statics: list[Any], tensors: Tensors, run: Run | None
    ) -> tuple[object, Tensors]:
        count = len(self.target.weights)
        leaves = replaced(statics, self._slots, tensors[count:])
        for matrix in reversed(self.sparse_arguments):
            leaves[matrix.leaves] = [sparse.to_torch(matrix, leaves[matrix.leaves])]
        args, kwargs = self._arguments.unflatten(leaves)
        if not self.uses_sparse:
            return self.target(tensors[:count], args, kwargs, run)
        with sparse_tensors.TwiceDifferentiable() as mode:
            outcome = self.target(tensors[:count], args, kwargs, run)
        mode.refuse_lost_writes()
        return outcome

    def describe(self, tensors: Tensors, run: Run) -> tuple[PyTreeDef, list[Output], Indices]:
        """Call the target to find its result's structure and leaves, and the weights it rebinds."""
        result, weights = self.invoke(tensors, run)
        rebound = tuple(index for index, left in enumerate(weights) if left is not tensors[index])
        return *results.describe(result, run.attempt.device.torch_device), rebound

    def call(self, tensors: list[torch.Tensor], run: Run | None) -> list[Any]:
        if self.positional:
            return self.leaves(self.source(*tensors))
        marks = [self._mark(index, tensors[index]) for index in self._untouched]
        result, weights = self.invoke(tensors, run)
        for index, mark in zip(self._untouched, marks, strict=True):
            self._check_untouched(index, tensors[index], weights[index], *mark)
        return [*self.leaves(result), *(weights[index] for index in self.updated)]

    def _mark(self, index: int, tensor: torch.Tensor) -> tuple[int, torch.Tensor | None]:
        raw = unwrap(tensor)
        # The version counter misses writes through `.data`, a common way to update a buffer.
        cheap = self.target.weights[index].is_buffer and raw.nbytes <= THRESHOLDS.copied_input_bytes
        with torch_private.outside_transforms():
            return torch_private.version(raw), raw.clone() if cheap and raw.is_cpu else None

    def _check_untouched(
        self, index: int, given: torch.Tensor, left: object, version: int, copy: torch.Tensor | None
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
