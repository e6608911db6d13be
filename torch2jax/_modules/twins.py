"""A twin is a copy of what a module owns, made to hold one call's tensors.

To swap tensors in the user's own module would race with the user's code, since JAX may run a call
later and on another thread. A backward that enters the module again, as a checkpoint's does, would
also find other weights than its forward had.
"""

import functools
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from torch2jax._errors import TryAgain
from torch2jax._modules import module_keys
from torch2jax._modules.constants import Constants
from torch2jax._modules.numpy_arrays import ArrayCopies, Copy
from torch2jax._modules.ownership import Ownership, ThroughOnly
from torch2jax._modules.places import is_sequence, place_of, route_to
from torch2jax._modules.tensor_attributes import TensorAttributes
from torch2jax._modules.weights import (
    Role,
    Weight,
    is_alias,
    is_freed,
    registered,
    unusable_if_lazy,
)
from torch2jax._objects import arrays, kinds, structure
from torch2jax._objects.kinds import ITEMS, Contents
from torch2jax._objects.structure import Change, Structure
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory

# The numbers and the like that the user has changed since a blueprint was made, each under the id
# of its holder and its name there. A change makes a new table.
Updates = Mapping[tuple[int, str], tuple[object, ...]]


class Edit(NamedTuple):
    """One attribute, entry of a dict, or whole collection that a call has changed."""

    name: str
    old: object  # None if there was none. For a collection, the members that it had.
    new: object
    is_saved: bool  # Whether it is a parameter or a buffer that `state_dict` has.


def name_of(recorded: Structure, identity: int, entry: str = "") -> str:
    """A node's path in the module, or that of one of its entries, as `mutable=` spells it."""
    path = re.sub(r"\._(modules|parameters|buffers)\[", "[", recorded.path(identity) + entry)
    return re.sub(r"\['(\w+)'\]|\[(\d+)\]", r".\1\2", path).removeprefix(".")


