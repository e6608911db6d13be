"""Whether a call may have stored a view of an input in the objects that its function captures."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch

from torch2jax import _native
from torch2jax._objects import kinds, structure
from torch2jax._objects.kinds import Contents
from torch2jax._objects.structure import Structure
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory, unwrap

# To look through more objects would take longer than to copy the input.
_MOST_OBJECTS = 2000


class ContainerStamps:
    """Shows what a call has added to these containers. Make it before the call."""

    def __init__(self, containers: list[Any]) -> None:
        # To read all of a long log would make each step slower than the last.
        self._logs = [(each, len(each)) for each in containers if _is_long_list(each)]
        if self._logs:
            containers = [each for each in containers if not _is_long_list(each)]
        self._containers, self._before = containers, _native.stamps(containers)

    def may_hold(self, storages: Container[int]) -> bool:
        """A count of calls or a log of losses does not, and so costs no copy of a weight."""
        now = _native.stamps(self._containers)
        if now == self._before and not self._logs:
            return False
        differing = np.frombuffer(now, np.uint64) != np.frombuffer(self._before, np.uint64)
        changed = [self._containers[index] for index in np.flatnonzero(differing)]
        found = _contents([*changed, *(log[length:] for log, length in self._logs)])
        return found is None or any(_may_reach(value, storages) for value in found)


def _is_long_list(container: Any) -> bool:
    return type(container) is list and len(container) > _MOST_OBJECTS


def _contents(changed: Sequence[object]) -> list[object] | None:
    """None if there is too much to look through."""
    room = _MOST_OBJECTS

    def select(value: object, held: Contents) -> Contents | None:
        nonlocal room
        room -= 1 + sum(map(len, held.values()))
        return structure.replaceable(value, held) if room > 0 else None

    recorded = Structure(changed, select)
    return [*recorded.arrays(), *recorded.closed.values()] if room > 0 else None


def _may_reach(value: object, storages: Container[int]) -> bool:
    if not isinstance(value, torch.Tensor):
        # Nothing shows what any other closed object holds.
        return not kinds.is_a(value, float | np.generic | np.ndarray | type | torch.dtype)
    plain = unwrap(value)
    if value.grad_fn is not None or plain.grad_fn is not None or not has_memory(plain):
        return True
    return torch_private.storage_id(plain) in storages
