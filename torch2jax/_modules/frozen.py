"""A module whose weights stay in torch. Each call sees it as it is then, and leaves it so."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch

from torch2jax._errors import BridgeError, TryAgain
from torch2jax._modules import lost_state
from torch2jax._modules.history import History
from torch2jax._modules.module_target import ModuleTarget
from torch2jax._modules.twins import Blueprint
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import unwrap


class Frozen(ModuleTarget):
    method: str | None
    is_frozen = True

    @property
    def variant(self) -> Hashable:
        return self._blueprint(self.source, self.method).modes

    def _dropped(self, blueprint: Blueprint, left: Mapping[str, object]) -> set[str]:
        """To freeze a module is to drop the updates to its parameters and buffers."""
        old = _registered(blueprint)
        return {n for n in left.keys() & old.keys() if getattr(left[n], "shape", 0) == old[n].shape}

    def _initializes(
        self, blueprint: Blueprint, dropped: Mapping[str, object], left: Collection[str]
    ) -> bool:
        """A weight that changes together with a flag would be set anew by every call."""
        old = _registered(blueprint)
        return len(left) > 1 and any(
            isinstance(old[name], torch.nn.Parameter) or _is_raised_flag(name, old[name], new)
            for name, new in dropped.items()
        )

    def _error_for_record(self, name: str) -> Exception:
        history = History(self.source)
        if name in history.records:
            return super()._error_for_record(name)
        self._history = history
        return TryAgain(f"reads {name}, which the user has set since")

    def _lost(self, names: Collection[str]) -> BridgeError:
        option = f"Use wrap_module(module, mutable={tuple(names)!r}) instead of freezing it."
        return lost_state.needs_option(names, option)


def _registered(blueprint: Blueprint) -> dict[str, torch.Tensor]:
    constants = blueprint.constants
    pairs = zip(constants.names, constants.originals, strict=True)
    return {name: tensor for name, tensor in pairs if name in constants.registered}


def _is_raised_flag(name: str, old: torch.Tensor, new: Any) -> bool:
    if old.numel() != 1 or name.endswith("num_batches_tracked"):
        return False
    with torch_private.plain_tensors():
        return not old.any() and bool((unwrap(new) == 1).all())
