"""Speed that can be switched off. Nothing below this folder imports it: it plugs itself in here."""

import functools

from torch2jax import _settings
from torch2jax._optimizations import (
    hessian_products,
    in_place_gradients,
    in_place_operands,
    plain_autograd,
    shared_inputs,
    skipped_products,
)
from torch2jax._programs.program import REPLACEMENTS
from torch2jax._runtime.runner import OPTIMIZATIONS
from torch2jax._runtime.strategies import STAND_INS


@functools.cache  # The package may be imported or reloaded again.
def install() -> None:
    for optimization in (shared_inputs, in_place_gradients, in_place_operands, skipped_products):
        if optimization.__name__.rpartition(".")[2] not in _settings.DISABLED:
            OPTIMIZATIONS.append(optimization.optimizer_for)
    if "plain_autograd" not in _settings.DISABLED:
        STAND_INS.append(plain_autograd.strategy_for)
    if "hessian_products" not in _settings.DISABLED:
        REPLACEMENTS.update(hessian_products.REPLACEMENTS)
