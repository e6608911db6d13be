"""Describes all of a module but the values of its weights, to tell equal architectures apart."""

import dataclasses
import hashlib
import sys
import types
import weakref
from collections.abc import Hashable, Iterable

import numpy as np
import torch

from torch2jax import _closures
from torch2jax._torch import torch_private
from torch2jax._tracing import objects, snapshot
from torch2jax._tracing.replicas import substituted

_VALUES = (float, complex, np.generic, np.dtype, torch.dtype, torch.device, types.CodeType)


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An object that cannot be looked into, such as a lock. It equals only itself."""

    identity: int
    value: object = dataclasses.field(compare=False)  # Keeps the id from being reused.


def describe(module: torch.nn.Module, *settings: object) -> list[tuple[str, Hashable]]:
    """Tokens that are equal only if two modules compute the same from the same weights.

    Each comes with the path of the attribute that it is part of.
    """
    tensors = [*module.named_parameters(), *module.named_buffers()]
    names = {id(tensor): ("weight", name) for name, tensor in tensors}
    weights = [
        (t.shape, t.dtype, t.requires_grad, type(t), vars(t), torch_private.gradient_hooks(t))
        for _, t in tensors
    ]
    # A layer sets the mode itself, so it counts only where `train()` would not set it all.
    modes = {(part.training, type(part).train) for part in module.modules()}
    has_one_mode = modes == {(module.training, torch.nn.Module.train)}
    prefixes = {id(part): prefix for prefix, part in module.named_modules()}

    pending: list[tuple[str, object]] = [("", module), ("its weights", weights), ("", settings)]
    tokens: list[tuple[str, Hashable]] = []
    seen: dict[int, int] = {}
    for path, value in pending:  # The list keeps every value alive, and so its id unique.
        token: Hashable
        if type(value) in objects.ATOMS or isinstance(value, _VALUES) or _is_global(value):
            token = objects.token(value)
        elif id(value) in seen:
            token = seen[id(value)]
        elif id(value) in prefixes and isinstance(value, torch.nn.Module):
            seen[id(value)] = len(tokens)
            attributes = _attributes(value, names)
            if has_one_mode:
                attributes.pop("training", None)
            token = tuple(attributes)
            pending.append((path, type(value)))
            pending += [
                (f"{prefixes[id(value)]}.{n}".lstrip("."), v) for n, v in attributes.items()
            ]
        else:
            if not isinstance(value, tuple | frozenset):  # Whether these are shared is chance.
                seen[id(value)] = len(tokens)
            try:
                parts = [type(value), *_parts(value, names)]
            except Exception:
                token = Opaque(id(value), value)
            else:
                token = ("parts", len(parts))
                pending += [(path, part) for part in parts]
        tokens.append((path, token))
    return tokens


def _is_global(value: object) -> bool:
    """Whether it is a Python module, or a class or a function that one has under its own name."""
    if isinstance(value, type) and value.__module__ == "builtins":
        return True
    if not isinstance(value, type | types.FunctionType):
        return isinstance(value, types.ModuleType)
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _attributes(part: torch.nn.Module, names: dict[int, tuple[str, str]]) -> dict[str, object]:
    """With names in the places where a call puts its own weights."""
    attributes = {
        name: substituted(value, names)
        for name, value in sorted(vars(part).items())
        if not (isinstance(value, torch.Tensor) and snapshot.is_recomputed(part, name))
    }
    # Hooks are filed under numbers that count up for the whole process.
    tables = snapshot.hook_tables(part)
    handles = list(dict.fromkeys(handle for table in tables.values() for handle in table))
    for name, table in tables.items():
        attributes[name] = tuple((handles.index(handle), hook) for handle, hook in table.items())
    return attributes


def _parts(value: object, names: dict[int, tuple[str, str]]) -> Iterable[object]:
    """All that an object is made of. Raises if that cannot be known."""
    if type(value) in (list, tuple, torch.Size):
        return value  # type: ignore[return-value]
    if type(value) in (dict, types.MappingProxyType):
        return [part for item in value.items() for part in item]  # type: ignore[attr-defined]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, torch.Tensor):
        with torch_private.outside_transforms():
            dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            data = dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            digest = hashlib.sha256(data.numpy().data).digest()
        return [value.shape, value.dtype, str(value.layout), value.requires_grad, digest]
    if isinstance(value, weakref.ref):  # `torch.nn.LSTM` keeps these to its weights.
        return [names.get(id(value()), value())]
    if isinstance(value, types.FunctionType):
        scope = value.__globals__.get("__name__"), id(value.__globals__)
        return [value.__code__, scope, vars(value), *_closures.captured(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):  # `torch.nn.utils.parametrize` makes a class for each module.
        # Python adds these by itself, the last when an instance is first copied.
        added = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__")
        members = {name: member for name, member in vars(value).items() if name not in added}
        return [value.__qualname__, value.__bases__, members]
    if objects.can_open(type(value)):
        return [objects.contents(value)]
    recipe = value.__reduce_ex__(4)  # What `copy.deepcopy` goes by.
    if isinstance(recipe, str):  # A built-in function, or another global.
        return [id(value)]
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
