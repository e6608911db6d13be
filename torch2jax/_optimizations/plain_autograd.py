"""Records a warm first-order step with plain autograd, the engine beneath `torch.func.vjp`.

The transform's level wraps every tensor and dispatches every operator twice, which is a sixth of a
step that the host bounds. Besides the derivative, the level has these effects, and they are kept:

- Code that needs the fallback is found, and warned of. So the transform must have succeeded first,
  and `Graph` hands a call back to it on meeting an old-style function.
- Compiled code and fused TorchScript run eagerly. The conditions stay those of the transform.
- A tensor that the function stores is a constant in later calls, whereas autograd would chain their
  graphs for ever. A function that is known to store anything keeps the transform.
- It refuses an assignment to a weight's `.data`, which `UserFunction` also looks for without it.

If plain autograd fails for any other reason, the transform is the next strategy.
"""

from torch2jax._programs.derivatives import Pullback, Taped
from torch2jax._programs.program import Program
from torch2jax._programs.records import Strategy

_PLAIN = Strategy(autograd=True, stands_in=True)


def strategy_for(program: Program) -> Strategy | None:
    """One to try before `torch.func.vjp`, for a program that would otherwise use that."""
    if not isinstance(program, Taped | Pullback) or program.rows or program.higher_order:
        return None
    if program.function.traits.writes_to_captured:
        return None
    history = program.history
    return _PLAIN if history.has_run and not history.last_strategy.autograd else None
