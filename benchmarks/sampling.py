"""Two loops that sample: a policy's actions with a key for each row, and a decoder's tokens."""

import ctypes
import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from timing import OURS, TORCH, Row, Work
from whole_process import _peak_during
from workloads import DEVICE, normal

from torch2jax import torch2jax, tree_t2j

ONE_KEY = "one key"
_CACHE_LENGTH = 4096  # With GPT-2's sizes, 288 MiB.

Carry = tuple[Any, Any]  # The last token, and the cache.


def actions(rows: int = 4096, choices: int = 6) -> Work:
    act = torch2jax(lambda logits: torch.distributions.Categorical(logits=logits).sample())

    def step(logits: jax.Array, key: jax.Array) -> jax.Array:
        return act(logits, rng=key)

    logits, key = normal(rows, choices), jax.random.key(0)
    on_torch = torch.randn(rows, choices, device=DEVICE)
    contenders = {
        OURS: functools.partial(jax.jit(jax.vmap(step)), logits, jax.random.split(key, rows)),
        ONE_KEY: functools.partial(jax.jit(step), logits, key),
        TORCH: lambda: torch.distributions.Categorical(logits=on_torch).sample(),
    }
    return Work(contenders, compared=False)


def decoding(tokens: int = 4) -> Work:
    """Each run goes on from the last one's cache, which JAX's side donates.

    A step reads the whole cache however full it is. It has room for 1,000 runs.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=_CACHE_LENGTH))
    net = net.eval().to(DEVICE)
    model = torch2jax(net)

    def next_token(forward: Callable[..., Any], carry: Carry) -> Carry:
        output = forward(carry[0], cache=carry[1])
        return output.logits[:, -1:].argmax(-1), output.cache

    @torch.no_grad()
    def prompt() -> Carry:
        cache = transformers.StaticCache(net.config, max_cache_len=_CACHE_LENGTH)
        return next_token(net, (torch.tensor([[5, 9, 2]], device=DEVICE), cache))

    @functools.partial(jax.jit, donate_argnums=0)
    def scan(carry: Carry) -> Carry:
        return jax.lax.scan(lambda c, _: (next_token(model, c), None), carry, length=tokens)[0]

    carries = {}

    def ours() -> jax.Array:
        carries[OURS] = scan(carries.get(OURS) or tree_t2j(prompt()))
        return jnp.copy(carries[OURS][0])

    @torch.no_grad()
    def plain() -> torch.Tensor:
        for _ in range(tokens):
            carries[TORCH] = next_token(net, carries.get(TORCH) or prompt())
        return carries[TORCH][0]

    return Work({OURS: ours, TORCH: plain}, tokens)


def peak_of_decoding() -> Row:
    used, plain = (
        int(subprocess.check_output([sys.executable, __file__, which], text=True).split()[-1])
        for which in (OURS, TORCH)
    )
    samples = {OURS: [used], TORCH: [plain], "allowed": [plain + 30 * 2**20]}
    return Row("Peak memory, decoding", samples, "allowed", 1.0, "B")


if __name__ == "__main__":
    # With a fixed threshold, glibc returns each freed tensor, so the peak is what is in use.
    ctypes.CDLL(None).mallopt(-3, 1 << 17)
    print(_peak_during(decoding().contenders[sys.argv[1]]))
