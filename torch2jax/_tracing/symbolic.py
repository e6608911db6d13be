"""Finds output shapes for arguments of symbolic shapes, as Keras passes to `jax.eval_shape`.

Torch needs sizes, so the function is probed at a few, and each output size is fitted to those.
Nothing but shapes can depend on the fit, since a call with symbolic shapes is never lowered.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from torch2jax._calling.static_values import are_equal
from torch2jax._calling.user_function import UserFunction
from torch2jax._errors import BridgeError
from torch2jax._jax import jax_private
from torch2jax._torch import signals
from torch2jax._tracing import probe as concrete
from torch2jax._tracing.probe import Findings, Sample

Sizes = Mapping[str, int]  # A value for each variable.

# The sizes to try, in turn: multiples of the first number for a variable that is only ever a
# leading axis, and of the second for any other. Images must be large and divide often, but a batch
# of them should be small. The third number moves the point that checks the fit farther away.
_SCALES = ((1, 1, 33), (1, 1, 1), (1, 32, 1), (32, 32, 1))

_unknown_sizes = itertools.count()


def probe(function: UserFunction, samples: Sequence[Sample], *args: Any, **kwargs: Any) -> Findings:
    """As `probe.probe`, but the samples' shapes may be symbolic."""
    axes = [
        (axis, size)
        for sample in samples
        for axis, size in enumerate(sample.shape)
        if jax.export.is_symbolic_dim(size)
    ]
    if not axes:
        return concrete.probe(function, samples, *args, **kwargs)
    names = sorted({name for _, size in axes for name in jax_private.variables_in(size)})
    inner = {name for axis, size in axes if axis for name in jax_private.variables_in(size)}

    @functools.cache
    def run(*values: int) -> Findings:
        sizes = dict(zip(names, values, strict=True))
        sized = [
            sample._replace(shape=tuple(jax_private.size_at(n, sizes) for n in sample.shape))
            for sample in samples
        ]
        return concrete.probe(function, sized, *args, **kwargs)

    def fit(leading: int, other: int, farther: int) -> Findings:
        steps = {name: other if name in inner else leading for name in names}
        scope = axes[0][1].scope
        return _fit(function.name, lambda sizes: run(*sizes.values()), steps, farther, scope)

    for scale in _SCALES[:-1]:
        with signals.suppress_errors():
            return fit(*scale)
    return fit(*_SCALES[-1])


def _fit(
    name: str, run: Callable[[Sizes], Findings], steps: Sizes, farther: int, scope: Any
) -> Findings:
    """Probe at a first point, one step from there along each variable, and at a far point."""
    first = {variable: (2 + i) * step for i, (variable, step) in enumerate(steps.items())}
    far = {variable: 2 * first[variable] + farther * step for variable, step in steps.items()}
    points = [first, *(first | {v: first[v] + step} for v, step in steps.items()), far]
    found = [run(point) for point in points]
    forms = [(each.structure, [len(shape) for _, shape, _ in each.outputs]) for each in found]
    if not all(are_equal(form, forms[0]) for form in forms):
        raise BridgeError(
            f"{name}: an argument has a symbolic shape, and the structure of the result depends on "
            "that. Use concrete shapes."
        )
    variables = {v: jax.export.symbolic_shape(v, scope=scope)[0] for v in steps}
    formulas: dict[tuple[int, ...], Any] = {}  # Sizes that were always equal stay so.
    outputs = []
    for index, (label, _, dtype) in enumerate(found[0].outputs):
        columns = list(zip(*(each.outputs[index][1] for each in found), strict=True))
        for sizes in set(columns) - formulas.keys():
            formulas[sizes] = _formula(sizes, points, variables, scope)
        outputs.append((label, tuple(formulas[sizes] for sizes in columns), dtype))
    return found[0]._replace(outputs=outputs)


def _formula(
    sizes: Sequence[int], points: Sequence[Sizes], variables: Mapping[str, Any], scope: Any
) -> Any:
    """A sum or a product of the variables that gives these sizes, or else a new variable."""
    first = points[0]
    slopes = {
        v: (size - sizes[0]) // (point[v] - first[v])
        for v, size, point in zip(variables, sizes[1:], points[1:], strict=False)
    }
    factors = [v for v, slope in slopes.items() if slope]

    def as_sum(at: Mapping[str, Any]) -> Any:
        return sizes[0] + sum(slopes[v] * (at[v] - first[v]) for v in factors)

    def as_product(at: Mapping[str, Any]) -> Any:
        return sizes[0] // math.prod(first[v] for v in factors) * math.prod(at[v] for v in factors)

    for formula in (as_sum, as_product):
        if [formula(point) for point in points] == list(sizes):
            return formula(variables)
    return jax.export.symbolic_shape(f"torch_size_{next(_unknown_sizes)}", scope=scope)[0]
