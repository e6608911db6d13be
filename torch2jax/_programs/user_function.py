"""The program at the root of all others: the user's function, for one signature."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import torch

from torch2jax import _dtypes
from torch2jax._errors import BridgeError
from torch2jax._options import Options
from torch2jax._programs.fingerprint import fingerprint
from torch2jax._programs.program import Indices, Program, Run, Spec, Tensors
from torch2jax._programs.records import FunctionTraits
from torch2jax._torch import randomness, thread_state, torch_private
from torch2jax._torch.late_overflow import Counters
from torch2jax._torch.row_draws import RowDraws, noting_layouts
from torch2jax._torch.tensors import unwrap
from torch2jax._torch.transform_watch import TransformWatch

T = TypeVar("T")


class FlatCall(Protocol):
    """Calls the user's code on flat tensors and returns the flat leaves of its result."""

    name: str
    source: Callable[..., object]  # The user's function or module.
    declared: bool  # Whether the outputs come from `output_shapes`.
    positional: bool  # Whether `source` takes the flat tensors as they are.
    one_tensor: bool  # Whether it returns a bare tensor.

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides what it computes."""

    def call(self, tensors: list[torch.Tensor], run: Run | None) -> Sequence[object]: ...

    def leaves(self, result: object) -> Sequence[object]: ...

    def note_vmap(self, inputs: Sequence[Spec], mapped: Indices) -> None: ...


class UserFunction(Program):
    is_plain = True
    outputs: tuple[Spec, ...] = ()  # Set once they have been found.

    def __init__(
        self,
        flat: FlatCall,
        options: Options,
        inputs: tuple[Spec, ...],
        *,
        widened: dict[int, torch.dtype],
        weights: int,
        seeded: bool,
        x64: bool,
    ) -> None:
        """`widened` has the inputs that the user's code gets in a wider dtype than JAX's."""
        super().__init__()
        self.flat, self.options, self.inputs = flat, options, inputs
        self.widened, self.weights, self.seeded, self.x64 = widened, weights, seeded, x64
        self.name = flat.name
        self.source: object = flat.source
        self.traits = FunctionTraits()
        self.eager: Callable[[], object] = lambda: None
        self.exported: list[object] = []
        # The state whose new value is a result. It is cloned, written to or not.
        self.updated_inputs: frozenset[int] = frozenset()

    @property
    def function(self) -> "UserFunction":  # type: ignore[override]
        return self  # An attribute would be a cycle, which keeps the user's closure alive.

    def __repr__(self) -> str:
        return self.name

    def digest(self) -> str:
        types = (self.inputs, self.outputs, self.widened, self.options.autocast)
        return f"{types}{fingerprint(*self.flat.identity)}"

    def note_vmap(self, mapped: Indices) -> None:
        self.flat.note_vmap(self.inputs, mapped)

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        key = None
        if self.seeded:
            *tensors, key = tensors
            draws = randomness.current()
            if not run.vmapped:
                draws.leave_vmap()
            # Under `torch.vmap` each row has a generator of its own, and nothing uses this one.
            is_unused = run.vmapped or draws.refusal == randomness.KEY_UNREAD
            draws.seed([] if is_unused else run.attempt.device.read(unwrap(key)))
        results = self.call_user_code(self.flat.call, run, tensors, key)
        device = run.attempt.device.torch_device
        late = None if run.attempt.first_run else run.attempt.device.late_counters
        return [self.conform(i, y, device, run.leading, late) for i, y in enumerate(results)]

    def call_user_code(
        self,
        call: Callable[[list[torch.Tensor], Run], T],
        run: Run,
        tensors: Tensors,
        key: torch.Tensor | None = None,
    ) -> T:
        """The one place where the user's code is called, but for the native path."""
        attempt = run.attempt
        attempt.before_user_code()
        arguments = self.as_arguments(tensors, self._cloned_inputs(len(tensors)))
        if self.options.autocast is not None:
            kind = attempt.device.torch_device.type
            # With its cache, autocast would sum a tied weight's gradients in low precision.
            torch.set_autocast_cache_enabled(False)
            torch.set_autocast_dtype(kind, self.options.autocast)
            torch.set_autocast_enabled(kind, True)
        watched = functools.partial(_watched, call, arguments, run)
        if run.vmapped and (key is not None or run.markers):
            layouts, higher_order = self.traits.draw_layouts, attempt.beyond_first_order
            result = RowDraws(attempt.device, key, run.markers, layouts, higher_order).run(watched)
        elif attempt.draw_layouts is not None:
            result = noting_layouts(watched, attempt.draw_layouts)
        else:
            result = watched()
        thread_state.reset_modes()
        return result

    def _cloned_inputs(self, count: int) -> Iterable[int]:
        if self.options.copy_inputs:
            return range(count)
        return [i for i in self.traits.written_inputs | self.updated_inputs if i < count]

    def as_arguments(self, tensors: Tensors, cloned: Iterable[int] = ()) -> list[torch.Tensor]:
        """The operands as the user's code wants them."""
        arguments = list(tensors)
        for index in cloned:
            arguments[index] = arguments[index].clone()
        for index, dtype in self.widened.items():
            arguments[index] = arguments[index].to(dtype)
        if self.traits.needs_grad_inputs:
            for index, tensor in enumerate(arguments):
                if not tensor.requires_grad and _dtypes.is_inexact(tensor.dtype):
                    arguments[index] = tensor.detach().requires_grad_()
        return arguments

    def conform(
        self,
        index: int,
        value: object,
        device: torch.device,
        leading: tuple[int, ...] = (),
        late: Counters | None = None,
    ) -> torch.Tensor:
        """A result as JAX expects it, or an error: `copy_` would broadcast and cast anything."""
        spec = self.outputs[index]
        value = check_crosses(spec.name, value, device)
        if type(unwrap(value)).__name__ == torch_private.FAKE_TENSOR:
            raise BridgeError(
                f"{spec.name} has no values: the function cached a stand-in while it was traced. "
                "Clear that cache, and pass example arguments or output_shapes= when wrapping it."
            )
        shape, declared = leading + spec.shape, self.flat.declared
        if value.shape != shape:
            remedy = (
                "JAX needs shapes that do not depend on values: pad the result and return a mask."
            )
            raise mismatch(spec.name, "shape", tuple(value.shape), shape, declared, remedy)
        if value.dtype != spec.dtype:
            if _dtypes.canonical(value.dtype, self.x64) != spec.dtype:
                remedy = (
                    "JAX needs dtypes that do not depend on values: cast the result with .to()."
                )
                raise mismatch(spec.name, "dtype", value.dtype, spec.dtype, declared, remedy)
            is_counter = index >= len(self.outputs) - len(self.updated_inputs) and not spec.shape
            if late is not None and is_counter and value.dtype == torch.int64:
                late.append((f"{spec.name} of {self.name}", unwrap(value)))
            elif complaint := _dtypes.overflow(unwrap(value), spec.dtype):
                raise BridgeError(f"{spec.name} {complaint}")
            value = value.to(spec.dtype)
        return value


