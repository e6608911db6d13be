"""The strategies that a program can be run by, and which errors rule one out."""

import functools
import re
from collections.abc import Callable

from torch2jax._programs.audit import NotDifferentiable
from torch2jax._programs.program import Program
from torch2jax._programs.records import Strategy
from torch2jax._torch.transform_guard import is_transforms_fault

_NO_DERIVATIVE = re.compile(r"derivative for .* is not implemented|differentiate twice")

# An optimization adds a function that may give a faster strategy in place of `torch.func.vjp`.
STAND_INS: list[Callable[[Program], Strategy | None]] = []


def strategies_for(program: Program) -> tuple[Strategy, ...]:
    """From the fastest to the plainest, without those that the function's traits rule out."""
    options, traits = program.function.options, program.function.traits
    found = _strategies(
        len(program.rows),
        program.differentiates,
        bool(traits.why_autograd) or program.needs_autograd or not options.use_torch_vjp,
        options.vmap_method == "sequential",
        traits.calls_compiled_code,
        program.passes > 0,
        program.higher_order,
        program.can_push_by_pulls,
    )
    if not program.differentiates or found[0].autograd:
        return found
    return (*filter(None, (offer(program) for offer in STAND_INS)), *found)


@functools.cache
def _strategies(
    levels: int,
    differentiates: bool,
    only_autograd: bool,
    only_loops: bool,
    compiled: bool,
    pulls: bool,
    higher_order: bool,
    can_push_by_pulls: bool,
) -> tuple[Strategy, ...]:
    found = []
    for by_pulls in (False, True)[: 1 + can_push_by_pulls]:
        # Compiled code stays compiled only outside `torch.func`, and has only one derivative.
        stays_compiled = compiled and (by_pulls or not higher_order)
        engines = [False, True] if differentiates else [False]
        if differentiates and (only_autograd or stays_compiled):
            engines = [True]
        for loops in range(levels if only_loops or stays_compiled else 0, levels + 1):
            found += [Strategy(autograd, loops, by_pulls=by_pulls) for autograd in engines]
        if pulls and (levels or by_pulls):  # Some backwards can run only once.
            found.append(Strategy(True, levels, share_graph=False, by_pulls=by_pulls))
    return tuple(found)


def lacks_second_derivative(error: Exception) -> bool:
    return isinstance(error, NotDifferentiable) or (
        isinstance(error, RuntimeError) and bool(_NO_DERIVATIVE.search(str(error)))
    )


def is_proof(error: Exception) -> bool:
    """Whether the error is one that only the strategy can cause, so that it would come again."""
    return is_transforms_fault(error) or lacks_second_derivative(error)
