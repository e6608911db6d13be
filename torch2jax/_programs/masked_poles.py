"""Forward mode where torch's backward masks an infinite slope, as in `relu(x).sqrt()` at x < 0.

The backward multiplies by infinity and then masks, which gives zero. Its transpose masks and then
multiplies, which gives NaN. The two modes must have one Jacobian.
"""

import contextlib
from collections.abc import Callable

import torch

from torch2jax._programs.audit import Gradients
from torch2jax._programs.program import Nodes, Tensors
from torch2jax._torch.devices import Device
from torch2jax._torch.tensors import unwrap


def push_past_poles(
    device: Device, push: Callable[[], Tensors], pull: Callable[[], Tensors], backward: Nodes
) -> Tensors:
    """`push()`, which runs the `backward` nodes. `pull()` gives any one gradient."""
    results = push()
    # A sum is NaN if any term is, and takes a fraction of the time of `isnan`.
    if not device.read(torch.stack([unwrap(y).sum().isnan() for y in results]).any()[None])[0]:
        return results
    with contextlib.ExitStack() as hooks:
        for node in backward:
            hooks.enter_context(node.register_hook(_keep_zeros))
        mended = push()
    # Where the gradient is not finite either, nothing masks the pole, and zero would be a guess.
    is_masked = torch.stack([gradient.isfinite().all() for gradient in pull()]).all()
    return [torch.where(is_masked, *pair) for pair in zip(mended, results, strict=True)]


def _keep_zeros(results: Gradients, given: Gradients) -> Gradients:
    if len(given) != 1 or (tangent := given[0]) is None:
        return results
    return tuple(
        y.masked_fill(y.isnan() & (tangent == 0), 0)
        if y is not None and y.shape == tangent.shape
        else y
        for y in results
    )
