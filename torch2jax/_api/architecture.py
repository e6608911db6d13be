"""What the Flax and the Equinox layer share: the static part, and the first weights."""

import dataclasses
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch2jax._api import pickling
from torch2jax._api.function import torch2jax
from torch2jax._api.module import Apply, Arrays, arrays_of, check_dtypes, load_into
from torch2jax._api.options import options_from
from torch2jax._errors import BridgeError
from torch2jax._jax import jax_private
from torch2jax._modules.modes import Mode, mode_of, with_training_mode
from torch2jax._modules.module_target import Method
from torch2jax._modules.ownership import Ownership
from torch2jax._modules.template import Splitting
from torch2jax._modules.trainable import Trainable
from torch2jax._modules.twins import name_of
from torch2jax._modules.weights import Role, registered, stand_in
from torch2jax._objects import description, kinds
from torch2jax._objects.kinds import Contents
from torch2jax._objects.structure import Structure, is_global, without_globals
from torch2jax._options import Options
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory
from torch2jax._tracing.arguments import flatten_call

Source = torch.nn.Module | Callable[[], torch.nn.Module]


class Architecture:
    """A module without its weights. Equal architectures are one object, and share its traces."""

    def __init__(self, target: Trainable, options: Options) -> None:
        self._target, self._apply = target, Apply(target, (), options)
        self.name = target.name
        self.has_mixed_modes = mode_of(target.source) is None
        # What a call may change: the buffers, and all that `mutable=` names.
        self.buffers = frozenset(
            w.name for w in target.weights if w.role is Role.BUFFER or w.is_mutable
        )

    def __repr__(self) -> str:
        return f"<torch {self.name}>"

    def __deepcopy__(self, memo: object) -> "Architecture":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        target, options = self._target, pickling.keywords_of(self._apply._options)
        splitting = dataclasses.asdict(target.splitting)
        return rebuild_architecture, (*target.roots, options, splitting, pickling.hooks_of(target))

    def call(
        self,
        mode: Mode,
        weights: tuple[Arrays, Arrays],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        key: jax.Array | None,
        key_if_needed: Callable[[], jax.Array],
    ) -> tuple[object, Arrays]:
        """The module's result, and the new values of the weights that it changes."""
        apply = self._apply._in_mode(*mode)
        operands = apply._weights(*weights)
        call = flatten_call(operands, args, kwargs, key)
        if key is None and apply._signature(call).function.traits.draws:
            call = flatten_call(operands, args, kwargs, key_if_needed())
        result, updates = apply._run(call)
        return result, {self._target.weights[i].name: value for i, value in updates.items()}

    def to_torch(self, mode: Mode, params: Arrays, state: Arrays) -> torch.nn.Module:
        """What stays in torch is shared, since it may be large."""
        target = self._target
        own = {weight.name for weight in target.weights}
        with torch_private.plain_tensors():
            copies = {
                id(tensor): stand_in(tensor, tensor.detach().clone() if name in own else tensor)
                for name, tensor, _ in registered(target.source)
                if has_memory(tensor)
            }
        module, _ = Ownership(target.source).private_copy(copies)
        module, _ = with_training_mode(module, None, *mode)
        pickling.add_hooks(module, pickling.hooks_of(target))
        load_into(module, params, state)
        return module


_architectures: weakref.WeakValueDictionary[Hashable, Architecture] = weakref.WeakValueDictionary()


def architecture_of(
    module: torch.nn.Module, method: Method, options: Options, splitting: Splitting
) -> Architecture:
    key = tuple(token for _, token in _describe(module, splitting, method, options)[1])
    if found := _architectures.get(key):
        return found
    return _architectures.setdefault(
        key, Architecture(Trainable(module, method, splitting), options)
    )


def rebuild_architecture(
    module: torch.nn.Module,
    method: Method,
    options: dict[str, Any],
    splitting: dict[str, Any],
    hooks: pickling.Hooks,
) -> Architecture:
    pickling.add_hooks(module, hooks)
    return architecture_of(module, method, options_from(options), Splitting(**splitting))


def _describe(
    module: torch.nn.Module,
    splitting: Splitting,
    method: Method = None,
    options: Options | None = None,
) -> tuple[Structure, list[tuple[int, Hashable]]]:
    """Tokens that are equal only if two modules compute the same from the same weights."""
    weights = splitting.weights_of(module)
    names: dict[int, Hashable] = {
        id(w.example): (w.name, w.example.shape, w.example.dtype, w.example.requires_grad)
        for w in weights
    }
    # A parameter that stays in torch is followed as it changes, so only the same one is equal.
    parameters = [p for p in module.parameters() if id(p) not in names]
    names |= {id(parameter): description.Opaque.of(parameter) for parameter in parameters}
    hooks = [torch_private.gradient_hooks(w.example) for w in weights]
    # A layer sets the mode itself, so it counts only where `train()` would not set it all.
    modes = {(part.training, type(part).train) for part in module.modules()}
    has_one_mode = modes == {(module.training, torch.nn.Module.train)}
    ownership = Ownership(module, [method, hooks])
    assigned = ownership.assigned_cells()

    def select(value: Any, held: Contents) -> Contents | None:
        """None leaves an object equal only to itself."""
        held = description.comparable(value, held)
        for name, parts in held.items():
            if not parts or ownership.follows(value, name, parts):
                continue
            if name.startswith(kinds.METHOD):  # No call runs it, so its closure does not count.
                held[name] = tuple(getattr(function, "__code__", function) for function in parts)
            elif not is_global(name):  # It is too large to compare, and no call uses it.
                held[name] = (unused := description.Opaque.of(parts[0]),)
                names[id(unused)] = unused
        if kinds.is_a(value, type | types.FunctionType):
            if kinds.is_importable(value, value.__module__, value.__qualname__):
                return None
            if kinds.is_a(value, type):  # One that holds data may yet change.
                return None if held[description.CLASS_DATA] else held
            return without_globals(held)
        if id(value) in ownership.prefixes:
            unset = {"training"} if has_one_mode else set()
            return {
                n: p for n, p in held.items() if n not in unset and not _is_recomputed(value, n)
            }
        # All layers of one architecture would share what a closure captures, and it may change.
        kind = kinds.kind_of(value)
        is_fixed = kind is not None and (kind.is_glue or kind.is_immutable or not kind.can_copy)
        is_shared = id(value) in ownership.captured and not is_fixed
        return None if is_shared or id(value) in assigned else held

    settings = [dataclasses.astuple(splitting), options and list(vars(options).values())]
    recorded = Structure([module, method, hooks, settings], select)
    return recorded, list(description.describe(recorded, names))


