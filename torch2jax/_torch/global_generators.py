"""Gives one thread private stand-ins for the global generators of NumPy and of Python's `random`.

Seeding the global generators for a call and putting them back would hand the key's draws to every
other thread that draws meanwhile, and then repeat that thread's earlier ones. So the global
generators are never written to. While a call is watched, the functions of the two modules are
replaced by `_Dispatcher`s, which divert the calling thread alone.

As with `mock.patch`, an *alias* gets past that: a name bound earlier, as by `from random import
random`, or SciPy's reference to NumPy's generator. An alias shows itself by moving the global
generator, though not on which thread. `AliasInquiry` finds out whether it was the function's.
"""

import copy
import ctypes
import functools
import operator
import random
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from torch2jax._errors import TryAgain
from torch2jax._torch import patches, torch_private
from torch2jax._torch.tensors import are_far_apart, same_bits
from torch2jax._torch.thread_state import Undo

_STATE_FUNCTIONS = frozenset({"seed", "getstate", "setstate", "get_state", "set_state"})
# An alias that only decides between two branches, with even odds, takes the same one in this many
# attempts once in 32 times. A later inquiry then finds it.
_EQUAL_ATTEMPTS = 6


class GlobalGenerator:
    """The generator behind the functions of one module."""

    def __init__(
        self, module: types.ModuleType, instance: Any, synonyms: Mapping[str, str]
    ) -> None:
        """The functions of `module` are the methods of `instance`, by name or by `synonyms`."""
        self._instance, self._globals = instance, vars(module)
        self._methods = {name: name for name in module.__all__ if hasattr(instance, name)}
        self._methods.update(synonyms)
        self._read_functions = operator.itemgetter(*self._methods)
        self._found: tuple[object, ...] = ()
        self._originals = {name: self._globals[name] for name in self._methods}
        self._replaced: dict[str, object] = {}
        self._dispatchers: dict[str, object] = {}
        self._last_seen = b""
        self._threads_drawing: set[int] = set()
        self._unexplained_moves = 0

    def seeded(self, seed: int) -> object:
        """A new generator of the same kind."""
        raise NotImplementedError

    def memory(self) -> bytes:
        """Bytes that change with each draw. The public state takes 11 to 33 µs to read."""
        raise NotImplementedError

    def replace_functions(self) -> None:
        found = self._read_functions(self._globals)
        if found != self._found:
            # A function that the user has replaced, as `mock.patch` does, stays in place.
            self._replaced = {n: f for n, f in self._originals.items() if self._globals[n] == f}
            self._dispatchers = {
                name: _Dispatcher(self, self._methods[name], function)
                for name, function in self._replaced.items()
            }
            self._found = found
        self._globals.update(self._dispatchers)

    def restore_functions(self) -> None:
        self._globals.update(self._replaced)

    def unexplained_moves(self) -> int:
        """A count that rises when something other than a `_Dispatcher` has moved the generator."""
        memory = self.memory()
        if memory != self._last_seen and not self._threads_drawing:
            self._unexplained_moves += 1
            self._last_seen = memory
        return self._unexplained_moves

    def call_explained(self, function: Callable[[], object]) -> object:
        self.unexplained_moves()
        try:
            self._threads_drawing.add(threading.get_ident())
            return function()
        finally:
            self._last_seen = self.memory()
            self._threads_drawing.discard(threading.get_ident())


@functools.lru_cache(4)  # The cache also keeps the instance, and so its memory, alive.
def _memory_of(instance: object, kind: type) -> ctypes.Array[ctypes.c_char]:
    """The fields of the C type `kind`, without the reference count that comes before them."""
    header = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(instance) + header)


class _Python(GlobalGenerator):
    def __init__(self) -> None:
        super().__init__(random, random.getstate.__self__, {})  # type: ignore[attr-defined]
        self._memory = _memory_of(self._instance, random.Random.__mro__[1])

    def seeded(self, seed: int) -> object:
        # Both libraries use the Mersenne Twister, so a name keeps their streams apart.
        return random.Random(f"random {seed}")

    def memory(self) -> bytes:
        # `gauss` draws two numbers at a time, and keeps the second in an attribute.
        return self._memory.raw + (b"" if self._instance.gauss_next is None else b"spare")


class _NumPy(GlobalGenerator):
    def __init__(self) -> None:
        synonyms = {"ranf": "random_sample", "sample": "random_sample"}
        super().__init__(np.random, np.random.rand.__self__, synonyms)  # type: ignore[attr-defined]
        # The second of two normal draws is kept here, and not in the bit generator.
        self._memory = _memory_of(self._instance, np.random.RandomState)

    def seeded(self, seed: int) -> object:
        return np.random.RandomState(type(mtrand.get_bit_generator())(seed))

    def memory(self) -> bytes:
        bits = mtrand.get_bit_generator()
        return self._memory.raw + _memory_of(bits, type(bits)).raw


