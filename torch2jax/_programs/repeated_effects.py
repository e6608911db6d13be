"""Tells a backward that repeats its forward from one whose forward JAX has dropped.

A repeat's writes to captured modules are taken back, since the forward has made them already. That
is done only once the backward is over: the graph may have saved a buffer that the repeat filled.
"""

import weakref

import torch

from torch2jax._programs.attempt import Attempt
from torch2jax._programs.program import Program, RootFunction, Tensors

# Added to a blank token, it still finds no graph, but tells that its forward was not skipped.
RAN = -(2**31)

# The functions of which a taped forward has run. The tokens of all others are blank, which spares a
# GPU the wait for reading them.
gave_tokens: weakref.WeakSet[RootFunction] = weakref.WeakSet()


def follows_a_forward(program: Program, attempt: Attempt, inputs: Tensors) -> bool:
    """Whether the function had run before this derivative. If not, its effects must stay."""
    if attempt.observed.first_results is not None:
        return True
    if program.function not in gave_tokens:
        return False
    pairs = zip(program.inputs, inputs, strict=True)
    return bool(torch.stack([x[..., 0].any() for spec, x in pairs if spec.is_token]).any())
