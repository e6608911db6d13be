"""A twin is a module's submodules, made anew to hold one call's tensors. It shares all the rest.

To swap tensors in the user's own module would race with the user's code, since JAX may run a call
later and on another thread. A backward that enters the module again, as a checkpoint's does, would
also find other weights than its forward had.
"""

import functools
import operator
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from torch2jax._modules import module_keys
from torch2jax._modules.constants import Constants
from torch2jax._modules.numpy_arrays import WatchedArrays
from torch2jax._modules.ownership import Ownership
from torch2jax._modules.places import is_sequence, place_of, route_to
from torch2jax._modules.weights import Role, Weight, registered, unusable_if_lazy
from torch2jax._objects import kinds, structure
from torch2jax._objects.kinds import ITEMS, Contents
from torch2jax._objects.structure import Change, Structure
from torch2jax._torch import torch_private


class Edit(NamedTuple):
    """One attribute, entry of a dict, or whole list that a call has changed."""

    name: str
    change: Change
    old: object  # None if there was none. For a list, the members that it had.
    new: object
    is_saved: bool  # Whether it is a parameter or a buffer that `state_dict` has.
    # The name, or that of its dict if it is a new entry whose key is no word. Such a key, as the
    # number of a hook, may be another in every call.
    family: str


def name_of(recorded: Structure, identity: int, entry: str = "") -> str:
    """A node's path in the module, or that of one of its entries, as `mutable=` spells it."""
    path = re.sub(r"\._(modules|parameters|buffers)\[", "[", recorded.path(identity) + entry)
    return re.sub(r"\['(\w+)'\]|\[(\d+)\]", r".\1\2", path).removeprefix(".")


class Blueprint:
    """How to make twins of a module as it is now, and the twins that no call is using."""

    def __init__(
        self,
        module: torch.nn.Module,
        method: object,
        weights: Sequence[Weight],
        changed: Iterable[int],
        is_left_in_place: Callable[[torch.Tensor], bool],
        users_module: torch.nn.Module,
    ) -> None:
        """`changed` has the ids of objects that a call has changed: each twin gets its own."""
        self.module, self.weights = module, weights
        self.ownership = ownership = Ownership(module, method)
        slots = [place_of(module, weight.name) for weight in weights]
        # An attribute is set by its name, since a number has no identity to be found by.
        self.placeholders = [
            None if weight.role is Role.ATTRIBUTE else table[key]
            for weight, (_, table, key) in zip(weights, slots, strict=True)
        ]
        names = {id(tensor): name for name, tensor, _ in registered(module)}
        taken, nodes = set(map(id, self.placeholders)), ownership.structure.nodes
        others = [
            tensor
            for tensor in ownership.structure.arrays()
            if kinds.is_a(tensor, torch.Tensor) and id(tensor) not in taken
            if id(tensor) in names or id(tensor) in ownership.owned
            if not (torch.nn.parameter.is_lazy(tensor) or is_left_in_place(tensor))  # type: ignore[arg-type]
        ]
        own = [*(id(holder) for holder, *_ in slots), *changed]
        self.copied = ownership.needed_for([*taken, *map(id, others)], own)
        self.key_classes = module_keys.key_classes(ownership, self.copied, users_module)
        held = {id(part) for i in self.copied for parts in nodes[i].held.values() for part in parts}
        self.constants = Constants(
            {
                names.get(id(t)) or name_of(ownership.structure, id(t)): t  # type: ignore[misc]
                for t in others
                if id(t) in held
            },
            set(names.values()),
        )
        # A call's tensor has the attributes of the one that it stands for, and shares their values.
        originals = [t for t in (*self.placeholders, *self.constants.originals) if t is not None]
        self.tensor_attributes = [value for t in originals for value in vars(t).values()]
        self.tensor_names = [*(weight.name for weight in weights), *self.constants.names]
        self.arrays = {
            name_of(ownership.structure, id(array)): array
            for array in ownership.structure.arrays()
            if type(array) is np.ndarray and id(array) in ownership.owned
        }
        self.watched_arrays = WatchedArrays(ownership, self.arrays)
        self._watch = Structure([module, method], _only(self.copied | ownership.owned, True))

        parts = list(module.modules())
        self.modes = bytes(bool(part.training) for part in parts)
        self.has_attention = any(isinstance(p, torch.nn.MultiheadAttention) for p in parts)
        tables = torch_private.BACKWARD_HOOK_TABLES
        self.has_backward_hooks = any(vars(part).get(name) for part in parts for name in tables)
        self._idle: list[Twin] = []

    def is_current(self) -> bool:
        return not self._watch.changes() and self.constants.are_current()

    def take(self, tensors: Sequence[object], held: list[object] | None) -> "Twin":
        """A twin that holds `tensors`. It is in use until `release`, or until `held` is dropped."""
        if held and type(loan := held[-1]) is _Loan and loan.is_of(self, tensors):
            twin = loan.twin  # For another row of a loop, with the same weights.
        else:
            try:
                twin = self._idle.pop()
            except IndexError:
                twin = Twin(self)
            if held is not None:
                held.append(_Loan(self._idle, twin, tensors))
        twin.load(tensors)
        twin.may_be_entered = held is not None
        return twin

    def release(self, twin: "Twin") -> None:
        if not twin.may_be_entered:
            next(twin.steps_to_unload(), None)
            self._idle.append(twin)


