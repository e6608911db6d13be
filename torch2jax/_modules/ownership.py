"""Which of the objects that a module can reach are its own, and which a copy of it must share.

A copy is another object: whoever holds the original does not see it. So what other code can reach
too is never copied without need. That is whatever a closure, a global or a hook holds.
"""

import collections
import sys
import types
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch2jax._objects import kinds, structure
from torch2jax._objects.kinds import CAPTURED, DEFAULTS, ITEMS
from torch2jax._objects.names import names_in
from torch2jax._objects.reach import Reach
from torch2jax._objects.structure import Node, Structure, is_global
from torch2jax._torch import torch_private

# What no code names is looked into all the same, up to these sizes.
_FEW_OBJECTS, _FEW_BYTES = 256, 2**20
_SIZED: tuple[Any, ...] = list, tuple, dict, set, frozenset, collections.deque


class _ModuleReach(Reach):
    """Leaves out only what is both unnamed and large, such as a trainer with its dataset.

    A library may build the name of an attribute, and a copy of a module has other uses than a call.
    """

    def __init__(self, module: torch.nn.Module, method: object, only_named: bool) -> None:
        super().__init__([method] if isinstance(method, str) else ())
        self._only_named, self._is_small = only_named, dict[int, bool]()
        self._own = set(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
        for train in {type(part).train for part in module.modules()} - {torch.nn.Module.train}:
            self.meet(train)

    def follows(self, holder: object, name: str, parts: Sequence[object]) -> bool:
        if super().follows(holder, name, parts):
            return True
        if is_global(name) or (self._only_named and id(parts[0]) not in self._own):
            return False
        if id(parts[0]) not in self._is_small:
            self._is_small[id(parts[0])] = _is_small(parts[0], self._own)
        return self._is_small[id(parts[0])]


def _is_small(start: object, left_out: Container[int]) -> bool:
    pending: list[Any] = [start]
    seen, size = set(), 0
    for value in pending:
        if structure.is_scalar(value) or id(value) in seen or id(value) in left_out:
            continue
        seen.add(id(value))
        base = next((base for base in _SIZED if kinds.is_a(value, base)), None)
        if kinds.is_a(value, np.ndarray):
            size += np.asarray(value).nbytes
        elif kinds.is_a(value, torch.Tensor):
            with torch_private.plain_tensors():
                size += value.numel() * value.itemsize
        if size > _FEW_BYTES or len(seen) + (base.__len__(value) if base else 0) > _FEW_OBJECTS:
            return False
        kind = kinds.kind_of(value)
        for name, parts in kind.read(value).items() if kind else ():
            if not is_global(name) and name not in torch_private.HOOK_TABLES:
                pending += parts
    return True


class ThroughOnly(Reach):
    """For a walk that goes only through the entries that hold one of some objects."""

    def __init__(self, identities: set[int]) -> None:
        super().__init__()
        self._identities = identities

    def follows(self, holder: object, name: str, parts: Sequence[object]) -> bool:
        return not self._identities.isdisjoint(map(id, parts))

    def _ignore(self, *args: object) -> None:
        """It needs no names."""

    meet = meet_string = settle = _ignore  # type: ignore[assignment]


class Ownership:
    """All its sets hold ids."""

    def __init__(
        self, module: torch.nn.Module, method: object = None, only_named: bool = False
    ) -> None:
        self.module, self.method = module, method
        self._reach = _ModuleReach(module, method, only_named)
        self.follows: Callable[..., bool] = self._reach.follows
        self.structure = recorded = Structure([module, method], structure.everything, self._reach)
        self.prefixes = {id(part): prefix for prefix, part in module.named_modules()}
        nodes = recorded.nodes
        parts = [nodes[identity] for identity in self.prefixes]
        self.tables = self._held(parts, torch_private.MODULE_TABLES)
        hook_tables = self._held(parts, torch_private.HOOK_TABLES)
        hooks = self._held((nodes[i] for i in hook_tables if i in nodes), [ITEMS])
        self.hook_numbers = {
            n for i in hook_tables if i in nodes for n in nodes[i].held[ITEMS][::2]
        }

        def is_attribute(node: Node, name: str) -> bool:
            return not (node.kind.is_glue or is_global(name) or id(node.value) in hook_tables)

        def is_outside(node: Node, name: str) -> bool:
            return id(node.value) not in self.prefixes

        inner = recorded.reachable([id(module)], is_attribute)
        glue = [node for node in nodes.values() if node.kind.is_glue]
        by_name = self._library_globals() | {
            id(part)
            for node in nodes.values()
            for name in filter(is_global, node.held)
            for part in node.held[name]
        }
        by_name = recorded.reachable(by_name, is_outside) - self.prefixes.keys() - self.tables
        cells = [node for node in glue if kinds.is_a(node.value, types.CellType)]
        variables = self._held(cells, [CAPTURED])
        self.captured = recorded.reachable(variables, is_outside) - self.prefixes.keys()
        self.public = by_name | recorded.reachable(variables | (nodes.keys() - inner), is_outside)
        self.public -= self.prefixes.keys() | self.tables
        # What the module alone can reach. A call's changes to these are its state.
        self.owned = inner - self.public
        # What a copy of the module may have a copy of, if it leads to a submodule or to a tensor.
        arguments = self._held(glue, [DEFAULTS, ITEMS])
        arguments = {i for i in arguments if i in nodes and type(nodes[i].value) in (tuple, dict)}
        self._may_copy = ((inner | hooks) - by_name) | arguments | {id(n.value) for n in glue}

    @staticmethod
    def _held(nodes: Iterable[Node], names: Iterable[str]) -> set[int]:
        return {id(part) for node in nodes for name in names for part in node.held.get(name, ())}

    def _library_globals(self) -> set[int]:
        """Such as a sentinel that a library compares by identity, or a table that it fills."""
        names = {
            value.__globals__.get("__name__")
            if kinds.is_a(value, types.FunctionType)
            else type(value).__module__
            for value in self.structure.values()
        }
        modules = [sys.modules.get(name) for name in names if kinds.is_installed(name)]
        return {id(value) for m in modules if m for value in list(kinds.attributes(m).values())}

    def is_named(self, holder: object, name: str) -> bool:
        return Reach.follows(self._reach, holder, name, ())

    def named(self) -> set[int]:
        """The objects that the module's code can reach by the names that it uses."""
        roots = map(id, self.structure.roots)
        return self.structure.reachable(roots, lambda node, name: self.is_named(node.value, name))

    def changeable(self) -> set[int]:
        """What it owns, but for the objects that hold nothing, and are there for their identity."""
        nodes = self.structure.nodes
        return {
            identity
            for identity in self.owned & nodes.keys()
            if not (nodes[identity].kind.is_glue or nodes[identity].kind.is_immutable)
            if nodes[identity].held or kinds.is_a(nodes[identity].value, types.SimpleNamespace)
        }

    def _passes(self, node: Node, name: str) -> bool:
        return id(node.value) in self._may_copy and not is_global(name)

    def needed_for(self, replaced: set[int], copied: Iterable[int] = ()) -> set[int]:
        """The nodes to copy, for new submodules that hold others in place of the `replaced`."""
        nodes = self.structure.nodes
        chosen = {i for i in (*self.prefixes, *self.tables, *copied) if i in nodes}
        chosen = {i for i in chosen if nodes[i].kind.can_copy}
        chosen |= self.structure.leading_to([*chosen, *replaced], self._passes)

        def is_copied(node: Node, name: str) -> bool:
            is_replaced = id(node.value) in chosen or id(node.value) in replaced
            return is_replaced and not is_global(name)

        return chosen & self.structure.reachable(map(id, self.structure.roots), is_copied)

    def private_copy(
        self, given: Mapping[int, object], fixes_variables: bool = False
    ) -> tuple[torch.nn.Module, Any]:
        """The module and the method, with copies of all that the module owns.

        With `fixes_variables`, its closures no longer follow the variables of the code that made
        them, except for those that they assign themselves.
        """
        nodes = self.structure.nodes
        copied = self.changeable()
        if fixes_variables:
            copied |= {i for i, node in nodes.items() if kinds.is_a(node.value, types.CellType)}
            copied -= self.assigned_cells()
        made = self.structure.copies(self.needed_for(set(given), copied), given)
        for identity in given.keys() & nodes.keys():  # A new tensor has the old one's attributes.
            table = vars(given[identity])
            table.update({name: made.get(id(value), value) for name, value in table.items()})
        return made[id(self.module)], made.get(id(self.method), self.method)

    def functions(self) -> set[types.FunctionType]:
        """The module's own code, which is the methods of its objects and the functions in them.

        Constructors are left out, since they name every attribute, and so is torch's own code.
        """
        values = [node.value for node in self.structure.nodes.values()]
        bases = {base for kind in set(map(type, values)) for base in kind.__mro__}
        members = [member for base in bases for member in vars(base).values()]
        members += [member.fget for member in members if kinds.is_a(member, property)]
        return {
            each
            for each in (*values, *members)
            if type(each) is types.FunctionType and each.__name__ != "__init__"
            if not str(each.__globals__.get("__name__")).startswith(("torch.", "collections"))
        }

    def assigned_cells(self) -> set[int]:
        """The variables that its closures assign themselves, with `nonlocal`."""
        return {
            id(cell)
            for function in self.structure.values()
            if type(function) is types.FunctionType and function.__closure__
            for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True)
            if name in names_in(function.__code__).assigned
        }

    def is_bypassed(self, chosen: set[int], replaced: Iterable[int]) -> bool:
        """Whether a copy of the `chosen` nodes can still reach an original that it replaces."""
        holders = self.structure.holders()
        return any(
            holder not in chosen or is_global(name)
            for identity in (*self.prefixes, *replaced)
            for holder, name in holders.get(identity, ())
        )
