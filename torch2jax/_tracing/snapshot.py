"""What a call changed in a module's attributes: noticing it, undoing it, and whether it matters."""

import collections
import copy
import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from torch2jax._torch import torch_private
from torch2jax._torch.tensors import same_bits, unwrap

_SCALARS = (numbers.Number, np.generic, str)


class Table(NamedTuple):
    """A container inside a module, or the attributes of a submodule or of a helper object."""

    path: str
    live: Any
    pristine: Any
    part: torch.nn.Module | None  # The submodule, if these are its attributes.


class Change(NamedTuple):
    table: Table
    key: object  # None where a sequence or a set changed as a whole.
    old: object  # None if there was no such entry.
    new: object

    @property
    def name(self) -> str:
        return f"{self.table.path}.{self.key if isinstance(self.key, str) else ''}".strip(".")


class Snapshot:
    """What some containers hold. Most calls change none, and looking is cheaper than restoring."""

    def __init__(self, tables: Sequence[tuple[str, Any, torch.nn.Module | None]]) -> None:
        self._tables = [Table(path, live, copy.copy(live), part) for path, live, part in tables]
        # Most are a module's empty tables of hooks.
        self._empty = [table.live for table in self._tables if not table.live]
        self._filled = [table.live for table in self._tables if table.live]
        self._sizes = list(map(len, self._filled))
        self._views = [live.values() if isinstance(live, dict) else live for live in self._filled]
        self._views += [
            live.keys()
            for _, live, _, part in self._tables
            if live and isinstance(live, dict) and part is None
        ]
        self._pristine = self.contents()

    def contents(self) -> list[object]:
        return list(chain.from_iterable(self._views))

    def changed_tables(self, contents: list[object] | None = None) -> list[Table]:
        """The tables that are not pristine, unless all still hold these earlier `contents`."""
        if (
            not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._views), contents or self._pristine))
        ):
            return []
        return [t for t in self._tables if (t.live or t.pristine) and _differ(t.live, t.pristine)]


def _differ(live: Any, pristine: Any) -> bool:
    if len(live) != len(pristine) or any(map(operator.is_not, live, pristine)):
        return True
    return isinstance(live, dict) and any(map(operator.is_not, live.values(), pristine.values()))


def steps_to_restore(tables: Sequence[Table]) -> Iterator[Callable[[], None]]:
    for _, live, pristine, _ in tables:
        yield live.clear
        yield functools.partial(
            live.update if isinstance(live, dict | set) else live.extend, pristine
        )


def changes_in(tables: Sequence[Table]) -> Iterator[Change]:
    for table in tables:
        _, live, pristine, part = table
        if not isinstance(live, dict):
            yield Change(table, None, pristine, live)
            continue
        factory = getattr(live, "default_factory", None)
        counts = isinstance(live, collections.Counter) or factory in (int, float)
        for key, new in live.items():
            if key in pristine:
                old = pristine[key]
            elif part is None:
                old = 0 if counts else None
            else:
                old = getattr(type(part), key, None)
            if new is not old:
                yield Change(table, key, old, new)


def lost_state(changes: Sequence[Change], weight_ids: set[int]) -> Iterator[str]:
    """The names of those changes that look like state, which a later call should have seen.

    A cache that is filled anew by each call gives the same result, so losing it does no harm. It is
    told from state by its look: it was empty, or has another shape, or is made from the weights.
    """
    caches = [
        (change.table.path, change.new.shape)
        for change in changes
        if isinstance(change.new, torch.Tensor)
        and getattr(change.old, "shape", None) != change.new.shape
    ]
    for change in changes:
        table, key, old, new = change
        if table.part is not None and (key == "training" or is_recomputed(table.part, str(key))):
            continue
        nearby = [shape for path, shape in caches if path.startswith(table.path)]
        is_sequence = key is None and isinstance(table.live, list | collections.deque)
        if (is_sequence and len(table.live) > len(table.pristine)) or _is_state(
            old, new, nearby, weight_ids
        ):
            yield change.name


def _is_state(old: object, new: object, caches: list[torch.Size], weight_ids: set[int]) -> bool:
    if isinstance(old, _SCALARS) and isinstance(new, _SCALARS):
        # Beside a cache often stands a flag that it is filled, or the length that it serves.
        describes_cache = any(isinstance(new, bool | str) or new in shape for shape in caches)
        return bool(old != new) and not describes_cache
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        if id(old) in weight_ids or old.requires_grad or old.layout != torch.strided:
            return False
        alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        fake = type(unwrap(new)).__name__ == torch_private.FAKE_TENSOR
        return alike and not fake and not same_bits(old, unwrap(new))
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.shape == new.shape and old.tobytes() != new.tobytes()
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = list(old.values()), list(map(new.get, old))
    sequences = (list, tuple, collections.deque)
    if isinstance(old, sequences) and isinstance(new, sequences):
        return any(_is_state(*pair, caches, weight_ids) for pair in zip(old, new, strict=False))
    return isinstance(old, numbers.Number) and isinstance(new, torch.Tensor)  # As in `0 + x.sum()`.


def is_recomputed(part: torch.nn.Module, name: str) -> bool:
    """Whether the hook for weight norm, spectral norm or pruning assigns this before each call."""
    return (hasattr(part, f"{name}_orig") or hasattr(part, f"{name}_v")) and any(
        type(hook).__module__.startswith("torch.nn.utils.")
        for table in hook_tables(part).values()
        for hook in table.values()
    )


def hook_tables(part: torch.nn.Module) -> dict[str, dict[int, object]]:
    """The submodule's hooks, by their kind and then by the number of their handle."""
    return {
        name: table
        for name, table in vars(part).items()
        if name.startswith("_") and "hooks" in name and isinstance(table, collections.OrderedDict)
    }
