"""The errors for state that JAX does not carry, with the names that `mutable=` needs."""

import contextlib
from collections.abc import Collection, Mapping

import torch

from torch2jax._errors import BridgeError
from torch2jax._modules.places import route_to, value_at
from torch2jax._modules.twins import Blueprint
from torch2jax._modules.weights import NUMBER_DTYPES, Role, named
from torch2jax._objects import kinds
from torch2jax._objects.names import names_in

# A cache also changes only in a first call, but a warm one would ignore new inputs and weights.
_CALL_ONCE = (
    "If its first call only initializes that, to hold for all later inputs and weights, call the "
    "module once in torch before wrapping it. If it is a cache of those, turn the cache off."
)


def needs_option(names: Collection[str], option: str) -> BridgeError:
    """`option` is a sentence that spells out the `mutable=` to pass."""
    return BridgeError(
        f"changes {', '.join(names)} when it is called, and a later call would read that, but JAX "
        f"carries only params and state from one call to the next. {option} {_CALL_ONCE}"
    )


def cannot_carry(name: str, kind: str) -> BridgeError:
    log = " A log that only has to stay short can be a deque(maxlen=...)." if kind == "list" else ""
    return BridgeError(
        f"changes {name} when it is called, and a later call would read that, but JAX can carry "
        f"only a module's own tensors and numbers from one call to the next, and no {kind}. Keep "
        f"its values in a buffer, and use wrap_module.{log} {_CALL_ONCE}"
    )


def names_to_carry(
    blueprint: Blueprint, state: Mapping[str, object], left: Mapping[str, object]
) -> list[str]:
    """For the `state` among all that a call has `left`. It raises if `mutable=` cannot help."""
    # A metric's `update` gathers values for its `compute`, which no trial of `update` can show.
    # To carry the rest of its state without them would look complete.
    if state or any(weight.role is Role.ATTRIBUTE for weight in blueprint.weights):
        lists = [name for name in left if _has_grown(value_at(blueprint.module, name), left[name])]
        functions = blueprint.ownership.functions() if lists else ()
        read = {name for function in functions for name in names_in(function.__code__).read}
        state = {**{name: left[name] for name in lists if name.rpartition(".")[2] in read}, **state}
    for name, value in sorted(state.items()):
        if _is_on_a_tensor(blueprint.module, name):
            raise cannot_carry(name, "attribute of a tensor")
        if not (value is None or type(value) in NUMBER_DTYPES or kinds.is_a(value, torch.Tensor)):
            raise cannot_carry(name, type(value).__name__)
    # `mutable=` cannot name what has no value yet, and that may be a mere cache of the others.
    # If it is more, the trial that follows once those are carried finds it alone.
    return sorted([name for name in state if _has_value(blueprint.module, name)] or state)


def _has_grown(old: object, new: object) -> bool:
    return type(old) is list and type(new) is list and len(new) > len(old)


def _is_on_a_tensor(module: torch.nn.Module, name: str) -> bool:
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        return any(kinds.is_a(part, torch.Tensor) for part in route_to(module, name))
    return False


def _has_value(module: torch.nn.Module, name: str) -> bool:
    with contextlib.suppress(ValueError):
        return named(module, name) is not None
    return False
