"""The private copy that keeps a trainable module as it was at wrapping."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch2jax._errors import BridgeError
from torch2jax._modules.numpy_arrays import refuse_views_of
from torch2jax._modules.ownership import Ownership, ThroughOnly
from torch2jax._modules.weights import (
    Role,
    Weight,
    is_alias,
    refuse_overlap,
    registered,
    stand_in,
    weights_of,
)
from torch2jax._objects import arrays, kinds
from torch2jax._objects.structure import Structure
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory


@dataclasses.dataclass(frozen=True)
class Splitting:
    """How a module is split between JAX and torch."""

    mutable: tuple[str, ...] = ()
    frozen_in_torch: bool = False
    is_layer: bool = False
    # A frozen real parameter comes as unsigned integers with the same bits, as Equinox holds it.
    frozen_as_bits: bool = False

    @property
    def keeps_parameters(self) -> bool:
        """Whether the caller can take a write to a trainable parameter, as a Flax layer can."""
        return self.is_layer and not self.frozen_as_bits

    def weights_of(self, module: torch.nn.Module) -> list[Weight]:
        return weights_of(module, self.mutable, self.frozen_in_torch)


def template_of(
    ownership: Ownership, weights: Sequence[Weight], fixes_variables: bool
) -> tuple[torch.nn.Module, Any, bool]:
    """Copies of the module and the method, and whether they can still reach a user's weight.

    Parameters and dense buffers are new tensors on the same memory, which keep their dtype and
    `requires_grad` when the user casts or freezes the module. Other arrays are copied.
    """
    module = ownership.module
    refuse_overlap(type(module).__name__, [w for w in weights if w.role is not Role.ATTRIBUTE])
    refuse_views_of(ownership, weights)
    given: dict[int, object] = {
        id(tensor): stand_in(tensor, tensor)
        for _, tensor, _ in registered(module)
        if has_memory(tensor)
    }
    given |= {id(t): type(t)() for _, t, _ in registered(module) if torch.nn.parameter.is_lazy(t)}
    held = [w.example for w in weights if w.role is not Role.ATTRIBUTE]
    storages, has_views = set(map(torch_private.storage_id, held)), False
    found = ownership.structure.arrays()
    numpy = [array for array in found if type(array) is np.ndarray]
    views = [array for array in numpy if array.base is not None]
    for array in found:
        if id(array) in given:
            continue
        if isinstance(array, np.ndarray):
            # Copies of two arrays on one piece of memory would hide that from a later check.
            others = [o for o in (views if array.base is None else numpy) if o is not array]
            is_shared = any(np.may_share_memory(array, other) for other in others)
            is_copied = type(array) is np.ndarray and arrays.can_change(array) and not is_shared
        elif has_memory(array) and torch_private.storage_id(array) in storages:
            # A call gets its own in the place of a `weight.detach()` that the module owns.
            is_replaced = id(array) in ownership.owned and any(is_alias(array, w) for w in held)
            is_copied, has_views = False, has_views or not is_replaced
        else:
            is_plain = type(array) is torch.Tensor and (
                has_memory(array) or array.layout != torch.strided
            )
            is_copied = is_plain and not array.requires_grad and not vars(array)
        if is_copied and id(array) in ownership.owned:
            given[id(array)] = arrays.copy_of(array)
    template, method = ownership.private_copy(given, fixes_variables)
    replaced = set(map(id, held))
    reaches_originals = has_views or ownership.is_bypassed(ownership.needed_for(replaced), replaced)
    return template, method, reaches_originals


class FrozenBase:
    """The parameters that stay in torch, where the user can still change them.

    A call reads their present values, but has the attributes from wrapping. If the user changes
    both, as to merge an adapter into its base does, the two no longer fit together.
    """

    @classmethod
    def of(cls, ownership: Ownership, weights: Sequence[Weight]) -> "FrozenBase | None":
        in_jax = {id(weight.example) for weight in weights}
        left = {
            name: tensor
            for name, tensor, role in registered(ownership.module)
            if role is not Role.BUFFER and id(tensor) not in in_jax
            if not torch.nn.parameter.is_lazy(tensor)
        }
        return cls(ownership, left) if left else None

    def __init__(self, ownership: Ownership, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors, self._is_named = tensors, ownership.is_named
        self._checksums = {name: arrays.checksum(tensor) for name, tensor in tensors.items()}
        owned = ownership.owned & ownership.named()
        self._attributes = Structure(
            [ownership.module],
            lambda value, held: (
                held if id(value) in owned and not kinds.is_a(value, torch.Tensor) else None
            ),
            ThroughOnly(owned),
        )
        self._has_changed = False

    def verify(self) -> None:
        changes = self._attributes.refresh()
        self._has_changed |= any(self._is_named(node.value, name) for node, name, _, _ in changes)
        if self._has_changed:
            for name, tensor in self._tensors.items():
                if arrays.checksum(tensor) != self._checksums[name]:
                    raise BridgeError(
                        f"keeps {name} in torch, and both that and the module's attributes have "
                        "changed since it was wrapped, as when an adapter is merged. Wrap it again."
                    )
            self._has_changed = False
