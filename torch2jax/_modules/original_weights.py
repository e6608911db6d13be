"""Refuses a call that reads the user's own weight, where JAX has supplied another value for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._modules.weights import Weight
from torch2jax._programs import audit
from torch2jax._programs.program import Nodes
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory

# These read no values, so `net.weight.device` is fine.
_DESCRIBE = {"size", "dim", "numel", "__len__", "is_floating_point", "__hash__", "element_size"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}


def _refusal(weight: Weight) -> BridgeError:
    table = "params" if weight.trainable else "state"
    return BridgeError(
        f"reads the original module's own {weight.name} instead of {table}[{weight.name!r}], "
        "through a global, a closure or a view made earlier. Read it from `self` instead."
    )


def refuse_in_graph(nodes: Nodes, originals: Mapping[int, Weight]) -> None:
    """For every call. It finds a trainable weight by whatever route, if autograd saw it."""
    for identity in filter(originals.__contains__, map(id, audit.leaves_of(nodes))):
        raise _refusal(originals[identity])


class OriginalWeightGuard(torch.overrides.TorchFunctionMode):
    """Looks at every operator, so it is only for a module that has a route to its originals."""

    def __init__(self, originals: Sequence[Weight]) -> None:
        super().__init__()
        self._by_storage = {torch_private.storage_id(w.example): w for w in originals}
        self.found: BridgeError | None = None  # The module may catch it.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_property = name == "__get__" and func.__self__.__name__ not in _VIEWS
        if not (is_property or name in _DESCRIBE):
            for argument in (*args, *kwargs.values()):
                for value in argument if type(argument) in (list, tuple) else (argument,):
                    if isinstance(value, torch.Tensor) and has_memory(value):
                        weight = self._by_storage.get(torch_private.storage_id(value))
                        if weight is not None:
                            self.found = _refusal(weight)
                            raise self.found
        return func(*args, **kwargs)
