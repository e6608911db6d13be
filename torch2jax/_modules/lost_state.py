"""Tells state from records and caches, among the attributes that a module's call has changed.

JAX carries only `params` and `state` from one call to the next, so every other change is set back.
That is harmless for a record, such as `self.last_attention`, and for a cache that the next call
fills again. For a counter or a hidden state it would give wrong numbers. The two cannot be told
apart by their look, so this tries it: a module that has been called before and one that has not
get the same new inputs. If they then return or hold different things, the first call mattered.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torch2jax._calling.target import Args, Arguments, Kwargs, Variation
from torch2jax._errors import BridgeError
from torch2jax._modules import tensor_attributes
from torch2jax._modules.attribute_reads import counted_in, reads
from torch2jax._modules.outcomes import Outcome, differ, is_value, unequal, value_of
from torch2jax._modules.places import place_of
from torch2jax._modules.twins import Blueprint, Edit, Twin
from torch2jax._modules.weights import NUMBER_DTYPES, Role, named
from torch2jax._objects import structure
from torch2jax._objects.backup import Backup
from torch2jax._objects.structure import Structure
from torch2jax._torch import randomness, signals
from torch2jax._torch.tensors import differs, has_memory, unwrap

# Calls a twin, and returns the leaves of the result.
Invoke = Callable[[Twin, Args, Kwargs], Sequence[object]]

# A list or a dict that grows gets this many more entries, in case it is read only once it is long.
_LONG = 1000


class _PaddingKey(int):
    """An `Edit` is named by the text of its key, so all of these count as one."""

    def __repr__(self) -> str:
        return "padding"


def _near(x: torch.Tensor) -> torch.Tensor:
    """Takes the branches that `x` takes, most likely."""
    return x * (15 / 16) + 1 / 32


def _far(x: torch.Tensor) -> torch.Tensor:
    """Misses a branch that only unusual data takes, so that a flag which that has set shows."""
    return torch.arange(x.numel(), device=x.device).sin().mul(0.2).add(0.5).to(x).view(x.shape)


class Trial:
    def __init__(
        self,
        blueprint: Blueprint,
        lend: Callable[[], list[object]],
        invoke: Invoke,
        arguments: Arguments,
        suspects: Collection[str],
        dropped: Collection[str],
    ) -> None:
        """`lend` gives new writable tensors for a twin. `suspects` are the names that changed.

        Changes to those that are `dropped` count only by their effect on the result.
        """
        self._blueprint, self._lend, self._invoke = blueprint, lend, invoke
        self._arguments, self._suspects, self._dropped = arguments, suspects, dropped
        # After `state`: whether a suspect stayed as it was in a second call, unlike a record.
        self.has_settled = False
        self._weights = {weight.name for weight in blueprint.weights}
        self._latest: dict[str, object] = {}  # What a call has left under each name.
        # Lists that have grown, and tensors that have been replaced by one of their shape.
        self._gathered: set[str] = set()
        # What a call holds under a name that it has left alone, or set back to its first value.
        self._unchanged: dict[str, list[object]] = {}

    def state(self, after: Arguments | None = None) -> list[str]:
        """The suspects that a later call would read. It raises if `mutable=` cannot name them.

        They are those of a call with this trial's own arguments, or else of the one that it comes
        `after`.
        """
        if after is None:
            names = self._read_later() or self._counted_lists() or self._kept_from_first_weights()
        elif self._shows(_far, after=after):
            names = sorted(self._suspects)
        else:
            return []
        # A metric's `update` gathers values for its `compute`, which no trial of `update` can show.
        # To carry the rest of its state without them would look complete.
        if names or any(weight.role is Role.ATTRIBUTE for weight in self._blueprint.weights):
            gathered = self._gathered - {*names, *self._dropped, *self._weights}
            names = [*sorted(filter(self._is_read_by_a_method, gathered)), *names]
        for name in names:
            kind = type(self._latest.get(name, 0))
            if not (kind in NUMBER_DTYPES or issubclass(kind, torch.Tensor)):
                raise BridgeError(
                    f"changes {name} when it is called, and a later call would read that, but JAX "
                    f"can carry only tensors and numbers from one call to the next, and no "
                    f"{kind.__name__}. Keep its values in a buffer, and use wrap_module. If only "
                    "its first call does this, to initialize itself, call the module once in torch "
                    "before wrapping it."
                )
        # `mutable=` cannot name what has no value yet, and that may be a mere cache of the others.
        # If it is more, the trial that follows once those are carried finds it alone.
        return list(filter(self._has_first_value, names)) or names

    def _has_first_value(self, name: str) -> bool:
        with contextlib.suppress(ValueError):
            return named(self._blueprint.module, name) is not None
        return False

    def _is_read_by_a_method(self, name: str) -> bool:
        # For a tensor, it costs little to name one too many.
        attribute, is_tensor = name.rpartition(".")[2], isinstance(self._latest[name], torch.Tensor)
        functions = self._blueprint.ownership.functions()
        return any(reads(function.__code__, attribute, is_tensor) for function in functions)

    def _read_later(self) -> list[str]:
        fresh: dict[Variation, Outcome | None] = {v: self._run([v])[0] for v in (_near, _far)}
        if not any(fresh.values()):  # The module takes only particular values.
            fresh = {torch.clone: self._run([torch.clone])[0]}
        usable = {vary: outcome for vary, outcome in fresh.items() if outcome}
        calls = self._run([torch.clone, *usable])
        for (vary, new), before, used in zip(usable.items(), calls, calls[1:], strict=False):
            if before is None or used is None:
                return sorted(self._suspects)
            moved = self._differences(used, before)
            self.has_settled |= not moved.issuperset(self._suspects)
            # What only the first call sets matters only if a result shows it.
            if differing := self._differences(used, new) & (moved | {_RESULT}):
                # What differs between two equal calls, such as a time, proves nothing.
                (again,) = self._run([vary])
                unsteady = self._differences(again, new) if again else set()
                if _RESULT in unsteady and self._settles(vary):
                    unsteady.remove(_RESULT)
                if differing := differing - unsteady:
                    return sorted(differing - {_RESULT} or self._suspects)
            # A slow decay moves by less than rounding does, but reads the value that it replaces.
            if drifting := self.read_among(unequal(used, before) & unequal(used, new) - moved):
                return sorted(drifting)
        return []

    def _settles(self, vary: Variation) -> bool:
        """Whether later calls agree. If first calls do not, they draw something that is kept."""
        _, second, third = self._run([vary] * 3)
        return bool(second and third and _RESULT not in self._differences(second, third))

    def _counted_lists(self) -> list[str]:
        """Lists that grow, and that the module acts on at one length or at every so many.

        A trial passes any threshold, by making a list long, but it cannot try each length.
        """
        lists = [name for name in self._gathered if type(self._latest[name]) is list]
        functions = self._blueprint.ownership.functions() if lists else ()
        counted = {name for function in functions for name in counted_in(function.__code__)}
        return sorted(name for name in lists if name.rpartition(".")[2] in counted)

    def _kept_from_first_weights(self) -> list[str]:
        """What a part in train mode has made from the weights once, as an anchor for them is."""
        in_training = sorted(filter(self._is_in_training, self._suspects))
        if not (in_training and any(weight.trainable for weight in self._blueprint.weights)):
            return []
        return in_training if self._shows(torch.clone, trains=True) else []

    def _shows(self, first: Variation, **how: Any) -> bool:
        """Whether a call's result shows that the `first` came before it, made as `_run` says."""
        before, used = self._run([first, torch.clone], **how)
        (new,) = self._run([torch.clone])
        if not (before and used and new and _RESULT in self._differences(used, new)):
            return False
        (again,) = self._run([torch.clone])
        return again is not None and _RESULT not in self._differences(again, new)

    def _cannot_outlast_step(self, edit: Edit) -> bool:
        """A part in eval mode is not being trained, and a value with a graph serves one backward.

        Either holds a cache, which a user of torch would clear whenever the weights change.
        """
        tensors = Structure([edit.new]).arrays()
        has_graph = any(getattr(tensor, "grad_fn", None) for tensor in tensors)
        return has_graph or not self._is_in_training(edit.name)

    def _is_in_training(self, name: str) -> bool:
        parts = self._blueprint.module.named_modules()
        owners = [part for prefix, part in parts if not prefix or name.startswith(f"{prefix}.")]
        return owners[-1].training

    def read_among(self, names: set[str]) -> set[str]:
        """Which of these tensors and numbers a call reads before it assigns them.

        A total to which this data adds zero looks harmless, but is state on other data.
        """
        if not names:
            return set()
        (usual,), (shifted,) = self._run([torch.clone]), self._run([torch.clone], names)
        differing = self._differences(usual, shifted) if usual and shifted else names
        return (differing & names or names) if differing else set()

    def _differences(self, first: Outcome, second: Outcome) -> set[str]:
        left, right = self._unchanged | first.held, self._unchanged | second.held
        found = {name for name in left.keys() & right.keys() if differ(left[name], right[name])}
        results = first.results, second.results
        return (
            found | {_RESULT} if len(results[0]) != len(results[1]) or differ(*results) else found
        )

    def _run(
        self,
        variations: Sequence[Variation],
        shifted: Collection[str] = (),
        trains: bool = False,
        after: Arguments | None = None,
    ) -> list[Outcome | None]:
        """One call for each variation, on one new twin. None stands for a call that raised.

        The attributes that are `shifted` start with other values than their own. If it `trains`,
        the first call has other weights, and its caches of those are cleared. With `after`, the
        first call has those arguments.
        """
        twin, tensors = Twin(self._blueprint), self._lend()
        if trains:
            self._train(tensors, _near)
        saved = Backup(Structure(list(self._blueprint.arrays.values())))
        twin.load(tensors)
        outcomes: list[Outcome | None] = []
        try:
            for name in shifted:
                with contextlib.suppress(*_NO_SUCH_NAME):
                    _, table, key = place_of(twin.module, name)
                    old = table[key]
                    table[key] = ~old if getattr(old, "dtype", None) == torch.bool else old + 1
            for vary in variations:
                is_warm_up = not outcomes and len(variations) > 1
                randomness.current().seed([is_warm_up])
                results = None
                with signals.suppress_errors():
                    arguments = after if after and not outcomes else self._arguments
                    results = self._invoke(twin, *arguments.varied(vary))
                if results is None:
                    outcomes.append(None)
                else:
                    outcomes.append(Outcome([*map(value_of, results)], self._held(twin, tensors)))
                if trains:
                    edits = twin.changes(tensors)
                    structure.undo(edit.change for edit in edits if self._cannot_outlast_step(edit))
                    self._train(tensors, torch.detach)
                self._prepare_next_call(twin, tensors)
        finally:
            structure.undo(twin.structure.changes())
            saved.restore()
        return outcomes

    def _train(self, tensors: Sequence[Any], vary: Variation) -> None:
        """Give the trainable weights a variation of their values, in place like an optimizer."""
        weights = zip(self._blueprint.weights, tensors, self._lend(), strict=False)
        with torch.no_grad():
            for weight, tensor, own in weights:
                if weight.trainable:
                    tensor.copy_(vary(own)).requires_grad_()  # type: ignore[arg-type]

    def _held(self, twin: Twin, tensors: Sequence[object]) -> dict[str, list[object]]:
        blueprint = self._blueprint
        constants = zip(blueprint.constants.names, tensors[len(blueprint.weights) :], strict=True)
        found: dict[str, object] = dict(constants) | blueprint.arrays
        found |= tensor_attributes.by_name(blueprint.tensor_names, tensors)
        edits = twin.changes(tensors)
        self._latest |= found | {edit.name: edit.new for edit in edits if edit.new is not None}
        self._gathered |= {edit.name for edit in edits if _gathers(edit.old, edit.new)}
        found |= {edit.name: edit.new for edit in edits if not _grew(edit.old, edit.new)}

        def leaves(value: object) -> list[object]:
            new = Structure(
                [[value]],
                lambda part, held: (
                    None
                    if (id(part) in twin.structure.nodes and part is not value) or is_value(part)
                    else {name: held[name] for name in held if not structure.is_global(name)}
                ),
            )
            parts = (
                part for node in new.nodes.values() for each in node.held.values() for part in each
            )
            return [value_of(part) for part in parts if is_value(part)]

        # A delay line passes a value on, so some of its entries change only in a second call.
        weights = self._weights | blueprint.constants.registered
        names = {*self._suspects, *({edit.name for edit in edits} - weights)}
        names = found.keys() & names - set(self._dropped)
        for edit in edits:
            if edit.name in names and is_value(edit.old):
                self._unchanged.setdefault(edit.name, leaves(edit.old))
        return {name: leaves(found[name]) for name in names}

    def _prepare_next_call(self, twin: Twin, tensors: Sequence[object]) -> None:
        for edit in twin.changes(tensors):
            if type(edit.new) is list and _grew(edit.old, edit.new) and len(edit.new) < _LONG:
                edit.new.extend(edit.new[-1:] * _LONG)
            elif type(edit.new) is collections.deque and 0 < len(edit.new) < _LONG:
                edit.new.extend([edit.new[-1]] * min(edit.new.maxlen or _LONG, _LONG))
            elif edit.family != edit.name and is_value(edit.new):  # A new entry of a dict.
                unused = (_PaddingKey(number - 2**40) for number in range(_LONG))
                edit.change.node.value.update(dict.fromkeys(unused, edit.new))
        # Both modules get the same weights. A buffer whose shape has changed is not carried.
        for weight, tensor in zip(self._blueprint.weights, self._lend(), strict=False):
            if not any(f"{name}.".startswith(f"{weight.name}.") for name in self._suspects):
                _, table, key = place_of(twin.module, weight.name)
                table[key] = tensor


_RESULT = ""
_NO_SUCH_NAME = AttributeError, LookupError, TypeError, ValueError


def is_idle(edit: Edit) -> bool:
    """Whether it assigns a tensor or a number the value that it had."""
    old, new = edit.old, edit.new
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        old, new = unwrap(old), unwrap(new)
        return has_memory(old) and has_memory(new) and not differs(old, new)
    return type(old) in NUMBER_DTYPES and type(old) is type(new) and old == new


def _gathers(old: object, new: object) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return old.shape == new.shape and has_memory(new)
    return type(new) is list and type(old) in (list, tuple) and len(new) > len(old)  # type: ignore[arg-type]


def _grew(old: object, new: object) -> bool:
    """Whether it is a log, which differs between the two modules without being read."""
    if type(new) is list and type(old) is tuple:
        return len(new) > len(old)
    return type(new) is collections.deque
