"""Call real PyTorch code from JAX as if it were a JAX function."""

from torch2jax import _first_import

# isort: split
from torch2jax import _versions  # Before the rest, so that an unsupported version gets its message.

with _versions.explaining_missing_names():
    from torch2jax import _optimizations, stored  # noqa: F401
    from torch2jax._api.check import check
    from torch2jax._api.function import torch2jax
    from torch2jax._api.module import load_into, wrap_module
    from torch2jax._calling.containers import register_container
    from torch2jax._calling.records import Record
    from torch2jax._compat import old_pickles as _old_pickles
    from torch2jax._compat import peer as _peer
    from torch2jax._compat.peer import Size, compile_and_import_module
    from torch2jax._errors import FallbackWarning
    from torch2jax._jax.convert import dtype_t2j, j2t, t2j, tree_j2t, tree_t2j
    from torch2jax._jax2torch.function import jax2torch
    from torch2jax._jax2torch.module import JaxModule
    from torch2jax._programs.tape import set_tape_limit

    _optimizations.install()

__version__ = _versions.OWN

torch2jax_with_vjp = torch2jax_without_vjp = wrap_torch_fn = torch2jax
torch2jax_auto = _peer.with_positional_shapes(torch2jax)

__all__ = [
    "FallbackWarning",
    "JaxModule",
    "Record",
    "Size",
    "check",
    "compile_and_import_module",
    "dtype_t2j",
    "j2t",
    "jax2torch",
    "load_into",
    "register_container",
    "set_tape_limit",
    "t2j",
    "torch2jax",
    "torch2jax_auto",
    "torch2jax_with_vjp",
    "torch2jax_without_vjp",
    "tree_j2t",
    "tree_t2j",
    "wrap_module",
    "wrap_torch_fn",
]

# Pickle stores a function by its `__module__`, and only this one is sure to stay.
_own = {name: globals()[name] for name in __all__ if name != "Size"}
for _value in _own.values():
    _value.__module__ = __name__
_old_pickles.install(_own)
_first_import.remember()
