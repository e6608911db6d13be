"""Tells a backward on a GPU what its token holds, because reading it would make the host wait.

Where a backward takes its token straight from a forward in the same block of the program, lowering
gives the two calls one `site` number, and forbids XLA to merge, drop or hoist either. Each run of
the forward then has exactly one run of the backward, which comes later. So if only one forward of
the site has yet to get its backward, the token is that one's, however a loop was unrolled.

In every other case the backward reads its token. One that went through the residuals of a `scan`,
into an inner `jit` or to another executable has no site.
"""

import threading
from typing import NamedTuple

from torch2jax._programs.program import Program

Site = tuple[int, int, int]  # XLA's run id, the GPU, and the number from lowering.


class _Waiting(NamedTuple):
    forwards: int = 0
    serial: int | None = None  # Unknown once two have waited together, until none is left.


# A run that fails between the two calls leaves its entry. To drop it would take proof that the run
# has ended: with too low a count, a backward could get another forward's graph.
_waiting: dict[Site, _Waiting] = {}
_lock = threading.Lock()


def tokens(program: Program) -> list[int]:
    """The places of a program's tokens among its operands and then its results."""
    return [i for i, spec in enumerate((*program.inputs, *program.outputs)) if spec.is_token]


def end_forward(site: Site, program: Program, serials: set[int]) -> None:
    """`serials` are those of the tokens that it made. A loop makes one for each row."""
    is_known = len(serials) == 1 == len(tokens(program))
    with _lock:
        others = _waiting.get(site, _Waiting()).forwards
        _waiting[site] = _Waiting(others + 1, min(serials) if is_known and not others else None)


def begin_backward(site: Site) -> int | None:
    """The serial in every row of its token, if that is certain."""
    with _lock:
        forwards, serial = _waiting.get(site, _Waiting())
        if forwards > 1:
            _waiting[site] = _Waiting(forwards - 1)
        else:
            _waiting.pop(site, None)
    return serial
