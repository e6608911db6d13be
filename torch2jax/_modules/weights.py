"""The tensors of a module that JAX holds, and where each has its place in the module."""

import enum
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch2jax import _dtypes
from torch2jax._errors import BridgeError
from torch2jax._modules.places import is_sequence, place_of, route_to
from torch2jax._objects import kinds
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import PLAIN_CLASSES, has_memory

NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Role(enum.Enum):
    TRAINABLE = enum.auto()  # A parameter that requires grad. It is in `params`.
    FROZEN = enum.auto()  # Any other parameter. It is in `state`, as the next two are.
    BUFFER = enum.auto()
    ATTRIBUTE = enum.auto()  # A plain tensor or number that `mutable=` names.


class Weight(NamedTuple):
    """A value in a module that JAX supplies on each call."""

    name: str
    example: torch.Tensor
    role: Role
    is_mutable: bool = False  # Whether `mutable=` names it, so that every call returns it.
    is_number: bool = False  # Whether the module holds it as a Python number.

    @property
    def trainable(self) -> bool:
        return self.role is Role.TRAINABLE

    @property
    def in_state(self) -> bool:
        """A trainable parameter is there too if it is mutable, as the last value written to it."""
        return self.is_mutable or not self.trainable

    @property
    def differentiable(self) -> bool:
        """A gradient flows through an attribute from call to call, as through a hidden state."""
        return self.trainable or self.role is Role.ATTRIBUTE


def registered(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, Role]]:
    """Each parameter and buffer once, under torch's own name for it."""
    for name, parameter in module.named_parameters():
        yield name, parameter, Role.TRAINABLE if parameter.requires_grad else Role.FROZEN
    for name, buffer in module.named_buffers():
        yield name, buffer, Role.BUFFER


def unusable_if_lazy(module: torch.nn.Module) -> dict[int, object]:
    """Stand-ins, by id, for the tensors that have no shape yet. A call must not give them one."""

    def refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
        raise BridgeError(f"{name} has no shape yet. Call the module once in torch first.")

    found: dict[int, object] = {}
    for name, tensor, _ in registered(module):
        if torch.nn.parameter.is_lazy(tensor):
            found[id(tensor)] = stand_in = type(tensor)()
            vars(stand_in)["materialize"] = functools.partial(refuse, name)
    return found


def jax_can_hold(tensor: torch.Tensor) -> bool:
    """Not a sparse or a quantized tensor, nor integers that only their class can interpret."""
    if not (has_memory(tensor) or (type(tensor) in PLAIN_CLASSES and tensor.is_meta)):
        return False
    is_packed = type(tensor) not in PLAIN_CLASSES and not _dtypes.is_inexact(tensor.dtype)
    return tensor.dtype in _dtypes.TO_JAX and not is_packed


def weights_of(
    module: torch.nn.Module, mutable: Sequence[str] = (), frozen_in_torch: bool = False
) -> list[Weight]:
    """What JAX is to hold. The module's other tensors stay in torch, as constants."""
    found = list(registered(module))
    lazy = [name for name, tensor, _ in found if torch.nn.parameter.is_lazy(tensor)]
    if lazy and len(lazy) >= len(list(module.parameters())):
        raise ValueError(f"{lazy[0]} has no shape yet. Call the module once in torch first.")
    values = dict(entry for name in mutable for entry in _entries(name, named(module, name)))
    is_mutable = {id(value) for value in values.values()}
    weights = []
    for name, tensor, role in found:
        stays = frozen_in_torch and role is Role.FROZEN and id(tensor) not in is_mutable
        if jax_can_hold(tensor) and not stays:
            weights.append(Weight(name, tensor, role, id(tensor) in is_mutable))
        elif name not in lazy and (role is Role.TRAINABLE or id(tensor) in is_mutable):
            raise TypeError(
                f"{name} is a {type(tensor).__name__} with layout {tensor.layout} and dtype "
                f"{tensor.dtype}, which JAX cannot hold. Freeze it with requires_grad_(False), and "
                "it stays in torch."
            )
    known = {id(tensor) for _, tensor, _ in found}
    return weights + [attribute(n, value) for n, value in values.items() if id(value) not in known]


def named(module: torch.nn.Module, name: str) -> object:
    try:
        if any(isinstance(part, torch.Tensor) for part in route_to(module, name)):
            raise ValueError(
                f"mutable names {name!r}, which is on a tensor. Keep it on the module."
            )
        holder, table, key = place_of(module, name)
        return table[key] if key in table else getattr(holder, key)  # A default of its class.
    except (AttributeError, KeyError, IndexError, TypeError):
        raise ValueError(
            f"mutable names {name!r}, but {type(module).__name__} has no such attribute. If its "
            "first call makes it, call the module once in torch before wrapping it."
        ) from None


