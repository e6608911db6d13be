"""Lets a plain call update a large operand, such as a key-value cache, without copying it.

Where tracing saw the function return an operand, the custom call gives that operand and that result
one buffer (`Program.output_aliases`). XLA copies the operand first unless it was donated or is a
loop's carry, so the buffer is the call's own, and no array of JAX's can change.

A first run still works on copies. A later attempt that writes to the buffer cannot be repeated,
because the operand's old values are gone: `_runtime/learning.py` raises an error instead.
"""

import collections
import functools
from collections.abc import Set

import torch

from torch2jax._programs.attempt import Plan, Plugin
from torch2jax._programs.program import Program
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.call import Optimizer
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import is_plain, storage_address
from torch2jax._torch.torch_private import address


def optimizer_for(program: Program, device: Device) -> Optimizer | None:
    return functools.partial(_InPlaceOperands, program) if program.output_aliases else None


class _InPlaceOperands(Plugin):
    def __init__(self, program: Program, plan: Plan, buffers: Buffers) -> None:
        self._program = program
        self._places = {
            index: address(buffers.output(index)) for index in program.output_aliases.values()
        }

    def inputs_to_overwrite(self, in_xlas_memory: dict[int, torch.Tensor]) -> Set[int]:
        function, addresses = self._program.function, {}
        wants_copies = function.options.copy_inputs or function.traits.avoids_overwriting
        if not (wants_copies or function.expects_trial()):
            addresses = {index: address(operand) for index, operand in in_xlas_memory.items()}
        # XLA may pass one buffer twice, and a write must not show in the other operand.
        uses = collections.Counter(addresses.values())
        written = function.traits.written_inputs | function.updated_inputs
        return {
            operand
            for operand, result in self._program.output_aliases.items()
            if operand in written and operand not in function.traits.kept_inputs
            if addresses.get(operand) == self._places[result] and uses[addresses[operand]] == 1
        }

    def results_to_write(self, results: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """On other data, a result may be a view of an operand that another result overwrites."""
        places, left = set(self._places.values()), {}
        for index, result in results.items():
            if is_plain(result) and storage_address(result) not in places:
                left[index] = result
            elif not _lies_at(result, self._places.get(index)):
                left[index] = result.clone()
        return left


def _lies_at(result: torch.Tensor, place: int | None) -> bool:
    is_as_stored = is_plain(result) and not (result.is_conj() or result.is_neg())
    return is_as_stored and result.is_contiguous() and address(result) == place
