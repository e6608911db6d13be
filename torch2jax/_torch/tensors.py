"""Questions about a tensor's memory, asked past the wrappers of `torch.func`."""

import weakref

import torch

from torch2jax._torch import torch_private

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

StorageRef = weakref.ref[torch.UntypedStorage]

# The plain tensor under all of `torch.func`'s wrappers, with vmap's axes in place.
unwrap = torch.func.debug_unwrap
storage_address = torch_private.storage_address


def tensors_in(value: object) -> list[torch.Tensor]:
    """The value if it is a tensor, or those in its tuples and lists."""
    if issubclass(type(value), torch.Tensor):
        return [value]  # type: ignore[list-item]
    if isinstance(value, (tuple, list)):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    with torch_private.without_overrides():
        base = torch_private.base_of(tensor)
    return tensor if base is None else base


def is_batched(tensor: torch.Tensor) -> bool:
    return unwrap(tensor).dim() != tensor.dim()


def carries_grad(tensor: torch.Tensor) -> bool:
    """Whether a derivative at any level passes through it. `requires_grad` knows only the last."""
    while not tensor.requires_grad:
        wrapper, tensor = tensor, unwrap(tensor, recurse=False)
        if tensor is wrapper:
            return False
    return True


def is_plain(value: object) -> bool:
    """Whether this is a dense tensor that has memory, and nothing wrapped round it."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in PLAIN_CLASSES
        and value.layout == torch.strided
        and unwrap(value) is value
        and not torch_private.is_zero_tensor(value)
    )


def has_memory(tensor: torch.Tensor) -> bool:
    """As `is_plain`, but also for a subclass whose values are in a storage of its own."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    if torch.nn.parameter.is_lazy(tensor) or unwrap(tensor) is not tensor:
        return False
    with torch_private.plain_tensors():
        is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized
        if tensor.layout != torch.strided or is_odd or torch_private.is_zero_tensor(tensor):
            return False
        # Sharded training frees a weight by resizing its storage to 0. To read it would crash.
        return storage_address(tensor) != 0 or not tensor.numel()


def watch_storage(tensor: torch.Tensor) -> StorageRef:
    """A reference that lives for as long as any tensor uses this memory."""
    return weakref.ref(tensor.untyped_storage())


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Equality that holds for NaN, and for dtypes without arithmetic."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if not left.numel():
        return True
    with torch_private.outside_transforms():
        return torch.equal(as_integers(left), as_integers(right))


def differs(original: torch.Tensor, lent: torch.Tensor) -> bool:
    """Whether `lent`, which began as an alias or a copy of `original`, now has other values."""
    if not (has_memory(original) and has_memory(lent)):
        parts = list(zip(*map(torch_private.parts_of, (original, lent)), strict=False))
        return any(differs(*pair) for pair in parts) if parts else torch_private.version(lent) > 0
    with torch_private.plain_tensors():
        if _place(original) == _place(lent):
            return False
        return not same_bits(original, lent.to(original.device))


def are_far_apart(first: torch.Tensor, second: torch.Tensor, rounding: float) -> bool:
    """Whether two inexact results differ by more than `rounding` times the norm of the first.

    The same kernels may add in another order, on other threads or on a GPU.
    """
    wide = torch.complex128 if first.is_complex() else torch.float64
    first, second = (result.to(wide).nan_to_num(0, 1, -1) for result in (first, second))
    return bool(torch.dist(first, second) > rounding * torch.linalg.vector_norm(first))


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return torch_private.address(tensor), tensor.shape, tensor.stride(), tensor.dtype


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    return flat.as_strided(flat.shape, (1,)).view(kinds.get(flat.itemsize, torch.int64))
