"""Errors, warnings and their wording."""

import os
import re
import traceback
import types

import torch

from torch2jax import _exception_classes

_PACKAGE = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The files that only pass a call on. A deep model has three such frames for each of its own.
_DISPATCH = ("_", "autograd/", "nn/modules/container.py", "nn/modules/module.py", "overrides.py")
_HIDDEN = (_PACKAGE, _TORCH + "utils/_", *(_TORCH + prefix for prefix in _DISPATCH))
_MOST_CAUSES, _MOST_LINES, _MOST_CHARACTERS = 3, 24, 2000

NESTED_CALL = (
    "a wrapped torch function cannot run JAX computations or other wrapped functions, because XLA "
    "may deadlock. Call the plain torch function instead, or move the JAX part outside."
)


class FallbackWarning(UserWarning):
    """`torch.func.vjp` cannot differentiate a function, so `torch.autograd.grad` does.

    The gradients are the same. Pass `use_torch_vjp=False` to choose that route and silence this.
    """


class BridgeError(RuntimeError):
    """A fault that the bridge found. Its message is complete and needs no traceback."""


class OutgrownError(BridgeError):
    """A result that needs more room than it was traced with, and that a new trace would fit."""


class ImpureFunction(BridgeError):
    """It keeps state that nobody declared, or what it reads has changed. No retry would help."""


class StrategyCannotWork(BridgeError):
    """This way to run the function would give a wrong answer, and a plainer one must be tried."""


class TryAgain(BridgeError):
    """The attempt has learnt what it needed from the start. Its strategy is not at fault."""


class WriteRefused(TryAgain):
    """Torch has refused a write to read-only memory, even if the function caught that error."""


def summary(error: BaseException, width: int = 160) -> str:
    """The error's type and first line."""
    line = next(iter(str(error).strip().splitlines()), "")
    if len(line) > width:
        line = line[: width - 3] + "..."
    return line if isinstance(error, BridgeError) else f"{type(error).__name__}: {line}"


def describe(name: str, error: BaseException) -> str:
    """Everything about an error that must survive XLA, which carries only a message.

    The message also serves to find the error's class again: see `_exception_classes`.
    """
    message = f"{name}: {error}" if isinstance(error, BridgeError) else _report(name, error)
    _exception_classes.remember(message, error)
    return message


def _report(name: str, error: BaseException) -> str:
    """The cause, what to do about it, and the user's frames, each once."""
    opening = "\n".join([f"{name}: torch raised {_headline(error)}", *_remedies(error)])
    text = "\n\n".join([opening, *_frames_and_causes(error)])
    return text.encode(errors="backslashreplace").decode()


def _headline(error: BaseException) -> str:
    """The class, message and notes, without the middle of a long message, such as a tensor's."""
    lines = str(error).splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 4] = ["..."]
    text = "\n".join(lines)
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]} ... {text[-_MOST_CHARACTERS // 4 :]}"
    return "\n".join([f"{type(error).__name__}: {text}", *getattr(error, "__notes__", ())])


def _frames_and_causes(error: BaseException) -> list[str]:
    """Paragraphs that say where `error` was raised, and what led to it."""
    paragraphs = [_frames(error)]
    for _ in range(_MOST_CAUSES):
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if cause is None:
            break
        verb = "It was caused by" if error.__cause__ else "It was raised while handling"
        paragraphs += [f"{verb} {_headline(cause)}", _frames(cause)]
        error = cause
    return [paragraph for paragraph in paragraphs if paragraph]


def _frames(error: BaseException) -> str:
    """Also takes the hidden frames out of `error`, which Python may print as another's cause."""
    shown, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_HIDDEN):
            shown.append(entry)
        entry = entry.tb_next
    for kept in reversed(shown):
        entry = types.TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    error.__traceback__ = entry
    lines = traceback.format_tb(entry)
    return "".join(["Traceback (most recent call last):\n", *lines]).rstrip() if lines else ""


def _remedies(error: BaseException) -> list[str]:
    text = str(error)
    if "no_execution" in text:
        return [f"Remedy: {NESTED_CALL}"]
    if (
        re.search("(CUDA|cuda).*(out of memory|OUT_OF_MEMORY)|STATUS_ALLOC_FAILED", text)
        or type(error).__name__ == "OutOfMemoryError"
    ):
        return [
            "Remedy: JAX takes 75% of the GPU at start-up. Set XLA_PYTHON_CLIENT_PREALLOCATE=false "
            "or a lower XLA_PYTHON_CLIENT_MEM_FRACTION; under vmap, pass chunk_size=."
        ]
    if re.search("of (the )?distribution (?s:.*) but found invalid values", text):
        return [
            "Remedy: torch.distributions checks its values, and a NaN fails. To get NaN instead, "
            "as a sampler or an optimizer expects, pass validate_args=False to the distribution, "
            "or call torch.distributions.Distribution.set_default_validate_args(False)."
        ]
    if re.search(r"\b[Dd]ouble\b(?! (back|check))", text) and "float" in text.lower():
        return ["Remedy: if torch holds float64 values, enable jax_enable_x64 or call .float()."]
    return []
