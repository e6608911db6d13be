"""The program at the root of all others: the user's function, for one signature."""

import copy
import functools
from collections.abc import Callable, Container, Mapping, Sequence

import torch

from torch2jax import _dtypes
from torch2jax._calling.caller import Caller
from torch2jax._calling.results import Expected, check_crosses, mismatch
from torch2jax._calling.stores import ContainerStamps
from torch2jax._calling.user_code import UserCode, has_changed
from torch2jax._errors import BridgeError, OutgrownError
from torch2jax._objects.captured_use import CapturedUse
from torch2jax._options import Options
from torch2jax._programs.program import CapturedState, Indices, Program, Run, Spec, Tensors
from torch2jax._programs.written_state import State
from torch2jax._torch import randomness, refused_draws, torch_private
from torch2jax._torch.late_checks import LateChecks
from torch2jax._torch.tensors import has_memory, unwrap


class UserFunction(UserCode):
    """Until `returning` has given it outputs, it serves only the run that finds them."""

    outputs: tuple[Spec, ...] = ()
    expected: Expected
    updated: Indices = ()  # The weights whose new values follow the result's leaves.

    def __init__(
        self,
        caller: Caller,
        options: Options,
        inputs: tuple[Spec, ...],
        *,
        widened: dict[int, torch.dtype],
        seeded: bool,
        x64: bool,
    ) -> None:
        super().__init__(caller, options, inputs, widened, seeded)
        self.name, self.x64 = caller.target.name, x64
        self.is_module = caller.target.is_module
        self._state = frozenset(filter(caller.target.flows, range(self.weights)))
        self.source: object = caller.target.source
        self.eager: Callable[[], object] = lambda: None
        self.exported: list[object] = []

    def differentiate(self, indices: Container[int]) -> None:
        """Let a gradient reach these inputs too."""
        self.inputs = tuple(
            spec._replace(differentiable=True) if index in indices else spec
            for index, spec in enumerate(self.inputs)
        )

    def returning(
        self,
        expected: Expected,
        updated: Indices,
        options: Options,
        eager: Callable[[], object],
        captured: CapturedState,
    ) -> "UserFunction":
        """The whole function. It shares what the run that found its outputs has taught."""
        whole = copy.copy(self)
        Program.__init__(whole)
        whole.expected, whole.options, whole.eager = expected, options, eager
        whole.captured = captured
        whole.updated, whole.updated_inputs = updated, frozenset(updated)
        whole.caller = self.caller.with_sparse_results() if expected.matrices else self.caller
        leaves = [
            Spec(name, shape, _dtypes.canonical(dtype, self.x64), (), _dtypes.is_inexact(dtype))
            for name, shape, dtype in expected.outputs
        ]
        weights = [
            self.inputs[i] if i in self._state else self.inputs[i]._replace(differentiable=False)
            for i in updated
        ]
        whole.outputs = (*leaves, *weights)
        return whole

    @property
    def function(self) -> "UserFunction":  # type: ignore[override]
        return self  # An attribute would be a cycle, which keeps the user's closure alive.

    def __repr__(self) -> str:
        return self.name

    def digest(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        types = self.inputs, self.outputs, self.widened, self.output_aliases, self.options.autocast
        return f"{types}{self.caller.digest()}"

    def end_tracing(self) -> None:
        self.caller.statics.end_tracing()

    def note_captured_use(self, use: CapturedUse) -> None:
        self.caller.statics.note(use)

    def watch_captured(self) -> Callable[[Container[int]], bool]:
        return ContainerStamps(self._containers).may_hold

    @functools.cached_property
    def _containers(self) -> list[object]:
        return self.caller.containers()

    def expects_trial(self) -> bool:
        return self.caller.target.expects_trial(self.traits)

    def note_vmap(self, mapped: Indices) -> None:
        arguments = [index for index in mapped if index < len(self.inputs) - self.seeded]
        if arguments and min(arguments) >= self.weights:
            self.caller.target.note_vmap([self.inputs[index].shape for index in arguments])

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        key = None
        if self.seeded:
            *tensors, key = tensors
            draws = randomness.current()
            if not run.vmapped:
                draws.leave_vmap()
            # Under `torch.vmap` each row has a generator of its own, and nothing uses this one.
            is_unused = run.vmapped or draws.refusal is refused_draws.KeyNeeded
            draws.seed([] if is_unused else run.attempt.device.read(unwrap(key)))
        results = self.call_user_code(self.leaves, run, tensors, key)
        device = run.attempt.device.torch_device
        late = None if run.attempt.plan.first_run else run.attempt.device.checks
        return [self.conform(i, y, device, run.leading, late) for i, y in enumerate(results)]

    def leaves(self, arguments: list[torch.Tensor], given: Tensors, run: Run) -> Sequence[object]:
        """Those of the result, and then the new values of the `updated` weights."""
        device = run.attempt.device.torch_device
        if not self.weights:
            return self.expected.leaves(self.caller.call(arguments, run, self.traits)[0], device)
        result, left = self.call_with_weights(arguments, given, run)
        if run.held is not None and self._state:
            self._refuse_cut_gradient(left)
            state = State({self.inputs[i].name: left.get(i, arguments[i]) for i in self._state})
            run.held.insert(0, state)  # A loop over rows expects its twin's loan to be last.
        if not left:
            return self.expected.leaves(result, device)
        for index in left.keys() - self.updated_inputs:
            self._refuse_change(index, given[index], left[index], run)
        return [*self.expected.leaves(result, device), *(left[index] for index in self.updated)]

    def _refuse_change(self, index: int, given: torch.Tensor, left: object, run: Run) -> None:
        """A weight that is not among the results must be as it was given.

        Most such copies were made only because a kernel asks for their address. To compare them
        would make the host wait for a GPU, so there a copy that shows no write is compared later.
        """
        plan, checks = run.attempt.plan, run.attempt.device.checks
        refusal = functools.partial(self.caller.target.refuse_change, index)
        if checks and not plan.is_revealing and isinstance(left, torch.Tensor):
            old, new = unwrap(given), unwrap(left)
            if has_memory(new) and new.shape == old.shape and not torch_private.version(new):
                with torch_private.plain_tensors():
                    same_type = new.detach().to(old.dtype)
                    checks.are_equal(old, same_type, lambda: f"of {self.name} {refusal()}")
                return
        if has_changed(given, left):
            raise refusal()

    def _refuse_cut_gradient(self, left: Mapping[int, object]) -> None:
        for index, new in () if self.traits.needs_grad_inputs else left.items():
            spec = self.inputs[index]
            is_cut = not spec.differentiable and index in self._state
            if is_cut and getattr(new, "requires_grad", False):
                raise BridgeError(
                    f"gives {spec.name} a value that has a gradient, which tracing did not see, so "
                    "none would flow to the next call. Store its .detach(), or leave out "
                    "output_shapes, or make it a plain attribute and name it in mutable=."
                )

    def conform(
        self,
        index: int,
        value: object,
        device: torch.device,
        leading: tuple[int, ...] = (),
        late: LateChecks | None = None,
    ) -> torch.Tensor:
        """A result as JAX expects it, or an error: `copy_` would broadcast and cast anything."""
        spec = self.outputs[index]
        value = check_crosses(spec.name, value, device)
        if type(unwrap(value)).__name__ == torch_private.FAKE_TENSOR:
            raise BridgeError(
                f"{spec.name} has no values: the function cached a dummy tensor in its trace. "
                "Clear that cache, and pass example arguments or output_shapes= when wrapping it."
            )
        shape, declared = leading + spec.shape, self.expected.declared
        if value.shape != shape:
            raise self._wrong_shape(index, tuple(value.shape), shape)
        if value.dtype != spec.dtype:
            if _dtypes.canonical(value.dtype, self.x64) != spec.dtype:
                remedy = (
                    "JAX needs dtypes that do not depend on values: cast the result with .to()."
                )
                raise mismatch(spec.name, "dtype", value.dtype, spec.dtype, declared, remedy)
            is_counter = index >= len(self.outputs) - len(self.updated_inputs) and not spec.shape
            if late is not None and is_counter and value.dtype == torch.int64:
                late.fits_int32(f"{spec.name} of {self.name}", unwrap(value))
            elif complaint := _dtypes.overflow(unwrap(value), spec.dtype):
                raise BridgeError(f"{spec.name} {complaint}")
            value = value.to(spec.dtype)
        return value

    def _wrong_shape(self, index: int, found: Indices, traced: Indices) -> BridgeError:
        name, expected = self.outputs[index].name, self.expected
        if index >= len(expected.outputs):
            return resized(name, found, traced)
        remedy = (
            "Under jit, JAX needs shapes that do not depend on values: pad the result and return a "
            "mask."
        )
        if expected.on_stand_ins:
            remedy = (
                "It was traced on dummy values. If your data always gives this shape, pass "
                f"output_shapes= or example arguments. {remedy}"
            )
        error = mismatch(name, "shape", found, traced, expected.declared, remedy)
        # Outside `jit` the values are there, so that a new trace finds the new sizes.
        return (
            error if expected.declared or len(found) != len(traced) else OutgrownError(str(error))
        )


def resized(name: str, found: Indices, old: Indices) -> BridgeError:
    return BridgeError(
        f"changes the shape of {name} from {old} to {found}, but JAX carries it in one shape. If "
        "only its first call does this, call the module once in torch before wrapping it."
    )
