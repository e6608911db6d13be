"""Calls the user's code on operands: for the user, or in extra runs that look for state."""

import copy
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NoReturn, TypeVar

import jax
import torch

from torch2jax import _dtypes
from torch2jax._calling import trees
from torch2jax._calling.caller import Caller
from torch2jax._calling.target import Args, Kwargs, NeedsTrial, TrialArguments
from torch2jax._errors import BridgeError, StrategyCannotWork, TryAgain
from torch2jax._objects.captured_use import WatchedRun
from torch2jax._objects.examination import Examination
from torch2jax._objects.structure import Structure
from torch2jax._objects.write_log import WriteLog
from torch2jax._options import Options
from torch2jax._programs.attempt import Attempt, Observed
from torch2jax._programs.program import CapturedState, Program, Run, Spec, Tensors
from torch2jax._programs.records import FunctionTraits, Strategy
from torch2jax._torch import randomness, read_only, thread_state, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.row_draws import RowDraws, noting_layouts
from torch2jax._torch.tensors import differs, unwrap
from torch2jax._torch.transform_guard import TransformGuard

T = TypeVar("T")
# Takes the operands as the user's code gets them, and the operands that those may be copies of.
Step = Callable[[list[torch.Tensor], Tensors, Run], T]
Study = Callable[[Run, Tensors], None]  # It makes extra runs on plain copies of the operands.

_STATEFUL_REPEAT = (
    "is stateful, so it runs exactly once for each call, but this derivative would run it again. "
    "That is so for a second derivative, a second call of a pullback, and a graph that did not fit "
    "the tape. Take one first derivative, raise set_tape_limit, or apply jax.lax.stop_gradient."
)
_REPEAT_SEES_STATE = (
    "changes a module that it captures, and reads that in its next call. This derivative has to "
    "run it again, so the gradient would be that of another function. Keep that state in "
    "wrap_module, or pass it in and return it."
)


