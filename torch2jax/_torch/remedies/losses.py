"""Derivatives of every order for the margin losses and CTC."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from torch2jax._torch.remedies.row import (
    Operator,
    Remedy,
    When,
    precise,
    where_recorded,
    with_derivatives_of,
)

_NONE, _MEAN, _SUM = range(3)
# The logarithm of zero. With minus infinity itself, derivatives would be NaN.
_IMPOSSIBLE = -1e30


def _multi_margin_backward(
    _: Operator,
    grad: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    p: int,
    margin: float,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    x, target = torch.atleast_2d(scores), target.reshape(-1, 1)
    is_target = torch.arange(x.shape[1], device=x.device) == target
    excess = margin - x.gather(1, target) + x
    slope = torch.where((excess > 0) & ~is_target, 2 * excess if p == 2 else x.new_ones(()), 0)
    slope = slope - is_target * slope.sum(1, keepdim=True)
    scale = grad.reshape(-1, 1) / (x.numel() if reduction == _MEAN else x.shape[1])
    return (slope * (scale if weight is None else scale * weight[target])).reshape(scores.shape)


def _multilabel_margin_backward(
    original: Operator, grad: torch.Tensor, scores: torch.Tensor, *rest: object
) -> torch.Tensor:
    """The loss is piecewise linear, so its slope is a constant."""
    ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
    return original(ones, scores.detach(), *rest) * (grad[:, None] if grad.dim() else grad)


def _log_likelihoods(
    log_probs: torch.Tensor, labels: torch.Tensor, running: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """CTC's forward recursion. `labels` has a blank before, between and after the targets."""
    states = labels.shape[1]
    may_skip = labels != F.pad(labels, (2, 0), value=-1)[:, :states]
    emitted = log_probs.gather(2, labels.expand(len(log_probs), -1, -1)).clamp(min=_IMPOSSIBLE)
    alpha = F.pad(log_probs.new_zeros(len(labels), 1), (0, states - 1), value=_IMPOSSIBLE)
    for step, runs in zip(emitted.unbind(), running.unbind(), strict=True):
        before = F.pad(alpha, (2, 0), value=_IMPOSSIBLE)
        ways = [alpha, before[:, 1:-1], torch.where(may_skip, before[:, :-2], _IMPOSSIBLE)]
        reached = F.threshold(torch.stack(ways).logsumexp(0) + step, _IMPOSSIBLE / 2, _IMPOSSIBLE)
        alpha = torch.where(runs, reached, alpha)
    ends = torch.stack([2 * lengths, 2 * lengths + 1], 1)
    return F.pad(alpha, (1, 0), value=_IMPOSSIBLE).gather(1, ends).logsumexp(1)


def _ctc_loss(
    original: Operator,
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor | Sequence[int],
    target_lengths: torch.Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> torch.Tensor:
    value = original(
        log_probs.detach(), targets, input_lengths, target_lengths, blank, reduction, zero_infinity
    )
    device = log_probs.device
    log_probs = precise(log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1))
    durations, lengths = (
        torch.as_tensor(given, device=device).reshape(-1).long()
        for given in (input_lengths, target_lengths)
    )
    place, targets = torch.arange(int(lengths.max()), device=device), targets.to(device).long()
    used = place < lengths[:, None]
    if targets.dim() == 1:  # They follow one another.
        targets = targets[((lengths.cumsum(0) - lengths)[:, None] + place) * used]
    targets = torch.where(used, targets[:, : len(place)], blank)
    labels = F.pad(F.pad(targets[..., None], (1, 0), value=blank).flatten(1), (0, 1), value=blank)
    running = (torch.arange(len(log_probs), device=device)[:, None] < durations)[..., None]
    log_probs = torch.where(running, log_probs, _IMPOSSIBLE)
    likelihoods = _log_likelihoods(log_probs, labels, running, lengths)
    # torch's gradient has the term exp(log_probs) too, which the backward of log_softmax cancels.
    losses = log_probs.exp().sum((0, 2)) - likelihoods
    losses = torch.where(likelihoods > _IMPOSSIBLE / 2, losses, 0)
    if reduction == _MEAN:
        losses = losses / lengths.clamp(min=1) / len(lengths)
    return with_derivatives_of(
        losses.reshape(value.shape) if reduction == _NONE else losses.sum(), value
    )


ROWS = (
    Remedy(
        "multi_margin_loss_backward",
        When.HIGHER_ORDER,
        where_recorded(_multi_margin_backward),
        "It has no derivative.",
    ),
    Remedy(
        "multilabel_margin_loss_backward",
        When.HIGHER_ORDER,
        where_recorded(_multilabel_margin_backward),
        "It has no derivative.",
    ),
    *(
        Remedy(
            operator,
            When.HIGHER_ORDER,
            _ctc_loss,
            "Its backward has no derivative.",
            "https://github.com/pytorch/pytorch/issues/70108",
            nodes="CtcLoss",
        )
        for operator in ("ctc_loss.IntList", "ctc_loss.Tensor")
    ),
)
