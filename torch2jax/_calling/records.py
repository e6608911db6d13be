"""Results with named fields or static values, in types that JAX can fill with arrays."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, SupportsIndex

import jax

from torch2jax._calling.static_values import StaticValue
from torch2jax._objects import kinds


@dataclasses.dataclass(frozen=True)
class Origin:
    """The class that a record stands for. A function may define it anew on each call."""

    module: str
    name: str
    kind: type = dataclasses.field(compare=False)


class Record(dict[str, Any]):
    """What a dataclass, a mapping or a Hugging Face `ModelOutput` comes back as.

    It is a dict and a pytree. Read a field by key, by attribute or by position. A field hides the
    dict method of the same name, such as `values`: use `dict.values(record)` for the method.

    Example:
        ```python
        import dataclasses, jax.numpy as jnp, torch
        from torch2jax import Record, torch2jax

        @dataclasses.dataclass
        class Sorted:
            values: torch.Tensor
            order: torch.Tensor

        result = torch2jax(lambda x: Sorted(*x.sort()))(jnp.array([3.0, 1.0]))
        assert isinstance(result, Record)
        assert result.values[0] == result["values"][0] == result[0][0] == 1
        ```
    """

    __module__ = "torch2jax"  # Pickles then name no private module.

    _absent: tuple[str, ...] = ()  # Fields that are None and, as in a `ModelOutput`, have no key.
    _origin: Origin | None = None  # Lends its properties and methods.
    _statics: tuple[object, ...] = ()  # The values that are no leaves, such as a dtype.

    def __init__(
        self,
        items: Iterable[tuple[str, object]] = (),
        absent: tuple[str, ...] = (),
        kind: type | None = None,
    ) -> None:
        super().__init__(items)
        values, self._statics = _unboxed(dict.values(self))
        if self._statics:
            dict.update(self, zip([*self], values, strict=True))
        self._absent = absent
        if kind is not None:
            self._origin = Origin(kind.__module__, kind.__qualname__, kind)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and name in self:
            return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in self._absent:
            return None
        member = self._member(name)
        if isinstance(member, property) or inspect.isfunction(member):
            return member.__get__(self)
        raise AttributeError(f"the result has no field {name!r}, only {list(self)}")

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int):
            return Record.to_tuple(self)[key]
        # transformers keeps a renamed field, such as `past_key_values`, as a property and a key.
        if isinstance(key, str) and isinstance(self._member(key), property):
            return getattr(self, key)
        raise KeyError(key)

    def _member(self, name: str) -> object:
        if self._origin is None or name.startswith("__"):
            return None
        return inspect.getattr_static(self._origin.kind, name, None)

    def to_tuple(self) -> tuple[Any, ...]:
        """The fields' values, in order."""
        return tuple(dict.values(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        kind = self._origin and self._origin.kind
        if kind and not kinds.is_importable(kind, kind.__module__, kind.__qualname__):
            kind = None
        return Record, (list(dict.items(self)), self._absent, kind)

    @classmethod
    def _named_tuple(cls, name: str, fields: tuple[str, ...], values: Iterable[object]) -> object:
        """`named_tuple`, under a name that pickles can reach through the public module."""
        return named_tuple(name, fields, values)


# JAX takes any object that it does not know for a leaf, and no transformation returns a leaf that
# is no array. So a container remembers which of its values are static, and flattens them into its
# structure, each with its position. It knows them by identity: JAX fills it with other objects too.
_Statics = tuple[tuple[int, StaticValue], ...]
_Children = list[tuple[Hashable, object]]


def _unboxed(values: Iterable[object]) -> tuple[list[object], tuple[object, ...]]:
    """The values, with that of each `StaticValue` in its place; and those alone."""
    values = list(values)
    statics = tuple(value.value for value in values if type(value) is StaticValue)
    return [value.value if type(value) is StaticValue else value for value in values], statics


def _split(items: _Children, statics: Sequence[object]) -> tuple[_Children, _Statics]:
    children, found = [], []
    for position, (key, value) in enumerate(items):
        if any(value is static for static in statics):
            found.append((position, StaticValue(value)))
        else:
            children.append((key, value))
    return children, tuple(found)


def _joined(children: Iterable[object], statics: _Statics) -> list[object]:
    values = list(children)
    for position, static in statics:
        values.insert(position, static)
    return values


_Fields = tuple[Any, ...]  # A record's keys, its absent fields, its origin, and then its statics.


def _flatten(record: Record) -> tuple[_Children, _Fields]:
    children: _Children = [(jax.tree_util.DictKey(key), value) for key, value in dict.items(record)]
    children, statics = _split(children, record._statics) if record._statics else (children, ())
    return children, (tuple(record), record._absent, record._origin, *statics)


def _unflatten(fields: _Fields, children: Iterable[object]) -> Record:
    names, absent, origin, *statics = fields
    items = zip(names, _joined(children, tuple(statics)), strict=True)
    return Record(items, absent, origin.kind if origin else None)


jax.tree_util.register_pytree_with_keys(Record, _flatten, _unflatten)


class StaticStr(str):
    """A string in a result. JAX sees no leaf in it, so every transformation can return it."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return str, (str(self),)


jax.tree_util.register_pytree_node(
    StaticStr, lambda text: ((), str(text)), lambda s, _: StaticStr(s)
)


def sequence(kind: type, values: list[object]) -> object:
    """A list or a tuple. If it has a `StaticValue` in it, it is of a subclass that hides that."""
    if StaticValue not in map(type, values):
        return kind(values)
    values, statics = _unboxed(values)
    made = _sequence_type(kind)(values)
    made._statics = statics
    return made


@functools.cache
def _sequence_type(kind: type) -> type:
    def flatten(made: Any) -> tuple[_Children, _Statics]:
        return _split(
            [(jax.tree_util.SequenceKey(i), v) for i, v in enumerate(made)], made._statics
        )

    subclass = type(kind.__name__, (kind,), {"__reduce__": lambda made: (kind, (list(made),))})
    jax.tree_util.register_pytree_with_keys(
        subclass, flatten, lambda statics, children: sequence(kind, _joined(children, statics))
    )
    return subclass


@functools.cache
def _named_tuple_type(name: str, fields: tuple[str, ...]) -> type:
    def reduce(self: tuple[object, ...]) -> tuple[object, ...]:
        return Record._named_tuple, (name, fields, tuple(self))

    base = collections.namedtuple(name, fields)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})


def named_tuple(name: str, fields: tuple[str, ...], values: Iterable[object]) -> object:
    """A stand-in for one of torch's own result types, such as that of `x.max(0)`."""
    return _named_tuple_type(name, fields)(*values)
