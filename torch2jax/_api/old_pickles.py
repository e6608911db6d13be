"""Opens the pickles of version 0.1.0, which name private modules that are gone.

Each old class has a stand-in here that only receives the stored attributes. The stand-in for a
wrapper then passes them to today's constructor, so today's classes may change freely.
"""

import collections
import sys
import types
from typing import Any

import torch

from torch2jax._api.check import Report
from torch2jax._api.function import WrappedFunction
from torch2jax._api.legacy import options_from
from torch2jax._api.module import Apply
from torch2jax._api.pickling import labels
from torch2jax._options import Options
from torch2jax._tracing import records
from torch2jax._tracing.calling import Weight
from torch2jax._tracing.module_targets import Trainable, holding

_Sample = collections.namedtuple("_Sample", "shape dtype value")
_Weight = collections.namedtuple("_Weight", "name example trainable is_buffer")


class _Stored(types.SimpleNamespace):
    """The attributes of an old object."""


def _options(state: dict[str, Any]) -> Options:
    # The examples were stored by the spelling of their paths, which also works as a keyword.
    examples = {
        spelling: torch.empty(shape, dtype=dtype, device="meta") if value is None else value
        for spelling, (shape, dtype, value) in state["_examples"]._by_path.items()
    }
    return options_from({**vars(state["_options"]), "example_kw": examples})


class _OldFunction:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        target, kept = state["_target"], labels(state)
        fn = target.source
        if hasattr(target, "_replicas"):
            module, method = target._replicas.template, target._method
            fn = module if method == "__call__" else getattr(module, method)
            kept["__submodules__"] = target._parts
        # Other objects in the pickle may already refer to this one, so it becomes the wrapper.
        self.__class__ = WrappedFunction
        self.__init__(fn, (), _options(state))
        self.__setstate__(kept)


class _OldApply:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        target = state["_target"]
        weights = [Weight(w.name, w.example, w.trainable, w.is_buffer) for w in target.weights]
        module = holding(target._replicas.template, weights)
        method = None if target._method == "__call__" else target._method
        self.__class__ = Apply
        self.__init__(Trainable(module, method), (), _options(state))
        vars(self).update(labels(state))


_MODULES: dict[str, dict[str, object]] = {
    "_arguments": {"Examples": _Stored},
    "_calling": {"Target": _Stored, "Weight": _Weight},
    "_check": {"Report": Report},
    "_convert": {},
    "_function": {"WrappedFunction": _OldFunction},
    "_legacy": {},
    "_module": {"Apply": _OldApply},
    "_module_targets": {"Frozen": _Stored, "Trainable": _Stored},
    "_probe": {"Sample": _Sample},
    "_replicas": {"Replicas": _Stored},
    "_tape": {},
    "_trees": {"Record": records.Record, "_make_named_tuple": records.named_tuple},
}


def install(public: dict[str, object]) -> None:
    """Make the old modules importable. Each also has the `public` functions, wherever they were."""
    for name, contents in _MODULES.items():
        module = types.ModuleType(f"torch2jax.{name}", __doc__)
        vars(module).update(public | contents)
        sys.modules[module.__name__] = module
