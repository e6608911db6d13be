"""Random draws: noticing them, and taking them from a JAX key."""

import functools
import hashlib
import threading
import types
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import torch

from torch2jax._errors import BridgeError
from torch2jax._torch import patches, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.thread_state import Undo
from torch2jax._torch.torch_private import RandomCall
from torch2jax._torch.transform_watch import StrategyCannotWork

T = TypeVar("T")

DIFFERENTIATED = (
    "draws random numbers, so its derivative would not see the same draw. "
    "Pass rng=key, or call .eval() on the module before wrapping it."
)
SHARED = (
    "draws random numbers where the rows of a vmap would share one draw, or the devices of a mesh "
    "would disagree on it. Pass rng=key, or leave out output_shapes, which hides the draws."
)
UNDER_VMAP = "draws random numbers in a backward pass, or in a way that vmap cannot follow"
KEY_UNREAD = "draws random numbers, which it had not done while it was traced"

# Torch makes each of these from an empty tensor and an operator that fills it.
FILLED_BY = {
    "rand": "uniform_",
    "rand_like": "uniform_",
    "randn": "normal_",
    "randn_like": "normal_",
    "normal": "normal_",
    "randint": "random_",
    "randint_like": "random_",
    "bernoulli": "bernoulli_",
    "randperm": "randperm",
}
_DROPOUTS = "dropout", "dropout_", "alpha_dropout", "alpha_dropout_"

# For a draw, by its position, operator and shapes: the strides of each of its tensors.
Layouts = dict[tuple[object, ...], dict[str, tuple[int, ...]]]


class Snapshot(NamedTuple):
    """The generators' states where a forward ended."""

    on_cpu: torch.Tensor
    on_device: torch.Tensor | None
    refusal: str | None  # If the forward ran under vmap, its rows had generators of their own.


class Rows(Protocol):
    def generator_method(self, name: str) -> Callable[..., object]: ...


def seed_of(words: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest(), "little")


