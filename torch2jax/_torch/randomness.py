"""Random draws: noticing them, and taking them from a JAX key."""

import hashlib
import threading
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._torch import thread_state, torch_private

DIFFERENTIATED = (
    "draws random numbers, so its derivative would not see the same draw. "
    "Pass rng=key, or call .eval() on the module before wrapping it."
)
SHARED = (
    "draws random numbers where the rows of a vmap would share one draw, or the devices of a mesh "
    "would disagree on it. Pass rng=key, or leave out output_shapes, which hides the draws."
)
UNDER_VMAP = "draws random numbers"


class Draws:
    """Follows this thread's use of torch's default generators, for one attempt.

    A CPU draw is intercepted, on this thread alone, and may be given a private generator. Fused
    CUDA operators take no generator, so there the device's own is seeded and put back.
    """

    private: torch.Generator | None = None
    _cuda: torch.Generator | None = None
    _count = 0

    def __init__(self, device: torch.device, *, seeded: bool, refusal: str | None = None) -> None:
        """With a `refusal`, a draw is an error with that message."""
        self.refusal, self._seeded = refusal, seeded
        self._fresh: dict[int, bool] = {}
        if device.index is not None:  # Only a GPU has one, and asking for `type` is slow.
            self._cuda = torch.cuda.default_generators[device.index]

    def __enter__(self) -> "Draws":
        self._intercepted = _kernels.on_this_thread()
        if self._cuda:
            if self._seeded:
                thread_state.PROCESS_LOCK.acquire()
            self._cuda_state, self._cuda_offset = self._cuda.get_state(), self._cuda.get_offset()
        if self._seeded:
            _generator_hook.__enter__()
        self._intercepted.__enter__()
        _current.draws = self
        return self

    def __exit__(self, *_: object) -> None:
        _current.draws = None
        self._intercepted.__exit__(None, None, None)
        if self._seeded:
            _generator_hook.__exit__()
        if self._cuda:
            try:
                self._give_back(self._cuda)
            finally:
                if self._seeded:
                    thread_state.PROCESS_LOCK.release()

    @property
    def happened(self) -> bool:
        return self._count > 0 or bool(self._cuda and self._cuda.get_offset() != self._cuda_offset)

    def seed(self, words: list[int]) -> None:
        digest = hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
        seed = int.from_bytes(digest, "little")
        self._count += self.happened
        self.private = torch.Generator("cpu").manual_seed(seed)
        if self._cuda:
            self._cuda_offset = self._cuda.manual_seed(seed).get_offset()

    def snapshot(self) -> Any:
        return self.private and (self.private.get_state(), self._cuda and self._cuda.get_state())

    def resume(self, snapshot: Any) -> None:
        """Go on from where a forward ended, however often and late its backward runs."""
        self.private = torch.Generator("cpu")
        self.private.set_state(snapshot[0])
        if self._cuda:
            self._count += self.happened
            self._cuda.set_state(snapshot[1])
            self._cuda_offset = self._cuda.get_offset()

    def generator_for(self, given: torch.Generator | None) -> torch.Generator | None:
        if given is not None and self._was_seeded_in_call(given):
            return given
        self._count += 1
        if self.refusal:
            raise BridgeError(self.refusal)
        if self.private and given is not None and given.device.type != "cpu":
            return None  # The device's own generator holds the seed.
        return self.private or given

    def _was_seeded_in_call(self, generator: torch.Generator) -> bool:
        """A generator that the function seeds afresh each time makes constants, not draws."""
        identity = torch_private.generator_identity(generator)
        defaults = (torch.default_generator, *torch.cuda.default_generators)
        if identity in map(torch_private.generator_identity, defaults):
            return False
        if not self._fresh.get(identity):
            fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
            self._fresh[identity] = torch.equal(fresh.get_state(), generator.get_state())
        return self._fresh[identity]

    def _give_back(self, cuda: torch.Generator) -> None:
        refused = self.refusal and cuda.get_offset() != self._cuda_offset
        self._count += self.happened
        if self._seeded or refused:
            cuda.set_state(self._cuda_state)
            self._cuda_offset = cuda.get_offset()
        if refused:
            raise BridgeError(self.refusal)


class _Current(threading.local):
    draws: Draws | None = None


_current = _Current()


def current() -> Draws:
    assert _current.draws is not None
    return _current.draws


class _ThreadsGenerator:
    """Lets `checkpoint`, `fork_rng` and `manual_seed` act on the generator that a call uses."""

    def __init__(self, default: torch.Generator) -> None:
        self._default = default

    def __getattr__(self, name: str) -> Any:
        return getattr((_current.draws and _current.draws.private) or self._default, name)


_generator_hook = torch_private.default_generator_hook(_ThreadsGenerator)
_kernels = torch_private.DrawKernels(
    lambda given: _current.draws.generator_for(given) if _current.draws else given
)
