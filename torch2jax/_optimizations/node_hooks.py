"""Spares single nodes of a backward pass some work, through a dispatch mode that lasts for one."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch2jax._torch import torch_private

PRODUCTS = {"MmBackward0", "AddmmBackward0", "BmmBackward0", "BaddbmmBackward0"}
_SKIPPED = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default}
# With a smaller cotangent, a product costs less than the mode that skips it.
_LEAST_SKIPPED = 2**15
# For a cotangent whose value does not matter. Zero would hide a part that leaves autograd.
ARBITRARY = 2.0**-4


@contextlib.contextmanager
def during(nodes: Sequence[Any], mode: torch_private.DispatchMode) -> Iterator[None]:
    # If a node raises, autograd puts the thread's modes back by itself.
    with contextlib.ExitStack() as hooks:
        for node in itertools.filterfalse(torch_private.unpacks_by_hook, nodes):
            hooks.enter_context(node.register_prehook(mode.switch_on))
            hooks.enter_context(node.register_hook(mode.switch_off))
        yield


class _SkippedProducts(torch_private.DispatchMode):
    """Only a product with the node's cotangent is sure to be one that the graph does not save."""

    def switch_on(self, cotangents: Sequence[Any]) -> None:
        self._cotangent = _memory(cotangents[0])
        super().switch_on(cotangents)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        memories = list(map(_memory, args)) if func in _SKIPPED else [None]
        if None in memories or self._cotangent not in memories:
            return func(*args, **(kwargs or {}))
        left, right = args
        return left.new_full((*left.shape[:-1], right.shape[-1]), ARBITRARY)


def _memory(value: Any) -> int | None:
    tensor = None if value is None else torch_private.unwrap(value)
    return tensor.untyped_storage().data_ptr() if tensor is not None and is_plain(tensor) else None


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor that has memory, and nothing wrapped round it."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and torch_private.unwrap(value) is value
        and not torch_private.is_zero_tensor(value)
    )


def without_products(nodes: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Skip the large matrix products of a backward pass of which only the graph is wanted."""
    large = [
        node
        for node in nodes
        if type(node).__name__ in PRODUCTS
        and math.prod(torch_private.cotangent_shape(node)) >= _LEAST_SKIPPED
    ]
    return during(large, _SkippedProducts()) if large else contextlib.nullcontext()
