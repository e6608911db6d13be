"""The transpose of a function that the user has declared linear, as by giving it to GMRES.

A linear function is its own Jacobian, so its transpose is its pullback at any point. JAX can read
from a jaxpr that its own functions are linear. Of a torch function that can only be tested.

Every call tests the very result that it returns: if g is the transpose of f applied to c, then
<c, f(q)> = <g, q> for any q. The pullback is taken at another point p, because at q itself the
identity would also hold for `relu`, `abs` and `max`. That test is one number, which a nonlinear
function can pass by chance, and which rounding inside a linear one can fail. So it only decides
whether `_LinearityTest.verify` runs, as it also does in a program's first run.
"""

import math

import numpy as np
import torch

from torch2jax._errors import BridgeError
from torch2jax._programs.derivatives import Linear
from torch2jax._programs.graph import Graph, LinearMap
from torch2jax._programs.program import Derived, Indices, Program, Run, Tensors, pick, replaced
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import unwrap

# An offset counts if it is more than this part of the result. A linear function has none at all.
_OFFSET = 1e-5
# Doubling commutes with rounding except below the normal numbers, which in float16 end at 6e-5.
_UNDERFLOW = 0.02
_DOT_PRODUCTS = 3
# A factor that changes how numbers round, which no power of two does.
_REROUND = 1.37
_NOISE_MARGIN = 8

_LINEARIZE = "For its Jacobian at a point, use jax.linearize(f, x)[1] as the operator, or jax.vjp."


class NotLinear(BridgeError):
    pass


class DeclaredLinear(Linear):
    """inputs, token, operands -> the outputs at `of`, with those operands in the places `wrt`.

    The token and the inputs at `wrt` are zeros, which are there to fit `Linear`.
    """

    label = "linear"

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of, tuple(pick(inner.inputs, wrt)))
        self.outputs = tuple(pick(inner.outputs, of))

    def take_graph(self, run: Run, token: torch.Tensor) -> None:
        return None

    def linear_map(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        return lambda run, operands, _: pick(
            self.inner(run, replaced(primals, self.wrt, _clones(operands))), self.of
        )

    def transposed(self, results: Indices) -> Program:
        return self.inner.derive(Transpose, self.wrt, tuple(pick(self.of, results)))


class Transpose(Linear):
    """The transpose of `DeclaredLinear`, or an error if the function is not linear."""

    label = "transpose"

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of, tuple(pick(inner.outputs, of)))
        self.outputs = tuple(pick(inner.inputs, wrt))
        self.passes += 1

    def take_graph(self, run: Run, token: torch.Tensor) -> None:
        return None

    def linear_map(self, run: Run, primals: Tensors, taped: Graph | None) -> LinearMap:
        test = _LinearityTest(self, run, primals)
        pull = test.pullback_at(test.p)

        def transpose(inside: Run, cotangents: Tensors, keep: bool) -> Tensors:
            results = pull(inside, cotangents, keep)
            gap, scale = _dot_product_gap(cotangents, test.at_q, results, test.q)
            if not test.has_passed and (
                run.attempt.plan.first_run or _anywhere(~(gap <= test.tolerance * scale))
            ):
                test.verify()
            return results

        return transpose

    def transposed(self, results: Indices) -> Program:
        # The other operands at `wrt` are zeros.
        return self.inner.derive(DeclaredLinear, tuple(pick(self.wrt, results)), self.of)


