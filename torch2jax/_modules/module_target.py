"""What the two ways to wrap a module share: a call runs a twin, and may lose no state."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NoReturn

import jax
import torch

from torch2jax._calling import trees
from torch2jax._calling.target import Args, Kwargs, NeedsTrial, Target, TrialArguments
from torch2jax._errors import BridgeError
from torch2jax._modules import lost_state, tripwires
from torch2jax._modules.constants import Constants, is_worth_sharing
from torch2jax._modules.history import History
from torch2jax._modules.hook_removal import keeping_hooks
from torch2jax._modules.ownership import Ownership
from torch2jax._modules.trial import Subject, Trial, unrelated
from torch2jax._modules.twins import Blueprint, Edit, Twin
from torch2jax._modules.weights import Weight, refuse_shared_write
from torch2jax._programs.program import Run, Tensors
from torch2jax._programs.records import FunctionTraits
from torch2jax._torch import patches, read_only, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.thread_state import Undo, protected

Method = str | Callable[..., object] | None

# A module has several when calls in one trace saw it differ, as with and without its adapters.
_MOST_BLUEPRINTS = 8


def bound(module: torch.nn.Module, method: Method) -> Callable[..., object]:
    if method is None:
        return module
    if isinstance(method, str):
        return operator.attrgetter(method)(module)
    return functools.partial(method, module)


class ModuleTarget(Target):
    is_module, is_frozen = True, False
    source: torch.nn.Module
    weights: Sequence[Weight] = ()

    def __init__(self, module: torch.nn.Module, method: Method) -> None:
        self.source, self.method = module, method
        suffix = method if isinstance(method, str) else getattr(method, "__name__", "")
        self.name = f"{type(module).__name__}.{suffix}".rstrip(".")
        # Whether `method` takes the module alone, as `lambda net: net.encoder` does.
        parameters = inspect.signature(method).parameters if inspect.isfunction(method) else {}
        kinds = [parameter.kind for parameter in parameters.values()]
        self.picks_method = len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL
        self._history = History(self.original()[0])
        self._forget_calls()

    def _forget_calls(self) -> None:
        self._blueprints: dict[int, Blueprint] = {}
        # Set once the user has changed what no code names, which a call then no longer looks at.
        self._only_named = False

    @property
    def roots(self) -> list[Any]:
        return [self.source, self.method]

    @property
    def code(self) -> Callable[..., object]:
        return bound(self.source, self.method or "forward")

    def twinned_objects(self) -> Container[int]:
        blueprint = self._blueprint(*self.roots)
        return blueprint.copied | set(map(id, blueprint.originals))

    def _blueprint(self, module: torch.nn.Module, method: Method) -> Blueprint:
        found = self._blueprints.get(id(module))
        if found and found.ownership.method is method and found.catch_up():
            return found
        self._only_named |= bool(found and found.is_outdated_by_unnamed())
        with torch_private.outside_transforms():
            ownership = Ownership(module, method, self._only_named)
            own, is_template = self.original()[0], not self.is_frozen
            found = Blueprint(ownership, self.weights, self._leads_to_original, own, is_template)
        self._blueprints = dict([*self._blueprints.items()][1 - _MOST_BLUEPRINTS :])
        self._blueprints[id(module)] = found
        return found

    def __call__(
        self,
        roots: Args,
        weights: Tensors,
        args: Args,
        kwargs: Kwargs,
        run: Run,
        traits: FunctionTraits,
    ) -> tuple[object, Mapping[int, object]]:
        blueprint, attempt = self._blueprint(*roots), run.attempt  # type: ignore[arg-type]
        if blueprint.has_backward_hooks and run.vmapped and run.held is not None:
            # Under `torch.vmap` no tensor seems to require grad, so torch would not set them up.
            raise BridgeError("has a backward hook, which torch.vmap would skip")
        constants = blueprint.constants
        lent: list[torch.Tensor] = []
        writable: list[int] = []
        unmarked: list[int] = []
        if constants.originals:
            copied, as_they_are = self._writable_constants(constants, attempt.device, traits)
            lent, writable = constants.for_call(attempt, copied, as_they_are)
            unmarked = constants.indices_of(as_they_are) if as_they_are else unmarked
        counts = unmarked and constants.count_writes(unmarked)
        arrays = blueprint.arrays.take() if blueprint.arrays.names else ()
        tensors = blueprint.in_order(self._as_the_module_holds(weights), lent, arrays)
        storages = lent and constants.storages(lent, writable)
        twin, attributes = blueprint.take(tensors, run.held)
        try:
            result = self._invoke_with_tripwires(blueprint, twin, args, kwargs)
        finally:
            edits, on_tensors = twin.changes(tensors), attributes.assigned()
            if on_tensors:
                attributes.reset()
            written_arrays = blueprint.arrays.release(arrays) if arrays else {}
            if attempt.plan.seeks_writes:
                overwritten = self._history.tried_by(traits).overwritten
                find = functools.partial(constants.were_written, lent, writable, overwritten)
                attempt.observed.written_constants |= {*find()}
                attempt.observed.find_written_constants = find
            blueprint.release(twin, attributes)
        if unmarked and counts != (now := constants.count_writes(unmarked)):
            pairs = zip(unmarked, counts, now, strict=True)
            self._report_writes([constants.names[i] for i, old, new in pairs if old != new], traits)
        # To assign `.data` is no write, so nothing has refused it.
        if lent and constants.storages(lent, writable) != storages:
            constants.forget_aliases()
            writable = list(range(len(lent)))
        self._verify(result, run)
        new_weights, edits = self._new_weights(blueprint, weights, tensors, edits)
        may_need_trial = edits or on_tensors or written_arrays or writable or self._history.revision
        if may_need_trial and attempt.plan.sees_values:
            tried = self._history.tried_by(traits)
            written = written_arrays | {
                constants.names[index]: lent[index]
                for index in writable
                if (blueprint.modes, constants.names[index]) not in tried.changes
                if constants.has_changed(index, lent[index])
            }
            left = written | on_tensors | {edit.name: edit.new for edit in edits}
            self._refuse_lost_state(blueprint, run, traits, left, set(written))
        return result, new_weights

    def _writable_constants(
        self, constants: Constants, device: Device, traits: FunctionTraits
    ) -> tuple[Collection[str], Collection[str]]:
        """The names of those that a call gets copies of, and of those that it gets as they are."""
        asked_for = {*constants.names} if traits.needs_addresses else traits.written_constants
        if not (asked_for and device.reads_are_costly):
            return asked_for, ()
        overwritten = self._history.tried_by(traits).overwritten
        return asked_for & overwritten, asked_for - overwritten

    def _report_writes(self, names: list[str], traits: FunctionTraits) -> NoReturn:
        self._history.tried_by(traits).overwritten.update(names)
        raise read_only.WroteToOriginal(
            f"has written to {', '.join(names)} of the module in torch. Earlier calls only asked "
            "for its address, so on a GPU it was lent as it is. Later calls get a copy. Load its "
            "old value again."
        )

    def _invoke_with_tripwires(
        self, blueprint: Blueprint, twin: Twin, args: Args, kwargs: Kwargs
    ) -> object:
        """A record is state after all if another signature reads it, or rare data does."""
        if not self._history.records:
            return self._invoke(blueprint, twin, args, kwargs)
        names = {*self._history.unreadable(twin.module)} - blueprint.weight_names
        with tripwires.armed(twin.module, names, self._error_for_record):
            return self._invoke(blueprint, twin, args, kwargs)

    def _invoke(self, blueprint: Blueprint, twin: Twin, args: Args, kwargs: Kwargs) -> object:
        function = twin.module if twin.method is None else bound(twin.module, twin.method)
        if self.picks_method and (args or kwargs):
            function = function()  # type: ignore[assignment]
        call = functools.partial(function, *args, **kwargs)
        if blueprint.hooks:
            call = functools.partial(keeping_hooks, blueprint.hooks, twin.own, call)
        return patches.without_attention_fast_path(call) if blueprint.has_attention else call()

    def expects_trial(self, traits: FunctionTraits) -> bool:
        history = self._history
        return bool(history.revision) and history.tried_by(traits).revision != history.revision

    def _refuse_lost_state(
        self,
        blueprint: Blueprint,
        run: Run,
        traits: FunctionTraits,
        left: Mapping[str, object],
        written: set[str],
    ) -> None:
        """Ask for a trial, unless this signature has had one for all that it has `left`.

        `written` has those among them that were changed in place.
        """
        history, modes = self._history, blueprint.modes
        tried = history.tried_by(traits)
        untried = {name for name in left if (modes, name) not in tried.changes}
        if not untried and tried.revision == history.revision:
            return
        constants = blueprint.constants
        for name in untried & written:
            if name in blueprint.arrays.names:
                blueprint.arrays.refuse_shared_write(name)
            else:
                refuse_shared_write(
                    name, dict(zip(constants.names, constants.originals, strict=True))
                )
        dropped = self._dropped(blueprint, left)
        may_initialize = self._initializes(blueprint, {name: left[name] for name in dropped}, left)
        marks = {(modes, name) for name in left}
        earlier = [c for c in history.calls(modes) if not any(c is done for done in tried.calls)]
        if untried <= dropped and not (earlier or (untried and may_initialize)):
            tried.changes |= marks
            tried.revision = history.revision
            return
        copied = traits.written_constants | run.attempt.observed.written_constants | written
        copied |= {*constants.names} if traits.needs_addresses else set()
        device, on_stand_ins = run.attempt.device, run.attempt.plan.finds_shapes
        if on_stand_ins and tried.has_seen_stand_ins and not untried:
            return

        def trial(weights: Tensors, arguments: TrialArguments, undo: Undo) -> None:
            # Compiled code would hide its operators, and would be compiled again for a tripwire.
            hooks = patches.Hooks()
            hooks.install(undo, is_eager=True, differentiates=False)
            subject = self._subject(blueprint, device, weights, copied)
            own = Trial(subject, arguments)
            if untried and may_initialize:
                undropped = Trial(subject._replace(resets=(), is_frozen=False), arguments)
                self._refuse(blueprint, undropped.state_after(arguments), {})
            for call in earlier:
                self._refuse(blueprint, own.state_after(call, torch.clone, unrelated), {})
            if untried - dropped:
                verdict = own.verdict()
                if verdict is None:
                    raise self._lost(sorted(untried - dropped))
                self._refuse(blueprint, verdict.state, verdict.left)
                records = {} if hooks.met_compiled_code else verdict.records
                history.add_records(self.original()[0], records)
                tried.calls.append(
                    history.add_call(modes, arguments, verdict.left.keys() - records)
                )
            tried.changes |= marks
            # Stand-ins for integers are all equal, and may hide what depends on their positions.
            if on_stand_ins and earlier:
                tried.has_seen_stand_ins = True
            else:
                tried.calls += earlier
                tried.revision = history.revision

        raise NeedsTrial(lambda *values: protected((), functools.partial(trial, *values)))

    def _subject(
        self, blueprint: Blueprint, device: Device, weights: Tensors, copied: Collection[str]
    ) -> Subject:
        arrays = blueprint.arrays.take()  # The user may change the originals meanwhile.

        def make_tensors() -> Sequence[object]:
            pairs = zip(self.weights, map(_writable, weights), strict=True)
            own = [tensor.requires_grad_(weight.trainable) for weight, tensor in pairs]
            constants = blueprint.constants.for_trial(device, copied)
            copies = [(array.copy(order="K"), checksum) for array, checksum in arrays]
            return blueprint.in_order(self._as_the_module_holds(own), constants, copies)

        def invoke(twin: Twin, args: Args, kwargs: Kwargs) -> Sequence[object]:
            return jax.tree.leaves(trees.open_results(self._invoke(blueprint, twin, args, kwargs)))

        if self.is_frozen:
            return Subject(blueprint, make_tensors, invoke, blueprint.constants.registered, True)
        return Subject(
            blueprint, make_tensors, invoke, {*blueprint.weight_names, *blueprint.aliases}
        )

    def _refuse(
        self, blueprint: Blueprint, state: Mapping[str, object], left: Mapping[str, object]
    ) -> None:
        if names := lost_state.names_to_carry(blueprint, state, left):
            raise self._lost(names)

    def _error_for_record(self, name: str) -> Exception:
        if self._history.records[name].is_collection:
            return lost_state.cannot_carry(name, "collection")
        return self._lost([name])

    # What the two kinds of module do in their own ways.

    def original(self) -> tuple[torch.nn.Module, Method]:
        """The user's own module and method."""
        return self.source, self.method

    def _leads_to_original(self, tensor: torch.Tensor) -> bool:
        """Whether a twin must hold this very tensor, so that a use of it can be refused."""
        return False

    def _as_the_module_holds(self, weights: Tensors) -> Sequence[object]:
        return weights

    def _verify(self, result: object, run: Run) -> None:
        """Refuse a result that does not come from the call's own weights."""

    def _new_weights(
        self, blueprint: Blueprint, weights: Tensors, tensors: Sequence[object], edits: list[Edit]
    ) -> tuple[Mapping[int, object], list[Edit]]:
        """What the call put in the places of weights, and the other `edits`."""
        return {}, edits

    def _dropped(self, blueprint: Blueprint, left: Mapping[str, object]) -> set[str]:
        """Of the names under which a call has `left` new values, those that need not be kept."""
        return set()

    def _initializes(
        self, blueprint: Blueprint, dropped: Mapping[str, object], left: Collection[str]
    ) -> bool:
        return False

    def _lost(self, names: Collection[str]) -> BridgeError:
        raise NotImplementedError


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    return torch_private.lazy_clone(tensor) if is_worth_sharing(tensor) else tensor.clone()


def by_name_if_bound(module: torch.nn.Module, method: Method) -> Method:
    """A submodule, or a bound method of one, would run on the original's weights."""
    owner = getattr(method, "__self__", method)
    if isinstance(owner, torch.nn.Module):
        for prefix, part in module.named_modules():
            if part is owner:
                name = "" if method is owner else method.__name__  # type: ignore[union-attr]
                return f"{prefix}.{name}".strip(".") or None
    elif method is None or callable(method):
        return method
    elif isinstance(method, str):
        with contextlib.suppress(AttributeError):
            if callable(operator.attrgetter(method)(module)):
                return method
    raise AttributeError(f"{type(module).__name__} has no method {method!r} to wrap.")
