"""Arrays that are more than their values: tensor subclasses, and JAX's typed keys.

Only plain arrays cross to torch and back. A layout keeps the rest, and puts it back on them.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import torch

from torch2jax._calling.layouts import Children, Layout, Place
from torch2jax._calling.static_values import StaticValue
from torch2jax._objects import arrays
from torch2jax._objects.structure import Structure
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import PLAIN_CLASSES, has_memory, unwrap

_ITSELF = Place("")  # The values have the path of the array that they belong to.


def take_apart(value: Any) -> tuple[Children, Layout] | None:
    """The plain arrays in a special one, and its layout. None for any other value."""
    if is_key(value):
        is_array = isinstance(value, jax.Array)
        data = (
            jax.random.key_data(value) if is_array else jax.eval_shape(jax.random.key_data, value)
        )
        return [(_ITSELF, data)], KeyLayout(value.dtype)
    if not is_subclass(value):
        return None
    if has_memory(value):
        attributes = StaticValue(copied(vars(value)))
        return [(_ITSELF, without_class(value))], SubclassLayout(type(value), attributes)
    if value.layout != torch.strided or not torch_private.parts_of(value):
        return None
    names, context = value.__tensor_flatten__()
    parts = {name: getattr(value, name) for name in names}
    dtypes = {name: part.dtype for name, part in parts.items()}
    layout = WrapperLayout(type(value), StaticValue((dtypes, context)), value.shape, value.stride())
    return [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()], layout


# Tensor subclasses


def is_subclass(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value) not in PLAIN_CLASSES


def without_class(tensor: torch.Tensor) -> torch.Tensor:
    """A plain alias, unless the class is what computes the tensor's values."""
    kind = type(tensor)
    if kind in PLAIN_CLASSES or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    with torch_private.without_overrides():
        return torch.Tensor.as_subclass(tensor, torch.Tensor)


def copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """With new lists, dicts, sets and arrays, which the caller or the function may write to."""
    collections = Structure(
        [attributes], lambda value, held: held if type(value) in (dict, list, set, tuple) else None
    )
    copies = {
        id(array): arrays.copy_of(array)
        for array in collections.arrays()
        if type(array) in (torch.Tensor, np.ndarray)
    }
    return collections.copies(collections.nodes, copies)[id(attributes)]


class SubclassLayout(NamedTuple):
    """A subclass with values of its own. Its attributes are static, tensors among them too."""

    kind: type[torch.Tensor]
    attributes: StaticValue

    def build(self, children: Sequence[object]) -> object:
        (values,) = children
        if not isinstance(values, torch.Tensor):
            return values
        tensor = values.as_subclass(self.kind)
        vars(tensor).update(copied(self.attributes.value))
        return tensor


class WrapperLayout(NamedTuple):
    """A subclass that wraps other tensors, as a quantized weight does."""

    kind: Any
    rest: StaticValue  # The dtype of each part, and the class's own context.
    shape: torch.Size
    stride: tuple[int, ...]

    def build(self, children: Sequence[Any]) -> object:
        dtypes, context = self.rest.value
        if not all(isinstance(child, torch.Tensor) for child in children):
            return jax.ShapeDtypeStruct(self.shape, children[0].dtype)
        # The parts came from torch, so no transformation differentiates or maps them.
        with torch_private.outside_transforms():
            parts = {
                name: unwrap(part).detach().to(dtype)
                for (name, dtype), part in zip(dtypes.items(), children, strict=True)
            }
            return self.kind.__tensor_unflatten__(parts, context, self.shape, self.stride)


# Typed keys


def is_key(value: object) -> bool:
    is_typed = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
    return is_typed and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)  # type: ignore[attr-defined]


class KeyData(torch.Tensor):
    """A key's words. Torch keeps the class through `clone`, `stack`, indexing and the like."""

    key_dtype: ClassVar[Any]
    words: ClassVar[int]


@functools.cache
def _key_class(dtype: Any, words: int) -> type[KeyData]:
    return type("KeyData", (KeyData,), {"key_dtype": dtype, "words": words})


def returned_key(tensor: torch.Tensor) -> tuple[Children, Layout] | None:
    """As `take_apart`, for a result that is still one or more keys."""
    if isinstance(tensor, KeyData):
        data = without_class(tensor)
        if data.dtype == torch.uint32 and data.shape[-1:] == (tensor.words,):
            return [(_ITSELF, data)], KeyLayout(tensor.key_dtype)
    return None


class KeyLayout(NamedTuple):
    dtype: Any

    def build(self, children: Sequence[object]) -> object:
        (data,) = children
        wrap = functools.partial(jax.random.wrap_key_data, dtype=self.dtype)
        if isinstance(data, torch.Tensor):
            return data.as_subclass(_key_class(self.dtype, data.shape[-1]))
        if isinstance(data, jax.ShapeDtypeStruct):
            return jax.eval_shape(wrap, data) if data.dtype == np.uint32 else data
        return wrap(data) if isinstance(data, jax.Array) else data
