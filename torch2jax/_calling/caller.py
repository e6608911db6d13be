"""Calls the user's code on flat tensors, by building the arguments of one signature."""

import copy
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import torch
from jax.tree_util import PyTreeDef

from torch2jax._calling import sparse, sparse_tensors
from torch2jax._calling.statics import Statics, reach_from
from torch2jax._calling.target import Args, Kwargs, Target
from torch2jax._objects import description, kinds, structure
from torch2jax._objects.captured_use import Captured
from torch2jax._objects.structure import Structure
from torch2jax._programs.program import Indices, Run, Tensors, replaced
from torch2jax._programs.records import FunctionTraits


class Caller:
    def __init__(
        self, target: Target, arguments: PyTreeDef, statics: Statics, slots: Indices
    ) -> None:
        """`slots` says which leaves of the arguments are arrays.

        `statics.leaves` has the others in their places, and then the target's `roots`.
        """
        self.target, self.statics, self._slots = target, statics, slots
        self._leaf_count = arguments.num_leaves
        self.sparse_arguments = list(sparse.find(arguments))
        self._arguments = sparse.as_leaves(arguments) if self.sparse_arguments else arguments
        self.uses_sparse = bool(self.sparse_arguments)
        # Whether the user's arguments are just the tensors, in order.
        self.is_positional = arguments == jax.tree.structure(((0,) * len(slots), {}))

    def with_sparse_results(self) -> "Caller":
        other = copy.copy(self)
        other.uses_sparse = True
        return other

    def digest(self) -> str:
        outline = self._slots, self._arguments.num_nodes
        return description.digest([*self.statics.leaves, outline], self.target.protected_tensors)

    def with_statics(self, statics: Statics) -> "Caller":
        other = copy.copy(self)
        other.statics = statics
        return other

    def captured(self) -> Captured:
        target, leaves = self.target, self.statics.leaves
        twinned = cast(torch.nn.Module, target.source) if target.is_module else None
        replaced = {*target.protected_tensors, *self.statics.saved_arrays}
        return Captured(leaves, self.statics.values, twinned, replaced)

    def containers(self) -> list[object]:
        """Where a call could store something. Other code assigns globals too often to count."""
        leaves = self.statics.leaves
        # A collection that the code only adds to counts too, but not all that is in it already.
        recorded = Structure(leaves, structure.everything, reach_from(leaves, self.statics.values))
        nodes, reach = recorded.nodes.values(), recorded.reach
        assert reach is not None
        logs = [
            parts[0]
            for value, _, held in nodes
            for name, parts in held.items()
            if parts and reach.is_only_written(value, name, parts)
        ]
        twinned = self.target.twinned_objects()  # What a twin stores goes when its graph does.
        holders = [
            node
            for node in nodes
            if not (kinds.is_a(node.value, types.FunctionType) or id(node.value) in twinned)
        ]
        return logs + [each for node in holders for each in node.kind.watched(node.value)]

    def arguments(self, statics: Sequence[object], tensors: Tensors) -> tuple[Args, Kwargs]:
        if self.is_positional:
            return tensors, {}
        leaves = replaced(statics[: self._leaf_count], self._slots, tensors)
        for matrix in reversed(self.sparse_arguments):
            leaves[matrix.leaves] = [sparse.to_torch(matrix, leaves[matrix.leaves])]  # type: ignore[arg-type]
        return self._arguments.unflatten(leaves)

    def argument_builder(self) -> Callable[[Tensors], tuple[Args, Kwargs]]:
        """`arguments` for the traced static ones, without a reference to the target."""
        bare = copy.copy(self)
        del bare.target, bare.statics
        return functools.partial(bare.arguments, self.statics.leaves[: self._leaf_count])

    def call(
        self, tensors: Tensors, run: Run, traits: FunctionTraits
    ) -> tuple[object, Mapping[int, object]]:
        """The result, and what the call has put in the places of some weights, by their index."""
        if not self.statics.is_pinned:
            return self._call(self.statics.leaves, tensors, run, traits)
        view = self.statics.for_run()
        try:
            return self._call(view.leaves, tensors, run, traits)
        finally:
            view.end_run()

    def _call(
        self, statics: Sequence[object], tensors: Tensors, run: Run, traits: FunctionTraits
    ) -> tuple[object, Mapping[int, object]]:
        target, roots = self.target, statics[self._leaf_count :]
        count = target.weight_count
        args, kwargs = self.arguments(statics, tensors[count:])
        if not self.uses_sparse:
            return target(roots, tensors[:count], args, kwargs, run, traits)
        with sparse_tensors.TwiceDifferentiable() as mode:
            outcome = target(roots, tensors[:count], args, kwargs, run, traits)
        mode.refuse_lost_writes()
        return outcome
