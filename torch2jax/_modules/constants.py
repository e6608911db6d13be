"""The tensors of a module that stay in torch. A call gets them read-only, so they never change.

One that a call writes to, or asks for the address of, is copied for each call instead. On a GPU
that would hold a frozen base twice, since cuDNN, Triton and compiled code ask for addresses only to
read. So there one that was only asked for is lent as it is, and a later write is found afterwards.
"""

import operator
from collections.abc import Callable, Collection, Container, Mapping, Sequence

import torch

from torch2jax._modules.weights import is_customized, view_like
from torch2jax._programs.attempt import Attempt
from torch2jax._torch import read_only, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import PLAIN_CLASSES, differs, has_memory, unwrap

_SMALL_BYTES = 2**20
_shape = operator.attrgetter("shape")


class Constants:
    def __init__(
        self,
        by_name: Mapping[str, torch.Tensor],
        registered: set[str],
        is_named: Callable[[str], bool],
    ) -> None:
        """Those that are `registered`, as parameters or buffers, move to the device of a call."""
        self.names, self.originals = list(by_name), list(by_name.values())
        self.registered = registered
        self._may_move = [i for i, name in enumerate(self.names) if name in registered]
        self._customized = [i for i, tensor in enumerate(self.originals) if is_customized(tensor)]
        self._has_subclasses = any(
            type(self.originals[i]) not in PLAIN_CLASSES for i in self._customized
        )
        # In place of one that only wraps others, as a quantized weight does, this has those.
        self.dense = [part for tensor in self.originals for part in _dense_parts(tensor)]
        self._are_all_dense = all(map(has_memory, self.originals))
        # Torch cannot make a sparse or an empty tensor read-only, so every call gets a copy.
        self._always_copied = {
            name
            for name, tensor in by_name.items()
            if type(tensor) in PLAIN_CLASSES
            and (tensor.layout != torch.strided or not tensor.numel())
        }
        # To find out what a call writes to, it is not worth copying a large one that no code names.
        self._unused = {
            name
            for name, tensor in by_name.items()
            if has_memory(tensor) and tensor.nbytes > _SMALL_BYTES
            if (last := name.rpartition(".")[2]).isidentifier() and not is_named(last)
            if not torch_private.can_clone_lazily(tensor) or tensor.is_shared()
        }
        self._layout = self._read_layout()
        self._aliases: list[torch.Tensor] = []
        self._unmarked: dict[int, torch.Tensor] = {}
        self._elsewhere: dict[torch.device, list[int]] = {}

    def _read_layout(self) -> list[object]:
        dense, tensor = self.dense, torch.Tensor
        with torch_private.without_overrides():
            return [
                *map(torch_private.storage_address, dense),
                *map(tensor.storage_offset, dense),
                *map(_shape, dense),
                *map(tensor.stride, dense),
            ]

    def are_current(self) -> bool:
        """Whether each still has the memory that its alias is on.

        `.to()` gives a tensor another storage. `share_memory_()` and a write to a lazy clone give
        its storage other memory, and free the old, which the alias must then never read.
        """
        return not self.dense or self._layout == self._read_layout()

    def for_call(
        self, attempt: Attempt, copied: Container[str], unmarked: Collection[str]
    ) -> tuple[list[torch.Tensor], list[int]]:
        """A tensor for each, and the indices of those among them that are writable copies."""
        device = attempt.device
        if not self._aliases:
            with torch_private.outside_transforms():
                self._aliases = list(map(self._alias, self.originals))
            # To make an alias of a lazy clone moves it to memory of its own.
            self._layout = self._read_layout()
        elsewhere = self._elsewhere.get(device.torch_device)
        if elsewhere is None:
            elsewhere = [i for i in self._may_move if not device.holds(self.originals[i])]
            self._elsewhere[device.torch_device] = elsewhere
        needs_copies = elsewhere or copied or self._always_copied or attempt.plan.seeks_writes
        if not (needs_copies or unmarked or self._has_subclasses):
            return self._aliases, []
        lent, writable = list(self._aliases), []
        with torch_private.outside_transforms():
            for index in self.indices_of(unmarked):
                if index not in self._unmarked:
                    self._unmarked[index] = self._alias(self.originals[index], is_marked=False)
                lent[index] = self._unmarked[index]
            for index in elsewhere:
                moved = device.fetch(self.originals[index])
                lent[index] = read_only.alias(moved, self.names[index] not in unmarked)
        for index, name in enumerate(self.names):
            if name in copied or name in self._always_copied:
                lent[index] = lent[index].clone()
            elif attempt.plan.seeks_writes and name not in self._unused:
                lent[index] = self._revealing_copy(index, lent[index], device)
            else:
                continue
            writable.append(index)
        return self.with_classes(lent), writable

    def are_usual(self, lent: Sequence[object]) -> bool:
        """Whether this is the list that `for_call` gives every call that needs no copies."""
        return lent is self._aliases

    def indices_of(self, names: Collection[str]) -> list[int]:
        return [index for index, name in enumerate(self.names) if name in names]

    def with_classes(self, lent: list[torch.Tensor]) -> list[torch.Tensor]:
        """With their classes and attributes."""
        with torch_private.outside_transforms():
            for index in self._customized:
                lent[index] = view_like(lent[index], self.originals[index])
        return lent

    def for_trial(self, device: Device, copied: Container[str]) -> list[torch.Tensor]:
        """As `for_call`, but no other call gets the same tensors."""
        tensors = list(map(self._alias, self.originals))
        for index, name in enumerate(self.names):
            if name in self.registered and not device.holds(self.originals[index]):
                tensors[index] = read_only.alias(device.fetch(self.originals[index]))
            if name in copied or name in self._always_copied:
                tensors[index] = tensors[index].clone()
        return self.with_classes(tensors)

    def storages(self, lent: Sequence[torch.Tensor], writable: Sequence[int]) -> list[int]:
        if writable or not self._are_all_dense:
            lent = [tensor for tensor in lent if has_memory(tensor)]
        return list(map(torch_private.storage_id, lent))

    @staticmethod
    def _alias(original: torch.Tensor, is_marked: bool = True) -> torch.Tensor:
        alias = read_only.alias(original, is_marked)
        if type(original) in PLAIN_CLASSES:
            vars(alias).update(vars(original))
        if isinstance(original, torch.nn.Parameter):
            vars(alias)[torch_private.PARAMETER_FLAG] = True
        return alias

    def _revealing_copy(self, index: int, lent: torch.Tensor, device: Device) -> torch.Tensor:
        original = self.originals[index]
        with torch_private.outside_transforms():
            if not has_memory(original):
                rebuilt = torch_private.with_parts(lent, read_only.revealing_copy)
                return lent.clone() if rebuilt is None else rebuilt
            with torch_private.plain_tensors():
                if device.holds(original) and is_worth_sharing(original):
                    return torch_private.lazy_clone(original.detach())
                return read_only.revealing_copy(lent)

    def were_written(
        self, lent: Sequence[torch.Tensor], writable: Sequence[int], overwritten: set[str]
    ) -> list[str]:
        """After an attempt that `seeks_writes`: the names of those that cannot be read-only.

        Those that it did more to than ask for their address are also added to `overwritten`.
        """
        found = [index for index in writable if _was_written(lent[index])]
        for index in found:
            copy = unwrap(lent[index])
            if _count_writes(copy) or differs(self.originals[index], copy):
                overwritten.add(self.names[index])
        return [self.names[index] for index in found]

    def count_writes(self, indices: Sequence[int]) -> list[int]:
        return [_count_writes(self.originals[index]) for index in indices]

    def has_changed(self, index: int, lent: torch.Tensor) -> bool:
        """Whether a call has left other values in its tensor, or might have on other data."""
        lent, original = unwrap(lent), self.originals[index]
        is_written = has_memory(lent) and torch_private.version(lent) > 0
        return (is_written and self.names[index] not in self.registered) or differs(original, lent)

    def forget_aliases(self) -> None:
        self._aliases, self._unmarked = [], {}


