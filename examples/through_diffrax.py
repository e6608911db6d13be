"""A torch network learns to throw at a target, through a diffrax solve of the ball's flight."""

import argparse

import diffrax
import jax
import jax.numpy as jnp
import torch
from torch import nn

from torch2jax import jax2torch

GRAVITY, DRAG, SECONDS = 9.81, 0.1, 1.0


def motion(time: float, state: tuple[jax.Array, jax.Array], _: None) -> tuple[jax.Array, jax.Array]:
    _, velocity = state
    return velocity, jnp.array([0, -GRAVITY]) - DRAG * jnp.linalg.norm(velocity) * velocity


@jax2torch
@jax.vmap
def position_after_flight(velocity: jax.Array) -> jax.Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(motion),
        diffrax.Tsit5(),
        t0=0,
        t1=SECONDS,
        dt0=0.1,
        y0=(jnp.zeros(2), velocity),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
        max_steps=64,
    )
    positions, _ = solution.ys
    return positions[-1]


def train(steps: int) -> nn.Module:
    """The network gives the velocity with which to throw. Nothing tells it the right one."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(net.parameters(), 3e-2)
    for step in range(1, steps + 1):
        targets = 3 * torch.rand(64, 2)
        loss = nn.functional.mse_loss(position_after_flight(net(targets)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")
    return net


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    train(parser.parse_args().steps)
