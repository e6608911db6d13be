"""Gives an exception its class back after it has passed through XLA as a message."""

import collections
import contextlib
import enum
import functools
import os
import threading
import types
from typing import NamedTuple, cast

import numpy as np

# Only the latest are looked up. The others were raised under `jit`, where JAX reports them itself.
_MOST_REMEMBERED = 32
_PLAIN = (int, float, complex, str, bytes, type, enum.Enum, os.PathLike, np.number, np.bool_)


class _Remains(NamedTuple):
    """An exception without its traceback and its tensors, which would keep XLA's buffers alive."""

    kind: type
    args: tuple[object, ...] | None
    attributes: dict[str, object]


_remembered: collections.OrderedDict[str, _Remains] = collections.OrderedDict()
_lock = threading.RLock()


def _is_plain(value: object, depth: int = 4) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if isinstance(value, tuple | list | set | frozenset):
        return depth > 0 and all(_is_plain(member, depth - 1) for member in value)
    return value is None or isinstance(value, _PLAIN)


def remember(message: str, error: BaseException) -> None:
    """Note the error that `message` describes. Any thread may call this."""
    if not isinstance(error, Exception):
        return
    kind = type(error)
    slots = [
        name  # Such as the `errno` of an `OSError`.
        for base in kind.__mro__[:-2]
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    held = {name: getattr(error, name, None) for name in slots} | vars(error)
    attributes = {name: value for name, value in held.items() if _is_plain(value)}
    remains = _Remains(kind, error.args if _is_plain(error.args) else None, attributes)
    with _lock:
        _remembered[message] = remains
        _remembered.move_to_end(message)
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.popitem(last=False)


def restored(carrier: type[Exception], text: str) -> Exception:
    """`carrier(text)`, and also an instance of the class of the error that `text` describes."""
    with _lock:
        messages = [message for message in reversed(_remembered) if message in text]
        remains = _remembered[max(messages, key=len)] if messages else None
    if remains is None or issubclass(carrier, remains.kind):
        return carrier(text)
    try:
        error = _instance(_both(remains.kind, cast(type, carrier)), text)
    except Exception:  # A class may forbid subclasses, or keep its state in C.
        return carrier(text)
    vars(error)["_text"] = text
    attributes = {"args": (text,) if remains.args is None else remains.args, **remains.attributes}
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):  # It is read-only.
            object.__setattr__(error, name, value)
    return error


def _instance(kind: type[Exception], text: str) -> Exception:
    """An instance made by Python's own constructor, since the class's may want any arguments."""
    base = kind
    while base.__module__ != "builtins":
        base = base.__base__  # type: ignore[assignment]
    return base.__new__(kind, text)


@functools.lru_cache(_MOST_REMEMBERED)
def _both(kind: type, carrier: type) -> type[Exception]:
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: self._text,
        "__repr__": lambda self: f"{kind.__name__}({self._text!r})",
        # Pickle finds a class by its name, which this one does not own.
        "__reduce__": lambda self: (carrier, (self._text,)),
    }
    bases = (kind,) if issubclass(kind, carrier) else (kind, carrier)
    return types.new_class(kind.__name__, bases, exec_body=lambda space: space.update(members))
