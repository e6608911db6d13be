"""Errors, warnings and their wording."""

import os
import re
import traceback

from torch2jax import _exception_classes

_PACKAGE = os.path.dirname(__file__) + os.sep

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
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
    lines = [f"{name}: torch raised {type(error).__name__}: {error}", *_remedies(error)]
    text = "\n".join([*lines, "", "".join(report.format())]).rstrip()
    return text.encode(errors="backslashreplace").decode()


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
    if re.search(r"\b[Dd]ouble\b(?! (back|check))", text) and "float" in text.lower():
        return ["Remedy: if torch holds float64 values, enable jax_enable_x64 or call .float()."]
    return []
