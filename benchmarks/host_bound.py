"""Deep, narrow models. Their steps cost what the host spends on them, as many do on a GPU."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import OURS, TORCH, Work
from torch import nn
from workloads import DEVICE, Hidden, normal, our_step, torch_step

Model = tuple[nn.Module, jax.Array]

_SIZES = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def _from_transformers(kind: str, **config: Any) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    options = {"add_pooling_layer": False} if kind == "bert" else {}
    config = transformers.AutoConfig.for_model(kind, **config)
    return Hidden(transformers.AutoModel.from_config(config, **options)).to(DEVICE)


def _tokens() -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(0, _SIZES["vocab_size"], (1, 8)))


def llama() -> Model:
    return _from_transformers("llama", num_hidden_layers=32, use_cache=False, **_SIZES), _tokens()


def bert() -> Model:
    return _from_transformers("bert", num_hidden_layers=12, **_SIZES).eval(), _tokens()


def resnet() -> Model:
    """ResNet-50 at a sixteenth of its width, in train mode."""
    net = _from_transformers("resnet", embedding_size=4, hidden_sizes=[16, 32, 64, 128])
    return net, normal(2, 3, 32, 32)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(32, 32)

    def forward(self, xs: torch.Tensor) -> torch.Tensor:
        hidden = None
        for x in xs:
            hidden = self.cell(x, hidden)
        return hidden


def recurrent() -> Model:
    """Many nodes and few weights."""
    return _Recurrent().to(DEVICE), normal(100, 4, 32)


def step(make: Callable[[], Model], beside_a_thread: bool = False) -> Work:
    if beside_a_thread:  # Every notebook has some.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    net, x = make()
    return Work({OURS: our_step(net, x), TORCH: torch_step(net, x)})
