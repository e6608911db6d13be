"""Copies of a module in train or eval mode."""

import enum
from collections.abc import Sequence
from typing import Any

import torch

from torch2jax._modules.ownership import Ownership
from torch2jax._modules.places import place_of, value_at
from torch2jax._modules.provenance import Provenance
from torch2jax._modules.weights import Weight, registered
from torch2jax._torch import read_only, signals, torch_private
from torch2jax._torch.tensors import has_memory

# Whether a module trains, and whether its normalisation layers do. None is as it was wrapped.
Mode = tuple[bool | None, bool | None]


class _RefuseTensorWork(torch.overrides.TorchFunctionMode):
    """Stops a `train()` of the module's own from using the weights.

    The tensors that it sees are the user's, and not those that a call will get. LoRA layers, for
    one, add their update to the frozen weight in `train(False)`.
    """

    def __init__(self, name: str, training: bool) -> None:
        super().__init__()
        self._name, self._method = name, "train" if training else "eval"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        harmless = func.__name__ in ("__get__", "_set_grad_enabled")
        owner = getattr(func, "__self__", None)
        if not harmless and (
            func is torch.Tensor.requires_grad_ or owner is torch.Tensor.requires_grad
        ):
            tensor, wanted = [*args, *kwargs.values(), True][:2]
            harmless = isinstance(tensor, torch.Tensor) and tensor.requires_grad == wanted
        if not harmless:
            raise ValueError(
                f"{self._name}.{self._method}() works on the module's tensors, which JAX holds "
                f"once it is wrapped. Call .{self._method}() on it in torch, and wrap it again."
            )
        return func(*args, **kwargs)


def mode_of(module: torch.nn.Module) -> bool | None:
    """Whether it trains, or None if only some of its parts do."""
    modes = {part.training for part in module.modules()}
    return modes.pop() if len(modes) == 1 else None


def with_training_mode(
    module: torch.nn.Module, method: object, training: bool | None, norms_training: bool | None
) -> tuple[torch.nn.Module, Any]:
    """Copies of the module and its `method`, in this mode. They share its tensors.

    Layers with running statistics are in the mode `norms_training`. None leaves each part as it is.
    """
    copy, method_of_copy = Ownership(module, method).private_copy({})
    if training is not None and training != mode_of(module):
        with _RefuseTensorWork(type(module).__name__, training):
            copy.train(training)
    if norms_training != training:
        other, _ = with_training_mode(module, None, norms_training, norms_training)
        for name, part in copy.named_modules():
            if hasattr(part, "track_running_stats"):
                part.training = other.get_submodule(name).training
    return copy, method_of_copy


class Renewal(enum.Enum):
    """How a module comes to have no cache of weights other than the call's own."""

    DONE = enum.auto()
    IN_EVERY_CALL = enum.auto()  # Its `eval()` itself computes from the trainable weights.
    # Its `train()` writes to weights or raises, and may have stopped half way.
    FAILED = enum.auto()


def pass_through_train_mode(module: torch.nn.Module) -> None:
    """As training it would. That is when libraries drop what they cache in eval mode."""
    modes = [(part, part.training) for part in module.modules()]
    module.train()
    for part, training in modes:  # Parents come first.
        if part.training != training:
            part.train(training)
    for part, training in modes:
        part.training = training


def drop_caches(template: torch.nn.Module, weights: Sequence[Weight]) -> Renewal:
    parts = list(template.modules())
    has_own_train = any(type(part).train is not torch.nn.Module.train for part in parts)
    if mode_of(template) or not (has_own_train and any(weight.trainable for weight in weights)):
        return Renewal.DONE
    values = {weight.name: value_at(template, weight.name) for weight in weights}
    tensors = [tensor for _, tensor, _ in registered(template) if has_memory(tensor)]
    flow = Provenance()
    with torch_private.plain_tensors():
        before = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
        # The tensors are the template's own, but their memory is the user's.
        for tensor in tensors:
            tensor.data = read_only.alias(tensor.data)
    storages = list(map(torch_private.storage_id, tensors))
    has_passed = False
    with signals.suppress_errors(), flow.following():
        pass_through_train_mode(template)
        has_passed = storages == list(map(torch_private.storage_id, tensors))
    if not has_passed:
        return Renewal.FAILED
    reads_weights = any(
        flow.was_used(values[weight.name]) for weight in weights if weight.trainable
    )
    with torch_private.plain_tensors():
        for tensor, data, requires_grad in before:
            tensor.data, tensor.requires_grad = data, requires_grad
    for name, value in values.items():
        if value_at(template, name) is not value:
            _, table, key = place_of(template, name)
            table[key] = value
    return Renewal.IN_EVERY_CALL if reads_weights else Renewal.DONE
