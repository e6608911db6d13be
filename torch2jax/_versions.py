"""Refuses unsupported versions at import, before they fail in some obscure way."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import jax
import jaxlib
import torch

OWN = "0.3.0"
OLDEST_JAX = "0.10.2"
OLDEST_TORCH = "2.10"
# The newest that `make matrix` runs. Newer ones are not refused, since most of them work.
NEWEST_JAX = "0.12.2"
NEWEST_TORCH = "2.16"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3])


def require(package: str, found: str, oldest: str, remedy: str = "") -> None:
    if _release(found) < _release(oldest):
        raise ImportError(
            f"torch2jax needs {package} {oldest} or newer, but found {found}. "
            f"Upgrade {package}{remedy}."
        )


@contextlib.contextmanager
def explaining_missing_names() -> Iterator[None]:
    """Around the package's imports, which look up the private names of both libraries."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        libraries = [
            ("jax", jax.__version__, OLDEST_JAX, NEWEST_JAX),
            ("torch", torch.__version__, OLDEST_TORCH, NEWEST_TORCH),
        ]
        # The folder of our innermost frame tells which library's name it is.
        files = "\n".join(frame.filename for frame in traceback.extract_tb(error.__traceback__))
        folders = re.findall(r"torch2jax/_(jax|torch)/\w+\.py$", files, re.MULTILINE)
        suspects = [
            f"{name} {found} is probably too new: torch2jax {OWN} was tested with {name} {oldest} "
            f'to {newest}. Upgrade torch2jax, or run: pip install "{name}=={newest}.*"'
            for name, found, oldest, newest in libraries
            if not folders or name == folders[-1]
        ]
        lack = f"torch2jax needs a name that is not there ({error})."
        raise ImportError("\n".join([lack, *suspects])) from error


require("jax", jax.__version__, OLDEST_JAX)
require("jaxlib", jaxlib.__version__, OLDEST_JAX)
require("torch", torch.__version__, OLDEST_TORCH)

try:
    from torch2jax._native import JAXLIB_VERSION
except ImportError as error:
    raise ImportError(
        "torch2jax's native module is missing or was built for another Python. "
        "Run `pip install .` in the checkout, and import it from outside that folder."
    ) from error

# XLA refuses a handler built on newer headers, and on CUDA says only that none is registered.
require("jaxlib", jaxlib.__version__, JAXLIB_VERSION, ", or reinstall torch2jax to rebuild it")
