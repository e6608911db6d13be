"""A module whose weights JAX supplies on each call. All else stays as it was at wrapping."""

import copy
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import jax
import torch

from torch2jax._calling import numbers, trees
from torch2jax._calling.target import Args, Kwargs
from torch2jax._errors import BridgeError, OutgrownError, TryAgain
from torch2jax._modules import lost_state, modes, original_weights
from torch2jax._modules.constants import SharedParameters
from torch2jax._modules.module_target import Method, ModuleTarget, by_name_if_bound
from torch2jax._modules.ownership import Ownership
from torch2jax._modules.places import place_of
from torch2jax._modules.template import FrozenBase, Splitting, template_of
from torch2jax._modules.twins import Blueprint, Edit, Twin
from torch2jax._modules.weights import Role, attributes_of, view_like
from torch2jax._programs import audit
from torch2jax._programs.program import Nodes, Run, Tensors
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import PLAIN_CLASSES, has_memory, unwrap

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_BATCH_NORMS = (
    torch.nn.BatchNorm1d,
    torch.nn.BatchNorm2d,
    torch.nn.BatchNorm3d,
    torch.nn.SyncBatchNorm,
)


class Trainable(ModuleTarget):
    """Its `source` is a private copy of the user's module, from which twins are made."""

    def __init__(self, module: torch.nn.Module, method: Method, splitting: Splitting) -> None:
        self.splitting = splitting
        ownership = Ownership(module, by_name_if_bound(module, method))
        self._original = weakref.ref(module), ownership.method
        originals = splitting.weights_of(module)
        self._by_id = {id(weight.example): weight for weight in originals if weight.trainable}
        self._storages = {torch_private.storage_id(weight.example) for weight in originals}
        template, method, reaches_originals = template_of(ownership, originals, splitting.is_layer)
        # A cache that was made from the weights would answer in place of `params`.
        renewal = modes.drop_caches(template, originals)
        if renewal is modes.Renewal.FAILED:
            template, method, _ = template_of(ownership, originals, splitting.is_layer)
        self._remakes_caches = renewal is modes.Renewal.IN_EVERY_CALL
        super().__init__(template, method)
        self._guarded_originals = (
            [w for w in originals if w.role is not Role.ATTRIBUTE] if reaches_originals else []
        )
        self._base = FrozenBase.of(ownership, originals)
        self._shared_parameters = SharedParameters(
            module, template, {weight.name for weight in originals}
        )
        self.weights = weights = splitting.weights_of(template)
        self.weight_count = len(weights)
        self._indices = {weight.name: index for index, weight in enumerate(weights)}
        self._attribute_names = [weight.name for weight in weights if weight.role is Role.ATTRIBUTE]
        self._own = [weight.example for weight in weights]
        self._as_bits: dict[int, torch.dtype] = {}
        # The floats of `mutable=` that the forward replaces by tensors. It gets those as tensors,
        # as its second call would in torch, or no gradient could pass through them.
        self._tensor_dtypes: dict[int, torch.dtype] = {}
        self.hooks: dict[int, list[Callable[..., object]]] = {}
        for index, weight in enumerate(weights):
            tensor = weight.example
            if weight.trainable:
                self._read_hooks(index, weight.name, originals[index].example)
            is_constant = weight.role is Role.FROZEN and not weight.is_mutable
            if splitting.frozen_as_bits and is_constant and tensor.is_floating_point():
                self._as_bits[index] = tensor.dtype
                tensor = tensor.detach().view(_UNSIGNED[tensor.itemsize])
            with torch_private.plain_tensors():
                weights[index] = weight._replace(example=torch.Tensor.detach(tensor))
        self._converted = [
            index
            for index, (weight, own) in enumerate(zip(weights, self._own, strict=True))
            if weight.is_number or index in self._as_bits or type(own) not in PLAIN_CLASSES
        ]
        attributes = map(attributes_of, self._own)
        self._attributes = [(index, table) for index, table in enumerate(attributes) if table]

    def _forget_calls(self) -> None:
        super()._forget_calls()
        self.seen_to_change: set[int] = set()  # The weights that some signature changes.

    def _read_hooks(self, index: int, name: str, parameter: torch.Tensor) -> None:
        hooks, reads_grad = torch_private.gradient_hooks(parameter)
        if hooks:
            self.hooks[index] = hooks
        if reads_grad:
            raise ValueError(
                f"{self.name}: {name} has a post-accumulate-grad hook, which could never run, "
                "because JAX does not fill .grad. Remove it, and use register_hook or do its work "
                "in the optimizer."
            )

    def original(self) -> tuple[torch.nn.Module, Method]:
        """The user's own module and method. If that module is gone, the copies of the two."""
        module, method = self._original[0](), self._original[1]
        return (self.source, self.method) if module is None else (module, method)  # type: ignore[return-value]

    def in_mode(self, training: bool | None, norms_training: bool | None) -> "Trainable":
        """The same target in another mode, which may differ for the normalisation layers."""
        other = copy.copy(self)
        other.source, other.method = modes.with_training_mode(*self.roots, training, norms_training)  # type: ignore[call-arg]
        other._forget_calls()
        return other

    @property
    def protected_tensors(self) -> Mapping[int, Hashable]:
        return {id(own): weight.name for own, weight in zip(self._own, self.weights, strict=True)}

    def note_vmap(self, row_shapes: Sequence[tuple[int, ...]]) -> None:
        # Rows that are whole batches are a fair use of `wrap_module`. Equinox's are examples.
        if not (self.splitting.is_layer or any(shape[:1] == (1,) for shape in row_shapes)):
            return
        for name, part in self.source.named_modules():
            if isinstance(part, _BATCH_NORMS) and (part.training or part.running_mean is None):
                warnings.warn(
                    f"{self.name}: under vmap, {name or 'the module'} ({type(part).__name__}) "
                    "takes its statistics from each row alone, so for single examples it is "
                    "instance norm. Call it on the whole batch: layer(xs) or layer(xs, state), "
                    "not jax.vmap(layer)(xs).",
                    stacklevel=1,
                )
                return

    def running_statistics(self) -> set[int]:
        """The buffers that a norm layer updates whenever it runs, which it may do only at times."""
        return {
            self._indices[name]
            for prefix, part in self.source.named_modules()
            if part.training and vars(part).get("track_running_stats")
            for name, _ in part.named_buffers(prefix, recurse=False)
            if name in self._indices
        }

    def flows(self, index: int) -> bool:
        return self.weights[index].role in (Role.ATTRIBUTE, Role.BUFFER)

    def can_return(self, index: int) -> bool:
        """Whether the caller has a place for a new value of this weight."""
        weight = self.weights[index]
        return not weight.trainable or weight.is_mutable or self.splitting.keeps_parameters

    def refuse_change(self, index: int, *others: int) -> Exception:
        names = [self.weights[i].name for i in (index, *others)]
        name = " and ".join(names)
        if not self.can_return(index):
            return BridgeError(
                f"writes to its parameter {name} when it is called, and JAX would lose that. "
                f"{self._option(names)} The written value then comes back in the state, for you to "
                "put in params. If only its first call does this, to initialize itself, call the "
                "module once in torch before wrapping it."
            )
        return OutgrownError(
            f"changed {name}, which it left alone when it was traced, so the update would be lost. "
            f"{self._option(names)} Every call then returns it. With copy_inputs=True, every call "
            "returns all of the state."
        )

    def _option(self, names: Collection[str]) -> str:
        mutable = tuple(dict.fromkeys([*self.splitting.mutable, *names]))
        return f"Pass mutable={mutable!r} when wrapping it."

    def _lost(self, names: Collection[str]) -> BridgeError:
        return lost_state.needs_option(names, self._option(names))

    def _blueprint(self, module: torch.nn.Module, method: Method) -> Blueprint:
        self._shared_parameters.catch_up()
        return super()._blueprint(module, method)

    def _leads_to_original(self, tensor: torch.Tensor) -> bool:
        if has_memory(tensor) and torch_private.storage_id(tensor) in self._storages:
            return True
        return tensor.requires_grad and tensor.grad_fn is not None

    def _as_the_module_holds(self, weights: Tensors) -> Sequence[object]:
        for index, table in self._attributes:
            vars(weights[index]).update(table)
        if not self._converted:
            return weights
        held: list[object] = list(weights)
        for index in self._converted:
            tensor = weights[index]
            if index in self._tensor_dtypes:
                held[index] = tensor.to(self._tensor_dtypes[index], copy=True)
            elif self.weights[index].is_number:
                held[index] = tensor.item()
            else:
                tensor = tensor.view(self._as_bits[index]) if index in self._as_bits else tensor
                held[index] = view_like(tensor, self._own[index])
        return held

    def _invoke(self, blueprint: Blueprint, twin: Twin, args: Args, kwargs: Kwargs) -> object:
        if self._base:
            self._base.verify()
        if self._remakes_caches:
            modes.pass_through_train_mode(twin.module)
        if not self._guarded_originals:
            return super()._invoke(blueprint, twin, args, kwargs)
        with original_weights.OriginalWeightGuard(self._guarded_originals) as guard:
            result = super()._invoke(blueprint, twin, args, kwargs)
        if guard.found:
            raise guard.found
        return result

    def _verify(self, result: object, run: Run) -> None:
        if run.held is not None and not run.func_levels:  # `Graph` is about to walk these nodes.
            run.held.insert(0, audit.NodeCheck(self._refuse_originals))
        elif type(result) is not torch.Tensor or unwrap(result).requires_grad:
            # `torch.func` records on wrappers, so beneath them there is usually no graph to walk.
            leaves = jax.tree.leaves(trees.open_results(result))
            roots = [unwrap(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
            self._refuse_originals(audit.nodes_between(roots, ()))

    def _refuse_originals(self, nodes: Nodes) -> None:
        original_weights.refuse_in_graph(nodes, self._by_id)

    def _new_weights(
        self, blueprint: Blueprint, weights: Tensors, tensors: Sequence[object], edits: list[Edit]
    ) -> tuple[Mapping[int, object], list[Edit]]:
        if not (edits or self._converted):
            return {}, edits
        # A view that was given the weight's class shows a write, but not an assignment to `.data`.
        left = {i: tensors[i] for i in self._converted if isinstance(tensors[i], torch.Tensor)}
        others = []
        for edit in edits:
            index = self._indices.get(edit.name)
            if index is not None and self._is_carried(blueprint, index, edit):
                left[index] = edit.new
                if self.weights[index].trainable and isinstance(edit.new, torch.nn.Parameter):
                    others.append(edit)  # A trial finds out where the new parameter comes from.
            else:
                self._refuse_new_weight(edit)
                others.append(edit)
        return {i: self._as_jax_holds(i, new, weights[i]) for i, new in left.items()}, others

    def _is_carried(self, blueprint: Blueprint, index: int, edit: Edit) -> bool:
        """A buffer that `state_dict` leaves out, and that has grown, may be a mere cache."""
        weight = self.weights[index]
        has_same_shape = getattr(edit.new, "shape", None) == weight.example.shape
        if weight.role is not Role.BUFFER or has_same_shape:
            return True
        holder, _, key = place_of(blueprint.module, weight.name)
        return torch_private.is_persistent(holder, key)  # type: ignore[arg-type]

    def _refuse_new_weight(self, edit: Edit) -> None:
        for name in self._attribute_names:
            if name.startswith(f"{edit.name}."):
                raise BridgeError(
                    f"changes {edit.name} as a whole when it is called, but `state` carries "
                    f"{name} in it. Assign to that entry, or keep the same entries."
                )
        is_layer = isinstance(edit.new, torch.nn.Module) and bool([*edit.new.parameters()])
        if edit.old is None and (is_layer or (edit.is_saved and edit.new is not None)):
            raise BridgeError(
                f"creates {edit.name} when it is called, which `state` has no place for. "
                "Call the module once in torch before wrapping it."
            )

    def _dropped(self, blueprint: Blueprint, left: Mapping[str, object]) -> set[str]:
        constants = blueprint.constants
        for name, tensor in zip(constants.names, constants.originals, strict=True):
            if name in left and name in constants.registered and tensor.layout != torch.strided:
                raise BridgeError(
                    f"changes the sparse buffer {name}, which `state` cannot carry. Keep its "
                    "values in a dense buffer, and build the sparse tensor in the forward."
                )
        return set()

    def _as_jax_holds(self, index: int, new: object, given: torch.Tensor) -> object:
        weight, dtype = self.weights[index], self._as_bits.get(index, given.dtype)
        if weight.role is Role.ATTRIBUTE and isinstance(new, numbers.Number):
            new = torch.full((), new, dtype=numbers.dtype_of(new, weight.name), device=given.device)  # type: ignore[arg-type]
        elif weight.is_number and index not in self._tensor_dtypes and _are_floats(given, new):
            self._tensor_dtypes[index] = new.dtype  # type: ignore[attr-defined]
            raise TryAgain(f"replaces the number {weight.name} by a tensor")
        if not isinstance(new, torch.Tensor):
            return new
        if not torch.can_cast(new.dtype, dtype):
            raise BridgeError(
                f"gives {weight.name} a value of dtype {new.dtype}, but it was {dtype} at "
                "wrapping. Give it a first value of that kind, such as 0.0 in place of 0."
            )
        if type(new) is not torch.Tensor:
            new = new.as_subclass(torch.Tensor)
        if index in self._as_bits:
            return new.to(dtype).view(given.dtype)
        return new if new.dtype == dtype else new.to(dtype)  # Autocast may have lowered it.


def _are_floats(*values: object) -> bool:
    return all(isinstance(value, torch.Tensor) and value.is_floating_point() for value in values)
