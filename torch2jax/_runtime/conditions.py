"""The state of torch in which a program, run by a given strategy, gives right results."""

import torch

from torch2jax._programs.program import Attempt, Program
from torch2jax._torch import patches, randomness, remedies, torch_private
from torch2jax._torch.thread_state import Undo
from torch2jax._torch.transform_watch import StrategyCannotWork


def uses_generator(program: Program) -> bool:
    """Whether a run seeds the device's generator, watches it, or is known to draw from it."""
    function = program.function
    return function.seeded or program.finds_shapes or not program.is_plain or program.seen_to_draw


def apply(undo: Undo, program: Program, attempt: Attempt) -> randomness.Draws | None:
    """Set that state, on a thread that is neutral. Returns what follows the random draws."""
    function, strategy, hooks = program.function, attempt.strategy, attempt.hooks
    traits = function.traits
    if program.is_plain and not (function.seeded or program.finds_shapes):
        return None
    higher_order = program.higher_order and not strategy.by_pulls
    under_vmap = strategy.loops < len(program.rows)
    under_func = program.differentiates and not strategy.autograd

    if program.differentiates:
        # On autograd's own threads, a backward would miss this call's generator and remedies.
        torch.autograd.set_multithreading_enabled(False)
        hooks.refuses_reentrant_checkpoint = True
    if under_vmap or under_func or higher_order or program.finds_shapes:
        hooks.runs_compiled_code_eagerly = True
        torch_private.SCRIPT_OPTIMIZER[1](False)  # Fused TorchScript has the same limits.
    hooks.install(undo)

    if under_vmap:
        patches.NO_VMAP_WARNING.hold(undo)
    if under_vmap or higher_order:
        undo.append(remedies.switch_off)
        nested = under_vmap and program.differentiates and traits.takes_gradients
        remedies.switch_on(
            batched=under_vmap,
            differentiated=program.differentiates,
            higher_order=higher_order or nested,
        )
    # Torch's own recurrent layers draw other dropout masks than cuDNN's.
    if traits.avoids_cudnn and (traits.draws is False or not function.seeded):
        patches.NO_CUDNN.hold(undo)

    refusal = randomness.SHARED if program.shared else None
    if program.differentiates:
        refusal = None if function.seeded else randomness.DIFFERENTIATED
    # A function that has not been seen to draw runs without its key, and again if it does draw.
    if attempt.device.reads_are_costly and function.seeded and not program.rows:
        refusal = randomness.KEY_UNREAD if traits.draws is False and not traits.needs_key else None
    seeded = function.seeded or program.finds_shapes
    draws = randomness.Draws(attempt.device, seeded=seeded, refusal=refusal)
    attempt.rows_draw_without_key = under_vmap and program.may_draw
    if function.seeded and (strategy.loops or (program.finds_shapes and program.sees_values)):
        attempt.draw_layouts = {}
    attempt.beyond_first_order = traits.takes_gradients or (
        program.higher_order and not program.can_push_by_pulls
    )
    draws.install(undo, for_rows=attempt.rows_draw_without_key)
    return draws


def verify(program: Program, attempt: Attempt, draws: randomness.Draws | None) -> None:
    """Refuse results for which the state turns out not to have been enough."""
    if draws is None:
        return
    draws.verify()
    attempt.drew = draws.happened
    if program.finds_shapes:
        return
    # The first two teach the function's traits something, and the next attempt knows better.
    traits = program.function.traits
    if attempt.hooks.met_compiled_code and not traits.calls_compiled_code:
        raise StrategyCannotWork("calls code made by torch.compile")
    if attempt.took_gradients and program.differentiates and not traits.takes_gradients:
        raise StrategyCannotWork("takes gradients of its own")
    if attempt.hooks.met_compiled_code and attempt.drew:
        raise StrategyCannotWork(
            "draws random numbers in code made by torch.compile. Higher derivatives run that code "
            "eagerly, with other draws: wrap it uncompiled."
        )
