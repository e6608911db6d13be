"""Higher derivatives of transposed convolutions."""

import torch

from torch2jax._torch.remedies.row import Operator, Remedy, When


def _convolution(original: Operator, *args: object) -> torch.Tensor:
    *first, transposed, output_padding, groups = args
    return original(*first, transposed, output_padding if transposed else [0], groups)


ROWS = (
    Remedy(
        "convolution",
        When.HIGHER_ORDER,
        _convolution,
        "The second backward of a transposed convolution passes its output_padding on to a plain "
        "one, whose own backward refuses that.",
    ),
)
