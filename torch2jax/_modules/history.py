"""What the calls of a module have left in their twins, for its other calls to be checked against.

A trial has the arguments of one call. But what a prefill leaves is read only by a decode, and the
longest sequence so far shows only to a shorter one.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch2jax._calling.target import TrialArguments
from torch2jax._modules.places import value_at
from torch2jax._modules.tripwires import is_collection


class RecordedAttribute(NamedTuple):
    """An attribute in which a call has left something of its arguments, and did not read it."""

    is_collection: bool
    users_value: int  # The id of what the user's own module had there.


@dataclasses.dataclass
class PassedTrials:
    """The trials that one signature has passed."""

    changes: set[tuple[bytes, str]] = dataclasses.field(default_factory=set)  # Modes and a name.
    calls: list[TrialArguments] = dataclasses.field(
        default_factory=list
    )  # Those that it came after.
    revision: int = 0  # That of the `History`, when it had come after all of them.
    has_seen_stand_ins: bool = False  # Whether it came after them while it was traced.
    # The tensors in torch that it was seen to write to, and not only to ask for the address of.
    overwritten: set[str] = dataclasses.field(default_factory=set)


# By the user's module, since `prefill` and `decode` may each have a wrapper.
_records: WeakIdKeyDictionary = WeakIdKeyDictionary()


class History:
    def __init__(self, users_module: torch.nn.Module) -> None:
        known: dict[str, RecordedAttribute] = _records.get(users_module, {})
        # Where the user has since run the module in torch, the value is there to be read.
        current = {n: r for n, r in known.items() if r.users_value == id(value_at(users_module, n))}
        self.records = _records[users_module] = known if current == known else current
        # For each mode and attribute: the largest call that has changed it.
        self._largest: dict[tuple[bytes, str], TrialArguments] = {}
        self.revision = 0
        self._tried = WeakIdKeyDictionary()

    def tried_by(self, signature: object) -> PassedTrials:
        return self._tried.get(signature) or self._tried.setdefault(signature, PassedTrials())

    def add_records(self, users_module: torch.nn.Module, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self.records[name] = RecordedAttribute(
                is_collection(value), id(value_at(users_module, name))
            )

    def unreadable(self, twin: torch.nn.Module) -> Iterator[str]:
        """The records, but for the logs that a call has yet to create before it adds to them."""
        for name, record in list(self.records.items()):
            if not record.is_collection or is_collection(value_at(twin, name)):
                yield name

    def add_call(
        self, modes: bytes, arguments: TrialArguments, names: Collection[str]
    ) -> TrialArguments:
        kept = arguments.without_floats()
        for name in names:
            earlier = self._largest.get((modes, name))
            if earlier is None or earlier.size() < kept.size():
                self._largest[modes, name] = kept
                self.revision += 1
        return kept

    def calls(self, modes: bytes) -> list[TrialArguments]:
        found = {id(call): call for (own, _), call in [*self._largest.items()] if own == modes}
        return list(found.values())
