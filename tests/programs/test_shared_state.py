"""Rows that start from one state and each update it are still one call of `torch.vmap`."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(3))

    def forward(self, x):
        self.mean.mul_(0.9).add_(x.detach().mean((0, 2)), alpha=0.1)
        return x - self.mean[:, None]


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(3),
    "cumulative batch norm": lambda: nn.BatchNorm1d(3, momentum=None),  # It reads its counter.
    "instance norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "running mean": RunningMean,
}


def in_torch(net, x):
    net = copy.deepcopy(net)
    net(tensor(x)).sin().sum().backward()
    return {name: p.grad for name, p in net.named_parameters()}, dict(net.named_buffers())


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_row_updates_its_own_state_without_a_loop(layer, chunk_size):
    net = nn.Sequential(nn.Linear(4, 4), LAYERS[layer]())
    xs = normal(0, 2, 3, 5, 3, 4)
    rows = [in_torch(net, x) for x in xs.reshape(6, 5, 3, 4)]
    grads, states = jax.tree.map(lambda *r: torch.stack(r).unflatten(0, (2, 3)), *rows)
    apply, params, state = wrap_module(net, chunk_size=chunk_size)

    def loss(params, x):
        y, new_state = apply(params, state, x)
        return jnp.sin(y).sum(), new_state

    twice = lambda f: jax.vmap(jax.vmap(f, (None, 0)), (None, 0))
    per_row = jax.jit(twice(jax.grad(loss, has_aux=True)))
    summed = jax.jit(jax.grad(lambda params: twice(loss)(params, xs)[0].sum()))
    for _ in range(3):  # A loop would warn, which is an error here.
        assert_close(per_row(params, xs), (grads, states), 1e-4)
        assert_close(summed(params), {name: g.sum((0, 1)) for name, g in grads.items()}, 1e-4)


def test_a_written_argument_gets_its_gradient_from_every_row():
    f = torch2jax(lambda total, x: total.mul_(x).sin())
    total, xs = normal(0, 3), normal(1, 4, 3)
    gradient = lambda f: jax.jit(jax.grad(lambda t: jax.vmap(f, (None, 0))(t, xs).sum()))
    ours, native = gradient(f), gradient(lambda total, x: jnp.sin(total * x))
    assert_close([ours(total) for _ in range(3)], [native(total)] * 3)
