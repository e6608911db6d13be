"""The dtypes that both sides have, and how 64-bit ones narrow."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
TO_JAX: dict[torch.dtype, np.dtype] = {getattr(torch, name): jnp.dtype(name) for name in _NAMES}
TO_TORCH = {theirs: ours for ours, theirs in TO_JAX.items()}

_NARROW = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def to_torch(dtype: Any, what: str) -> torch.dtype:
    """The torch dtype for a dtype of either side; `what` names its owner in the error."""
    try:
        found = dtype if isinstance(dtype, torch.dtype) else TO_TORCH.get(np.dtype(dtype))
    except TypeError:
        found = None
    if found is None or found not in TO_JAX:
        remedy = "Pass a JAX key as rng=" if str(dtype).startswith("key<") else "Cast it first"
        raise TypeError(f"{what} has dtype {dtype}, which JAX and torch do not share. {remedy}.")
    return found


def canonical(dtype: torch.dtype, x64: bool) -> torch.dtype:
    """The dtype in which JAX holds values of `dtype`."""
    return dtype if x64 else _NARROW.get(dtype, dtype)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def overflow(wide: torch.Tensor, dtype: torch.dtype) -> str | None:
    """The complaint if narrowing to `dtype` would change an integer."""
    if is_inexact(dtype):
        return None
    if wide.dim() == 0:  # Each BatchNorm has such a counter, so this must be quick.
        fits = torch.iinfo(dtype).min <= wide.item() <= torch.iinfo(dtype).max
    else:
        fits = torch.equal(wide.to(dtype).to(wide.dtype), wide)
    if fits:
        return None
    return (
        f"holds {TO_JAX[wide.dtype]} values that do not fit {TO_JAX[dtype]}. "
        "Enable 64-bit types with jax.config.update('jax_enable_x64', True)."
    )
