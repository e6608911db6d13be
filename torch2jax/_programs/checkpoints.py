"""Refuses a recompute of `jax.checkpoint` after a tensor that the function reads has changed.

JAX passes nothing from the first run to the recompute, and inside a `while_loop` it cannot. So the
two are programs of their own, which meet on the host.
"""

import dataclasses
import weakref

from torch2jax._errors import ImpureFunction
from torch2jax._programs.program import Derived, Program, RootFunction, Run, Tensors
from torch2jax._programs.repeats import ADVICE, captured_use


@dataclasses.dataclass(eq=False)
class LastForward:
    """The `CapturedUse.version` at the latest first run. A recompute's own was no later."""

    version: int | None = None
    # Where only a gradient is wanted, JAX drops the first run. A `version` then serves only the
    # next recompute, since a later one may be of another step.
    may_be_dropped: bool = False


_current: weakref.WeakKeyDictionary[RootFunction, LastForward] = weakref.WeakKeyDictionary()


class Checkpointed(Derived):
    """The user's function, as either run calls it. Derivatives and batches are made from this."""

    is_plain = True

    def __init__(self, inner: Program, is_recompute: bool, last: LastForward) -> None:
        super().__init__(inner)
        self.is_recompute, self.last = is_recompute, last
        self.label = "recompute" if is_recompute else "checkpoint"

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        results, last = self.inner(run, tensors), self.last
        use = captured_use(self.function.traits, run.attempt)
        if use is None:
            return results
        if not self.is_recompute:
            last.version = use.version()
            return results
        expected = last.version
        if last.may_be_dropped:
            last.version = None
        if not use.is_repeatable or expected not in (None, use.version()):
            raise ImpureFunction(
                f"would give other values when jax.checkpoint ran it again, {ADVICE}"
            )
        return results


def must_be_saved(program: Program) -> bool:
    """Whether tracing has shown that a recompute would give another result."""
    function, use = program.function, program.function.traits.captured_use
    is_repeatable = use is None or use.is_repeatable
    return program.seen_to_draw or function.captured.reads_own_writes or not is_repeatable


def as_run(program: Program, is_recompute: bool) -> Program:
    """The same program, as the first run or the recompute has it."""
    use = program.function.traits.captured_use
    if use is not None and not use.read_tensors:
        return program
    if isinstance(program, Checkpointed):  # One checkpoint is inside another.
        return program.inner.derive(
            Checkpointed, is_recompute or program.is_recompute, program.last
        )
    if isinstance(program, Derived):
        return as_run(program.inner, is_recompute).derive(type(program), *program.args)
    last = _current.setdefault(program.function, LastForward())
    return program.derive(Checkpointed, is_recompute, last)


def note_dropped(program: Program) -> None:
    """JAX will not run this program."""
    while isinstance(program, Derived):
        if isinstance(program, Checkpointed) and not program.is_recompute:
            program.last.may_be_dropped = True
        program = program.inner
