"""The torch side: a computation as an `autograd.Function` that has every rule.

A call has one more result than its computation, the *token*: a tensor of one byte, on whose storage
the residuals hang. Torch saves the token as it would save the residuals, so they go when it frees
the graph, and `torch.utils.checkpoint` drops and recomputes them.
"""

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch2jax import _native
from torch2jax._errors import BridgeError
from torch2jax._jax import convert, lowering
from torch2jax._jax2torch import computations
from torch2jax._jax2torch.computations import Computation, Residuals, pick
from torch2jax._torch import patches, torch_private
from torch2jax._torch.thread_state import Undo, protected

Tensors = Sequence[torch.Tensor]

# A run this long loses more to torch's spinning threads than it takes to start them anew.
_LONG_RUN_SECONDS = 0.005
# Fewer elements than this are copied in less time than JAX takes to export them by DLPack.
_SMALL_SIZE = 1 << 14


def refuse_inside_torch2jax(name: str) -> None:
    if lowering.inside_call():
        raise BridgeError(
            f"{name}: a function from jax2torch cannot run inside one that torch2jax wraps, "
            "because XLA may deadlock. Split the torch function in two, and call the JAX function "
            "between the halves, from JAX."
        )


def call(computation: Computation, tensors: Tensors, token: torch.Tensor | None = None) -> Tensors:
    """The computation's outputs, and then its token."""
    if any(map(torch_private.has_legacy_rows, tensors)):
        return _call_on_legacy_rows(computation, tensors, token)
    if computation.may_record and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        # The backward reads these copies, so the caller may write to the originals. A copy also
        # belongs to the innermost transform, and requires grad only if that differentiates it.
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        varied = tuple(index for index, x in enumerate(tensors) if x.requires_grad)
        if varied and computation.differentiable and all(map(_may_be_recorded, tensors)):
            computation = computation.derive(computations.recording_if_possible, varied)
    if not torch_private.is_inside(torch_private.FUNCTIONALIZE):
        return _JaxFunction.apply(computation, token, *tensors)

    def apply_with_rule(undo: Undo) -> Tensors:
        _FUNCTIONALIZE_RULE.hold(undo)
        return _JaxFunction.apply(computation, token, *tensors)

    return protected((), apply_with_rule)


def _call_on_legacy_rows(
    computation: Computation, tensors: Tensors, token: torch.Tensor | None
) -> Tensors:
    level, taken = torch_private.take_legacy_rows(tensors)
    size = next(len(rows) for rows in taken if rows is not None)
    axes = tuple(None if rows is None else 0 for rows in taken)
    tensors = [x if rows is None else rows for x, rows in zip(tensors, taken, strict=True)]
    batched = computation.derive(computations.Batched, size, axes, False)
    *outputs, new_token = call(batched, tensors, token)
    return *(torch_private.give_legacy_rows(y, level) for y in outputs), new_token


def _on_functionalize(original: Callable[..., Any]) -> Callable[..., Any]:
    # Torch refuses every `autograd.Function` there, since one might write to its inputs.
    def rule(level: object, function: type, /, *operands: Any) -> Any:
        if function is not _JaxFunction:
            return original(level, function, *operands)
        return torch_private.beneath_functionalize(
            level, lambda token, *tensors: call(operands[0], tensors, token), *operands[1:]
        )

    return rule


_FUNCTIONALIZE_RULE = patches.Patch(
    patches.item(torch_private.FUNCTION_RULES, torch_private.FUNCTIONALIZE, _on_functionalize)
)


def _may_be_recorded(tensor: torch.Tensor) -> bool:
    """Whether reverse mode is the innermost transform of this tensor."""
    beneath = torch.func.debug_unwrap(tensor, recurse=False)
    if beneath is not tensor:
        return beneath.ndim == tensor.ndim  # Otherwise `vmap` is, and its rule will ask again.
    # In a `Recording`, a `custom_vjp` has given way to its forward rule. Forward mode would
    # differentiate that rule, where JAX should refuse.
    return forward_ad.unpack_dual(tensor).tangent is None


