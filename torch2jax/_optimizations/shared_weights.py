"""Lets a taped graph point at a module's weights in XLA's memory, instead of at copies.

The backward has the same weights as operands. If XLA has moved them since the forward, the graph
is stale, so the backward runs the forward again. A weight is shared only after a forward and a
backward on a copy have shown that it keeps its address, that nothing writes to it, and that only
the graph holds it.
"""

import dataclasses
import functools
import sys

import torch

from torch2jax._programs.derivatives import Taped
from torch2jax._programs.program import Attempt, Indices, Plugin, Program, Tensors
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.call import Optimizer
from torch2jax._runtime.input_guard import InputWasWritten, move_kept
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import watch_storage

Addresses = dict[int, tuple[int, int]]  # For each weight in XLA's memory: its address and size.
Holders = tuple[int, ...]  # How many references a weight has at the end of a forward.


def optimizer_for(program: Program) -> Optimizer | None:
    # An older torch could not move a weight that the module keeps out of XLA's memory.
    if not (program.function.weights and torch_private.CAN_MOVE_STORAGE):
        return None
    if program.passes:
        return functools.partial(_Backward, program)
    if isinstance(program, Taped):
        return functools.partial(_Forward, program, _Experience())
    return None


@dataclasses.dataclass
class _Experience:
    """Which weights the graphs of one taped program may point at."""

    usual_holders: dict[int, Holders] = dataclasses.field(default_factory=dict)
    unsafe: set[int] = dataclasses.field(default_factory=set)


def _addresses(program: Program, in_xlas_memory: dict[int, torch.Tensor]) -> Addresses:
    weights = program.function.weights
    return {i: (x.data_ptr(), x.nbytes) for i, x in in_xlas_memory.items() if i < weights}


class _GraphsWeights:
    """The large weights of one graph, from its forward to the end of its backward."""

    def __init__(
        self, experience: _Experience, addresses: Addresses, shared: set[int], inputs: Tensors
    ) -> None:
        self.experience, self.addresses, self.shared = experience, addresses, shared
        self.tensors = {index: [inputs[index]] for index in addresses}
        self._versions = {index: torch_private.version(inputs[index]) for index in addresses}
        self._storages = {index: watch_storage(inputs[index]) for index in addresses}
        self._holders: dict[int, Holders] = {}

    def end_forward(self) -> None:
        """Stop sharing a weight with more holders than usual, since the backward may never come."""
        for index, tensors in self.tensors.items():
            holders = (torch_private.storage_holders(tensors[0]), *map(sys.getrefcount, tensors))
            self._holders[index] = holders
            if index in self.shared and holders != self.experience.usual_holders[index]:
                self.shared.remove(index)

    def end_backward(self, moved: set[int]) -> set[int]:
        """Call once the graph is gone. Returns the shared weights that the backward wrote to."""
        written = {
            index
            for index, tensors in self.tensors.items()
            if torch_private.version(tensors[0]) != self._versions[index]
        }
        self.experience.unsafe |= written | moved
        self.tensors = {}
        for index, storage in self._storages.items():
            if storage() is None:
                self.experience.usual_holders[index] = self._holders.get(index, ())
            else:
                self.experience.unsafe.add(index)
                if index in self.shared - moved:
                    move_kept(storage)
        return written & self.shared


class _Forward(Plugin):
    def __init__(
        self, program: Program, experience: _Experience, attempt: Attempt, buffers: Buffers
    ) -> None:
        self._program, self._experience = program, experience
        # Only under `torch.func` does the version counter see a write through `.data`.
        self._applies = attempt.may_tape and not attempt.strategy.autograd
        self._addresses: Addresses = {}
        self._shared: set[int] = set()
        self._weights: _GraphsWeights | None = None
        self._is_on_tape = False

    def inputs_to_share(self, in_xlas_memory: dict[int, torch.Tensor]) -> set[int]:
        if self._applies and not self._program.function.options.copy_inputs:
            self._addresses = _addresses(self._program, in_xlas_memory)
            proven = self._experience.usual_holders.keys() - self._experience.unsafe
            self._shared = (proven & self._addresses.keys()) - self._program.history.kept_inputs
        return self._shared

    def note_inputs(self, inputs: Tensors) -> None:
        if self._addresses:
            self._weights = _GraphsWeights(self._experience, self._addresses, self._shared, inputs)

    def note_for_tape(self, leaves: dict[int, torch.Tensor], has_custom_nodes: bool) -> object:
        if self._weights is not None:
            self._is_on_tape = True
            for index in self._addresses.keys() & leaves.keys():
                self._weights.tensors[index].append(leaves[index])
            if has_custom_nodes:  # A custom backward can write without a trace.
                self._experience.unsafe |= self._addresses.keys() - self._shared
        return self._weights

    def finish(self, succeeded: bool) -> Indices:
        weights, self._weights = self._weights, None
        if weights is None or not (succeeded and self._is_on_tape):
            return ()
        weights.end_forward()
        return tuple(weights.shared)


class _Backward(Plugin):
    def __init__(self, program: Program, attempt: Attempt, buffers: Buffers) -> None:
        self._program = program
        self._addresses: Addresses = {}
        self._taken: list[tuple[_GraphsWeights, set[int]]] = []

    def inputs_to_share(self, in_xlas_memory: dict[int, torch.Tensor]) -> Indices:
        self._addresses = _addresses(self._program, in_xlas_memory)
        return ()

    def accepts(self, note: object) -> bool:
        if not isinstance(note, _GraphsWeights):
            return True
        moved = {i for i, address in note.addresses.items() if self._addresses.get(i) != address}
        self._taken.append((note, moved))
        return moved.isdisjoint(note.shared)

    def finish(self, succeeded: bool) -> Indices:
        written = [index for weights, moved in self._taken for index in weights.end_backward(moved)]
        self._taken = []
        if written:
            raise InputWasWritten(self._program.inputs[written[0]].name)
        return ()
