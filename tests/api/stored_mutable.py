"""What `mutable=` carries, and the code that wrote the `mutable*` files in `stored/v3/`.

They come from commit c1a7866. With that commit installed, run this in this folder:

    python -c "import stored_mutable; stored_mutable.write()"
"""

import pickle

import jax
import numpy as np
import torch
from stored_cases import X
from stored_layers import V3
from torch import nn

from torch2jax import wrap_module

NAMES = ("total", "rate", "steps", "is_odd", "hidden", "gain")


def halve(gradient):
    return gradient / 2


class Keeper(nn.Module):
    """Carries a tensor, three kinds of number, a pair, a buffer, and a parameter that it clamps."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(9.0).sin().view(3, 3))
        self.weight.register_hook(halve)
        self.gain = nn.Parameter(torch.tensor([0.5, 2.0, -3.0]))
        self.offset = nn.Parameter(torch.tensor([0.1, 0.2, 0.3]), requires_grad=False)
        self.register_buffer("seen", torch.zeros(()))
        self.total, self.hidden = torch.zeros(3), (torch.zeros(3), torch.ones(3))
        self.rate, self.steps, self.is_odd = 1.0, 0, False

    def forward(self, x):
        with torch.no_grad():
            self.gain.clamp_(-1, 1)
        self.rate, self.steps, self.is_odd = self.rate / 2, self.steps + 1, not self.is_odd
        self.seen += len(x)
        y = x @ self.weight * self.gain + self.offset + self.total + self.hidden[0] * self.hidden[1]
        self.total = self.total + self.rate * x.mean(0)
        self.hidden = self.hidden[1], self.hidden[0] + x[0]
        return y / self.steps * (-1 if self.is_odd else 1)


def flax_layer():
    from flax import nnx

    from torch2jax.nnx import TorchModule

    return TorchModule(Keeper(), rngs=nnx.Rngs(0), mutable=NAMES)


def equinox_layer():
    import equinox as eqx

    from torch2jax.equinox import TorchModule

    return eqx.nn.make_with_state(TorchModule)(Keeper(), mutable=NAMES)


def write():
    """Each is stored after one call on `X`."""
    import equinox as eqx
    import orbax.checkpoint as ocp
    from flax import nnx

    wrapped = {}
    for name, options in {"plain": {}, "frozen in torch": {"frozen_in_torch": True}}.items():
        apply, params, state = wrap_module(Keeper(), mutable=NAMES, **options)
        wrapped[name] = apply, *jax.device_get((params, apply(params, state, X)[1]))
    (V3 / "mutable.pkl").write_bytes(pickle.dumps(wrapped))
    np.savez(V3 / "mutable_params.npz", **wrapped["plain"][1])
    np.savez(V3 / "mutable_state.npz", **wrapped["plain"][2])

    layer = flax_layer()
    layer(X)
    (V3 / "mutable_flax.pkl").write_bytes(pickle.dumps(layer))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(V3.resolve() / "mutable_flax", nnx.state(layer))

    layer, state = equinox_layer()
    state = layer(X, state)[1]
    eqx.tree_serialise_leaves(V3 / "mutable.eqx", (layer, state))
    (V3 / "mutable_equinox.pkl").write_bytes(pickle.dumps((layer, state)))
