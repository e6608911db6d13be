"""Tells state from records and caches, among the attributes that a module's call has changed.

JAX carries only `params` and `state` from one call to the next, so every other change is lost. That
is harmless for two kinds of value:

- A *record*, such as `self.last_attention`, which a later call never reads, or first assigns.
- A *cache*, which is made from the weights and the arguments' shapes, and does not change what a
  later call does.

Anything else is *state*. To find which is which, a twin that is then thrown away is called twice.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch2jax._calling.target import Args, Kwargs, TrialArguments, Variation
from torch2jax._errors import BridgeError
from torch2jax._modules import tripwires
from torch2jax._modules.places import find_place, place_of
from torch2jax._modules.provenance import Provenance, Source
from torch2jax._modules.twins import Blueprint, Twin
from torch2jax._objects import arrays, kinds, structure
from torch2jax._objects.structure import Structure
from torch2jax._torch import randomness, signals, torch_private
from torch2jax._torch.tensors import differs, has_memory

_VALUES = bool | int | float | complex | str | np.number | structure.Array
# A cache may round otherwise than the computation that it stands for, by this many units.
_ROUNDING = 100


class Subject(NamedTuple):
    """The module that is tried."""

    blueprint: Blueprint
    make_tensors: Callable[[], Sequence[Any]]  # What `Twin.load` takes, anew with the same values.
    invoke: Callable[[Twin, Args, Kwargs], Sequence[object]]  # Returns the result's leaves.
    # The tensors whose new values are carried by JAX, or dropped on purpose. Every call of a trial
    # gets their first values, so that two calls differ only by the rest.
    resets: Collection[str]
    is_frozen: bool = False  # Whether they are dropped.


class Verdict(NamedTuple):
    """Each has values by their names."""

    state: dict[str, object]
    records: dict[str, object]  # Only those that would be state, if a call did read them.
    left: dict[str, object]  # All that a call leaves.


class _Entry:
    """What a call has left under one name."""

    def __init__(self, twin: Twin, value: object, is_written: bool = False) -> None:
        self.value, self.is_written = value, is_written  # Whether it was changed in place.
        self.parts = _parts_of(twin, value)
        self._copies = list(map(_copy, self.parts))
        self._counts = [True] * len(self.parts)

    def forget_replaced(self, twin: Twin, flow: Provenance) -> None:
        """Inside an object, a tensor that the next call has replaced without a use is a record."""
        kept = set(map(id, _parts_of(twin, self.value)))
        self._counts = [
            id(part) in kept or flow.was_used(part) or not kinds.is_a(part, torch.Tensor)
            for part in self.parts
        ]
        self.parts = list(itertools.compress(self.parts, self._counts))

    def equals(self, other: "_Entry | None") -> bool:
        if other is None or len(other._copies) != len(self._copies):
            return False
        pairs = itertools.compress(zip(self._copies, other._copies, strict=True), self._counts)
        return not any(_differ(left, right, 0) for left, right in pairs)


class _Call(NamedTuple):
    outcome: list[object]  # Copies of the results, and of the new values of the `resets`.
    left: dict[str, _Entry]
    replacements: dict[str, object]  # The tensors that it has put in the places of the `resets`.

    def does_the_same(self, other: "_Call") -> bool:
        pairs = zip(self.outcome, other.outcome, strict=False)
        is_alike = len(self.outcome) == len(other.outcome)
        return is_alike and not any(_differ(left, right, _ROUNDING) for left, right in pairs)

    def values(self, names: Collection[str]) -> dict[str, object]:
        return {name: entry.value for name, entry in self.left.items() if name in names}


class _Sandbox:
    """A twin with tensors of its own, to be called several times."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._first_values = subject, subject.make_tensors()
        self.twin, self.tensors = Twin(subject.blueprint), subject.make_tensors()
        self._attributes = self.twin.load(self.tensors, subject.blueprint.updates)

    def call(
        self,
        arguments: TrialArguments,
        vary: Variation = torch.clone,
        seed: int = 0,
        flow: Provenance | None = None,
    ) -> _Call | None:
        """None if the module raises."""
        with signals.suppress_errors():
            return self._observe(self.invoke(arguments, vary, seed, flow), flow)
        return None

    def invoke(
        self,
        arguments: TrialArguments,
        vary: Variation = torch.clone,
        seed: int = 0,
        flow: Provenance | None = None,
    ) -> Sequence[object]:
        randomness.current().seed([seed])
        tensors = arguments.varied(vary)
        if flow is None:
            return self._subject.invoke(self.twin, *arguments.build(tensors))
        flow.mark(tensors, Source.ARGUMENTS)
        with flow.following():
            return self._subject.invoke(self.twin, *arguments.build(tensors))

    def _observe(self, results: Sequence[object], flow: Provenance | None) -> _Call:
        twin, subject = self.twin, self._subject
        assigned = {edit.name: edit.new for edit in twin.changes(self.tensors)}
        assigned |= self._attributes.assigned()
        call = _Call(list(map(_copy, results)), {}, {})
        names = subject.blueprint.tensor_names
        for name, first, tensor in zip(names, self._first_values, self.tensors, strict=True):
            is_written = _is_written(first, tensor)
            # It counts as written even if this data has added only zeros.
            has_got_data = isinstance(tensor, torch.Tensor) and _is_from_arguments(flow, tensor)
            new = assigned.get(name, tensor)
            if name in subject.resets and _has_shape_of(first, new):
                if new is not tensor:
                    call.replacements[name] = assigned.pop(name)
                    _, table, key = place_of(twin.module, name)
                    table[key] = tensor
                if is_written or (new is not tensor and _differ(_copy(first), _copy(new), 0)):
                    call.outcome.extend([name, _copy(new)])
                if is_written:
                    tensor.data = first.detach().clone()
            elif new is tensor and (is_written or has_got_data):
                call.left[name] = _Entry(twin, tensor, is_written=True)
        for name, new in assigned.items():
            # A hook is filed under a new number each time, so only its effect can count.
            is_hook_table = name.endswith(torch_private.HOOK_TABLES)
            call.left[name] = _Entry(twin, None if is_hook_table else new)
        return call


