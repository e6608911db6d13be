"""Checks of values on the GPU that do not make the host wait for it.

The GPU copies the verdicts to the host when it gets that far, and the first call to find them there
raises. After the last call, the process's exit does.
"""

import atexit
import functools
from collections.abc import Callable

import torch

from torch2jax._errors import BridgeError
from torch2jax._torch.tensors import as_integers

Complaint = Callable[[], str]  # What an earlier call did.

# For each verdict its complaint, and in pinned memory whether it failed, once the event is past.
_pending: dict[torch.cuda.Event, tuple[list[Complaint], torch.Tensor]] = {}


class LateChecks:
    """Those of one attempt."""

    def __init__(self) -> None:
        self._counters: list[tuple[str, torch.Tensor]] = []
        self._comparisons: list[tuple[Complaint, torch.Tensor]] = []

    def fits_int32(self, name: str, counter: torch.Tensor) -> None:
        """Each BatchNorm layer has such an int64 counter. Under vmap it has rows."""
        self._counters.append((name, counter))

    def are_equal(self, left: torch.Tensor, right: torch.Tensor, complaint: Complaint) -> None:
        """For two plain tensors of one shape and dtype. Call it outside transforms."""
        differ = (as_integers(left) != as_integers(right)).any()
        self._comparisons.append((complaint, differ[None]))

    def send(self, stream: torch.cuda.Stream) -> None:
        complaints = [complaint for complaint, _ in self._comparisons]
        verdicts = [verdict for _, verdict in self._comparisons]
        if self._counters:
            wide = torch.cat([counter.reshape(-1) for _, counter in self._counters])
            verdicts.append(wide.int() != wide)
            for name, counter in self._counters:
                complaints += [functools.partial(_overflowed, name)] * counter.numel()
        if complaints:
            failed = torch.empty(len(complaints), dtype=torch.bool, device="cpu", pin_memory=True)
            failed.copy_(torch.cat(verdicts), non_blocking=True)
            _pending[stream.record_event()] = complaints, failed


def _overflowed(name: str) -> str:
    return (
        f"returned a wrong {name}: its int64 value does not fit int32. Enable 64-bit types with "
        "jax.config.update('jax_enable_x64', True)."
    )


def raise_what_has_arrived() -> None:
    for arrival in list(_pending):
        if arrival.query() and (check := _pending.pop(arrival, None)):  # Other threads look too.
            complaints, failed = check[0], check[1].tolist()
            if any(failed):
                raise BridgeError(f"an earlier call {complaints[failed.index(True)]()}")


@atexit.register
def raise_the_rest() -> None:
    for arrival in list(_pending):
        arrival.synchronize()
    raise_what_has_arrived()
