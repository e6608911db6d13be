"""Classes of other libraries as JAX pytrees: those that are registered here, or with torch."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax

from torch2jax._calling import layouts
from torch2jax._calling.layouts import Children, Layout
from torch2jax._objects import kinds
from torch2jax._torch import torch_private

T = TypeVar("T", bound=type)

# Registered without being asked. Most of these caches derive from `Cache`, and a few do not.
_BY_DEFAULT = re.compile(r"transformers\..*\.(\w*Cache|BatchEncoding)")
_DEFAULT_MODULES = ("transformers.cache_utils", "transformers.tokenization_utils_base")

_registered: set[type] = set()
_seen_in_torch: set[type] = set()


def register_container(cls: T) -> T:
    """Let instances of a class, and of its subclasses, cross between JAX and torch as pytrees.

    The arrays and tensors in an instance's attributes, at any depth, are its leaves, and the rest
    is static. A mapping's leaves are its values. A wrapped function gets a copy that it may change.
    Hugging Face's caches, and classes in torch's own pytree registry, need no call of this.

    Args:
        cls: A class written in Python. One that is a JAX pytree already stays as it is.

    Returns:
        `cls`, so that this works as a decorator.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from torch2jax import register_container, torch2jax

        @register_container
        class Graph:
            def __init__(self, features, name):
                self.features, self.name = features, name

        double = torch2jax(lambda graph: Graph(2 * graph.features, graph.name))
        assert jax.jit(double)(Graph(jnp.ones(3), "path")).features.sum() == 6
        ```
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_container takes a class, not a {type(cls).__name__} instance.")
    if cls.__module__ == "builtins" or not (kinds.is_plain_class(cls) or issubclass(cls, Mapping)):
        raise TypeError(
            f"{cls.__name__} cannot be rebuilt from its attributes. Tell torch how to take it "
            "apart instead, with torch.utils._pytree.register_pytree_node."
        )
    _registered.add(cls)
    family: list[type] = [cls]
    for member in family:
        make_pytree(member, _flatten)
        family += type.__subclasses__(member)
    return cls


def register_loaded() -> None:
    """Register what is known so far, since `jax.jit` meets arguments before a wrapper does."""
    for name in _DEFAULT_MODULES:
        for kind in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if isinstance(kind, type) and _is_default(kind) and kind not in _registered:
                register_container(kind)
    for kind in set(torch_private.PYTREE_NODES) - _seen_in_torch:
        if isinstance(kind, type):  # The function `namedtuple` stands for all named tuples.
            adopt(kind)
        _seen_in_torch.add(kind)


@kinds.per_class
def _is_default(kind: type) -> bool:
    return bool(_BY_DEFAULT.fullmatch(f"{kind.__module__}.{kind.__name__}"))


def _is_registered(kind: type) -> bool:
    return any(base in _registered or _is_default(base) for base in kind.__mro__)


def known_to_torch(kind: type) -> bool:
    return kind in torch_private.PYTREE_NODES


def adopt(kind: type) -> bool:
    """Make a class a JAX pytree if it is a container that JAX does not know. Say if it was."""
    is_container = _is_registered(kind) or (known_to_torch(kind) and _keeps_its_class(kind))
    return is_container and make_pytree(kind, _flatten)


def _keeps_its_class(kind: type) -> bool:
    """Results that are dicts or dataclasses become records, and Python's types are not ours.

    A dataclass with a `__getattr__` may keep its fields anywhere, so only torch can take it apart.
    """
    is_plain_dataclass = dataclasses.is_dataclass(kind) and not hasattr(kind, "__getattr__")
    if issubclass(kind, dict) or is_plain_dataclass:
        return False
    package = kind.__module__.partition(".")[0]
    return package == "__main__" or package not in {"torch", *sys.stdlib_module_names}


def make_pytree(kind: type, flatten: Callable[[Any], tuple[Children, Layout]]) -> bool:
    """Register a class with JAX, unless it is a pytree already."""
    try:
        jax.tree_util.register_pytree_with_keys(kind, flatten, _unflatten)
    except ValueError:
        return False
    return True


def _flatten(container: object) -> tuple[Children, Layout]:
    if not _is_registered(type(container)):
        return layouts.by_torchs_registry(container)
    if isinstance(container, Mapping) and not dataclasses.is_dataclass(container):
        # A tokenizer's result keeps objects that differ in every batch, and that no model reads.
        is_known = any(map(_is_default, type(container).__mro__))
        if is_known or not layouts.other_attributes(container):
            return layouts.by_fields(container)
    return layouts.by_attributes(container)


def _unflatten(layout: Layout, children: Iterable[object]) -> object:
    return layout.build(list(children))
