"""Draws on a GPU, whose one generator all rows and all kinds of operator share."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from seeds import seeder
from support import Counted, assert_close

from torch2jax import FallbackWarning, torch2jax
from torch2jax._torch import randomness
from torch2jax._torch.user_generators import UserGenerators

KEYS = jax.random.split(jax.random.key(0), 3)
ONES = jnp.ones(16)


def in_plain_torch(gpu, function, key):
    seeder(key)()
    with gpu.cuda.on_new_stream():
        return function(torch.ones(16)).cpu()


DRAWS = {
    "a fused kernel, then a factory": lambda x: F.dropout(x, 0.5) * torch.rand(16),
    "as many numbers as the values ask for": lambda x: x * torch.poisson(9 * x) * torch.rand(16),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_row_has_plain_torchs_draw_in_one_call(gpu, name):
    counted = Counted(DRAWS[name])
    f = lambda x, key, wrapped=torch2jax(counted): wrapped(x, rng=key)
    expected = torch.stack([in_plain_torch(gpu, DRAWS[name], key) for key in KEYS])
    before, step = gpu.cuda.generator.get_state(), jax.jit(jax.vmap(f, (None, 0)))
    assert_close([step(ONES, KEYS) for _ in range(3)], [expected] * 3)
    assert counted.calls_in(lambda: step(ONES, KEYS)) == 1
    assert gpu.cuda.generator.get_state() == before


def test_rows_without_a_key_draw_in_turn_from_the_gpus_generator(gpu):
    step = jax.jit(jax.vmap(torch2jax(lambda x: F.dropout(x, 0.5) + torch.rand_like(x))))
    rows = np.concatenate([step(jnp.ones((3, 16))) for _ in range(3)])
    assert len(np.unique(rows, axis=0)) == 9 and gpu.cuda.generator.get_offset() != 0


def test_a_shared_key_parts_into_rows_where_values_decide_how_much_is_drawn(gpu):
    function, xs = DRAWS["as many numbers as the values ask for"], jnp.stack([ONES, 3 * ONES])
    rows = [in_plain_torch(gpu, lambda x, n=n: function(n * x), KEYS[0]) for n in (1, 3)]
    step = jax.jit(jax.vmap(lambda x, f=torch2jax(function): f(x, rng=KEYS[0])))
    assert_close([step(xs) for _ in range(3)], [torch.stack(rows)] * 3)


def reseeds(x):
    first = torch.rand(16)
    torch.manual_seed(3)
    return x * first + torch.rand(16)


def forks(x):
    with torch.random.fork_rng():
        first = torch.rand(16)
    return x * first + torch.rand(16)


@pytest.mark.parametrize("function", [reseeds, forks])
def test_rows_loop_if_the_function_sets_the_gpus_generator(gpu, function):
    expected = torch.stack([in_plain_torch(gpu, function, key) for key in KEYS])
    step = jax.jit(jax.vmap(lambda key, f=torch2jax(function): f(ONES, rng=key)))
    with pytest.warns(FallbackWarning, match="loops over its rows"):
        assert_close([step(KEYS) for _ in range(3)], [expected] * 3)


def test_a_captured_generator_of_the_gpu_gives_way_to_the_key(gpu, monkeypatch):
    class OnTheGpu:
        device = torch.device("cuda")

    def draw(x):
        chosen.append(randomness.current().generator_for(OnTheGpu()))
        return x

    chosen = []
    monkeypatch.setattr(UserGenerators, "was_seeded_in_call", lambda *_: False)
    torch2jax(draw)(ONES, rng=KEYS[0]).block_until_ready()
    assert set(chosen) == {None}


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.random()])
def test_a_draw_on_the_host_that_tracing_did_not_see_reads_the_key(draw):
    late = jax.jit(torch2jax(lambda x: x * draw() if x[0] > 1 else x))
    always = torch2jax(lambda x: x * draw())
    assert_close(late(ONES, rng=KEYS[0]), ONES)
    for key in KEYS:
        assert_close(late(2 * ONES, rng=key), always(2 * ONES, rng=key), 0)
    assert len({always(ONES, rng=key)[0].item() for key in KEYS}) == 3