class Blueprint:
    """How to make twins of a module as it is now, and the twins that no call is using."""

    def __init__(
        self,
        ownership: Ownership,
        weights: Sequence[Weight],
        is_left_in_place: Callable[[torch.Tensor], bool],
        users_module: torch.nn.Module,
        is_template: bool,
    ) -> None:
        module, recorded = ownership.module, ownership.structure
        self.module, self.weights, self.ownership = module, weights, ownership
        places = [place_of(module, weight.name) for weight in weights]
        # An attribute is set by its name, since a number has no identity to be found by.
        self.placeholders = [
            None if weight.role is Role.ATTRIBUTE else table[key]
            for weight, (_, table, key) in zip(weights, places, strict=True)
        ]
        names = {id(tensor): name for name, tensor, _ in registered(module)}
        taken = set(map(id, self.placeholders))
        others = [
            array
            for array in recorded.arrays()
            if id(array) not in taken and (id(array) in names or id(array) in ownership.owned)
        ]
        aliases = _aliases_among([a for a in others if id(a) not in names], self.placeholders)
        others = [a for a in others if id(a) in aliases or _can_replace(a, is_left_in_place)]
        holders = [id(holder) for holder, *_ in places]
        self.copied = ownership.needed_for(
            {*taken, *map(id, others)}, [*holders, *ownership.changeable()]
        )
        # An array that no copy holds stays where it is, since a call's own could not be put there.
        tensors = {id(t) for t in (*self.placeholders, *others) if id(t) in recorded.nodes}
        contents = (recorded.nodes[identity].held for identity in self.copied | tensors)
        held = {id(part) for each in contents for parts in each.values() for part in parts}
        by_name: dict[str, Any] = {
            names.get(id(array)) or name_of(recorded, id(array)): array
            for array in others
            if id(array) in held
        }
        self.aliases = {n: aliases[id(a)] for n, a in by_name.items() if id(a) in aliases}
        self.arrays = ArrayCopies({n: a for n, a in by_name.items() if type(a) is np.ndarray})
        constants = by_name.keys() - self.aliases.keys() - {*self.arrays.names}
        self.constants = Constants(
            {name: tensor for name, tensor in by_name.items() if name in constants},
            set(names.values()),
            functools.partial(ownership.is_named, module),
        )
        # What `Twin.load` takes, in order, and what each of those stands for.
        self.tensor_names = [
            *(weight.name for weight in weights),
            *self.constants.names,
            *self.aliases,
            *self.arrays.names,
        ]
        self.originals = [*self.placeholders, *map(by_name.get, self.tensor_names[len(weights) :])]

        self.keys = module_keys.SubmoduleKeys(ownership, self.copied, users_module)
        parts = list(module.modules())
        self.modes = bytes(bool(part.training) for part in parts)
        self.has_attention = any(isinstance(p, torch.nn.MultiheadAttention) for p in parts)
        tables = torch_private.BACKWARD_HOOK_TABLES
        self.has_backward_hooks = any(vars(part).get(name) for part in parts for name in tables)
        self.hooks = ownership.hook_numbers
        self.updates: Updates = {}
        self.weight_names = {weight.name for weight in weights}
        self._has_served = False
        self.free_twins: list[Twin] = []
        self._is_current, self._has_caught_up = True, False
        self._outdated_by: list[Change] = []
        # Nothing can change the submodules of a template, which are most of what there is to watch.
        private = ownership.prefixes.keys() | ownership.tables if is_template else set()
        recorded.watch_only((self.copied | tensors) - private)

    def catch_up(self) -> bool:
        """Follow what the user has changed, and say whether twins can do so without a new walk."""
        # An interrupt must not leave a blueprint that has taken over only half of a change.
        was_current, self._is_current = self._is_current, False
        if not (was_current and self.constants.are_current()):
            return False
        changes = self.ownership.structure.refresh(reads_all=not self._has_caught_up)
        self._has_caught_up = True
        if changes:
            changes = [change for change in changes if not structure.is_global(change.name)]
            self._outdated_by = [change for change in changes if not self._can_pass_on(change)]
            if self._outdated_by:
                return False
            self.updates = {**self.updates, **{(id(c.node.value), c.name): c.new for c in changes}}
            if any(change.name == "training" for change in changes):
                self.modes = bytes(bool(part.training) for part in self.module.modules())
        self._is_current = True
        return True

    def is_outdated_by_unnamed(self) -> bool:
        """Whether `catch_up` has failed for a change that no code of the module can reach."""
        named = self.ownership.named() if self._outdated_by else ()
        return any(
            id(node.value) not in named or not self.ownership.is_named(node.value, name)
            for node, name, _, _ in self._outdated_by
        )

    def _can_pass_on(self, change: Change) -> bool:
        """Whether a twin may share both the old and the new value with the user's module."""
        node, name, old, new = change
        if id(node.value) not in self.copied:
            return False
        if self.ownership.is_named(node.value, name):
            return all(map(_is_plain, (*old, *new)))
        replaced = {*self.copied, *map(id, self.originals)}
        return all(_is_plain(part) or id(part) not in replaced for part in (*old, *new))

    def in_order(
        self, weights: Sequence[Any], constants: Sequence[object], arrays: Sequence[Copy]
    ) -> Sequence[object]:
        """One call's values for `Twin.load`."""
        if not (weights or arrays):
            return constants
        aliases = [weights[index].detach() for index in self.aliases.values()]
        return [*weights, *constants, *aliases, *(array for array, _ in arrays)]

    def take(
        self, tensors: Sequence[object], held: list[object] | None
    ) -> tuple["Twin", TensorAttributes]:
        """A twin that holds `tensors`. It is in use until `release`, or until `held` is dropped."""
        if held and type(loan := held[-1]) is _Loan and loan.is_of(self, tensors):
            twin = loan.twin  # For another row of a loop, with the same weights.
        else:
            try:
                twin = self.free_twins.pop()
            except IndexError:
                twin = Twin(self)
            if held is not None:
                held.append(_Loan(self.free_twins, twin, tensors))
        attributes = twin.load(tensors, self.updates)
        twin.may_be_entered = held is not None
        return twin, attributes

    def release(self, twin: "Twin", attributes: TensorAttributes) -> None:
        if not self._has_served and self.keys.take_out(twin.copies):
            self.free_twins = []
            raise TryAgain("files a submodule in a table that other code holds too")
        self._has_served = True
        if not twin.may_be_entered:
            # A frozen module's next call gets the very same tensors, so they may stay in the twin.
            twin.rest(attributes if self.constants.are_usual(attributes.tensors) else None)
            self.free_twins.append(twin)


