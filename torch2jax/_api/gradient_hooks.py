"""The hooks that `register_hook` put on a parameter, for the array that stands for it."""

from collections.abc import Callable, Sequence

import jax
import torch

from torch2jax._api.function import torch2jax


def hooked(
    name: str, hooks: Sequence[Callable[..., object]], lock: object
) -> Callable[[jax.Array], jax.Array]:
    """The identity, with a derivative that passes through the hooks.

    It is a call of its own so that JAX first sums the gradient over the rows, chunks and shards
    that share the weight. The hooks then see that sum once, as they do in torch.
    """

    def through_hooks(weight: torch.Tensor) -> torch.Tensor:
        weight = weight.clone()
        for hook in hooks if weight.requires_grad else ():
            weight.register_hook(hook)
        return weight

    through_hooks.__name__ = name
    # Under `torch.vmap` no tensor seems to require grad. A hook may write to its gradient or keep
    # it, so it gets a plain copy.
    wrapped = torch2jax(
        through_hooks, vmap_method="sequential", use_torch_vjp=False, copy_inputs=True, lock=lock
    )

    @jax.custom_jvp
    def identity(weight: jax.Array) -> jax.Array:
        return weight

    @identity.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        tangent = jax.jvp(wrapped, jax.lax.stop_gradient(primals), tangents)[1]
        return identity(*primals), tangent

    return identity
