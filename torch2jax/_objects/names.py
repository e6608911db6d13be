"""Lists the names that a function's code uses. This is the one file that reads bytecode."""

import dis
import functools
import types
from typing import Any, NamedTuple

# These add to a collection, and tell the caller nothing of what is in it.
_ADDING_METHODS = frozenset({"append", "appendleft", "extend"})
# These change a collection, and may also tell what was in it.
_TAKING_METHODS = frozenset(
    {"pop", "popleft", "popitem", "remove", "insert", "clear", "setdefault", "add", "update"}
)


class Names(NamedTuple):
    """Those of one function, and of the functions that are defined inside it."""

    attributes: frozenset[str]
    globals: frozenset[str]
    strings: frozenset[str]  # Its constants, which `getattr` could take for names.
    # The attributes and variables whose values it may use. `self.calls += 1` and
    # `self.log.append(x)` use neither `calls` nor `log`.
    read: frozenset[str]
    # The attributes and variables that it assigns, or whose contents it changes.
    written: frozenset[str]
    assigned: frozenset[str]  # The variables of a closure that it assigns, as with `nonlocal`.
    counted: frozenset[str]  # The attributes and variables in what it gives to `len`.


@functools.lru_cache(4096)
def names_in(code: types.CodeType, parameters: frozenset[str] = frozenset()) -> Names:
    """Of its local variables, only these `parameters` count."""
    steps = list(dis.get_instructions(code))
    named = [step for step in steps if step.opcode in dis.hasname or "_DEREF" in step.opname]
    for step in filter(lambda step: "LOAD_FAST" in step.opname, steps if parameters else ()):
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Two, in 3.13.
        named += [step._replace(argval=name) for name in loaded if name in parameters]
    attributes = {s.argval for s in named if s.opname.endswith(("_ATTR", "_METHOD", "_FROM"))}
    variables = {step.argval for step in named if step.opname.endswith(("_GLOBAL", "_NAME"))}

    # In `a.b.c = 1`, the source of `a` and of `a.b` begins where that of the whole target begins.
    stores = {_start(step) for step in steps if step.opname.startswith(("STORE_", "DELETE_"))}
    blind = stores | {_start(step) for step in named if step.argval in _ADDING_METHODS}
    changing = blind | {_start(step) for step in named if step.argval in _TAKING_METHODS}
    blind.discard(None)  # Without columns, as under `-X no_debug_ranges`, every use is a read.
    read = {s.argval for s in named if _start(s) not in blind or s.argval in _ADDING_METHODS}
    written = {step.argval for step in named if _start(step) in changing}

    # A constant key counts as a name too: `stats["calls"] += 1` does not read "calls".
    items = [step.positions for step in steps if step.opname == "STORE_SUBSCR"]
    for step in steps:
        if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            is_target = any(_encloses(item, step.positions) for item in items)
            (written if is_target else read).add(step.argval)

    assigned = {step.argval for step in named if step.opname == "STORE_DEREF"}

    lengths = filter(None, (_start(step) for step in named if step.argval == "len"))
    arguments = {(line, column + len("len(")) for line, column in lengths}
    counted = {step.argval for step in named if _start(step) in arguments}

    found = [attributes, variables, set(_strings(code.co_consts)), read, written, assigned, counted]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(found, names_in(constant), strict=True):
                own |= inner
    return Names(*map(frozenset, found))


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _encloses(outer: Any, inner: Any) -> bool:
    if None in (*outer, *inner):
        return False
    begins_before = (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset)
    outer_end, inner_end = ((each.end_lineno, each.end_col_offset) for each in (outer, inner))
    return begins_before and outer_end >= inner_end


def _strings(constants: tuple[object, ...] | frozenset[object]) -> list[str]:
    found = []
    for constant in constants:
        if isinstance(constant, str):
            found += constant.split(".")
        elif isinstance(constant, tuple | frozenset):
            found += _strings(constant)
    return found
