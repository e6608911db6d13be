"""The names and keywords of wrap-torch2jax, so that its programs need only a new import."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax
import torch

from torch2jax import _native
from torch2jax._options import Options

Size = torch.Size

_IGNORED = ("depth", "use_zeros", "input_struct", "use_torch_vmap")
_RENAMED = {"output_sharding_spec": "out_specs", "example_kwargs": "example_kw"}
_VMAP_METHODS = {"sequential_unrolled": "sequential", "legacy_vectorized": "broadcast_all"}


def options_from(keywords: dict[str, Any]) -> Options:
    """The options that these keywords, old or new, ask for. `None` means the default."""
    known = [field.name for field in dataclasses.fields(Options)]
    given = {}
    for name, value in keywords.items():
        if name not in (*known, *_IGNORED, *_RENAMED):
            raise TypeError(
                f"unknown option {name!r}. The options are {', '.join(known)}. "
                "Pass the torch function's own arguments when you call the wrapper."
            )
        if name not in _IGNORED and value is not None:
            given[_RENAMED.get(name, name)] = value
    for name in given.keys() & {"nondiff_argnums", "nondiff_mask"}:
        given[name] = tuple(jax.tree.leaves(given[name]))
    if given.get("vmap_method") in _VMAP_METHODS:
        given["vmap_method"] = _VMAP_METHODS[given["vmap_method"]]
    return Options(**given)


def function_in(keywords: dict[str, Any]) -> Any:
    """Take out the function, if it came under its old keyword."""
    return keywords.pop("torch_fn", None)


def with_positional_shapes(wrap: Callable[..., Any]) -> Callable[..., Any]:
    def torch2jax_auto(torch_fn: Any, output_shapes: Any = None, **keywords: Any) -> Any:
        """`torch2jax`, with `output_shapes` as its second argument instead of examples."""
        return wrap(torch_fn, output_shapes=output_shapes, **keywords)

    torch2jax_auto.__qualname__ = torch2jax_auto.__name__
    return torch2jax_auto


def compile_and_import_module(force_recompile: bool = False) -> types.ModuleType:
    """Return the native module. It was built at install, so there is nothing to compile."""
    return _native
