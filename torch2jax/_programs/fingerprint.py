"""A digest of a function's code and of what it captures, equal from one process to the next."""

import functools
import hashlib
import math
import sys
import types
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from torch2jax import _closures

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_MOST_OBJECTS = 4000
_SAMPLES = 2**18


def fingerprint(*objects: object) -> str:
    digest = hashlib.sha256()
    pending = list(objects)
    seen: set[int] = set()
    # Breadth first, so that the budget goes to what is nearest. The list keeps ids unique.
    for item in pending:
        if isinstance(item, _PLAIN):
            digest.update(repr(item).encode(errors="replace"))
        elif id(item) not in seen and len(seen) < _MOST_OBJECTS:
            seen.add(id(item))
            digest.update(type(item).__qualname__.encode())
            pending += _parts(item)
    return digest.hexdigest()


def _parts(item: object) -> Sequence[object]:
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        return [tuple(item.shape), str(item.dtype), _sample(item)]
    if isinstance(item, types.FunctionType):
        return [item.__module__, item.__qualname__, *_function_parts(item)]
    if isinstance(item, types.CodeType):
        return [item.co_code, item.co_names, item.co_consts]
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, type):
        methods = [getattr(item, name, None) for name in ("__call__", "forward", "backward")]
        own = {} if _is_installed(sys.modules.get(item.__module__)) else dict(vars(item))
        return [item.__module__, item.__qualname__, *methods, *item.__bases__, own]
    if isinstance(item, types.ModuleType):  # `torch.classes` invents any attribute it is asked for.
        return [item.__name__]
    if isinstance(item, types.BuiltinFunctionType | types.MethodDescriptorType):
        return [item.__name__, getattr(item, "__self__", None)]
    if isinstance(item, list | tuple):
        return [len(item), *item[:_MOST_OBJECTS]]
    if isinstance(item, set | frozenset):
        return sorted(repr(member) for member in item if isinstance(member, _PLAIN))
    if isinstance(item, dict | types.MappingProxyType):
        return [list(item), list(item.values())]
    attributes = getattr(item, "__dict__", None)
    return [type(item), attributes if isinstance(attributes, Mapping) else None]


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__code__, *_closures.captured(function))
    if not _is_installed(sys.modules.get(function.__module__)):
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names = [name for code in codes for name in code.co_names]
        for value in map(function.__globals__.get, names):
            yield value
            if isinstance(value, types.ModuleType) and not _is_installed(value):
                yield from map(vars(value).get, names)


def _is_installed(module: object) -> bool:
    """A library's globals hold caches and counters, which differ from one process to the next."""
    if getattr(module, "__name__", "").partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return True
    return "-packages" in (getattr(module, "__file__", None) or "")


def _sample(array: torch.Tensor | np.ndarray | np.generic) -> bytes | None:
    """A digest of the values, or of evenly spaced ones if there are many."""
    try:
        flat = array.reshape(-1)[:: math.prod(array.shape) // _SAMPLES + 1]
        if isinstance(flat, torch.Tensor):
            flat = flat.detach().to(torch.complex128 if flat.is_complex() else torch.float64)
            flat = flat.numpy(force=True)
        return None if flat.dtype.hasobject else hashlib.sha256(flat.tobytes()).digest()
    except (RuntimeError, TypeError, ValueError):  # Sparse, meta and the like.
        return None
