"""Tensors that torch refuses to write to, and copies that show whether it would have.

Memory that is not the function's own, be it XLA's or that of a frozen module, is only ever lent
read-only. A write is then refused before it happens. The refusal does not name its tensor, so the
call is repeated on `revealing_copy`s, and from then on gets copies of just those that it wrote to.

Torch counts every request for a writable address as a write, as by `data_ptr()` or `.numpy()`.
Many GPU kernels ask for one only to read, so there `_modules/constants.py` makes an exception.
"""

import torch

from torch2jax import _native
from torch2jax._errors import BridgeError
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory

# Until it is closed, it sees each write that torch refuses, whether or not code catches the error.
RefusalWatch = _native.RefusalWatch
RefusalWatch.set_message(torch_private.WRITE_REFUSED)

mark = torch_private.make_read_only

# Lent memory cannot grow, which torch finds before it finds that the memory is read-only.
RESIZE_REFUSED = "Trying to resize storage that is not resizable"

_LENT = "_torch2jax_is_lent"


class WroteToOriginal(BridgeError):
    """A write has reached a tensor that was lent unmarked. Another attempt would hide that."""


def alias(tensor: torch.Tensor, is_marked: bool = True) -> torch.Tensor:
    """A read-only tensor on the memory of one that stays writable. Call it outside transforms.

    The two share their count of writes, so a graph notices if the owner changes what it has saved.
    """
    if not has_memory(tensor):
        rebuilt = torch_private.with_parts(tensor, lambda part: alias(part, is_marked))
        return tensor.detach() if rebuilt is None else rebuilt
    with torch_private.plain_tensors():
        lent = torch.Tensor.detach(tensor)
        if lent.numel():
            storage = lent.untyped_storage()[:]  # Another storage object, on the same memory.
            setattr(storage, _LENT, True)
            view = torch.empty(0, dtype=lent.dtype, device=lent.device)
            view.set_(storage, lent.storage_offset(), lent.shape, lent.stride())
            if is_marked:
                mark(view)
            if lent.is_conj() or lent.is_neg():
                return lent.clone()
            lent.data = view
    return lent


def is_alias(storage: torch.UntypedStorage) -> bool:
    return getattr(storage, _LENT, False)


def revealing_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy for which `was_written` can tell, however the write was made."""
    return torch_private.lazy_clone(tensor.clone()) if tensor.numel() else tensor.clone()


def was_written(copy: torch.Tensor) -> bool:
    return copy.numel() > 0 and not torch_private.is_lazy_clone(copy)
