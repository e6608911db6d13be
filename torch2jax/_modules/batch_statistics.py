"""Refuses a layer that would take its statistics from one device's part of the batch."""

from collections.abc import Sequence

import torch

from torch2jax._errors import BridgeError
from torch2jax._objects import kinds, structure
from torch2jax._objects.reach import Reach


def refuse_synchronized(name: str, roots: Sequence[object]) -> None:
    """For a call on one shard. Torch pools over a process group, which has no device of JAX's."""
    for part in structure.Structure(roots, structure.everything, Reach(roots)).values():
        if kinds.is_a(part, torch.nn.SyncBatchNorm) and part.training:
            raise BridgeError(
                f"{name}: has a SyncBatchNorm in train mode and is called on each device's shard, "
                "but torch cannot reach JAX's other devices, so its statistics would be that "
                "shard's alone. For those of the whole batch, call it outside shard_map and pmap, "
                "and without out_specs=. For each shard's own, use BatchNorm."
            )
