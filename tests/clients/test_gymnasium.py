"""An environment keeps its state behind several wrappers, and draws from its own generator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from torch2jax import torch2jax

gymnasium = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.clients

OBSERVATION = jax.ShapeDtypeStruct((4,), jnp.float32)


def cart_pole():
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)

    def step(action):
        observation, _, has_fallen, *_ = env.step(int(action))
        return torch.as_tensor(env.reset()[0] if has_fallen else observation, device=action.device)

    return step


def test_a_scan_over_episodes_gives_what_a_loop_gives():
    step, plain = torch2jax(cart_pole(), stateful=True, output_shapes=OBSERVATION), cart_pole()
    rollout = jax.jit(lambda actions: jax.lax.map(step, actions))
    actions = np.arange(40) % 3 % 2
    for _ in range(3):
        np.testing.assert_array_equal(rollout(actions), [*map(plain, torch.tensor(actions))])


@pytest.mark.parametrize("options", [{}, {"output_shapes": OBSERVATION}])
def test_it_is_refused_without_the_option(options):
    with pytest.raises(RuntimeError, match=r"keeps state in env\..*stateful=True"):
        jax.block_until_ready(jax.jit(torch2jax(cart_pole(), **options))(1))
