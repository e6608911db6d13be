"""Keeps a forward's graph for its backward. It is only a cache: a miss recomputes.

The forward returns a token, (serial, row) for each row, which JAX carries to the backward as it
would any residual. The serial names the graph. The row numbers make rows that JAX has reordered or
resharded miss.

No lock is needed, and an interrupt at any line does no harm: each step is one operation on a dict,
and the worst that a half-done change leaves is a line in the ledger for a graph that is gone.
"""

import collections
import itertools
import math
import secrets
import weakref
from typing import NamedTuple

import torch

from torch2jax._programs import audit
from torch2jax._programs.graph import Graph
from torch2jax._programs.program import Indices, Program, Run, Tensors
from torch2jax._programs.repeats import (
    FirstResults,
    SavedConstants,
    Versions,
    are_current,
    captured_use,
)
from torch2jax._torch import torch_private
from torch2jax._torch.devices import Device, device_for
from torch2jax._torch.tensors import unwrap

MAX_ENTRIES = 4096
# A program may fill this much with graphs that nothing has yet shown a use for.
UNCLAIMED_BYTES = 64 * 2**20
_SERIALS = 2**31 - 1
_REMEASURE_EVERY = 256
_BYTES_PER_ENTRY = 8192

_limit: int | None = None


class TapeEntry(NamedTuple):
    graph: Graph
    ledger: "_Ledger"  # That of its device.
    notes: list[object]  # From the optimizations.
    constants: Versions


class _Entries:
    """One program's entries by serial, oldest first. The ledger must not keep its `Tape` alive."""

    def __init__(self) -> None:
        self.by_serial: dict[int, TapeEntry] = {}

    def add(self, serial: int, entry: TapeEntry, nbytes: int) -> None:
        entry.ledger[self, serial] = nbytes
        self.by_serial[serial] = entry

    def pop(self, serial: int) -> TapeEntry | None:
        entry = self.by_serial.pop(serial, None)
        if entry is not None:
            entry.ledger.pop((self, serial), None)
        return entry

    def keep_newest(self, count: int) -> None:
        for serial in list(self.by_serial)[: -count or None]:
            self.pop(serial)


# For each device, the size of every entry of every program, oldest first.
_Ledger = dict[tuple[_Entries, int], int]
_ledgers: dict[torch.device, _Ledger] = collections.defaultdict(dict)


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
    _limit = nbytes
    for device in list(_ledgers):
        shrink(device, limit(device_for(device)))


def limit(device: Device) -> int:
    return device.default_tape_bytes() if _limit is None else _limit


def bytes_used(device: torch.device) -> int:
    return sum(_ledgers[device].values())


def shrink(device: torch.device, nbytes: int) -> None:
    """Drop the oldest graphs until the rest fit."""
    ledger, used = _ledgers[device], bytes_used(device)
    if used > nbytes or len(ledger) > MAX_ENTRIES:
        for entries, serial in list(ledger):
            if used <= nbytes and len(ledger) <= MAX_ENTRIES:
                break
            used -= ledger.get((entries, serial), 0)
            entries.pop(serial)
            ledger.pop((entries, serial), None)


def blank_token(run: Run) -> torch.Tensor:
    run.attempt.device.note_token(0)
    return torch.zeros((*run.rows, 2), dtype=torch.int32, device=run.attempt.device.torch_device)


def number_rows(tokens: torch.Tensor) -> torch.Tensor:
    """Tokens that `torch.vmap` has just repeated along a new first axis, with that axis counted."""
    size, rows_within = len(tokens), math.prod(tokens.shape[1:-1])
    firsts = torch.arange(
        0, size * rows_within, rows_within, dtype=torch.int32, device=tokens.device
    )
    offsets = torch.nn.functional.pad(firsts[:, None], (1, 0))
    return tokens + offsets.view(size, *[1] * (tokens.dim() - 2), 2)


def _tokens(serial: int, rows: Indices, device: Device) -> torch.Tensor:
    numbers = torch.arange(math.prod(rows), dtype=torch.int32, device=device.torch_device)
    return torch.stack([torch.full_like(numbers, serial), numbers], -1).view(*rows, 2)


def serial_of(token: torch.Tensor, device: Device) -> int:
    if device.known_serial is not None:
        return device.known_serial
    return device.read(token if token.dim() == 1 else token.flatten()[:2])[0]


