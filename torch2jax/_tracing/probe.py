"""Runs the user's code once while tracing, to find its outputs."""

import math
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch2jax import _dtypes, _errors, _exception_classes
from torch2jax._calling import results, trees
from torch2jax._calling.results import Output
from torch2jax._calling.user_function import UserFunction, has_changed, resized
from torch2jax._errors import BridgeError
from torch2jax._jax import convert
from torch2jax._objects.backup import Accumulation, Backup
from torch2jax._programs.program import Derived, Run, Tensors
from torch2jax._runtime.buffers import TensorBuffers
from torch2jax._runtime.call import run_call
from torch2jax._torch import randomness, signals, thread_state, torch_private
from torch2jax._torch.devices import device_for
from torch2jax._torch.tensors import differs, has_memory

SampleValue = torch.Tensor | jax.Array | np.ndarray | np.generic | None

# What stands in for integers, in the order in which they are tried. Zero is a valid index or
# label, one a valid length or count, and an ascending row has no duplicates.
_INTEGERS = (torch.zeros, torch.ones, torch.arange)


class Sample(NamedTuple):
    """One operand as the function will get it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: SampleValue


class Findings(NamedTuple):
    structure: jax.tree_util.PyTreeDef
    outputs: list[Output]
    changed: Set[int] = frozenset()  # The weights whose values the call changed.
    written: Set[int] = frozenset()  # Those that it wrote to, if only the same values.
    in_place: Set[int] = frozenset()  # Those that it changed without replacing them.
    tracked: Set[int] = frozenset()  # Those whose new values require grad.
    has_memory: bool = False  # Whether a second call, after the first one's side effects, differs.
    accumulation: Accumulation = Accumulation.NONE


class _ShapeRun(Derived):
    """The user's function, with its result described instead of written.

    It takes the way that every first run takes, so it learns what any other would.
    """

    label = "shapes"
    is_plain = finds_shapes = leaves_no_trace = True

    def __init__(
        self, function: UserFunction, key: list[int], on_fakes: bool, twice: bool, with_grad: bool
    ) -> None:
        super().__init__(function)
        self._function, self._key, self.sees_values = function, key, not on_fakes
        self._twice, self._with_grad = twice, with_grad

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        # Not just what an earlier run has changed: that one may have initialized the rest.
        run.attempt.observed.backup = backup = self._function.caller.back_up()
        randomness.current().seed(self._key)
        if not self.sees_values:
            tensors = torch_private.as_fakes(tensors)
        if self._with_grad:
            pairs = zip(self.inputs, tensors, strict=False)
            tensors = [x.detach().requires_grad_(spec.differentiable) for spec, x in pairs]
        with run.attempt.device.surviving_bad_values():
            self.findings, first = self._function.call_user_code(self._describe, run, tensors)
            may_draw = self.sees_values and run.attempt.observed.has_read_entropy()
            # An item that a second call took from an iterator might be lost for good.
            may_draw = may_draw and not backup.has_drawn()
            if self._twice or may_draw:
                between = Backup.of(self._function.traits.side_effects or {})
                is_other = self._differs_again(first, run, tensors)
                run.attempt.observed.drew = may_draw and is_other
                found = between.accumulation()
                self.findings = self.findings._replace(has_memory=is_other, accumulation=found)
        return []

    def _differs_again(self, first: list[object], run: Run, tensors: Tensors) -> bool:
        """Whether a second call, with the same key, gives another result or none."""
        randomness.current().seed(self._key)
        try:
            _, second = self._function.call_user_code(self._describe, run, tensors)
        except Exception as error:
            if isinstance(error, BridgeError) or signals.interruption(error):
                raise
            return True
        return any(map(_differ, first, second))

    def _describe(
        self, arguments: list[torch.Tensor], given: Tensors, run: Run
    ) -> tuple[Findings, list[object]]:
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
        is_compared = self._twice or run.attempt.observed.has_read_entropy()
        leaves = jax.tree.leaves(trees.open_results(result)) if is_compared else []
        leaves = [
            leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves
        ]
        in_place = {index for index in changed if has_changed(given[index], arguments[index])}
        tracked = {index for index, new in left.items() if getattr(new, "requires_grad", False)}
        return Findings(structure, outputs, changed, changed | written, in_place, tracked), leaves


def _is_another(left: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether the call has written to a weight, or has put another tensor in its place."""
    is_view = torch_private.storage_id(left) == torch_private.storage_id(given)
    return not is_view or torch_private.version(given) > 0


def _differ(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if not (has_memory(first) and first.is_floating_point() and first.shape == second.shape):
            return differs(first, second)
        # The same kernels may add in another order, on other threads or on a GPU.
        old, new = (y.double().nan_to_num(0, 1, -1) for y in (first, second))
        rounding = min(10 * torch.finfo(first.dtype).eps, 1e-3)
        return bool(torch.dist(old, new) > rounding * old.norm())
    return not np.array_equal(first, second)  # type: ignore[arg-type]


def probe(
    function: UserFunction,
    samples: Sequence[Sample],
    key: SampleValue,
    device: torch.device,
    real: bool,
    twice: bool = False,
    with_grad: bool = False,
) -> Findings:
    """`real` says that the samples are the call's own values, so an error is the user's to see."""
    # A value may be the pending result of another call, which needs the lock.
    jax.block_until_ready([sample.value for sample in samples])
    words = [] if key is None else np.asarray(key).tolist()

    def run(integers: object, on_fakes: bool = False) -> Findings:
        def make_values(undo: thread_state.Undo) -> list[torch.Tensor]:
            thread_state.make_neutral(undo)
            return _values(samples, device, integers)

        program = _ShapeRun(function, words, on_fakes, twice, with_grad)
        buffers = TensorBuffers(thread_state.protected((), make_values))
        run_call(program, buffers, device_for(device))
        return program.findings

    def outside_tracing(_: thread_state.Undo) -> Findings:
        try:
            return run(_INTEGERS[0])
        except Exception as error:
            if signals.interruption(error):
                raise
            message = _errors.describe(function.name, error)
            if isinstance(error, BridgeError):
                raise BridgeError(message) from None
            if not real:
                has_integers = any(s.value is None and _is_integer(s.dtype) for s in samples)
                tries = [(make, False) for make in _INTEGERS[1:] if has_integers]
                for arguments in (*tries, (_INTEGERS[0], True)):
                    with signals.suppress_errors():
                        return run(*arguments)
                message += (
                    "\n\nThis was while finding its output shapes, on stand-in values. If it needs "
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
    for shape, dtype, value in samples:
        if value is None and _dtypes.is_inexact(dtype):
            value = torch.rand(math.prod(shape), generator=generator)
            value = value.mul_(0.8).add_(0.1).view(shape)
        elif value is None:
            value = integers(shape[-1] if shape else 1).expand(shape or 1).reshape(shape)
        elif not isinstance(value, torch.Tensor):
            value = convert.j2t(value, copy=False)  # type: ignore[arg-type]
        values.append(value.detach().to(device, dtype).contiguous())
    return values
