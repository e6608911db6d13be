"""`grid_sample` as a weighted sum of pixels, which has derivatives of every order."""

import torch
import torch.nn.functional as F

from torch2jax._torch.remedies.row import Operator, Remedy, When, precise, with_derivatives_of

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _reflected(position: torch.Tensor, size: int, aligned: bool) -> tuple[torch.Tensor, ...]:
    """The position folded into the image, and whether that turned it round."""
    low, span = (0, size - 1) if aligned else (-0.5, size)
    phase = (position - low) % max(2 * span, 1)
    turned = phase > span
    return torch.where(turned, 2 * span - phase, phase) + low, turned


def _cubic_weights(fraction: torch.Tensor) -> torch.Tensor:
    """Keys' kernel with a = -0.75, at the four pixels round a point."""
    t, s = fraction, 1 - fraction
    outer = (-0.75 * t * s * s, -0.75 * s * t * t)
    inner = [(1.25 * u - 2.25) * u * u + 1 for u in (t, s)]
    return torch.stack([outer[0], *inner, outer[1]], -1)


def _taps(
    original: Operator,
    coordinate: torch.Tensor,
    size: int,
    axes: int,
    mode: int,
    padding: int,
    aligned: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The pixels along one axis that each point reads, and their weights, in a new last axis.

    An identity grid puts every point on a pixel, where the slope jumps, and rounding decides on
    which side. So torch's own kernel is asked, with an image of one line that gives its choice
    away. Otherwise forward mode would disagree with the gradient.
    """
    line = torch.arange(size, dtype=coordinate.dtype, device=coordinate.device)
    line = line.reshape(*[1] * (axes + 1), size)
    points = F.pad(coordinate.detach().reshape(*[1] * axes, -1, 1), (0, axes - 1))
    if mode == _NEAREST:
        pixel = original(line + 1, points, mode, padding, aligned).reshape(*coordinate.shape, 1) - 1
        return pixel, torch.ones_like(pixel)

    position = (coordinate + 1) / 2 * (size - 1) if aligned else ((coordinate + 1) * size - 1) / 2
    if mode == _CUBIC:
        first = position.detach().floor()
        pixels = torch.stack([first + step for step in range(-1, 3)], -1)
        if padding == _REFLECTION:
            pixels = _reflected(pixels, size, aligned)[0]
        pixels = pixels if padding == _ZEROS else pixels.clamp(0, size - 1)
        return pixels, _cubic_weights(position - first)

    # On pixels 1, -1, 1, ... the slope is positive in odd cells, and zero where a point is clipped.
    backward = getattr(torch.ops.aten, f"grid_sampler_{axes}d_backward")
    ones = torch.ones_like(points[..., 0]).unsqueeze(1)
    # It is asked for both gradients, because under vmap torch 2.10 cannot leave one out.
    slope = backward(ones, 1 - line % 2 * 2, points, mode, padding, aligned, (True, True))[1]
    slope = slope[..., 0].reshape(coordinate.shape)
    odd = slope > 0
    if padding == _REFLECTION:
        position, turned = _reflected(position, size, aligned)
        odd = odd ^ turned
    fixed = position.detach() if padding == _ZEROS else position.detach().clamp(0, size - 1)
    nearest = fixed.round()
    first = torch.where(slope == 0, fixed.floor(), nearest - (nearest + odd) % 2)
    fraction = torch.where(slope == 0, fixed, position) - first
    return torch.stack([first, first + 1], -1), torch.stack([1 - fraction, fraction], -1)


def _grid_sampler(
    original: Operator,
    image: torch.Tensor,
    grid: torch.Tensor,
    mode: int,
    padding: int,
    aligned: bool,
) -> torch.Tensor:
    value = original(image.detach(), grid.detach(), mode, padding, aligned)
    if not value.numel():
        return original(image, grid, mode, padding, aligned)
    sizes = image.shape[2:]
    coordinates = precise(grid).flatten(1, -2).flip(-1).unbind(-1)  # A grid lists x first.
    # Both are (images, points, pixels that a point reads).
    places = torch.zeros(*coordinates[0].shape, 1, dtype=torch.long, device=grid.device)
    weights = torch.ones_like(places, dtype=coordinates[0].dtype)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        pixels, shares = _taps(original, coordinate, size, len(sizes), mode, padding, aligned)
        inside = (pixels >= 0) & (pixels < size)
        pixels, shares = torch.where(inside, pixels, 0).long(), torch.where(inside, shares, 0)
        places = (places.unsqueeze(-1) * size + pixels.unsqueeze(-2)).flatten(-2)
        weights = (weights.unsqueeze(-1) * shares.unsqueeze(-2)).flatten(-2)
    places = places.flatten(1).unsqueeze(1).expand(-1, image.shape[1], -1)
    read = precise(image).flatten(2).gather(2, places).unflatten(2, weights.shape[1:])
    return with_derivatives_of((read * weights.unsqueeze(1)).sum(-1).reshape(value.shape), value)


ROWS = tuple(
    Remedy(
        operator,
        When.HIGHER_ORDER,
        _grid_sampler,
        "Its backward has no derivative in older versions. In newer ones that derivative rounds "
        "differently, so on a pixel it may take the slope of the other side.",
        "https://github.com/pytorch/pytorch/issues/34704",
        nodes="GridSampler",
    )
    for operator in ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
)
