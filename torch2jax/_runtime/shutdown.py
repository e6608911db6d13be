"""Stopping calls that are under way, on Ctrl-C and at exit."""

import signal
import threading
import time

from torch2jax import _native

_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0


def interrupt_is_fatal() -> bool:
    """A program with a Ctrl-C handler of its own wants its step to finish."""
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def drain() -> None:
    """Wait for calls to end: a thread that enters Python while it shuts down aborts the process."""
    _native.refuse_calls()
    # A daemon thread that was making calls ends on its next one, and must get there first.
    quiet = _GRACE_SECONDS / 2 if any(thread.daemon for thread in threading.enumerate()) else 0
    start = time.monotonic()
    while _native.seconds_idle() <= quiet:
        waited = time.monotonic() - start
        if waited > _PATIENCE_SECONDS:
            break
        if waited > _GRACE_SECONDS:
            _native.stop_calls()
        time.sleep(0.02)
