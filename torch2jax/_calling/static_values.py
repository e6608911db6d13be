"""Values that are part of a pytree's structure, and how two of them are compared.

JAX compares the static parts of pytrees with `==`, which raises if they hold tensors or arrays.
"""

from typing import Any

import jax
import torch
from jax.tree_util import PyTreeDef

from torch2jax._objects import arrays, kinds, structure
from torch2jax._torch import signals
from torch2jax._torch.tensors import carries_grad, unwrap


class StaticValue:
    """A pytree without leaves, which unflattens to the bare `value`. Equal for equal values."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value if type(self.value) is PyTreeDef else type(self.value))

    def __eq__(self, other: object) -> bool:
        return type(other) is StaticValue and are_equal(self.value, other.value)

    def __repr__(self) -> str:
        return repr(self.value)


jax.tree_util.register_pytree_node(StaticValue, lambda node: ((), node), lambda node, _: node.value)


def are_equal(left: Any, right: Any, comparing: frozenset[tuple[int, int]] = frozenset()) -> bool:
    """As `==`, but arrays, and objects without an `==` that works, count by their contents.

    `comparing` has the pairs that enclose this one, since an object may hold itself.
    """
    kind = type(left)
    if left is right or (id(left), id(right)) in comparing:
        return True
    if kind is not type(right):
        return False
    if issubclass(kind, structure.SCALARS):
        return kinds.token(left) == kinds.token(right)
    is_array = issubclass(kind, structure.Array)
    if is_array:
        if issubclass(kind, torch.Tensor):
            if carries_grad(left) or carries_grad(right):  # As a static value it would lose that.
                return False
            left, right = unwrap(left), unwrap(right)
        if arrays.checksum(left) != arrays.checksum(right):
            return False
    elif kind not in (dict, list, tuple) and kind.__eq__ is not object.__eq__:
        try:
            return bool(left == right)
        except Exception as error:
            if signals.interruption(error):
                raise

    def parts(value: Any) -> list[object]:
        if kind is PyTreeDef:
            return [value.node_data(), value.children()]
        held = kinds.kind_of(value).read(value)  # type: ignore[union-attr]
        return [part for name in sorted(held) for part in (name, len(held[name]), *held[name])]

    is_data = kinds.is_plain_class(kind) and not issubclass(kind, torch.nn.Module)
    if not (is_data or kind is PyTreeDef or issubclass(kind, torch.Tensor)):
        return is_array
    ours, theirs = parts(left), parts(right)
    comparing |= {(id(left), id(right))}
    return len(ours) == len(theirs) and all(
        are_equal(one, other, comparing) for one, other in zip(ours, theirs, strict=True)
    )
