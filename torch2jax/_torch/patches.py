"""Process-wide changes to torch, each made when a call first needs it.

Other threads meet a patch too. So a hook acts only for the thread that asked for it, and a plain
setting is one that changes speed, not results.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from operator import getitem, setitem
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


def item(table: dict[Any, Any], key: object, replace: Callable[[Any], object]) -> Change:
    read, write = (functools.partial(access, table, key) for access in (getitem, setitem))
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


class Hooks:
    """What one call asks of the hooks, and what they have seen it do."""

    runs_compiled_code_eagerly = refuses_reentrant_checkpoint = met_compiled_code = False
    before_compiled_code: Callable[[], None] | None = None  # Called where such code runs compiled.
    detached_gradients = 0  # How many gradients it took without `create_graph`.

    def install(self, undo: Undo, is_eager: bool, differentiates: bool) -> None:
        self.runs_compiled_code_eagerly = is_eager
        self.refuses_reentrant_checkpoint = differentiates
        if _pending and (len(_pending) > 1 or _COMPILER in sys.modules):
            protected(_PATCHING, lambda _: _patch_for_good())
        undo.append(vars(_thread).clear)
        _thread.hooks = self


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
            torch_private.count_as_compiled()
            return None
        if compiler and hooks and hooks.before_compiled_code:
            hooks.before_compiled_code()
        return original(compiler)

    return choose_compiler


def _on_compile(original: Callable[..., None]) -> Callable[..., None]:
    # The function may itself be the first in this process to use the compiler.
    @functools.wraps(original)
    def initialize(*args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        if _thread.hooks and _pending:
            importlib.import_module(_COMPILER)
            protected(_PATCHING, lambda _: _patch_for_good())

    return initialize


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


def _on_backward(original: Callable[..., object]) -> Callable[..., object]:
    # A result that is made from such a gradient has no graph, and would pass for a constant.
    @functools.wraps(original)
    def run_backward(*args: object, **kwargs: object) -> object:
        if _thread.hooks and not args[3]:
            _thread.hooks.detached_gradients += 1
        return original(*args, **kwargs)

    return run_backward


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


# Most calls need these, and they do nothing on other threads. So they are made once, and stay.
_COMPILER = torch_private.COMPILED_CODE_ENTRY[0]
_PATCHING = (threading.Lock(),)
_pending = {
    change: None
    for change in (
        _compiler_attribute(*torch_private.COMPILED_CODE_ENTRY),
        attribute(torch_private.INDUCTOR_BACKEND, "__init__", _on_compile),
        attribute(torch.utils.checkpoint, "check_backward_validity", _on_reentrant_checkpoint),
        attribute(torch.autograd, torch_private.BACKWARD_ENTRY, _on_backward),
        attribute(Dirichlet, "rsample", _on_dirichlet),
    )
}


def _patch_for_good() -> None:
    for change in list(_pending):
        if (found := change.read()) is not None:
            change.write(change.replace(found))
            del _pending[change]


def _on_fast_path(original: Callable[[], bool]) -> Callable[[], bool]:
    def is_enabled() -> bool:
        return not _attention.is_slow and original()

    is_enabled.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return is_enabled


class _Attention(threading.local):
    is_slow = False


_attention = _Attention()
_FAST_PATH = Patch(attribute(torch.backends.mha, "get_fastpath_enabled", _on_fast_path))


def without_attention_fast_path(action: Callable[[], T]) -> T:
    """Taken when no weight requires grad, attention's fast path zeroes padded rows.

    A module's value would then depend on whether it is being differentiated. Torch's own switch
    for it is process-wide, and would change the results of other threads.
    """

    def body(undo: Undo) -> T:
        undo.append(vars(_attention).clear)
        _attention.is_slow = True
        _FAST_PATH.hold(undo)
        return action()

    return protected((), body)


# cuDNN's recurrent layers have one derivative, and that in train mode only.
NO_CUDNN = Patch(attribute(torch.backends.cudnn, "enabled", lambda _: False))
# Nobody who calls `jax.jacrev` can act on the warning that an operator has no batching rule.
NO_VMAP_WARNING = Patch(Change(lambda: True, torch_private.warn_of_slow_vmap, lambda _: False))
