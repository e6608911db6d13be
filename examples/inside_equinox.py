"""A torch LSTM and BatchNorm as layers of an Equinox model that learns to sum a sequence."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from torch import nn

from torch2jax.equinox import TorchModule

State = eqx.nn.State


class Model(eqx.Module):
    embed: eqx.nn.Linear
    lstm: TorchModule
    head: TorchModule

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Linear("scalar", 8, key=keys[0])
        self.lstm = TorchModule(lambda: nn.LSTM(8, 32, batch_first=True), key=keys[1])
        self.head = TorchModule(
            lambda: nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 1)),
            key=keys[2],
        )

    def __call__(
        self, sequences: jax.Array, state: State, key: jax.Array | None = None
    ) -> tuple[jax.Array, State]:
        # Equinox's own layers take one example, and torch's take the whole batch.
        outputs, _ = self.lstm(jax.vmap(jax.vmap(self.embed))(sequences))
        sums, state = self.head(outputs[:, -1], state, key=key)
        return sums[:, 0], state


def loss_of(
    model: Model, state: State, x: jax.Array, key: jax.Array | None = None
) -> tuple[jax.Array, State]:
    sums, state = model(x, state, key)
    return jnp.mean((sums - x.sum(1)) ** 2), state


def train(steps: int) -> tuple[Model, State]:
    model, state = eqx.nn.make_with_state(Model)(jax.random.key(0))
    optimizer = optax.adam(1e-2)
    opt_state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    x, unseen = jax.random.normal(jax.random.key(1), (2, 256, 6))

    @eqx.filter_jit
    def step(
        model: Model, state: State, opt_state: optax.OptState, key: jax.Array
    ) -> tuple[Model, State, optax.OptState, jax.Array]:
        gradient = eqx.filter_value_and_grad(loss_of, has_aux=True)
        (loss, state), grads = gradient(model, state, x, key)
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(model, updates), state, opt_state, loss

    for n, key in enumerate(jax.random.split(jax.random.key(2), steps), 1):
        model, state, opt_state, loss = step(model, state, opt_state, key)
        if n in (1, steps) or n % 50 == 0:
            print(f"step {n:3}  loss {loss:.4f}")

    model = eqx.nn.inference_mode(model)
    loss, state = loss_of(model, state, unseen)
    print(f"loss on unseen data {loss:.4f}")
    return model, state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    train(parser.parse_args().steps)
