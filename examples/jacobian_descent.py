"""Jacobian descent: jacrev of three losses, aggregated by TorchJD's UPGrad and applied by optax."""

import argparse

import jax
import jax.numpy as jnp
import optax
import torch
from jax.flatten_util import ravel_pytree
from torch import nn
from torchjd.aggregation import UPGrad

from torch2jax import load_into, torch2jax, wrap_module

Arrays = dict[str, jax.Array]

LEARNING_RATE = 0.05
PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": None}


def network() -> nn.Module:
    """A BatchNorm trunk that three tasks share, with one output for each."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 3))


def dataset() -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(0), (128, 4))
    return x, jnp.stack([x[:, 0] * x[:, 1], 2 * jnp.sin(x[:, 2]), jnp.abs(x[:, 3]) - x[:, 2]], 1)


def train(net: nn.Module, steps: int, autocast: torch.dtype | None) -> None:
    # torch.vmap cannot batch BatchNorm's backward in mixed precision, so the three rows loop.
    apply, params, state = wrap_module(net, autocast=autocast, vmap_method="sequential")
    aggregate = torch2jax(UPGrad())  # It solves quadratic programs in NumPy, which is no obstacle.
    optimizer = optax.sgd(LEARNING_RATE)
    x, y = dataset()

    def losses_of(params: Arrays, state: Arrays) -> tuple[jax.Array, tuple[jax.Array, Arrays]]:
        predictions, state = apply(params, state, x)
        losses = jnp.mean((predictions - y) ** 2, 0)
        return losses, (losses, state)

    @jax.jit
    def step(
        params: Arrays, state: Arrays, opt_state: optax.OptState
    ) -> tuple[Arrays, Arrays, optax.OptState, jax.Array]:
        # One forward serves all three rows, and the BatchNorm statistics advance once.
        jacobian, (losses, state) = jax.jacrev(losses_of, has_aux=True)(params, state)
        matrix = jax.vmap(lambda row: ravel_pytree(row)[0])(jacobian)
        direction = ravel_pytree(params)[1](aggregate(matrix))
        updates, opt_state = optimizer.update(direction, opt_state)
        return optax.apply_updates(params, updates), state, opt_state, losses

    opt_state = optimizer.init(params)
    for n in range(1, steps + 1):
        params, state, opt_state, losses = step(params, state, opt_state)
        if n in (1, steps) or n % 50 == 0:
            print(f"step {n:3}  losses", *(f"{loss:.4f}" for loss in losses))
    load_into(net, params, state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--precision", choices=PRECISIONS, default="bfloat16")
    args = parser.parse_args()
    train(network(), args.steps, PRECISIONS[args.precision])
