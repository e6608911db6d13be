"""`check`: compares a wrapped function with plain torch, and says which routes it took."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch2jax import _dtypes, _errors
from torch2jax._api.wrapper import Wrapper
from torch2jax._jax import primitive
from torch2jax._programs.program import Attempt, Program, Run, pick, replaced
from torch2jax._programs.records import Strategy
from torch2jax._programs.user_function import UserFunction
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import randomness, thread_state
from torch2jax._torch.devices import device_for
from torch2jax._tracing import probe
from torch2jax._tracing.convert import j2t
from torch2jax._tracing.signature import build

Arrays = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check` found. Print it; it is true if every comparison passed."""

    ok: bool
    _text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def check(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compare a wrapped function with plain torch on these arguments.

    Compares the value, the gradient, forward mode and `vmap`, and looks whether the inputs are
    unchanged. A difference or an error is reported, not raised.

    Args:
        f: What `torch2jax` returned, or the `apply` of `wrap_module`.
        *args: Concrete arguments for `f`.
        **kwargs: Its keyword arguments, `rng=` included.

    Returns:
        A report to print, which also says which route each transformation took and why. It is
            true, as is its `ok`, if every comparison passed.

    Example:
        ```python
        import jax.numpy as jnp, torch
        from torch2jax import check, torch2jax

        report = check(torch2jax(torch.logsumexp), jnp.ones((2, 3)), dim=1)
        print(report)
        assert report.ok
        ```
    """
    if not isinstance(f, Wrapper):
        raise TypeError("check takes the function that torch2jax or wrap_module returned.")
    call = f._flatten(*args, **kwargs)
    if any(isinstance(operand, jax.core.Tracer) for operand in call.operands):
        raise RuntimeError("check needs concrete arguments. Call it outside jit, grad and vmap.")
    # A signature of its own, so that the report does not depend on what earlier calls have taught.
    signature = build(f._target, f._options, f._examples, call)
    signature.function.source = None  # Nor does it use up the function's one warning.
    comparison = _Comparison(signature.function, signature.executables, call.operands)
    steps = {
        "value": comparison.value,
        "gradient": comparison.gradient,
        "forward mode": comparison.forward_mode,
        "vmap": comparison.vmap,
        "inputs": comparison.inputs,
    }
    ok, lines = True, [f"{signature.function.name} against plain torch"]
    for label, step in steps.items():
        try:
            with warnings.catch_warnings(action="ignore", category=_errors.FallbackWarning):
                passed, remark = step()
        except Exception as error:
            passed, remark = (
                False,
                _errors.summary(error, 400).partition("INTERNAL: ")[2] or str(error),
            )
        ok &= passed is not False
        verdict = {True: "ok", False: "FAILED", None: "skipped"}[passed]
        lines.append(f"  {label:<13}{verdict:<8}{remark}")
    return Report(ok, "\n".join(lines))


class _Comparison:
    """Each step returns whether it passed, or None if it does not apply, and a remark."""

    def __init__(self, function: UserFunction, programs: Any, operands: Arrays) -> None:
        self.function, self.programs = function, programs
        self.operands = [jnp.asarray(operand) for operand in operands]
        self.before = [np.asarray(operand).tobytes() for operand in self.operands]
        self.wrt = tuple(i for i, spec in enumerate(function.inputs) if spec.differentiable)
        self.of = tuple(i for i, spec in enumerate(function.outputs) if spec.differentiable)
        specs = (*pick(function.inputs, self.wrt), *pick(function.outputs, self.of))
        dtypes = [torch.float64, function.options.autocast, *(spec.dtype for spec in specs)]
        self.tolerance = max(torch.finfo(dtype).eps for dtype in dtypes if dtype) ** 0.5

    def _bridged(self, *operands: Any) -> Arrays:
        return primitive.bind(self.function, operands)

    def _moving(self, *chosen: Any) -> Arrays:
        return pick(self._bridged(*replaced(self.operands, self.wrt, chosen)), self.of)

    def _plain(self, operands: Arrays, cotangents: Arrays | None = None) -> list[torch.Tensor]:
        """The results or, given cotangents, the gradients, by ordinary torch on copies."""
        function = self.function
        tensors = [j2t(operand) for operand in operands]
        device = device_for(probe.device_of(operands))

        def run(undo: thread_state.Undo) -> list[Any]:
            device.enter(undo)
            thread_state.make_neutral(undo)
            device.make_default()
            draws = randomness.Draws(device, seeded=function.seeded)
            draws.install(undo)
            if function.seeded:
                draws.seed(tensors.pop().tolist())
            leaves = [tensor.requires_grad_() for tensor in pick(tensors, self.wrt)]
            strategy = Strategy(autograd=True)
            run = Run(Attempt(device, strategy, False, False), strategy, held=[])
            results: list[Any] = [
                *function.call_user_code(function.flat.call, run, [*map(torch.clone, tensors)])
            ]
            if cotangents is None:
                return results
            pairs = zip(pick(results, self.of), cotangents, strict=True)
            total = sum((y * j2t(cotangent)).real.sum() for y, cotangent in pairs)
            if not total.requires_grad:  # type: ignore[union-attr]
                return [torch.zeros_like(leaf) for leaf in leaves]
            return [g.conj() for g in torch.autograd.grad(total, leaves, materialize_grads=True)]  # type: ignore[arg-type]

        locks = thread_state.locks_for(function.options.lock) + device.generator_locks
        return thread_state.protected(locks, run)

    @functools.cached_property
    def _cotangents(self) -> Arrays:
        return _noise(pick(self.function.outputs, self.of), seed=0)

    @functools.cached_property
    def _gradients(self) -> list[torch.Tensor]:
        return self._plain(self.operands, self._cotangents)

    def _compare(self, found: Arrays, expected: Arrays, route: str, scale: float = 0) -> Any:
        pairs = [(_numbers(a), _numbers(b)) for a, b in zip(found, expected, strict=True)]
        scale = max([scale, *(np.abs(b[np.isfinite(b)]).max(initial=1e-30) for _, b in pairs)])
        gaps = [np.abs(a - b)[(a != b) & ~(np.isnan(a) & np.isnan(b))] for a, b in pairs]
        error = np.max([0, *(gap.max(initial=0) for gap in gaps)]) / (scale or 1)
        return bool(error <= self.tolerance), f"relative error {error:.0e}; {route}".rstrip("; ")

    def _latest(self, label: str) -> Program:
        return next(p for p in reversed(self.programs) if repr(p).startswith(f"{label}("))

    def _engine(self, program: Program) -> str:
        traits = self.function.traits
        if not program.history.last_strategy.autograd:
            return "torch.func.vjp"
        if not self.function.options.use_torch_vjp:
            return "torch.autograd.grad, as use_torch_vjp=False asks"
        if traits.calls_compiled_code:
            return "torch.autograd.grad, which keeps compiled code compiled"
        if traits.why_autograd:
            return f"torch.autograd.grad, since torch.func.vjp failed ({traits.why_autograd})"
        return "torch.autograd.grad, which can check a custom backward"

    def _not_comparable(self, derivative: bool) -> tuple[None, str] | None:
        if self.function.seen_to_draw:
            return None, "it draws random numbers: pass rng="
        if derivative and not (self.wrt and self.of):
            return None, "no floating-point input and output"
        return None

    def value(self) -> Any:
        found = self._bridged(*self.operands)
        return self._not_comparable(False) or self._compare(found, self._plain(self.operands), "")

    def gradient(self) -> Any:
        if reason := self._not_comparable(True):
            return reason
        found = jax.vjp(self._moving, *pick(self.operands, self.wrt))[1](list(self._cotangents))
        return self._compare(found, self._gradients, self._engine(self._latest("vjp")))

    def forward_mode(self) -> Any:
        """<cotangent, J tangent> must equal <plain torch's gradient, tangent>."""
        if reason := self._not_comparable(True):
            return reason
        tangents = _noise(pick(self.function.inputs, self.wrt), seed=1)
        moved = jax.jvp(self._moving, pick(self.operands, self.wrt), list(tangents))[1]
        found, expected = _products(self._cotangents, moved), _products(self._gradients, tangents)
        program = self._latest("jvp")
        route = self._engine(program)
        if program.history.last_strategy.by_pulls:
            route += ", with one backward pass for each number in the result"
        return self._compare(
            [found.sum()], [expected.sum()], route, float(np.linalg.norm(expected))
        )

    def vmap(self) -> Any:
        mapped = tuple(index for index in self.wrt if index >= self.function.weights) or self.wrt
        if reason := self._not_comparable(False):
            return reason
        if not mapped:
            return None, "no floating-point input"
        rows = [[x * factor for x in pick(self.operands, mapped)] for factor in (1, 0.75)]
        batched = jax.vmap(lambda *row: self._bridged(*replaced(self.operands, mapped, row)))
        found = batched(*map(jnp.stack, zip(*rows, strict=True)))
        plain = [self._plain(replaced(self.operands, mapped, row)) for row in rows]
        expected = [torch.stack(column) for column in zip(*plain, strict=True)]
        history, method = self._latest("vmap").history, self.function.options.vmap_method
        if method != "auto":
            how = "looped" if method == "sequential" else "batched"
            route = f"{how}, as vmap_method={method!r} asks"
        elif history.last_strategy.loops:
            route = (
                f"looped, since torch.vmap cannot run it ({history.why_loop or 'it failed once'})"
            )
        else:
            route = "batched by torch.vmap"
        return self._compare(found, expected, route)

    def inputs(self) -> Any:
        function, reasons = self.function, []
        for index, (spec, operand) in enumerate(zip(function.inputs, self.operands, strict=True)):
            if np.asarray(operand).tobytes() != self.before[index]:
                return False, f"{spec.name} changed: pass copy_inputs=True"
            on_cpu = probe.device_of([operand]).type == "cpu"
            if function.options.copy_inputs:
                reason = "copied, as copy_inputs=True asks"
            elif index in function.traits.written_inputs | function.updated_inputs:
                reason = "copied, since the function writes to it"
            elif index in function.history.kept_inputs:
                reason = "copied, since the function keeps it"
            elif index in function.widened:
                reason = "copied, to widen it"
            elif on_cpu and operand.nbytes <= THRESHOLDS.copied_input_bytes:
                reason = "copied, which at that size is faster than sharing"
            else:
                reason = "shared"
            reasons.append(reason)
        remarks = ["unchanged"]
        for reason in dict.fromkeys(reasons):
            more = reasons.count(reason) - 1
            first = function.inputs[reasons.index(reason)].name
            remarks.append(f"{first}{f' and {more} more' if more else ''} {reason}")
        return True, "; ".join(remarks)


def _noise(specs: Sequence[Any], seed: int) -> Arrays:
    normal = np.random.default_rng(seed).standard_normal
    return [
        jnp.asarray(
            normal(spec.shape) + (1j * normal(spec.shape) if spec.dtype.is_complex else 0),
            _dtypes.TO_JAX[spec.dtype],
        )
        for spec in specs
    ]


def _numbers(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        wide = torch.complex128 if array.is_complex() else torch.float64
        return np.atleast_1d(array.to_dense().to(wide).numpy(force=True))
    return np.atleast_1d(np.asarray(array).astype(complex if np.iscomplexobj(array) else float))


def _products(left: Arrays, right: Arrays) -> np.ndarray:
    pairs = zip(left, right, strict=True)
    return np.concatenate([(_numbers(a) * _numbers(b)).real.ravel() for a, b in pairs])
