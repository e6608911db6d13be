"""Checks that a module's int64 counters fit JAX's int32, without making the host wait for the GPU.

Each BatchNorm layer has such a counter. The GPU copies the verdicts to the host when it gets that
far, and the first call to find them there raises. After the last call, the process's exit does.
"""

import atexit

import torch

from torch2jax._errors import BridgeError

Counters = list[tuple[str, torch.Tensor]]  # With their names. Under vmap they have rows.

# For each number a name, and in pinned memory whether it overflowed, once the event has happened.
_pending: dict[torch.cuda.Event, tuple[list[str], torch.Tensor]] = {}


def check_later(counters: Counters, stream: torch.cuda.Stream) -> None:
    wide = torch.cat([counter.reshape(-1) for _, counter in counters])
    overflowed = torch.empty(len(wide), dtype=torch.bool, device="cpu", pin_memory=True)
    overflowed.copy_(wide.int() != wide, non_blocking=True)
    names = [name for name, counter in counters for _ in range(counter.numel())]
    _pending[stream.record_event()] = names, overflowed


def raise_what_has_arrived() -> None:
    for arrival in list(_pending):
        if arrival.query() and (check := _pending.pop(arrival, None)):  # Other threads look too.
            names, overflowed = check[0], check[1].tolist()
            if any(overflowed):
                raise BridgeError(
                    f"an earlier call returned a wrong {names[overflowed.index(True)]}: its int64 "
                    "value does not fit int32. Enable 64-bit types with "
                    "jax.config.update('jax_enable_x64', True)."
                )


@atexit.register
def raise_the_rest() -> None:
    for arrival in list(_pending):
        arrival.synchronize()
    raise_what_has_arrived()
