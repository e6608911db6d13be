"""A torch module, with BatchNorm and dropout, as one layer of a Flax NNX model."""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from torch import nn

from torch2jax.nnx import TorchModule


def block() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1))


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(2, 32, rngs=rngs)
        self.middle = TorchModule(block, rngs=rngs)
        self.last = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.last(self.middle(nnx.gelu(self.first(x))))[:, 0]


def loss_of(model: Model, x: jax.Array) -> jax.Array:
    return jnp.mean((model(x) - x[:, 0] * x[:, 1]) ** 2)


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(loss_of)(model, x)
    optimizer.update(model, grads)
    return loss


def train(steps: int) -> Model:
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    x, unseen = jax.random.normal(jax.random.key(1), (2, 256, 2))
    for n in range(1, steps + 1):
        loss = step(model, optimizer, x)
        if n in (1, steps) or n % 50 == 0:
            print(f"step {n:3}  loss {loss:.4f}")

    model.eval()  # Dropout is now off, and BatchNorm uses its running statistics.
    print(f"loss on unseen data {loss_of(model, unseen):.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    train(parser.parse_args().steps)
