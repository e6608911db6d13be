"""What the Flax and the Equinox layer share: the static part, and the first weights."""

import copy
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import numpy as np
import torch

from torch2jax import _closures
from torch2jax._api.function import torch2jax
from torch2jax._api.legacy import options_from
from torch2jax._api.module import Apply, Arrays, arrays_of, load_into, refuse_narrowing
from torch2jax._errors import BridgeError
from torch2jax._options import Options
from torch2jax._tracing.arguments import flatten_call
from torch2jax._tracing.module_modes import Mode, mode_of, switched
from torch2jax._tracing.module_structure import Opaque, describe
from torch2jax._tracing.module_targets import Method, Trainable, weights_of
from torch2jax._tracing.replicas import duplicate

Source = torch.nn.Module | Callable[[], torch.nn.Module]


class Architecture:
    """A module without its weights. Equal architectures are one object, and share its traces."""

    def __init__(self, target: Trainable, options: Options) -> None:
        self._target, self._apply = target, Apply(target, (), options)
        self.name = target.name
        self.has_mixed_modes = mode_of(target.template) is None
        self.buffers = frozenset(weight.name for weight in target.weights if weight.is_buffer)

    def __repr__(self) -> str:
        return f"<torch {self.name}>"

    def __deepcopy__(self, memo: object) -> "Architecture":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        target = self._target
        settings = (target.method, self._apply._options, target.frozen_as_bits)
        return _architecture_of, (target.as_wrapped(), *settings)

    def call(
        self,
        mode: Mode,
        weights: tuple[Arrays, Arrays],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        key: jax.Array | None,
        key_if_needed: Callable[[], jax.Array],
    ) -> tuple[object, Arrays]:
        """The module's result, and the new values of the state that it changes."""
        apply = self._apply._in_mode(*mode)
        operands = apply._weights(*weights)
        call = flatten_call(operands, args, kwargs, key)
        if key is None and apply._signature(call).function.traits.draws:
            call = flatten_call(operands, args, kwargs, key_if_needed())
        result, updates = apply._run(call)
        return result, {self._target.weights[i].name: value for i, value in updates.items()}

    def to_torch(self, mode: Mode, params: Arrays, state: Arrays) -> torch.nn.Module:
        module = self._target.as_wrapped()
        copies = {id(w.example): copy.deepcopy(w.example) for w in weights_of(module)}
        module = switched(duplicate(module, share_all_tensors=False, swaps=copies), *mode)
        load_into(module, params, state)
        return module


_architectures: weakref.WeakValueDictionary[Hashable, Architecture] = weakref.WeakValueDictionary()


def _architecture_of(
    module: torch.nn.Module, method: Method, options: Options, frozen_as_bits: bool
) -> Architecture:
    key = tuple(token for _, token in describe(module, method, options, frozen_as_bits))
    if found := _architectures.get(key):
        return found
    target = Trainable(module, _closures.as_of_now(method), True, frozen_as_bits)
    return _architectures.setdefault(key, Architecture(target, options))


def split(
    source: Source,
    key: Callable[[], jax.Array],
    method: Method,
    options: dict[str, object],
    frozen_as_bits: bool = False,
) -> tuple[Architecture, Arrays, Arrays, bool | None]:
    """A layer's architecture, its `params` and `state`, and the mode that it starts in."""
    settings = options_from(options)
    if isinstance(source, torch.nn.Module):
        module, (params, state) = source, arrays_of(type(source).__name__, weights_of(source))
    elif callable(source):
        module, state = _build(source, key())
        params = {w.name: state.pop(w.name) for w in weights_of(module) if w.trainable}
    else:
        raise TypeError(
            "TorchModule takes a torch.nn.Module, or a function that builds one, "
            f"not {type(source).__name__}."
        )
    refuse_narrowing(module)
    architecture = _architecture_of(module, method, settings, frozen_as_bits)
    return architecture, params, state, mode_of(module)


def _build(build: Callable[[], torch.nn.Module], key: jax.Array) -> tuple[torch.nn.Module, Arrays]:
    """One module to take the architecture from, and the weights of one that is drawn from `key`.

    Building is a wrapped function of the key, so it works under any transformation. The run that
    finds that function's shapes supplies the architecture.
    """
    build = _closures.as_of_now(build)
    first: list[torch.nn.Module] = []
    structure: list[tuple[str, Hashable]] = []

    def draw(on_device: torch.Tensor) -> dict[str, torch.Tensor]:
        module = build()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"the function must build a torch.nn.Module, not {type(module)}.")
        tensors = {w.name: w.example.detach().to(on_device.device) for w in weights_of(module)}
        if structure:
            _refuse_difference(structure, module)
        else:
            first.append(module)
            structure.extend(describe(module))
            if not tensors:  # JAX drops a call without results, so no other run will follow.
                _refuse_difference(structure, build())
        return tensors

    draw.__name__ = f"TorchModule({getattr(build, '__name__', 'function')})"
    arrays = torch2jax(draw, vmap_method="sequential")(np.zeros(()), rng=key)
    # Waiting keeps the caller from changing a global that `build` has yet to read.
    return first.pop(), jax.block_until_ready(arrays)


def _refuse_difference(structure: list[tuple[str, Hashable]], module: torch.nn.Module) -> None:
    for (path, token), (_, other) in zip(structure, describe(module), strict=False):
        if token != other and not isinstance(token, Opaque):
            raise BridgeError(
                f"builds modules that differ in {path or 'their class'}, but only parameters and "
                "buffers can be drawn from the key. Make it a buffer, with register_buffer, or "
                "pass a module instead of a function."
            )
