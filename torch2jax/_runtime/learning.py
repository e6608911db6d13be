"""Chooses each attempt's strategy, and learns from how it went.

This is the only code that writes to `FunctionTraits` and `ProgramHistory`.
"""

import dataclasses
import math
import re
from typing import NamedTuple

import torch

from torch2jax import _errors
from torch2jax._programs import tape
from torch2jax._programs.attempt import Attempt, Plan
from torch2jax._programs.graph import CannotBeAudited
from torch2jax._programs.other_threads import UsedAnotherThread
from torch2jax._programs.program import Program
from torch2jax._programs.records import Strategy
from torch2jax._runtime import fallback_warnings
from torch2jax._runtime.conditions import Conditions
from torch2jax._runtime.strategies import is_proof, lacks_second_derivative, strategies_for
from torch2jax._torch import torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.read_only import RESIZE_REFUSED, WroteToOriginal
from torch2jax._torch.refused_draws import KeyNeeded

# What `torch.vmap` says of a write from a tensor with rows to one without.
_WROTE_ROWS = re.compile(r"were not batched|inplace arithmetic|doesn't match the broadcast shape")
# What torch says when a tensor that the function made without naming a device meets an input.
_WRONG_DEVICE = re.compile(
    r"(same|different|on|wrong|two) devices?\b|device type|should be the same"
    r"|[Ee]xpected.*(cuda|CUDA)"
)
# Each retry has learnt something new, so this only ends a function that changes on every run.
_MOST_RETRIES = 32


class _Failure(NamedTuple):
    reason: str
    is_proof: bool  # That the strategy cannot work.
    may_repeat: bool  # Whether a second such failure would be proof.
    is_silent: bool  # The bridge's own caution, rather than a limit of `torch.func.vjp`.
    line: fallback_warnings.Line | None


class _Prepared(NamedTuple):
    """What an attempt need not work out again, as long as nothing has been learnt."""

    revision: int
    plan: Plan
    conditions: Conditions


