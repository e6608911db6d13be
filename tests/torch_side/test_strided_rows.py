"""`as_strided` counts from the start of a storage, which the rows of a batch share."""

import jax
import pytest
import torch
from support import assert_close, normal, tensor

from torch2jax import torch2jax

FUNCTIONS = {
    "offset": lambda x: x.as_strided((2,), (1,), 1),
    "no offset": lambda x: x[1:].as_strided((2, 2), (1, 1)),
    "offset of a view": lambda x: x[2:].as_strided((2,), (2,), 2),
    "a copy": lambda x: torch.as_strided_copy(x, (2,), (1,), 1),
    "a result": lambda x: (2 * x).as_strided((2, 2), (2, 1), 1),
}


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("method", ["auto", "sequential"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_row_reads_its_own_values(name, method, chunk_size):
    function = lambda x: FUNCTIONS[name](x).sin().sum()
    f, xs = torch2jax(function, vmap_method=method, chunk_size=chunk_size), normal(0, 3, 5, 6)
    rows = [tensor(x, True) for x in xs.reshape(15, 6)]
    values = torch.stack([function(x) for x in rows]).view(3, 5)
    grads = torch.stack(torch.autograd.grad(values.sum(), rows)).view(3, 5, 6)
    for g, expected in [(f, values), (jax.grad(f), grads)]:
        flat, nested = jax.jit(jax.vmap(g)), jax.jit(jax.vmap(jax.vmap(g)))
        crossed = jax.jit(jax.vmap(jax.vmap(g), 1, 1))
        for _ in range(3):
            assert_close([flat(xs[0]), nested(xs), crossed(xs)], [expected[0], expected, expected])


def test_chunks_do_not_loop():
    f, xs = jax.vmap(torch2jax(FUNCTIONS["offset"], chunk_size=2)), normal(0, 5, 6)
    assert_close([f(xs) for _ in range(3)], [xs[:, 1:3]] * 3)


def test_a_chunk_of_the_users_own_batch_begins_its_storage():
    function = lambda x: x.as_strided((*x.shape[:-1], 2), x.stride(), 1)
    f, xs = torch2jax(function, vmap_method="broadcast_all", chunk_size=2), normal(0, 5, 6)
    assert_close([jax.vmap(f)(xs) for _ in range(3)], [xs[:, 1:3]] * 3)


class Strided(torch.autograd.Function):
    """Doubles its input, and reads its cotangent from the start of the storage."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.contiguous().as_strided(grad.shape, (1,), 0)


BACKWARDS = {
    "as_strided_scatter": lambda x: torch.as_strided_scatter(x, x[:2].sin(), (2,), (2,), 1),
    "custom": Strided.apply,
}


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("name", BACKWARDS)
def test_each_rows_backward_reads_its_own_cotangent(name, chunk_size):
    f = torch2jax(BACKWARDS[name], chunk_size=chunk_size)
    xs, cotangents = normal(0, 2, 3, 6), normal(1, 2, 3, 6)
    rows = zip(tensor(xs).view(6, 6), tensor(cotangents).view(6, 6), strict=True)
    expected = [torch.autograd.functional.vjp(BACKWARDS[name], x, c.clone())[1] for x, c in rows]
    expected = torch.stack(expected).view(2, 3, 6)
    pull = lambda g: jax.jit(lambda x, c: jax.vjp(g, x)[1](c)[0])
    flat, nested = pull(jax.vmap(f)), pull(jax.vmap(jax.vmap(f)))
    for _ in range(3):
        assert_close([flat(xs[0], cotangents[0]), nested(xs, cotangents)], [expected[0], expected])


def test_a_hessian_product_through_a_backward_that_takes_its_cotangents_address(mode):
    f, x = mode.wrap(lambda x: torch.channel_shuffle(x, 2)), normal(0, 1, 4, 2)
    shuffle = lambda x: x.reshape(1, 2, 2, 2).swapaxes(1, 2).reshape(x.shape)

    def product(f):
        gradient = jax.grad(lambda y: (f(y) ** 3 * x).sum())
        return lambda y: jax.jvp(gradient, [y], [x])[1]

    mode.assert_matches(product(f), product(shuffle), x)
