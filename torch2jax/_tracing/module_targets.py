"""The two ways to wrap a module: with its weights supplied by JAX, or frozen in torch."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from torch2jax._errors import BridgeError
from torch2jax._programs import audit
from torch2jax._programs.program import Run, Tensors
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.patches import NO_ATTENTION_FAST_PATH
from torch2jax._torch.tensors import same_bits, unwrap
from torch2jax._tracing import trees
from torch2jax._tracing.calling import Target, Weight
from torch2jax._tracing.replicas import Replicas, Slot, duplicate, slots_by_name

# A frozen module up to this size runs once on copies, to see which parameters it writes to.
_TRIAL_BYTES = 2**30


def weights_of(module: torch.nn.Module) -> list[Weight]:
    """Each of the module's tensors once, under torch's own name for it."""
    weights = [Weight(name, p, p.requires_grad, False) for name, p in module.named_parameters()]
    weights += [Weight(name, buffer, False, True) for name, buffer in module.named_buffers()]
    for weight in weights:
        if torch.nn.parameter.is_lazy(weight.example):
            raise ValueError(
                f"{weight.name} has no shape yet. Call the module once in torch first."
            )
    return weights


def holding(module: torch.nn.Module, weights: Sequence[Weight]) -> torch.nn.Module:
    """The module with the dtypes and `requires_grad` that `weights` recorded.

    A copy of a module shares its parameters, which the user may have frozen or cast since.
    """
    swaps: dict[int, torch.Tensor] = {}
    for weight in weights:
        if not weight.is_buffer:
            own, example = module.get_parameter(weight.name), weight.example
            recorded = (weight.trainable, example.dtype, example.shape)
            if (own.requires_grad, own.dtype, own.shape) != recorded:
                swaps[id(own)] = torch.nn.Parameter(example.detach(), weight.trainable)
    return duplicate(module, share_all_tensors=True, swaps=swaps) if swaps else module


class _ModuleTarget(Target):
    def __init__(self, module: torch.nn.Module, method: str | None) -> None:
        if method is not None and not callable(getattr(module, method, None)):
            raise AttributeError(f"{type(module).__name__} has no method {method!r} to wrap.")
        self.method, self._method = method, method or "__call__"
        self._tensors = weights_of(module)
        aliases: dict[int, list[str]] = {}
        for name, (table, key) in slots_by_name(module.named_modules()).items():
            aliases.setdefault(id(table[key]), []).append(name)
        self._names = [aliases[id(weight.example)] for weight in self._tensors]
        self._replicas = Replicas(module, self._names)
        self._has_attention = any(
            isinstance(p, torch.nn.MultiheadAttention) for p in module.modules()
        )
        self.source = module
        self.name = type(module).__name__ + (f".{method}" if method else "")

    @property
    def code(self) -> Any:
        return getattr(self.source, "forward" if self._method == "__call__" else self._method)

    def _call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        method = getattr(module, self._method)
        if self._has_attention:
            return NO_ATTENTION_FAST_PATH.during(lambda: method(*args, **kwargs))
        return method(*args, **kwargs)


class Trainable(_ModuleTarget):
    """Every parameter and buffer is an operand."""

    def __init__(self, module: torch.nn.Module, method: str | None) -> None:
        super().__init__(module, method)
        self.weights = self._tensors
        self._persistent = set(module.state_dict(keep_vars=True))

    def as_wrapped(self) -> torch.nn.Module:
        """A module to wrap for an equal target."""
        return holding(self._replicas.template, self.weights)

    @property
    def identity(self) -> Any:
        parts = [
            (type(part), [item for item in vars(part).items() if not item[0].startswith("_")])
            for part in self._replicas.template.modules()
        ]
        return (self._method, parts)

    def __call__(
        self, weights: Tensors, args: Any, kwargs: Any, run: Run | None
    ) -> tuple[Any, Tensors]:
        loan = self._replicas.borrow(weights, run.held if run else None)
        result = self._call(loan.replica.module, args, kwargs)
        if run and run.attempt.first_run:
            self._refuse_own_weights(result)
            self._refuse_new_state(loan.replica.module)
        left = loan.replica.tensors()
        for index, (old, new) in enumerate(zip(weights, left, strict=True)):
            if new is not old and isinstance(new, torch.Tensor):
                # A cache that grew is made again by the next call. Autocast may lower a dtype.
                is_cache = (
                    new.shape != old.shape and self.weights[index].name not in self._persistent
                )
                left[index] = old if is_cache else new.to(old.dtype)
        return result, left

    def _refuse_new_state(self, module: torch.nn.Module) -> None:
        if gained := sorted(set(module.state_dict(keep_vars=True)) - self._persistent):
            raise BridgeError(
                f"creates {', '.join(gained)} when it is called, which `state` has no place for. "
                "Call the module once in torch before wrapping it."
            )

    def _refuse_own_weights(self, result: Any) -> None:
        leaves = jax.tree.leaves(trees.open_results(result))
        roots = [unwrap(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        names = {id(weight.example): weight.name for weight in self.weights}
        for node in audit.nodes_between(roots, ()):
            if name := names.get(id(getattr(node, "variable", None))):
                raise BridgeError(
                    f"reads the original module's own {name} instead of params[{name!r}], through "
                    "a global, a closure or a view made earlier. Read it from `self` instead."
                )


class Frozen(_ModuleTarget):
    """The weights stay in torch and are read, as is the train or eval mode, at each call."""

    def __init__(self, module: torch.nn.Module, method: str | None) -> None:
        super().__init__(module, method)
        self.parts = list(module.modules())
        self._copied: dict[Any, set[int]] = {}  # For each mode, the tensors to lend copies of.

    def as_wrapped(self) -> Any:
        """A module or method to wrap for an equal target, which must then `follow` these parts."""
        template = self._replicas.template
        return getattr(template, self.method) if self.method else template

    def follow(self, parts: list[torch.nn.Module]) -> None:
        """Read the weights and modes from these submodules, which may not be unpickled yet."""
        self.parts, self.source = parts, parts[0]

    @functools.cached_property
    def _slots(self) -> dict[str, Slot]:
        prefixes = [prefix for prefix, _ in self._replicas.template.named_modules()]
        return slots_by_name(zip(prefixes, self.parts, strict=True))

    @property
    def variant(self) -> Any:
        return tuple(part.training for part in self.parts)

    @property
    def identity(self) -> Any:
        return (self._method, [weight.example for weight in self._tensors], self.source)

    def __call__(
        self, weights: Tensors, args: Any, kwargs: Any, run: Run | None
    ) -> tuple[Any, Tensors]:
        device, modes = (
            run.attempt.device.torch_device if run else torch.device("cpu"),
            self.variant,
        )
        own = [table[key] for table, key in (self._slots[w.name] for w in self._tensors)]
        copied = self._copied.get(modes)
        if copied is None:
            affordable = sum(t.numel() * t.itemsize for t in own) <= _TRIAL_BYTES
            copied = {i for i, weight in enumerate(self._tensors) if affordable or weight.is_buffer}
        lent = [_lend(tensor, device, index in copied) for index, tensor in enumerate(own)]
        loan = self._replicas.borrow(lent, run.held if run else None)
        for training, twin in zip(modes, loan.replica.parts, strict=True):
            if twin.training != training:
                twin.training = training
        result = self._call(loan.replica.module, args, kwargs)
        if modes not in self._copied:
            self._copied[modes] = {i for i in copied if self._needs_copy(i, own[i], lent[i])}
        return result, weights

    def _needs_copy(self, index: int, own: torch.Tensor, lent: torch.Tensor) -> bool:
        """A small buffer may change only on some calls, and costs little to copy on all."""
        lent = unwrap(lent)
        if own.layout != torch.strided:
            return torch_private.version(lent) > 0
        if self._tensors[index].is_buffer and own.nbytes <= THRESHOLDS.copied_input_bytes:
            return True
        return torch_private.version(lent) > 0 or not same_bits(own, lent.to(own.device))


def _lend(tensor: torch.Tensor, device: torch.device, copy: bool) -> torch.Tensor:
    if copy:
        return tensor.detach().to(device).clone()
    # As a parameter, the tape does not count it among what a graph costs.
    with torch_private.outside_transforms():
        return torch.nn.Parameter(tensor.detach().to(device), requires_grad=False)
