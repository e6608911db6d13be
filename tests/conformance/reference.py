"""What one row should give, by plain eager torch and by finite differences. No `torch.func`."""

import functools

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.cases import VARIANTS, as_real, as_vector

STEP = 1e-5


class ShapeDependsOnValues(Exception):
    pass


class Reference:
    """A case's directions, and its rows. Derivatives are by `x`: the moving arguments, joined."""

    def __init__(self, case):
        self.case = case
        self.sizes = [case.variants[index][0].numel() for index in case.moving]
        self.outputs = as_vector(case.first_results).numel()
        normal = np.random.default_rng(case.sample).standard_normal
        self.cotangents = normal((VARIANTS, self.outputs))
        self.tangents = normal((VARIANTS, sum(self.sizes)))
        self._rows = {}

    def row(self, choice):
        """The row that has variant `choice[i]` of argument `i`."""
        if choice not in self._rows:
            self._rows[choice] = Plain(self, self.case.row(choice))
        return self._rows[choice]

    @functools.cached_property
    def differentiable(self):
        try:
            first = self.row((0,) * len(self.case.variants))
            return first.y.requires_grad and first.pull(0) is not None
        except Exception:
            return False


def _remembered(method):
    @functools.wraps(method)
    def wrapper(self, *directions):
        key = (method, directions)
        if key not in self.known:
            self.known[key] = method(self, *directions)
        return self.known[key]

    return wrapper


def _grad(output, inputs, seed, **options):
    """The gradients as one vector, with zeros where `output` does not depend on an input."""
    found = [None] * len(inputs)
    if output.requires_grad:
        seed = torch.as_tensor(seed)
        found = torch.autograd.grad(
            output, inputs, seed, retain_graph=True, allow_unused=True, **options
        )
    pairs = zip(inputs, found, strict=True)
    return as_vector([torch.zeros_like(x) if g is None else g.to_dense() for x, g in pairs])


class Plain:
    """One row by `torch.autograd.grad`. Methods take the numbers of cotangents and tangents."""

    def __init__(self, reference, tensors):
        self.reference, self.tensors, self.known = reference, tensors, {}
        case, tensors = reference.case, list(tensors)
        for index in case.moving:
            tensors[index] = tensors[index].detach().requires_grad_()
        self.x, self._leaves = [tensors[index] for index in case.moving], tensors
        self.results = results = case.results(tensors)
        if [result.shape for result in results] != case.shapes:
            raise ShapeDependsOnValues
        self.y = as_vector(results)

    def moved(self, offset=0.0, factor=1.0):
        """The row at `x * factor + offset`."""
        tensors, reference = list(self.tensors), self.reference
        offsets = torch.as_tensor(offset).expand(sum(reference.sizes)).split(reference.sizes)
        for index, part in zip(reference.case.moving, offsets, strict=True):
            x = tensors[index]
            tensors[index] = x * factor + part.view_as(x).to(x.dtype)
        return Plain(reference, tensors)

    def value(self):
        return self.y.detach().numpy()

    @_remembered
    def pull(self, c):
        return _grad(self.y, self.x, self.reference.cotangents[c]).numpy(force=True)

    @_remembered
    def _recorded_pull(self, c):
        cotangent = torch.tensor(self.reference.cotangents[c], requires_grad=True)
        return cotangent, _grad(self._twice_differentiable, self.x, cotangent, create_graph=True)

    @functools.cached_property
    def _twice_differentiable(self):
        """`y` again, since torch's fused attention has no second derivative."""
        with sdpa_kernel(SDPBackend.MATH):
            return as_vector(self.reference.case.results(self._leaves))

    @_remembered
    def push(self, t):
        """The Jacobian that `pull` defines, times a tangent."""
        tangent, cotangent = self.reference.tangents[t], self.reference.cotangents[0]
        try:
            leaf, gradient = self._recorded_pull(0)
            pushed = _grad(gradient, [leaf], tangent).numpy(force=True)
        except RuntimeError:
            return self._jacobian() @ tangent
        # A second backward is a short cut, good only if it is the transpose of the first.
        left, right = cotangent @ pushed, self.pull(0) @ tangent
        tolerance = self.reference.case.eps**0.5
        if np.isfinite(right) and not np.isclose(left, right, tolerance, tolerance):
            return self._jacobian() @ tangent
        return pushed

    def contradicts_itself(self):
        """Whether torch's second backward is unlike its first, or its Hessian is not symmetric."""
        tangents, cotangent = self.reference.tangents, self.reference.cotangents[0]
        products = [self.hessian_product(0, t) for t in (0, 1)]
        if any(map(np.ma.is_masked, products)) or not np.isfinite(products).all():
            return False
        leaf, gradient = self._recorded_pull(0)
        pairs = [
            (cotangent @ _grad(gradient, [leaf], tangents[0]).numpy(), self.pull(0) @ tangents[0]),
            (products[0] @ tangents[1], products[1] @ tangents[0]),
        ]
        tolerance = self.reference.case.eps**0.5
        return not all(np.isclose(left, right, tolerance, tolerance) for left, right in pairs)

    @_remembered
    def _jacobian(self):
        rows = [_grad(self.y, self.x, seed) for seed in np.eye(self.reference.outputs)]
        return np.reshape([row.numpy(force=True) for row in rows], (len(rows), -1))

    @_remembered
    def hessian_product(self, c, t):
        """Masked if plain torch has no second derivative."""
        tangent = self.reference.tangents[t]
        try:
            return _grad(self._recorded_pull(c)[1], self.x, tangent).numpy(force=True)
        except RuntimeError:
            return np.ma.masked_all(tangent.shape)

    @_remembered
    def push_twice(self, t, u):
        tangents = self.reference.tangents
        try:
            leaf, gradient = self._recorded_pull(0)
            product = _grad(gradient, self.x, tangents[t], create_graph=True)
            return _grad(product, [leaf], tangents[u]).numpy(force=True)
        except RuntimeError:
            return np.ma.masked_all(self.reference.outputs)


