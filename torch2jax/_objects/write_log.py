"""The writes of one run that can be taken back, each with the value that it replaced.

`write_recorder.py` fills a log from the writes that it sees its own thread make. That is slow, so a
warm call starts its log from the places that the function has been seen to write to.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from torch2jax._objects import arrays, kinds, structure
from torch2jax._torch import torch_private
from torch2jax._torch.dataflow import storage_key
from torch2jax._torch.tensors import differs, tensors_in, unwrap, whole_of

_MISSING = object()


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters, buffers and plain tensors."""
    tables = (kinds.attributes(module), *torch_private.module_tables(module))
    found = (item for table in tables for item in list(table.items()))
    return {name: value for name, value in found if kinds.is_a(value, torch.Tensor)}


def tables_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where an assignment to one of its attributes may land."""
    tables = (*torch_private.module_tables(module), torch_private.submodule_table(module))
    return [kinds.attributes(module), *(table for table in tables if isinstance(table, dict))]


class Write:
    """One place that a run has written to."""

    module: torch.nn.Module | None = None  # The module that has the place, if one does.
    name = ""  # The attribute of that module.
    key = 0  # For a write to a tensor, the `storage_key` that it had.
    is_from_inputs = False  # Whether the new value was computed from the run's inputs.
    is_own_state = False  # Whether a module made it on itself, in the course of its call.
    is_taken_back = False

    def seal(self) -> None:
        """The function has returned. What others put in this place from now on must stay."""

    def swap(self) -> None:
        """Put the old value back, or the new one again."""
        raise NotImplementedError

    def values(self) -> tuple[object, object]:
        """The old value and the new one."""
        return None, None


class Assignment(Write):
    module: torch.nn.Module

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self._old = self._new = self._read()

    def _read(self) -> list[Any]:
        return [type(self.module), *(t.get(self.name, _MISSING) for t in tables_of(self.module))]

    def seal(self) -> None:
        self._new = self._read()

    def swap(self) -> None:
        if not structure.same_parts(self._read(), self._new):
            return
        kind, *values = self._old
        if type(self.module) is not kind:
            object.__setattr__(self.module, "__class__", kind)
        for table, value in zip(tables_of(self.module), values, strict=True):
            if value is _MISSING:
                table.pop(self.name, None)
            else:
                table[self.name] = value
        self._old, self._new = self._new, self._old

    def values(self) -> tuple[object, object]:
        old, new = ([v for v in each[1:] if v is not _MISSING] for each in (self._old, self._new))
        return (old[0] if old else None), (new[0] if new else None)


class InPlace(Write):
    """New values in a tensor's memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.key = tensor, storage_key(tensor)
        self._alias = tensor.detach()  # It keeps this shape and this memory.
        self._other = self._alias.clone()
        self._was_tracked = tensor.requires_grad

    def swap(self) -> None:
        if self.tensor.requires_grad and not self._was_tracked:  # The write has joined a graph.
            whole_of(self.tensor).detach_()
        with torch.inference_mode(self._alias.is_inference()), torch.no_grad():
            other, self._other = self._other, self._alias.clone()
            self._alias.data.copy_(other)

    def values(self) -> tuple[object, object]:
        return self._other, self._alias


class NewData(Write):
    """Other memory or another shape for a tensor, as by `tensor.data = other` or `resize_`."""

    def __init__(self, tensor: torch.Tensor, old: torch.Tensor) -> None:
        self.tensor, self.key, self._other = tensor, storage_key(old), old

    def swap(self) -> None:
        other, self._other = self._other, self.tensor.detach()
        self.tensor.data = other

    def values(self) -> tuple[object, object]:
        return self._other, self.tensor


class NewGradient(Write):
    is_from_inputs = True

    def __init__(self, tensor: torch.Tensor, old: torch.Tensor | None) -> None:
        self._tensor, self._old = tensor, old

    def swap(self) -> None:
        self._tensor.grad = self._old


class Appended(Write):
    """Tensors at the end of a module's list, as a metric gathers them."""

    def __init__(
        self, module: torch.nn.Module, name: str, is_own: Callable[[torch.Tensor], bool]
    ) -> None:
        self.module, self.name, self._is_own = module, name, is_own
        self.list = kinds.attributes(module)[name]
        self._length = len(self.list)
        self.added: list[object] = []

    def seal(self) -> None:
        tail = self.list[self._length :]
        self.added = [entry for entry in tail if any(map(self._is_own, tensors_in(entry)))]
        self.is_from_inputs = bool(self.added)

    def swap(self) -> None:
        added = set(map(id, self.added))
        for index in reversed(range(self._length, len(self.list))):
            if id(self.list[index]) in added:
                del self.list[index]

    def values(self) -> tuple[object, object]:
        return [], self.added


class NewHook(Write):
    """A module that hooks its parts in its first call notes so in a flag, which is set back."""

    def __init__(self, handle: RemovableHandle) -> None:
        self._handle = handle

    def swap(self) -> None:
        self._handle.remove()