def _can_replace(array: Any, is_left_in_place: Callable[[torch.Tensor], bool]) -> bool:
    if not kinds.is_a(array, torch.Tensor):
        return type(array) is np.ndarray and arrays.can_change(array)
    if torch.nn.parameter.is_lazy(array) or is_left_in_place(array):
        return False
    return not is_freed(array)


def _aliases_among(candidates: Sequence[Any], placeholders: Sequence[Any]) -> dict[int, int]:
    """By the id of each kept `weight.detach()`, which follows training in torch: its weight."""
    indices: dict[int, list[int]] = {}
    tensors = [each for each in candidates if kinds.is_a(each, torch.Tensor) and has_memory(each)]
    for index, placeholder in enumerate(placeholders if tensors else ()):
        if placeholder is not None:
            indices.setdefault(torch_private.storage_id(placeholder), []).append(index)
    return {
        id(tensor): index
        for tensor in tensors
        for index in indices.get(torch_private.storage_id(tensor), ())
        if is_alias(tensor, placeholders[index])
    }


def _is_plain(value: Any) -> bool:
    if kinds.is_a(value, tuple):
        return all(map(_is_plain, tuple.__iter__(value)))
    return kinds.kind_of(value) is None and not (callable(value) or kinds.is_a(value, np.ndarray))


class _Loan:
    """Gives a twin back when the last graph that could enter it again is gone."""

    def __init__(self, free_twins: list["Twin"], twin: "Twin", tensors: Sequence[object]) -> None:
        self.twin, self._free_twins, self._tensors = twin, free_twins, tensors
        # Python swallows a KeyboardInterrupt that lands in a finalizer. Signals are handled only
        # between bytecodes, so this one is made of built-in iterators: no step yields a
        # value, so `next` runs them all, and returns the dead reference as its default.
        steps = chain(twin.steps_to_unload(), filter(None, map(free_twins.append, [twin])))
        twin.on_return = weakref.ref(self, functools.partial(next, steps))

    def is_of(self, blueprint: Blueprint, tensors: Sequence[object]) -> bool:
        is_same = self._free_twins is blueprint.free_twins
        return is_same and all(map(operator.is_, self._tensors, tensors))


