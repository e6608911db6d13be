"""Random draws: noticing them, and taking them from a JAX key."""

import functools
import threading
import types
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np
import torch

from torch2jax._errors import StrategyCannotWork
from torch2jax._torch import global_generators, patches, philox, seeding, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.global_generators import AliasInquiry
from torch2jax._torch.refused_draws import (
    DrawByAlias,
    DrawUnderVmap,
    KeyNeeded,
    RefusedDraw,
    SharedDraw,
)
from torch2jax._torch.seeding import Stream
from torch2jax._torch.tensors import unwrap
from torch2jax._torch.thread_state import Undo
from torch2jax._torch.torch_private import RandomCall
from torch2jax._torch.user_generators import KnownGenerators, UserGenerators

T = TypeVar("T")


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
DROPOUTS = "dropout", "dropout_", "alpha_dropout", "alpha_dropout_"

# For a draw, by its position, operator and shapes: the strides of each of its tensors.
DrawLayouts = dict[tuple[object, ...], dict[str, tuple[int, ...]]]


class RngState(NamedTuple):
    """The generators' states where a forward ended."""

    on_cpu: Stream
    on_device: torch.Tensor | None
    # If the forward ran under vmap, its rows had generators of their own.
    refusal: type[RefusedDraw] | None
    stand_ins: tuple[int | None, global_generators.StandIns]  # For NumPy's and Python's.


class Rows(Protocol):
    def generator_method(self, name: str) -> Callable[..., object]: ...

    def refuse(self, reason: str) -> NoReturn: ...