class SharedParameters:
    """The tensors in a private copy of a module that stand for parameters which stay in torch.

    They see a write to the user's parameter, since they share its memory, but not an assignment to
    its `.data`. A cast or a move is such an assignment too, and is not followed: the weights that
    JAX holds keep their dtype.
    """

    def __init__(self, module: torch.nn.Module, copy: torch.nn.Module, in_jax: set[str]) -> None:
        in_copy = dict(copy.named_parameters())
        self._pairs = [
            (parameter, in_copy[name])
            for name, parameter in module.named_parameters()
            if name not in in_jax and has_memory(parameter)
        ]
        self._originals = [original for original, _ in self._pairs]
        self._addresses = list(map(torch_private.address, self._originals))

    def catch_up(self) -> None:
        addresses = list(map(torch_private.address, self._originals))
        if addresses == self._addresses:
            return
        kind = operator.attrgetter("shape", "dtype", "device")
        with torch_private.plain_tensors():
            for original, own in self._pairs:
                if kind(original) == kind(own):
                    own.data = original.data
        self._addresses = addresses


def is_worth_sharing(tensor: torch.Tensor) -> bool:
    """Whether to copy it lazily. Torch fails to resize such a copy, as small buffers may need."""
    return (
        has_memory(tensor)
        and tensor.nbytes > _SMALL_BYTES
        and torch_private.can_clone_lazily(tensor)
    )


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if has_memory(tensor):
        return [tensor]
    return [dense for part in torch_private.parts_of(tensor) for dense in _dense_parts(part)]


def _count_writes(tensor: torch.Tensor) -> int:
    """An inference tensor has no count, but torch refuses an operator that would write to it."""
    if tensor.is_inference():
        return 0
    parts = () if type(tensor) in PLAIN_CLASSES else torch_private.parts_of(tensor)
    return torch_private.version(tensor) + sum(map(_count_writes, parts))


def _was_written(copy: torch.Tensor) -> bool:
    if has_memory(copy := unwrap(copy)):
        with torch_private.plain_tensors():
            return read_only.was_written(copy) or torch_private.version(copy) > 0
    return torch_private.version(copy) > 0 or any(map(_was_written, torch_private.parts_of(copy)))