class StrategySearch:
    """The attempts of one call."""

    _retries = 0
    _has_failed = _was_short_of_memory = _seeks_writes = False

    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device
        self._failures: dict[Strategy, _Failure] = {}

    def next_plan(self) -> tuple[Plan, Conditions]:
        program, device = self._program, self._device
        prepared = program.history.plans.get(type(device))
        if self._has_failed:
            prepared = self._prepare()
        elif prepared is None or prepared.revision != program.function.traits.revision:
            prepared = program.history.plans[type(device)] = self._prepare()
        _, plan, conditions = prepared
        # A taped graph holds the inputs, and the user may change the tape's limit at any time.
        if plan.may_tape and program.input_bytes >= tape.limit(device):
            plan = dataclasses.replace(plan, may_tape=False)
        return plan, conditions

    def _prepare(self) -> _Prepared:
        program, function = self._program, self._program.function
        revision = function.traits.revision  # First, since another thread may be learning.
        strategy = self._untried() or strategies_for(program)[-1]
        # A graph for every chunk would take the memory that chunks are there to save.
        is_whole = max(program.rows, default=0) <= (function.options.chunk_size or math.inf)
        runs_single_rows = strategy.loops > 0 or (program.finds_shapes and program.sees_values)
        may_fail = not (self._has_failed or function.options.stateful)
        plan = Plan(
            strategy,
            first_run=not program.history.has_run,
            may_tape=program.records and is_whole and not self._was_short_of_memory,
            expects_graph=program.history.used_tape and may_fail,
            seeks_writes=self._seeks_writes,
            sees_values=program.sees_values,
            finds_shapes=program.finds_shapes and program.leaves_no_trace,
            is_retry=self._has_failed or program.is_retry,
            rows_draw_without_key=strategy.loops < len(program.rows) and program.may_draw,
            beyond_first_order=function.traits.takes_gradients
            or (program.higher_order and not program.can_push_by_pulls),
            notes_layouts=function.seeded and runs_single_rows,
        )
        return _Prepared(revision, plan, Conditions(program, plan, self._device))

    def _untried(self) -> Strategy | None:
        for strategy in strategies_for(self._program):
            if strategy not in self._failures and strategy not in self._program.history.ruled_out:
                return strategy
        return None

    def can_recover(self, attempt: Attempt, error: Exception) -> bool:
        """Learn from a failed attempt, and say whether another one could succeed."""
        if isinstance(error, WroteToOriginal):
            return False
        self._has_failed = True
        self._learn_captured_use(attempt, has_ended=False)
        if self._program.function.options.stateful or isinstance(error, _errors.ImpureFunction):
            return False
        learnt = self._learn_traits(attempt, error)
        was_refused = isinstance(error, _errors.WriteRefused) or RESIZE_REFUSED in str(error)
        if was_refused and not self._seeks_writes:
            self._seeks_writes = learnt = True
            self._known_writes = _known_writes(self._program)
        if isinstance(error, _errors.TryAgain):
            self._retries += 1
            learnt = True
            if self._retries > _MOST_RETRIES:
                return False
        if isinstance(error, torch.OutOfMemoryError):
            return self._make_room(attempt)
        if learnt or attempt.observed.used_tape:  # The strategy may not be to blame.
            self._failures.clear()
            return True
        failure = _Failure(
            _errors.summary(error),
            is_proof(error),
            not isinstance(error, OSError | MemoryError),
            isinstance(error, CannotBeAudited | UsedAnotherThread),
            fallback_warnings.users_line(error),
        )
        self._failures[attempt.plan.strategy] = failure
        if lacks_second_derivative(error) and self._program.can_push_by_pulls:
            for strategy in strategies_for(self._program):
                if not strategy.by_pulls:
                    self._failures.setdefault(strategy, failure)
        if self._untried() is None:
            self._program.history.suspects = frozenset()
            return False
        return True

    def refuse_repeat(self, attempt: Attempt, cause: BaseException) -> _errors.BridgeError:
        """The error for an attempt that should be repeated, but has overwritten its operands."""
        self._program.function.traits.avoids_overwriting = True
        name = self._program.inputs[min(attempt.observed.overwritten_inputs)].name
        return _errors.BridgeError(
            f"did something that no earlier call had ({_errors.summary(cause)}), for which it must "
            f"be run again. But it updates {name} in place, in JAX's memory, so the old values are "
            "gone. Later calls work on copies. To have all calls do so, pass copy_inputs=True."
        )

    def _make_room(self, attempt: Attempt) -> bool:
        device = self._device.torch_device
        uses_tape = attempt.plan.may_tape or tape.bytes_used(device) > 0
        helps = uses_tape and not self._was_short_of_memory
        self._was_short_of_memory = True
        tape.shrink(device, 0)
        return helps

    def succeeded(self, attempt: Attempt) -> None:
        program, history = self._program, self._program.history
        plan, observed = attempt.plan, attempt.observed
        has_news = observed.written_inputs or observed.written_constants or observed.kept_inputs
        if has_news or observed.took_gradients or program.finds_shapes:
            self._learn_traits(attempt, None)
        if observed.watched or observed.captured_use:
            self._learn_captured_use(attempt, has_ended=True)
        if observed.draw_layouts:
            program.function.traits.draw_layouts.update(observed.draw_layouts)
        if self._seeks_writes or history.hid_a_write:
            self._note_hidden_write()
        if not plan.strategy.stands_in:
            history.has_run, history.last_strategy = True, plan.strategy
        if history.used_tape != observed.used_tape:
            history.used_tape, history.plans = observed.used_tape, {}
        if self._failures or history.suspects or plan.first_run:
            try:
                self._rule_out_failures(attempt)
            finally:  # Its warning may be raised as an error.
                program.function.traits.revision += 1
        if observed.lacks_graph:
            fallback_warnings.warn_once(program.function, fallback_warnings.NO_GRAPH)

    def _note_hidden_write(self) -> None:
        """Some kernels ask for a tensor's address, but leave a copy-on-write one to other kernels.

        Such copies then show nothing, and every call would be refused and run again.
        """
        program, history = self._program, self._program.history
        is_hidden = self._seeks_writes and self._known_writes == _known_writes(program)
        if is_hidden and history.hid_a_write:  # Once may be another thread's refusal.
            program.function.traits.needs_addresses = True
            program.function.traits.revision += 1
        history.hid_a_write = is_hidden

    def _learn_captured_use(self, attempt: Attempt, has_ended: bool) -> None:
        """A watched run that has not ended may have left out some of what the function does."""
        function = self._program.function
        watched, use = attempt.observed.watched, attempt.observed.captured_use
        if watched:
            function.traits.may_keep_state |= watched.may_keep_state
            use = use or (watched.use() if has_ended else None)
        if use:
            function.traits.captured_use = use
            function.traits.revision += 1
            function.note_captured_use(use)

    def _learn_traits(self, attempt: Attempt, error: Exception | None) -> bool:
        """Returns whether it learnt something that changes how this program runs."""
        program, traits = self._program, self._program.function.traits
        plan, observed = attempt.plan, attempt.observed
        before = original = dataclasses.replace(traits)
        count, text = len(program.function.inputs), str(error or "")
        traits.written_inputs |= {index for index in observed.written_inputs if index < count}
        traits.kept_inputs |= {index for index in observed.kept_inputs if index < count}
        traits.written_constants |= observed.written_constants
        copied = (*observed.written_inputs, *observed.kept_inputs)
        traits.writes_to_cotangents |= any(
            i >= count and not program.inputs[i].is_token for i in copied
        )
        traits.takes_gradients |= observed.took_gradients
        if observed.hooks.met_compiled_code:
            traits.calls_compiled_code = True
            traits.needs_addresses |= self._device.crashes_on_refusal
        if program.finds_shapes and error is None and program.sees_values:
            traits.draws = observed.drew
        clone_failed = torch_private.LAZY_CLONE_FAILED.search(text)
        if clone_failed and traits == before:
            traits.written_inputs = frozenset(range(count))
        if program.is_plain and not clone_failed:  # None of the above makes a difference to it.
            before = dataclasses.replace(traits)
        # Autograd stops such a write, but names no input.
        if "in-place" in text and "leaf" in text:
            traits.written_inputs = frozenset(range(count))
        if plan.strategy.loops < len(program.rows) and _WROTE_ROWS.search(text):
            written = program.function.updated_inputs | traits.written_inputs
            traits.writes_rows_to_inputs |= bool(written)
        if self._device.can_be_default and _WRONG_DEVICE.search(text):
            traits.needs_default_device = True
        if "cudnn_rnn" in text.lower().replace(" ", "_"):
            traits.avoids_cudnn = True
        # Under `torch.vmap` no tensor requires grad, whatever the function is given.
        if "does not require grad" in text and plan.strategy.loops == len(program.rows):
            is_last_way = plan.strategy.is_fallback or not program.differentiates
            traits.needs_grad_inputs |= is_last_way
        traits.needs_key |= isinstance(error, KeyNeeded)
        traits.revision += traits != original
        return traits != before

    def _rule_out_failures(self, attempt: Attempt) -> None:
        """A plainer strategy has succeeded where these failed. Once may be chance, twice is not."""
        program, history, chosen = self._program, self._program.history, attempt.plan.strategy
        final = {
            strategy: failure
            for strategy, failure in self._failures.items()
            if failure.is_proof or (failure.may_repeat and strategy in history.suspects)
        }
        history.suspects = frozenset(s for s, f in self._failures.items() if f.may_repeat)
        history.ruled_out = history.ruled_out | {s: failure.reason for s, failure in final.items()}

        no_vjp = final.get(chosen._replace(autograd=False)) if chosen.is_fallback else None
        if no_vjp and no_vjp.is_silent:
            no_vjp = None
        if no_vjp and not program.higher_order:
            program.function.traits.why_autograd = no_vjp.reason

        # The loop is there to stay once no strategy with fewer loops is left to try.
        faster = [s for s in strategies_for(program) if _loops_less(s, chosen)]
        no_vmap = next((final[strategy] for strategy in faster if strategy in final), None)
        is_settled = all(strategy in history.ruled_out for strategy in faster)
        asked_for = program.function.options.vmap_method != "auto"
        newly_loops = chosen.loops and is_settled and not (asked_for or history.why_loop)
        if newly_loops:
            # The first failure is the cause, and may have come in an earlier call.
            reasons = (why for s, why in history.ruled_out.items() if _loops_less(s, chosen))
            history.why_loop = next(reasons) if faster else "it calls code made by torch.compile"
        fallback_warnings.warn(
            program.function,
            no_vjp.reason if no_vjp else "",
            history.why_loop if newly_loops else "",
            next((failure.line for failure in (no_vmap, no_vjp) if failure), None),
            attempt.observed.met_custom_backward,
        )


def _known_writes(program: Program) -> object:
    traits = program.function.traits
    return traits.written_inputs, traits.written_constants, traits.writes_to_cotangents


def _loops_less(strategy: Strategy, than: Strategy) -> bool:
    return strategy.by_pulls == than.by_pulls and strategy.loops < than.loops
