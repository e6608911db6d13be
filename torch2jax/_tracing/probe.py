"""Runs the user's code once while tracing, to find its outputs."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch

from torch2jax import _dtypes, _errors, _exception_classes
from torch2jax._errors import BridgeError
from torch2jax._jax import jax_private
from torch2jax._programs.program import Derived, Indices, Run, Tensors
from torch2jax._programs.user_function import UserFunction
from torch2jax._runtime.buffers import TensorBuffers
from torch2jax._runtime.call import run_call
from torch2jax._torch import randomness, thread_state, torch_private
from torch2jax._torch.devices import device_for
from torch2jax._tracing import convert
from torch2jax._tracing.calling import Caller

SampleValue = torch.Tensor | jax.Array | np.ndarray | np.generic | None


class Sample(NamedTuple):
    """One operand as the function will get it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: SampleValue


class Findings(NamedTuple):
    structure: jax.tree_util.PyTreeDef
    outputs: list[tuple[str, tuple[int, ...], torch.dtype]]
    rebound: Indices  # The weights in whose place the call put other tensors.


class _ShapeRun(Derived):
    """The user's function, with its result described instead of written.

    It takes the way that every first run takes, so it learns what any other would.
    """

    label = "shapes"
    is_plain = finds_shapes = True

    def __init__(self, function: UserFunction, caller: Caller, on_fakes: bool) -> None:
        super().__init__(function)
        self._function, self._caller, self.sees_values = function, caller, not on_fakes

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        randomness.current().seed([])
        if not self.sees_values:
            tensors = torch_private.as_fakes(tensors)
        with run.attempt.device.surviving_bad_values():
            found = self._function.call_user_code(self._caller.describe, run, tensors)
        self.findings = Findings(*found)
        return []


def device_of(operands: Sequence[object]) -> torch.device:
    for operand in operands:
        value = jax_private.concrete_value(operand)
        if isinstance(value, jax.Array) and value.committed:
            return convert.torch_device(value.addressable_shards[0].device)
    return convert.torch_device(convert.default_device())


def probe(
    function: UserFunction,
    caller: Caller,
    samples: Sequence[Sample],
    device: torch.device,
    real: bool,
) -> Findings:
    """`real` says that the samples are the call's own values, so an error is the user's to see."""
    # A value may be the pending result of another call, which needs the lock.
    jax.block_until_ready([sample.value for sample in samples])

    def run(on_fakes: bool) -> Findings:
        program = _ShapeRun(function, caller, on_fakes)
        run_call(program, buffers, device_for(device))
        return program.findings

    def outside_tracing(_: thread_state.Undo) -> Findings:
        try:
            return run(on_fakes=False)
        except BridgeError as error:
            raise BridgeError(_errors.describe(caller.name, error)) from None
        except Exception as error:
            message = _errors.describe(caller.name, error)
            if not real:
                with contextlib.suppress(Exception):
                    return run(on_fakes=True)
                message += (
                    "\n\nThis was while finding its output shapes, on stand-in values. If it needs "
                    "particular ones, pass example arguments or output_shapes= when wrapping it."
                )
            raise _exception_classes.restored(BridgeError, message) from error

    def make_values(undo: thread_state.Undo) -> list[torch.Tensor]:
        thread_state.make_neutral(undo)
        return _values(samples, device)

    buffers = TensorBuffers(thread_state.protected((jax.core.eval_context(),), make_values))
    return thread_state.protected((jax.core.eval_context(),), outside_tracing)


def _values(samples: Sequence[Sample], device: torch.device) -> list[torch.Tensor]:
    """Zeros break Sinkhorn and normalisation, so missing floats are varied and positive."""
    generator = torch.Generator("cpu").manual_seed(0)
    values = []
    for shape, dtype, value in samples:
        if value is None and _dtypes.is_inexact(dtype):
            value = torch.rand(math.prod(shape), generator=generator)
            value = value.mul_(0.8).add_(0.1).view(shape)
        elif value is None:
            value = torch.zeros(shape, dtype=dtype)
        elif not isinstance(value, torch.Tensor):
            value = convert.j2t(value, copy=False)  # type: ignore[arg-type]
        values.append(value.detach().to(device, dtype).contiguous())
    return values
