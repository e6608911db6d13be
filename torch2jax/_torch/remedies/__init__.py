"""The table from operator to remedy, for what torch gets wrong or lacks under a transformation."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator

import torch

from torch2jax._torch import randomness, torch_private
from torch2jax._torch.remedies import (
    attention,
    convolutions,
    distances,
    elementwise,
    indexing,
    linalg,
    losses,
    norms,
    recurrent,
    sampling,
    segments,
)
from torch2jax._torch.remedies.row import Remedy, When

# Of two rows for one operator, the earlier is called, and gets the later as its original.
TABLE: tuple[Remedy, ...] = (
    *attention.ROWS,
    *convolutions.ROWS,
    *distances.ROWS,
    *elementwise.ROWS,
    *indexing.ROWS,
    *linalg.ROWS,
    *losses.ROWS,
    *norms.ROWS,
    *recurrent.ROWS,
    *sampling.ROWS,
    *segments.ROWS,
)

_NEVER = When(0)
_SITUATIONS = {
    (batched, differentiated, higher_order): (When.BATCHED if batched else _NEVER)
    | (When.BATCHED_DERIVATIVE if batched and differentiated else _NEVER)
    | (When.BATCHED_GRADIENT if batched and differentiated and not higher_order else _NEVER)
    | (When.HIGHER_ORDER if higher_order else _NEVER)
    for batched in (False, True)
    for differentiated in (False, True)
    for higher_order in (False, True)
}
_switched_off: list[Remedy] = []


class _Thread(threading.local):
    situation = _NEVER


_thread = _Thread()


def switch_on(*, batched: bool, differentiated: bool, higher_order: bool) -> None:
    """Apply the rows for such a call on this thread, until `switch_off`."""
    _thread.situation = _SITUATIONS[batched, differentiated, higher_order]
    _kernels.switch(True)


def switch_off() -> None:
    _thread.situation = _NEVER
    _kernels.switch(False)


def replaces(node: torch.autograd.graph.Node) -> bool:
    """Whether a higher-order call would have recorded something else in this node's place."""
    return _replaces(node.name())


@functools.cache
def _replaces(name: str) -> bool:
    return any(row.nodes and re.search(row.nodes, name) for row in TABLE)


@contextlib.contextmanager
def without(*operators: str | Remedy) -> Iterator[None]:
    """For tests: switch off these rows, or all rows for these operators, on every thread."""
    rows = [row for row in TABLE if row in operators or row.operator in operators]
    if unknown := set(operators) - {*rows, *(row.operator for row in rows)}:
        raise KeyError(f"the table has no row for {unknown}")
    _switched_off.extend(rows)
    try:
        yield
    finally:
        for row in rows:
            _switched_off.remove(row)


def _remedied(rows: list[Remedy], original: Callable[..., object]) -> Callable[..., object]:
    for row in reversed(rows):
        if row.when & _thread.situation and row not in _switched_off:
            original = functools.partial(row.replacement, original)
    return original


_kernels = torch_private.RemedyKernels(
    {
        operator: functools.partial(_remedied, [row for row in TABLE if row.operator == operator])
        for operator in {row.operator for row in TABLE}
    }
    # These share the key, which unlike that of the draws is off in a plain training step. There a
    # dropout in eval mode would otherwise enter Python for nothing.
    | dict.fromkeys(randomness.DROPOUTS, randomness.with_plain_layout)
)
