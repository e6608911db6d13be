"""Elementwise operators and scans whose higher derivatives are missing, or fail at some points."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from torch2jax._torch.remedies.row import (
    Operator,
    Remedy,
    When,
    like_original,
    precise,
    where_recorded,
    with_derivatives_of,
)
from torch2jax._torch.tensors import carries_grad


def _hardsigmoid_backward(original: Operator, grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return grad * original(torch.ones_like(x), x.detach())


def _prelu(_: Operator, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.where(x > 0, x, x * weight)


def _mish(x: torch.Tensor) -> torch.Tensor:
    return x * F.softplus(precise(x), threshold=40).tanh()


def _sinc(original: Operator, x: torch.Tensor) -> torch.Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        return original(x)
    small = x.abs() < 0.25
    square = (math.pi * precise(x).masked_fill(~small, 0)).square()
    series = torch.ones_like(square)
    for n in range(18, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    formula = torch.where(small, series, original(x.masked_fill(small, 1)))
    return with_derivatives_of(formula, original(x.detach()))


def _logit(original: Operator, x: torch.Tensor, eps: float | None = None) -> torch.Tensor:
    if eps is None or not x.is_floating_point():
        return original(x, eps)
    clamped = (x < eps) | (x > 1 - eps)
    return with_derivatives_of(
        original(x.masked_fill(clamped, 0.5), eps), original(x.detach(), eps)
    )


def _logaddexp(log_base: float) -> Operator:
    def replacement(original: Operator, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if not (a.is_floating_point() and b.is_floating_point()):
            return original(a, b)
        high, low = (precise(torch.where(a > b, *pair)) for pair in ((a, b), (b, a)))
        gap = (low - high).masked_fill(high.isinf(), -math.inf)
        formula = high + (gap * log_base).exp().log1p() / log_base
        return with_derivatives_of(formula, original(a.detach(), b.detach()))

    return replacement


def _pow(original: Operator, base: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(base, exponent)
    if not dtype.is_floating_point or base.device != exponent.device:
        return original(base, exponent)
    base, exponent, is_zero = base.to(dtype), exponent.to(dtype), exponent == 0
    result = original(torch.where(is_zero & (base == 0), 1, base), exponent)
    if not (carries_grad(base) and carries_grad(exponent)):
        return result
    smooth = is_zero & (base > 0) & base.isfinite()
    product = exponent.masked_fill(~is_zero, 0) * torch.where(smooth, base, 1).log()
    return torch.where(smooth, product.exp(), result)


def _sgn(original: Operator, x: torch.Tensor) -> torch.Tensor:
    if not (x.is_complex() and torch.is_grad_enabled()):
        return original(x)
    return original(x.masked_fill(x == 0, 1)).masked_fill(x == 0, 0)


def _shifted(x: torch.Tensor, by: int, fill: float) -> torch.Tensor:
    return F.pad(x[..., :-by], (by, 0), value=fill)


def _logcumsumexp(original: Operator, x: torch.Tensor, dim: int) -> torch.Tensor:
    """With y the result as a constant, this is y + log(s), where s[i] = sum exp(x[:i+1] - y[i]).

    So s is near 1, and s[i] = s[i-1] * exp(y[i-1] - y[i]) + exp(x[i] - y[i]) cannot overflow.
    That recurrence is solved in steps that double.
    """
    value = original(x.detach(), dim)
    if x.numel() <= 1:
        return with_derivatives_of(x, value)
    x, y = precise(x).movedim(dim, -1), precise(value).movedim(dim, -1)
    infinite = ~y.isfinite()
    sums = (x - y).masked_fill(infinite, -math.inf).exp()
    for by in (2**power for power in range((x.shape[-1] - 1).bit_length())):
        factors = (_shifted(y, by, -math.inf) - y).exp().masked_fill(infinite, 0)
        sums = sums + _shifted(sums, by, 0) * factors
    return with_derivatives_of(sums.masked_fill(infinite, 1).log().movedim(-1, dim), value)


def _std(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    variance = torch.ops.aten.var.correction(precise(x), *args, **kwargs)
    return variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)


def _std_mean(
    original: Callable[..., tuple[torch.Tensor, ...]],
    x: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[torch.Tensor, ...]:
    std = original(x.detach(), *args, **kwargs)[0]
    mean = torch.ops.aten.var_mean.correction(x, *args, **kwargs)[1]
    return with_derivatives_of(_std(x, *args, **kwargs), std), mean


def _row(
    operator: str,
    replacement: Callable[..., object],
    nodes: str | None,
    reason: str,
    issue: int | None = None,
) -> Remedy:
    address = f"https://github.com/pytorch/pytorch/issues/{issue}" if issue else None
    return Remedy(operator, When.HIGHER_ORDER, replacement, reason, address, nodes)


_OVERFLOWS = "Its backward overflows for large arguments, which makes the next derivative NaN."
_MASKS = "Its backward divides by zero and masks the result, whose derivative is NaN."

ROWS = (
    _row(
        "hardsigmoid_backward", where_recorded(_hardsigmoid_backward), None, "It has no derivative."
    ),
    Remedy(
        "_prelu_kernel",
        When.HIGHER_ORDER | When.BATCHED_DERIVATIVE,
        _prelu,
        "At zero, its two backwards take other sides. Nested torch.vmap mixes up its axes.",
        nodes="PreluKernel",
    ),
    _row("mish", like_original(_mish), "^Mish", _OVERFLOWS),
    _row("mish_", lambda _, x: x.copy_(_mish(x.clone())), "^Mish", _OVERFLOWS),
    _row("logaddexp", _logaddexp(1), "^LogaddexpB", _OVERFLOWS, 196704),
    _row("logaddexp2", _logaddexp(math.log(2)), "^Logaddexp2", _OVERFLOWS, 196704),
    _row("sinc", _sinc, "^Sinc", _MASKS, 196703),
    _row(
        "pow.Tensor_Tensor",
        _pow,
        "^PowBackward1",
        "Its backward masks the base's gradient where the exponent is zero. That makes a tangent "
        "of 0 ** 0 NaN, and drops one of the two mixed derivatives.",
    ),
    _row("sgn", _sgn, None, f"{_MASKS} The backwards of abs and polar call it."),
    _row("logit", _logit, "^Logit", _MASKS),
    _row("std.correction", like_original(_std), "^StdB", _MASKS),
    _row("std_mean.correction", _std_mean, "^StdMean", _MASKS),
    _row(
        "logcumsumexp",
        _logcumsumexp,
        "^Logcumsumexp",
        "Its backward takes the logarithm of the cotangent, whose derivative at zero is NaN.",
    ),
)
