"""Describes all of a module but the values of its weights, to tell equal architectures apart."""

import dataclasses
import hashlib
import types
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator

import numpy as np
import torch

from torch2jax import _closures
from torch2jax._torch import torch_private
from torch2jax._tracing import objects, snapshot
from torch2jax._tracing.module_targets import weights_of
from torch2jax._tracing.replicas import substituted

_VALUES = (float, complex, np.generic, np.dtype, torch.dtype, torch.device, types.CodeType)


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An object that equals only itself: it cannot be looked into, or may yet change."""

    identity: int
    value: object = dataclasses.field(compare=False)  # Keeps the id from being reused.


def describe(module: torch.nn.Module, *settings: object) -> list[tuple[str, Hashable]]:
    """Tokens that are equal only if two modules compute the same from the same weights.

    Each comes with the path of the attribute that it is part of.
    """
    tensors = [(weight.name, weight.example) for weight in weights_of(module)]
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
        if isinstance(value, Opaque):
            token = value
        elif type(value) in objects.ATOMS or isinstance(value, _VALUES) or _is_global(value):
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
                parts = [type(value), *_parts(value, names, prefixes)]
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
    return objects.is_importable(value, value.__module__, value.__qualname__)


def _attributes(part: torch.nn.Module, names: dict[int, tuple[str, str]]) -> dict[str, object]:
    """With names in the places where a call puts its own weights."""
    attributes = {
        name: substituted(value, names)
        for name, value in sorted(vars(part).items())
        if not (isinstance(value, torch.Tensor) and snapshot.is_recomputed(part, name))
        and name != "_torchdynamo_wrapper_id"  # The address of what `torch.compile` made.
    }
    # Hooks are filed under numbers that count up for the whole process.
    tables = snapshot.hook_tables(part)
    handles = list(dict.fromkeys(handle for table in tables.values() for handle in table))
    for name, table in tables.items():
        attributes[name] = tuple((handles.index(handle), hook) for handle, hook in table.items())
    return attributes


def _captured(function: types.FunctionType, own: Container[int]) -> Iterator[object]:
    """What a function closes over. A module's copies share that, so what can change is opaque."""
    assigned = _closures.assigned_by(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = [Opaque(id(cell), cell) if n in assigned else cell.cell_contents for n, cell in cells]
    for value in (
        *values,
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ):
        is_mutable = objects.can_open(type(value)) and not objects.is_immutable(type(value))
        yield Opaque(id(value), value) if is_mutable and id(value) not in own else value


def _parts(
    value: object, names: dict[int, tuple[str, str]], own: Container[int]
) -> Iterable[object]:
    """All that an object is made of. Raises if that cannot be known."""
    if type(value) in (list, tuple, torch.Size):
        return value  # type: ignore[return-value]
    if type(value) in (dict, types.MappingProxyType):
        return [part for item in value.items() for part in item]  # type: ignore[attr-defined]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, torch.Tensor):
        with torch_private.outside_transforms():
            if value.layout != torch.strided:
                coo = value.detach().to_sparse_coo().coalesce()
                return [value.shape, str(value.layout), coo.indices(), coo.values()]
            dense = value.detach().cpu().resolve_conj().resolve_neg()
            data = dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            digest = hashlib.sha256(data.numpy().data).digest()
        return [value.shape, value.dtype, value.requires_grad, digest]
    package = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
    if package.startswith("torch._dynamo"):  # What `torch.compile` makes is full of counters.
        return [Opaque(id(value), value)]
    if isinstance(value, weakref.ref):  # `torch.nn.LSTM` keeps these to its weights.
        return [names.get(id(value()), value())]
    if isinstance(value, types.FunctionType):
        return [value.__code__, id(value.__globals__), vars(value), *_captured(value, own)]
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
        if any(not (n.startswith("__") or hasattr(m, "__get__")) for n, m in members.items()):
            return [Opaque(id(value), value)]  # It holds data, which may change.
        return [value.__qualname__, value.__bases__, members]
    if objects.can_open(type(value)):
        return [objects.contents(value)]
    recipe = value.__reduce_ex__(4)  # What `copy.deepcopy` goes by.
    if isinstance(recipe, str):  # A built-in function, or another global.
        return [id(value)]
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
