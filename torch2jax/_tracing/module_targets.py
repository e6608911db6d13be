"""The two ways to wrap a module: with its weights supplied by JAX, or frozen in torch."""

import contextlib
import copy
import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import torch

from torch2jax._errors import BridgeError
from torch2jax._programs import audit
from torch2jax._programs.program import Run, Tensors
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.patches import NO_ATTENTION_FAST_PATH
from torch2jax._torch.tensors import same_bits, unwrap
from torch2jax._tracing import snapshot, trees
from torch2jax._tracing.calling import Target, Weight
from torch2jax._tracing.module_modes import switched
from torch2jax._tracing.replicas import Modes, Replica, Replicas, Slot, duplicate, slots_by_name

# A frozen module up to this size runs once on copies, to see which parameters it writes to.
_TRIAL_BYTES = 2**30
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_BATCH_NORMS = (
    torch.nn.BatchNorm1d,
    torch.nn.BatchNorm2d,
    torch.nn.BatchNorm3d,
    torch.nn.SyncBatchNorm,
)

Method = str | Callable[..., object] | None
Args = Sequence[object]
Kwargs = Mapping[str, object]


def weights_of(module: torch.nn.Module, sparse_buffers: bool = False) -> list[Weight]:
    """Each of the module's tensors once, under torch's own name for it.

    A sparse buffer, such as a graph's adjacency matrix, is left out: it stays a constant in torch.
    """
    weights = [Weight(name, p, p.requires_grad, False) for name, p in module.named_parameters()]
    for name, buffer in module.named_buffers():
        if sparse_buffers or buffer.layout == torch.strided:
            weights.append(Weight(name, buffer, False, True))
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


def _by_name_if_bound(module: torch.nn.Module, method: Method) -> Method:
    """A submodule, or a bound method of one, would run on the original's weights."""
    owner = getattr(method, "__self__", method)
    if isinstance(owner, torch.nn.Module):
        for prefix, part in module.named_modules():
            if part is owner:
                name = "" if method is owner else method.__name__  # type: ignore[union-attr]
                return f"{prefix}.{name}".strip(".") or None
    elif method is None or callable(method):
        return method
    elif isinstance(method, str):
        with contextlib.suppress(AttributeError):
            if callable(operator.attrgetter(method)(module)):
                return method
    raise AttributeError(f"{type(module).__name__} has no method {method!r} to wrap.")


class _ModuleTarget(Target):
    source: torch.nn.Module

    def __init__(self, module: torch.nn.Module, method: Method, is_layer: bool = False) -> None:
        self.source = module
        self.method = method = _by_name_if_bound(module, method)
        suffix = method if isinstance(method, str) else getattr(method, "__name__", "")
        self.name = f"{type(module).__name__}.{suffix}".rstrip(".")
        self._tensors = weights_of(module, sparse_buffers=isinstance(self, Frozen))
        aliases: dict[int, list[str]] = {}
        for name, (table, key) in slots_by_name(module.named_modules()).items():
            aliases.setdefault(id(table[key]), []).append(name)
        self._names = [aliases[id(weight.example)] for weight in self._tensors]
        # Equal layers share one target, so it must not follow the variables of the first of them.
        template = duplicate(module, share_all_tensors=False, fix_closures=is_layer)
        self._replicas = Replicas(template, self._names)
        self._constants = [
            (name, buffer, torch_private.version(buffer))
            for name, buffer in template.named_buffers()
            if buffer.layout != torch.strided and not isinstance(self, Frozen)
        ]
        self._has_attention = any(
            isinstance(p, torch.nn.MultiheadAttention) for p in module.modules()
        )
        self._has_backward_hooks = any(
            table and "backward" in kind
            for part in module.modules()
            for kind, table in snapshot.hook_tables(part).items()
        )
        self._warned_of: set[str] = set()

    @property
    def template(self) -> torch.nn.Module:
        """The module as it was at wrapping."""
        return self._replicas.template

    @property
    def code(self) -> Callable[..., object]:
        return self._bound(self.source, self.method or "forward")

    @staticmethod
    def _bound(module: torch.nn.Module, method: Method) -> Callable[..., object]:
        if method is None:
            return module
        if isinstance(method, str):
            return operator.attrgetter(method)(module)
        return functools.partial(method, module)

    @functools.cached_property
    def _picks_method(self) -> bool:
        """Whether `method` takes the module alone, as `lambda net: net.encoder` does."""
        if not inspect.isfunction(self.method):
            return False
        kinds = [p.kind for p in inspect.signature(self.method).parameters.values()]
        return len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL

    def _call(
        self, replica: Replica, tensors: Tensors, args: Args, kwargs: Kwargs, run: Run | None
    ) -> tuple[object, list[snapshot.Change]]:
        if self._has_backward_hooks and run and run.vmapped and run.held is not None:
            # Under `torch.vmap` no tensor seems to require grad, so torch would not set them up.
            raise BridgeError("has a backward hook, which torch.vmap would skip")
        replica.load(tensors)
        try:
            function = self._bound(replica.module, self.method)
            if self._picks_method and (args or kwargs):
                function = cast(Callable[..., object], function())
            if self._has_attention:
                result = NO_ATTENTION_FAST_PATH.during(lambda: function(*args, **kwargs))
            else:
                result = function(*args, **kwargs)
        finally:
            changes, written = replica.note_changes()
        for name, buffer, version in self._constants:
            now = replica.module.get_buffer(name)
            if now is not buffer or torch_private.version(now) != version:
                raise BridgeError(
                    f"changes the sparse buffer {name}, which `state` cannot carry. Keep its "
                    "values in a dense buffer, and build the sparse tensor in the forward."
                )
        if changes or written:
            self._warn_of_state({*written, *snapshot.lost_state(changes, replica.weight_ids)})
        return result, changes

    def _warn_of_state(self, names: set[str]) -> None:
        if names := names - self._warned_of:
            warnings.warn(
                f"{self.name} changes {', '.join(sorted(names))} when it is called, but JAX cannot "
                "carry a plain attribute from one call to the next. Make it a buffer, with "
                "register_buffer, so that it is part of the state of wrap_module or of the layer.",
                stacklevel=1,
            )
            self._warned_of |= names


