"""Guards XLA's memory: torch ignores read-only flags, and may keep what it is lent."""

import gc
import sys

import torch

from torch2jax._errors import BridgeError
from torch2jax._programs import tape
from torch2jax._programs.program import Attempt, Program
from torch2jax._runtime.buffers import Buffers
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import StorageRef, same_bits, watch_storage
from torch2jax._torch.transform_watch import StrategyCannotWork

# Reading all of a large model's weights twice more would take longer than many a call does.
_CHECKED_WEIGHT_BYTES = 16 * 2**10


class InputWasWritten(BridgeError):
    """No other strategy can be tried, since the operand's values are gone."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"wrote to {name}, which it had not done before. If that was shared, the JAX array has "
            "changed. Pass copy_inputs=True, or clone it."
        )


class InputGuard:
    """The inputs of one attempt: copies where XLA's own memory would not be safe to share."""

    def __init__(self, program: Program, attempt: Attempt, buffers: Buffers) -> None:
        self._program, self._attempt, self._buffers = program, attempt, buffers
        self.inputs: list[torch.Tensor] = []
        self._shared: dict[int, StorageRef] = {}
        self._copies_of_large: dict[int, StorageRef] = {}
        self._versions: list[int] = []
        # Aliases, whose shape and strides the user's code cannot change, and their checksums.
        self._checked: dict[int, tuple[torch.Tensor, int]] | None = None
        self._succeeded = False

    def take_inputs(self) -> None:
        program, attempt, limit = self._program, self._attempt, THRESHOLDS.copied_input_bytes
        if not program.is_plain and program.input_bytes <= THRESHOLDS.copied_total_bytes:
            limit = program.input_bytes
        self.inputs += self._buffers.inputs(limit)
        large = {index: self.inputs[index] for index in self._buffers.uncopied(limit)}
        if attempt.may_tape and program.input_bytes >= tape.limit(attempt.device):
            attempt.may_tape = False
        lent = [plugin.inputs_to_share(large) for plugin in attempt.plugins]
        copies_all = attempt.first_run or program.function.options.copy_inputs
        for index, tensor in large.items():
            # A taped graph outlives the call, and so XLA's loan of its memory.
            outlives_call = attempt.may_tape and not any(index in indices for indices in lent)
            if copies_all or outlives_call or index in program.history.kept_inputs:
                self.inputs[index] = tensor.clone()
                if attempt.first_run and not attempt.may_tape:
                    self._copies_of_large[index] = watch_storage(self.inputs[index])
            else:
                self._shared[index] = watch_storage(tensor)
        self._versions = list(map(torch_private.version, self.inputs))
        for plugin in attempt.plugins:
            plugin.note_inputs(self.inputs)
        attempt.before_user_code = self._take_checksums

    def _take_checksums(self) -> None:
        """The version counter misses writes through `.data`, `.numpy()` and raw pointers.

        This waits until the user's code is about to run, which a backward from the tape never does.
        """
        if self._checked is None and not self._attempt.first_run:
            # A write to a copy is harmless, unless rows or derivatives go on to read that copy.
            rereads = self._program.rows or self._program.passes
            with torch_private.outside_transforms():
                self._checked = {
                    index: (alias := self.inputs[index].detach(), self._checksum(index, alias))
                    for index in (range(len(self.inputs)) if rereads else self._shared)
                }

    def _checksum(self, index: int, tensor: torch.Tensor) -> int:
        is_weight = index < self._program.function.weights
        most_bytes = _CHECKED_WEIGHT_BYTES if is_weight else sys.maxsize
        return self._attempt.device.checksum(tensor, most_bytes)

    def check_writes(self) -> None:
        """The one place where writes to inputs are found."""
        versions = list(map(torch_private.version, self.inputs))
        written = {
            index
            for index, (alias, checksum) in (self._checked or {}).items()
            if self._checksum(index, alias) != checksum
        }
        if versions != self._versions:
            written |= {i for i, version in enumerate(versions) if version != self._versions[i]}
        if self._attempt.first_run:
            pairs = enumerate(zip(self.inputs, self._buffers.inputs(0), strict=True))
            written |= {index for index, pair in pairs if not same_bits(*pair)}
        self._attempt.written_inputs = sorted(written)
        for index in written & self._shared.keys():
            raise InputWasWritten(self._program.inputs[index].name)
        if written and not self._program.is_plain:
            raise StrategyCannotWork("writes to an input that is read again")

    def check_nothing_kept(self) -> None:
        self._succeeded = True
        self._drop_tensors()
        watched = self._shared | self._copies_of_large
        self._attempt.kept_inputs = [i for i, storage in watched.items() if storage() is not None]
        if stranded := self._move_kept_inputs():
            raise BridgeError(
                f"kept {', '.join(stranded)} after the call, in a way that this version of torch "
                "cannot move out of JAX's memory. Do not read it; pass copy_inputs=True."
            )

    def release(self) -> None:
        """Make sure that nothing points into XLA's buffers, however the attempt ended."""
        if not self._succeeded:
            self._drop_tensors()
        self._move_kept_inputs()

    def _drop_tensors(self) -> None:
        self.inputs.clear()
        self._checked = {}
        self._attempt.before_user_code = _nothing  # Or the two would keep each other alive.
        for plugin in self._attempt.plugins:
            for index in plugin.finish(self._succeeded):
                del self._shared[index]

    def _move_kept_inputs(self) -> list[str]:
        """Returns the names of those that could not be moved."""
        stranded = [index for index, storage in self._shared.items() if not move_kept(storage)]
        self._shared = {}
        return [self._program.inputs[index].name for index in stranded]


def _nothing() -> None:
    pass


def move_kept(watched: StorageRef) -> bool:
    """Give a storage that still lives memory of its own. Says whether none is left on XLA's."""
    storage = watched()
    if storage is None or torch_private.move_to_own_memory(storage):
        return True
    _move_tensors(storage)
    del storage
    return watched() is None


def _move_tensors(storage: torch.UntypedStorage) -> None:
    """Where torch cannot re-point a storage, re-point each tensor on it that Python can reach."""
    gc.collect()
    copy = storage.clone()
    for found in gc.get_objects():
        if type(found) in (torch.Tensor, torch.nn.Parameter) and found.layout == torch.strided:
            try:
                if found.untyped_storage() is not storage:
                    continue
            except RuntimeError:  # A wrapper of `torch.func` has no storage.
                continue
            moved = torch.empty(0, dtype=found.dtype, device=found.device)
            moved.set_(copy, found.storage_offset(), found.shape, found.stride())
            found.data = moved.conj() if found.is_conj() else moved