class _Dispatcher:
    """Stands in for a function such as `np.random.rand`.

    Code may keep it after the call. It equals the function, and has its attributes, because
    compilers look such functions up in tables.
    """

    def __init__(self, generator: GlobalGenerator, method: str, function: Any) -> None:
        self._generator, self._method, self.__wrapped__ = generator, method, function

    def __call__(self, *args: object, **kwargs: object) -> object:
        own, generator = _thread.generators, self._generator
        private = own and own.private(generator, draws=self._method not in _STATE_FUNCTIONS)
        if private:
            return getattr(private, self._method)(*args, **kwargs)
        return generator.call_explained(functools.partial(self.__wrapped__, *args, **kwargs))

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


StandIns = dict[GlobalGenerator, object]


class PrivateGenerators:
    """Follows one thread's use of the global generators, for one attempt."""

    def __init__(self, on_use: Callable[[bool], None]) -> None:
        """`on_use` is told whether the use is a draw, and may refuse it."""
        self._on_use = on_use
        self._seed: int | None = None
        self._stand_ins: StandIns = {}

    def install(self, undo: Undo) -> None:
        _DISPATCHERS.hold(undo)
        undo.append(vars(_thread).clear)
        _thread.generators = self

    def seed(self, seed: int | None, stand_ins: StandIns | None = None) -> None:
        """Stand-ins are made on first use, since most functions use neither generator."""
        self._seed, self._stand_ins = seed, _copies(stand_ins or {})

    def snapshot(self) -> tuple[int | None, StandIns]:
        """The arguments with which `seed` goes on from here."""
        return self._seed, _copies(self._stand_ins)

    def private(self, generator: GlobalGenerator, draws: bool) -> object:
        """The generator that the function gets in place of this one. None without a key."""
        if torch_private.is_compiling():  # What the compiler draws is no part of the function.
            return None
        self._on_use(draws)
        if generator not in self._stand_ins and self._seed is not None:
            self._stand_ins[generator] = generator.seeded(self._seed)
        return self._stand_ins.get(generator)


def _copies(stand_ins: StandIns) -> StandIns:
    return {generator: copy.deepcopy(each) for generator, each in stand_ins.items()}


class AliasInquiry:
    """Decides, over the attempts of one call, whether its function draws by an alias.

    That a global generator moved during an attempt proves nothing, since a prefetcher on another
    thread moves it too. But another thread's draws do not reach the results. So the evidence is
    that the generator moves in each attempt, and that these equal attempts give other results.
    """

    attempts = 0  # Those in which a global generator moved.
    _first_results: Sequence[torch.Tensor] = ()
    _found_alias = False

    def finds_alias(self, results: Sequence[torch.Tensor]) -> bool:
        """Weigh one more attempt in which a generator moved. Raises to ask for another."""
        self.attempts += 1
        if self.attempts == 1:
            self._first_results = [result.detach().clone() for result in results]
        elif not all(map(_agree, self._first_results, results)):
            self._found_alias = True
        if not self._found_alias and self.attempts < _EQUAL_ATTEMPTS:
            raise TryAgain("may have drawn from NumPy's or Python's generator by an alias")
        return self._found_alias


def _agree(first: torch.Tensor, again: torch.Tensor) -> bool:
    if not (first.is_floating_point() or first.is_complex()):
        return same_bits(first, again)
    return not are_far_apart(first, again, 0.1 * torch.finfo(first.dtype).eps ** 0.5)


class _Thread(threading.local):
    generators: PrivateGenerators | None = None


def memories() -> tuple[bytes, bytes]:
    """They differ once any thread has drawn from either generator."""
    return _PYTHON.memory(), _NUMPY.memory()


def unexplained_moves() -> int:
    """While some call is watched, this rises only if an alias has drawn, on any thread."""
    return _PYTHON.unexplained_moves() + _NUMPY.unexplained_moves()


def _switch_dispatchers(on: bool) -> None:
    for generator in (_PYTHON, _NUMPY):
        if on:
            generator.replace_functions()
        else:
            generator.restore_functions()


_thread = _Thread()
_PYTHON, _NUMPY = _Python(), _NumPy()
_DISPATCHERS = patches.Patch(patches.Change(lambda: False, _switch_dispatchers, lambda _: True))
