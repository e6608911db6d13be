"""Runs the user's code once while tracing, to find its outputs."""

import enum
import itertools
import math
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch2jax import _dtypes, _errors, _exception_classes
from torch2jax._calling import results
from torch2jax._calling.results import Output
from torch2jax._calling.user_code import copied_leaves, has_changed
from torch2jax._calling.user_function import UserFunction, resized
from torch2jax._errors import BridgeError, ImpureFunction
from torch2jax._jax import convert
from torch2jax._objects.structure import Structure
from torch2jax._programs.program import Derived, Run, Tensors
from torch2jax._runtime.buffers import TensorBuffers
from torch2jax._runtime.call import run_call
from torch2jax._torch import randomness, signals, thread_state, torch_private
from torch2jax._torch.devices import device_for
from torch2jax._tracing.output_aliases import Returned, returned_operands

SampleValue = torch.Tensor | jax.Array | np.ndarray | np.generic | None

# What stands in for integers, in the order in which they are tried. Zero is a valid index or
# label, one a valid length or count, and an ascending row has no duplicates.
_INTEGERS = (torch.zeros, torch.ones, torch.arange)
_probes = itertools.count()


class Sample(NamedTuple):
    """One operand as the function will get it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: SampleValue
    # As in the real call. What a function sets up on first use stays, and may depend on this: a
    # quantized layer repacks its weights for inference when an input does not require grad.
    requires_grad: bool = False


class Findings(NamedTuple):
    structure: jax.tree_util.PyTreeDef
    outputs: list[Output]
    changed: Set[int] = frozenset()  # The weights whose values the call changed.
    written: Set[int] = frozenset()  # Those that it wrote to, if only the same values.
    in_place: Set[int] = frozenset()  # Those that it changed without replacing them.
    tracked: Set[int] = frozenset()  # Those whose new values require grad.
    returned: Returned = types.MappingProxyType({})  # The operands that are results too.
    leaves: Sequence[object] = ()  # Copies of those of the result.
    weights: Mapping[int, object] = types.MappingProxyType({})  # As a real call has left them.
    changed_values: Set[tuple[int, str]] = frozenset()  # The entries of static arguments.


class Purpose(enum.Enum):
    CALL = enum.auto()  # An eager call, which is its own shape run. Nothing of it is taken back.
    RETRY = enum.auto()  # The same, for a call whose result did not fit its earlier shapes.
    EXAMINE = enum.auto()  # Extra runs, which also find whether the function keeps state.
    GRADIENTS = enum.auto()  # One extra run, with inputs that require grad.


class _ShapeRun(Derived):
    """The user's function, with its result described instead of written.

    It takes the way that every first run takes, so it learns what any other would.
    """

    label = "shapes"
    is_plain = finds_shapes = True

    def __init__(
        self,
        function: UserFunction,
        key: list[int],
        purpose: Purpose,
        own_values: Structure | None,
        on_fakes: bool,
        tracked: Set[int],
    ) -> None:
        super().__init__(function)
        self._function, self._key, self.sees_values = function, key, not on_fakes
        self._purpose, self._own_values, self._tracked = purpose, own_values, tracked
        self.leaves_no_trace = purpose not in (Purpose.CALL, Purpose.RETRY)
        self.is_retry = purpose is Purpose.RETRY
        self._found: list[Findings] = []

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        self._found = []
        if self.leaves_no_trace:
            with run.attempt.device.surviving_bad_values():
                self._run_extra(run, tensors)
            return []
        if self._function.seeded:
            randomness.current().seed(self._key)
        leaves = self._function.call_user_code(self._describe, run, tensors)
        self.findings = self._found[-1]
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _run_extra(self, run: Run, tensors: Tensors) -> None:
        if not self.sees_values:
            tensors = torch_private.as_fakes(tensors)
        tensors = [
            x.detach().requires_grad_() if index in self._tracked else x
            for index, x in enumerate(tensors)
        ]
        arguments = self._describe, run, tensors, self._key, self._own_values
        examination, observed = self._function.examination(*arguments), run.attempt.observed
        if self._purpose is Purpose.EXAMINE and self.sees_values:
            observed.captured_use = examination.run()
        else:
            examination.run_once()
        is_repeatable = observed.captured_use is None or observed.captured_use.is_repeatable
        observed.drew = examination.drew or not is_repeatable
        self.findings = self._found[0]._replace(changed_values=examination.changed_values)

    def _describe(self, arguments: list[torch.Tensor], given: Tensors, run: Run) -> list[object]:
        function = self._function
        result, left = function.call_with_weights(arguments, given, run)
        structure, outputs = results.describe(result, run.attempt.device.torch_device)
        changed, written = set(), set()
        for index, new in left.items():
            spec = function.inputs[index]
            if isinstance(new, torch.Tensor) and new.shape != spec.shape:
                raise resized(spec.name, tuple(new.shape), spec.shape)
            if self.sees_values and has_changed(given[index], new):
                changed.add(index)
            if not isinstance(new, torch.Tensor) or _is_another(new, arguments[index]):
                written.add(index)
        in_place = {index for index in changed if has_changed(given[index], arguments[index])}
        tracked = {index for index, new in left.items() if getattr(new, "requires_grad", False)}
        returned = returned_operands(arguments, result, left)
        findings = Findings(
            structure, outputs, changed, changed | written, in_place, tracked, returned
        )
        leaves = copied_leaves(result)
        if not self.leaves_no_trace:
            weights = {index: copied_leaves(new)[0] for index, new in left.items()}
            findings = findings._replace(leaves=leaves, weights=weights)
        self._found.append(findings)
        return leaves


def _is_another(left: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether the call has written to a weight, or has put another tensor in its place."""
    is_view = torch_private.storage_id(left) == torch_private.storage_id(given)
    return not is_view or torch_private.version(given) > 0


