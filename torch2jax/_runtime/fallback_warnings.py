"""Says, once for each function, that it has left the fast way for good or has met a trap."""

import contextlib
import inspect
import os
import traceback
import warnings
import weakref

import torch

from torch2jax import _errors
from torch2jax._programs.program import RootFunction

Line = tuple[str, int]

_NOT_THE_USERS = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, _errors, os))
_said: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()

NO_GRAPH = (
    "its derivative is zero, because none of its results has an autograd graph. That happens under "
    "torch.no_grad, after .detach(), and in code that autograd cannot see, such as an AOTInductor "
    "package or a kernel that takes raw pointers. Give such code a backward with "
    "torch.autograd.Function, or call the eager model. If the results are meant as constants, "
    "apply jax.lax.stop_gradient to them."
)
WHOLE_BATCH = (
    "{} is sharded, but every device gathers it and computes the whole result, since the function "
    "may mix its rows. If the rows are independent, pass out_specs= when wrapping it, or call it "
    "under jax.vmap or jax.shard_map. If it does need them all, replicate the argument first with "
    "jax.sharding.reshard or jax.lax.with_sharding_constraint."
)


def warn_once(function: RootFunction, message: str, *details: object) -> None:
    """`details` fill the message's blanks. It is said once, whatever they are."""
    if function.source is None or message in _said_of(function):
        return
    _said_of(function).add(message)
    text = f"{function.name}: {message.format(*details)}"
    warnings.warn_explicit(text, UserWarning, *_first_line(function.source))


def _said_of(function: RootFunction) -> set[str]:
    with contextlib.suppress(TypeError):  # Not every callable takes a weak reference.
        return _said.setdefault(function.source, set())
    return _said.setdefault(function, set())


def users_line(error: BaseException) -> Line | None:
    """The innermost line of the error's traceback outside torch, Python and this package.

    One in an installed library counts only if there is no other.
    """
    lines = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    users = [line for line in reversed(lines) if _is_users(line[0])]
    return min(users, key=lambda line: "-packages" in line[0], default=None)


def _is_users(filename: str) -> bool:
    *packages, python = _NOT_THE_USERS
    in_python = filename.startswith(python) and "-packages" not in filename
    return not (in_python or filename.startswith(tuple(packages)))


def warn(
    function: RootFunction,
    why_autograd: str,
    why_loop: str,
    line: Line | None,
    has_custom_backward: bool,
) -> None:
    """Either reason may be empty."""
    # An old-style function has both fallbacks for one reason, and one warning tells of it.
    is_old_style = "setup_context" in why_autograd + why_loop
    # That warning's own advice is `use_torch_vjp=False`.
    was_silenced = not function.options.use_torch_vjp and (is_old_style or has_custom_backward)
    if was_silenced or not (why_autograd or why_loop) or function.source is None:
        return
    said = _said_of(function)
    news = {kind for kind, why in (("autograd", why_autograd), ("loop", why_loop)) if why} - said
    said |= news | ({"autograd", "loop"} if is_old_style else set())
    if not news:
        return
    filename, number = line or _first_line(function.source)
    sentences = []
    if "autograd" in news:
        sentences.append(
            "torch.func.vjp failed, so its gradients come from torch.autograd.grad. They are the "
            "same gradients; pass use_torch_vjp=False to silence this."
        )
    if "loop" in news:
        sentences.append(
            "jax.vmap loops over its rows, which can be 50 times slower than one call of "
            'torch.vmap. The result is the same; pass vmap_method="sequential" to silence this.'
        )
    elif is_old_style:
        sentences[0] += " Under jax.vmap it loops over its rows."
    reason = why_loop if "loop" in news else why_autograd
    message = "\n".join([*sentences, f"({reason}, at {filename}:{number})"])
    warnings.warn_explicit(f"{function.name}: {message}", _errors.FallbackWarning, filename, number)


def _first_line(source: object) -> Line:
    code = getattr(inspect.unwrap(getattr(source, "forward", source)), "__code__", None)  # type: ignore[arg-type]
    return (code.co_filename, code.co_firstlineno) if code else ("<torch>", 0)
