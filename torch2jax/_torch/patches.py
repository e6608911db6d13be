"""Process-wide changes to torch, each in place only while some call needs it.

Other threads meet a patch too. So a hook acts only for the thread that asked for it, and a plain
setting is one that changes speed, not results.
"""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch.autograd.function import FunctionCtx
from torch.distributions import Dirichlet

from torch2jax._torch import torch_private
from torch2jax._torch.thread_state import Undo, protected

T = TypeVar("T")


class Change(NamedTuple):
    """`write(replace(read()))` makes the change, unless `read` gives None."""

    read: Callable[[], object]
    write: Callable[[Any], object]
    replace: Callable[[Any], object]


def attribute(owner: object, name: str, replace: Callable[[Any], object]) -> Change:
    read, write = (functools.partial(access, owner, name) for access in (getattr, setattr))
    return Change(read, write, replace)


class Patch:
    """Changes made when the first call holds them, and taken back when the last lets go."""

    def __init__(self, *changes: Change) -> None:
        self._changes = changes
        self._locks = (threading.Lock(),)
        self._holders: set[object] = set()
        self._originals: dict[Change, object] = {}
        self._made: set[Change] = set()

    def hold(self, undo: Undo) -> None:
        holder = object()
        undo.append(functools.partial(protected, self._locks, lambda _: self._remove(holder)))
        protected(self._locks, lambda _: self._add(holder))

    def during(self, action: Callable[[], T]) -> T:
        def body(undo: Undo) -> T:
            self.hold(undo)
            return action()

        return protected((), body)

    def _add(self, holder: object) -> None:
        self._holders.add(holder)
        for change in self._changes:
            if change not in self._made and (found := change.read()) is not None:
                change.write(change.replace(self._originals.setdefault(change, found)))
                self._made.add(change)

    def _remove(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            self._made.clear()
            for change, original in self._originals.items():
                change.write(original)
            self._originals.clear()


@dataclasses.dataclass
class Hooks:
    """What one call asks of the hooks, and what they have seen it do."""

    runs_compiled_code_eagerly: bool = False
    refuses_reentrant_checkpoint: bool = False
    met_compiled_code: bool = False
    thread_handovers: int = 0

    def install(self, undo: Undo) -> None:
        undo.append(vars(_thread).clear)
        _thread.hooks = self
        _HOOKS.hold(undo)


class _Thread(threading.local):
    hooks: Hooks | None = None


_thread = _Thread()


def _on_compiled_code(original: Callable[[object], object]) -> Callable[[object], object]:
    # Compiled code that first runs under torch.func stays uncompiled for good, so the compiler is
    # kept out of such a run. The call then learns to use torch.autograd.grad.
    def choose_compiler(compiler: object) -> object:
        hooks = _thread.hooks
        if compiler and hooks and hooks.runs_compiled_code_eagerly:
            hooks.met_compiled_code = True
            return None
        return original(compiler)

    return choose_compiler


def _on_reentrant_checkpoint(original: Callable[[object], None]) -> Callable[[object], None]:
    # When none of its arguments needs a gradient, torch drops the weights' with a mere warning.
    def check(inputs: object) -> None:
        if _thread.hooks and _thread.hooks.refuses_reentrant_checkpoint:
            raise RuntimeError(
                "torch.utils.checkpoint cannot be differentiated here with use_reentrant=True. "
                "Pass use_reentrant=False."
            )
        original(inputs)

    return check


def _on_handover(original: Callable[[object], bool]) -> Callable[[object], bool]:
    # torch.func.vjp does not see what other threads compute, and gives that part a zero gradient.
    # Threads, pools, futures, queues and events all enter a Condition to hand work over.
    def enter(condition: object) -> bool:
        if _thread.hooks:
            _thread.hooks.thread_handovers += 1
        return original(condition)

    return enter


class _DirichletDraw(torch.autograd.Function):
    """Gives a draw its gradient. Torch's own is old-style, so Beta and Dirichlet would loop."""

    generate_vmap_rule = True

    @staticmethod
    def forward(draw: torch.Tensor, concentration: torch.Tensor) -> torch.Tensor:
        return draw.clone()

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[torch.Tensor, ...], output: object) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: FunctionCtx, cotangent: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, torch_private.dirichlet_backward(ctx, cotangent)


def _on_dirichlet(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def rsample(self: Dirichlet, sample_shape: Sequence[int] = ()) -> torch.Tensor:
        if not _thread.hooks:
            return original(self, sample_shape)
        concentration = self.concentration.expand(*sample_shape, *self.concentration.shape)
        draw = torch_private.draw_dirichlet(concentration.detach())
        return _DirichletDraw.apply(draw, concentration)

    return rsample


def _compiler_attribute(module: str, name: str) -> Change:
    """The compiler takes seconds to import, so it is patched only once something has done that."""
    return Change(
        lambda: getattr(sys.modules.get(module), name, None),
        lambda value: setattr(sys.modules[module], name, value),
        _on_compiled_code,
    )


_HOOKS = Patch(
    _compiler_attribute(*torch_private.COMPILED_CODE_ENTRY),
    attribute(torch.utils.checkpoint, "check_backward_validity", _on_reentrant_checkpoint),
    attribute(threading.Condition, "__enter__", _on_handover),
    attribute(Dirichlet, "rsample", _on_dirichlet),
)

# Taken when no weight requires grad, attention's fast path zeroes padded rows. A module's value
# would then depend on whether it is being differentiated.
NO_ATTENTION_FAST_PATH = Patch(
    Change(
        torch.backends.mha.get_fastpath_enabled,
        torch.backends.mha.set_fastpath_enabled,
        lambda _: False,
    )
)
# cuDNN's recurrent layers have one derivative, and that in train mode only.
NO_CUDNN = Patch(attribute(torch.backends.cudnn, "enabled", lambda _: False))
# Nobody who calls `jax.jacrev` can act on the warning that an operator has no batching rule.
NO_VMAP_WARNING = Patch(Change(lambda: True, torch_private.warn_of_slow_vmap, lambda _: False))