class Trial:
    def __init__(self, subject: Subject, arguments: TrialArguments) -> None:
        self._subject, self._arguments = subject, arguments
        self._first_calls: dict[Variation, _Call | None] = {}

    def verdict(self) -> Verdict | None:
        """None if the module cannot be tried, since it fails on a new twin."""
        sandbox, flow = _Sandbox(self._subject), Provenance()
        weights = zip(self._subject.blueprint.weights, sandbox.tensors, strict=False)
        trainable = {weight.name: tensor for weight, tensor in weights if weight.trainable}
        flow.mark(trainable.values(), Source.WEIGHTS | Source.VIEW)
        first = sandbox.call(self._arguments, flow=flow)
        if first is None:
            return None
        self._first_calls[torch.clone] = first
        left = first.values(first.left)
        second = sandbox.call(self._arguments, flow=flow)
        if second is None:
            return Verdict(left, {}, left)
        _refuse_outside_weights(first, second, trainable)
        for entry in first.left.values():
            entry.forget_replaced(sandbox.twin, flow)

        # What only the second call changes has followed from the first, as in a delay line.
        state = second.values(second.left.keys() - first.left.keys())
        no_caches = {
            name
            for name, entry in first.left.items()
            if self._outlasts_its_sources(name, entry, flow)
            or not entry.equals(second.left.get(name))
        }
        caches = first.left.keys() - no_caches
        # Draws, and what has passed through Python or a kernel of the module's own, show only here.
        vary = self._other_data() if caches else None
        other = (vary and self._first_call(vary)) or first
        no_caches |= {
            n for n in caches & other.left.keys() if not first.left[n].equals(other.left[n])
        }
        # A float that other data leaves alone, as it may a running maximum, follows the data too.
        no_caches |= {n for n in caches - other.left.keys() if type(first.left[n].value) is float}
        read = self._read_among(sandbox, flow, first, no_caches)
        state |= first.values(read)
        if not state and not first.does_the_same(second):
            state = self.state_after(self._arguments, torch.clone)
        if not state and vary and caches - other.left.keys():  # Such as a flag that rare data sets.
            state = self.state_after(self._arguments, vary, torch.clone)
        records = no_caches - read
        state = {name: state[name] for name in state.keys() - records} or state
        guarded = [name for name in records if self._takes_tripwire(sandbox, first, name)]
        return Verdict(state, first.values(guarded), left)

    def state_after(
        self,
        earlier: TrialArguments,
        vary: Variation | None = None,
        vary_earlier: Variation | None = None,
    ) -> dict[str, object]:
        """What an `earlier` call leaves, if this one, on data that `vary` makes, then differs."""
        vary = vary or self._other_data() or torch.clone
        sandbox, alone = _Sandbox(self._subject), self._first_call(vary)
        before = sandbox.call(earlier, vary_earlier or torch.clone)
        if not (alone and before and before.left):
            return {}
        after = sandbox.call(self._arguments, vary, _seed_for(vary))
        if after and after.does_the_same(alone):
            return {}
        # What also differs between two first calls, such as a time, proves nothing.
        again = _Sandbox(self._subject).call(self._arguments, vary, _seed_for(vary))
        if not (again and again.does_the_same(alone)):
            return {}
        if self._subject.is_frozen:
            # A flag that says that a buffer is filled is dropped together with the buffer's values.
            together = Trial(self._subject._replace(resets=(), is_frozen=False), self._arguments)
            if not together.state_after(earlier, vary, vary_earlier):
                return {}
        return before.values(before.left)

    def _first_call(self, vary: Variation) -> _Call | None:
        if vary not in self._first_calls:
            sandbox = _Sandbox(self._subject)
            self._first_calls[vary] = sandbox.call(self._arguments, vary, _seed_for(vary))
        return self._first_calls[vary]

    def _other_data(self) -> Variation | None:
        """The module may take only particular values."""
        return next(filter(self._first_call, (unrelated, _perturbed)), None)

    def _outlasts_its_sources(self, name: str, entry: _Entry, flow: Provenance) -> bool:
        """Whether in torch it would keep old values, when the data or the weights have changed.

        A value with a graph serves one backward, and a part in eval mode is not being trained.
        """
        if any(_is_from_arguments(flow, part) for part in entry.parts):
            return True
        from_weights = [part for part in entry.parts if flow.sources(part) == Source.WEIGHTS]
        if all(getattr(part, "requires_grad", False) for part in from_weights):
            return False
        parts = self._subject.blueprint.module.named_modules()
        return [part for at, part in parts if not at or name.startswith(f"{at}.")][-1].training

    def _read_among(
        self, sandbox: _Sandbox, flow: Provenance, first: _Call, names: set[str]
    ) -> set[str]:
        """Which of these a later call reads before it has assigned them."""
        written = {name for name in names if first.left[name].is_written}
        read = self._not_overwritten(sandbox, first, written) if written else set()
        unread: set[str] = set()
        for name in names - written:
            parts, place = first.left[name].parts, find_place(sandbox.twin.module, name)
            if place and place[2] in place[1]:
                is_used = any(flow.was_used(p) and _is_from_arguments(flow, p) for p in parts)
                (read if is_used else unread).add(name)
            elif not all(kinds.is_a(p, torch.Tensor) and not flow.was_used(p) for p in parts):
                read.add(name)  # It has no place for a tripwire, as in TorchScript.
        while unread:
            try:
                with tripwires.armed(sandbox.twin.module, unread, _Read):
                    sandbox.invoke(self._arguments)
                return read
            except _Read as tripped:
                read.add(tripped.args[0])
                unread -= read
            except Exception as error:
                if signals.interruption(error):
                    raise
                return read or unread
        return read

    def _takes_tripwire(self, sandbox: _Sandbox, first: _Call, name: str) -> bool:
        """Whether a new twin can have one there. A buffer cannot be registered over one."""
        holder, table, key = find_place(sandbox.twin.module, name) or (None, (), None)
        if first.left[name].is_written or key not in table:
            return False
        is_buffer = isinstance(holder, torch.nn.Module) and table is not vars(holder)
        _, first_table, _ = find_place(self._subject.blueprint.module, name) or (None, (), None)
        return not is_buffer or key in first_table

    def _not_overwritten(self, sandbox: _Sandbox, first: _Call, names: set[str]) -> set[str]:
        """An array that is written in place is scratch space if its earlier values do not count."""
        with signals.suppress_errors():
            for name in names:
                _spoil(first.left[name].value)
            if later := sandbox.call(self._arguments):
                kept = {name for name in names if not first.left[name].equals(later.left.get(name))}
                return kept or (set() if later.does_the_same(first) else names)
        return names