class _JaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(computation: Computation, token: Any, *tensors: torch.Tensor) -> Any:
        new_token = torch.empty((), dtype=torch.bool, device="cpu")
        if get_proxy_mode() is not None:
            _in_graphs[id(computation)] = computation
            return *_as_operator(id(computation), tensors), new_token
        # A hook for saved tensors may have replaced the token by a copy, which has no residuals.
        residuals = None if token is None else getattr(token.untyped_storage(), "residuals", None)
        outputs, kept = run(computation, residuals, tensors)
        if kept is not None:
            new_token.untyped_storage().residuals = kept  # type: ignore[attr-defined]
        return *outputs, new_token

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.computation, _, *tensors = inputs
        ctx.save_for_backward(*tensors, output[-1])
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Any) -> Any:
        *tensors, token = ctx.saved_tensors
        forward = ctx.computation
        varied = tuple(index for index, needs in enumerate(ctx.needs_input_grad[2:]) if needs)
        used = tuple(index for index in forward.differentiable if cotangents[index] is not None)
        # The residuals were kept for the innermost transform. An outer one may need others.
        if not (isinstance(forward, computations.Recording) and forward.varied == varied):
            token = None
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        forward = forward.without_recording()
        pullback = forward.derive(computations.Pullback, varied, used)
        gradients = call(pullback, [*tensors, *pick(cotangents, used)], token)
        spread = _spread(gradients, varied, len(tensors))
        # An optimizer skips a weight whose gradient is None. It would decay one that had zeros.
        for index in forward.ignored_by(used):
            spread[index] = None
        return None, None, *spread

    @staticmethod
    @torch.compiler.disable
    def jvp(ctx: Any, _: None, __: None, *tangents: Any) -> Any:
        forward = ctx.computation
        varied = tuple(index for index, tangent in enumerate(tangents) if tangent is not None)
        pushed: Tensors = ()
        if forward.differentiable:
            pushforward = forward.derive(computations.Pushforward, varied)
            pushed = call(pushforward, [*ctx.saved_tensors, *pick(tangents, varied)])
        return *_spread(pushed, forward.differentiable, len(forward.outputs)), None

    @staticmethod
    def vmap(info: Any, in_dims: Any, computation: Computation, token: Any, *tensors: Any) -> Any:
        _, token_axis, *axes = in_dims
        size, maps_residuals = info.batch_size, token_axis is not None
        batched = computation.derive(computations.Batched, size, tuple(axes), maps_residuals)
        *outputs, new_token = call(batched, tensors, token)
        # A view has the same storage. Its rows tell the backward that the residuals have them too.
        return (*outputs, new_token.expand(size, *new_token.shape)), 0


# Torch asks for this in every call, and finding it anew takes a tenth of a small one.
_JaxFunction.forward.__signature__ = inspect.signature(_JaxFunction.forward)  # type: ignore[attr-defined]


def _spread(values: Tensors, indices: Sequence[int], length: int) -> list[torch.Tensor | None]:
    by_index = dict(zip(indices, values, strict=False))  # The last value is a token.
    return [by_index.get(index) for index in range(length)]


def run(
    computation: Computation, residuals: Residuals | None, tensors: Tensors
) -> tuple[list[torch.Tensor], Residuals | None]:
    """JAX reads the tensors where they are, and has finished with them when this returns."""
    context = computation.context
    refuse_inside_torch2jax(context.name)
    # An executable gives each output new memory, which torch can take over. A result is copied all
    # the same, so that it can be resized. A GPU would reuse the memory before torch had read it.
    is_compiled = not jax.config.jax_disable_jit  # type: ignore[attr-defined]
    takes_over = computation.is_gradient and context.on_cpu and is_compiled
    with context.entered():
        # On a GPU, DLPack makes XLA's stream wait for torch's here, and torch's for XLA's in `j2t`.
        arrays = [convert.as_argument(tensor) for tensor in tensors]
        if computation.last_seconds > _LONG_RUN_SECONDS and context.on_cpu:
            _native.give_way_to_xla()
        start = time.perf_counter()
        outputs, kept = computation.jitted(residuals, *arrays)
        # After this call torch may free or overwrite the tensors, and XLA would not wait for that.
        jax.block_until_ready((outputs, kept))
        computation.last_seconds = time.perf_counter() - start
        results = [
            convert.copy_to_host(y)
            if context.on_cpu and y.size < _SMALL_SIZE
            else convert.j2t(y, copy=not takes_over)
            for y in outputs
        ]
    if context.x64:
        return results, kept
    # JAX's default integers become torch's, which `gather` and `cross_entropy` insist on.
    return [y.long() if y.dtype == torch.int32 else y for y in results], kept


# `torch.func.linearize` records operators in a graph, and would take the outputs of `run` for
# constants. A graph can refer to a computation only by a number, so these are kept for good.
_in_graphs: dict[int, Computation] = {}


@torch.library.custom_op("torch2jax::jax2torch", mutates_args=())
def _as_operator(number: int, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return run(_in_graphs[number], None, tensors)[0]
