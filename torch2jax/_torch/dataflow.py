"""Follows one thread's operators: what they read, what they write, and what the inputs flow into.

Tensors are known by their storages, so that a view counts as the tensor that it views.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch2jax._torch import torch_private
from torch2jax._torch.tensors import tensors_in, whole_of
from torch2jax._torch.torch_private import Overload

# These replace the values of their first argument without reading them.
_FILLS = frozenset(("copy_", "fill_", "zero_", "set_", "_foreach_copy_", "_foreach_zero_"))
# These replace some of them, and leave the rest for a later operator to read.
_PARTIAL_FILLS = frozenset(("index_put_", "index_copy_", "index_fill_", "scatter_", "masked_fill_"))

# What extra runs have computed from their inputs, and something has kept, by `storage_key`.
_leftovers: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def storage_key(tensor: torch.Tensor) -> int:
    try:
        return torch_private.storage_id(tensor)
    except RuntimeError:  # It is sparse, or has no shape yet.
        return id(tensor)


class OperatorCall(NamedTuple):
    """What an operator is about to do to a tensor that it writes to."""

    is_from_inputs: bool  # Whether it takes a value that was computed from the run's inputs.
    updates: bool  # Whether the new values depend on the old, as those of `add_` do.
    reshapes: bool  # Whether it changes the shape or the storage, and not the values.


class OlderTensor(NamedTuple):
    """One that existed before the run, as the run first met it."""

    tensor: torch.Tensor
    alias: torch.Tensor  # It stays on that memory when the tensor's `.data` is assigned.
    gradient: torch.Tensor | None


class _Schema(NamedTuple):
    names: tuple[str, ...]
    written: tuple[str, ...]
    unread: tuple[str, ...]
    is_view: bool
    is_partial: bool
    reshapes: bool


@functools.cache
def _schema_of(operator: Overload) -> _Schema:
    name, names, written, results = torch_private.signature_of(operator)
    tags = getattr(operator, "tags", ())
    reshapes = torch.Tag.inplace_view in tags
    is_random_fill = torch.Tag.nondeterministic_seeded in tags and name.endswith("_")
    takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
    is_blind = name in _FILLS or name in _PARTIAL_FILLS or is_random_fill or reshapes
    if "running_mean" in names and "backward" not in name:  # The schemas of most hide that write.
        written = ("running_mean", "running_var")
    # `lift_fresh` is a view of a tensor that Python has just made.
    is_view = getattr(operator, "is_view", False) and name != "lift_fresh"
    unread = (*results, *names[: is_blind or takes_only_a_shape or name == "lift_fresh"])
    return _Schema(names, written, unread, is_view, name in _PARTIAL_FILLS, reshapes)


class Dataflow:
    has_read_values = False  # Whether Python has got a float from the inputs, as by `.item()`.
    # Called once, before `.item()` or `.numpy()` can give Python a value from the inputs.
    before_export: Callable[[], None] | None = None

    def __init__(self, before_write: Callable[[torch.Tensor, OperatorCall], None]) -> None:
        self._before_write = before_write
        self.made: set[int] = set()  # The storages that the run has allocated, and its inputs.
        self.older: dict[int, OlderTensor] = {}  # By the tensor's id.
        self.used: dict[int, torch.Tensor] = {}  # The older tensors that it was given, by id.
        self.read_first: set[int] = set()  # The older storages whose old values it has read.
        self.written: set[int] = set()
        self.leftovers_read: list[torch.Tensor] = []
        self.integers_read: set[int] = set()  # Those that Python has got from the inputs.
        self._overwritten: set[int] = set()
        self._from_inputs: dict[int, weakref.ref[torch.UntypedStorage] | None] = {}
        self._mode: object = None

    def start(self) -> None:
        self._mode = torch_private.OperatorMode(self._run)
        torch_private.push_dispatch_mode(self._mode)

    def stop(self) -> None:
        mode, self._mode = self._mode, None
        torch_private.remove_dispatch_mode(mode)

    def mark_inputs(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self.made.add(key := storage_key(tensor))
            self._mark(key, tensor)

    def is_from_inputs(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._from_inputs

    def meet(self, tensor: torch.Tensor) -> None:
        """Note how an older tensor is now."""
        if id(tensor) not in self.older and not torch.nn.parameter.is_lazy(tensor):
            with torch_private.plain_tensors():
                gradient = tensor.grad if tensor.is_leaf else None
                self.older[id(tensor)] = OlderTensor(tensor, tensor.detach(), gradient)

    def note_leftovers(self, restored: Iterable[int]) -> None:
        """This was an extra run. Later runs are to notice if they read what it has computed."""
        for key in (self._from_inputs.keys() & self.made).difference(restored):
            reference = self._from_inputs[key]
            if reference is not None and (storage := reference()) is not None:
                _leftovers[key] = storage

    def _mark(self, key: int, tensor: torch.Tensor) -> None:
        with torch_private.without_overrides():
            storage = None if key == id(tensor) else tensor.untyped_storage()
        self._from_inputs[key] = None if storage is None else weakref.ref(storage)

    def _run(self, operator: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        schema, made = _schema_of(operator), self.made
        given = dict(zip(schema.names or range(len(args)), args, strict=False), **kwargs)
        unread = schema.unread[: -1 if schema.is_partial and given.get("accumulate") else None]
        is_from_inputs, keys = False, set()
        for name, value in given.items():
            for tensor in tensors_in(value):
                keys.add(key := storage_key(tensor))
                is_read = not (schema.is_view or name in unread)
                is_from_inputs |= is_read and key in self._from_inputs
                if key not in made and operator is not torch.ops.aten.lift_fresh.default:
                    self._note_older(tensor, key, is_read)
        if schema.written and given.get("training", True):
            self._note_writes(schema, given, unread, is_from_inputs)
        result = operator(*args, **kwargs)
        may_export = isinstance(result, float | int) or operator is torch.ops.aten.detach.default
        if self.before_export and may_export and not keys.isdisjoint(self._from_inputs):
            notify, self.before_export = self.before_export, None
            notify()
        if isinstance(result, float):
            self.has_read_values |= is_from_inputs
        elif type(result) is int and is_from_inputs:
            self.integers_read.add(result)
        for tensor in tensors_in(result):
            key = storage_key(tensor)
            if key in keys and operator is not torch.ops.aten.lift_fresh.default:
                continue
            if schema.is_view:  # Of a sparse tensor, whose values have a storage of their own.
                if not keys <= made:
                    continue
                is_from_inputs = not keys.isdisjoint(self._from_inputs)
            made.add(key)
            self._from_inputs.pop(key, None)  # A freed storage has had this address.
            if is_from_inputs:
                self._mark(key, tensor)
        return result

    def _note_older(self, tensor: torch.Tensor, key: int, is_read: bool) -> None:
        whole = whole_of(tensor)
        if id(whole) not in self.used:
            self.used[id(whole)] = whole
            self.meet(whole)
        if is_read and key not in self._overwritten and key not in self.read_first:
            self.read_first.add(key)
            if key in _leftovers:
                self.leftovers_read.append(whole)

    def _note_writes(
        self, schema: _Schema, given: Mapping[Any, Any], unread: Sequence[str], is_from_inputs: bool
    ) -> None:
        for name in schema.written:
            call = OperatorCall(is_from_inputs, name not in unread, schema.reshapes)
            for tensor in tensors_in(given.get(name)):
                key = storage_key(tensor)
                if not (key in self.made and key in self._from_inputs):
                    self._before_write(tensor, call)
                self.written.add(key)
                if not (schema.is_partial or schema.reshapes):
                    self._overwritten.add(key)
                if is_from_inputs:
                    self._mark(key, tensor)
