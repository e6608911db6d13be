"""Skips the large matrix products of a backward pass of which only the graph is wanted.

Forward mode differentiates the backward with respect to its cotangent, and never reads the
backward's values. The graph of `cotangent @ weight` saves `weight` for that, not the product.
"""

from collections.abc import Callable, Sequence

import torch

from torch2jax._optimizations.node_hooks import MATRIX_PRODUCTS, NodeMode, Operator
from torch2jax._programs.attempt import Plugin
from torch2jax._programs.audit import Gradients
from torch2jax._programs.graph import ARBITRARY
from torch2jax._programs.program import Nodes, Program
from torch2jax._runtime.call import Optimizer
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import is_plain, storage_address, unwrap

_SKIPPED = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default}


def optimizer_for(program: Program, device: Device) -> Optimizer | None:
    return (lambda plan, buffers: _SkippedProducts()) if program.passes > 1 else None


class _SkippedProducts(Plugin, NodeMode):
    def hook_backward(self, nodes: Nodes, values_are_used: bool) -> list[Callable[[], None]]:
        if values_are_used:
            return []
        products = [node for node in nodes if type(node).__name__ in MATRIX_PRODUCTS]
        return self.hook([node for node in products if _is_large(node)])

    def switch_on(self, cotangents: Gradients) -> None:
        self._cotangent = _memory(cotangents[0])
        super().switch_on(cotangents)

    def intercept(self, operator: Operator, args: Sequence[torch.Tensor]) -> torch.Tensor | None:
        # Only a product with the node's cotangent is sure to be one that the graph does not save.
        memories = list(map(_memory, args)) if operator in _SKIPPED else [None]
        if None in memories or self._cotangent not in memories:
            return None
        left, right = args
        return left.new_full((*left.shape[:-1], right.shape[-1]), ARBITRARY)


def _is_large(node: torch.autograd.graph.Node) -> bool:
    least = THRESHOLDS.skipped_product_elements
    return any(factor.numel() >= least for factor in torch_private.saved_tensors(node))


def _memory(value: torch.Tensor | None) -> int | None:
    tensor = None if value is None else unwrap(value)
    return storage_address(tensor) if tensor is not None and is_plain(tensor) else None
