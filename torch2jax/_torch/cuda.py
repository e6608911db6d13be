"""Orders torch's work after XLA's, and XLA's after torch's, without blocking the host."""

import contextlib
from collections.abc import Iterator

import torch

from torch2jax._errors import BridgeError


def device(ordinal: int) -> torch.device:
    if ordinal >= torch.cuda.device_count():
        raise BridgeError(
            f"JAX runs this on GPU {ordinal}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Install a CUDA build of torch, or set "
            "JAX_PLATFORMS=cpu."
        )
    torch.cuda.init()
    return torch.device("cuda", ordinal)


@contextlib.contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Make the device and its default stream current, after what the caller's stream holds."""
    # KeOps launches on the NULL stream, so torch must stay on its default one.
    default, callers = torch.cuda.default_stream(device), torch.cuda.current_stream(device)
    if callers != default:
        default.wait_stream(callers)
    with torch.cuda.device(device), torch.cuda.stream(default):
        yield


@contextlib.contextmanager
def ordered(device: torch.device, xla_stream: int, drain: bool) -> Iterator[None]:
    """Make torch's default stream current, between two events on XLA's stream.

    With `drain` the host first waits for XLA's stream. On several GPUs that stream may be waiting
    for a collective, and a call that blocked on it with the lock held would stop the other GPUs
    from ever joining.
    """
    xla = torch.cuda.ExternalStream(xla_stream, device)
    default = torch.cuda.default_stream(device)
    with current(device):
        if drain:
            xla.synchronize()
        default.wait_stream(xla)
        try:
            yield
        finally:
            xla.wait_stream(default)
