"""Keeps a walk out of the attributes that no reachable code names.

A method of a trainer can reach the trainer's dataset, logs and threads, and most likely uses none
of them. A walk therefore starts with no names, learns those of each function that it meets and of
each method that is named, and follows an attribute only once its name has come up.
"""

import collections
import operator
import types
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torch2jax._objects import kinds
from torch2jax._objects.names import Names, names_in
from torch2jax._torch import torch_private

# Code with one of these looks an attribute up by a string.
_BY_STRING = frozenset({"getattr", "hasattr", "setattr", "attrgetter", "methodcaller"})
# Code with one of these can reach every attribute of an object.
_ALL_BY_FUNCTION = frozenset({"vars", "dir", "eval", "exec", "asdict", "astuple", "globals"})
_ALL_BY_ATTRIBUTE = frozenset({"__dict__", "asdict", "astuple", "getmembers"})
# Python calls other special methods without their being named. These name every attribute, and no
# computation calls them on an object that exists already.
_NO_PART_OF_A_CALL = frozenset(
    f"__{name}__"
    for name in (
        *("init", "post_init", "new", "del", "init_subclass", "repr", "str", "dir", "eq", "hash"),
        *("getstate", "setstate", "reduce", "reduce_ex", "deepcopy", "copy", "replace"),
    )
)
_COLLECTIONS = (list, dict, collections.deque, collections.defaultdict)
# The methods of `nn.Module` are left out, or `net.eval()` would name every class's `train`.
_MODULE_NAMES = frozenset({"forward", "training", "_compiled_call_impl"})


