"""DP-SGD on a torch model with dropout: each example's gradient is clipped, and the sum noised.

This shows the mechanism. It does no privacy accounting, and takes batches of a fixed size.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn

from torch2jax import wrap_module

Arrays = dict[str, jax.Array]


def rings(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Points in the plane, labelled by whether they lie outside a circle that holds half."""
    points = jax.random.normal(key, (count, 2))
    return points, (jnp.sum(points**2, 1) > 2 * jnp.log(2)).astype(jnp.int32)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--clip", type=float, default=1.0, help="the most norm of one gradient")
    parser.add_argument("--noise", type=float, default=1.0, help="as a multiple of the clip")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    apply, params, state = wrap_module(net)
    optimizer = optax.contrib.dpsgd(0.1, args.clip, args.noise, 0, momentum=0.9)

    def loss_of(params: Arrays, point: jax.Array, label: jax.Array, key: jax.Array) -> jax.Array:
        logits, _ = apply(params, state, point, rng=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    @jax.jit
    def step(
        params: Arrays, opt_state: optax.OptState, key: jax.Array
    ) -> tuple[Arrays, optax.OptState, jax.Array]:
        data_key, dropout_key = jax.random.split(key)
        # A key for each example gives each its own mask. Torch still runs the batch in one call.
        keys = jax.random.split(dropout_key, args.batch)
        per_example = jax.vmap(jax.value_and_grad(loss_of), (None, 0, 0, 0))
        losses, grads = per_example(params, *rings(data_key, args.batch), keys)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, losses.mean()

    opt_state = optimizer.init(params)
    for n, key in enumerate(jax.random.split(jax.random.key(0), args.steps), 1):
        params, opt_state, loss = step(params, opt_state, key)
        if n == 1 or n % 50 == 0:
            print(f"step {n:3}  loss {loss:.4f}", flush=True)

    points, labels = rings(jax.random.key(1), 2000)
    logits, _ = apply.eval(params, state, points)
    print(f"accuracy on unseen points: {jnp.mean(logits.argmax(1) == labels):.3f}")


if __name__ == "__main__":
    main()