class Twin:
    """It has a copy of all that the module owns, so whatever changes there is the call's doing."""

    may_be_entered = False  # Whether a backward may have run it since it was loaded.
    on_return: object = None
    _resting_with: TensorAttributes | None = None  # Set while it keeps a finished call's tensors.

    def __init__(self, blueprint: Blueprint) -> None:
        ownership, self._updates = blueprint.ownership, blueprint.updates
        made = ownership.structure.copies(blueprint.copied, unusable_if_lazy(ownership.module))
        blueprint.keys.assign(made)
        self.module: torch.nn.Module = made[id(ownership.module)]
        self.method = made.get(id(ownership.method), ownership.method)
        self.copies, self.shared = made, ownership.structure.nodes
        self._registries: dict[int, torch.nn.Module] = {}
        for part in self.module.modules():
            # On CUDA it would move the weights into one new block, which `torch.func` refuses.
            if isinstance(part, torch.nn.RNNBase):
                vars(part)["flatten_parameters"] = tuple  # The cheapest call that does nothing.
            self._registries |= dict.fromkeys(map(id, torch_private.module_tables(part)), part)
        self._tensors: list[Any] = list(blueprint.originals)
        # Each is a dict or a list, a key in it, and the index of the tensor that goes there.
        self._slots: list[tuple[Any, Any, int]] = []
        attributes = {
            i: w.name for i, w in enumerate(blueprint.weights) if w.role is Role.ATTRIBUTE
        }
        for index, name in attributes.items():
            _, table, key = place_of(self.module, name)
            table[key] = self._tensors[index] = object()
        # To assign to an entry of a tuple has made a new tuple.
        routes = [route_to(self.module, name) for name in attributes.values()]
        new_tuples = [part for route in routes for part in route if isinstance(part, tuple)]

        # A call's tensor has the attributes of the one that it stands for, or the copies of those.
        self._on_tensors = {
            index: {name: made.get(id(value), value) for name, value in vars(tensor).items()}
            for index, tensor in enumerate(blueprint.originals)
            if kinds.is_a(tensor, torch.Tensor) and vars(tensor)
        }
        self._tensor_names = names = blueprint.tensor_names
        on_tensors = types.SimpleNamespace(**{names[i]: t for i, t in self._on_tensors.items()})

        own = *made.values(), *new_tuples, *self._on_tensors.values(), on_tensors
        self.own = owned = set(map(id, own))

        def select(value: object, held: Contents) -> Contents | None:
            if id(value) not in owned or kinds.is_a(value, torch.Tensor):
                return None
            return structure.without_globals(held)

        self.structure = Structure(
            [self.module, self.method, on_tensors], select, ThroughOnly(owned)
        )
        self._find_slots()
        self._unloaded = [(table, key, table[key]) for table, key, _ in self._slots]
        self._cleanups: list[Callable[[], object]] = []
        self._name_of = functools.lru_cache(1024)(functools.partial(name_of, self.structure))
        self._swapped: dict[int, object] = {}
        self._emptying = [step for change in self._refilled for step in _steps_to_undo(change)]

    def _find_slots(self) -> None:
        indices, nodes = {id(t): i for i, t in enumerate(self._tensors)}, self.structure.nodes
        # A tuple or a weak reference that holds a tensor is made anew for each call.
        rebuilt = self.structure.leading_to(indices, lambda node, _: node.kind.is_immutable)
        self._rebuilt = {identity: node for identity, node in nodes.items() if identity in rebuilt}
        self._refilled: list[Change] = []
        for identity, node in nodes.items():
            if identity in rebuilt:
                continue
            for name, parts in node.held.items():
                places = [place for place, part in enumerate(parts) if id(part) in indices]
                slots = [_slot(node, name, place) for place in places]
                if None in slots or any(id(part) in rebuilt for part in parts):
                    self._refilled.append(Change(node, name, parts, ()))
                else:
                    pairs = zip(slots, places, strict=True)
                    self._slots += [(*slot, indices[id(parts[place])]) for slot, place in pairs]  # type: ignore[misc]

    def load(self, tensors: Sequence[object], updates: Updates) -> TensorAttributes:
        """`tensors` stand for the blueprint's `originals`."""
        resting_with, self._resting_with = self._resting_with, None
        if resting_with and resting_with.tensors is tensors and updates is self._updates:
            return resting_with
        if self._cleanups:
            next(self.steps_to_unload(), None)
        if self.may_be_entered:
            list(starmap(operator.setitem, self._unloaded))
            structure.undo(self.structure.changes())
        if updates is not self._updates:
            self._follow(updates)
        if self._refilled:
            self._cleanups += *self._emptying, self._swapped.clear
        for table, key, index in self._slots:
            table[key] = tensors[index]
        if self._refilled:
            given = dict(zip(map(id, self._tensors), tensors, strict=True))
            self._swapped |= (made := structure.copies_of(self._rebuilt, given))
            for node, name, parts, _ in self._refilled:
                node.kind.fill(node.value, {name: tuple([made.get(id(p), p) for p in parts])})
        for index, table in self._on_tensors.items():
            vars(tensors[index]).update(table)
        self._stamps = self.structure.stamps()
        return TensorAttributes(self._tensor_names, tensors)

    def rest(self, lasting: TensorAttributes | None) -> None:
        """Forget the call's tensors, unless they are `lasting` and the call has changed nothing."""
        if lasting is None or self._cleanups:
            next(self.steps_to_unload(), None)
        else:
            self._resting_with = lasting

    def _follow(self, updates: Updates) -> None:
        for (identity, name), parts in updates.items():
            node = self.structure.nodes.get(id(self.copies[identity]))
            if node and self._updates.get((identity, name)) is not parts:
                node.kind.fill(node.value, {name: parts})
                node.held[name] = parts
        self._updates = updates

    def changes(self, tensors: Sequence[object]) -> list[Edit]:
        """What has been assigned since `tensors` were loaded."""
        if self.structure.is_unchanged(self._stamps):
            return []
        swapped = self._swapped or dict(zip(map(id, self._tensors), tensors, strict=True))
        changes = self.structure.changes(self._stamps, swapped)
        for change in changes:
            self._cleanups += _steps_to_undo(change)
        return [edit for change in changes for edit in self._edits(change)]

    def _edits(self, change: Change) -> list[Edit]:
        node, name, old, new = change
        pairs: dict[str, tuple[object, object]] = {"": (old, node.value)}
        if name != ITEMS:
            pairs = {f".{name}": (old[0] if old else None, new[0] if new else None)}
        # Any other key, such as the number of a hook, may be another in every call.
        elif kinds.is_a(node.value, dict) and {str}.issuperset(map(type, (*old[::2], *new[::2]))):
            before, after = (dict(zip(p[::2], p[1::2], strict=True)) for p in (old, new))
            pairs = {
                f"[{key!r}]": (before.get(key), after.get(key))
                for key in before | after
                if not structure.same_parts([before.get(key)], [after.get(key)])
            }
        part = self._registries.get(id(node.value))
        return [
            Edit(
                self._name_of(id(node.value), step),
                was,
                now,
                part is not None and torch_private.is_persistent(part, step[2:-2]),
            )
            for whole, values in pairs.items()
            for step, was, now in _by_entry(whole, *values)
        ]

    def steps_to_unload(self) -> Any:
        """`next` on these forgets the call's tensors, and any cache that was made from them."""
        cleanups = chain(map(operator.call, self._cleanups), map(list.clear, [self._cleanups]))
        return filter(_never, chain(starmap(operator.setitem, self._unloaded), cleanups))


