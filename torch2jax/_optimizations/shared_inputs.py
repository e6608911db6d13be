"""Lets a taped graph point at large inputs in XLA's memory, instead of at copies.

Nothing reads the graph until its backward, which has the same values as operands. If XLA has moved
them since the forward, the graph's storages are pointed at the new places. An input is shared only
after a forward and a backward on a copy have shown how many references the graph holds to it: with
any more, something else may read it after XLA has reused the memory, so it is copied after all.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Sequence

import torch

from torch2jax._programs.attempt import Plan, Plugin
from torch2jax._programs.derivatives import Taped
from torch2jax._programs.program import Indices, Program, Tensors
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.call import Optimizer
from torch2jax._runtime.input_guard import move_kept
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import read_only, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import watch_storage

Holders = tuple[int, ...]  # How many references an input has at the end of a forward.


def optimizer_for(program: Program, device: Device) -> Optimizer | None:
    # An older torch could not move an input that the function keeps out of XLA's memory.
    if not torch_private.CAN_MOVE_STORAGE or program.function.options.copy_inputs:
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
    kept: set[int] = dataclasses.field(default_factory=set)  # It outlived a graph.


class _GraphInputs:
    """The large inputs of one graph, from its forward to the end of its backward."""

    def __init__(
        self, usual: _UsualHolders, large: Indices, shared: set[int], inputs: Tensors
    ) -> None:
        self._usual, self.shared = usual, shared
        self.tensors = {index: [inputs[index]] for index in large}
        self._storages = {index: watch_storage(inputs[index]) for index in large}
        self._holders: dict[int, Holders] = {}

    def end_forward(self, may_have_kept: bool) -> None:
        """Stop sharing an input with more holders than usual, since the backward may never come."""
        for index, tensors in self.tensors.items():
            holders = (torch_private.storage_holders(tensors[0]), *map(sys.getrefcount, tensors))
            self._holders[index] = holders
            if may_have_kept or holders != self._usual.counts.get(index):
                if index in self.shared:  # The next forwards get copies, which the tape counts.
                    self._usual.counts.pop(index, None)
                self.shared.discard(index)

    def follow(self, buffers: Buffers) -> bool:
        """Point the shared inputs at a backward's operands. Says whether it has them all."""
        own, moved = {index: self.tensors[index][0] for index in self.shared}, []
        for index, tensor in own.items():
            address, nbytes = buffers.extent(index)
            if nbytes != tensor.nbytes:
                return False
            if address != torch_private.address(tensor):
                moved.append(index)
        fresh = buffers.inputs(THRESHOLDS.copied_input_bytes) if moved else []
        for index in moved:
            read_only.mark(fresh[index])
            torch_private.repoint(own[index].untyped_storage(), fresh[index].untyped_storage())
        return True

    def end_backward(self, was_followed: bool) -> None:
        """Call once the graph is gone."""
        self.tensors = {}
        for index, storage in self._storages.items():
            if storage() is None:
                self._usual.counts[index] = self._holders.get(index, ())
            else:
                self._usual.kept.add(index)
                if was_followed or index not in self.shared:
                    move_kept(storage)


class _Forward(Plugin):
    _inputs: _GraphInputs | None = None
    _is_on_tape = False

    def __init__(
        self, program: Program, usual: dict[bool, _UsualHolders], plan: Plan, buffers: Buffers
    ) -> None:
        """`usual` has a record for each engine, since their graphs hold inputs differently."""
        self._program, self._usual, self._plan = program, usual[plan.strategy.autograd], plan

    def inputs_to_share(self, in_xlas_memory: dict[int, torch.Tensor]) -> set[int]:
        plan, usual = self._plan, self._usual
        self._large = tuple(in_xlas_memory) if plan.may_tape else ()
        self._shared: set[int] = set()
        if not (plan.first_run or plan.seeks_writes):
            self._shared = (usual.counts.keys() - usual.kept) & {*self._large}
        self.shared_bytes = sum(in_xlas_memory[index].nbytes for index in self._shared)
        return self._shared

    def note_inputs(self, inputs: Tensors) -> None:
        if self._large:
            self._inputs = _GraphInputs(self._usual, self._large, self._shared, inputs)
            # A view that autograd has saved too adds no holder. To keep one, the function must
            # store it in something that it captures.
            self._has_stored = self._program.function.watch_captured() if self._shared else None

    def note_for_tape(self, wrt: Sequence[int], leaves: Tensors) -> object:
        if self._inputs is not None:
            self._is_on_tape = True
            for position, index in enumerate(wrt):
                if index in self._inputs.tensors:
                    self._inputs.tensors[index].append(leaves[position])
        return self._inputs

    def finish(self, succeeded: bool) -> Indices:
        inputs, self._inputs = self._inputs, None
        if inputs is None or not (succeeded and self._is_on_tape):
            return ()
        storages = (torch_private.storage_id(inputs.tensors[index][0]) for index in inputs.shared)
        inputs.end_forward(bool(self._has_stored and self._has_stored({*storages})))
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
