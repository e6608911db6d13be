"""Lets a taped graph point at a module's weights in XLA's memory, instead of at copies.

The backward has the same weights as operands. If they are where they were, the graph is valid; if
not, the backward recomputes. A weight is lent only after a forward and a backward on a copy have
shown that it keeps its address, that nothing writes to it, and that only the graph holds it.
"""

import dataclasses
import sys

import torch

from torch2jax._programs.graph import Graph
from torch2jax._programs.program import Attempt, Places, Tensors
from torch2jax._torch import torch_private

Holders = tuple[int, ...]  # How many references a weight has at the end of a forward.


def places(operands: Tensors, indices: list[int]) -> Places:
    return {index: (operands[index].data_ptr(), operands[index].nbytes) for index in indices}


@dataclasses.dataclass
class Trust:
    """Which operands the graphs of one taped program may borrow."""

    earned: dict[int, Holders] = dataclasses.field(default_factory=dict)
    lost: set[int] = dataclasses.field(default_factory=set)


class Custody:
    """The weights of one graph, from its forward to the end of its backward."""

    def __init__(self, trust: Trust, where: Places, given: Tensors, borrowed: set[int]) -> None:
        self._trust, self._where, self.borrowed = trust, where, borrowed
        self._tensors: dict[int, list[torch.Tensor]] = {index: [given[index]] for index in where}
        self._versions = {index: torch_private.version(given[index]) for index in where}
        self._watched = {index: torch_private.watch_storage(given[index]) for index in where}
        self._holders: dict[int, Holders] = {}
        self._moved: set[int] = set()
        self.filed = False

    def file(self, graph: Graph) -> None:
        self.filed = True
        for index, leaf in zip(graph.wrt, graph.leaves, strict=True):
            if index in self._tensors:
                self._tensors[index].append(leaf)
        undecided = self._where.keys() - self._trust.earned.keys() - self._trust.lost
        if undecided and graph.custom_nodes:  # A custom backward can write without a trace.
            self._trust.lost |= undecided

    def end_forward(self) -> None:
        """Copy each weight that has more holders than usual, since the backward may never come."""
        for index, tensors in self._tensors.items():
            watched = self._watched[index]
            holders = (torch_private.storage_holders(watched), *map(sys.getrefcount, tensors))
            self._holders[index] = holders
            if index in self.borrowed and holders != self._trust.earned[index]:
                torch_private.move_to_own_memory(tensors[0].untyped_storage())
                self.borrowed.remove(index)

    def claim(self, attempt: Attempt) -> bool:
        """Whether this attempt may use the graph."""
        if attempt.claimed is None:  # It is not told where its operands are.
            self._trust.lost |= self.borrowed
            return not self.borrowed
        attempt.claimed.append(self)
        where = attempt.weights or {}
        self._moved = {index for index, place in self._where.items() if where.get(index) != place}
        self._trust.lost |= self._moved
        return self._moved.isdisjoint(self.borrowed)

    def end_backward(self) -> list[int]:
        """Call once the graph is gone. Returns the borrowed weights that the backward wrote to."""
        written = {
            index
            for index, version in self._versions.items()
            if torch_private.version(self._tensors.pop(index)[0]) != version
        }
        self._trust.lost |= written
        for index, watched in self._watched.items():
            if watched.expired():
                self._trust.earned[index] = self._holders.get(index, ())
                continue
            self._trust.lost.add(index)
            storage = torch_private.surviving_storage(watched)
            if storage is not None and index in self.borrowed - self._moved:
                torch_private.move_to_own_memory(storage)
        return sorted(written & self.borrowed)