def probe(
    function: UserFunction,
    samples: Sequence[Sample],
    key: SampleValue,
    device: torch.device,
    real: bool,
    purpose: Purpose,
    own_values: Structure | None = None,
) -> Findings:
    """`real` says that the samples are the call's own values, so an error is the user's to see."""
    # A value may be the pending result of another call, which needs the lock.
    jax.block_until_ready([sample.value for sample in samples])
    # A model that the function builds on first use keeps the weights that this run draws for it.
    words = [torch.initial_seed(), next(_probes)] if key is None else np.asarray(key).tolist()
    tracked = {index for index, sample in enumerate(samples) if sample.requires_grad}
    if purpose is Purpose.GRADIENTS:
        tracked = {index for index, spec in enumerate(function.inputs) if spec.differentiable}

    def run(integers: object, on_fakes: bool = False) -> Findings:
        def make_values(undo: thread_state.Undo) -> list[torch.Tensor]:
            thread_state.make_neutral(undo)
            return _values(samples, device, integers)

        program = _ShapeRun(function, words, purpose, own_values, on_fakes, tracked)
        buffers = TensorBuffers(thread_state.protected((), make_values))
        run_call(program, buffers, device_for(device))
        return program.findings

    def outside_tracing(undo: thread_state.Undo) -> Findings:
        try:
            return run(_INTEGERS[0])
        except Exception as error:
            if signals.interruption(error):
                raise
            message = _errors.describe(function.name, error)
            if isinstance(error, BridgeError):
                is_impure = isinstance(error, ImpureFunction)
                raise (ImpureFunction if is_impure else BridgeError)(message) from None
            if tracked and purpose is Purpose.EXAMINE:  # JAX may never need this call's derivative.
                tracked.clear()
                return outside_tracing(undo)
            if not real:
                has_integers = any(s.value is None and _is_integer(s.dtype) for s in samples)
                tries = [(make, False) for make in _INTEGERS[1:] if has_integers]
                for arguments in (*tries, (_INTEGERS[0], True)):
                    with signals.suppress_errors():
                        return run(*arguments)
                message += (
                    "\n\nThis was while finding its output shapes, on dummy values. If it needs "
                    "particular ones, pass example arguments or output_shapes= when wrapping it."
                )
            raise _exception_classes.restored(BridgeError, message) from error

    return thread_state.protected((jax.core.eval_context(),), outside_tracing)


def _is_integer(dtype: torch.dtype) -> bool:
    return not _dtypes.is_inexact(dtype)


def _values(samples: Sequence[Sample], device: torch.device, integers: Any) -> list[torch.Tensor]:
    """Zeros break Sinkhorn and normalisation, so missing floats are varied and positive."""
    generator = torch.Generator("cpu").manual_seed(0)
    values = []
    for shape, dtype, value, _ in samples:
        if value is None and _dtypes.is_inexact(dtype):
            value = torch.rand(math.prod(shape), generator=generator)
            value = value.mul_(0.8).add_(0.1).view(shape)
        elif value is None:
            value = integers(shape[-1] if shape else 1).expand(shape or 1).reshape(shape)
        elif not isinstance(value, torch.Tensor):
            value = convert.j2t(value, copy=False)  # type: ignore[arg-type]
        values.append(value.detach().to(device, dtype).contiguous())
    return values
