"""Private copies of a module, each lent to one call with that call's tensors in it.

Swapping tensors in the user's own module would race between calls, and a backward that re-enters
the module would find other weights than its forward had.
"""

import collections
import copy
import functools
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from torch2jax import _closures
from torch2jax._programs.program import Tensors
from torch2jax._torch import torch_private

_RESTORED = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
_OPAQUE = (
    torch.nn.Module,
    torch.Tensor,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
)

Slot = tuple[Any, Any]  # A table, and a key in it.


def slots_by_name(parts: Iterable[tuple[str, torch.nn.Module]]) -> dict[str, Slot]:
    """Where each parameter and buffer is registered. A tied one has a slot for each name."""
    return {
        f"{prefix}.{key}".lstrip("."): (table, key)
        for prefix, part in parts
        for table in torch_private.module_tables(part)
        for key, tensor in table.items()
        if tensor is not None
    }


def _reachable(module: torch.nn.Module) -> Iterator[Any]:
    """The attributes of all submodules, and what their containers and helper objects hold."""
    pending = [value for part in module.modules() for value in vars(part).values()]
    seen = set()
    for value in pending:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, dict):
                pending += value.values()
            elif isinstance(value, list | tuple):
                pending += value
            elif isinstance(value, functools.partial):
                pending += [value.func, value.args, value.keywords]
            elif not isinstance(value, _OPAQUE) and type(getattr(value, "__dict__", None)) is dict:
                pending.append(vars(value))


def duplicate(
    module: torch.nn.Module, share_all_tensors: bool, swaps: dict[int, torch.Tensor] | None = None
) -> torch.nn.Module:
    """A deep copy that shares the registered tensors, and whose closures see the copy.

    `swaps` gives other tensors to stand in it, by the id of those that they replace.
    """
    shared: dict[int, Any] = {id(t): t for t in (*module.parameters(), *module.buffers())}
    reachable = list(_reachable(module))
    copied = {
        id(v) for v in (module, *reachable) if isinstance(v, torch.nn.Module | dict | list | set)
    }

    def is_copied(value: Any) -> bool:
        return id(value.__self__ if isinstance(value, types.MethodType) else value) in copied

    functions = [
        value
        for value in reachable
        if isinstance(value, types.FunctionType) and any(map(is_copied, _closures.captured(value)))
    ]
    for function in functions:
        shared[id(function)] = _closures.with_own_cells(function, lambda _, value: is_copied(value))
    for value in reachable:
        if isinstance(value, torch.Tensor) and (share_all_tensors or not value.is_leaf):
            shared[id(value)] = value
    shared |= swaps or {}
    try:
        clone = copy.deepcopy(module, memo := dict(shared))
    except Exception:
        shared.update({id(value): value for value in reachable if _is_unique(value)})
        clone = copy.deepcopy(module, memo := dict(shared))
    for function in functions:
        _closures.replace_captured(
            shared[id(function)], function, lambda v: copy.deepcopy(v, memo) if is_copied(v) else v
        )
    for original, twin in zip(module.modules(), clone.modules(), strict=True):
        torch_private.compile_like(original, twin)
    return clone


