"""Guards XLA's memory: torch ignores read-only flags, and may keep what it is lent."""

import gc
from collections.abc import Container, Iterable
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._optimizations.shared_weights import Custody
from torch2jax._programs.program import Program, Tensors
from torch2jax._torch import torch_private


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Equality that holds for NaN, and for dtypes without arithmetic."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if not left.numel():
        return True
    with torch_private.outside_transforms():
        left, right = (_as_integers(tensor) for tensor in (left, right))
        return torch.equal(left, right)


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    return flat.as_strided(flat.shape, (1,)).view(kinds.get(flat.itemsize, torch.int64))


class OperandChanged(BridgeError):
    """No other route can be tried, since the operand's values are gone."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"wrote to {name}, which it had not done before. If that was shared, the JAX array has "
            "changed. Pass copy_inputs=True, or clone it."
        )


class Loan:
    """The operands of one attempt, with copies in place of those that are not safe to share."""

    def __init__(
        self,
        program: Program,
        inputs: Tensors,
        shared: list[int],
        taping: bool,
        borrowed: Container[int] = (),
    ) -> None:
        """A taped graph outlives the call, so it gets copies of all but the `borrowed`."""
        self._program, self._inputs, self._shared, self._taping = program, inputs, shared, taping
        plan = program.plan
        self._learning = plan.learning
        if plan.learning:
            self._copied: Iterable[int] = range(len(inputs))
        elif taping or program.function.options.copy_inputs:
            self._copied = [index for index in shared if index not in borrowed]
        else:
            self._copied = [index for index in shared if index in plan.copied]
        self.tensors = list(inputs)
        for index in self._copied:
            self.tensors[index] = inputs[index].clone()
        self._versions = [torch_private.version(tensor) for tensor in self.tensors]

    def check_writes(self) -> bool:
        """Whether a write to a copy spoilt the attempt. One to anything else is an error."""
        program, plan = self._program, self._program.plan
        written = [
            index
            for index, tensor in enumerate(self.tensors)
            if torch_private.version(tensor) != self._versions[index]
            or (self._learning and not same_bits(tensor, self._inputs[index]))
        ]
        if not written:
            return False
        plan.copied.update(dict.fromkeys(written, "the function writes to it"))
        # Rows, chunks and derivatives read an operand more than once; a plain call does not.
        spoilt = program is not program.function
        habits = program.function.habits
        was_isolated, habits.isolate = habits.isolate, habits.isolate or spoilt
        for index in written:
            if index not in self._copied and (spoilt or index in self._shared):
                raise OperandChanged(program.inputs[index].name)
        return spoilt and not was_isolated

    def note_kept(self) -> None:
        """After the first run, learn which copies the user's code still holds."""
        if self._learning and not self._taping:
            watched = {
                index: torch_private.watch_storage(self.tensors[index]) for index in self._shared
            }
            self.tensors.clear()
            for index, storage in watched.items():
                if not storage.expired():
                    self._program.plan.copied.setdefault(index, "the function keeps it")


class Lease:
    """Makes sure that nothing points into XLA's buffers once the call that lent them ends."""

    def __init__(self, program: Program, inputs: list[torch.Tensor], shared: list[int]) -> None:
        self._program, self._lent = program, [inputs]
        self._inputs = {index: torch_private.watch_storage(inputs[index]) for index in shared}
        self._outputs: dict[int, Any] = {}
        self._handed_over: Custody | None = None
        self.claimed: list[Custody] = []

    def add_outputs(self, outputs: list[torch.Tensor], lent: list[int]) -> None:
        self._lent.append(outputs)
        self._outputs = {index: torch_private.watch_storage(outputs[index]) for index in lent}

    def hand_over(self, custody: Custody) -> None:
        self._handed_over = custody
        for index in custody.borrowed:
            del self._inputs[index]

    def end(self) -> None:
        for tensors in self._lent:
            tensors.clear()
        if self._handed_over:
            self._handed_over.end_forward()
        written = [index for custody in self.claimed for index in custody.end_backward()]
        program, stranded = self._program, []
        for index, watched in self._inputs.items():
            if not watched.expired():
                program.plan.copied[index] = "the function keeps it"
                if not _move(watched):
                    stranded.append(program.inputs[index].name)
        for watched in self._outputs.values():
            if not watched.expired():  # A hook kept a gradient.
                program.plan.guesses = {}
                _move(watched)
        if written:
            raise OperandChanged(program.inputs[written[0]].name)
        if stranded:
            raise BridgeError(
                f"kept {', '.join(stranded)} after the call, in a way that this version of torch "
                "cannot move out of JAX's memory. Do not read it; pass copy_inputs=True."
            )


def _move(watched: Any) -> bool:
    """Give a storage memory of its own, and say whether nothing is left on XLA's."""
    storage = torch_private.surviving_storage(watched)
    if storage is None or torch_private.move_to_own_memory(storage):
        return True
    _move_tensors(storage)
    del storage
    return watched.expired()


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
