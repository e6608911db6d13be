"""Copies of a Python function that have variables of their own."""

import dis
import types
from collections.abc import Callable
from typing import Any

_UNSET = object()


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def captured(function: types.FunctionType) -> list[Any]:
    """The values of its closure's variables and of its defaults."""
    cells = [
        value for cell in function.__closure__ or () if (value := _contents(cell)) is not _UNSET
    ]
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def with_own_cells(function: Any, wanted: Callable[[str, Any], bool]) -> types.FunctionType:
    """A copy in which each variable with `wanted(name, value)` no longer follows the original."""
    closure = tuple(
        types.CellType(value)
        if (value := _contents(cell)) is not _UNSET and wanted(name, value)
        else cell
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    )
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    twin.__dict__.update(function.__dict__)
    return twin


def replace_captured(twin: Any, original: Any, replace: Callable[[Any], Any]) -> None:
    """Map the defaults of a copy, and the variables that it does not share with `original`."""
    for cell, theirs in zip(twin.__closure__ or (), original.__closure__ or (), strict=True):
        if cell is not theirs:
            cell.cell_contents = replace(cell.cell_contents)
    twin.__defaults__ = twin.__defaults__ and tuple(map(replace, twin.__defaults__))
    if twin.__kwdefaults__:
        twin.__kwdefaults__ = {name: replace(value) for name, value in twin.__kwdefaults__.items()}


def as_of_now(function: Any) -> Any:
    """The function with its variables as they are now, but for those that it assigns itself."""
    if not isinstance(function, types.FunctionType) or not function.__closure__:
        return function
    assigned = assigned_by(function)
    return with_own_cells(function, lambda name, _: name not in assigned)


def assigned_by(function: types.FunctionType) -> set[str]:
    """The variables of closures that it, or a function inside it, assigns."""
    assigned, codes = set(), [function.__code__]
    for code in codes:
        assigned |= {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return assigned