class _Read(Exception):
    """It has the name of the attribute."""


def _refuse_outside_weights(first: _Call, second: _Call, trainable: Mapping[str, object]) -> None:
    for name in trainable.keys() & first.replacements.keys():
        new = first.replacements[name]
        if new is second.replacements.get(name) and id(new) not in map(id, trainable.values()):
            raise BridgeError(
                f"replaces its parameter {name} by a tensor that is kept elsewhere, such as in a "
                "global store of parameters, and so would ignore the value in params. Set the "
                "library to keep parameters in their modules, or use a plain nn.Parameter."
            )


def unrelated(x: torch.Tensor) -> torch.Tensor:
    """Ordinary values, which miss a branch that only unusual data takes."""
    return torch.arange(x.numel(), device=x.device).sin().mul(0.2).add(0.5).to(x).view(x.shape)


def _perturbed(x: torch.Tensor) -> torch.Tensor:
    return x * (15 / 16) + 1 / 32


def _seed_for(vary: Variation) -> int:
    return 0 if vary is torch.clone else 1


def _is_from_arguments(flow: Provenance | None, value: object) -> bool:
    if flow is None or not kinds.is_a(value, _VALUES):
        return False
    return Source.ARGUMENTS in flow.sources(value)


def _is_written(first: Any, now: Any) -> bool:
    if isinstance(first, np.ndarray):
        return not arrays.same_values(first, now)
    return isinstance(first, torch.Tensor) and differs(first, now)