class Trainable(_ModuleTarget):
    """Every parameter and buffer is an operand.

    With `frozen_as_bits`, a frozen real parameter comes as unsigned integers with the same bits.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        method: Method,
        is_layer: bool = False,
        frozen_as_bits: bool = False,
    ) -> None:
        super().__init__(module, method, is_layer)
        self._is_layer, self.frozen_as_bits = is_layer, frozen_as_bits
        self._originals = {id(weight.example): weight.name for weight in self._tensors}
        self._persistent = set(module.state_dict(keep_vars=True))
        # Detached, an example keeps its dtype when the user casts the module.
        self._recorded = [w._replace(example=w.example.detach()) for w in self._tensors]
        self.weights = weights = list(self._recorded)
        self._as_bits: dict[int, torch.dtype] = {}
        self.hooks: dict[int, list[Callable[..., object]]] = {}
        for index, (name, tensor, trainable, is_buffer) in enumerate(self._tensors):
            if trainable:
                self._read_hooks(index, name, tensor)
            elif frozen_as_bits and not is_buffer and tensor.is_floating_point():
                self._as_bits[index] = tensor.dtype
                bits = tensor.detach().view(_UNSIGNED[tensor.itemsize])
                weights[index] = weights[index]._replace(example=bits)

    def _read_hooks(self, index: int, name: str, parameter: torch.Tensor) -> None:
        hooks, reads_grad = torch_private.gradient_hooks(parameter)
        if hooks:
            self.hooks[index] = hooks
        if reads_grad:
            warnings.warn(
                f"{self.name}: {name} has a post-accumulate-grad hook, which never runs, because "
                "JAX does not fill .grad. Use register_hook, or do its work in the optimizer.",
                stacklevel=4,
            )

    def note_vmap(self, row_shapes: Sequence[tuple[int, ...]]) -> None:
        # Rows that are whole batches are a fair use of `wrap_module`. Equinox's are examples.
        if not (self._is_layer or any(shape[:1] == (1,) for shape in row_shapes)):
            return
        for name, part in self.template.named_modules():
            if isinstance(part, _BATCH_NORMS) and (part.training or part.running_mean is None):
                warnings.warn(
                    f"{self.name}: under vmap, {name or 'the module'} ({type(part).__name__}) "
                    "takes its statistics from each row alone, so for single examples it is "
                    "instance norm. Call it on the whole batch: layer(xs) or layer(xs, state), "
                    "not jax.vmap(layer)(xs).",
                    stacklevel=1,
                )
                return

    def as_wrapped(self) -> torch.nn.Module:
        """A module to store, and to wrap later for an equal target."""
        if self.hooks:
            names = ", ".join(self.weights[index].name for index in self.hooks)
            warnings.warn(
                f"{self.name}: as in torch, a pickle or copy lacks the gradient hooks of {names}.",
                stacklevel=2,
            )
        return holding(self.template, self._recorded)

    def in_mode(self, training: bool | None, norms_training: bool | None) -> "Trainable":
        """The same target in another mode, which may differ for the normalisation layers."""
        twin = copy.copy(self)
        module = holding(self.template, self._recorded)
        twin._replicas = Replicas(switched(module, training, norms_training), self._names)
        twin.volatile = frozenset()
        return twin

    @property
    def identity(self) -> object:
        parts = [
            (type(part), [item for item in vars(part).items() if not item[0].startswith("_")])
            for part in self.template.modules()
        ]
        return (self.method, parts)

    def __call__(
        self, weights: Tensors, args: Args, kwargs: Kwargs, run: Run | None
    ) -> tuple[object, Tensors]:
        loan = self._replicas.borrow(weights, run.held if run else None)
        replica, lent = loan.replica, list(weights)
        for index, dtype in self._as_bits.items():
            lent[index] = lent[index].view(dtype)
        result, changes = self._call(replica, lent, args, kwargs, run)
        self._refuse_own_weights(result)
        for table, _, old, new in changes:
            if old is None and (
                id(table.live) in replica.registries or isinstance(new, torch.nn.Module)
            ):
                self._refuse_new_state(replica.module)
                break
        now = replica.tensors()
        if all(map(operator.is_, now, lent)):
            return result, weights
        left = list(weights)
        for index, (old, new) in enumerate(zip(lent, now, strict=True)):
            if not isinstance(new, torch.Tensor):
                left[index] = new
            # A cache that grew is made again by the next call.
            elif new is not old and (
                new.shape == old.shape or self.weights[index].name in self._persistent
            ):
                left[index] = new.to(old.dtype)  # Autocast may have lowered it.
                if index in self._as_bits:
                    left[index] = left[index].view(weights[index].dtype)
        return result, left

    def _refuse_new_state(self, module: torch.nn.Module) -> None:
        if gained := sorted(set(module.state_dict(keep_vars=True)) - self._persistent):
            raise BridgeError(
                f"creates {', '.join(gained)} when it is called, which `state` has no place for. "
                "Call the module once in torch before wrapping it."
            )

    def _refuse_own_weights(self, result: object) -> None:
        is_bare = type(result) is torch.Tensor
        leaves = [result] if is_bare else jax.tree.leaves(trees.open_results(result))
        # `torch.func` records its graph on wrappers, so beneath them there is usually none to walk.
        roots = [unwrap(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for node in audit.nodes_between(roots, ()):
            if name := self._originals.get(id(getattr(node, "variable", None))):
                raise BridgeError(
                    f"reads the original module's own {name} instead of params[{name!r}], through "
                    "a global, a closure or a view made earlier. Read it from `self` instead."
                )


class Frozen(_ModuleTarget):
    """The weights stay in torch and are read, as is the train or eval mode, at each call."""

    method: str | None

    def __init__(self, module: torch.nn.Module, method: str | None) -> None:
        super().__init__(module, method)
        self.parts = list(module.modules())
        self._copied: dict[Modes, set[int]] = {}  # For each mode, the tensors to lend copies of.

    def as_wrapped(self) -> Callable[..., object]:
        """A module or method to wrap for an equal target, which must then `follow` these parts."""
        return self._bound(self.template, self.method)

    def follow(self, parts: list[torch.nn.Module]) -> None:
        """Read the weights and modes from these submodules, which may not be unpickled yet."""
        self.parts, self.source = parts, parts[0]

    @functools.cached_property
    def _slots(self) -> dict[str, Slot]:
        prefixes = [prefix for prefix, _ in self.template.named_modules()]
        return slots_by_name(zip(prefixes, self.parts, strict=True))

    @property
    def variant(self) -> tuple[bool, ...]:
        return tuple(part.training for part in self.parts)

    @property
    def identity(self) -> object:
        return (self.method, [weight.example for weight in self._tensors], self.source)

    def __call__(
        self, weights: Tensors, args: Args, kwargs: Kwargs, run: Run | None
    ) -> tuple[object, Tensors]:
        device, modes = run.attempt.device if run else Device(), self.variant
        own = [table[key] for table, key in (self._slots[w.name] for w in self._tensors)]
        copied = self._copied.get(modes)
        if copied is None:
            affordable = sum(t.numel() * t.itemsize for t in own) <= _TRIAL_BYTES
            copied = {i for i, weight in enumerate(self._tensors) if affordable or weight.is_buffer}
        lent = [_lend(tensor, device, index in copied) for index, tensor in enumerate(own)]
        loan = self._replicas.borrow(lent, run.held if run else None, modes)
        result, _ = self._call(loan.replica, lent, args, kwargs, run)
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


def _lend(tensor: torch.Tensor, device: Device, copy: bool) -> torch.Tensor:
    if copy:
        return device.fetch(tensor).clone()
    # As a parameter, the tape does not count it among what a graph costs.
    with torch_private.outside_transforms():
        return torch.nn.Parameter(device.fetch(tensor), requires_grad=False)