def _by_entry(step: str, old: Any, new: Any) -> Iterator[tuple[str, object, object]]:
    """A collection that keeps its keys changes entry by entry, as `mutable=` names them."""
    if is_sequence(old) and is_sequence(new) and len(old) == len(new):
        keys = list(range(len(old)))
    elif type(old) is type(new) is dict and structure.same_parts([*old], [*new]):
        keys = list(old)
    else:
        yield step, old, new
        return
    for key in keys:
        if not structure.same_parts([old[key]], [new[key]]):
            yield from _by_entry(f"{step}[{key!r}]", old[key], new[key])


_never = functools.partial(operator.is_, object())


def _steps_to_undo(change: Change) -> list[Callable[[], object]]:
    """These put an entry back as its node has it. For `_Loan`, they are built-ins if possible."""
    node, name = change[:2]
    value, old = node.value, node.held.get(name, ())
    if name == ITEMS and type(value) is list:
        return [functools.partial(value.__setitem__, slice(None), old)]
    if name == ITEMS and type(value) is dict:
        items = list(zip(old[::2], old[1::2], strict=True))
        return [value.clear, functools.partial(value.update, items)]
    if name != ITEMS and (slot := _slot(node, name, 0)):
        if old:
            return [functools.partial(slot[0].__setitem__, name, *old)]
        return [functools.partial(slot[0].pop, name, None)]
    return [functools.partial(node.kind.fill, value, {name: old})]


def _slot(node: structure.Node, name: str, place: int) -> tuple[Any, Any] | None:
    """The container and key by which one assignment sets a part of a node, if there are any."""
    value = node.value
    if name != ITEMS:
        has_table = type(value).__dictoffset__ and not node.kind.is_polled
        if name in torch_private.HOOK_TABLES:  # Its kind empties it, and does not delete it.
            return None
        table = kinds.attributes(value) if has_table else {}
        return (table, name) if name in table else None
    if type(value) is list:
        return value, place
    return (value, node.held[ITEMS][place - 1]) if type(value) is dict and place % 2 else None
