"""Work in which a call's fixed cost shows: a torch loss or a small module inside a `fori_loop`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from timing import OURS, TORCH, Work
from torch import nn
from workloads import DEVICE, bridges, jitted, loss, normal

from torch2jax import tree_j2t, wrap_module

_smooth_l1 = nn.functional.smooth_l1_loss
_ROLLOUT_STEPS = 50


def descent(size: int = 1000, steps: int = 100) -> Work:
    """Gradient descent on a torch loss. The update is JAX's, and the time is that of one step."""
    start, target = normal(size), normal(size, seed=1)

    def descend(objective: Any) -> Any:
        def step(target: jax.Array, carry: Any) -> Any:
            value, slope = jax.value_and_grad(objective)(carry[0], target)
            return carry[0] - slope, value

        return lambda x, target: jax.lax.fori_loop(0, steps, lambda _, c: step(target, c), (x, 0.0))

    tensors = tree_j2t((start, target))

    def plain() -> Any:
        x, goal = tensors
        for _ in range(steps):
            leaf = x.detach().requires_grad_()
            value = _smooth_l1(leaf, goal)
            x = x - torch.autograd.grad(value, leaf)[0]
        return x, value

    functions = bridges(_smooth_l1, start, target)
    return Work({**jitted(functions, descend, start, target), TORCH: plain}, steps)


def _dynamics() -> tuple[nn.Module, jax.Array]:
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    return nn.Sequential(*layers).to(DEVICE), normal(8, 4)


def _in_jax(step: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, _ROLLOUT_STEPS, lambda _, x: step(x), x)


def _in_torch(net: nn.Module, x: torch.Tensor) -> torch.Tensor:
    for _ in range(_ROLLOUT_STEPS):
        x = net(x)
    return x


def _with_weights(net: nn.Module, x: jax.Array) -> tuple[dict[str, Any], Any]:
    """Each bridge's function of the weights and `x`, and the weights."""
    apply, params, state = wrap_module(net)
    functions = bridges(lambda params, x: torch.func.functional_call(net, params, x), params, x)
    functions[OURS] = lambda params, x: apply(params, state, x)[0]
    return functions, params


def _rolled_out(f: Any) -> Any:
    return lambda params, x: _in_jax(functools.partial(f, params), x)


def rollout(frozen: bool) -> Work:
    net, x = _dynamics()
    if frozen:
        functions = bridges(net, x)
        rolled = jitted(functions, lambda f: functools.partial(_in_jax, f), x)
    else:
        functions, params = _with_weights(net, x)
        rolled = jitted(functions, _rolled_out, params, x)
    plain = functools.partial(torch.no_grad()(_in_torch), net, tree_j2t(x))
    return Work({**rolled, TORCH: plain}, _ROLLOUT_STEPS)


def rollout_gradient() -> Work:
    net, x = _dynamics()
    functions, params = _with_weights(net, x)

    def gradient(f: Any) -> Any:
        return jax.grad(lambda params, x: loss(_rolled_out(f)(params, x)))

    weights, tensor = dict(net.named_parameters()), tree_j2t(x)

    def plain() -> Any:
        slopes = torch.autograd.grad(loss(_in_torch(net, tensor)), [*weights.values()])
        return dict(zip(weights, slopes, strict=True))

    return Work({**jitted(functions, gradient, params, x), TORCH: plain}, _ROLLOUT_STEPS)