def _watched(
    call: Callable[[list[torch.Tensor], Run], T], arguments: list[torch.Tensor], run: Run
) -> T:
    # The watch costs microseconds for each operator, which a plain training step cannot spare.
    # There it has little to find: a single `torch.func.vjp` hides no derivative.
    if not (run.vmapped or run.func_levels > (0 if run.attempt.first_run else 1)):
        return call(arguments, run)
    with TransformWatch() as watch:
        result = call(arguments, run)
    run.attempt.took_gradients |= watch.takes_gradients
    watch.raise_caught_error(any_kind=bool(run.vmapped))
    return result


def mismatch(
    name: str, trait: str, found: object, wanted: object, declared: bool, remedy: str
) -> BridgeError:
    if declared:
        return BridgeError(
            f"{name} has {trait} {found}, but output_shapes declares {trait} {wanted}.\n"
            "Correct output_shapes, make it a function of the inputs, or leave it out."
        )
    return BridgeError(
        f"{name} has {trait} {found}, but had {trait} {wanted} when it was traced.\n{remedy}"
    )


def check_crosses(name: str, value: object, device: torch.device) -> torch.Tensor:
    """The value, if it is a tensor that JAX can take."""
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise BridgeError(f"{name} is of type {kind}, but only a tensor can cross to JAX.")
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
    return value
