"""Makes a second import of the package use the modules of the first.

`mock.patch.dict(sys.modules)` forgets all that was imported inside it. But JAX and torch keep the
rules and kernels that this package has registered, and refuse to get them again.
"""

import sys
import types

_modules: dict[str, types.ModuleType] = vars(sys).setdefault("_torch2jax_modules", {})
sys.modules.update(_modules)


def remember() -> None:
    """Call this once the package has imported its parts."""
    if not _modules:
        _modules.update({n: m for n, m in sys.modules.items() if n.split(".")[0] == "torch2jax"})