class Tape:
    """The graphs of one program, recorded with respect to one set of its operands."""

    def __init__(self, program: Program, wrt: Indices) -> None:
        self._specs, self._entries = program.outputs, _Entries()
        weakref.finalize(self, self._entries.keep_newest, 0)
        # A random start keeps tokens from other programs and processes from matching.
        self._counter = itertools.count(secrets.randbelow(_SERIALS))
        self._last_serial = 0
        # JAX does not say when it drops a pullback, so a tape stays shallow until a backward asks
        # for a graph further back.
        # A stateful function cannot run again in place of a graph that was dropped.
        self._depth = MAX_ENTRIES if program.function.options.stateful else 2
        self._traits = program.function.traits
        # Measuring is slow, so graphs with equally many nodes are taken to be equally large.
        self._sizes: dict[int, int] = {}
        self._last_size = 0
        self._uses = 0
        self._constants = SavedConstants()
        # What the latest forwards gave, by serial. It outlasts their graphs.
        self._results: collections.OrderedDict[int, FirstResults] = collections.OrderedDict()

    def has_room(self, run: Run) -> bool:
        self._uses += 1
        if self._uses % _REMEASURE_EVERY == 0:  # Sizes can depend on values.
            self._sizes.clear()
            self._last_size = 0
        return self._last_size <= limit(run.attempt.device)

    def put(self, run: Run, graph: Graph, inputs: Tensors, serial: int = 0) -> torch.Tensor:
        """File a graph and return its token. `serial` may be one that another tape gave out."""
        attempt, device = run.attempt, run.attempt.device
        nbytes = self._sizes.get(len(graph.nodes))
        if nbytes is None:
            nbytes = audit.bytes_held(graph.nodes, [*inputs, *graph.roots]) + _BYTES_PER_ENTRY
            self._sizes[len(graph.nodes)] = nbytes
        nbytes -= sum([plugin.shared_bytes for plugin in attempt.plugins])
        self._last_size = nbytes = nbytes if nbytes > _BYTES_PER_ENTRY else _BYTES_PER_ENTRY
        token = self.note_forward(run, () if serial else graph.outputs, serial)
        if nbytes <= (room := limit(device)):
            ledger, notes = _ledgers[device.torch_device], []
            for plugin in attempt.plugins:
                notes.append(plugin.note_for_tape(graph.wrt, graph.leaves, graph.nodes))
            constants = [] if graph.autograd else self._constants.of(graph.nodes, inputs)
            self._entries.add(self._last_serial, TapeEntry(graph, ledger, notes, constants), nbytes)
            if len(self._entries.by_serial) > self._depth:
                most = max(self._depth, UNCLAIMED_BYTES // nbytes)
                if len(self._entries.by_serial) > most:
                    self._entries.keep_newest(most)
            if len(ledger) > 1:
                shrink(device.torch_device, room)
        return token

    def note_forward(self, run: Run, outputs: Tensors, serial: int = 0) -> torch.Tensor:
        """The token of a forward, by which a backward that repeats it can compare the results."""
        if not run.vmapped:
            return self._note_forward(run, outputs, serial)
        with torch_private.outside_transforms():
            return self._note_forward(run, outputs, serial)

    def _note_forward(self, run: Run, outputs: Tensors, serial: int) -> torch.Tensor:
        device = run.attempt.device
        self._last_serial = serial = serial or next(self._counter) % _SERIALS + 1
        device.note_token(serial)
        use = captured_use(self._traits, run.attempt)
        self._results[serial] = FirstResults(run, self._specs, outputs, use)
        if len(self._results) > MAX_ENTRIES:
            self._results.popitem(last=False)
        return _tokens(serial, run.rows, device) if run.rows else device.token(serial)

    def take(self, run: Run, token: torch.Tensor) -> Graph | None:
        """Remove and return the graph filed under `token`, if it is still there."""
        if not run.vmapped:
            return self._take(run, token)
        with torch_private.outside_transforms():
            return self._take(run, unwrap(token))

    def _take(self, run: Run, token: torch.Tensor) -> Graph | None:
        attempt, rows = run.attempt, run.vmapped + run.rows
        attempt.observed.first_results = None
        if not self._last_serial:
            return None
        serial = serial_of(token, attempt.device)
        first = self._results.get(serial)
        if first and run.vmapped and not first.is_like(run):
            return None  # The forward has looped. Its graphs stay, for an attempt that does too.
        entry = self._entries.pop(serial)
        distance = (self._last_serial - serial) % _SERIALS + 1
        if entry is None and serial and distance <= 2 * MAX_ENTRIES:
            self._depth = max(self._depth, distance)
        is_usable = entry is not None
        for plugin in attempt.plugins:
            for note in entry.notes if entry else ():
                is_usable &= plugin.accepts(note)
        if first is None or not first.is_like(run) or token.shape[:-1] != rows:
            return None
        may_differ = rows and attempt.device.known_serial is None
        if may_differ and not torch.equal(token, _tokens(serial, rows, attempt.device)):
            return None
        attempt.observed.first_results = first
        if entry is None or not is_usable or not are_current(entry.constants):
            return None
        attempt.observed.used_tape = True
        attempt.observed.met_custom_backward |= entry.graph.met_custom_backward
        return entry.graph
