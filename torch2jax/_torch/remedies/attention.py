"""Attention from elementary operators, for derivatives beyond the first."""

from typing import Any

import torch

from torch2jax._torch import torch_private
from torch2jax._torch.remedies.row import Operator, Remedy, When


def _attention(
    original: Operator,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: object,
) -> torch.Tensor:
    # With dropout the CPU has only the math form, and CUDA's fused kernels draw other masks.
    if dropout or query.is_nested or not (query.numel() and key.numel() and value.numel()):
        return original(query, key, value, mask, dropout, causal, **options)
    device = query.device.type

    def cast(x: torch.Tensor) -> torch.Tensor:
        """What autocast does on entry to the original. Inside, it is off."""
        eligible = torch.is_autocast_enabled(device) and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(device)) if eligible else x

    query, key, value = cast(query), cast(key), cast(value)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
        mask = cast(mask)
        if causal:  # Fused kernels take both, but the math form takes one.
            shape = (query.shape[-2], key.shape[-2])
            seen = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
            mask, causal = torch.where(seen, mask, -torch.inf), False
    with torch.autocast(device, enabled=False):
        return torch_private.math_attention(query, key, value, mask, 0.0, causal, **options)[0]


def _attention_on_gpu(
    original: Operator, query: torch.Tensor, *args: Any, **options: Any
) -> torch.Tensor:
    if query.is_cpu:
        return original(query, *args, **options)
    return _attention(original, query, *args, **options)


ROWS = (
    Remedy(
        "scaled_dot_product_attention",
        When.BATCHED_DERIVATIVE,
        _attention_on_gpu,
        "The backwards of CUDA's fused kernels have no batching rule, and one fails under vmap.",
        issue="https://github.com/pytorch/pytorch/pull/176265",
    ),
    Remedy(
        "scaled_dot_product_attention",
        When.HIGHER_ORDER,
        _attention,
        "The backwards of the fused kernels have no derivative.",
        issue="https://github.com/pytorch/pytorch/issues/116350",
        nodes="ScaledDotProduct",
    ),
)
