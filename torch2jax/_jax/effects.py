"""The effects by which JAX learns that a call is more than a function of its operands."""

import dataclasses

from jax.extend import core

from torch2jax._jax import jax_private
from torch2jax._programs.program import Program


# `jax.export` stores an effect by its class, and needs all of its instances to be equal.
@dataclasses.dataclass(frozen=True)
class TorchDraws(core.Effect):
    """Keeps JAX from dropping, moving or repeating a call that draws from torch's generator."""


@dataclasses.dataclass(frozen=True)
class TorchState(core.Effect):
    """Keeps each call that shares captured state, and has JAX order them by a token."""


class TorchIO(core.Effect):
    """Keeps a stateful call out of a `cond` or `while_loop` whose predicate `vmap` maps.

    JAX would run it for every row, whatever the predicate. It refuses to only for the effect of
    `io_callback`, so this one equals that. The effect itself is allowed neither under
    `jax.checkpoint` nor in a custom rule.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchIO) or other is jax_private.IO_EFFECT

    def __hash__(self) -> int:
        return hash(jax_private.IO_EFFECT)


DRAWS, STATE, IO = TorchDraws(), TorchState(), TorchIO()

jax_private.allow_everywhere(TorchDraws)
jax_private.allow_everywhere(TorchState)
jax_private.allow_everywhere(TorchIO)
jax_private.order_within_executables(TorchState)


def of(program: Program) -> set[core.Effect]:
    is_stateful = program.is_ordered and program.function.options.stateful
    found = (DRAWS, program.seen_to_draw), (STATE, program.is_ordered), (IO, is_stateful)
    return {effect for effect, applies in found if applies}
