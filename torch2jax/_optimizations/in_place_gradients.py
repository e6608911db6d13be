"""Has a backward pass compute its large results in XLA's buffers, which saves copying them.

One run learns which product becomes which result, and later runs give that product `out=`. A wrong
guess costs only time: a result that is not exactly in its place is copied there.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch2jax._optimizations import node_hooks
from torch2jax._programs.program import Guesses, Program, Tensors
from torch2jax._torch import torch_private

_aten = torch.ops.aten
_WITH_OUT = {
    _aten.mul.Tensor: _aten.mul.out,
    _aten.mm.default: _aten.mm.out,
    _aten.bmm.default: _aten.bmm.out,
}
_NODES = {*node_hooks.PRODUCTS, "MulBackward0", "MvBackward0", "AddmvBackward0", "DotBackward0"}
_LEAST_BYTES = 8 * 2**20
# Watching a node takes about as long as copying this much.
_BYTES_PER_NODE = 2**20


def large_results(program: Program) -> list[int]:
    # An older torch could not move a result that a hook keeps out of XLA's memory.
    if not (program.passes and torch_private.CAN_MOVE_STORAGE):
        return []
    return [index for index, spec in enumerate(program.outputs) if spec.nbytes >= _LEAST_BYTES]


class Destinations(torch_private.DispatchMode):
    """One attempt's way to the outputs at `large`. Without `guesses`, it makes some."""

    def __init__(self, outputs: Tensors, large: list[int], guesses: Guesses | None) -> None:
        super().__init__()
        self._outputs, self._large, self._guesses = outputs, large, guesses
        self._count = 0
        self._made: dict[int, Any] = {}  # By address, the step that made a tensor, and its layout.
        self._candidates: list[Any] = []
        self._used: set[int] = set()

    def during(self, nodes: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Watch those nodes of a backward pass that could make a result."""
        watched = [node for node in nodes if type(node).__name__ in _NODES]
        gain = sum(self._outputs[index].nbytes for index in self._large)
        return node_hooks.during(watched if len(watched) * _BYTES_PER_NODE <= gain else (), self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WITH_OUT or types or not all(map(node_hooks.is_plain, args)):
            return func(*args, **(kwargs or {}))
        self._count += 1
        step = (self._count, func, *((tensor.shape, tensor.dtype) for tensor in args))
        if self._guesses and step in self._guesses:
            index, shape = self._guesses[step]
            if math.prod(shape) == self._outputs[index].numel():
                self._used.add(index)
                return _WITH_OUT[func](*args, out=self._outputs[index].view(shape))
        made = func(*args)
        if self._guesses is None:
            self._made[made.data_ptr()] = step, made.dtype, made.shape, made.stride()
        return made

    def still_to_write(self, results: Tensors) -> dict[int, torch.Tensor]:
        """The results that are not in place, in memory that writing the others leaves alone."""
        buffers = {self._outputs[index].data_ptr() for index in self._used}
        left = {}
        for index, result in enumerate(results):
            if not node_hooks.is_plain(result):
                left[index] = result.clone() if buffers else result
            elif result.untyped_storage().data_ptr() not in buffers:
                left[index] = result
                self._note(index, result)
            elif not result.is_set_to(self._outputs[index]) or result.is_conj() or result.is_neg():
                left[index] = result.clone()
        return left

    def _note(self, index: int, result: torch.Tensor) -> None:
        if index in self._large and result.data_ptr() in self._made:
            step, dtype, shape, strides = self._made.pop(result.data_ptr())
            same_order = (result.shape, result.stride()) == (shape, strides) or (
                result.is_contiguous() and result.numel() == math.prod(shape)
            )
            if same_order and result.dtype == dtype:
                self._candidates.append((step, (index, shape), torch_private.watch_storage(result)))

    def guesses(self) -> Guesses:
        """What the attempt taught, once its results are dropped, less those that a hook kept."""
        return {step: place for step, place, watched in self._candidates if watched.expired()}
