"""Lets a taped graph point at large inputs in XLA's memory, instead of at copies.

Nothing reads the graph until its backward, which has the same values as operands. If XLA has moved
them since the forward, the graph's storages are pointed at the new places. An input is shared only
after a forward and a backward on a copy have shown how many references the graph holds to it: with
any more, something else may read it after XLA has reused the memory, so it is copied after all.

Torch before 2.12 cannot point a storage elsewhere. There an input is shared only if XLA has left it
in place for the backward, and is never shared again once it has had to be copied after all.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Sequence

import torch

from torch2jax._programs.attempt import Plan, Plugin
from torch2jax._programs.derivatives import Taped
from torch2jax._programs.program import Indices, Nodes, Program, Tensors
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.call import Optimizer
from torch2jax._runtime.input_guard import move_all_kept
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import read_only, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import watch_storage

Extent = tuple[int, int]  # The address and the size of an operand.
Holders = tuple[int, ...]  # How many references an input has at the end of a forward.


def optimizer_for(program: Program, device: Device) -> Optimizer | None:
    if program.function.options.copy_inputs:
        return None
    largest = max((spec.nbytes for spec in program.inputs), default=0)
    if device.copies_small_inputs and largest <= THRESHOLDS.copied_input_bytes:
        return None
    if program.passes:
        return lambda plan, buffers: _Backward(buffers)
    if isinstance(program, Taped):
        return functools.partial(_Forward, program, collections.defaultdict(_UsualHolders))
    return None


@dataclasses.dataclass
class _UsualHolders:
    """What the graphs of one taped program have shown of each input."""

    counts: dict[int, Holders] = dataclasses.field(default_factory=dict)
    always_copied: set[int] = dataclasses.field(default_factory=set)


class _GraphInputs:
    """The large inputs of one graph, from its forward to the end of its backward."""

    def __init__(
        self, usual: _UsualHolders, extents: dict[int, Extent], shared: set[int], inputs: Tensors
    ) -> None:
        self._usual, self._extents, self.shared = usual, extents, shared
        self.tensors = {index: [inputs[index]] for index in extents}
        self._storages = {index: watch_storage(inputs[index]) for index in extents}
        self._holders: dict[int, Holders] = {}

    def end_forward(self, may_have_kept: bool, nodes: Nodes) -> None:
        """Stop sharing an input with more holders than usual, since the backward may never come."""
        unusual = set()
        for index, tensors in self.tensors.items():
            holders = (torch_private.storage_holders(tensors[0]), *map(sys.getrefcount, tensors))
            self._holders[index] = holders
            if index in self.shared and (may_have_kept or holders != self._usual.counts.get(index)):
                self._usual.counts.pop(index, None)  # The next forwards get copies.
                unusual.add(index)
        self.shared -= unusual
        if unusual and not torch_private.CAN_MOVE_STORAGE:
            self._usual.always_copied |= unusual
            # `InputGuard` would do this too, but cannot reach the tensors that the graph has saved.
            move_all_kept({index: self._storages[index] for index in unusual}, nodes)

    def follow(self, buffers: Buffers) -> bool:
        """Point the shared inputs at a backward's operands. Says whether it has them all."""
        moved = {index for index, old in self._extents.items() if buffers.extent(index) != old}
        if not torch_private.CAN_MOVE_STORAGE:
            self._usual.always_copied |= moved
            return not moved & self.shared
        moved &= self.shared
        if any(buffers.extent(index)[1] != self._extents[index][1] for index in moved):
            return False
        fresh = buffers.inputs(THRESHOLDS.copied_input_bytes) if moved else []
        for index in moved:
            read_only.mark(fresh[index])
            own = self.tensors[index][0]
            torch_private.repoint(own.untyped_storage(), fresh[index].untyped_storage())
        return True

    def end_backward(self, was_followed: bool) -> None:
        """Call once the graph is gone."""
        self.tensors, kept = {}, {}
        for index, storage in self._storages.items():
            if storage() is None:
                self._usual.counts[index] = self._holders.get(index, ())
            else:
                self._usual.always_copied.add(index)
                # Where a storage can be moved, that also makes a kept copy writable again.
                if was_followed if index in self.shared else torch_private.CAN_MOVE_STORAGE:
                    kept[index] = storage
        move_all_kept(kept)


class _Forward(Plugin):
    _inputs: _GraphInputs | None = None
    _nodes: Nodes | None = None  # Set once the graph is on the tape.

    def __init__(
        self, program: Program, usual: dict[bool, _UsualHolders], plan: Plan, buffers: Buffers
    ) -> None:
        """`usual` has a record for each engine, since their graphs hold inputs differently."""
        self._program, self._usual, self._plan = program, usual[plan.strategy.autograd], plan
        self._buffers = buffers

    def inputs_to_share(self, in_xlas_memory: dict[int, torch.Tensor]) -> set[int]:
        plan, usual = self._plan, self._usual
        self._large = tuple(in_xlas_memory) if plan.may_tape else ()
        self._shared: set[int] = set()
        # If an older torch cannot follow an operand, the backward runs the function again.
        may_share = (
            torch_private.CAN_MOVE_STORAGE or not self._program.function.traits.writes_to_captured
        )
        if may_share and not plan.is_revealing:
            self._shared = (usual.counts.keys() - usual.always_copied) & {*self._large}
        self.shared_bytes = sum(in_xlas_memory[index].nbytes for index in self._shared)
        return self._shared

    def note_inputs(self, inputs: Tensors) -> None:
        if self._large:
            extents = {index: self._buffers.extent(index) for index in self._large}
            self._inputs = _GraphInputs(self._usual, extents, self._shared, inputs)
            # A view that autograd has saved too adds no holder. To keep one, the function must
            # store it in something that it captures.
            self._has_stored = self._program.function.watch_captured() if self._shared else None

    def note_for_tape(self, wrt: Sequence[int], leaves: Tensors, nodes: Nodes) -> object:
        if self._inputs is not None:
            self._nodes = nodes
            for position, index in enumerate(wrt):
                if index in self._inputs.tensors:
                    self._inputs.tensors[index].append(leaves[position])
        return self._inputs

    def finish(self, succeeded: bool) -> Indices:
        inputs, self._inputs = self._inputs, None
        nodes, self._nodes = self._nodes, None
        if inputs is None or nodes is None or not succeeded:
            return ()
        storages = (torch_private.storage_id(inputs.tensors[index][0]) for index in inputs.shared)
        inputs.end_forward(bool(self._has_stored and self._has_stored({*storages})), nodes)
        return tuple(inputs.shared)


class _Backward(Plugin):
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._taken: list[tuple[_GraphInputs, bool]] = []

    def accepts(self, note: object) -> bool:
        if not isinstance(note, _GraphInputs):
            return True
        self._taken.append((note, note.follow(self._buffers)))
        return self._taken[-1][1]

    def finish(self, succeeded: bool) -> Indices:
        for inputs, was_followed in self._taken:
            inputs.end_backward(was_followed)
        self._taken = []
        return ()
