"""What users may have stored, and the code that writes the files in `stored/`.

The committed pickles come from commit e907d7b. With that commit installed, run this in this folder.
It loads by a relative path because cloudpickle stores the path.

    from importlib.machinery import SourceFileLoader
    SourceFileLoader("stored_cases", "stored_cases.py").load_module().write()

`draws.npz` comes from `write_draws()` in version 0.3.0. A key's draws must not change again.
"""

import dataclasses
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import torch2jax as bridge
from torch2jax import torch2jax, wrap_module

FOLDER = pathlib.Path(__file__).with_name("stored")
X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3)
SPD = np.array([[2, -1], [-1, 2]], np.float32)
OPTIONS = {
    "output_shapes": jax.ShapeDtypeStruct((4, 3), np.float32),
    "use_torch_vjp": False,
    "vmap_method": "sequential",
    "chunk_size": 2,
    "autocast": torch.bfloat16,
    "copy_inputs": True,
    "lock": False,
    "out_specs": jax.sharding.PartitionSpec("rows"),
    "nondiff_argnums": (0,),
    "nondiff_mask": (True,),
}
FUNCTIONS = ["torch2jax", "wrap_module", "load_into", "check", "set_tape_limit", "t2j", "j2t"]
FUNCTIONS += ["tree_t2j", "tree_j2t", "dtype_t2j", "compile_and_import_module", "FallbackWarning"]


def cube(x, scale=2.0):
    """The scaled cube."""
    return scale * x**3


def widths(index, nested, *rest, wide):
    tensors = (index, nested["a"][1], rest[0], wide)
    return torch.tensor([tensor.itemsize for tensor in tensors])


def factor(matrix):
    return torch.tensor(np.linalg.cholesky(matrix.detach().cpu().numpy()))


@torch2jax
def decorated(x):
    return 3 * x


class Owner:
    """Holds a wrapper of its own method."""

    def __init__(self):
        self.scale, self.wrapped = 5, torch2jax(self.scaled)

    def scaled(self, x):
        return self.scale * x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.last.weight, self.slope = self.first.weight, 0.2
        self.first.bias.requires_grad_(False)
        with torch.no_grad():
            for seed, weight in enumerate(self.parameters()):
                weight.copy_(torch.arange(weight.numel()).add(seed).sin().view_as(weight))

    def encode(self, x):
        return nn.functional.leaky_relu(self.first(x), self.slope)

    def forward(self, x):
        return self.last(self.norm(self.encode(x)))


@dataclasses.dataclass
class Moments:
    mean: torch.Tensor
    var: torch.Tensor


def cases():
    net, trained = Net(), Net()
    apply, params, state = wrap_module(trained)
    nested = {"a": [torch.ones(1), jax.ShapeDtypeStruct((1,), np.float64)]}
    index, wide = torch.ones(1, dtype=torch.int32), np.ones(1)
    found = {
        "function": torch2jax(cube),
        "builtin": torch2jax(torch.sin),
        "decorated": decorated,
        "owner": Owner(),
        "owned": Owner().wrapped,
        "typed examples": torch2jax(widths, index, nested, index, example_kw={"wide": wide}),
        "valued example": torch2jax(factor, torch.tensor(SPD)),
        "options": {name: torch2jax(cube, **{name: value}) for name, value in OPTIONS.items()},
        "frozen": (net, torch2jax(net), torch2jax(net.encode)),
        "apply": (apply, jax.device_get(params), jax.device_get(state)),
        "encode": wrap_module(trained, torch.tensor(X), method="encode", autocast=torch.bfloat16)[
            0
        ],
        "record": jax.device_get(torch2jax(lambda x: Moments(x.mean(), x.var()))(X)),
        "named tuple": jax.device_get(torch2jax(lambda x: x.max(0))(X)),
        "functions": [getattr(bridge, name) for name in FUNCTIONS],
    }
    with jax.enable_x64(True):
        found["float64"] = wrap_module(Net().double())[0]
    found["function"].note = "mine"
    for used in (found["function"], found["frozen"][1], lambda x: apply(params, state, x)):
        jax.block_until_ready(used(X))
    # A frozen wrapper follows its module's slope. An `apply` follows none of this.
    net.slope = trained.slope = 9
    trained.eval().requires_grad_(False)
    return found


def local_cases():
    """What only cloudpickle can store."""
    scale = 4

    class Local(nn.Linear):
        def forward(self, x):
            return scale * super().forward(x)

    return {"closure": torch2jax(lambda x: scale * x), "local": wrap_module(Local(3, 1))[0]}


def draws():
    ones, keys = jnp.ones(24), jax.random.split(jax.random.key(7), 3)
    dropout = torch2jax(nn.functional.dropout)
    noise = torch2jax(
        lambda x: torch.stack([torch.randn_like(x), torch.rand(24), x.bernoulli(0.3)])
    )
    apply, params, state = wrap_module(nn.Dropout(0.3))
    return {
        "dropout": dropout(ones, rng=keys[0]),
        "old key": dropout(ones, rng=jax.random.PRNGKey(3)),
        "noise": jax.jit(noise)(ones, rng=keys[1]),
        "integers": torch2jax(lambda: torch.randperm(24) + torch.randint(9, (24,)))(rng=keys[2]),
        "rows": jax.vmap(lambda key: noise(ones, rng=key))(keys),
        "gradient": jax.grad(lambda x: apply(params, state, x, rng=keys[0])[0].sum())(ones),
    }


def write():
    import cloudpickle

    report = bridge.check(torch2jax(cube), X)
    (FOLDER / "pickle.pkl").write_bytes(pickle.dumps(cases() | {"report": report}))
    (FOLDER / "cloudpickle.pkl").write_bytes(cloudpickle.dumps(cases() | local_cases()))


def write_draws():
    np.savez(FOLDER / "draws.npz", **draws())
