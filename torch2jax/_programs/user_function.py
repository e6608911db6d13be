"""The program at the root of all others: the user's function, for one signature."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import torch

from torch2jax import _dtypes
from torch2jax._errors import BridgeError
from torch2jax._options import Options
from torch2jax._programs.program import Program, Run, Spec, Tensors
from torch2jax._torch import randomness, thread_state, torch_private


class FlatCall(Protocol):
    """Calls the user's code on flat tensors and returns the flat leaves of its result."""

    name: str
    source: Any  # The user's function or module.
    declared: bool  # Whether the outputs come from `output_shapes`.
    positional: bool  # Whether `source` takes the flat tensors as they are.
    one_tensor: bool  # Whether it returns a bare tensor.

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that decides what it computes."""

    def call(self, tensors: list[torch.Tensor], run: Run | None) -> list[Any]: ...

    def leaves(self, result: Any) -> list[Any]: ...


@dataclasses.dataclass
class Habits:
    """What the user's code has been seen to do."""

    draws: bool | None = None  # None if it did not run while tracing.
    writes: set[int] = dataclasses.field(default_factory=set)
    needs_grad_inputs: bool = False
    reads_requires_grad: bool = False
    takes_gradients: bool = False
    compiled: bool = False
    custom_backward: bool = False
    avoid_cudnn: bool = False  # Its recurrent layers have one derivative, in train mode only.
    isolate: bool = False  # Clone every input and cotangent before the user's code gets it.
    why_autograd: str = ""

    @property
    def route_limits(self) -> tuple[bool, str]:
        """The habits that rule routes out."""
        return self.compiled, self.why_autograd


class Function(Program):
    def __init__(
        self,
        flat: FlatCall,
        options: Options,
        inputs: tuple[Spec, ...],
        outputs: tuple[Spec, ...],
        *,
        widened: dict[int, torch.dtype],
        habits: Habits,
        weights: int,
        seeded: bool,
        x64: bool,
    ) -> None:
        super().__init__()
        self.flat, self.options, self.inputs, self.outputs = flat, options, inputs, outputs
        self.widened, self.habits, self.x64 = widened, habits, x64
        self.weights = weights  # How many leading operands are a module's weights.
        self.seeded = seeded  # Whether the last operand is a key.
        self.name = flat.name
        self.eager: Callable[[], Any] = lambda: None  # A weak reference to its compiled programs.
        self.exported: list[Any] = []  # Runners that no executable owns.
        habits.isolate = options.copy_inputs

    @property
    def function(self) -> "Function":
        return self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        tensors = list(tensors)
        if self.seeded:
            key = tensors.pop()
            # Under `torch.vmap` any draw is refused, and the rows then loop with their own keys.
            randomness.current().seed([] if run.vmapped else torch_private.unwrap(key).tolist())
        for index in range(len(tensors)) if self.habits.isolate else self.habits.writes:
            tensors[index] = tensors[index].clone()
        self.widen(tensors)
        if self.habits.needs_grad_inputs:
            tensors = requiring_grad(tensors)
        device = run.attempt.device
        try:
            with autocast(self.options, device):
                results = self.flat.call(tensors, run)
        finally:
            thread_state.reset()
        return [self.conform(i, value, device, run.leading) for i, value in enumerate(results)]

    def widen(self, tensors: list[torch.Tensor]) -> None:
        for index, dtype in self.widened.items():
            tensors[index] = tensors[index].to(dtype)

    def conform(
        self, index: int, value: Any, device: torch.device, leading: tuple[int, ...] = ()
    ) -> torch.Tensor:
        """A result as JAX expects it, or an error: `copy_` would broadcast and cast anything."""
        spec = self.outputs[index]
        check_crosses(spec.name, value, device)
        if torch_private.is_fake(value):
            raise BridgeError(
                f"{spec.name} has no values: the function cached a stand-in while it was traced. "
                "Clear that cache, and pass example arguments or output_shapes= when wrapping it."
            )
        shape = leading + spec.shape
        if value.shape != shape:
            remedy = (
                "JAX needs shapes that do not depend on values: pad the result and return a mask."
            )
            raise self._mismatch(spec, "shape", tuple(value.shape), shape, remedy)
        if value.dtype != spec.dtype:
            if _dtypes.canonical(value.dtype, self.x64) != spec.dtype:
                remedy = (
                    "JAX needs dtypes that do not depend on values: cast the result with .to()."
                )
                raise self._mismatch(spec, "dtype", value.dtype, spec.dtype, remedy)
            if complaint := _dtypes.overflow(torch_private.unwrap(value), spec.dtype):
                raise BridgeError(f"{spec.name} {complaint}")
            value = value.to(spec.dtype)
        return value

    def _mismatch(self, spec: Spec, trait: str, found: Any, wanted: Any, remedy: str) -> Exception:
        return mismatch(spec.name, trait, found, wanted, self.flat.declared, remedy)


def mismatch(
    name: str, trait: str, found: Any, wanted: Any, declared: bool, remedy: str
) -> BridgeError:
    if declared:
        return BridgeError(
            f"{name} has {trait} {found}, but output_shapes declares {trait} {wanted}.\n"
            "Correct output_shapes, make it a function of the inputs, or leave it out."
        )
    return BridgeError(
        f"{name} has {trait} {found}, but had {trait} {wanted} when it was traced.\n{remedy}"
    )


def check_crosses(name: str, value: Any, device: torch.device) -> None:
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        remedy = (
            "Pass use_cache=False, or return only the tensors that you need."
            if "Cache" in kind
            else "Return tensors and None only: leave it out, or convert it with torch.as_tensor."
        )
        raise BridgeError(f"{name} is of type {kind}, but only a tensor can cross to JAX. {remedy}")
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise BridgeError(
            f"{name} has layout {layout}, but JAX needs a dense (torch.strided) tensor. "
            "Call .to_dense() on it, or pad it."
        )
    if value.device != device:
        raise BridgeError(
            f"{name} is on device {value.device}, but the call runs on {device}. "
            "Move it there with .to(), using the device of an input."
        )


def autocast(options: Options, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if options.autocast is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, options.autocast)


def requiring_grad(tensors: Tensors) -> list[torch.Tensor]:
    """Inputs for a function that takes its own gradients and expects them to be possible."""
    return [
        t if t.requires_grad or not _dtypes.is_inexact(t.dtype) else t.detach().requires_grad_()
        for t in tensors
    ]
