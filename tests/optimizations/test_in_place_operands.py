"""A large operand that the function updates and returns stays in XLA's buffer."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, normal, tensor

from torch2jax import _settings, register_container, torch2jax, wrap_module

SHAPE = 512, 512  # 1 MiB.
needs_it = pytest.mark.needs_optimization("in_place_operands")


def append(cache, position, row):
    cache.index_copy_(0, position[None], row[None] + cache.sum(0))
    return cache


def steps(f, cache, count=4):
    rows = normal(1, count, SHAPE[1])
    for position in range(count):
        cache = f(cache, jnp.asarray(position), rows[position])
    return cache


def plain(function):
    def call(*args):
        tensors = [tensor(x).long() if x.dtype == np.int32 else tensor(x) for x in args]
        return function(*(x.clone() for x in tensors))

    return lambda *args: jax.tree.map(lambda y: jnp.asarray(y.numpy()), call(*args))


@needs_it
@pytest.mark.cpu_only("it compares addresses")
@pytest.mark.parametrize("rng", [None, jax.random.key(0)], ids=["no key", "key"])
def test_a_donated_carry_is_updated_where_it_lies(rng):
    seen = []
    f = torch2jax(lambda cache: seen.append(cache.data_ptr()) or cache.add_(1))
    loop = lambda cache: jax.lax.scan(lambda c, _: (f(c, rng=rng), None), cache, length=3)[0]
    step, cache = jax.jit(loop, donate_argnums=0), jnp.zeros(SHAPE)
    for _ in range(3):
        cache = jax.block_until_ready(step(cache))
    assert set(seen[-6:]) == {cache.unsafe_buffer_pointer()}
    assert_close(cache, np.full(SHAPE, 9.0), 0)


@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
def test_steps_equal_plain_torchs(donated):
    expected = steps(plain(append), normal(0, *SHAPE))
    assert_close(
        steps(jax.jit(torch2jax(append), donate_argnums=donated), normal(0, *SHAPE)), expected, 1e-4
    )


def test_an_array_that_was_not_donated_never_changes(jit):
    f, cache = torch2jax(lambda cache: cache.add_(1)), jnp.zeros(SHAPE)
    step = jit(lambda cache: (f(cache), f(cache) + cache))
    for _ in range(3):
        assert_close([step(cache), cache], [(np.ones(SHAPE),) * 2, np.zeros(SHAPE)], 0)


def test_one_array_given_twice_is_two_tensors():
    f = torch2jax(lambda a, b, c: (a.add_(1), b.add_(2), c + a))
    step = jax.jit(lambda x: f(x, x, x), donate_argnums=0)
    for _ in range(3):
        assert_close(step(jnp.zeros(SHAPE)), tuple(np.full(SHAPE, n) for n in (1.0, 2.0, 1.0)), 0)


ON_OTHER_DATA = {
    "swapped": lambda a, b: (b, a, a[0]),
    "transposed": lambda a, b: (a.T, b, a[1]),
    "new": lambda a, b: (2 * b, a + b, b[0]),
    "expanded": lambda a, b: (a[:1].expand(SHAPE), b, a[:, 2]),
}


@pytest.mark.parametrize("name", ON_OTHER_DATA)
def test_results_are_right_where_other_data_returns_other_tensors(name):
    def function(a, b, is_other):
        a.mul_(2)
        return ON_OTHER_DATA[name](a, b) if is_other else (a, b, b[0])

    step = jax.jit(torch2jax(function), donate_argnums=(0, 1))
    for is_other in (0, 0, 1, 1, 0):
        arguments = normal(0, *SHAPE), normal(1, *SHAPE), jnp.asarray(is_other)
        expected = plain(function)(*arguments)
        assert_close(step(*arguments), expected, 0)


def writes_to_another_operand(cache, other):
    return other.zero_().sum()


def seeds_a_generator(cache, other):
    return 0 * torch.rand((), generator=torch.Generator(cache.device).manual_seed(0))


@pytest.mark.parametrize("surprise", [writes_to_another_operand, seeds_a_generator])
def test_a_call_that_must_be_repeated_is_right_or_an_error_and_the_next_is_right(surprise):
    def function(cache, other, is_late):
        cache.add_(1)
        return cache, surprise(cache, other) if is_late else cache.new_zeros(())

    f = torch2jax(function)
    step = jax.jit(lambda *args: f(*args, rng=jax.random.key(0)), donate_argnums=0)
    other, errors = jnp.ones(SHAPE), 0
    for is_late in (0, 0, 1, 1, 1):
        try:
            found = jax.block_until_ready(step(jnp.zeros(SHAPE), other, is_late))
        except (RuntimeError, ValueError) as error:
            assert "in place" in str(error) and "copy_inputs=True" in str(error)
            errors += 1
        else:
            assert_close([found, other], [(np.ones(SHAPE), 0.0), np.ones(SHAPE)], 0)
    assert errors <= 1


def test_a_first_run_that_is_repeated_starts_from_the_operand():
    kept = torch.Generator(torch.empty(0).device)

    def function(cache, is_late):
        if is_late:
            torch.rand((), generator=kept.manual_seed(0))
        return cache.add_(1)

    f = torch2jax(function)
    step = jax.jit(lambda *args: f(*args, rng=jax.random.key(0)), donate_argnums=0)
    assert_close(step(jnp.zeros(SHAPE), 1), np.ones(SHAPE), 0)


def test_a_tensor_that_the_function_keeps_stays_as_it_was_left():
    kept = []

    def function(cache, keeps):
        if keeps:
            kept.append(cache)
        return cache.add_(1)

    step, cache = jax.jit(torch2jax(function), donate_argnums=0), jnp.zeros(SHAPE)
    for keeps in (0, 0, 1, 1, 0):
        cache = jax.block_until_ready(step(cache, keeps))
    assert [each.mean().item() for each in kept] == [3, 4] and cache.mean() == 5


def test_a_gradient_sees_the_operand_as_it_was():
    f = torch2jax(lambda x: x.mul_(x.clone()))
    step = jax.jit(jax.value_and_grad(jax.checkpoint(lambda x: f(x + 1).mean() * x.size)))
    x = normal(0, *SHAPE)
    assert_close([step(x)[1] for _ in range(3)], [2 * (x + 1)] * 3)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(SHAPE))

    def forward(self, x):
        return self.cache.add_(x).mean()


def test_a_modules_buffer_is_updated_in_place_too():
    apply, params, state = wrap_module(Memory())
    step = jax.jit(lambda state: apply(params, state, jnp.ones(())), donate_argnums=0)
    if "in_place_operands" not in _settings.DISABLED:
        assert "output_operand_aliases" in step.lower(state).as_text()
    for count in (1, 2, 3):
        mean, state = step(state)
        assert_close([mean, state["cache"]], [float(count), np.full(SHAPE, float(count))])


@register_container
class Cache:
    def __init__(self, layers):
        self.layers = layers


def test_a_container_is_freed_without_a_collection():
    given = []

    def function(cache):
        given.append(weakref.ref(cache.layers[0]))
        return cache.layers[0].sum()

    step = jax.jit(torch2jax(function))
    jax.block_until_ready(step(Cache([jnp.ones(3)])))
    gc.disable()
    try:
        jax.block_until_ready(step(Cache([jnp.ones(3)])))
        assert given[-1]() is None
    finally:
        gc.enable()