def _substituted(value: Any, tensors: dict[int, Any]) -> Any:
    """`value` with tensors replaced by id, in nested plain containers. Unchanged, it is itself."""
    if type(value) not in (dict, list, tuple):
        return tensors.get(id(value), value)
    old = list(value.values()) if isinstance(value, dict) else value
    new = [_substituted(item, tensors) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _is_unique(value: Any) -> bool:
    """Whether this is a lock, an open file or the like, which copies of the module must share."""
    containers = (torch.nn.Module, torch.Tensor, dict, list, tuple, functools.partial)
    if isinstance(value, (*containers, types.MethodType)):
        return False
    try:
        copy.deepcopy(value)
    except Exception:
        return True
    return False


class _Snapshot:
    """What some containers hold. Most calls change none, and looking is cheaper than restoring."""

    def __init__(self, tables: list[Any]) -> None:
        self._tables, self._copies = tables, [copy.copy(table) for table in tables]
        self._sizes = list(map(len, tables))
        self._contents = [table for table in tables if table]
        self._contents += [table.values() for table in self._contents if isinstance(table, dict)]
        self._items = list(chain.from_iterable(self._contents))

    def restore(self) -> None:
        same_sizes = list(map(len, self._tables)) == self._sizes
        if same_sizes and all(map(operator.is_, chain.from_iterable(self._contents), self._items)):
            return
        for table, pristine in zip(self._tables, self._copies, strict=True):
            if table or pristine:  # Most are a module's empty tables of hooks.
                table.clear()
                (table.update if isinstance(table, dict | set) else table.extend)(pristine)


class Replica:
    def __init__(self, template: torch.nn.Module, names: Sequence[Sequence[str]]) -> None:
        self.module = duplicate(template, share_all_tensors=True)
        self.parts = list(self.module.modules())
        by_name = slots_by_name(self.module.named_modules())
        self._slots = [[by_name[name] for name in aliases] for aliases in names]
        tables: list[Any] = [vars(part) for part in self.parts]
        shared = set(map(id, _reachable(template)))
        for value in _reachable(self.module):
            if type(value) in _RESTORED and id(value) not in shared:
                tables.append(value)
        self._snapshot = _Snapshot(tables)
        self._placeholders = self.tensors()
        # Modules also keep weights in plain containers: `torch.nn.LSTM` does.
        registered = {id(table) for slots in self._slots for table, _ in slots}
        marked = dict.fromkeys(map(id, self._placeholders))
        self._aliases = [
            (vars(part), name, value)
            for part in self.parts
            for name, value in vars(part).items()
            if id(value) not in registered and _substituted(value, marked) is not value
        ]

    def _fill(self, tensors: Tensors) -> None:
        for slots, tensor in zip(self._slots, tensors, strict=True):
            for table, key in slots:
                table[key] = tensor

    def load(self, tensors: Tensors) -> None:
        self._fill(tensors)
        if self._aliases:
            by_id = dict(zip(map(id, self._placeholders), tensors, strict=True))
            for attributes, name, value in self._aliases:
                attributes[name] = _substituted(value, by_id)

    def tensors(self) -> list[Any]:
        return [slots[0][0][slots[0][1]] for slots in self._slots]

    def reset(self) -> None:
        """Forget the call's tensors, and any cache that it made from them."""
        self._fill(self._placeholders)
        for attributes, name, value in self._aliases:
            attributes[name] = value
        self._snapshot.restore()


class _Loan:
    """Gives a replica back when the last graph that could re-enter it is gone."""

    def __init__(self, idle: list[Replica], replica: Replica, tensors: Tensors) -> None:
        self.idle, self.replica, self.tensors = idle, replica, tensors

    def __del__(self) -> None:
        self.replica.reset()
        self.idle.append(self.replica)


class Replicas:
    """Copies of a module as it was at wrapping. `names` lists the names of each of its tensors."""

    def __init__(self, module: torch.nn.Module, names: Sequence[Sequence[str]]) -> None:
        self.template, self._names = duplicate(module, share_all_tensors=False), names
        self._idle: list[Replica] = []

    def borrow(self, tensors: Tensors, held: list[Any] | None) -> _Loan:
        """A replica that holds `tensors`, for as long as the loan or `held` lives."""
        loan = held[-1] if held else None
        if loan and all(map(operator.is_, loan.tensors, tensors)):
            loan.replica.reset()  # Another row of a loop with shared weights.
        else:
            try:
                replica = self._idle.pop()
            except IndexError:
                with torch_private.outside_transforms():
                    replica = Replica(self.template, self._names)
            loan = _Loan(self._idle, replica, tensors)
            if held is not None:
                held.append(loan)
        loan.replica.load(tensors)
        return loan
