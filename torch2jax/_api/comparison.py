"""Each transformation of a wrapped function, beside plain torch on one row at a time."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Reversible, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch2jax import _dtypes, _errors
from torch2jax._api import reference
from torch2jax._calling.user_function import UserFunction
from torch2jax._jax import primitive
from torch2jax._jax.convert import device_of, j2t
from torch2jax._programs.program import Indices, Program, Spec, Tensors, pick, replaced
from torch2jax._settings import THRESHOLDS
from torch2jax._torch import randomness, thread_state
from torch2jax._torch.devices import device_for
from torch2jax._tracing.arguments import Call

Arrays = Sequence[jax.Array]
Values = Sequence[jax.Array | torch.Tensor | np.ndarray]
# Whether a comparison passed, or None if it was not made, and a remark.
Outcome = tuple[bool | None, str]

_MOST_MAPPED_ALONE = 3  # Each mapping compiles the batched derivatives again.


class Direction(NamedTuple):
    cotangents: Arrays
    tangents: Arrays


Derivative = Callable[[Arrays, Direction], Tensors]


def outcome_of(step: Callable[[], Outcome], on_error: bool | None) -> Outcome:
    try:
        with warnings.catch_warnings(action="ignore", category=_errors.FallbackWarning):
            return step()
    except Exception as error:
        return on_error, _errors.summary(error, 400).partition("INTERNAL: ")[2] or str(error)


class Comparison:
    """Each public method is one line of the report."""

    def __init__(self, function: UserFunction, programs: Reversible[Program], call: Call) -> None:
        self.function, self.programs, self.call = function, programs, call
        self.operands = [jnp.asarray(operand) for operand in call.operands]
        self.before = [np.asarray(operand).tobytes() for operand in self.operands]
        self.wrt = tuple(i for i, spec in enumerate(function.inputs) if spec.differentiable)
        self.of = tuple(i for i, spec in enumerate(function.outputs) if spec.differentiable)
        specs = (*pick(function.inputs, self.wrt), *pick(function.outputs, self.of))
        dtypes = [torch.float64, function.options.autocast, *(spec.dtype for spec in specs)]
        self.tolerance = max(torch.finfo(dtype).eps for dtype in dtypes if dtype) ** 0.5
        self._has_graph = False  # Whether plain torch has found a way from a result to an input.
        self.directions = [
            Direction(
                _noise(pick(function.outputs, self.of), seed),
                _noise(pick(function.inputs, self.wrt), seed + 1),
            )
            for seed in (0, 2)
        ]

    def _bridged(self, operands: Arrays) -> Arrays:
        return primitive.bind(self.function, operands)

    def _moving(self, operands: Arrays, chosen: Arrays) -> Arrays:
        return pick(self._bridged(replaced(operands, self.wrt, chosen)), self.of)

    def _gradient(self, operands: Arrays, direction: Direction) -> Arrays:
        pull = jax.vjp(functools.partial(self._moving, operands), pick(operands, self.wrt))[1]
        return pull(direction.cotangents)[0]

    def _product(self, operands: Arrays, direction: Direction) -> Arrays:
        def gradient(chosen: Arrays) -> Arrays:
            return self._gradient(replaced(operands, self.wrt, chosen), direction)

        return jax.jvp(gradient, [pick(operands, self.wrt)], [direction.tangents])[1]

    def _plain(self, operands: Arrays, *factors: Arrays) -> list[torch.Tensor]:
        """The results, by ordinary torch on copies.

        Given cotangents, the gradients. Given tangents as well, the Hessian's product with them.
        """
        function = self.function
        tensors = [j2t(operand) for operand in operands]
        device = device_for(device_of(operands))

        def run(undo: thread_state.Undo) -> list[torch.Tensor]:
            device.enter(undo)
            thread_state.make_neutral(undo)
            device.prepare_thread(function.traits.needs_default_device)
            draws = randomness.Draws(device, function.traits.generators, seeded=function.seeded)
            draws.install(undo)
            if function.seeded:
                draws.seed(tensors.pop().tolist())
            with reference.called(function, self.call, tensors) as (found, leaves):
                return self._derivatives(cast(Tensors, found), pick(leaves, self.wrt), factors)

        locks = thread_state.locks_for(function.options.lock) + device.generator_locks
        return thread_state.protected(locks, run)

    def _derivatives(
        self, results: Tensors, leaves: Tensors, factors: Sequence[Arrays]
    ) -> list[torch.Tensor]:
        results = pick(results, self.of) if factors else results
        for order, factor in enumerate(factors, 1):
            terms = [(y * j2t(c)).real.sum() for y, c in zip(results, factor, strict=True)]
            total = sum(terms[1:], terms[0])
            gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
            if total.requires_grad:
                gradients = torch.autograd.grad(
                    total, leaves, create_graph=order < len(factors), allow_unused=True
                )
            self._has_graph |= any(gradient is not None for gradient in gradients)
            results = [
                torch.zeros_like(leaf) if gradient is None else gradient.to_dense().conj()
                for leaf, gradient in zip(leaves, gradients, strict=True)
            ]
        return [result.detach().clone() for result in results]

    def _plain_gradient(self, operands: Arrays, direction: Direction) -> Tensors:
        return self._plain(operands, direction.cotangents)

    @functools.cached_property
    def _gradients(self) -> Tensors:
        return self._plain_gradient(self.operands, self.directions[0])

    def _plain_product(self, operands: Arrays, direction: Direction) -> Tensors:
        return self._plain(operands, *direction)

    def _differences(self, operands: Arrays, direction: Direction) -> Tensors:
        """The Hessian's product, by central differences of plain torch's gradient."""
        step, pairs = self.tolerance ** (2 / 3), [*zip(self.wrt, direction.tangents, strict=True)]
        ahead, behind = (
            self._plain_gradient(
                replaced(operands, self.wrt, [operands[i] + by * t for i, t in pairs]), direction
            )
            for by in (step, -step)
        )
        return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]

    def _compare(
        self, found: Values, expected: Values, route: str = "", scale: float = 0
    ) -> Outcome:
        scales, gaps = [scale, 1e-30], [0.0]
        for a, b in zip(map(_numbers, found), map(_numbers, expected), strict=True):
            scales.append(_largest(b))
            differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
            gaps.append(np.abs(a[differs] - b[differs]).max(initial=0))
        error = np.max(gaps) / max(scales)
        return bool(error <= self.tolerance), f"relative error {error:.0e}; {route}".rstrip("; ")

    def _compare_products(self, found: Values, expected: Callable[[Derivative], Values]) -> Outcome:
        """Where plain torch has no second derivative, or another, finite differences decide."""

        def against(plain: Derivative, route: str) -> Outcome:
            return outcome_of(lambda: self._compare(found, expected(plain), route, scale), None)

        # A Hessian that is zero comes out as rounding noise, in proportion to the gradient.
        scale = max(_largest(_numbers(g)) for g in self._gradients) * self.tolerance**0.5
        if (outcome := against(self._plain_product, ""))[0]:
            return outcome
        refereed = against(self._differences, "against finite differences of torch's gradient")
        return refereed if refereed[0] else outcome

    def _rows(self, mapped: Indices) -> list[Arrays]:
        """Two rows. Integers stay as they are, since other values may not be allowed."""
        scaled = tuple(index for index in mapped if index in self.wrt)
        other = [x * 0.75 for x in pick(self.operands, scaled)]
        return [self.operands, replaced(self.operands, scaled, other)]

    def _over_rows(
        self, f: Callable[[Arrays], Arrays], mapped: Indices, operands: Arrays
    ) -> Arrays:
        return jax.vmap(lambda row: f(replaced(operands, mapped, row)))(pick(operands, mapped))

    def _batch(self, mapped: Indices) -> Arrays:
        columns = zip(*(pick(row, mapped) for row in self._rows(mapped)), strict=True)
        return replaced(self.operands, mapped, [jnp.stack(column) for column in columns])

    def _for_each_mapping(self, compare: Callable[[Indices], Outcome]) -> Outcome:
        """The worst outcome. An operator's batching rule depends on which operands have rows."""
        if reason := self._not_comparable(True):
            return reason
        every = range(len(self.operands) - self.function.seeded)
        arguments = tuple(every[self.function.weights :])
        fixed = tuple(index for index in arguments if index not in self.wrt)
        alone = [(index,) for index in arguments[:_MOST_MAPPED_ALONE]]
        mappings = filter(None, dict.fromkeys([arguments, tuple(every), self.wrt, fixed, *alone]))
        outcomes = [outcome_of(functools.partial(compare, mapped), None) for mapped in mappings]
        return min(outcomes, key=lambda outcome: (False, True, None).index(outcome[0]))

    def _grid(self, derivative: Callable[[Arrays, Direction], Arrays], mapped: Indices) -> Arrays:
        """For each row, for each direction: the two levels of `vmap(jacrev(f))`."""
        directions = jax.tree.map(lambda *both: jnp.stack(both), *self.directions)
        each = jax.vmap(derivative, (None, 0))
        return self._over_rows(lambda row: each(row, directions), mapped, self._batch(mapped))

    def _plain_grid(self, mapped: Indices, derivative: Derivative) -> Tensors:
        rows = self._rows(mapped)
        return _stacked([_stacked([derivative(row, d) for d in self.directions]) for row in rows])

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

    def value(self) -> Outcome:
        found = self._bridged(self.operands)
        return self._not_comparable(False) or self._compare(found, self._plain(self.operands))

    def gradient(self) -> Outcome:
        if reason := self._not_comparable(True):
            return reason
        found = self._gradient(self.operands, self.directions[0])
        outcome = self._compare(found, self._gradients, self._engine(self._latest("vjp")))
        if not self._has_graph and outcome_of(self._has_slope, None)[0]:
            return False, "zero, since no result has an autograd graph, although the results move"
        return outcome

    def _has_slope(self) -> Outcome:
        """Whether a result changes twice as much for twice the step, as none does at a jump."""

        # Nobody expects a gradient of a Python number.
        tensors = tuple(i for i in self.of if i not in self.function.expected.numbers)
        if not tensors:
            return False, ""

        def results_at(step: float) -> np.ndarray:
            pairs = zip(pick(self.operands, self.wrt), self.directions[0].tangents, strict=True)
            moved = [x + step * (1 + abs(x)) * t for x, t in pairs]
            results = pick(self._plain(replaced(self.operands, self.wrt, moved)), tensors)
            return np.concatenate([_numbers(result).ravel() for result in results])

        start, near, far = (results_at(n * self.tolerance) for n in range(3))
        return bool((abs(far - 2 * near + start) < abs(near - start) / 2).any()), ""

    def forward_mode(self) -> Outcome:
        """<cotangent, J tangent> must equal <plain torch's gradient, tangent>."""
        if reason := self._not_comparable(True):
            return reason
        cotangents, tangents = self.directions[0]
        moving = functools.partial(self._moving, self.operands)
        _, pushed = jax.jvp(moving, [pick(self.operands, self.wrt)], [tangents])
        found = _products(cotangents, pushed)
        expected = _products(self._plain(self.operands, cotangents), tangents)
        program = self._latest("jvp")
        route = self._engine(program)
        if program.history.last_strategy.by_pulls:
            route += ", with one backward pass for each number in the result"
        scale = float(np.linalg.norm(expected))
        # At a minimum the gradient is rounding noise, in proportion to the gradient elsewhere.
        with contextlib.suppress(Exception):  # That point may lie outside the function's domain.
            elsewhere = _products(self._plain(self._rows(self.wrt)[1], cotangents), tangents)
            scale = max(scale, _largest(elsewhere) * self.tolerance**0.5)
        return self._compare([found.sum()], [expected.sum()], route, scale)

    def vmap(self) -> Outcome:
        mapped = tuple(index for index in self.wrt if index >= self.function.weights) or self.wrt
        if reason := self._not_comparable(False):
            return reason
        if not mapped:
            return None, "no floating-point input"
        found = self._over_rows(self._bridged, mapped, self._batch(mapped))
        expected = _stacked([self._plain(row) for row in self._rows(mapped)])
        history, method = self._latest("vmap").history, self.function.options.vmap_method
        if method != "auto":
            how = "looped" if method == "sequential" else "batched"
            route = f"{how}, as vmap_method={method!r} asks"
        elif history.last_strategy.loops:
            why = history.why_loop or "it failed once"
            route = f"looped, since torch.vmap cannot run it ({why})"
        else:
            route = "batched by torch.vmap"
        return self._compare(found, expected, route)

    def second_order(self) -> Outcome:
        def compare() -> Outcome:
            point = self.operands, self.directions[0]
            return self._compare_products(self._product(*point), lambda plain: plain(*point))

        return self._not_comparable(True) or outcome_of(compare, None)

    def grad_of_vmap(self) -> Outcome:
        def compare(mapped: Indices) -> Outcome:
            batch, cotangents = self._batch(mapped), [d.cotangents for d in self.directions]

            def batched(chosen: Arrays) -> Arrays:
                operands = replaced(batch, self.wrt, chosen)
                return pick(self._over_rows(self._bridged, mapped, operands), self.of)

            pull = jax.vjp(batched, pick(batch, self.wrt))[1]
            (found,) = pull([jnp.stack(both) for both in zip(*cotangents, strict=True)])
            rows = _stacked([*map(self._plain, self._rows(mapped), cotangents)])
            pairs = zip(self.wrt, rows, strict=True)
            return self._compare(found, [g if i in mapped else g.sum(0) for i, g in pairs])

        return self._for_each_mapping(compare)

    def vmap_of_jacrev(self) -> Outcome:
        return self._for_each_mapping(
            lambda mapped: self._compare(
                self._grid(self._gradient, mapped), self._plain_grid(mapped, self._plain_gradient)
            )
        )

    def vmap_of_products(self) -> Outcome:
        return self._for_each_mapping(
            lambda mapped: self._compare_products(
                self._grid(self._product, mapped), functools.partial(self._plain_grid, mapped)
            )
        )

    def inputs(self) -> Outcome:
        function, reasons = self.function, []
        for index, (spec, operand) in enumerate(zip(function.inputs, self.operands, strict=True)):
            if np.asarray(operand).tobytes() != self.before[index]:
                return False, f"{spec.name} changed"
            on_cpu = device_of([operand]).type == "cpu"
            if function.options.copy_inputs:
                reason = "copied, as copy_inputs=True asks"
            elif index in function.traits.written_inputs | function.updated_inputs:
                reason = "copied, since the function writes to it, or takes its address"
            elif index in function.traits.kept_inputs:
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


def _noise(specs: Sequence[Spec], seed: int) -> Arrays:
    normal = np.random.default_rng(seed).standard_normal
    return [
        jnp.asarray(
            normal(spec.shape) + (1j * normal(spec.shape) if spec.dtype.is_complex else 0),
            _dtypes.TO_JAX[spec.dtype],
        )
        for spec in specs
    ]


def _stacked(rows: Sequence[Tensors]) -> Tensors:
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _numbers(array: jax.Array | torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        wide = torch.complex128 if array.is_complex() else torch.float64
        return np.atleast_1d(array.to_dense().to(wide).numpy(force=True))
    return np.atleast_1d(np.asarray(array).astype(complex if np.iscomplexobj(array) else float))


def _largest(numbers: np.ndarray) -> float:
    return float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0))


def _products(left: Values, right: Values) -> np.ndarray:
    pairs = zip(left, right, strict=True)
    return np.concatenate([(_numbers(a) * _numbers(b)).real.ravel() for a, b in pairs])
