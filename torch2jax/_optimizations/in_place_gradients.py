"""Has a backward pass compute its large results in XLA's buffers, which saves copying them.

One run learns which product becomes which result, and later runs give that product `out=`. A wrong
guess costs only time: a result that is not exactly in its place is copied there.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch

from torch2jax._optimizations.node_hooks import MATRIX_PRODUCTS, NodeMode, Operator
from torch2jax._programs.attempt import Plan, Plugin
from torch2jax._programs.program import Indices, Nodes, Program
from torch2jax._runtime.buffers import Buffers
from torch2jax._runtime.call import Optimizer
from torch2jax._runtime.input_guard import move_kept
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import StorageRef, is_plain, storage_address, watch_storage
from torch2jax._torch.torch_private import address

_aten = torch.ops.aten
_WITH_OUT = {
    _aten.mul.Tensor: _aten.mul.out,
    _aten.mm.default: _aten.mm.out,
    _aten.bmm.default: _aten.bmm.out,
}
_NODES = {*MATRIX_PRODUCTS, "MulBackward0", "MvBackward0", "AddmvBackward0", "DotBackward0"}

# A product of a backward pass: its number, its operator, and its factors' shapes and dtypes.
Step = Hashable
# The result that a product makes, and the shape in which it makes it.
Place = tuple[int, Indices]


def optimizer_for(program: Program, device: Device) -> Optimizer | None:
    least, chunk_size = THRESHOLDS.in_place_gradient_bytes, program.function.options.chunk_size
    large = [index for index, spec in enumerate(program.outputs) if spec.nbytes >= least]
    in_chunks = chunk_size and max(program.rows, default=0) > chunk_size
    # An older torch could not move a result that a hook keeps out of XLA's memory.
    if not (large and program.passes and torch_private.CAN_MOVE_STORAGE) or in_chunks:
        return None
    return functools.partial(_plugin, _ResultPlaces(large)) if device.copies_are_costly else None


class _ResultPlaces:
    def __init__(self, large: list[int]) -> None:
        self.large = large
        self.places: dict[Step, Place] | None = None  # None until a run has looked for some.


def _plugin(known: _ResultPlaces, plan: Plan, buffers: Buffers) -> Plugin:
    return Plugin() if known.places == {} else _InPlaceGradients(known, buffers)


class _InPlaceGradients(Plugin, NodeMode):
    def __init__(self, known: _ResultPlaces, buffers: Buffers) -> None:
        self._known, self._places, self._buffers = known, known.places, buffers
        self._outputs: dict[int, torch.Tensor] = {}
        self._lent: list[StorageRef] = []
        self._count = 0
        self._made: dict[int, tuple[Step, torch.dtype, Indices, Indices]] = {}  # By address.
        self._candidates: list[tuple[Step, Place, StorageRef]] = []

    def hook_backward(self, nodes: Nodes, values_are_used: bool) -> list[Callable[[], None]]:
        if not values_are_used:
            return []
        if not self._outputs:
            self._outputs = {index: self._buffers.output(index) for index in self._known.large}
            self._lent = [watch_storage(output) for output in self._outputs.values()]
        watched = [node for node in nodes if type(node).__name__ in _NODES]
        gain = sum(output.nbytes for output in self._outputs.values())
        return (
            self.hook(watched) if len(watched) * THRESHOLDS.in_place_bytes_per_node <= gain else []
        )

    def intercept(self, operator: Operator, args: Sequence[torch.Tensor]) -> torch.Tensor | None:
        if operator not in _WITH_OUT or not all(map(is_plain, args)):
            return None
        self._count += 1
        step = (self._count, operator, *((tensor.shape, tensor.dtype) for tensor in args))
        if self._places is None:
            made = operator(*args)
            self._made[address(made)] = step, made.dtype, made.shape, made.stride()
            return made
        index, shape = self._places.get(step, (-1, ()))
        if index < 0 or math.prod(shape) != self._outputs[index].numel():
            return None
        return _WITH_OUT[operator](*args, out=self._outputs[index].view(shape))

    def results_to_write(self, results: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """The results that are not in place, in memory that writing the others leaves alone."""
        addresses = {address(output) for output in self._outputs.values() if self._places}
        left = {}
        for index, result in results.items():
            if not is_plain(result):
                left[index] = result.clone() if addresses else result
            elif storage_address(result) not in addresses:
                left[index] = result
                self._note_candidate(index, result)
            elif not self._is_in_place(index, result):
                left[index] = result.clone()
        return left

    def _is_in_place(self, index: int, result: torch.Tensor) -> bool:
        is_there = index in self._outputs and result.is_set_to(self._outputs[index])
        return is_there and not (result.is_conj() or result.is_neg())

    def _note_candidate(self, index: int, result: torch.Tensor) -> None:
        if index in self._outputs and address(result) in self._made:
            step, dtype, shape, strides = self._made.pop(address(result))
            same_order = (result.shape, result.stride()) == (shape, strides) or (
                result.is_contiguous() and result.numel() == math.prod(shape)
            )
            if same_order and result.dtype == dtype:
                self._candidates.append((step, (index, shape), watch_storage(result)))

    def finish(self, succeeded: bool) -> Indices:
        self._outputs = {}
        if succeeded and self._places is None:  # Leave out the results that a hook has kept.
            dropped = [(step, place) for step, place, kept in self._candidates if kept() is None]
            self._known.places = dict(dropped)
        for storage in self._lent:
            if storage() is not None:  # A hook kept a gradient.
                self._known.places = {}
                move_kept(storage)
        self._lent = []
        return ()
