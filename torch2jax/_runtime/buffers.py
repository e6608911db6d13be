"""Where a call's operands are, and where its results go."""

from typing import Protocol

import torch

from torch2jax._programs.program import Tensors


class Buffers(Protocol):
    """`cpp/buffers.h` implements this on XLA's memory, which is lent for one call only."""

    def inputs(self, copied_bytes: int, skipped: int = 0, /) -> list[torch.Tensor]:
        """New tensors on the operands' memory, or copies for CPU operands up to `copied_bytes`.

        The first `skipped` are None.
        """

    def uncopied(self, copied_bytes: int, skipped: int, /) -> list[int]:
        """The indices of the operands that `inputs` neither copies nor skips."""

    def changed(self, first: list[torch.Tensor], copied_bytes: int, /) -> list[int]:
        """The indices of the copies, among the `first` of `inputs`, that now have other bytes."""

    def extent(self, index: int, /) -> tuple[int, int]:
        """An operand's address, and its size in bytes."""

    def output(self, index: int, /) -> torch.Tensor:
        """A new tensor on a result's memory."""

    def try_write(self, index: int, result: torch.Tensor, /) -> bool:
        """Write a result, if that takes no more than a small `memcpy`."""


class TensorBuffers:
    """Operands that are tensors already, and no place for results, as when finding shapes."""

    def __init__(self, operands: Tensors) -> None:
        self._operands = operands

    def inputs(self, copied_bytes: int, skipped: int = 0, /) -> list[torch.Tensor]:
        return [operand.detach() for operand in self._operands]

    def uncopied(self, copied_bytes: int, skipped: int, /) -> list[int]:
        return list(range(len(self._operands)))

    def changed(self, first: list[torch.Tensor], copied_bytes: int, /) -> list[int]:
        return []

    def extent(self, index: int, /) -> tuple[int, int]:
        raise IndexError(index)

    def output(self, index: int, /) -> torch.Tensor:
        raise IndexError(index)

    def try_write(self, index: int, result: torch.Tensor, /) -> bool:
        return True