@dataclasses.dataclass(frozen=True)
class Places:
    """Where a function writes on every call. A module that it builds itself is not kept alive."""

    # By the module's id and the name: the module, and whether the tensor there is written in place.
    attributes: dict[tuple[int, str], tuple[weakref.ref[torch.nn.Module], bool]] = (
        dataclasses.field(default_factory=dict)
    )
    tensors: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)  # Of no module.
    has_hooks: bool = False  # Whether a module also registers a hook, which no place shows.

    def __bool__(self) -> bool:
        return bool(self.attributes or self.tensors)


class WriteLog:
    def __init__(self) -> None:
        self.writes: dict[Hashable, Write] = {}  # By place, in the order in which they were made.

    @classmethod
    def expecting(cls, places: Places) -> "WriteLog":
        """For a run that is not watched. Make it before the run."""
        log = cls()
        writes: list[Write] = []
        with torch_private.plain_tensors():
            writes += map(InPlace, places.tensors.values())
            for (_, name), (reference, is_in_place) in places.attributes.items():
                if (module := reference()) is None:
                    continue
                writes.append(Assignment(module, name))
                held = writes[-1].values()[0]
                if type(held) is list and name in kinds.attributes(module):
                    writes.append(Appended(module, name, lambda _: True))
                elif is_in_place and isinstance(held, torch.Tensor) and unwrap(held) is held:
                    writes += NewData(held, held.detach()), InPlace(held)
        for number, write in enumerate(writes):
            write.is_own_state = True
            log.writes[number] = write
        return log

    def seal(self) -> None:
        for write in self.writes.values():
            write.seal()

    def _chosen(self) -> list[Write]:
        return [w for w in self.writes.values() if w.is_from_inputs or w.is_own_state]

    def take_back(self, also: Callable[[Hashable], bool] = lambda place: False) -> None:
        """Undo what modules did to themselves, and what was computed from the inputs.

        All else stays, such as weights that were loaded on first use, but for the places that
        `also` accepts.
        """
        with torch_private.plain_tensors():
            for place, write in reversed(self.writes.items()):
                is_chosen = write.is_from_inputs or write.is_own_state or also(place)
                if is_chosen and not write.is_taken_back:
                    write.is_taken_back = True
                    write.swap()

    def settle(self, second: "WriteLog") -> bool:
        """Both logs have been taken back. Judge this one by what the `second` run did again.

        What it did not do again is set-up behind a guard of its own, as `functools.cache` is, so no
        later call would make up for its loss. Says whether any had to be put back.
        """
        self.take_back(also=second.writes.__contains__)
        set_up = [
            write
            for place, write in self.writes.items()
            if write.is_taken_back and not (write.is_from_inputs or place in second.writes)
            if not isinstance(write, NewHook | Appended)
        ]
        with torch_private.plain_tensors():
            for write in set_up:
                write.is_taken_back = False
                write.swap()
        return bool(set_up)

    def places(self) -> Places:
        found = Places(has_hooks=any(isinstance(write, NewHook) for write in self._chosen()))
        for write in self._chosen():
            is_in_place = isinstance(write, InPlace | NewData)
            if write.module is not None:
                key = id(write.module), write.name
                is_in_place |= key in found.attributes and found.attributes[key][1]
                found.attributes[key] = weakref.ref(write.module), is_in_place
            elif isinstance(write, InPlace):
                whole = whole_of(write.tensor)
                found.tensors[write.key] = whole
        return found

    def changed_values(self) -> list[object]:
        """The new values that differ from the old ones. Ask before they are taken back."""
        with torch_private.plain_tensors():
            pairs = [write.values() for write in self._chosen()]
            return [new for old, new in pairs if is_another(old, new)]

    def assigned_from_inputs(self) -> list[torch.Tensor]:
        """The tensors, computed from the inputs, that the run has left in modules' attributes."""
        writes = [w for w in self.writes.values() if isinstance(w, Assignment) and w.is_from_inputs]
        return [tensor for write in writes for tensor in tensors_in(write.values()[1])]

    def with_gradients(self) -> dict[Hashable, list[torch.Tensor]]:
        """For each place, the tensors there that are part of a graph."""
        found: dict[Hashable, list[torch.Tensor]] = {}
        for write in self._chosen():
            if isinstance(write, InPlace):
                place: Hashable = id(whole := whole_of(write.tensor))
                left = [whole]
            else:
                old, new = write.values()
                place, left = (id(write.module), write.name), [*tensors_in(new)] * (new is not old)
            left = [t for t in left if t.requires_grad and not isinstance(t, torch.nn.Parameter)]
            if left:
                found.setdefault(place, []).extend(left)
        return found


def is_another(old: object, new: object) -> bool:
    """Whether a number, a word or some tensors have other values. Other objects do not count."""
    olds, news = ([unwrap(tensor) for tensor in tensors_in(value)] for value in (old, new))
    if old is new:
        return False
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return arrays.checksum(old) != arrays.checksum(new)
    if olds or news:
        return len(olds) != len(news) or any(map(differs, olds, news))
    return structure.is_scalar(old) and not structure.same_parts([old], [new])
