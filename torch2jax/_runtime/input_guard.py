"""Guards XLA's memory, which torch must neither write to nor keep."""

import gc
import operator
from collections.abc import Mapping

import torch

from torch2jax._errors import BridgeError, TryAgain, WriteRefused
from torch2jax._programs.attempt import Attempt
from torch2jax._programs.program import Nodes, Program
from torch2jax._runtime.buffers import Buffers
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import read_only, torch_private
from torch2jax._torch.tensors import PLAIN_CLASSES, StorageRef, has_memory, unwrap, watch_storage


class InputGuard:
    """The inputs of one attempt. A small one on the CPU is a copy, and any other is read-only."""

    _succeeded = False
    _refusals: read_only.RefusalWatch | None = None  # Set where the function gets read-only memory.
    _versions: list[int] | None = None  # Set where the inputs are `revealing_copy`s.

    def __init__(self, program: Program, attempt: Attempt, buffers: Buffers) -> None:
        self._program, self._attempt, self._buffers = program, attempt, buffers
        self.inputs: list[torch.Tensor] = []
        self._shared: dict[int, StorageRef] = {}
        self._copies: dict[int, StorageRef] = {}

    def take_inputs(self) -> None:
        attempt, limit = self._attempt, THRESHOLDS.copied_input_bytes
        skipped = self._program.inputs_in_graph if attempt.plan.expects_graph else 0
        self.inputs = inputs = self._buffers.inputs(limit, skipped)
        large = self._buffers.uncopied(limit, skipped)
        if large or self._program.function.is_module:
            self._refusals = read_only.RefusalWatch()
        is_revealing = attempt.plan.is_revealing
        if not (large or is_revealing):
            return
        in_xlas_memory = {index: inputs[index] for index in large}
        lent = [plugin.inputs_to_share(in_xlas_memory) for plugin in attempt.plugins]
        if is_revealing:
            inputs[:] = map(read_only.revealing_copy, inputs)
            self._versions = list(map(torch_private.version, inputs))
            if not attempt.plan.may_tape:
                self._copies = {index: watch_storage(inputs[index]) for index in large}
        elif self._program.output_aliases:
            for plugin in attempt.plugins:
                attempt.observed.overwritten_inputs |= plugin.inputs_to_overwrite(in_xlas_memory)
        for index in () if is_revealing else large:
            # A taped graph outlives the call, and so XLA's loan of its memory.
            if attempt.plan.may_tape and not any(index in indices for indices in lent):
                inputs[index] = inputs[index].clone()
            else:
                self._shared[index] = watch_storage(inputs[index])
            if index not in attempt.observed.overwritten_inputs:
                read_only.mark(inputs[index])
        for plugin in attempt.plugins:
            plugin.note_inputs(inputs)

    def check_writes(self) -> None:
        """The one place where writes to inputs are found. It raises if one spoils the attempt."""
        program, attempt = self._program, self._attempt
        if self._refusals and self._refusals.saw_refusal() and not attempt.plan.seeks_writes:
            raise WriteRefused("writes to a tensor that is read-only")
        # A write to a copy does harm only if the copy is a weight's, or if rows or derivatives
        # read it again.
        watched = program.function.weights if program.is_plain else len(self.inputs)
        if self._versions is None:
            written = self._buffers.changed(self.inputs[:watched], THRESHOLDS.copied_input_bytes)
        else:
            written = [
                index
                for index, (copy, old) in enumerate(zip(self.inputs, self._versions, strict=True))
                if read_only.was_written(copy) or torch_private.version(copy) != old
            ]
        if attempt.observed.find_written_constants:
            attempt.observed.written_constants |= {*attempt.observed.find_written_constants()}
            attempt.observed.find_written_constants = None
        if written:
            attempt.observed.written_inputs = [*attempt.observed.written_inputs, *written]
            if written[0] < watched:
                raise TryAgain("writes to an input that is read again")

    def check_nothing_kept(self) -> None:
        self._succeeded = True
        self._drop_tensors()
        if not (self._shared or self._copies):
            return
        # What outlives a taped forward may be held by its graph alone, which teaches nothing.
        watched = {} if self._attempt.plan.may_tape else self._shared | self._copies
        self._attempt.observed.kept_inputs = [
            i for i, storage in watched.items() if storage() is not None
        ]
        if stranded := self._move_kept_inputs():
            raise BridgeError(
                f"kept {', '.join(stranded)} after the call, in a way that this version of torch "
                "cannot move out of JAX's memory. Do not read it; pass copy_inputs=True."
            )

    def release(self) -> None:
        """Make sure that nothing points into XLA's buffers, however the attempt ended."""
        if self._refusals:
            self._refusals.close()
        if not self._succeeded:
            self._drop_tensors()
        if self._shared:
            self._move_kept_inputs()

    def _drop_tensors(self) -> None:
        self.inputs.clear()
        for plugin in self._attempt.plugins:
            for index in plugin.finish(self._succeeded):
                self._shared.pop(index, None)

    def _move_kept_inputs(self) -> list[str]:
        """Returns the names of those that could not be moved."""
        stranded = move_all_kept(self._shared)
        self._shared = {}
        return [self._program.inputs[index].name for index in stranded]


def move_kept(watched: StorageRef) -> bool:
    """Give a storage that still lives memory of its own. Says whether none is left on XLA's."""
    return not move_all_kept({0: watched})


def move_all_kept(watched: Mapping[int, StorageRef], nodes: Nodes = ()) -> list[int]:
    """Returns the keys of those that are left on XLA's memory. `nodes` may have saved some."""
    alive = [storage for storage in map(operator.call, watched.values()) if storage is not None]
    if not alive or all(map(torch_private.move_to_own_memory, alive)):
        return []
    _move_tensors(alive, nodes)
    del alive
    return [key for key, reference in watched.items() if reference() is not None]


def _move_tensors(storages: list[torch.UntypedStorage], nodes: Nodes) -> None:
    """Where torch cannot re-point a storage, re-point each tensor on it that Python can reach."""
    gc.collect()
    copies = {storage: storage.clone() for storage in storages}
    pending = gc.get_objects()
    pending += [tensor for node in nodes for tensor in torch_private.saved_tensors(node)]
    for found in pending:
        if type(found) in PLAIN_CLASSES:
            # Maybe only this tensor holds its base, or what it wraps for `torch.func`.
            pending.append(torch_private.base_of(found))
            if unwrap(found) is not found:
                pending.append(unwrap(found))
            elif has_memory(found) and found.untyped_storage() in copies:
                copy = copies[found.untyped_storage()]
                moved = torch.empty(0, dtype=found.dtype, device=found.device)
                moved.set_(copy, found.storage_offset(), found.shape, found.stride())
                found.data = moved.conj() if found.is_conj() else moved