def _has_shape_of(first: object, new: object) -> bool:
    """A buffer that has grown is not carried."""
    return not isinstance(first, torch.Tensor) or getattr(new, "shape", ()) == first.shape


def _spoil(array: Any) -> None:
    values = torch.from_numpy(array) if isinstance(array, np.ndarray) else array.detach()
    if values.is_floating_point() or values.is_complex():
        values.fill_(torch.nan)
    else:
        values.bitwise_not_()


def _parts_of(twin: Twin, value: object) -> list[object]:
    """The numbers, words and arrays in it, but not in code or in the rest of the twin."""

    def select(part: object, held: kinds.Contents) -> kinds.Contents | None:
        is_elsewhere = (id(part) in twin.own or id(part) in twin.shared) and part is not value
        kind = kinds.kind_of(part)
        if is_elsewhere or kinds.is_a(part, _VALUES | weakref.ref) or not kind or kind.is_glue:
            return None
        return structure.replaceable(part, held)

    nodes = Structure([[value]], select).nodes.values()
    parts = (part for node in nodes for entry in node.held.values() for part in entry)
    return [part for part in parts if kinds.is_a(part, _VALUES)]


def _copy(value: Any) -> object:
    """Something that `_differ` can compare later."""
    if isinstance(value, torch.Tensor):
        return arrays.copy_of(value) if has_memory(value) else None
    if isinstance(value, np.ndarray):
        return arrays.checksum(value)
    return kinds.token(value) if kinds.is_a(value, _VALUES) else None


def _differ(left: Any, right: Any, rounding: float) -> bool:
    if not (isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor)):
        return type(left) is not type(right) or left != right
    is_inexact = left.is_floating_point() or left.is_complex()
    if not (rounding and is_inexact and left.numel() and left.shape == right.shape):
        return differs(left, right)
    tolerance = min(rounding * torch.finfo(left.dtype).eps, 0.02)
    wide = torch.complex128 if left.is_complex() else torch.float64
    left, right = left.to(wide), right.to(left.device, wide)
    scale = float(left.abs().nan_to_num(0, 0, 0).max())
    return not torch.allclose(left, right, 0, tolerance * scale, equal_nan=True)
