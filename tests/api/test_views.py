"""A tensor that starts inside its storage is not taken for the one at the start."""

import time

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor
from ways import Forward, X, assert_like_torch, bridged, in_ways

from torch2jax import torch2jax


def scaled_by(row):
    return Forward(scale, row=row)


def scale(self, x):
    return x * self.row


@pytest.mark.parametrize("way", ["nnx", "equinox"])
def test_two_layers_that_hold_rows_of_one_table_differ(way):
    nets = [scaled_by(row) for row in torch.randn(2, 3)]
    layers = [bridged(way, net) for net in nets]
    assert_close([layer(X) for layer in layers], [net(tensor(X)) for net in nets])


@in_ways("frozen", "closure")
def test_a_weight_that_is_moved_to_another_row_of_its_storage_is_followed(way):
    table = torch.randn(2, 3)
    net = scaled_by(torch.nn.Parameter(table[0]))
    f = jax.jit(bridged(way, net))
    for row in (*table, *table):
        net.row.data = row
        assert_close(f(X), net(tensor(X)))


@pytest.mark.parametrize("size", [8, 100_000])
def test_a_result_that_is_the_end_of_a_tensor_has_its_gradient(size, jit):
    def tail(x):
        return (x.sin() * x.flip(0))[3:]

    x = normal(0, size)
    gradient = jit(jax.grad(lambda x: jnp.square(torch2jax(tail)(x)).sum()))
    expected = torch.func.grad(lambda x: tail(x).square().sum())(tensor(x))
    assert_close([gradient(x) for _ in range(3)], [expected] * 3)


def test_a_second_pull_compares_the_result_and_not_what_lies_before_it():
    def padded(x):
        noise = torch.full((3,), float(time.perf_counter_ns() % 1000))
        return torch.cat([noise, x.flatten().sin()])[3:]

    assert_like_torch(torch2jax(padded), padded)
    _, pull = jax.vjp(torch2jax(padded), X)
    assert_close([pull(jnp.ones(12))[0] for _ in range(3)], [jnp.cos(X)] * 3)
