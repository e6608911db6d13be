"""A NumPy or Python generator that the function captures, under vmap."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from torch2jax import torch2jax


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_each_row_gets_the_draw_that_a_loop_would_give_it(make):
    own, twin = make(0), make(0)
    f = torch2jax(lambda x: x * own.random(), stateful=True, output_shapes=jnp.ones(()))
    found = [np.asarray(jax.jit(jax.vmap(f))(jnp.ones(4))) for _ in range(3)]
    np.testing.assert_allclose(np.ravel(found), [twin.random() for _ in range(12)], rtol=1e-6)


FRESH = [np.random.default_rng, np.random.RandomState, random.Random, random.SystemRandom]
FRESH.append(lambda: random.Random(os.urandom(8)))


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("make", FRESH)
@pytest.mark.parametrize("declared", [False, True])
def test_rows_do_not_share_a_draw_from_fresh_entropy(make, declared):
    shapes = {"output_shapes": jnp.ones(())} if declared else {}
    f = torch2jax(lambda x: x * make().random(), **shapes)
    steps = [jax.vmap(f), jax.vmap(jax.value_and_grad(f))]
    steps += [] if declared else [jax.vmap(lambda _: f(jnp.ones(())))]
    for step in map(jax.jit, steps):
        found = np.array([jax.tree.leaves(step(jnp.ones(4))) for _ in range(3)])
        assert len(set(found[:, 0].ravel())) >= 11  # Two floats may meet by chance.
        np.testing.assert_array_equal(found[:, -1], found[:, 0])  # The gradient is the draw.


def spawning(parent):
    return lambda: np.random.default_rng(parent.spawn(1)[0]).random()


DRAWS = {
    "method": lambda: np.random.default_rng(0).random,
    "method in C": lambda: random.Random(0).random,
    "spawned": lambda: spawning(np.random.default_rng(0)),
    "spawned seed": lambda: spawning(np.random.SeedSequence(0)),
}


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("name", DRAWS)
def test_each_rows_gradient_is_that_of_its_own_draw(name):
    draw, twin = DRAWS[name](), DRAWS[name]()
    for shapes in (None, jnp.ones(())):
        with pytest.raises(RuntimeError, match="keeps state in"):
            jax.vmap(torch2jax(lambda x, draw=DRAWS[name](): x * draw(), output_shapes=shapes))(
                jnp.ones(4)
            )
    f = torch2jax(lambda x: x * draw(), stateful=True, output_shapes=jnp.ones(()))
    step = jax.jit(jax.vmap(jax.value_and_grad(f)))
    for _ in range(3):
        expected = [twin() for _ in range(4)]
        np.testing.assert_allclose(step(jnp.ones(4)), [expected] * 2, rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_generator_with_a_seed_makes_constants_in_one_call():
    f = torch2jax(lambda x: x * np.random.default_rng(0).random() * random.Random(0).random())
    expected = np.random.default_rng(0).random() * random.Random(0).random()
    for _ in range(3):
        np.testing.assert_allclose(jax.jit(jax.vmap(f))(jnp.ones(4)), expected, rtol=1e-6)