def _entries(name: str, value: Any) -> Iterator[tuple[str, object]]:
    """A tuple, a list, or a dict whose keys are names stands for its entries."""
    is_table = type(value) is dict and all(type(key) is str and key.isidentifier() for key in value)
    if (is_table or is_sequence(value)) and value:
        for key, entry in value.items() if is_table else enumerate(value):
            yield from _entries(f"{name}.{key}", entry)
    else:
        yield name, value


def attribute(name: str, value: Any) -> Weight:
    if type(value) in NUMBER_DTYPES:
        example = torch.tensor(value, dtype=NUMBER_DTYPES[type(value)], device="cpu")
        return Weight(name, example, Role.ATTRIBUTE, True, is_number=True)
    if kinds.is_a(value, torch.Tensor) and jax_can_hold(value):
        return Weight(name, value, Role.ATTRIBUTE, True)
    raise TypeError(
        f"mutable names {name!r}, which is of type {type(value).__name__}, but state can carry "
        "only a dense tensor or a number, or those in a tuple, a list or a dict with names for "
        "keys. If it has no value yet, give it its first value in torch before wrapping the module."
    )


def view_like(tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """A new view of `tensor`, with the class and the attributes of the one that it stands for."""
    view = tensor.as_subclass(torch.Tensor if type(original) in PLAIN_CLASSES else type(original))
    vars(view).update(attributes_of(original))
    return view


def attributes_of(original: torch.Tensor) -> dict[str, Any]:
    """Those that a tensor needs to stand for it, also where it is asked to be a `Parameter`."""
    is_parameter = isinstance(original, torch.nn.Parameter)
    return vars(original) | ({torch_private.PARAMETER_FLAG: True} if is_parameter else {})


def is_customized(original: torch.Tensor) -> bool:
    return has_memory(original) and (type(original) not in PLAIN_CLASSES or bool(vars(original)))


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage was resized to 0. To copy it would crash."""
    is_odd = (
        type(tensor) not in PLAIN_CLASSES
        or tensor.is_meta
        or tensor.is_nested
        or tensor.is_quantized
    )
    return not (is_odd or tensor.layout != torch.strided or has_memory(tensor))


def is_alias(tensor: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether it is `weight.detach()` or `weight.data`."""
    with torch_private.plain_tensors():
        is_same = tensor.dtype == weight.dtype and tensor.is_set_to(weight)
        return is_same and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def stand_in(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A leaf with these `values`, and the class, attributes and `requires_grad` of `original`."""
    with torch_private.plain_tensors():
        leaf = torch_private.make_subclass(type(original), values, original.requires_grad)
    vars(leaf).update(vars(original))
    return leaf


def refuse_overlap(owner: str, weights: Sequence[Weight]) -> None:
    """Two weights on one piece of memory are one weight in torch, and would be two in JAX."""
    by_storage: dict[int, list[Weight]] = {}
    for weight in weights:
        if weight.example.numel() and not weight.example.is_meta:
            by_storage.setdefault(torch_private.storage_id(weight.example), []).append(weight)
    pairs = (pair for group in by_storage.values() for pair in itertools.combinations(group, 2))
    for first, second in pairs:
        if (first.trainable or second.trainable) and _overlap(first.example, second.example):
            raise ValueError(
                f"{owner}: {first.name} and {second.name} share memory, but JAX would train them "
                "apart. Make them one Parameter, and transpose or slice it in the forward. If they "
                "are to differ, give one of them a .clone()."
            )


def refuse_shared_write(name: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """A call writes to its own copy of `tensors[name]`, so no other would see that."""
    written = tensors[name]
    for other, tensor in tensors.items() if has_memory(written) and written.numel() else ():
        if other == name or not (has_memory(tensor) and tensor.numel()):
            continue
        shares_storage = torch_private.storage_id(tensor) == torch_private.storage_id(written)
        if shares_storage and _overlap(written, tensor):
            raise BridgeError(
                f"writes to {name}, which shares memory with {other}, but JAX would hold them "
                "apart. Keep one of them, and slice it in the forward."
            )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def bytes_of(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        size = tensor.itemsize
        strides = [size * stride for stride in tensor.stride()]
        return memory.as_strided(
            (*tensor.shape, size), (*strides, 1), size * tensor.storage_offset()
        )

    def extent(tensor: torch.Tensor) -> tuple[int, int]:
        last = sum(
            (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start = int(tensor.storage_offset())
        return start * tensor.itemsize, (start + last + 1) * tensor.itemsize

    starts, ends = zip(extent(first), extent(second), strict=True)
    if max(starts) >= min(ends):
        return False
    # Columns of one matrix interleave.
    used = torch.zeros(max(ends), dtype=torch.bool, device="cpu")
    bytes_of(first, used).fill_(True)
    return bool(bytes_of(second, used).any())
