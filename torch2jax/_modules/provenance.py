"""Follows which values a call computes from its arguments, and which from the weights."""

import contextlib
import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch2jax._dtypes import is_inexact
from torch2jax._objects import kinds
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import tensors_in

# These hand a tensor's values to Python, or to NumPy.
_EXPORTS = frozenset(
    ("item", "tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__", "__index__")
)


class Source(enum.IntFlag):
    NONE = 0
    ARGUMENTS = enum.auto()
    WEIGHTS = enum.auto()
    VIEW = enum.auto()  # It is on a weight's own memory. No operator passes this on.


class Provenance(torch.overrides.TorchFunctionMode):
    """Inside `following`, each operator passes the sources of its inputs on to its results.

    Python's own arithmetic cannot be followed. Once it has got floats from the weights, any float
    may come from those. Once it has got integers from the arguments, anything may: they index
    tables. Floats from the arguments need no such guess, since a call on other data shows them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary()
        self._used = WeakIdKeyDictionary()
        self._of_floats = self._of_everything = Source.NONE

    def mark(self, tensors: Iterable[object], sources: Source) -> None:
        for tensor in tensors_in(list(tensors)):
            memory = _memory(tensor)
            self._sources[memory] = self._sources.get(memory, Source.NONE) | sources

    def sources(self, value: object) -> Source:
        if kinds.is_a(value, torch.Tensor):
            return self._sources.get(_memory(value), Source.NONE)
        if kinds.is_a(value, float | np.floating | np.ndarray):
            return self._of_everything | self._of_floats
        return Source.NONE if kinds.is_a(value, bool | str) else self._of_everything

    def was_used(self, value: object) -> bool:
        """Whether an operator has taken this tensor since `following` last began."""
        return kinds.is_a(value, torch.Tensor) and _memory(value) in self._used

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._used.clear()
        # Torch 2.10 crashes when it pops a mode that nothing else holds.
        mode = torch_private.OperatorMode(self._run)
        torch_private.push_dispatch_mode(mode)
        try:
            with self:
                yield
        finally:
            torch_private.remove_dispatch_mode(mode)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS:
            tensor = args[0]
            self._used[_memory(tensor)] = True
            if is_inexact(tensor.dtype):
                self._of_floats |= self.sources(tensor) & Source.WEIGHTS
            elif tensor.dtype != torch.bool:
                self._of_everything |= self.sources(tensor) & Source.ARGUMENTS
        return func(*args, **(kwargs or {}))

    def _run(self, operator: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        result = operator(*args, **kwargs)
        name = operator.__name__.partition(".")[0]
        # A view of a weight shares the weight's entry. `lift_fresh` views what Python has made.
        is_view = getattr(operator, "is_view", False) and name != "lift_fresh"
        sources = Source.NONE if is_view else self._of_everything
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        for tensor in tensors_in([*args[takes_only_a_shape:], *kwargs.values()]):
            sources |= self.sources(tensor) & ~Source.VIEW
            self._used[_memory(tensor)] = True
        if sources:
            # An operator that works in place on a list of tensors returns nothing.
            self.mark(args[:1] if result is None and name.endswith("_") else [result], sources)
        return result


def _memory(tensor: Any) -> object:
    """What a tensor has in common with its views."""
    with torch_private.without_overrides():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # It is sparse, or a wrapper of `torch.func`'s.
            return tensor
