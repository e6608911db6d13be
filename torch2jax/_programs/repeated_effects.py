"""Takes back what a backward's repeat of the forward does to the objects that are captured.

The forward has already updated them, and a backward that finds its graph on the tape would not do
so again. They are put back only once the backward is over: the graph may have saved a captured
buffer that the repeat has just filled.
"""

import weakref

import torch

from torch2jax._objects import backup
from torch2jax._objects.backup import Backup, SideEffects
from torch2jax._programs.attempt import Attempt
from torch2jax._programs.program import Program, RootFunction, Tensors

# Added to a blank token, it still finds no graph, but tells that its forward was not skipped.
RAN = -(2**31)

# The functions of which a taped forward has run. The tokens of all others are blank, which spares a
# GPU the wait for reading them.
gave_tokens: weakref.WeakSet[RootFunction] = weakref.WeakSet()


class BackwardWrites:
    """What changes outside the forwards of an attempt, by a custom backward or a hook."""

    def __init__(self) -> None:
        self.found: SideEffects = {}
        self._since_forward: Backup | None = None

    def watch(self, effects: SideEffects) -> None:
        self._since_forward = Backup.of(effects)

    def pause(self) -> None:
        since_forward, self._since_forward = self._since_forward, None
        if since_forward:
            self.found = backup.merged(self.found, since_forward.keep())


def follows_a_forward(program: Program, attempt: Attempt, inputs: Tensors) -> bool:
    """Whether the function had run before this derivative. If not, its effects must stay."""
    if attempt.observed.first_results is not None:
        return True
    if program.function not in gave_tokens:
        return False
    pairs = zip(program.inputs, inputs, strict=True)
    return bool(torch.stack([x[..., 0].any() for spec, x in pairs if spec.is_token]).any())


def take_back(before: Backup, writes: BackwardWrites | None) -> SideEffects:
    """Restore all but what the backward wrote, and say what had changed."""
    after = Backup.of(writes.found if writes else {})
    changed = before.restore()
    after.restore()
    return changed