class Reach:
    """The names that one walk has come upon. Pass a new one to each `Structure`."""

    def __init__(
        self, roots: Iterable[object] = (), whole: Container[int] = (), for_reading: bool = False
    ) -> None:
        """A string among the `roots` is a method that will be called, such as `"encoder.embed"`.

        The objects whose ids are in `whole` are followed in every attribute. A walk `for_reading`
        stays out of what the code only writes to, such as a log.
        """
        methods = [root for root in roots if type(root) is str]
        self.named = {part for name in methods for part in name.split(".")} | _MODULE_NAMES
        self.named |= set(torch_private.MODULE_TABLES)
        self.read = set(self.named)
        self.written: set[str] = set()
        self.counted: set[str] = set()
        # For the id of a closure's cell, or of a default argument that can change: its variable.
        self.variables: dict[int, str] = {}
        self._whole, self._for_reading = whole, for_reading
        self._strings: set[str] = set()
        self._affixes: tuple[str, ...] = ()  # The constant parts of names such as f"layer{i}".
        self._uses_strings = self._names_everything = False
        self._unnamed_methods: dict[str, list[object]] = {}
        self._seen: dict[int, object] = {}
        self._is_filtered: dict[type, bool] = {}

    def follows(self, holder: object, name: str, parts: Sequence[object]) -> bool:
        """Whether the code that has been met so far can reach this entry of `holder`."""
        kind = type(holder)
        if name.startswith((kinds.GLOBAL, kinds.METHOD)):
            member = name.partition(" ")[2]
            if not (kind is types.FunctionType or _is_special(member) or self._is_named(member)):
                return False
        elif kind is not types.CellType:
            if name[0] == "[" or not self._is_filtered.get(kind) or id(holder) in self._whole:
                return True
            if not self._is_named(name):
                return False
        return not (self._for_reading and self.is_only_written(holder, name, parts))

    def is_only_written(self, holder: object, name: str, parts: Sequence[object]) -> bool:
        """Whether the entry is a collection that the code adds to and never reads, as a log is."""
        if type(parts[0]) not in _COLLECTIONS:
            return False
        name = self.variables.get(id(holder)) or name.removeprefix(kinds.GLOBAL)
        return name in self.written and name not in self.read

    def _is_named(self, name: str) -> bool:
        if self._names_everything or name in self.named:
            return True
        return name.startswith(self._affixes) or name.endswith(self._affixes)

    def meet(self, value: Any) -> None:
        """The walk has come to this object."""
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            self._meet_code(value)
        elif kind in (operator.attrgetter, operator.methodcaller):
            for part in value.__reduce__()[1]:
                self.meet_string(str(part))
            self._uses_strings = True
        elif kind not in self._is_filtered:
            self._meet_code(kind)
            # A library's functions read its objects in ways that no walk sees.
            is_own = kind is types.SimpleNamespace or not kinds.is_installed(kind.__module__)
            is_module = issubclass(kind, torch.nn.Module)
            self._is_filtered[kind] = is_own or (is_module and not kinds.is_script_module(kind))

    def meet_string(self, string: str) -> None:
        """The walk has come to this string, which `getattr` might get."""
        self._strings.update(string.split("."))

    def settle(self) -> None:
        """Meet the methods that have been named since, and those that they name."""
        while True:
            if self._uses_strings:
                self._name_by_strings(self._strings)
            due = [n for n in self._unnamed_methods if self._is_named(n)]
            if not due:
                return
            for name in due:
                for member in self._unnamed_methods.pop(name):
                    self._meet_code(member)

    def _name_by_strings(self, strings: Iterable[str]) -> None:
        self.named.update(strings)
        self.read.update(strings)

    def _meet_code(self, value: Any, library_depth: int = 2) -> None:
        """Learn the names of a function, or file the methods of a class until they are named."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kinds.is_a(value, type):
            for name, members in _methods_of(value).items():
                for member in members:
                    if _is_special(name):
                        self._meet_code(member)
                    else:
                        self._unnamed_methods.setdefault(name, []).append(member)
        elif type(value) is types.FunctionType:
            self._meet_function(value, library_depth)

    def _meet_function(self, function: types.FunctionType, library_depth: int) -> None:
        code, space = function.__code__, function.__globals__
        module = str(space.get("__name__"))
        is_own = not kinds.is_installed(module)
        defaults = _changeable_defaults(function) if is_own else {}
        names = names_in(code, frozenset(defaults.values()))
        cells = function.__closure__ or ()
        self.variables.update(zip(map(id, cells), code.co_freevars, strict=True))
        self.variables.update(defaults)
        self._learn(names, is_own)

        # A helper that is given `self` reads attributes too, and a decorator hides its function.
        called = [part for cell in cells for part in kinds.cell_contents(cell)]
        if is_own or (library_depth and not module.startswith("torch.")):
            called += [space[name] for name in names.globals if name in space]
        for value in called:
            if type(value) is types.ModuleType and not kinds.is_installed(value.__name__):
                called += kinds.module_members(value, names.attributes, leave_out=called)
            elif type(value) is types.FunctionType:
                is_users = not kinds.is_installed(value.__globals__.get("__name__"))
                is_kin = str(value.__module__).partition(".")[0] == module.partition(".")[0]
                if is_own or is_users or is_kin:
                    self._meet_code(value, library_depth - (not is_own))
            elif is_own and kinds.kind_of(value):
                self.meet(value)

    def _learn(self, names: Names, is_own: bool) -> None:
        self.named |= names.attributes
        self.read |= names.read
        self.written |= names.written
        if not _BY_STRING.isdisjoint(names.globals | names.attributes):
            self._name_by_strings(names.strings)
            self._uses_strings |= is_own
            if is_own:
                self._affixes += tuple(s for s in names.strings if s.isidentifier())
        if is_own:
            self.counted |= names.counted
            self._strings |= names.strings
            self._names_everything |= not (
                _ALL_BY_FUNCTION.isdisjoint(names.globals)
                and _ALL_BY_ATTRIBUTE.isdisjoint(names.attributes)
            )


def _changeable_defaults(function: types.FunctionType) -> dict[int, str]:
    """As in `def f(x, seen=[])`: for the id of each such default, the name of its parameter."""
    code = function.__code__
    names, values = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    pairs = *zip(names[::-1], values[::-1], strict=False), *(function.__kwdefaults__ or {}).items()
    changeable = list | dict | set | collections.deque | np.ndarray
    return {id(value): name for name, value in pairs if kinds.is_a(value, changeable)}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name not in _NO_PART_OF_A_CALL


def _methods_of(kind: type) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for base in kind.__mro__:
        package = str(vars(base).get("__module__", "builtins"))
        is_foreign = kinds.is_closed_package(package) or issubclass(base, torch.Tensor)
        if base is not torch.nn.Module and not (is_foreign and kinds.is_installed(package)):
            for name, member in list(vars(base).items()):
                found.setdefault(name, []).extend(kinds.functions_of(member))
    return {name: members for name, members in found.items() if members}
