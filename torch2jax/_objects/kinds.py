"""Reads and rebuilds one Python object at a time, without running any of its code.

Each `Kind` knows one family of objects. An object of no kind is *closed*: it is never looked into
or copied, and it equals only itself.
"""

import collections
import contextlib
import enum
import functools
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from torch2jax._objects.names import names_in
from torch2jax._torch import signals, torch_private

T = TypeVar("T")

# What an object holds: each attribute's value under its name, and the rest under the names below.
Contents = dict[str, tuple[Any, ...]]
StandIn = Callable[[object], Any]

ITEMS = "[items]"  # A collection's members. A dict's keys and values alternate.
CAPTURED = "[captured]"  # A function's cells, a cell's value, or the owner of a bound method.
DEFAULTS = "[defaults]"
CLASS = "[class]"  # Of a module. Parametrizations and lazy layers assign it.
GLOBAL = "[global] "  # With a name: a global variable that a function's code mentions.
# What code can reach although nothing could put a copy in its place, such as an object's class.
REACHES = "[reaches]"
METHOD = "[method] "  # With a name: the functions behind a class's method or property.

ATOMS = frozenset((type(None), bool, int, str, bytes))
MEMOIZED: type = type(functools.cache(print))

# The built-in types whose members can be read and written here, subclasses first.
_STORAGE: tuple[Any, ...] = (
    *(collections.OrderedDict, collections.defaultdict, dict, collections.deque),
    *(list, tuple, set, frozenset, types.SimpleNamespace, object),
)
# Loggers, threads, paths and the like keep caches and handles that must not be copied.
_CLOSED_PACKAGES = {*sys.stdlib_module_names, "jax", "jaxlib", "numpy", "torch2jax"} - {
    *("__main__", "abc", "argparse", "collections", "typing")
}


def variable_of(entry: str) -> str | None:
    """The attribute or the global that an entry is. None for one such as `ITEMS`."""
    name = entry.removeprefix(GLOBAL)
    return None if name.startswith("[") else name


