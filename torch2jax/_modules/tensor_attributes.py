"""What a call assigns to the attributes of its own tensors, as in `self.weight.steps += 1`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch2jax import _native
from torch2jax._objects import kinds, structure

# Torch's compilers leave notes of other types on a tensor, which are no state of the module's.
_CAN_BE_STATE = int | float | complex | torch.Tensor
_NONE: dict[str, Any] = {}  # For a number, which a call gets in place of a tensor of `mutable=`.


class TensorAttributes:
    """Make it before the call. The tensors are the call's own, and never the user's."""

    def __init__(self, names: Sequence[str], tensors: Sequence[object]) -> None:
        self._names, self.tensors = names, tensors
        self._tables = [getattr(tensor, "__dict__", _NONE) for tensor in tensors]
        self._before = [*map(dict.copy, self._tables)]
        self._stamps = _native.stamps(self._tables)

    def assigned(self) -> dict[str, object]:
        """The new values, by their dotted names."""
        if _native.stamps(self._tables) == self._stamps:
            return {}
        return {f"{name}.{key}": table[key] for name, table, _, key in self._changed()}

    def reset(self) -> None:
        """The next call may get the same tensors."""
        for _, table, before, key in self._changed():
            del table[key]
            if key in before:
                table[key] = before[key]

    def _changed(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any], str]]:
        for name, table, before in zip(self._names, self._tables, self._before, strict=True):
            for key, value in list(table.items()):
                is_same = structure.same_parts([before.get(key)], [value])
                if kinds.is_a(value, _CAN_BE_STATE) and not is_same:
                    yield name, table, before, key
