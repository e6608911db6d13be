"""What calls have taught: one record for each function, and one for each program.

Only `_runtime/learning.py` writes to them. Nothing in them may change an answer: they only spare a
call the failed attempts that would teach the same again.
"""

import dataclasses
from typing import Any, NamedTuple

from torch2jax._objects.captured_use import CapturedUse
from torch2jax._torch.randomness import DrawLayouts
from torch2jax._torch.user_generators import KnownGenerators


class Strategy(NamedTuple):
    """One way to run a program. Every strategy that succeeds gives the same result."""

    autograd: bool = False  # `torch.autograd.grad` rather than `torch.func.vjp`.
    loops: int = 0  # How many of the outermost vmap levels loop rather than use `torch.vmap`.
    share_graph: bool = True  # Whether several pulls at the same point go through one graph.
    by_pulls: bool = False  # Forward mode from the Jacobian's rows, one backward pass for each.
    # Whether `autograd` only stands in for `torch.func.vjp`, for speed, and is no fallback from it.
    stands_in: bool = False

    @property
    def is_fallback(self) -> bool:
        return self.autograd and not self.stands_in


@dataclasses.dataclass
class FunctionTraits:
    """What the user's function, for one signature, has been seen to do."""

    # Whether it drew random numbers while it was traced. None if it did not run then.
    draws: bool | None = None
    needs_key: bool = False  # Whether it drew on a GPU, although it had not while it was traced.
    # The strides of the tensors that it draws into outside vmap, which decide what a key draws.
    draw_layouts: DrawLayouts = dataclasses.field(default_factory=dict, compare=False)
    # `Draws` itself writes to this one.
    generators: KnownGenerators = dataclasses.field(default_factory=KnownGenerators, compare=False)
    # The inputs that it, or its backward, writes to or takes the address of, and those that it
    # holds on to. It gets clones of both.
    written_inputs: frozenset[int] = frozenset()
    kept_inputs: frozenset[int] = frozenset()
    written_constants: frozenset[str] = frozenset()  # The same for a module's tensors in torch.
    # What it does with the objects that it captures. None until a run has been watched to its end.
    captured_use: CapturedUse | None = dataclasses.field(default=None, compare=False)
    # Whether a watched run gave reason to examine it, before anything may drop or repeat a call.
    may_keep_state: bool = dataclasses.field(default=False, compare=False)
    needs_default_device: bool = False  # Whether it makes tensors without naming their device.
    writes_to_cotangents: bool = False
    # Under `torch.vmap` it writes a row's values to an input without rows, as BatchNorm does to
    # statistics that the rows share. Each row then gets its own.
    writes_rows_to_inputs: bool = False
    # It calls `torch.autograd.grad`, so a derivative of it is really one of a higher order.
    takes_gradients: bool = False
    # It does so without first calling `requires_grad_()` on its inputs.
    needs_grad_inputs: bool = False
    calls_compiled_code: bool = False
    # Whether it may ask for the address of any tensor, and so must get none that is read-only.
    needs_addresses: bool = False
    avoids_cudnn: bool = False
    # Whether a call could not be repeated, because it had updated an operand in XLA's memory.
    avoids_overwriting: bool = False
    # Why `torch.func.vjp` cannot differentiate it, if it cannot.
    why_autograd: str = ""
    # Counts the times that a call has taught something, here or in a program's history.
    revision: int = dataclasses.field(default=0, compare=False)

    @property
    def writes_to_captured(self) -> bool:
        """Whether a run has been seen to leave something that a repeat would have to take back."""
        return bool(self.captured_use and self.captured_use.places)


@dataclasses.dataclass
class ProgramHistory:
    """What running one program has taught."""

    has_run: bool = False
    # Whether torch refused its last call a write, and the next attempt then showed none.
    hid_a_write: bool = False
    used_tape: bool = False  # Whether its last call found its graph on the tape.
    # The strategies that cannot work, each with the reason.
    ruled_out: dict[Strategy, str] = dataclasses.field(default_factory=dict)
    # Those that failed in the last call, maybe by chance. A second failure rules them out.
    suspects: frozenset[Strategy] = frozenset()
    # The last strategy that succeeded, stand-ins aside, and why it looped, if it did.
    last_strategy: Strategy = dataclasses.field(default_factory=Strategy)
    why_loop: str = ""
    # For each kind of device: how the next call begins, unless the traits have been revised since.
    plans: dict[type, Any] = dataclasses.field(default_factory=dict)