class UserCode(Program):
    """The part of a `UserFunction` that needs no knowledge of its outputs."""

    is_plain = True
    captured = CapturedState()
    updated_inputs: frozenset[int] = frozenset()  # They are cloned, written to or not.

    def __init__(
        self,
        caller: Caller,
        options: Options,
        inputs: tuple[Spec, ...],
        widened: dict[int, torch.dtype],
        seeded: bool,
    ) -> None:
        """`widened` has the inputs that the user's code gets in a wider dtype than JAX's."""
        super().__init__()
        self.caller, self.options, self.inputs = caller, options, inputs
        self.widened, self.seeded, self.weights = widened, seeded, caller.target.weight_count
        self.traits = FunctionTraits()

    def call_user_code(
        self, step: Step[T], run: Run, tensors: Tensors, key: torch.Tensor | None = None
    ) -> T:
        """Call it for the user, and note what it writes to in the objects that it captures."""
        attempt, use = run.attempt, self.traits.captured_use
        observed = attempt.observed
        if observed.must_not_run:
            raise BridgeError(_STATEFUL_REPEAT if self.options.stateful else _REPEAT_SEES_STATE)
        is_pure = self.captured.is_transformed or attempt.plan.is_retry
        if self.traits.may_keep_state and is_pure and not (use and use.is_examined):
            self._study_and_retry(run, tensors, "may keep state", self._examine)
        if use is None:
            return self._call_watched(step, run, tensors, key)
        if run.vmapped and not use.is_repeatable:
            raise StrategyCannotWork(
                "gives another result on each call, as a generator that is seeded from entropy "
                "does, which would give all rows one draw"
            )
        if run.vmapped and use.reads_earlier_inputs:
            raise StrategyCannotWork(
                "leaves a tensor in a module that it captures, and reads that in its next call"
            )
        if use.places.has_hooks and attempt.plan.first_run and observed.writes is None:
            # If this attempt is taken back, the hooks must go with the flag that notes them.
            watched = self._new_watch(observed)
            return watched.run(tensors, lambda: self.call_unwatched(step, run, tensors, key))
        if not use.places:
            return self.call_unwatched(step, run, tensors, key)
        observed.writes = observed.writes or WriteLog.expecting(use.places)
        try:
            return self.call_unwatched(step, run, tensors, key)
        finally:
            observed.writes.seal()

    def _call_watched(
        self, step: Step[T], run: Run, tensors: Tensors, key: torch.Tensor | None
    ) -> T:
        observed = run.attempt.observed
        if observed.watched is None:
            observed.watched = self._new_watch(observed)
            if self.captured.is_transformed and not run.vmapped:
                observed.first_operands = _plain_copies(tensors)
        return observed.watched.run(tensors, lambda: self.call_unwatched(step, run, tensors, key))

    def _new_watch(self, observed: Observed) -> WatchedRun:
        watched = WatchedRun(self.caller.captured())
        observed.writes, observed.hooks.before_compiled_code = watched.log, watched.recorder.stop
        return watched

    def rule_out_state(self, attempt: Attempt) -> None:
        """After a first run that no trace came before. Its results stand, unless this raises."""
        operands, attempt.observed.first_operands = attempt.observed.first_operands, None
        if operands is None:  # It had rows. The loop that follows has single ones to study it on.
            raise TryAgain("may keep state")
        self._in_plain_torch(attempt, operands, self._examine)

    def call_unwatched(
        self, step: Step[T], run: Run, tensors: Tensors, key: torch.Tensor | None = None
    ) -> T:
        """The one place where the user's code is called, but for the native path."""
        attempt = run.attempt
        is_revealing = attempt.plan.is_revealing
        arguments = self.as_arguments(tensors, is_revealing, attempt.observed.overwritten_inputs)
        if self.options.autocast is not None:
            _set_autocast(self.options.autocast, attempt.device)
        randomness.before_user_code()
        try:
            if run.vmapped and (key is not None or run.markers):
                layouts, higher_order = self.traits.draw_layouts, attempt.plan.beyond_first_order
                rows = RowDraws(attempt.device, key, run.markers, layouts, higher_order)
                result = rows.run(lambda: _guarded(step, arguments, tensors, run))
            elif attempt.plan.notes_layouts:
                attempt.observed.draw_layouts = attempt.observed.draw_layouts or {}
                guarded = functools.partial(_guarded, step, arguments, tensors, run)
                result = noting_layouts(guarded, attempt.observed.draw_layouts)
            else:
                result = _guarded(step, arguments, tensors, run)
        except NeedsTrial as need:
            self._study_and_retry(run, tensors, str(need), functools.partial(self._try, need))
        thread_state.reset_modes()
        return result

    def _study_and_retry(self, run: Run, tensors: Tensors, reason: str, study: Study) -> NoReturn:
        if run.vmapped:  # The loop that follows has single rows to study it on.
            raise BridgeError(reason) from None
        self._in_plain_torch(run.attempt, _plain_copies(tensors), study)
        raise TryAgain(reason) from None

    def _in_plain_torch(self, attempt: Attempt, tensors: Tensors, study: Study) -> None:
        """`study` may call the function, whatever transformation its own call is under."""

        def body(undo: thread_state.Undo) -> None:
            thread_state.make_neutral(undo)
            attempt.device.prepare_thread(self.traits.needs_default_device)
            randomness.Draws(attempt.device, self.traits.generators, seeded=True).install(undo)
            study(Run(attempt, Strategy()), tensors)

        thread_state.protected((), body)

    def _try(self, need: NeedsTrial, run: Run, tensors: Tensors) -> None:
        # The module may keep this, so it must not lead back to the module.
        build, device = self.caller.argument_builder(), run.attempt.device
        autocast, needs_grad = self.options.autocast, self.traits.needs_grad_inputs

        def prepare(varied: Tensors) -> tuple[Args, Kwargs]:
            _set_autocast(autocast, device)
            return build(with_grad(varied) if needs_grad else varied)

        wide = [x.to(self.widened.get(index, x.dtype)) for index, x in enumerate(tensors)]
        arguments = TrialArguments(wide[self.weights :], prepare)
        # The twins are thrown away, but a hook of theirs may write to the user's other objects.
        watched = WatchedRun(self.caller.captured())
        try:
            watched.run(wide, lambda: need.trial(wide[: self.weights], arguments))
        finally:
            watched.log.take_back(also=lambda _: True)

    def _examine(self, run: Run, tensors: Tensors) -> None:
        def step(arguments: list[torch.Tensor], given: Tensors, run: Run) -> list[object]:
            return copied_leaves(self.call_with_weights(arguments, given, run)[0])

        run.attempt.observed.captured_use = self.examination(step, run, tensors, []).run()

    def examination(
        self,
        step: Step[Sequence[object]],
        run: Run,
        tensors: Tensors,
        key: list[int],
        own_values: Structure | None = None,
    ) -> Examination:
        """Extra runs of `step`, which gives `copied_leaves`, each from the words of this `key`."""

        def call(tensors: Tensors) -> Sequence[object]:
            randomness.current().seed(key)
            return self.call_unwatched(step, run, tensors)

        return Examination(self.caller.captured(), call, tensors, self.weights, own_values)

    def cloned_inputs(self) -> frozenset[int]:
        """The operands that the user's code gets writable copies of."""
        traits = self.traits
        if self.options.copy_inputs or traits.needs_addresses:
            return frozenset(range(len(self.inputs) - self.seeded))
        if not (traits.written_inputs or traits.kept_inputs):
            return self.updated_inputs
        return traits.written_inputs | traits.kept_inputs | self.updated_inputs

    def as_arguments(
        self, tensors: Tensors, is_revealing: bool = False, in_place: Container[int] = ()
    ) -> list[torch.Tensor]:
        """The operands as the user's code wants them."""
        arguments, cloned = list(tensors), self.cloned_inputs()
        for index in cloned:
            if index < len(arguments) and index not in self.widened and index not in in_place:
                arguments[index] = arguments[index].clone()
        for index, dtype in self.widened.items():
            arguments[index] = wide = arguments[index].to(dtype, copy=True)
            if index < self.weights and index not in cloned and not is_revealing:
                read_only.mark(unwrap(wide))  # Or a write to this copy of a weight would be lost.
        return with_grad(arguments) if self.traits.needs_grad_inputs else arguments

    def call_with_weights(
        self, arguments: list[torch.Tensor], given: Tensors, run: Run
    ) -> tuple[object, Mapping[int, object]]:
        """The result, and each weight that the call could have changed, as it left it."""
        attempt, weights = run.attempt, arguments[: self.weights]
        # An assignment to `.data` is no write, so nothing refuses it, except under a transform.
        is_transformed = run.func_levels or run.vmapped
        storages = [] if is_transformed else [*map(torch_private.storage_id, weights)]
        result, left = self.caller.call(arguments, run, self.traits)
        changed = []
        if storages and storages != (now := [*map(torch_private.storage_id, weights)]):
            changed = [index for index, storage in enumerate(storages) if storage != now[index]]
        cloned, is_revealing = self.cloned_inputs(), attempt.plan.is_revealing
        if not (cloned or changed or is_revealing):
            return result, left
        writable = {index for index in cloned if index < self.weights}
        if is_revealing:  # Its widened weights were not read-only.
            widened = {index for index in self.widened if index < self.weights} - writable
            changed += [
                i
                for i in widened
                if attempt.plan.seeks_writes or _was_written(weights[i], given[i])
            ]
        if news := {*changed} - writable:
            attempt.observed.written_inputs = [*attempt.observed.written_inputs, *news]
            raise TryAgain("writes to a weight")
        return result, {index: weights[index] for index in writable} | dict(left)