class LinearityCheck(Derived):
    """inputs -> nothing. The tests that take no backward, which a plain solve does not need."""

    label = "linearity"
    leaves_no_trace = True

    def __init__(self, inner: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(inner, wrt, of)
        self.wrt, self.of, self.outputs = wrt, of, ()

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        _LinearityTest(self, run, tensors).verify_values()
        return []


class _LinearityTest:
    """One call's function of the operands at `wrt`, and the points at which it is tested."""

    def __init__(self, program: Transpose | LinearityCheck, run: Run, primals: Tensors) -> None:
        self._program, self._run, self._primals = program, run, primals
        # Not torch's generator: a derivative may not draw from that.
        self._generator = np.random.default_rng(0)
        self.has_passed = False
        self.p = self._random_like(pick(primals, program.wrt))
        # Each entry of q has the other sign, so that a kink at zero lies between the two points.
        self.q = [
            -2 * p.sgn() * x.abs() for p, x in zip(self.p, self._random_like(self.p), strict=True)
        ]
        self.at_q = self._apply(self.q)
        self._coarsest = max(
            (torch.finfo(x.dtype) for x in (*self.q, *self.at_q)), key=lambda info: info.eps
        )
        self.tolerance = max(4 * self._coarsest.eps, min(math.sqrt(self._coarsest.eps), 1e-3))

    def _random_like(self, tensors: Tensors) -> Tensors:
        def draw(like: torch.Tensor) -> torch.Tensor:
            values = self._generator.standard_normal((*like.shape, 1 + like.is_complex()))
            values = values.view(np.complex128) if like.is_complex() else values
            return torch.from_numpy(values[..., 0]).to(like.device, like.dtype)

        return [draw(tensor) for tensor in tensors]

    def _forward(self, run: Run, tensors: Tensors) -> Tensors:
        wrt = self._program.wrt  # It gets clones of the points, in case it writes to them.
        return self._program.inner(run, replaced(tensors, wrt, _clones(pick(tensors, wrt))))

    def _apply(self, point: Tensors) -> Tensors:
        results = self._forward(self._run, replaced(self._primals, self._program.wrt, point))
        return [result.detach() for result in pick(results, self._program.of)]

    def pullback_at(self, point: Tensors) -> LinearMap:
        wrt, of = self._program.wrt, self._program.of
        graph = Graph(self._run, self._forward, replaced(self._primals, wrt, point), wrt)
        return lambda run, cotangents, keep: graph.pull(run, of, cotangents, keep)

    def _transpose_at(self, point: Tensors, cotangents: Tensors) -> Tensors:
        # A graph for each pull, since not every backward can be run twice.
        results = self.pullback_at(point)(self._run, _clones(cotangents), False)
        return [result.detach() for result in results]

    def verify_values(self) -> None:
        """In floating point too, a linear function maps zero to zero and commutes with doubling."""
        offsets = self._apply(_scaled(self.q, 0))
        for offset, size in zip(offsets, map(_largest, self.at_q), strict=True):
            if _anywhere(_precise(offset).abs() > min(_OFFSET, self.tolerance) * size):
                self._refuse("f(0) is not 0", "Move the constant term to the right-hand side.")
        doubled = zip(self._apply(_scaled(self.q, -2)), _scaled(self.at_q, -2), strict=True)
        tolerance = max(self.tolerance, _UNDERFLOW)
        for left, right in doubled:  # A linear function may overflow at either point.
            if _anywhere(self._apart(left, right, tolerance) & left.isfinite() & right.isfinite()):
                self._refuse("f(-2 x) is not -2 f(x)", _LINEARIZE)

    def verify(self) -> None:
        """Raise unless the function is linear and its backward is its transpose."""
        self.verify_values()
        # Nor does this test need to allow for cancellation: it has one backward everywhere.
        c = self._random_like(self.at_q)
        pulled = zip(self._transpose_at(self.p, c), self._transpose_at(self.q, c), strict=True)
        for left, right in pulled:
            if _anywhere(self._apart(left, right, self.tolerance) | (left.isnan() ^ right.isnan())):
                self._refuse("its Jacobian depends on x", _LINEARIZE)
        if _anywhere(torch.stack([self._excess_gap() for _ in range(_DOT_PRODUCTS)]).sum() > 0):
            self._refuse(
                "<c, f(x)> is not <backward(c), x>",
                "If it is linear, a part of it is hidden from autograd, as by .detach() or NumPy, "
                "or its custom backward is wrong.",
            )
        self.has_passed = True

    def _excess_gap(self) -> torch.Tensor:
        """By how much one dot-product test misses, beyond what rounding explains.

        The dtypes do not say how much that is: the function may cancel large terms, or work in 16
        bits inside. So it is measured, by running both sides again on other numbers.
        """
        x, c = self._random_like(self.q), self._random_like(self.at_q)
        y, g = self._apply(x), self._transpose_at(self.p, c)
        gap, scale = _dot_product_gap(c, y, g, x)
        y_again = self._apply(_scaled(x, _REROUND))
        g_again = self._transpose_at(self.p, _scaled(c, _REROUND))
        noise = _norm(_products(c, _changes(y, y_again))) + _norm(
            _products(x, _changes(g, g_again))
        )
        return gap - self.tolerance * scale - _NOISE_MARGIN * noise

    def _apart(self, left: torch.Tensor, right: torch.Tensor, tolerance: float) -> torch.Tensor:
        allowed = tolerance * _largest(right) + self._coarsest.tiny
        return (_precise(left) - _precise(right)).abs() > allowed

    def _refuse(self, finding: str, remedy: str) -> None:
        names = ", ".join(spec.name for spec in pick(self._program.inputs, self._program.wrt))
        raise NotLinear(
            f"JAX transposes it as a linear operator, but it is not linear in {names}: "
            f"{finding}.\n{remedy}"
        )


def _dot_product_gap(
    c: Tensors, y: Tensors, g: Tensors, x: Tensors
) -> tuple[torch.Tensor, torch.Tensor]:
    """|<c, y> - <g, x>|, and the size that such sums of terms with random signs have."""
    left, right = _products(c, y), _products(g, x)
    return (left.sum() - right.sum()).abs(), _norm(left) + _norm(right)


def _products(lefts: Tensors, rights: Tensors) -> torch.Tensor:
    """The terms of a real dot product, in float64, where their squares do not overflow."""
    pairs = zip(map(_precise, lefts), map(_precise, rights), strict=True)
    return torch.cat([(left.conj() * right).real.double().flatten() for left, right in pairs])


def _changes(first: Tensors, again: Tensors) -> Tensors:
    return [_precise(b) / _REROUND - _precise(a) for a, b in zip(first, again, strict=True)]


def _norm(terms: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(terms)


def _largest(tensor: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude in it, or 0."""
    sizes = _precise(tensor).abs().flatten().nan_to_num(0, 0)
    return torch.nn.functional.pad(sizes, (0, 1)).max()


def _precise(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.itemsize < 4 else tensor.detach()


def _scaled(tensors: Tensors, factor: float) -> Tensors:
    return [tensor * factor for tensor in tensors]


def _clones(tensors: Tensors) -> Tensors:
    return [tensor.clone() for tensor in tensors]


def _anywhere(flags: torch.Tensor) -> bool:
    """In any entry, and under `torch.vmap` in any row."""
    with torch_private.outside_transforms():
        return bool(unwrap(flags).any())
