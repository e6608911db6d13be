"""Normalizing flows whose linear layers cache their matrices in eval mode."""

import torch
from nflows import distributions, flows, transforms

from zoo.entry import Calling, Entry, inputs


def flow(using_cache):
    layers = [
        transforms.MaskedAffineAutoregressiveTransform(3, 8),
        transforms.LULinear(3, using_cache, identity_init=False),
    ]
    model = flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([3]))
    return Calling(model, flows.Flow.log_prob)


def points():
    return inputs(torch.randn(8, 3))


ENTRIES = {
    "autoregressive": Entry(lambda: flow(False), points),
    # In eval mode torch itself cannot take a second gradient through the cache.
    "cached": Entry(lambda: flow(True), points, omits=("steps", "gradient")),
    "warm_cache": Entry(lambda: flow(True), points, omits=("steps", "gradient"), called_once=True),
}