def _set_autocast(dtype: torch.dtype | None, device: Device) -> None:
    if dtype is not None:
        kind = device.torch_device.type
        # With its cache, autocast would sum a tied weight's gradients in low precision.
        torch.set_autocast_cache_enabled(False)
        torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_enabled(kind, True)


def _plain_copies(tensors: Tensors) -> list[torch.Tensor]:
    with torch_private.outside_transforms():
        return [unwrap(tensor).detach().clone() for tensor in tensors]


def copied_leaves(result: object) -> list[object]:
    leaves = jax.tree.leaves(trees.open_results(result))
    return [
        leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)
        for leaf in leaves
    ]


def with_grad(tensors: Tensors) -> list[torch.Tensor]:
    return [
        x.detach().requires_grad_() if not x.requires_grad and _dtypes.is_inexact(x.dtype) else x
        for x in tensors
    ]


def has_changed(given: torch.Tensor, left: object) -> bool:
    """Whether a call has left other values in the place of a weight."""
    if not isinstance(left, torch.Tensor):
        return True
    return differs(
        unwrap(given), unwrap(left if left.dtype == given.dtype else left.to(given.dtype))
    )


def _was_written(widened: torch.Tensor, given: torch.Tensor) -> bool:
    return torch_private.version(unwrap(widened)) > 0 or has_changed(given, widened)


def _guarded(step: Step[T], arguments: list[torch.Tensor], given: Tensors, run: Run) -> T:
    # The guard costs microseconds for each operator, which a plain training step cannot spare.
    # There it has little to find: a single `torch.func.vjp` hides no derivative.
    if not (run.vmapped or run.func_levels > (0 if run.attempt.plan.first_run else 1)):
        return step(arguments, given, run)
    with TransformGuard() as guard:
        result = step(arguments, given, run)
    run.attempt.observed.took_gradients |= guard.takes_gradients
    guard.raise_caught_error(any_kind=bool(run.vmapped))
    return result
