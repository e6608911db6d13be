"""The names that pickles of layers, containers and reports refer to. They stay where they are.

Nothing here is for a program to call.
"""

from torch2jax._api.architecture import rebuild_architecture
from torch2jax._api.check import Report
from torch2jax._calling.layouts import (
    AttributeLayout,
    Constant,
    FieldLayout,
    Notes,
    Part,
    Place,
    TorchLayout,
)
from torch2jax._calling.records import Origin
from torch2jax._calling.static_values import StaticValue

__all__ = [
    "AttributeLayout",
    "Constant",
    "FieldLayout",
    "Notes",
    "Origin",
    "Part",
    "Place",
    "Report",
    "StaticValue",
    "TorchLayout",
    "rebuild_architecture",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
