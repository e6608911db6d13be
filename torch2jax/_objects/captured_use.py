"""What a function does with the objects that it captures, as one watched run shows it."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from torch2jax._objects import write_log
from torch2jax._objects.snapshot import Snapshot
from torch2jax._objects.write_log import Places
from torch2jax._objects.write_recorder import WriteRecorder
from torch2jax._torch import torch_private
from torch2jax._torch.dataflow import storage_key
from torch2jax._torch.tensors import has_memory, is_batched

T = TypeVar("T")


class Captured(NamedTuple):
    """The objects of one signature."""

    roots: Sequence[object]  # The static arguments, and the function or the module.
    values: Container[int] = ()  # The ids of the namespaces and the like among those arguments.
    # A module of which each call runs a twin. `_modules/` answers for what the twin does to itself.
    module: torch.nn.Module | None = None
    # The ids of the tensors in whose places a call gets others: JAX's weights, or pinned copies.
    replaced: Container[int] = ()


@dataclasses.dataclass(frozen=True)
class CapturedUse:
    places: Places = dataclasses.field(default_factory=Places)  # Those that it writes to.
    # The entries that changed while it ran, each by its holder's id and its name.
    changed: frozenset[tuple[int, str]] = frozenset()
    # For each tensor that it only reads, one without memory that shares its count of writes.
    read_tensors: Sequence[torch.Tensor] = ()
    # The rest takes more than one run to find out.
    is_examined: bool = False
    is_repeatable: bool = True  # Whether two calls on equal inputs, from equal state, agree.
    builds_on_writes: bool = False  # Whether a second call changes its `places` again.
    updates_tensors: bool = False  # Whether it then changes tensors, and not only counts or times.
    reads_own_writes: bool = False  # Whether it then gives another result.
    reads_earlier_inputs: bool = False  # Whether it then reads what the first made of its inputs.

    def version(self) -> int:
        """It rises when anyone writes to a tensor that the function reads."""
        return sum(map(torch_private.version, self.read_tensors))


class WatchedRun:
    """Make it before the run."""

    def __init__(self, captured: Captured, snapshot: Snapshot | None = None) -> None:
        self._captured = captured
        self.snapshot = snapshot = snapshot or Snapshot(captured.roots, captured.values)
        modules, tensors = snapshot.modules, snapshot.tensors
        if (module := captured.module) is not None:
            own = {id(part) for part in module.modules()}
            modules = [each for each in modules if id(each) not in own]
            tensors = _outside(module, tensors)
        self.recorder = WriteRecorder(modules, tensors, follows_others=module is None)
        self.log, self.flow = self.recorder.log, self.recorder.flow
        self._needs_watch = module is None or bool(modules or tensors)

    def run(self, inputs: Iterable[torch.Tensor], action: Callable[[], T]) -> T:
        return self.recorder.run(inputs, action) if self._needs_watch else action()

    def use(self) -> CapturedUse:
        is_twin = self._captured.module is not None  # It reads aliases of the module's tensors.
        tensors = self.snapshot.tensors if is_twin else self.flow.used.values()
        with torch_private.plain_tensors():
            read = [
                _version_counter(tensor)
                for tensor in tensors
                if has_memory(tensor) and not tensor.is_inference()
                if id(tensor) not in self._captured.replaced
                if storage_key(tensor) not in self.flow.written
            ]
        changes = self.snapshot.structure.changes()
        changed = frozenset((id(change.node.value), change.name) for change in changes)
        return CapturedUse(self.log.places(), changed, read)

    def updated_tensors(self, from_inputs: bool) -> list[torch.Tensor]:
        """The tensors outside any module's own state whose old values it has read, and changed."""
        with torch_private.plain_tensors():
            return [
                write.tensor
                for write in self.log.writes.values()
                if isinstance(write, write_log.InPlace | write_log.NewData)
                if not write.is_own_state and (write.is_from_inputs or not from_inputs)
                if write.key in self.flow.read_first and write_log.is_another(*write.values())
            ]

    @functools.cached_property
    def may_keep_state(self) -> bool:
        """Whether this one run gives reason to examine it. Ask before `take_back`."""
        if self.snapshot.names_entropy():  # It may differ from call to call, with or without state.
            return True
        if self.flow.leftovers_read or self.updated_tensors(from_inputs=False):
            return True
        if any(map(is_batched, self.log.assigned_from_inputs())):  # The next row might read that.
            return True
        modules = [
            w.module for w in self.log.writes.values() if w.is_own_state and w.module is not None
        ]
        own = {id(each) for m in modules for each in (m, *write_log.tables_of(m))}
        own |= {
            id(w.list)
            for w in self.log.writes.values()
            if isinstance(w, write_log.Appended) and w.added
        }
        return any(d.is_written and d.is_read for d in self.snapshot.differences(own))


def _outside(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    own = {id(t) for part in module.modules() for t in write_log.tensors_of(part).values()}
    return [tensor for tensor in tensors if id(tensor) not in own]


def _version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps no memory alive that the user has let go of."""
    counter = tensor.detach()
    counter.data = counter.new_empty(0)
    return counter
