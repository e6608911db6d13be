"""Runs the user's code once while tracing, to learn its outputs and habits."""

import contextlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import torch

from torch2jax import _dtypes, _errors
from torch2jax._errors import BridgeError
from torch2jax._jax import jax_private
from torch2jax._options import Options
from torch2jax._programs import tape, user_function
from torch2jax._programs.program import Attempt, Indices, Route, Run
from torch2jax._programs.user_function import Habits
from torch2jax._runtime.input_guard import same_bits
from torch2jax._torch import cuda, randomness, thread_state, torch_private
from torch2jax._tracing import convert
from torch2jax._tracing.calling import Caller


class Sample(NamedTuple):
    """One operand as the function will get it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: Any  # A tensor or array of that shape, or None.


class Findings(NamedTuple):
    structure: Any
    outputs: list[tuple[str, tuple[int, ...], torch.dtype]]
    updated: Indices
    habits: Habits


def device_of(operands: Sequence[Any]) -> torch.device:
    for operand in operands:
        value = jax_private.concrete_value(operand)
        if isinstance(value, jax.Array) and value.committed:
            return convert.torch_device(value.addressable_shards[0].device)
    return convert.torch_device(convert.default_device())


def probe(
    caller: Caller, options: Options, samples: Sequence[Sample], device: torch.device, real: bool
) -> Findings:
    """`real` says that the samples are the call's own values, so an error is the user's to see."""
    # A value may be the pending result of another call, which needs the lock.
    jax.block_until_ready([sample.value for sample in samples])
    on_device = cuda.current(device) if device.type == "cuda" else contextlib.nullcontext()
    with (
        on_device,
        jax_private.outside_tracing(),
        thread_state.lock_for(options.lock),
        thread_state.Neutral(device),
    ):
        values = _values(samples, device)
        try:
            return _with_real_tensors(caller, options, values, device)
        except BridgeError as error:
            raise BridgeError(_errors.describe(caller.name, error)) from None
        except Exception as error:
            message = _errors.describe(caller.name, error)
            if not real:
                with contextlib.suppress(Exception):
                    return _with_fake_tensors(caller, options, values, device)
                message += (
                    "\n\nThis was while finding its output shapes, on stand-in values. If it needs "
                    "particular ones, pass example arguments or output_shapes= when wrapping it."
                )
            raise BridgeError(message) from error


def _values(samples: Sequence[Sample], device: torch.device) -> list[torch.Tensor]:
    """Zeros break Sinkhorn and normalisation, so missing floats are varied and positive."""
    generator = torch.Generator("cpu").manual_seed(0)
    values = []
    for shape, dtype, value in samples:
        if value is None and _dtypes.is_inexact(dtype):
            value = torch.rand(math.prod(shape), generator=generator, device="cpu")
            value = value.mul_(0.8).add_(0.1).view(shape)
        elif value is None:
            value = torch.zeros(shape, dtype=dtype)
        elif not isinstance(value, torch.Tensor):
            value = convert.j2t(value, copy=False)
        values.append(value.detach().to(device, dtype))
    return values


def _with_real_tensors(
    caller: Caller, options: Options, values: list[torch.Tensor], device: torch.device
) -> Findings:
    habits = Habits()
    while True:
        tensors = [value.clone(memory_format=torch.contiguous_format) for value in values]
        if habits.needs_grad_inputs:
            tensors = user_function.requiring_grad(tensors)
        versions = [torch_private.version(tensor) for tensor in tensors]
        try:
            with randomness.Draws(device, seeded=True) as draws, thread_state.Uncompiled():
                draws.seed([])
                findings = _observe(caller, options, tensors, device, habits)
            break
        except torch.OutOfMemoryError:
            if not tape.bytes_used(device):
                raise
            tape.shrink(device, 0)
        except RuntimeError as error:
            if habits.needs_grad_inputs or "does not require grad" not in str(error):
                raise
            habits.needs_grad_inputs = True
    habits.draws, habits.compiled = draws.happened, thread_state.transforming.met_compiled
    habits.writes = {
        index
        for index, (tensor, value) in enumerate(zip(tensors, values, strict=True))
        if torch_private.version(tensor) != versions[index] or not same_bits(tensor, value)
    }
    return findings


def _with_fake_tensors(
    caller: Caller, options: Options, values: list[torch.Tensor], device: torch.device
) -> Findings:
    with randomness.Draws(device, seeded=True) as draws, thread_state.Uncompiled():
        draws.seed([])
        return _observe(caller, options, torch_private.as_fakes(values), device, Habits())


class _WatchAutograd(torch.overrides.TorchFunctionMode):
    """Notes code that uses autograd or asks about it, which `torch.vmap` can mislead."""

    def __init__(self, habits: Habits) -> None:
        super().__init__()
        self._habits = habits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) in (torch.Tensor.requires_grad, torch.Tensor.grad_fn):
            asker = sys._getframe(1).f_globals.get("__name__", "")
            self._habits.reads_requires_grad |= asker.partition(".")[0] not in (
                "torch",
                "torch2jax",
            )
        self._habits.takes_gradients |= func is torch.autograd.grad
        return func(*args, **(kwargs or {}))


def _observe(
    caller: Caller,
    options: Options,
    tensors: list[torch.Tensor],
    device: torch.device,
    habits: Habits,
) -> Findings:
    with user_function.autocast(options, device), _WatchAutograd(habits):
        found = caller.describe(tensors, Run(Attempt(device, learning=True), Route()))
    return Findings(*found, habits)