class Differences:
    """The same by central differences of the order below. NaN where there is no derivative."""

    def __init__(self, row, thorough):
        self.row, self.reference, self.thorough = row, row.reference, thorough
        self.known = row.known.setdefault(thorough, {})

    @_remembered
    def pull(self, c):
        return self._columns() @ self.reference.cotangents[c]

    @_remembered
    def _columns(self):
        size, outputs = sum(self.reference.sizes), self.reference.outputs
        if not np.isfinite(self.push(0)).all():
            return np.full((size, outputs), np.nan)
        columns = [self._slope(Plain.value, unit, outputs) for unit in np.eye(size)]
        return np.reshape(columns, (size, outputs)) * self._attached

    @property
    def _attached(self):
        """Zero for results that torch does not differentiate, such as running statistics."""
        flags = [torch.full_like(r, r.requires_grad) for r in map(as_real, self.row.results)]
        return as_vector(flags).numpy()

    @_remembered
    def push(self, t):
        slope = self._derivative(Plain.value, t, self.reference.outputs)
        return np.where(self._attached, slope, 0)

    @_remembered
    def hessian_product(self, c, t):
        return self._derivative(lambda row: row.pull(c), t, sum(self.reference.sizes))

    @_remembered
    def push_twice(self, t, u):
        return self._derivative(lambda row: row.push(t), u, self.reference.outputs)

    def _derivative(self, quantity, t, size):
        tangent = self.reference.tangents[t]
        slope = self._slope(quantity, tangent, size)
        # A median of equal values has a slope in every direction, but they do not add up.
        for other in np.delete(self.reference.tangents, t, 0) if self.thorough else ():
            summed = self._slope(quantity, tangent + other, size) - self._slope(
                quantity, other, size
            )
            slope = np.where(abs(summed - slope) <= 1e-4 * (1 + abs(slope)), slope, np.nan)
        if self.thorough:  # Nor has a function a derivative where it jumps, or has no value.
            here = self.row.value()
            near = self._near(Plain.value, tangent, 1e-3, len(here))
            continuous = abs(near - here) <= 1e-3 * (1 + abs(here))
            slope = np.where(
                continuous if quantity is Plain.value else continuous.all(), slope, np.nan
            )
        return slope

    def _slope(self, quantity, direction, size):
        a, b, c, d = (self._near(quantity, direction, steps, size) for steps in (-2, -1, 1, 2))
        slope = (8 * (c - b) - (d - a)) / (12 * STEP)
        # At a kink or a jump, the slopes on the two sides are not the slope across.
        gap = np.maximum(abs((b - a) / STEP - slope), abs((d - c) / STEP - slope))
        # A jump too small for that test spoils the slope by about this third difference.
        gap = np.maximum(gap, 100 * abs((d - a) - 2 * (c - b)) / STEP)
        rounding = self.reference.case.eps * (1 + abs(c)) / STEP
        return np.where(gap + 1e3 * rounding <= 1e-3 * (1 + abs(slope)), slope, np.nan)

    def _near(self, quantity, direction, steps, size):
        try:
            return quantity(self.row.moved(steps * STEP * direction))
        except Exception:  # The point is on the edge of the domain.
            return np.full(size, np.nan)
