"""Linear algebra whose derivatives go wrong under `torch.func`."""

import torch

from torch2jax._torch.remedies.row import Operator, Remedy, When, with_derivatives_of

_SMALL = 3


def _expanded_det(matrix: torch.Tensor) -> torch.Tensor:
    """A polynomial, by expansion along the first row, for up to `_SMALL` rows."""
    rows = matrix.unbind(-2)
    if len(rows) == 3:
        return (rows[0] * torch.linalg.cross(rows[1], rows[2])).sum(-1)
    if len(rows) == 2:
        return rows[0][..., 0] * rows[1][..., 1] - rows[0][..., 1] * rows[1][..., 0]
    return rows[0][..., 0]


def _det(original: Operator, matrix: torch.Tensor) -> torch.Tensor:
    """The determinant, with three derivatives that are right at every matrix.

    In the basis of its own singular vectors, taken as constants, the matrix is diagonal. Split off
    the three smallest singular values: det [[A, B], [C, D]] = det(A) det(D - C inv(A) B). The
    second factor is expanded, so it may be singular. If A is singular too, the rank is short by
    four or more, and the first three derivatives are zero.
    """
    value, large = original(matrix.detach()), matrix.shape[-1] - _SMALL
    if not matrix.numel():
        return original(matrix)
    if large <= 0:
        return with_derivatives_of(_expanded_det(matrix), value)
    # A singular value is accurate only relative to the largest, so balance rows and columns.
    log_scale = torch.zeros_like(value.real)
    for axis in (-1, -2):
        sizes = matrix.detach().abs().amax(axis, keepdim=True)
        sizes = sizes.masked_fill(sizes == 0, 1)
        matrix, log_scale = matrix / sizes, log_scale + sizes.log().sum((-2, -1))
    fixed = matrix.detach()
    left, singular, right = torch.linalg.svd(torch.where(fixed.isfinite(), fixed, 0))
    change = left.mH @ (matrix - fixed) @ right.mH
    divisors = singular[..., :large, None].clamp(min=torch.finfo(singular.dtype).eps)
    top = change[..., :large, :] / divisors
    corner = torch.eye(large, dtype=top.dtype, device=top.device) + top[..., :large]
    rest = torch.diag_embed(singular[..., large:]) + change[..., large:, large:]
    rest = rest - change[..., large:, :large] @ torch.linalg.inv_ex(corner)[0] @ top[..., large:]
    sign, logarithm = torch.linalg.slogdet(corner)
    logarithm = logarithm + singular[..., :large].log().sum(-1) + log_scale
    formula = original(left @ right) * sign * logarithm.exp() * _expanded_det(rest)
    return with_derivatives_of(formula, value)


def _lu_solve(
    original: Operator, factors: torch.Tensor, *args: object, **kwargs: object
) -> torch.Tensor:
    # From row-major factors the kernel makes a copy of its own, whose strides it can trust.
    return original(factors.contiguous(), *args, **kwargs)


ROWS = (
    *(
        Remedy(
            name,
            When.HIGHER_ORDER,
            _det,
            "Under torch.func its backward goes through an SVD, whose derivative is wrong at "
            "repeated singular values: at the identity, and at every rotation. Torch 2.16 has "
            "mended that, but not at singular matrices.",
            "https://github.com/pytorch/pytorch/issues/192521",
            nodes="LinalgDet",
        )
        for name in ("det", "linalg_det")
    ),
    Remedy(
        "linalg_lu_solve",
        When.BATCHED,
        _lu_solve,
        "It steps from matrix to matrix by the stride of the last batch axis, which is arbitrary "
        "where vmap has inserted that axis. The backwards of solve, det and slogdet call it.",
    ),
)
