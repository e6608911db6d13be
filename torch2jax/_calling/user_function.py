"""The program at the root of all others: the user's function, for one signature."""

import copy
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NoReturn, TypeVar

import jax
import torch

from torch2jax import _dtypes
from torch2jax._calling import trees
from torch2jax._calling.caller import Caller
from torch2jax._calling.results import Expected, check_crosses, mismatch
from torch2jax._calling.stores import StoreWatch
from torch2jax._calling.target import Args, Arguments, Kwargs, NeedsTrial
from torch2jax._errors import BridgeError, OutgrownError, TryAgain
from torch2jax._objects.captured_use import CapturedUse, WatchedRun
from torch2jax._objects.examination import Examination
from torch2jax._objects.structure import Structure
from torch2jax._objects.write_log import WriteLog
from torch2jax._options import Options
from torch2jax._programs.attempt import Attempt
from torch2jax._programs.program import CapturedState, Indices, Program, Run, Spec, Tensors
from torch2jax._programs.records import FunctionTraits, Strategy
from torch2jax._programs.written_state import State
from torch2jax._torch import randomness, read_only, thread_state, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.late_checks import LateChecks
from torch2jax._torch.row_draws import RowDraws, noting_layouts
from torch2jax._torch.tensors import differs, has_memory, unwrap
from torch2jax._torch.transform_watch import StrategyCannotWork, TransformWatch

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