class Draws:
    """Follows this thread's use of the default generators, for one attempt.

    A CPU draw is intercepted, on this thread alone, and with a key comes from `stream`: seeding the
    global generator would race with other threads. Fused CUDA operators take no generator, so there
    the device's own is seeded and put back.
    """

    stream: Stream | None = None
    # Sees each draw first, and makes it unless it returns `NotImplemented`.
    interceptor: Callable[[RandomCall], object] | None = None
    rows: Rows | None = None  # Set while the function runs under vmap, with a draw for each row.
    _count = 0
    _last_given: torch.Generator | None = None
    _watch: global_generators.PrivateGenerators | None = None
    _memories: tuple[bytes, bytes] | None = None  # Of the global generators, to see them move.
    _unexplained_moves = 0
    _for_rows = False

    def __init__(
        self,
        device: Device,
        known: KnownGenerators,
        seeded: bool,
        refusal: type[RefusedDraw] | None = None,
        may_retry: bool = True,
    ) -> None:
        """With a `refusal`, a draw raises that. Without `may_retry`, this is the only attempt."""
        self.refusal, self._seeded, self._known = refusal, seeded, known
        self._may_retry, self._user_generators = may_retry, UserGenerators(known, may_retry)
        self._on_device, self._torch_device = device.generator, device.torch_device
        self._offset = self._on_device.get_offset() if self._on_device else 0

    def install(self, undo: Undo, for_rows: bool = False, first_run: bool = False) -> None:
        undo.append(vars(_thread).clear)
        _thread.draws = self
        if self._on_device and (self._seeded or self.refusal):
            undo.append(functools.partial(self._put_back, self._on_device.get_state()))
            # cuDNN's recurrent layers keep a dropout state of their own, and take a new one from
            # the generator only after that was set. Otherwise their draws would go unnoticed.
            self._on_device.set_offset(self._offset)
        if self._seeded or for_rows:
            _THREADS_OWN_GENERATOR.hold(undo)
        self._user_generators.install(undo, not (self._seeded or self.refusal))
        self._for_rows = for_rows
        # Watching NumPy and Python takes some microseconds, which a warm gradient step without a
        # key cannot spare. It only looks whether they moved, and if so runs again with a watch.
        can_look_later = self._may_retry and not (first_run or self._known.needs_watch)
        if self._seeded or for_rows or self.refusal is SharedDraw or not can_look_later:
            self._watch = global_generators.PrivateGenerators(self._on_global_generator)
            undo.append(functools.partial(setattr, self, "_watch", None))  # It refers to `self`.
            self._watch.install(undo)
        _kernels.switch(True)

    def before_user_code(self) -> None:
        """A forward, or a backward that the user wrote, is about to run."""
        if self._memories is None:
            self._memories = global_generators.memories()
            if self._watch:
                self._unexplained_moves = global_generators.unexplained_moves()

    def alias_may_have_drawn(self) -> bool:
        """Whether any thread has moved NumPy's or Python's generator past this attempt's watch."""
        if self._memories is None or self._memories == global_generators.memories():
            return False
        self._known.needs_watch = True
        return not self._watch or self._unexplained_moves != global_generators.unexplained_moves()

    def rule_out_aliases(self, inquiry: AliasInquiry, results: Iterable[torch.Tensor]) -> None:
        """Raise if an alias has drawn these `results`, or if another attempt must tell."""
        known, needs_key = self._known, self._seeded or self.refusal not in (None, DrawUnderVmap)
        if not (self._may_retry and (needs_key or self._for_rows)):
            return
        if self.alias_may_have_drawn():
            if known.unquestioned_moves > 0 and self._watch:
                known.unquestioned_moves -= 1
                return
            if inquiry.finds_alias(list(results)):
                if needs_key:
                    raise DrawByAlias
                raise StrategyCannotWork("draws from NumPy's or Python's generator by an alias")
        if inquiry.attempts:
            known.inquiries += 1
            known.unquestioned_moves = 16**known.inquiries

    def _on_global_generator(self, draws: bool) -> None:
        """The function is about to draw from NumPy's or Python's generator, or use its state."""
        if self.rows:
            self.rows.refuse("uses the global generator of NumPy or of Python's random module")
        if draws or self.refusal is KeyNeeded:
            self.note_draw(None)

    @property
    def count(self) -> int:
        """Rises when the function draws. Draws on the device that follow each other count once."""
        return self._count + (self._on_device is not None and self._device_drew)

    @property
    def happened(self) -> bool:
        return self.count > 0

    @property
    def _device_drew(self) -> bool:
        return self._on_device is not None and self._on_device.get_offset() != self._offset

    def verify(self) -> None:
        """Refuse the draws that could not be stopped when they were made."""
        self.ask_for_retry()
        if self._on_device and self.refusal and self._device_drew:
            raise self.refusal

    def ask_for_retry(self) -> None:
        """Raise if the attempt lacked something. The user's code may have caught that signal, or
        turned it into another error, so this is asked however the attempt ends."""
        self._user_generators.ask_for_retry()
        if self.refusal is KeyNeeded and self.happened:
            raise KeyNeeded

    def _settle_device(self) -> None:
        self.verify()
        if self._on_device:
            self._count += self._device_drew
            self._offset = self._on_device.get_offset()

    def enter_vmap(self) -> None:
        """From here on only `rows` may draw, until a forward begins outside vmap."""
        self._settle_device()
        self.refusal = self.refusal or DrawUnderVmap

    def leave_vmap(self) -> None:
        self._settle_device()
        if self.refusal is DrawUnderVmap:
            self.refusal = None

    def on_device(self, action: Callable[[], T]) -> T:
        """Let the rows use the device's generator."""
        assert self._on_device is not None
        self.verify()
        before, result = self._offset, action()
        if self._seeded:
            # Advance the CUDA generator after every draw. If the user's code restores an earlier
            # state, as `fork_rng` does, the offset then differs from `self._offset`, and `verify`
            # raises.
            self._on_device.set_offset(before + 4)
        self._count += 1
        self._offset = self._on_device.get_offset()
        return result

    def seed(self, words: list[int]) -> None:
        seed = seeding.seed_of(words)
        self._settle_device()
        self.stream = Stream(np.array([seed], np.uint64))
        if self._watch:
            self._watch.seed(seed)
        if self._on_device:
            # `torch.manual_seed` cannot reach the rows' generators. It resets the device's offset
            # to 0, so under vmap the offset starts at 4, and `verify` notices the reset.
            self._offset = 4 if self.refusal is DrawUnderVmap else 0
            self._on_device.manual_seed(seed).set_offset(self._offset)

    def snapshot(self) -> RngState | None:
        if self._on_device or self._watch:
            self.verify()  # Now, and not after the many backward passes that may follow.
        if self.stream is None:
            return None
        on_device = self._on_device.get_state() if self._on_device else None
        stand_ins = self._watch.snapshot() if self._watch else (None, {})
        return RngState(self.stream.select([0]), on_device, self.refusal, stand_ins)

    def resume(self, snapshot: RngState) -> None:
        """Go on from where a forward ended, however often and late its backward runs."""
        self._settle_device()
        self.refusal, on_device = self.refusal or snapshot.refusal, snapshot.on_device
        self.stream = snapshot.on_cpu.select([0])
        if self._watch:
            self._watch.seed(*snapshot.stand_ins)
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
        # Inside a `torch.vmap`, a call without a derivative has the contiguous mask too.
        masked = _thread.dropout_input if call.name == "bernoulli" else None
        if masked is not None and not (self.rows or torch_private.is_inside(torch_private.VMAP)):
            return torch.empty_like(masked).bernoulli_(call.arguments["p"])
        if not (call.composite or self.rows):
            result = self._draw_by_counter(call)
            if result is not None:
                return result
        interceptor, self.interceptor = self.interceptor, None  # It draws too.
        try:
            return interceptor(call) if interceptor else NotImplemented
        finally:
            self.interceptor = interceptor

    def _draw_by_counter(self, call: RandomCall) -> torch.Tensor | None:
        # In a `torch.vmap` of the user's own, torch's rules decide which rows share a draw.
        if self.stream is None or torch_private.is_inside(torch_private.VMAP):
            return None
        first = next((x for x in call.arguments.values() if isinstance(x, torch.Tensor)), None)
        if first is None or not self.is_on_cpu(first):
            return None
        given = call.arguments.get("generator")
        if self._has_just_given(given) or not self.note_draw(given):
            return None
        values = philox.draw(call, self.stream, _as_one_row)
        if values is None:
            return None
        if not call.written:
            first = first.new_empty(values.shape[1:], dtype=philox.result_dtype(call))
        return first.copy_(values[0])

    def is_on_cpu(self, tensor: torch.Tensor) -> bool:
        device = tensor.device
        return device.type == "cpu" and not (self._on_device and device == self._torch_device)

    def note_draw(self, given: torch.Generator | None) -> bool:
        """Count or refuse a use of the generator `given`, unless it makes constants."""
        if given is not None and self._user_generators.was_seeded_in_call(given):
            if self.refusal is DrawUnderVmap:
                # The rows share a draw if the call seeded it, and do not if the caller did.
                raise StrategyCannotWork("draws from a torch.Generator that was just seeded")
            return False
        self._count += 1
        if self.refusal and not self.rows:
            raise self.refusal
        return True

    def generator_for(self, given: torch.Generator | None) -> torch.Generator | None:
        """The generator that torch's kernel draws from, when the user's code gave it `given`."""
        if not self.note_draw(given) or self.stream is None:
            return given
        if given is not None and given.device.type != "cpu":
            return None  # The device's own generator holds the seed.
        if not self._has_just_given(given):
            (self._last_given,) = self.stream.next_generators()
        return self._last_given

    def _has_just_given(self, generator: torch.Generator | None) -> bool:
        """Under a transform an operator may come here again, with the generator that it got."""
        if generator is None or self._last_given is None:
            return False
        return torch_private.identity(generator) == torch_private.identity(self._last_given)


