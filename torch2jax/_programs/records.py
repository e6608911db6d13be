"""What calls have taught: one record for each function, and one for each program.

Only `_runtime/learning.py` writes to them. Nothing in them may change an answer: they only spare a
call the failed attempts that would teach the same again.
"""

import dataclasses
from typing import NamedTuple

from torch2jax._torch.randomness import Layouts


class Strategy(NamedTuple):
    """One way to run a program. Every strategy that succeeds gives the same result."""

    autograd: bool = False  # `torch.autograd.grad` rather than `torch.func.vjp`.
    loops: int = 0  # How many of the outermost vmap levels loop rather than use `torch.vmap`.
    share_graph: bool = True  # Whether several pulls at the same point go through one graph.
    by_pulls: bool = False  # Forward mode from the Jacobian's rows, one backward pass for each.


@dataclasses.dataclass
class FunctionTraits:
    """What the user's function, for one signature, has been seen to do."""

    # Whether it drew random numbers while it was traced. None if it did not run then.
    draws: bool | None = None
    needs_key: bool = False  # Whether it drew on a GPU, although it had not while it was traced.
    # The strides of the tensors that it draws into outside vmap, which decide what a key draws.
    draw_layouts: Layouts = dataclasses.field(default_factory=dict, compare=False)
    # The inputs that it, or its backward, writes to. It gets clones of those.
    written_inputs: frozenset[int] = frozenset()
    writes_to_cotangents: bool = False
    # Under `torch.vmap` it writes a row's values to an input without rows, as BatchNorm does to
    # statistics that the rows share. Each row then gets its own.
    writes_rows_to_inputs: bool = False
    # It calls `torch.autograd.grad`, so a derivative of it is really one of a higher order.
    takes_gradients: bool = False
    # It does so without first calling `requires_grad_()` on its inputs.
    needs_grad_inputs: bool = False
    calls_compiled_code: bool = False
    avoids_cudnn: bool = False
    # Why `torch.func.vjp` cannot differentiate it, if it cannot.
    why_autograd: str = ""


@dataclasses.dataclass
class ProgramHistory:
    """What running one program has taught."""

    has_run: bool = False
    # The inputs that the function holds on to. It gets copies of those.
    kept_inputs: frozenset[int] = frozenset()
    # The strategies that cannot work, each with the reason.
    ruled_out: dict[Strategy, str] = dataclasses.field(default_factory=dict)
    # Those that failed in the last call, maybe by chance. A second failure rules them out.
    suspects: frozenset[Strategy] = frozenset()
    # For `check`: the strategy of the last call, and why it looped, if it did.
    last_strategy: Strategy = dataclasses.field(default_factory=Strategy)
    why_loop: str = ""
