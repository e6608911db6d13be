"""How far an iterator, a file or a random generator has got. They keep that where no walk looks."""

import contextlib
import gc
import io
import itertools
import operator
import pickle
import random
import types
from typing import Any

import numpy as np

from torch2jax._objects import kinds

_OVER_SEQUENCES = {type(iter([])), type(iter(())), type(iter(range(0)))}
_FILES = {io.FileIO, io.BufferedReader, io.TextIOWrapper}
_GENERATORS = np.random.Generator | np.random.RandomState | np.random.SeedSequence | random.Random
# Other threads draw from these too. `_torch/global_generators.py` keeps a call's draws apart.
_GLOBAL = {id(random.getstate.__self__), id(np.random.rand.__self__)}  # type: ignore[attr-defined]


def is_generator(value: Any) -> bool:
    """Whether it is a random generator of the user's own, or a method of one."""
    owner = _owner(value)
    has_state = kinds.is_a(owner, _GENERATORS) and not kinds.is_a(owner, random.SystemRandom)
    return has_state and id(owner) not in _GLOBAL


def has_position(value: Any) -> bool:
    return is_generator(value) or _is_iterator(_owner(value)) or _is_read_only_file(_owner(value))


def position_of(value: Any) -> list[object]:
    """Its parts change with each item or draw."""
    value = _owner(value)
    return _state_of(value) if is_generator(value) else _position(value, set())


def _owner(value: Any) -> Any:
    """A method that is written in C, such as `Random().random`, hides its owner from a walk."""
    is_method = type(value) in (types.BuiltinMethodType, types.MethodWrapperType)
    return value.__self__ if is_method else value


def _is_iterator(value: object) -> bool:
    """Not a file or another such object of the standard library, which has other uses too."""
    kind = type(value)
    if not any("__next__" in vars(base) for base in kind.__mro__):
        return False
    return kind.__module__ in ("builtins", "itertools") or kinds.kind_of(value) is not None


def _is_read_only_file(value: Any) -> bool:
    """What is written to a file is a side effect, like what is printed."""
    with contextlib.suppress(ValueError):  # It is closed.
        return type(value) in _FILES and value.seekable() and not value.writable()
    return False


def _state_of(generator: Any) -> list[object]:
    """As bytes, since a state may hold arrays, and the number of generators that it has spawned."""
    state: object = None
    seeds = generator
    if isinstance(generator, np.random.Generator):
        state, seeds = generator.bit_generator.state, generator.bit_generator.seed_seq
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, random.Random):
        state = generator.getstate()
    return [pickle.dumps(state), getattr(seeds, "n_children_spawned", 0)]


def _position(iterator: Any, seen: set[int]) -> list[object]:
    """What it holds, and what the iterators that feed it hold."""
    seen.add(id(iterator))
    if type(iterator) in _OVER_SEQUENCES:
        return [operator.length_hint(iterator)]
    if type(iterator) is itertools.count:
        return [repr(iterator)]
    if type(iterator) in _FILES:
        with contextlib.suppress(OSError, ValueError):  # A text file does not tell after `next`.
            return [iterator.tell()]
        return []
    if kind := kinds.kind_of(iterator):
        held = [part for parts in kind.read(iterator).values() for part in parts]
    else:
        held = gc.get_referents(iterator)
        if type(iterator) in (map, zip):  # They keep their sources in a tuple.
            held = [part for each in held if type(each) is tuple for part in each]
    found: list[object] = []
    if type(iterator) is types.GeneratorType:
        found.append(iterator.gi_frame and iterator.gi_frame.f_lasti)
    for part in held:
        if (_is_iterator(part) or _is_read_only_file(part)) and id(part) not in seen:
            found += _position(part, seen)
        elif type(part) is not types.FrameType:  # Python makes that object when first asked for it.
            found.append(part)
    return found
