"""The layers and containers that users may have stored, and the code that wrote them.

`stored/v2/` comes from commit b8f56c3, and `stored/v3/` from c1a7866. With that commit installed,
run this in this folder:

    python -c "import stored_layers as s; s.write(s.V2)"
"""

import pickle

import jax
import jax.numpy as jnp
import torch
from stored_cases import FOLDER, Net, X, cases

from torch2jax import register_container, torch2jax, wrap_module

V2, V3 = FOLDER / "v2", FOLDER / "v3"


@register_container
class Average:
    def __init__(self):
        self.parts, self.count, self.name = {"total": [torch.zeros(())]}, 0, "mine"


@torch2jax
def update(average, x):
    average.parts["total"][0] += x
    average.count += 1
    return average, average.parts["total"][0] / average.count


def flax_layer():
    from flax import nnx

    from torch2jax.nnx import TorchModule

    return TorchModule(Net(), rngs=nnx.Rngs(0), vmap_method="sequential")


def equinox_layer():
    import equinox as eqx

    from torch2jax.equinox import TorchModule

    return eqx.nn.make_with_state(TorchModule)(Net(), chunk_size=2)


def write(folder):
    import equinox as eqx
    import orbax.checkpoint as ocp
    from flax import nnx

    from torch2jax.equinox import TorchModule

    folder.mkdir()
    wrappers = cases() | {"eval": wrap_module(Net())[0].eval}
    (folder / "wrappers.pkl").write_bytes(pickle.dumps(wrappers))
    average = update(update(Average(), jnp.array(1.0))[0], jnp.array(3.0))[0]
    (folder / "container.pkl").write_bytes(pickle.dumps(average))
    (folder / "container_structure.pkl").write_bytes(pickle.dumps(jax.tree.flatten(average)))

    layer = flax_layer()
    layer(X)
    (folder / "flax.pkl").write_bytes(pickle.dumps(layer))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / "flax", nnx.state(layer))

    layer, state = equinox_layer()
    state = layer(X, state)[1]
    eqx.tree_serialise_leaves(folder / "layer.eqx", (layer, state))
    (folder / "equinox.pkl").write_bytes(pickle.dumps((layer, state, TorchModule(Net().eval()))))
