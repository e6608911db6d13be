"""Keeps a forward's graph for its backward. It is only a cache: a miss recomputes."""

import collections
import functools
import math
import os
import pathlib
import secrets
import threading
import weakref
from typing import NamedTuple

import torch

from torch2jax._optimizations.shared_weights import Custody
from torch2jax._programs import audit
from torch2jax._programs.graph import Graph
from torch2jax._programs.program import Indices, Program, Run, Tensors
from torch2jax._torch import torch_private

MAX_ENTRIES = 4096
# A shelf may fill this much with graphs that nothing has yet shown a use for.
UNCLAIMED_BYTES = 64 * 2**20
_SERIALS = 2**31 - 1
_REMEASURE_EVERY = 256

_lock = threading.RLock()
_limit: int | None = None


class _Entry(NamedTuple):
    graph: Graph
    nbytes: int
    device: torch.device
    made_for: tuple[int, Indices, Indices]
    custody: Custody | None


class _Contents:
    """One shelf's entries by serial, oldest first."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[int, _Entry] = collections.OrderedDict()
        self.nbytes = 0

    def add(self, serial: int, entry: _Entry) -> None:
        self.entries[serial] = entry
        self.nbytes += entry.nbytes
        _by_age[entry.device][self, serial] = None
        _used[entry.device] += entry.nbytes

    def remove(self, serial: int) -> None:
        if entry := self.entries.pop(serial, None):
            self.nbytes -= entry.nbytes
            del _by_age[entry.device][self, serial]
            _used[entry.device] -= entry.nbytes

    def clear(self) -> None:
        with _lock:
            for serial in list(self.entries):
                self.remove(serial)


_by_age: dict[torch.device, collections.OrderedDict[tuple[_Contents, int], None]]
_by_age = collections.defaultdict(collections.OrderedDict)
_used: collections.Counter[torch.device] = collections.Counter()


def set_tape_limit(nbytes: int | None) -> None:
    """Bound the memory that graphs may hold between a forward and its backward.

    A gradient whose graph does not fit runs the torch function again, with the same result.

    Args:
        nbytes: The limit for each device. `0` turns the tape off. `None` restores the default:
            an eighth of the machine's memory on the CPU, and on a GPU half of what JAX left free.

    Example:
        ```python
        from torch2jax import set_tape_limit

        set_tape_limit(2 * 2**30)
        set_tape_limit(None)
        ```
    """
    global _limit
    if nbytes is not None and (isinstance(nbytes, bool) or not nbytes >= 0):
        raise ValueError(f"the tape limit must be a number of bytes or None, not {nbytes!r}")
    with _lock:
        _limit = nbytes
        for device in list(_by_age):
            shrink(device, limit(device))


def limit(device: torch.device) -> int:
    return _default_limit(device) if _limit is None else _limit


def bytes_used(device: torch.device) -> int:
    return _used[device]


@functools.cache
def _default_limit(device: torch.device) -> int:
    if device.type == "cuda":
        return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 2
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            memory = min(memory, int(pathlib.Path("/sys/fs/cgroup", name).read_text()))
        except (OSError, ValueError):  # Not in a container, or in one without a limit.
            continue
    return memory // 8


def shrink(device: torch.device, nbytes: int) -> None:
    with _lock:
        oldest_first = _by_age[device]
        while oldest_first and (_used[device] > nbytes or len(oldest_first) > MAX_ENTRIES):
            contents, serial = next(iter(oldest_first))
            contents.remove(serial)


def blank_token(run: Run) -> torch.Tensor:
    return torch.zeros((*run.rows, 2), dtype=torch.int32, device=run.attempt.device)


def mirrored(token: torch.Tensor) -> torch.Tensor:
    """A token that misses on every shelf until it is mirrored back."""
    return -token


def _token(serial: int, run: Run) -> torch.Tensor:
    """(serial, row) for each row, so that rows which JAX has reordered or resharded miss."""
    shape = run.vmapped + run.rows
    if not shape:
        return torch.full((2,), serial, dtype=torch.int32, device=run.attempt.device)
    rows = torch.arange(math.prod(shape), dtype=torch.int32, device=run.attempt.device)
    return torch.stack([torch.full_like(rows, serial), rows], -1).view(*shape, 2)


def _serial_of(token: torch.Tensor) -> int:
    return int(token.flatten()[0]) if token.dim() > 1 else token.tolist()[0]


class Shelf:
    """The graphs of one program, recorded with respect to one set of its operands."""

    def __init__(self, program: Program, wrt: Indices) -> None:
        self._contents = _Contents()
        weakref.finalize(self, self._contents.clear)
        # A random start keeps tokens from other shelves and processes from matching.
        self._serial = secrets.randbelow(_SERIALS)
        # JAX does not say when it drops a pullback, so a shelf stays shallow until a backward
        # asks for a graph further back.
        self._depth = 2
        self._sizes: dict[int, int] = {}
        self._last_size = 0
        self._uses = 0

    def has_room(self, device: torch.device) -> bool:
        self._uses += 1
        if self._uses % _REMEASURE_EVERY == 0:  # Sizes can depend on values.
            self._sizes.clear()
            self._last_size = 0
        return self._last_size <= limit(device)

    def put(
        self, run: Run, graph: Graph, inputs: Tensors, like: torch.Tensor | None = None
    ) -> torch.Tensor:
        """File a graph and return its token: a new one, or the one that another shelf gave out."""
        nbytes = self._sizes.get(graph.node_count)
        if nbytes is None:
            nbytes = audit.bytes_held(graph.nodes, [*inputs, *graph.roots]) + 8192
            self._sizes[graph.node_count] = nbytes
        self._last_size = nbytes
        device, custody, contents = run.attempt.device, run.attempt.custody, self._contents
        given = None if like is None else _serial_of(like)
        with _lock:
            self._serial = serial = given or self._serial % _SERIALS + 1
            if nbytes <= limit(device):
                contents.add(serial, _Entry(graph, nbytes, device, _circumstances(run), custody))
                if custody:
                    custody.file(graph)
            while len(contents.entries) > self._depth and contents.nbytes > UNCLAIMED_BYTES:
                contents.remove(next(iter(contents.entries)))
            shrink(device, limit(device))
        with torch_private.outside_transforms():
            token = _token(serial, run)
        return torch_private.as_rows(token, len(run.vmapped))

    def take(self, run: Run, token: torch.Tensor) -> Graph | None:
        """Remove and return the graph filed under `token`, if it is still there."""
        if not self._last_size:
            return None
        with torch_private.outside_transforms():
            token = torch_private.unwrap(token)
            serial = _serial_of(token)
            in_order = token.dim() == 1 or torch.equal(token, _token(serial, run))
        with _lock:
            entry = self._contents.entries.get(serial)
            if entry is None:
                distance = (self._serial - serial) % _SERIALS + 1
                if serial and distance <= 2 * MAX_ENTRIES:
                    self._depth = max(self._depth, distance)
                return None
            self._contents.remove(serial)
        if entry.custody and not entry.custody.claim(run.attempt):
            return None
        same_rows = token.shape[:-1] == run.vmapped + run.rows
        if not (in_order and same_rows and entry.made_for == _circumstances(run)):
            return None
        run.attempt.used_tape = True
        return entry.graph


def _circumstances(run: Run) -> tuple[int, Indices, Indices]:
    return run.attempt.ordinal, run.vmapped, run.rows
