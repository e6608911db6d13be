"""Spares single nodes of a backward pass some work, through a dispatch mode that lasts for one."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch2jax import _internals

PRODUCTS = {"MmBackward0", "AddmmBackward0", "BmmBackward0", "BaddbmmBackward0"}
_SKIPPED = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default}
# With a smaller cotangent, a product costs less than the mode that skips it.
_LEAST_SKIPPED = 2**15
# For a cotangent whose value does not matter. Zero would hide a part that leaves autograd.
ARBITRARY = 2.0**-4


@contextlib.contextmanager
def during(nodes: Sequence[Any], mode: _internals.DispatchMode) -> Iterator[None]:
    # If a node raises, autograd puts the thread's modes back by itself.
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_prehook(mode.switch_on))
            hooks.enter_context(node.register_hook(mode.switch_off))
        yield


class _SkippedProducts(_internals.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _SKIPPED or types or any(x.layout != torch.strided for x in args):
            return func(*args, **(kwargs or {}))
        left, right = args
        return left.new_full((*left.shape[:-1], right.shape[-1]), ARBITRARY)


def without_products(nodes: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Skip the large matrix products of a backward pass of which only the graph is wanted."""
    large = [
        node
        for node in nodes
        if type(node).__name__ in PRODUCTS
        and math.prod(_internals.cotangent_shape(node)) >= _LEAST_SKIPPED
    ]
    return during(large, _SkippedProducts()) if large else contextlib.nullcontext()
