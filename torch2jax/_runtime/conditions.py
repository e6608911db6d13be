"""The state of torch in which a program, run by a given strategy, gives right results."""

import functools
from collections.abc import Iterable, Iterator

import torch

from torch2jax._errors import StrategyCannotWork, TryAgain
from torch2jax._programs.attempt import Attempt, Plan
from torch2jax._programs.program import Program, Tensors
from torch2jax._torch import patches, randomness, refused_draws, remedies, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.global_generators import AliasInquiry
from torch2jax._torch.thread_state import Undo

_optimize_scripts = torch_private.SCRIPT_OPTIMIZER[1]
_OPTIMIZE_SCRIPTS_AGAIN = functools.partial(_optimize_scripts, True)


def uses_generator(program: Program) -> bool:
    """Whether a run seeds the device's generator, watches it, or is known to draw from it."""
    function = program.function
    return function.seeded or program.finds_shapes or not program.is_plain or program.seen_to_draw


class Conditions:
    """Worked out once, for all calls until the function's traits change."""

    def __init__(self, program: Program, plan: Plan, device: Device) -> None:
        function, traits, strategy = program.function, program.function.traits, plan.strategy
        self._follows_draws = not program.is_plain or function.seeded or program.finds_shapes
        # The function gets read-only tensors unless it is known to need addresses, or is stateful.
        gets_read_only = not (traits.needs_addresses or function.options.stateful)
        self._holds_back_compiler = device.crashes_on_refusal and gets_read_only
        is_watched = traits.captured_use is None  # Compiled code must then end the watch.
        self.are_needed = self._follows_draws or self._holds_back_compiler or is_watched
        higher_order = program.higher_order and not strategy.by_pulls
        under_vmap = strategy.loops < len(program.rows)
        under_func = program.differentiates and not strategy.is_fallback

        self._differentiates = program.differentiates
        self._is_eager = under_vmap or under_func or higher_order or plan.finds_shapes
        self._patches = [patches.NO_VMAP_WARNING] if under_vmap else []
        # Torch's own recurrent layers draw other dropout masks than cuDNN's.
        if traits.avoids_cudnn and (traits.draws is False or not function.seeded):
            self._patches.append(patches.NO_CUDNN)
        self._switch_on_remedies = None
        keyed_under_func = function.seeded and program.differentiates and not strategy.autograd
        if under_vmap or higher_order or keyed_under_func:
            nested = under_vmap and program.differentiates and traits.takes_gradients
            self._switch_on_remedies = functools.partial(
                remedies.switch_on,
                batched=under_vmap,
                differentiated=program.differentiates,
                higher_order=higher_order or nested,
            )

        refusal: type[refused_draws.RefusedDraw] | None
        refusal = refused_draws.SharedDraw if program.shared else None
        if program.differentiates:
            # A stateful function's derivative never runs it again, so it sees the same draws.
            has_same_draws = function.seeded or function.options.stateful
            refusal = None if has_same_draws else refused_draws.DrawInDerivative
        # A function that has not been seen to draw runs without its key, and again if it does draw.
        if device.reads_are_costly and function.seeded and not program.rows:
            never_drew = traits.draws is False and not traits.needs_key
            refusal = refused_draws.KeyNeeded if never_drew else None
        self._refusal, self._generators = refusal, traits.generators
        # An eager call without a key draws as plain torch does, so no draw needs another attempt.
        needs_no_retry = program.is_plain and not (function.seeded or plan.finds_shapes)
        self._may_retry = not (function.options.stateful or needs_no_retry)
        self._seeded = function.seeded or plan.finds_shapes

    def apply(self, undo: Undo, attempt: Attempt) -> randomness.Draws | None:
        """Set that state, on a thread that is neutral. Returns what follows the random draws."""
        if self._differentiates:
            # On autograd's own threads, a backward would miss this call's generator and remedies.
            torch_private.set_backward_threads(False)
        if self._is_eager:
            # Fused TorchScript has the same limits as compiled code.
            undo.append(_OPTIMIZE_SCRIPTS_AGAIN)
            _optimize_scripts(False)
        runs_uncompiled = self._is_eager or self._holds_back_compiler
        attempt.observed.hooks.install(undo, runs_uncompiled, self._differentiates)
        if not self._follows_draws:
            return None
        for patch in self._patches:
            patch.hold(undo)
        if self._switch_on_remedies:
            undo.append(remedies.switch_off)
            self._switch_on_remedies()
        draws = randomness.Draws(
            attempt.device, self._generators, self._seeded, self._refusal, self._may_retry
        )
        draws.install(undo, attempt.plan.rows_draw_without_key, attempt.plan.first_run)
        return draws

    def verify_compiled_code(self) -> None:
        """It ran eagerly where it could have crashed. The next attempt lets it run compiled."""
        if self._holds_back_compiler and not self._is_eager:
            raise TryAgain("calls code made by torch.compile")


def _without(results: Tensors, indices: Iterable[int]) -> Iterator[torch.Tensor]:
    left_out = set(indices)
    yield from (result for index, result in enumerate(results) if index not in left_out)


def verify(
    program: Program,
    attempt: Attempt,
    draws: randomness.Draws,
    inquiry: AliasInquiry,
    results: Tensors,
) -> None:
    """Refuse results for which the state turns out not to have been enough."""
    draws.verify()
    if attempt.plan.finds_shapes:
        return
    attempt.observed.drew |= draws.happened
    tokens = (index for index, spec in enumerate(program.outputs) if spec.is_token)
    if not attempt.observed.overwritten_inputs:  # It would take another attempt.
        draws.rule_out_aliases(inquiry, _without(results, tokens))
    # The first two teach the function's traits something, and the next attempt knows better.
    traits = program.function.traits
    if attempt.observed.hooks.met_compiled_code and not traits.calls_compiled_code:
        raise StrategyCannotWork("calls code made by torch.compile")
    if attempt.observed.took_gradients and program.differentiates and not traits.takes_gradients:
        raise StrategyCannotWork("takes gradients of its own")
    if attempt.observed.hooks.met_compiled_code and attempt.observed.drew:
        raise StrategyCannotWork(
            "draws random numbers in code made by torch.compile. Higher derivatives run that code "
            "eagerly, with other draws: wrap it uncompiled."
        )