def per_class(compute: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answers for the latest classes."""
    return functools.lru_cache(1024)(compute)


def attributes(value: object) -> dict[str, Any]:
    """`vars(value)`, which a class's own `__getattribute__` cannot intercept."""
    return object.__getattribute__(value, "__dict__")


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance`, except that it never asks a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def is_installed(module_name: object) -> bool:
    """Whether it is part of Python or of a library, whose globals are its own caches."""
    name = str(module_name)
    package = name.partition(".")[0]
    if name != "__main__" and (package in sys.stdlib_module_names or package == "torch2jax"):
        return True
    module = sys.modules.get(name)
    return module is not None and "-packages" in str(attributes(module).get("__file__"))


def is_closed_package(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _CLOSED_PACKAGES or torch_private.is_machinery(module_name)


def is_script_module(kind: type) -> bool:
    return issubclass(kind, torch.jit.RecursiveScriptModule)


def is_importable(value: object, module: str, qualname: str) -> bool:
    """Whether this name finds this very object, as pickle requires of a class or a function."""
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found is value


def token(value: Any) -> Hashable:
    """Equal for values that a function cannot tell apart. The caller must keep `value` alive."""
    kind: Any = type(value)
    if kind in ATOMS:
        return kind, value
    if issubclass(kind, np.generic):
        return kind, value.tobytes()
    for base in (float, complex, slice):  # 0.0 equals -0.0, and NaN equals nothing.
        if issubclass(kind, base):
            return kind, base.__repr__(value)
    if not issubclass(kind, torch.Tensor):  # Tensors hash, but compare element by element.
        with signals.suppress_errors():
            hash(value)
            return kind, value
    return kind, id(value)


class Kind:
    """The base is an object whose attributes can be read and set, but which cannot be copied."""

    can_copy = False
    is_immutable = False  # Whether `blank` needs the members, because `fill` cannot add them.
    is_glue = False  # Whether it only connects other objects, as a closure or a bound method does.
    is_polled = False  # Whether it holds things in C++, where `watched` cannot show a change.

    def read(self, value: Any) -> Contents:
        return {name: (held,) for name, held in list(attributes(value).items())}

    def watched(self, value: Any) -> list[object]:
        """The objects whose references change whenever the result of `read` does."""
        return [attributes(value)]

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        """A new object for `fill` to complete."""
        raise NotImplementedError

    def fill(self, target: Any, held: Contents) -> None:
        """Set these entries of `target`, and leave its others. An empty attribute is deleted."""
        for name, values in held.items():
            if name.startswith("["):
                continue
            if values:
                attributes(target)[name] = values[0]
            else:
                attributes(target).pop(name, None)


class _Instance(Kind):
    """A built-in collection, or an instance of a class that keeps all its state in Python."""

    def __init__(self, kind: type) -> None:
        self._storage = next(base for base in _STORAGE if issubclass(kind, base))
        self._has_attributes = bool(kind.__dictoffset__)
        self._slots = {
            name: member
            for base in reversed(kind.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType) and name != "__dict__"
        }
        self.is_immutable = issubclass(kind, tuple | frozenset)
        # A copy's finalizer would close the files, or remove the hooks, of the original.
        has_finalizer = any("__del__" in vars(base) for base in kind.__mro__)
        self.can_copy = issubclass(kind, torch.nn.Module) or not has_finalizer

    def read(self, value: Any) -> Contents:
        found, storage = super().read(value) if self._has_attributes else {}, self._storage
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # The slot is empty.
                found[name] = (slot.__get__(value),)
        if issubclass(storage, dict):
            found[ITEMS] = tuple(itertools.chain.from_iterable(list(storage.items(value))))
        elif storage is collections.deque:
            found[ITEMS] = (storage.maxlen.__get__(value), *storage.__iter__(value))
        elif storage not in (object, types.SimpleNamespace):
            found[ITEMS] = tuple(storage.__iter__(value))
        return found

    def watched(self, value: Any) -> list[object]:
        return [value, attributes(value)] if self._has_attributes else [value]

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        members = [tuple(map(stand_in, held[ITEMS]))] if self.is_immutable else []
        return self._storage.__new__(kind, *members)

    def fill(self, target: Any, held: Contents) -> None:
        super().fill(target, {name: held[name] for name in held if name not in self._slots})
        for name in held.keys() & self._slots.keys():
            if held[name]:
                self._slots[name].__set__(target, held[name][0])
            else:
                with contextlib.suppress(AttributeError):
                    self._slots[name].__delete__(target)
        members, storage = held.get(ITEMS), self._storage
        if members is None or self.is_immutable:
            return
        if issubclass(storage, dict):
            storage.clear(target)
            for key, value in zip(members[::2], members[1::2], strict=True):
                storage.__setitem__(target, key, value)
        elif storage is collections.deque:
            storage.__init__(target, members[1:], members[0])
        else:
            storage.__init__(target, members)


class _Module(_Instance):
    """An empty table of hooks is no entry, as if the module made each table with its first hook.

    A module has eleven, so in most models they would be three in four of all the objects to walk.
    """

    def read(self, value: Any) -> Contents:
        found = super().read(value)
        for name in torch_private.HOOK_TABLES:
            if name in found and _is_empty_table(found[name][0]):
                del found[name]
        found[CLASS] = (type(value),)
        return found

    def watched(self, value: Any) -> list[object]:
        table = attributes(value)
        return [value, table, *filter(_is_empty_table, map(table.get, torch_private.HOOK_TABLES))]

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        module = super().blank(kind, held, stand_in)
        attributes(module).update({n: collections.OrderedDict() for n in torch_private.HOOK_TABLES})
        return module

    def fill(self, target: Any, held: Contents) -> None:
        emptied = [name for name in torch_private.HOOK_TABLES if held.get(name) == ()]
        for name in emptied:
            attributes(target)[name].clear()
        super().fill(target, {name: held[name] for name in held if name not in emptied})
        if held.get(CLASS) and type(target) is not held[CLASS][0]:
            object.__setattr__(target, "__class__", held[CLASS][0])


def _is_empty_table(value: object) -> bool:
    return type(value) is collections.OrderedDict and not value


class _Function(Kind):
    can_copy = is_glue = True

    def read(self, value: types.FunctionType) -> Contents:
        found = super().read(value)
        found[CAPTURED] = value.__closure__ or ()
        found[DEFAULTS] = (value.__defaults__, value.__kwdefaults__)
        space = value.__globals__
        if not is_installed(space.get("__name__")):
            names = names_in(value.__code__)
            used = {name: space[name] for name in sorted(names.globals) if name in space}
            found |= {GLOBAL + name: (held,) for name, held in used.items()}
            # Such as `settings.rate`, where `settings` is a Python file of the user's.
            found[REACHES] = tuple(
                member
                for held in used.values()
                if type(held) is types.ModuleType and not is_installed(held.__name__)
                for member in module_members(held, names.attributes)
            )
        return found

    def watched(self, value: types.FunctionType) -> list[object]:
        own = [] if is_installed(value.__globals__.get("__name__")) else [value.__globals__]
        return [value, attributes(value), *own]

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        """The copy has globals of its own if `held` names any, and else shares the original's."""
        space = original.__globals__
        space = dict(space) if any(name.startswith(GLOBAL) for name in held) else space
        cells = tuple(map(stand_in, held[CAPTURED]))
        function = types.FunctionType(original.__code__, space, original.__name__, None, cells)
        function.__qualname__, function.__module__ = original.__qualname__, original.__module__
        return function

    def fill(self, target: Any, held: Contents) -> None:
        super().fill(target, held)
        if DEFAULTS in held:
            target.__defaults__, target.__kwdefaults__ = held[DEFAULTS]
        for name, values in held.items():
            if name.startswith(GLOBAL) and values:
                target.__globals__[name.removeprefix(GLOBAL)] = values[0]
            elif name.startswith(GLOBAL):
                target.__globals__.pop(name.removeprefix(GLOBAL), None)


def module_members(
    module: types.ModuleType, names: Iterable[str], leave_out: Sequence[object] = ()
) -> list[object]:
    space, known = attributes(module), set(map(id, leave_out))
    return [space[name] for name in sorted(names) if name in space and id(space[name]) not in known]


def cell_contents(cell: types.CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # The variable has not been assigned yet.
        return ()


class _Cell(Kind):
    can_copy = is_glue = True

    def read(self, value: types.CellType) -> Contents:
        contents = cell_contents(value)
        return {CAPTURED: contents} if contents else {}

    def watched(self, value: Any) -> list[object]:
        return [value]

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        return types.CellType()

    def fill(self, target: Any, held: Contents) -> None:
        if held.get(CAPTURED):
            (target.cell_contents,) = held[CAPTURED]
        elif CAPTURED in held:
            del target.cell_contents


class _Wrapping(Kind):
    """An object that is made from a few others, and never changes."""

    can_copy = is_immutable = is_glue = True

    def __init__(
        self, name: str, parts: Callable[[Any], tuple[object, ...]], make: Callable[..., object]
    ) -> None:
        """`make` takes the original, and then the stand-ins for its `parts`."""
        self._name, self._parts, self._make = name, parts, make

    def read(self, value: Any) -> Contents:
        return {self._name: self._parts(value)}

    def watched(self, value: Any) -> list[object]:
        return []

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        return self._make(original, *map(stand_in, held[self._name]))


class _Partial(Kind):
    can_copy = is_glue = True

    def read(self, value: Any) -> Contents:
        return super().read(value) | {ITEMS: (value.func, value.args, value.keywords)}

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        return functools.partial.__new__(kind, print)

    def fill(self, target: Any, held: Contents) -> None:
        if ITEMS in held:
            target.__setstate__((*held[ITEMS], attributes(target)))
        super().fill(target, held)


class _Class(Kind):
    """Its methods lead to the globals that they use. Its other attributes are like globals."""

    def read(self, value: type) -> Contents:
        found: Contents = {}
        for name, member in list(vars(value).items()):
            if functions := functions_of(member):
                found[METHOD + name] = functions
            elif not (name.startswith(("__", "_abc_")) or _is_descriptor(member)):
                found[GLOBAL + name] = (member,)
        return found | {REACHES: value.__bases__}

    def watched(self, value: Any) -> list[object]:
        return gc.get_referents(vars(value))  # The table behind that read-only view.


def functions_of(member: Any) -> tuple[object, ...]:
    """The code that runs when this member of a class is used."""
    if is_a(member, property):
        return tuple(filter(None, (member.fget, member.fset)))
    if is_a(member, staticmethod | classmethod | MEMOIZED):
        return (member.__wrapped__,)
    if is_a(member, functools.cached_property | functools.partialmethod):
        return (member.func,)
    return (member,) if is_a(member, types.FunctionType) else ()


def _is_descriptor(member: object) -> bool:
    return any("__get__" in vars(base) for base in type(member).__mro__)


class _Memoized(_Wrapping):
    """What `functools.cache` returns. A copy starts with an empty cache."""

    def __init__(self) -> None:
        super().__init__(
            ITEMS,
            lambda memoized: (memoized.__wrapped__,),
            lambda memoized, function: functools.lru_cache(**memoized.cache_parameters())(function),
        )

    def read(self, value: Any) -> Contents:
        """Only the garbage collector is told of the results, such as a model that was loaded."""
        tables = [part for part in gc.get_referents(value) if part is not attributes(value)]
        results = (list(t.values()) if type(t) is dict else [t] for t in tables)
        return super().read(value) | {REACHES: tuple(itertools.chain.from_iterable(results))}


class _ScriptModule(Kind):
    can_copy = is_polled = True

    def read(self, value: Any) -> Contents:
        return {name: (held,) for name, held in torch_private.script_attributes(value).items()}

    def blank(self, kind: Any, held: Contents, stand_in: StandIn, original: Any = None) -> Any:
        return torch_private.script_shell(original)

    def fill(self, target: Any, held: Contents) -> None:
        for name, values in held.items():
            if values and not name.startswith("["):
                torch_private.set_script_attribute(target, name, values[0])


def _weak_reference(_: object, referent: object) -> object:
    return weakref.ref(set() if referent is None else referent)  # That one is dead at once.


def _referent(proxy: Any) -> tuple[object, ...]:
    """A proxy shows its referent only as the owner of the methods that it passes on."""
    with signals.suppress_errors():
        return (proxy.__sizeof__.__self__,)
    return (None,)


def _proxy(_: object, referent: object) -> object:
    return weakref.proxy(set() if referent is None else referent)


_TENSOR, _CLASS, _FUNCTION = Kind(), _Class(), _Function()
_COMPILED = _Wrapping(ITEMS, lambda f: (torch_private.uncompiled(f),), torch_private.compiled_like)
_BY_EXACT_TYPE: dict[type, Kind] = {
    types.CellType: _Cell(),
    types.MethodType: _Wrapping(
        CAPTURED, lambda m: (m.__func__, m.__self__), lambda _, *parts: types.MethodType(*parts)
    ),
    weakref.ref: _Wrapping(ITEMS, lambda reference: (reference(),), _weak_reference),
    **dict.fromkeys(weakref.ProxyTypes, _Wrapping(ITEMS, _referent, _proxy)),
    functools.partial: _Partial(),
    MEMOIZED: _Memoized(),
    torch.jit.RecursiveScriptModule: _ScriptModule(),
}


@per_class
def kind_of_class(kind: type) -> Kind | None:
    """The kind of a class's instances, unless they are functions or classes."""
    if kind in _BY_EXACT_TYPE:
        return _BY_EXACT_TYPE[kind]
    if issubclass(kind, torch.Tensor):
        return _TENSOR
    if kind is object or issubclass(kind, enum.Enum):
        return None
    for base in () if issubclass(kind, torch.nn.Module) else kind.__mro__:
        module = str(vars(base).get("__module__", "builtins"))
        if is_closed_package(module) and base not in _STORAGE:
            return None
    found = _Module(kind) if issubclass(kind, torch.nn.Module) else _Instance(kind)
    try:
        if found.can_copy:
            found.blank(kind, {ITEMS: ()}, lambda part: part)
    except TypeError:  # Python refuses this for a class that keeps state in C.
        return None
    return found


def kind_of(value: Any) -> Kind | None:
    kind: type = type(value)
    if kind is types.FunctionType:
        if torch_private.uncompiled(value) is not None:
            return _COMPILED
        module = str(value.__globals__.get("__name__"))
        return None if module.partition(".")[0] in ("jax", "numpy") else _FUNCTION
    if issubclass(kind, type):
        is_own = not is_installed(vars(value).get("__module__", "builtins"))
        return _CLASS if is_own or "<locals>" in value.__qualname__ else None
    try:
        return kind_of_class(kind)
    except TypeError:  # Its metaclass has made the class unhashable.
        return None


def is_plain_class(kind: type) -> bool:
    """Whether attributes and members are all that an instance has, so that a copy can stand in."""
    found = kind_of_class(kind)
    return isinstance(found, _Instance) and found.can_copy