class _Loan:
    """Gives a twin back when the last graph that could enter it again is gone."""

    def __init__(self, idle: list["Twin"], twin: "Twin", tensors: Sequence[object]) -> None:
        self.twin, self._idle, self._tensors = twin, idle, tensors
        # Python swallows a KeyboardInterrupt that lands in a finalizer. Signals are handled only
        # between bytecodes, so this one is made of built-in iterators: no step yields a
        # value, so `next` runs them all, and returns the dead reference as its default.
        steps = chain(twin.steps_to_unload(), filter(None, map(idle.append, [twin])))
        twin.on_return = weakref.ref(self, functools.partial(next, steps))

    def is_of(self, blueprint: Blueprint, tensors: Sequence[object]) -> bool:
        return self._idle is blueprint._idle and all(map(operator.is_, self._tensors, tensors))


def _only(chosen: set[int], with_tensors: bool) -> structure.Select:
    def select(value: object, held: Contents) -> Contents | None:
        if not (with_tensors if kinds.is_a(value, torch.Tensor) else id(value) in chosen):
            return None
        return {name: parts for name, parts in held.items() if not structure.is_global(name)}

    return select


class Twin:
    """`load` takes the weights, and then the constants."""

    may_be_entered = False  # Whether a backward may have run it since it was loaded.
    on_return: object = None

    def __init__(self, blueprint: Blueprint) -> None:
        ownership = blueprint.ownership
        made = ownership.structure.copies(blueprint.copied, unusable_if_lazy(ownership.module))
        if blueprint.key_classes:
            module_keys.assign(blueprint.key_classes, made)
        self.module: torch.nn.Module = made[id(ownership.module)]
        self.method = made.get(id(ownership.method), ownership.method)
        self._registries: dict[int, torch.nn.Module] = {}
        for part in self.module.modules():
            # On CUDA it would move the weights into one new block, which `torch.func` refuses.
            if isinstance(part, torch.nn.RNNBase):
                vars(part)["flatten_parameters"] = tuple  # The cheapest call that does nothing.
            self._registries |= dict.fromkeys(map(id, torch_private.module_tables(part)), part)
        self._tensors = [*blueprint.placeholders, *blueprint.constants.originals]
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

        self.own = {id(copy) for copy in (*made.values(), *new_tuples)}
        select = _only(self.own | ownership.owned, with_tensors=False)
        self.structure = Structure([self.module, self.method, *blueprint.tensor_attributes], select)
        on_module = self.structure.reachable(map(id, (self.module, self.method)), lambda *_: True)
        self.on_tensors = self.structure.nodes.keys() - on_module  # Objects that weights hold.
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
            if identity in rebuilt or identity not in self.own:
                continue
            for name, parts in node.held.items():
                places = [place for place, part in enumerate(parts) if id(part) in indices]
                slots = [_slot(node, name, place) for place in places]
                if None in slots or any(id(part) in rebuilt for part in parts):
                    self._refilled.append(Change(node, name, parts, ()))
                else:
                    pairs = zip(slots, places, strict=True)
                    self._slots += [(*slot, indices[id(parts[place])]) for slot, place in pairs]  # type: ignore[misc]

    def load(self, tensors: Sequence[object]) -> None:
        if self._cleanups:
            next(self.steps_to_unload(), None)
        if self.may_be_entered:
            list(starmap(operator.setitem, self._unloaded))
            structure.undo(self.structure.changes())
        if self._refilled:
            self._cleanups += *self._emptying, self._swapped.clear
        for table, key, index in self._slots:
            table[key] = tensors[index]
        if self._refilled:
            given = dict(zip(map(id, self._tensors), tensors, strict=True))
            self._swapped |= (made := structure.copies_of(self._rebuilt, given))
            for node, name, parts, _ in self._refilled:
                node.kind.fill(node.value, {name: tuple([made.get(id(p), p) for p in parts])})
        self._stamps = self.structure.stamps()

    def changes(self, tensors: Sequence[object]) -> list[Edit]:
        """What has been assigned since `tensors` were loaded."""
        if self.structure.is_unchanged(self._stamps):
            return []
        swapped = self._swapped or dict(zip(map(id, self._tensors), tensors, strict=True))
        changes = self.structure.changes(self._stamps, swapped, self.own)
        for change in changes:
            if id(change.node.value) in self.own:
                self._cleanups += _steps_to_undo(change)
        return [edit for change in changes for edit in self._edits(change)]

    def _edits(self, change: Change) -> list[Edit]:
        node, name, old, new = change
        numbered: set[str] = set()
        if name != ITEMS:
            pairs = {f".{name}": (old[0] if old else None, new[0] if new else None)}
        elif not kinds.is_a(node.value, dict):
            pairs = {"": (old, node.value)}
        else:
            before, after = (
                {repr(k): v for k, v in zip(p[::2], p[1::2], strict=True)} for p in (old, new)
            )
            pairs = {
                f"[{key}]": (before.get(key), after.get(key))
                for key in before | after
                if not structure.same_parts([before.get(key)], [after.get(key)])
            }
            keys = (repr(key) for key in new[::2] if not kinds.is_a(key, str))
            numbered = {f"[{key}]" for key in keys if key not in before}
        part = self._registries.get(id(node.value))
        return [
            Edit(
                self._name_of(id(node.value), step),
                change,
                was,
                now,
                part is not None and torch_private.is_persistent(part, step[2:-2]),
                self._name_of(id(node.value), "" if step in numbered else step),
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
        return (
            (kinds.attributes(value), name)
            if has_table and name in kinds.attributes(value)
            else None
        )
    if type(value) is list:
        return value, place
    return (value, node.held[ITEMS][place - 1]) if type(value) is dict and place % 2 else None
