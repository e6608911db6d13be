"""What `check` compares with: the user's own function or module, called directly by plain torch."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import torch

from torch2jax._calling import special_arrays, trees
from torch2jax._calling.user_code import with_grad
from torch2jax._calling.user_function import UserFunction
from torch2jax._modules.module_target import ModuleTarget, bound
from torch2jax._modules.places import place_of
from torch2jax._modules.trainable import Trainable
from torch2jax._modules.weights import Role
from torch2jax._objects import kinds
from torch2jax._objects.captured_use import Captured, WatchedRun
from torch2jax._programs.program import Tensors
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory
from torch2jax._tracing.arguments import Call


@contextlib.contextmanager
def called(
    function: UserFunction, call: Call, operands: Tensors
) -> Iterator[tuple[Sequence[object], list[torch.Tensor]]]:
    """The leaves of the result, and for each operand the tensor that takes its gradient.

    What the call did to modules is taken back at the end of the block, after any backward pass.
    """
    target, count = function.caller.target, function.weights
    source, method = target.source, getattr(target, "method", None)
    if isinstance(target, Trainable):
        source, method = target.original()
    leaves = list(operands)
    for index, spec in enumerate(function.inputs[: len(leaves)]):
        leaves[index].requires_grad_(spec.differentiable)
    tensors = [x.to(function.widened.get(i, x.dtype), copy=True) for i, x in enumerate(leaves)]

    with contextlib.ExitStack() as cleanup:
        if isinstance(target, Trainable):
            _load(target, source, tensors, leaves, cleanup)  # type: ignore[arg-type]
        if function.caller.sparse_arguments:
            args, kwargs = function.caller.arguments(call.leaves, tensors[count:])
        else:
            given = tensors[count:]
            given = with_grad(given) if function.traits.needs_grad_inputs else given
            args, kwargs = _with_tensors(call.arguments, iter(given))
        code = bound(source, method) if isinstance(target, ModuleTarget) else source  # type: ignore[arg-type]
        if isinstance(target, ModuleTarget) and target.picks_method and (args or kwargs):
            code = code()  # type: ignore[assignment]
        device = tensors[0].device if tensors else torch.device("cpu")
        dtype = function.options.autocast
        with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            watched = WatchedRun(Captured([source, method, *call.leaves]))
            cleanup.callback(watched.log.take_back)
            result = watched.run(tensors, lambda: code(*args, **kwargs))
        state = []
        for index in function.updated:
            _, table, key = place_of(source, target.weights[index].name)  # type: ignore[arg-type, attr-defined]
            state.append(torch.as_tensor(table[key]).clone())
        yield [*function.expected.leaves(result, device), *state], leaves


def _load(
    target: Trainable,
    module: torch.nn.Module,
    tensors: Tensors,
    leaves: list[torch.Tensor],
    cleanup: contextlib.ExitStack,
) -> None:
    """Give the module's own tensors the call's values, and the module the mode of `target`."""
    for own, wrapped in zip(module.modules(), target.source.modules(), strict=False):
        cleanup.callback(setattr, own, "training", own.training)
        own.training = wrapped.training
    for index, weight in enumerate(target.weights):
        _, table, key = place_of(module, weight.name)
        if weight.role is Role.ATTRIBUTE:
            if key in table:
                cleanup.callback(table.__setitem__, key, table[key])
            else:  # It is a default of the class.
                cleanup.callback(table.pop, key)
            table[key] = tensors[index].item() if weight.is_number else tensors[index]
            continue
        own = table[key]
        cleanup.callback(setattr, own, "data", own.data)
        cleanup.callback(own.requires_grad_, own.requires_grad)
        own.data = tensors[index].detach()
        if weight.trainable:
            leaves[index] = own.requires_grad_()
            # `check` compares the module's own derivative. JAX applies the hooks to that.
            cleanup.enter_context(torch_private.without_gradient_hooks(own))


def _with_tensors(tree: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """The user's arguments, with the next of `tensors` in the place of each array."""
    if isinstance(tree, trees.ARRAY_TYPES):
        return next(tensors)
    if isinstance(tree, trees.Static):
        return tree.value
    if isinstance(tree, trees.Opened) and isinstance(tree.container, torch.Tensor):
        return _like_the_users(tree.container, [next(tensors) for _ in jax.tree.leaves(tree)])
    if isinstance(tree, trees.Opened) and kinds.is_plain_class(type(tree.container)):
        rebuilt = copy.copy(tree.container)
        for key, child in tree.children:
            name = key.key if isinstance(key, jax.tree_util.DictKey) else key.name  # type: ignore[attr-defined]
            if isinstance(key, jax.tree_util.DictKey) and isinstance(rebuilt, Mapping):
                rebuilt[name] = _with_tensors(child, tensors)  # type: ignore[index]
            else:
                object.__setattr__(rebuilt, name, _with_tensors(child, tensors))
        return rebuilt
    if not jax.tree_util.is_tree_node(type(tree)):
        return tree
    return jax.tree.map(
        lambda child: _with_tensors(child, tensors), tree, is_leaf=lambda x: x is not tree
    )


def _like_the_users(given: torch.Tensor, parts: Tensors) -> torch.Tensor:
    """A copy of a tensor of a subclass, made by its own class and not by the bridge's layout."""
    if not has_memory(given):
        return given.detach().clone()
    own = copy.copy(given)
    vars(own).update(special_arrays.copied(vars(given)))
    with torch_private.without_overrides():
        own.requires_grad_(False).data = torch.empty_like(parts[0])
        own.copy_(parts[0])
    return own
