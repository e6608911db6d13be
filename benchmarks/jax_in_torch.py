"""`jax2torch`, beside the recipe that people write by hand and beside JAX alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from timing import OURS, Work
from workloads import normal

from torch2jax import JaxModule, j2t, jax2torch

RECIPE, JAX = "the recipe", "JAX"


def by_hand(fn: Callable[[jax.Array], jax.Array]) -> Callable[[torch.Tensor], torch.Tensor]:
    """`jax.vjp` of the jitted function in `forward`, with DLPack both ways."""
    jitted = jax.jit(fn)

    class Recipe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            y, ctx.pull = jax.vjp(jitted, jax.dlpack.from_dlpack(x.detach().contiguous()))
            return torch.from_dlpack(y)

        @staticmethod
        def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
            return torch.from_dlpack(ctx.pull(jax.dlpack.from_dlpack(cotangent.contiguous()))[0])

    return Recipe.apply


def small_gradient() -> Work:
    x = j2t(normal(1000)).requires_grad_()

    def gradient(wrap: Callable[..., Any]) -> Callable[[], Any]:
        f = wrap(lambda x: jnp.sin(x).sum())
        return lambda: torch.autograd.grad(f(x), x)

    return Work({OURS: gradient(jax2torch), RECIPE: gradient(by_hand)})


def _loss(layers: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.mean(x**2)


def training_step(width: int = 1024, depth: int = 4, rows: int = 1024) -> Work:
    x = normal(rows, width)
    layers = [
        {"b": jnp.zeros(width), "w": normal(width, width, seed=seed) / width**0.5}
        for seed in range(1, depth + 1)
    ]
    module, batch = JaxModule(_loss, layers), j2t(x)
    weights, in_jax = list(module.parameters()), jax.jit(jax.value_and_grad(_loss))

    def ours() -> Any:
        value = module(batch)
        return value, torch.autograd.grad(value, weights)

    return Work({OURS: ours, JAX: lambda: jax.block_until_ready(in_jax(layers, x))})
