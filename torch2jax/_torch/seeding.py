"""From the words of a JAX key to a seed, and from that to the source of a call's CPU draws."""

import ctypes
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torch2jax._errors import StrategyCannotWork
from torch2jax._torch import torch_private

# `Generator.get_state()` is the struct `CPUGeneratorImplState`. In units of 64 bits it holds the
# seed, two counters, and then one unit for each of the Mersenne Twister's 624 words of 32 bits.
_TEMPLATE = torch.Generator("cpu").manual_seed(0).get_state().numpy().view(np.uint64)
_WORDS = slice(3, 3 + 624)
# Word i is the upper half of `seed * _MULTIPLIERS[i]`. With an odd multiplier, two seeds agree in
# a word with a chance of 2**-31 at most, independently for each word. `manual_seed` would use only
# 32 bits of a seed, so that two of some 80,000 keys shared a draw.
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"torch2jax").digest(8 * 624), "<u8") | np.uint64(1)
_HALF = np.full(624, 32, np.uint64)  # NumPy would convert a scalar anew for each row.
# The state of a `Stream` that counts begins with these words, and the count. A real generator
# keeps them until it draws, so the state may pass through one.
_COUNTING = [0x746F7263, 0x68326A61]
_BITS = 2**64 - 1


def seed_of(words: Iterable[Any]) -> Any:
    """Of one key's words, or of many keys' with an array of uint64 for each word."""
    seed = 0
    for word in words:  # A step of SplitMix64 for each.
        seed = (seed + word + 0x9E3779B97F4A7C15) & _BITS
        seed = ((seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9) & _BITS
        seed = ((seed ^ (seed >> 27)) * 0x94D049BB133111EB) & _BITS
        seed ^= seed >> 31
    return seed


class Stream:
    """What a call draws from on the CPU, or each row of a batch.

    A key's stream counts: a draw is a function of the row's seed and of the number of draws before
    it, so rows need no generator each. Once the user's code has chosen a seed or a state of its
    own, the stream has torch's `generators` instead, and draws what plain torch would.
    """

    def __init__(
        self, seeds: np.ndarray, count: int = 0, generators: Sequence[torch.Generator] = ()
    ) -> None:
        self.seeds, self.count, self.generators = seeds, count, generators

    def select(self, rows: list[int]) -> "Stream":
        """A stream that goes on from here by itself, with these rows."""
        generators = [self.generators[row].clone_state() for row in rows] if self.generators else ()
        return Stream(self.seeds[rows], self.count, generators)

    def next_generators(self) -> Sequence[torch.Generator]:
        """One for each row, for a draw by torch's own kernel."""
        if self.generators:
            return self.generators
        self.count += 1
        # Unlike `torch.from_numpy`, `torch.frombuffer` makes a tensor that no transform wraps.
        state = _TEMPLATE.copy()
        as_tensor, generators = torch.frombuffer(state, dtype=torch.uint8), []
        for seed in self.seeds.tolist():
            self._expand(seed, state)
            generators.append(torch.Generator("cpu").set_state(as_tensor))
        return generators

    def _expand(self, seed: int, state: np.ndarray) -> None:
        words = state[_WORDS]
        state[0] = seed_of((seed, self.count))
        np.multiply(_MULTIPLIERS, state[:1], words)
        np.right_shift(words, _HALF, words)

    def get_states(self) -> list[torch.Tensor]:
        if self.generators:
            return [generator.get_state() for generator in self.generators]
        states = []
        for seed in self.seeds.tolist():
            state = _TEMPLATE.copy()
            self._expand(seed, state)
            state[0], state[_WORDS][:3] = seed, [*_COUNTING, self.count]
            states.append(torch.frombuffer(state, dtype=torch.uint8))
        return states

    def set_states(self, states: Sequence[torch.Tensor]) -> None:
        generators = [torch.Generator("cpu").set_state(state) for state in states]
        heads = [_first_words(state) for state in states]
        counting = [head[:2] == _COUNTING for head in heads]
        if any(counting) and heads.count(heads[0]) < len(heads):
            raise StrategyCannotWork("vmap cannot set the rows' generators to different points")
        self.seeds = np.array([generator.initial_seed() for generator in generators], np.uint64)
        self.count, self.generators = (heads[0][2], ()) if counting[0] else (0, generators)

    # What `torch.random` calls on the default generator. Rows share a seed that the code chooses.

    def get_state(self) -> torch.Tensor:
        return self.get_states()[0]

    def set_state(self, state: torch.Tensor) -> None:
        self.set_states([state])

    def manual_seed(self, seed: int) -> torch.Generator:
        self.generators = [torch.Generator("cpu").manual_seed(seed) for _ in self.seeds]
        self.seeds = np.full_like(self.seeds, self.generators[0].initial_seed())
        return self.generators[0]

    def seed(self) -> int:
        return self.manual_seed(torch.Generator("cpu").seed()).initial_seed()

    def initial_seed(self) -> int:
        return int(self.seeds[0])


def _first_words(state: torch.Tensor) -> list[int]:
    """Read from memory, since under a transform a tensor's methods give wrappers without any."""
    return (ctypes.c_uint64 * 3).from_address(torch_private.address(state) + 8 * _WORDS.start)[:]
