"""A module's NumPy arrays. A call gets copies of them, since it cannot get them read-only.

`torch.from_numpy` would warn about a read-only array, and write to it anyway.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch

from torch2jax._errors import BridgeError
from torch2jax._modules.ownership import Ownership
from torch2jax._modules.weights import Weight
from torch2jax._objects import arrays
from torch2jax._torch import torch_private

# An array of a call's own, and the checksum that it had.
Copy = tuple[np.ndarray, Hashable]


class ArrayCopies:
    def __init__(self, by_name: Mapping[str, np.ndarray]) -> None:
        self.names, self.originals = list(by_name), list(by_name.values())
        self._spare: dict[str, Copy] = {}

    def take(self) -> list[Copy]:
        """A copy serves later calls too, until the user or a call writes to either array."""
        copies = []
        for name, original in zip(self.names, self.originals, strict=True):
            spare = self._spare.pop(name, None)
            if spare is None or spare[1] != arrays.checksum(original):
                array = original.copy(order="K")
                spare = array, arrays.checksum(array)
            copies.append(spare)
        return copies

    def release(self, copies: Sequence[Copy]) -> dict[str, np.ndarray]:
        """Returns those that the call has written to."""
        written = {}
        for name, (array, checksum) in zip(self.names, copies, strict=True):
            if arrays.checksum(array) == checksum:
                self._spare[name] = array, checksum
            else:
                written[name] = array
        return written

    def refuse_shared_write(self, name: str) -> None:
        """The copy of another array on the same memory would not show the write."""
        written = self.originals[self.names.index(name)]
        for other, array in zip(self.names, self.originals, strict=True):
            if other != name and np.may_share_memory(written, array):
                raise BridgeError(
                    f"writes to {name}, which shares memory with {other}, but a call gets a copy "
                    "of each. Keep one of them, and slice it in the forward."
                )


def refuse_views_of(ownership: Ownership, weights: Sequence[Weight]) -> None:
    """In torch such an array follows training. Here it would keep the values from wrapping."""
    trainable = {torch_private.storage_id(w.example): w for w in weights if w.trainable}
    for array in ownership.structure.arrays():
        # `.numpy()` gives an array such a `base`. One from which the tensor was made has none.
        base = arrays.memory_owner(array) if isinstance(array, np.ndarray) else None
        if not isinstance(base, torch.Tensor):
            continue
        weight = trainable.get(torch_private.storage_id(base))
        if weight and id(array) in ownership.named():
            path = ownership.structure.path(id(array)).lstrip(".")
            raise ValueError(
                f"{type(ownership.module).__name__} reads {path}, a NumPy view of {weight.name}, "
                "which would not follow the values in params. Read the parameter itself in the "
                "forward. If the array is to keep its present values, give it a .copy()."
            )
