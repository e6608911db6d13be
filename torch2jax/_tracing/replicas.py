"""Private copies of a module, each lent to one call with that call's tensors in it.

Swapping tensors in the user's own module would race between calls, and a backward that re-enters
the module would find other weights than its forward had.
"""

import collections
import copy
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import Any

import torch

from torch2jax import _closures
from torch2jax._programs.program import Tensors
from torch2jax._torch import torch_private
from torch2jax._tracing import snapshot

_RESTORED = (
    dict,
    list,
    set,
    collections.Counter,
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
)
_OPAQUE = (
    torch.nn.Module,
    torch.Tensor,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
)

Slot = tuple[dict[str, torch.Tensor], str]  # A table, and a key in it.
Names = Sequence[Sequence[str]]
Modes = tuple[bool, ...] | None  # Each submodule's `training`, or None for the template's.


def slots_by_name(parts: Iterable[tuple[str, torch.nn.Module]]) -> dict[str, Slot]:
    """Where each parameter and buffer is registered. A tied one has a slot for each name."""
    return {
        f"{prefix}.{key}".lstrip("."): (table, key)
        for prefix, part in parts
        for table in torch_private.module_tables(part)
        for key, tensor in table.items()
        if tensor is not None
    }


def _reachable(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """The attributes of all submodules, and what their containers and helper objects hold.

    Each comes with the path of the submodule's attribute that it was found under.
    """
    pending = [
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
    ]
    seen = set()
    for path, value in pending:
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            inside: Iterable[object] = ()
            if isinstance(value, dict):
                inside = value.values()
            elif isinstance(value, list | tuple):
                inside = value
            elif isinstance(value, functools.partial):
                inside = [value.func, value.args, value.keywords]
            elif not isinstance(value, _OPAQUE) and type(getattr(value, "__dict__", None)) is dict:
                inside = [vars(value)]
            pending += [(path, item) for item in inside]


def duplicate(
    module: torch.nn.Module,
    share_all_tensors: bool,
    swaps: dict[int, torch.Tensor] | None = None,
    fix_closures: bool = False,
) -> torch.nn.Module:
    """A deep copy that shares the registered tensors, and whose closures see the copy.

    `swaps` gives other tensors to stand in it, by the id of those that they replace. With
    `fix_closures`, its closures no longer follow the variables of the code that made them.
    """
    shared: dict[int, object] = {id(t): t for t in (*module.parameters(), *module.buffers())}
    reachable = [value for _, value in _reachable(module)]
    if not share_all_tensors:  # A sparse buffer is a constant, which the user may yet change.
        shared |= {id(t): t.detach().clone() for t in module.buffers() if t.layout != torch.strided}
    copied = {
        id(v) for v in (module, *reachable) if isinstance(v, torch.nn.Module | dict | list | set)
    }

    def is_copied(value: object) -> bool:
        return id(value.__self__ if isinstance(value, types.MethodType) else value) in copied

    functions = {}
    for value in reachable:
        if isinstance(value, types.FunctionType):
            is_local = fix_closures and "<locals>" in value.__qualname__
            function = shared[id(value)] = _closures.as_of_now(value) if is_local else value
            if any(map(is_copied, _closures.captured(value))):
                functions[id(value)] = function
                shared[id(value)] = _closures.with_own_cells(function, lambda _, v: is_copied(v))
        elif isinstance(value, torch.Tensor) and (share_all_tensors or not value.is_leaf):
            shared[id(value)] = value
    shared |= swaps or {}
    try:
        clone = copy.deepcopy(module, memo := dict(shared))
    except Exception:
        shared.update({id(value): value for value in reachable if _is_unique(value)})
        clone = copy.deepcopy(module, memo := dict(shared))
    for key, function in functions.items():
        _closures.replace_captured(
            shared[key], function, lambda v: copy.deepcopy(v, memo) if is_copied(v) else v
        )
    for original, twin in zip(module.modules(), clone.modules(), strict=True):
        torch_private.compile_like(original, twin)
    return clone


def substituted(value: Any, tensors: Mapping[int, object]) -> Any:
    """`value` with tensors replaced by id, in nested plain containers. Unchanged, it is itself."""
    if type(value) not in (dict, list, tuple):
        return tensors.get(id(value), value)
    old = list(value.values()) if isinstance(value, dict) else value
    new = [substituted(item, tensors) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _is_unique(value: object) -> bool:
    """Whether this is a lock, an open file or the like, which copies of the module must share."""
    containers = (torch.nn.Module, torch.Tensor, dict, list, tuple, functools.partial)
    if isinstance(value, (*containers, types.MethodType)):
        return False
    try:
        copy.deepcopy(value)
    except Exception:
        return True
    return False


class Replica:
    """One copy. `names` lists the names of each of its weights."""

    def __init__(self, module: torch.nn.Module, template: torch.nn.Module, names: Names) -> None:
        self.module = module
        by_name = slots_by_name(module.named_modules())
        self._slots = [(*by_name[name], i) for i, tied in enumerate(names) for name in tied]
        self._firsts = [by_name[tied[0]] for tied in names]
        self._placeholders = self.tensors()
        self.weight_ids = set(map(id, self._placeholders))

        shared = {id(value) for _, value in _reachable(template)}
        reachable = list(_reachable(module))
        tables: list[tuple[str, object, torch.nn.Module | None]]
        tables = [(prefix, vars(part), part) for prefix, part in module.named_modules()]
        tables += [
            (p, v, None) for p, v in reachable if type(v) in _RESTORED and id(v) not in shared
        ]
        self._snapshot = snapshot.Snapshot(tables)
        self.registries = {
            id(table) for part in module.modules() for table in torch_private.module_tables(part)
        }
        self._plain_tensors = {
            value: path
            for path, value in reachable
            if isinstance(value, torch.Tensor)
            and not (id(value) in self.weight_ids or value.requires_grad or value.is_inference())
        }
        # Modules also keep weights in plain containers: `torch.nn.LSTM` does.
        marked = dict.fromkeys(self.weight_ids)
        self._aliases = [
            (vars(part), name, value)
            for part in module.modules()
            for name, value in vars(part).items()
            if id(value) not in self.registries and substituted(value, marked) is not value
        ]
        self._unload = [(table, key, table[key]) for table, key, _ in self._slots] + self._aliases
        self._undo: list[Callable[[], None]] = []
        self.on_return: object = None

    def tensors(self) -> list[torch.Tensor]:
        return list(starmap(operator.getitem, self._firsts))

    def steps_to_reset(self) -> Iterator[None]:
        """Running through these forgets the call's tensors, and any cache made from them."""
        return chain(starmap(operator.setitem, self._unload), map(operator.call, self._undo))

    def load(self, tensors: Tensors) -> None:
        # A backward pass, or a call that was interrupted, may have left changes behind.
        for step in snapshot.steps_to_restore(self._snapshot.changed_tables()):
            step()
        self._undo.clear()
        for table, key, index in self._slots:
            table[key] = tensors[index]
        if self._aliases:
            by_id = dict(zip(map(id, self._placeholders), tensors, strict=True))
            for attributes, name, value in self._aliases:
                attributes[name] = substituted(value, by_id)
        self._loaded = self._snapshot.contents()
        self._versions = list(map(torch_private.version, self._plain_tensors))

    def note_changes(self) -> tuple[list[snapshot.Change], list[str]]:
        """What was assigned since `load`, and the plain tensors that were written in place."""
        loaded, self._loaded = self._loaded, []
        tables = self._snapshot.changed_tables(loaded)
        if not (tables or self._versions):
            return [], []
        self._undo += snapshot.steps_to_restore(tables)
        versions = zip(self._plain_tensors.items(), self._versions, strict=True)
        written = [path for (tensor, path), old in versions if torch_private.version(tensor) != old]
        return list(snapshot.changes_in(tables)), written


class Loan:
    """Gives a replica back when the last graph that could re-enter it is gone."""

    def __init__(self, idle: list[Replica], replica: Replica, tensors: Tensors) -> None:
        self.idle, self.replica, self.tensors = idle, replica, tensors
        # Python swallows a KeyboardInterrupt that lands in a finalizer. Signals are handled only
        # between bytecodes, so this one is made of built-in iterators alone: no step yields a true
        # value, so `next` runs them all, and returns the dead reference as its default.
        steps = chain(replica.steps_to_reset(), map(idle.append, [replica]))
        replica.on_return = weakref.ref(self, functools.partial(next, filter(None, steps)))


class Replicas:
    """Copies of `template`, which nothing else may change."""

    def __init__(self, template: torch.nn.Module, names: Names) -> None:
        self.template, self._names = template, names
        self._idle: dict[Modes, list[Replica]] = {}

    def borrow(self, tensors: Tensors, held: list[object] | None, modes: Modes = None) -> Loan:
        """A replica to load `tensors` into, for as long as the loan or `held` lives."""
        idle = self._idle.setdefault(modes, [])
        loan = held[-1] if held else None
        if (
            type(loan) is Loan
            and loan.idle is idle
            and all(map(operator.is_, loan.tensors, tensors))
        ):
            list(loan.replica.steps_to_reset())  # Another row of a loop with shared weights.
            return loan
        try:
            replica = idle.pop()
        except IndexError:
            replica = self._make(modes)
        loan = Loan(idle, replica, tensors)
        if held is not None:
            held.append(loan)
        return loan

    def _make(self, modes: Modes) -> Replica:
        with torch_private.outside_transforms():
            module = duplicate(self.template, share_all_tensors=True)
            for part, training in zip(module.modules(), modes or (), strict=False):
                part.training = training
            return Replica(module, self.template, self._names)
