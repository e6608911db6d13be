"""The options that `torch2jax` and `wrap_module` share."""

import contextlib
import dataclasses
from typing import Any

import torch

VMAP_METHODS = ("auto", "sequential", "expand_dims", "broadcast_all")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    output_shapes: Any = None
    use_torch_vjp: bool = True
    vmap_method: str = "auto"
    chunk_size: int | None = None
    autocast: torch.dtype | None = None
    copy_inputs: bool = False
    stateful: bool = False
    lock: bool | contextlib.AbstractContextManager[object] = True
    out_specs: object = None
    # These are wrap-torch2jax's.
    example_kw: Any = None
    nondiff_argnums: tuple[int, ...] | None = None
    nondiff_mask: tuple[bool, ...] | None = None

    def __post_init__(self) -> None:
        if self.vmap_method not in VMAP_METHODS:
            raise ValueError(f"vmap_method must be one of {VMAP_METHODS}, not {self.vmap_method!r}")
        size = self.chunk_size
        if size is not None and (
            isinstance(size, bool) or not hasattr(size, "__index__") or size < 1
        ):
            raise ValueError(f"chunk_size must be a positive integer or None, not {size!r}")
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"autocast must be torch.bfloat16, torch.float16 or None, not {self.autocast!r}"
            )
        if not isinstance(self.lock, bool) and not hasattr(self.lock, "__enter__"):
            raise TypeError(f"lock must be True, False or a lock, not {self.lock!r}")