def _is_recomputed(part: torch.nn.Module, name: str) -> bool:
    """Whether the hook for weight norm, spectral norm or pruning assigns this before each call."""
    hooks = [
        hook for table in torch_private.HOOK_TABLES for hook in vars(part).get(table, {}).values()
    ]
    sources = (f"{name}_orig", f"{name}_v")
    has_source = any(
        source in table for source in sources for table in torch_private.module_tables(part)
    )
    return has_source and any(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def split(
    source: Source,
    key: Callable[[], jax.Array],
    method: Method,
    options: Mapping[str, object],
    splitting: Splitting = Splitting(is_layer=True),  # noqa: B008
) -> tuple[Architecture, Arrays, Arrays, bool | None]:
    """A layer's architecture, its `params` and `state`, and the mode that it starts in."""
    settings = options_from(options)
    if isinstance(source, torch.nn.Module):
        module, weights = source, splitting.weights_of(source)
        params, state = arrays_of(type(source).__name__, weights)
    elif callable(source):
        if splitting.frozen_in_torch:
            raise TypeError(
                "TorchModule: with frozen_in_torch=True, pass a module instead of a function: what "
                "stays in torch cannot be drawn from a key."
            )
        module, drawn = _Builder(source, splitting).build(key())
        weights = splitting.weights_of(module)
        params = {w.name: drawn[w.name] for w in weights if w.trainable}
        state = {
            w.name: drawn[w.name].copy() if w.trainable else drawn[w.name]
            for w in weights
            if w.in_state
        }
    else:
        raise TypeError(
            "TorchModule takes a torch.nn.Module, or a function that builds one, "
            f"not {type(source).__name__}."
        )
    check_dtypes(module, weights, stacklevel=4)
    return architecture_of(module, method, settings, splitting), params, state, mode_of(module)


class _Builder:
    """Gives one module to take the architecture from, and the weights of one drawn from a key.

    Building is a wrapped function of the key, so it works under any transformation. The run that
    finds that function's shapes supplies the architecture.
    """

    def __init__(self, make: Callable[[], torch.nn.Module], splitting: Splitting) -> None:
        self._make, self._splitting = make, splitting
        self._first: torch.nn.Module | None = None
        self._tokens: list[Hashable] = []

    def build(self, key: jax.Array) -> tuple[torch.nn.Module, Arrays]:
        make = self._make  # In the closure, where a trace finds the variables that it captures.
        is_eager = jax_private.is_eager()

        def draw(on_device: torch.Tensor) -> dict[str, torch.Tensor]:
            tensors = self._weights(make())
            # Two modules must be compared, but an eager call runs only once, and JAX drops a
            # compiled call that has no results.
            if is_eager or not tensors:
                self._weights(make())
            return {name: tensor.to(on_device.device) for name, tensor in tensors.items()}

        draw.__name__ = f"TorchModule({getattr(make, '__name__', 'function')})"
        arrays = torch2jax(draw, vmap_method="sequential")(np.zeros(()), rng=key)
        first, self._first = self._first, None
        assert first is not None
        # Waiting keeps the caller from changing a global that `make` has yet to read.
        return first, jax.block_until_ready(arrays)

    def _weights(self, module: object) -> dict[str, torch.Tensor]:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"the function must build a torch.nn.Module, not {type(module)}.")
        recorded, described = _describe(module, self._splitting)
        # What equals only itself differs in every module, and says nothing of the key.
        tokens = [repr(token) for _, token in described]
        if not self._tokens:
            self._first, self._tokens = module, list(tokens)
        for (identity, own), token, first in zip(described, tokens, self._tokens, strict=False):
            if token != first:
                raise BridgeError(
                    f"builds modules that differ in {_difference(recorded, identity, own, first)}, "
                    "but only parameters and buffers can be drawn from the key. Make it a buffer, "
                    "with register_buffer, or pass a module instead of a function."
                )
        with torch_private.plain_tensors():
            return {
                w.name: torch.Tensor.detach(w.example) for w in self._splitting.weights_of(module)
            }


def _difference(recorded: Structure, identity: int, token: Any, other: object) -> str:
    """The name of the first entry of a node that the `repr` of another's token does not have."""
    if identity not in recorded.nodes:
        return "their class"
    entry = next((name for name, parts in token[-1] if repr((name, parts)) not in str(other)), "")
    return name_of(recorded, identity, f".{entry}" if entry[:1] not in "[" else "") or "their class"