def _as_one_row(tensor: torch.Tensor) -> torch.Tensor:
    with torch_private.plain_draws():
        return unwrap(tensor).detach().unsqueeze(0).clone(memory_format=torch.contiguous_format)


class _Thread(threading.local):
    draws: Draws | None = None
    dropout_input: torch.Tensor | None = None  # See `with_plain_layout`.


_thread = _Thread()


def current() -> Draws:
    assert _thread.draws is not None
    return _thread.draws


def before_user_code() -> None:
    if _thread.draws:
        _thread.draws.before_user_code()


def with_plain_layout(dropout: Callable[..., T]) -> Callable[..., T]:
    """Plain dropout lays its mask out like its input. `torch.func` has a copy of it whose mask is
    contiguous, with which a seed would drop other elements under `grad` than outside it."""

    def run(tensor: torch.Tensor, *args: object, **kwargs: object) -> T:
        # Under `torch.vmap` it is that copy on either side, and its rules must make the mask.
        _thread.dropout_input = None if torch_private.is_inside(torch_private.VMAP) else tensor
        try:
            return dropout(tensor, *args, **kwargs)
        finally:
            _thread.dropout_input = None

    return run


class _ThreadsGenerator:
    """Lets `checkpoint`, `fork_rng` and `manual_seed` act on the generator that a call uses."""

    def __init__(self, default: torch.Generator) -> None:
        self._default = default

    def __getattr__(self, name: str) -> object:
        if _thread.draws and _thread.draws.rows:
            return _thread.draws.rows.generator_method(name)
        if name == "initial_seed" and _thread.draws and _thread.draws.refusal is KeyNeeded:
            _thread.draws.note_draw(None)  # To ask for the seed is to use the key.
        return getattr((_thread.draws and _thread.draws.stream) or self._default, name)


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
    (*FILLED_BY, "rrelu", "rrelu_"),
    lambda call: _thread.draws.intercept(call) if _thread.draws else NotImplemented,
    lambda given: _thread.draws.generator_for(given) if _thread.draws else given,
)
# A context for operators that already have the right generator.
unwatched = _kernels.hidden