class Draws:
    """Follows this thread's use of torch's default generators, for one attempt.

    A CPU draw is intercepted, on this thread alone, and may be given a private generator: seeding
    the global one would race with other threads. Fused CUDA operators take no generator, so there
    the device's own is seeded and put back.
    """

    private: torch.Generator | None = None
    # Sees each draw first, and makes it unless it returns `NotImplemented`.
    interceptor: Callable[[RandomCall], object] | None = None
    rows: Rows | None = None  # Set while the function runs under vmap, with a draw for each row.

    def __init__(self, device: Device, *, seeded: bool, refusal: str | None = None) -> None:
        """With a `refusal`, a draw is an error with that message."""
        self.refusal, self._seeded = refusal, seeded
        self._count = 0
        self._dropout_input: torch.Tensor | None = None
        self._fresh: dict[int, bool] = {}
        self._on_device = device.generator
        self._offset = self._on_device.get_offset() if self._on_device else 0

    def install(self, undo: Undo, for_rows: bool = False) -> None:
        undo.append(vars(_thread).clear)
        _thread.draws = self
        if self._on_device and (self._seeded or self.refusal):
            undo.append(functools.partial(self._put_back, self._on_device.get_state()))
            # cuDNN's recurrent layers keep a dropout state of their own, and take a new one from
            # the generator only after that was set. Otherwise their draws would go unnoticed.
            self._on_device.set_offset(self._offset)
        if self._seeded or for_rows:
            _THREADS_OWN_GENERATOR.hold(undo)
        _kernels.switch(True)

    @property
    def happened(self) -> bool:
        return self._count > 0 or self._device_drew

    @property
    def _device_drew(self) -> bool:
        return self._on_device is not None and self._on_device.get_offset() != self._offset

    def verify(self) -> None:
        """Refuse a draw on the device, which could not be stopped when it was made."""
        if self.refusal and (self.happened if self.refusal == KEY_UNREAD else self._device_drew):
            raise BridgeError(self.refusal)

    def _settle_device(self) -> None:
        self.verify()
        if self._on_device:
            self._count += self._device_drew
            self._offset = self._on_device.get_offset()

    def enter_vmap(self) -> None:
        """From here on only `rows` may draw, until a forward begins outside vmap."""
        self._settle_device()
        self.refusal = self.refusal or UNDER_VMAP

    def leave_vmap(self) -> None:
        self._settle_device()
        if self.refusal == UNDER_VMAP:
            self.refusal = None

    def on_device(self, action: Callable[[], T]) -> T:
        """Let the rows use the device's generator."""
        assert self._on_device is not None
        self.verify()
        before, result = self._offset, action()
        if self._seeded:
            # It never rests twice at one offset, so `verify` notices a state that was put back.
            self._on_device.set_offset(before + 4)
        self._count += 1
        self._offset = self._on_device.get_offset()
        return result

    def seed(self, words: list[int]) -> None:
        seed = seed_of(words)
        self._settle_device()
        self.private = torch.Generator("cpu").manual_seed(seed)
        if self._on_device:
            # `torch.manual_seed` cannot reach the rows' generators. It shows as an offset of 0.
            self._offset = 4 if self.refusal == UNDER_VMAP else 0
            self._on_device.manual_seed(seed).set_offset(self._offset)

    def snapshot(self) -> Snapshot | None:
        self.verify()  # Now, and not after the many backward passes that may follow.
        if self.private is None:
            return None
        on_device = self._on_device.get_state() if self._on_device else None
        return Snapshot(self.private.get_state(), on_device, self.refusal)

    def resume(self, snapshot: Snapshot) -> None:
        """Go on from where a forward ended, however often and late its backward runs."""
        self._settle_device()
        on_cpu, on_device, self.refusal = *snapshot[:2], self.refusal or snapshot.refusal
        self.private = torch.Generator("cpu")
        self.private.set_state(on_cpu)
        if on_device is not None:
            self._set_device_state(on_device)

    def _put_back(self, state: torch.Tensor) -> None:
        if self._seeded or self._device_drew:
            self._set_device_state(state)

    def _set_device_state(self, state: torch.Tensor) -> None:
        assert self._on_device is not None
        self._count += self._device_drew
        self._on_device.set_state(state)
        self._offset = self._on_device.get_offset()

    def intercept(self, call: RandomCall) -> object:
        """The operator's result, or `NotImplemented` to let it run."""
        # Plain dropout lays its mask out like its input. `torch.func` has a copy of it whose mask
        # is contiguous, with which a key would drop other elements under `grad` than outside it.
        if call.composite and call.name in _DROPOUTS:
            self._dropout_input = next(iter(call.arguments.values()))
            try:
                return call.composite()
            finally:
                self._dropout_input = None
        if call.name == "bernoulli" and self._dropout_input is not None and not self.rows:
            return torch.empty_like(self._dropout_input).bernoulli_(call.arguments["p"])
        interceptor, self.interceptor = self.interceptor, None  # It draws too.
        try:
            return interceptor(call) if interceptor else NotImplemented
        finally:
            self.interceptor = interceptor

    def generator_for(self, given: torch.Generator | None) -> torch.Generator | None:
        """The generator that an operator draws from, when the user's code gave it `given`."""
        if given is not None and self._was_seeded_in_call(given):
            if self.refusal == UNDER_VMAP:
                # The rows share a draw if the call seeded it, and do not if the caller did.
                raise StrategyCannotWork("draws from a torch.Generator that was just seeded")
            return given
        self._count += 1
        if self.refusal and not self.rows:
            raise BridgeError(self.refusal)
        if self.private and given is not None and given.device.type != "cpu":
            return None  # The device's own generator holds the seed.
        return self.private or given

    def _was_seeded_in_call(self, generator: torch.Generator) -> bool:
        """A generator that the function seeds afresh each time makes constants, not draws."""
        identity = torch_private.identity(generator)
        defaults = (torch.default_generator, *torch.cuda.default_generators)
        if identity in map(torch_private.identity, defaults):
            return False
        if not self._fresh.get(identity):
            fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
            self._fresh[identity] = torch.equal(fresh.get_state(), generator.get_state())
        return self._fresh[identity]


class _Thread(threading.local):
    draws: Draws | None = None


_thread = _Thread()


def current() -> Draws:
    assert _thread.draws is not None
    return _thread.draws


class _ThreadsGenerator:
    """Lets `checkpoint`, `fork_rng` and `manual_seed` act on the generator that a call uses."""

    def __init__(self, default: torch.Generator) -> None:
        self._default = default

    def __getattr__(self, name: str) -> object:
        if _thread.draws and _thread.draws.rows:
            return _thread.draws.rows.generator_method(name)
        if name == "initial_seed" and _thread.draws and _thread.draws.refusal == KEY_UNREAD:
            _thread.draws.generator_for(None)  # To ask for the seed is to use the key.
        return getattr((_thread.draws and _thread.draws.private) or self._default, name)


class _RandomModule(types.ModuleType):
    """Shows the real generator to all but the functions of `torch.random` itself.

    They read the module's globals, which hold the stand-in. An operator would refuse that.
    """

    @property
    def default_generator(self) -> torch.Generator:
        return torch.default_generator


_GLOBALS = vars(torch.random)
_THREADS_OWN_GENERATOR = patches.Patch(
    patches.attribute(torch.random, "__class__", lambda _: _RandomModule),
    patches.Change(
        functools.partial(_GLOBALS.get, "default_generator"),
        lambda generator: _GLOBALS.update(default_generator=generator),
        _ThreadsGenerator,
    ),
)


_kernels = torch_private.DrawKernels(
    (*FILLED_BY, *_DROPOUTS, "rrelu", "rrelu_"),
    lambda call: _thread.draws.intercept(call) if _thread.draws else NotImplemented,
    lambda given: _thread.draws.generator_for(given) if _thread.draws else given,
)
# A context for operators that already have the right generator.
unwatched = _kernels.hidden
