"""Call real PyTorch code from JAX as if it were a JAX function."""

from torch2jax import _versions  # First, so that an unsupported version gets its message.

# isort: split
from torch2jax import _optimizations
from torch2jax._api import legacy as _legacy
from torch2jax._api import old_pickles as _old_pickles
from torch2jax._api.check import check
from torch2jax._api.function import torch2jax
from torch2jax._api.legacy import Size, compile_and_import_module
from torch2jax._api.module import load_into, wrap_module
from torch2jax._errors import FallbackWarning
from torch2jax._programs.tape import set_tape_limit
from torch2jax._tracing.containers import register_container
from torch2jax._tracing.convert import dtype_t2j, j2t, t2j, tree_j2t, tree_t2j
from torch2jax._tracing.records import Record

__version__ = _versions.OWN

_optimizations.install()

torch2jax_with_vjp = torch2jax_without_vjp = wrap_torch_fn = torch2jax
torch2jax_auto = _legacy.with_positional_shapes(torch2jax)

__all__ = [
    "FallbackWarning",
    "Record",
    "Size",
    "check",
    "compile_and_import_module",
    "dtype_t2j",
    "j2t",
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
