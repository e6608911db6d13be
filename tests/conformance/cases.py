"""One call of one operator or module, with values for each row of a batch."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch.utils import _pytree as pytree

ROWS = 2  # Of each vmap. Equal sizes let a mix-up of axes give wrong numbers instead of an error.
VARIANTS = ROWS * ROWS


@dataclasses.dataclass(eq=False)
class Case:
    label: str
    call: Callable  # From the tensors of one row to any pytree.
    variants: list[list[torch.Tensor]]  # For each argument, `VARIANTS` values of one shape.
    moving: list[int]  # The arguments to differentiate.
    sample: int  # Cases made from one sample share this.
    special: bool = False
    draws: bool = False
    module: torch.nn.Module | None = None  # If there is one, its weights are the first arguments.
    call_module: Callable | None = None  # From a stand-in for it and the other arguments.

    def row(self, choice):
        return [values[index] for values, index in zip(self.variants, choice, strict=True)]

    def results(self, tensors):
        # An operator may write to its arguments, or read the memory around them.
        return leaves(self.call([tensor.clone() for tensor in tensors]))

    @functools.cached_property
    def first_results(self):
        return self.results([values[0] for values in self.variants])

    @functools.cached_property
    def shapes(self):
        return [result.shape for result in self.first_results]

    @functools.cached_property
    def eps(self):
        """Of the coarsest type in the call. Entries such as `half` leave float64 by definition."""
        tensors = [*self.first_results, *(values[0] for values in self.variants)]
        dtypes = [t.dtype for t in tensors if t.is_floating_point() or t.is_complex()]
        return max(torch.finfo(dtype).eps for dtype in [torch.float64, *dtypes])


def leaves(result):
    found = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
    return [leaf if torch.is_tensor(leaf) else torch.tensor(leaf, dtype=float) for leaf in found]


def as_real(result):
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result


def as_vector(results):
    """All results as one float64 vector, so that every derivative is one of real vectors."""
    # The product gives each result a cotangent with memory of its own, as a lone call would.
    parts = [as_real(result).reshape(-1).double() * 1 for result in results]
    return parts[0] if len(parts) == 1 else torch.cat([torch.zeros(0, dtype=float), *parts])


def _matrices(make, square):
    def point(x):
        if x.dim() < 2 or min(x.shape[-2:]) < 2 or (square and x.shape[-1] != x.shape[-2]):
            return x
        return make(x).expand_as(x).clone()

    return point


def _rotation(x):
    rotation, cos, sin = torch.eye(x.shape[-1], dtype=x.dtype), math.cos(0.7), math.sin(0.7)
    rotation[:2, :2] = torch.tensor([[cos, -sin], [sin, cos]], dtype=x.dtype)
    return rotation


def _singular(x):
    x = x.clone()
    x[..., -1, :] = x[..., :, -1] = 0
    return x


POINTS = {
    "zeros": torch.zeros_like,
    "ones": torch.ones_like,  # Every value is repeated, and every matrix has rank one.
    "ties": lambda x: (x / x.abs().max().clamp(min=1e-3) * 2).round(),
    "identity": _matrices(lambda x: torch.eye(*x.shape[-2:], dtype=x.dtype), square=False),
    "rotation": _matrices(_rotation, square=True),
    "singular": _matrices(_singular, square=False),
}


def at_special_points(case, every_argument):
    """The case with its first row at each point that suits it. The other rows stay ordinary."""
    chosen = [index for index in case.moving if case.variants[index][0].numel()]
    for name, point in POINTS.items():
        variants = [list(values) for values in case.variants]
        for index in chosen if every_argument else chosen[:1]:
            variants[index][0] = point(variants[index][0])
        if any(new[0] is not old[0] for new, old in zip(variants, case.variants, strict=True)):
            label = f"{case.label}, {'all' if every_argument else 'first'} at {name}"
            yield dataclasses.replace(case, label=label, variants=variants, special=True)