class UserFunction(Program):
    """Until `returning` has given it outputs, it serves only the run that finds them."""

    is_plain = True
    outputs: tuple[Spec, ...] = ()
    expected: Expected
    updated: Indices = ()  # The weights whose new values follow the result's leaves.
    captured = CapturedState()

    def __init__(
        self,
        caller: Caller,
        options: Options,
        inputs: tuple[Spec, ...],
        *,
        widened: dict[int, torch.dtype],
        seeded: bool,
        x64: bool,
    ) -> None:
        """`widened` has the inputs that the user's code gets in a wider dtype than JAX's."""
        super().__init__()
        self.caller, self.options, self.inputs = caller, options, inputs
        self.widened, self.seeded, self.x64 = widened, seeded, x64
        self.name, self.weights = caller.target.name, caller.target.weight_count
        self.is_module = caller.target.is_module
        self._state = frozenset(filter(caller.target.flows, range(self.weights)))
        self.source: object = caller.target.source
        self.traits = FunctionTraits()
        self.eager: Callable[[], object] = lambda: None
        self.exported: list[object] = []
        self.updated_inputs: frozenset[int] = frozenset()  # They are cloned, written to or not.

    def differentiate(self, indices: Container[int]) -> None:
        """Let a gradient reach these inputs too."""
        self.inputs = tuple(
            spec._replace(differentiable=True) if index in indices else spec
            for index, spec in enumerate(self.inputs)
        )

    def returning(
        self,
        expected: Expected,
        updated: Indices,
        options: Options,
        eager: Callable[[], object],
        captured: CapturedState,
    ) -> "UserFunction":
        """The whole function. It shares what the run that found its outputs has taught."""
        whole = copy.copy(self)
        Program.__init__(whole)
        whole.expected, whole.options, whole.eager = expected, options, eager
        whole.captured = captured
        whole.updated, whole.updated_inputs = updated, frozenset(updated)
        whole.caller = self.caller.with_sparse_results() if expected.matrices else self.caller
        leaves = [
            Spec(name, shape, _dtypes.canonical(dtype, self.x64), (), _dtypes.is_inexact(dtype))
            for name, shape, dtype in expected.outputs
        ]
        weights = [
            self.inputs[i] if i in self._state else self.inputs[i]._replace(differentiable=False)
            for i in updated
        ]
        whole.outputs = (*leaves, *weights)
        return whole

    @property
    def function(self) -> "UserFunction":  # type: ignore[override]
        return self  # An attribute would be a cycle, which keeps the user's closure alive.

    def __repr__(self) -> str:
        return self.name

    def digest(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        types = (
            self.inputs,
            self.outputs,
            self.widened,
            self.output_aliases,
            self.options.autocast,
        )
        return f"{types}{self.caller.digest()}"

    def end_tracing(self) -> None:
        self.caller.statics.end_tracing()

    def note_captured_use(self, use: CapturedUse) -> None:
        self.caller.statics.note(use)

    def watch_captured(self) -> Callable[[Container[int]], bool]:
        return StoreWatch(self._containers).may_hold

    @functools.cached_property
    def _containers(self) -> list[object]:
        return self.caller.containers()

    def expects_trial(self) -> bool:
        return self.caller.target.expects_trial(self.traits)

    def note_vmap(self, mapped: Indices) -> None:
        arguments = [index for index in mapped if index < len(self.inputs) - self.seeded]
        if arguments and min(arguments) >= self.weights:
            self.caller.target.note_vmap([self.inputs[index].shape for index in arguments])

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        key = None
        if self.seeded:
            *tensors, key = tensors
            draws = randomness.current()
            if not run.vmapped:
                draws.leave_vmap()
            # Under `torch.vmap` each row has a generator of its own, and nothing uses this one.
            is_unused = run.vmapped or draws.refusal is randomness.KeyNeeded
            draws.seed([] if is_unused else run.attempt.device.read(unwrap(key)))
        results = self.call_user_code(self.leaves, run, tensors, key)
        device = run.attempt.device.torch_device
        late = None if run.attempt.plan.first_run else run.attempt.device.checks
        return [self.conform(i, y, device, run.leading, late) for i, y in enumerate(results)]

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
            observed.watched = WatchedRun(self.caller.captured())
            observed.writes = observed.watched.log
            observed.hooks.before_compiled_code = observed.watched.watch.stop
            if self.captured.is_transformed and not run.vmapped:
                observed.first_operands = _plain_copies(tensors)
        return observed.watched.run(tensors, lambda: self.call_unwatched(step, run, tensors, key))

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
        is_revealing = attempt.plan.first_run or attempt.plan.seeks_writes
        arguments = self.as_arguments(tensors, is_revealing, attempt.observed.overwritten_inputs)
        if self.options.autocast is not None:
            _set_autocast(self.options.autocast, attempt.device)
        randomness.before_user_code()
        try:
            if run.vmapped and (key is not None or run.markers):
                layouts, higher_order = self.traits.draw_layouts, attempt.plan.beyond_first_order
                rows = RowDraws(attempt.device, key, run.markers, layouts, higher_order)
                result = rows.run(lambda: _watched(step, arguments, tensors, run))
            elif attempt.plan.notes_layouts:
                attempt.observed.draw_layouts = attempt.observed.draw_layouts or {}
                watched = functools.partial(_watched, step, arguments, tensors, run)
                result = noting_layouts(watched, attempt.observed.draw_layouts)
            else:
                result = _watched(step, arguments, tensors, run)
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
        arguments = Arguments(wide[self.weights :], prepare)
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

    def leaves(self, arguments: list[torch.Tensor], given: Tensors, run: Run) -> Sequence[object]:
        """Those of the result, and then the new values of the `updated` weights."""
        device = run.attempt.device.torch_device
        if not self.weights:
            return self.expected.leaves(self.caller.call(arguments, run, self.traits)[0], device)
        result, left = self.call_with_weights(arguments, given, run)
        if run.held is not None and self._state:
            self._refuse_cut_gradient(left)
            state = State({self.inputs[i].name: left.get(i, arguments[i]) for i in self._state})
            run.held.insert(0, state)  # A loop over rows expects its twin's loan to be last.
        if not left:
            return self.expected.leaves(result, device)
        for index in left.keys() - self.updated_inputs:
            self._refuse_change(index, given[index], left[index], run)
        return [*self.expected.leaves(result, device), *(left[index] for index in self.updated)]

    def _refuse_change(self, index: int, given: torch.Tensor, left: object, run: Run) -> None:
        """A weight that is not among the results must be as it was given.

        Most such copies were made only because a kernel asks for their address. To compare them
        would make the host wait for a GPU, so there a copy that shows no write is compared later.
        """
        plan, checks = run.attempt.plan, run.attempt.device.checks
        refusal = functools.partial(self.caller.target.refuse_change, index)
        if checks and not (plan.first_run or plan.seeks_writes) and isinstance(left, torch.Tensor):
            old, new = unwrap(given), unwrap(left)
            if has_memory(new) and new.shape == old.shape and not torch_private.version(new):
                with torch_private.plain_tensors():
                    same_type = new.detach().to(old.dtype)
                    checks.are_equal(old, same_type, lambda: f"of {self.name} {refusal()}")
                return
        if has_changed(given, left):
            raise refusal()

    def _refuse_cut_gradient(self, left: Mapping[int, object]) -> None:
        for index, new in () if self.traits.needs_grad_inputs else left.items():
            spec = self.inputs[index]
            is_cut = not spec.differentiable and index in self._state
            if is_cut and getattr(new, "requires_grad", False):
                raise BridgeError(
                    f"gives {spec.name} a value that has a gradient, which tracing did not see, so "
                    "none would flow to the next call. Store its .detach(), or leave out "
                    "output_shapes, or make it a plain attribute and name it in mutable=."
                )

    def call_with_weights(
        self, arguments: list[torch.Tensor], given: Tensors, run: Run
    ) -> tuple[object, Mapping[int, object]]:
        """The result, and each weight that the call could have changed, as it left it."""
        attempt, weights = run.attempt, arguments[: self.weights]
        # An assignment to `.data` is no write, so nothing refuses it, except under a transform.
        storages = (
            [] if run.func_levels or run.vmapped else [*map(torch_private.storage_id, weights)]
        )
        result, left = self.caller.call(arguments, run, self.traits)
        changed = []
        if storages and storages != (now := [*map(torch_private.storage_id, weights)]):
            changed = [
                i for i, pair in enumerate(zip(storages, now, strict=True)) if pair[0] != pair[1]
            ]
        cloned, is_revealing = (
            self.cloned_inputs(),
            attempt.plan.first_run or attempt.plan.seeks_writes,
        )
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

    def conform(
        self,
        index: int,
        value: object,
        device: torch.device,
        leading: tuple[int, ...] = (),
        late: LateChecks | None = None,
    ) -> torch.Tensor:
        """A result as JAX expects it, or an error: `copy_` would broadcast and cast anything."""
        spec = self.outputs[index]
        value = check_crosses(spec.name, value, device)
        if type(unwrap(value)).__name__ == torch_private.FAKE_TENSOR:
            raise BridgeError(
                f"{spec.name} has no values: the function cached a stand-in while it was traced. "
                "Clear that cache, and pass example arguments or output_shapes= when wrapping it."
            )
        shape, declared = leading + spec.shape, self.expected.declared
        if value.shape != shape:
            raise self._wrong_shape(index, tuple(value.shape), shape)
        if value.dtype != spec.dtype:
            if _dtypes.canonical(value.dtype, self.x64) != spec.dtype:
                remedy = (
                    "JAX needs dtypes that do not depend on values: cast the result with .to()."
                )
                raise mismatch(spec.name, "dtype", value.dtype, spec.dtype, declared, remedy)
            is_counter = index >= len(self.outputs) - len(self.updated_inputs) and not spec.shape
            if late is not None and is_counter and value.dtype == torch.int64:
                late.fits_int32(f"{spec.name} of {self.name}", unwrap(value))
            elif complaint := _dtypes.overflow(unwrap(value), spec.dtype):
                raise BridgeError(f"{spec.name} {complaint}")
            value = value.to(spec.dtype)
        return value

    def _wrong_shape(self, index: int, found: Indices, traced: Indices) -> BridgeError:
        name, expected = self.outputs[index].name, self.expected
        if index >= len(expected.outputs):
            return resized(name, found, traced)
        remedy = (
            "Under jit, JAX needs shapes that do not depend on values: pad the result and return a "
            "mask."
        )
        if expected.on_stand_ins:
            remedy = (
                "It was traced on stand-in values. If your data always gives this shape, pass "
                f"output_shapes= or example arguments. {remedy}"
            )
        error = mismatch(name, "shape", found, traced, expected.declared, remedy)
        # Outside `jit` the values are there, so that a new trace finds the new sizes.
        return (
            error if expected.declared or len(found) != len(traced) else OutgrownError(str(error))
        )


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


def resized(name: str, found: Indices, old: Indices) -> BridgeError:
    return BridgeError(
        f"changes the shape of {name} from {old} to {found}, but JAX carries it in one shape. If "
        "only its first call does this, call the module once in torch before wrapping it."
    )


def has_changed(given: torch.Tensor, left: object) -> bool:
    """Whether a call has left other values in the place of a weight."""
    if not isinstance(left, torch.Tensor):
        return True
    return differs(
        unwrap(given), unwrap(left if left.dtype == given.dtype else left.to(given.dtype))
    )


def _was_written(widened: torch.Tensor, given: torch.Tensor) -> bool:
    return torch_private.version(unwrap(widened)) > 0 or has_changed(given, widened)


def _watched(step: Step[T], arguments: list[torch.Tensor], given: Tensors, run: Run) -> T:
    # The watch costs microseconds for each operator, which a plain training step cannot spare.
    # There it has little to find: a single `torch.func.vjp` hides no derivative.
    if not (run.vmapped or run.func_levels > (0 if run.attempt.plan.first_run else 1)):
        return step(arguments, given, run)
    with TransformWatch() as watch:
        result = step(arguments, given, run)
    run.attempt.observed.took_gradients |= watch.takes_gradients
    watch.raise_caught_error(any_kind=bool(run.vmapped))
    return result
