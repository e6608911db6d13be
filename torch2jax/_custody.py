"""Lets a taped graph point at a module's weights in XLA's memory, instead of at copies.

The backward has the same weights as operands. If they are where they were, the graph is valid; if
not, the backward recomputes. Weights are lent only after a forward and a backward on copies have
shown that they stay put, and that nothing but the graph holds them.
"""

import dataclasses

from torch2jax import _internals
from torch2jax._program import Attempt, Places, Tensors


def places(operands: Tensors, indices: list[int]) -> Places:
    return {index: (operands[index].data_ptr(), operands[index].nbytes) for index in indices}


@dataclasses.dataclass
class Trust:
    """Which operands the graphs of one taped program may borrow."""

    earned: set[int] = dataclasses.field(default_factory=set)
    lost: set[int] = dataclasses.field(default_factory=set)


class Custody:
    """The weights of one graph, from its forward to the end of its backward."""

    def __init__(self, trust: Trust, where: Places, given: Tensors, borrowed: set[int]) -> None:
        self._trust, self._where, self.borrowed = trust, where, borrowed
        self._watched = {index: _internals.watch_storage(given[index]) for index in where}
        self._moved: set[int] = set()
        self.filed = False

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

    def close(self) -> None:
        """Once the graph is gone, and while the operands of the claiming call are still valid."""
        for index, watched in self._watched.items():
            if watched.expired():
                self._trust.earned.add(index)
                continue
            self._trust.lost.add(index)
            storage = _internals.surviving_storage(watched)
            if storage is not None and index in self.borrowed - self._moved:
                _internals.move_to_own_memory(storage)
