"""Tells a `torch.Generator` that the function seeds from one that its caller has seeded.

The first makes the same constants in every call. The second makes draws, which a key must decide.
"""

import dataclasses
import functools
from collections.abc import Mapping

import torch

from torch2jax._errors import TryAgain
from torch2jax._torch import torch_private
from torch2jax._torch.thread_state import Undo


class UnknownGenerator(TryAgain):
    """The attempt has added to its function's `KnownGenerators`, and may have had wrong draws."""


@dataclasses.dataclass
class KnownGenerators:
    """What attempts have shown of the generators that a function uses, besides torch's default."""

    # A `torch.Generator` that has just been seeded makes constants if the function seeded it, and
    # draws if the caller did. Nothing in its state tells which. So those that were found in that
    # state are kept here, by identity, and each later attempt first moves them on by one draw. One
    # that is freshly seeded all the same was seeded by the function.
    last_found: dict[int, torch.Generator] = dataclasses.field(default_factory=dict)
    captured: dict[int, torch.Generator] = dataclasses.field(default_factory=dict)  # Found twice.
    makes_its_own: bool = False  # Whether it makes new ones in each call.
    needs_watch: bool = False  # Whether NumPy's or Python's generator has moved during a run.
    # A prefetcher may move those by an alias during every call. So after each `AliasInquiry` that
    # cleared the function, more such moves go unquestioned.
    inquiries: int = 0
    unquestioned_moves: int = 0


class UserGenerators:
    """Those that the function passes to operators in one attempt."""

    _met_unknown_generator = False
    _found_earlier: Mapping[int, torch.Generator] = {}

    def __init__(self, known: KnownGenerators, may_retry: bool) -> None:
        self._known, self._may_retry = known, may_retry
        self._fresh: dict[int, torch.Generator] = {}
        self._drawn_too_early: list[torch.Generator] = []  # Fresh ones, in an attempt that fails.

    def install(self, undo: Undo, draws_freely: bool) -> None:
        """A function that `draws_freely` goes on from their states, so they are left alone."""
        undo.append(self._seed_again)
        known = self._known
        if known.last_found or known.captured:
            self._found_earlier = known.last_found | known.captured
            if not draws_freely:
                for generator in self._found_earlier.values():
                    _move_on_for_now(generator, undo)

    def _seed_again(self) -> None:
        for generator in self._drawn_too_early:
            generator.manual_seed(generator.initial_seed())

    def ask_for_retry(self) -> None:
        if self._met_unknown_generator:
            raise UnknownGenerator("draws from a torch.Generator that was just seeded")

    def was_seeded_in_call(self, generator: torch.Generator) -> bool:
        """A generator that the function seeds afresh each time makes constants, not draws."""
        identity = torch_private.identity(generator)
        defaults = (torch.default_generator, *torch.cuda.default_generators)
        if identity in map(torch_private.identity, defaults):
            return False
        known = self._known
        if identity in self._found_earlier:
            known.captured[identity] = generator
            known.last_found.pop(identity, None)
        if identity not in self._fresh and _is_freshly_seeded(generator):
            self._fresh[identity] = generator
            if identity not in known.captured:
                self._note_unknown(generator)
        return identity in self._fresh

    def _note_unknown(self, generator: torch.Generator) -> None:
        known = self._known
        # If an earlier attempt's generators have not come back, and yet another is found in their
        # place, the function makes them.
        known.makes_its_own |= bool(known.last_found) and not self._met_unknown_generator
        known.last_found = {i: g for i, g in self._fresh.items() if i not in known.captured}
        if self._may_retry and not known.makes_its_own:
            self._met_unknown_generator = True
            self._drawn_too_early.append(generator)


def _is_freshly_seeded(generator: torch.Generator) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(fresh.get_state(), generator.get_state())


def _move_on_for_now(generator: torch.Generator, undo: Undo) -> None:
    if _is_freshly_seeded(generator):
        undo.append(functools.partial(generator.set_state, generator.get_state()))
        torch.rand((), generator=generator, device=generator.device)
