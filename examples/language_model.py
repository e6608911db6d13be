"""Fine-tune a pretrained language model inside a Flax model, then generate with its cache."""

import argparse

import jax
import jax.numpy as jnp
import optax
import torch
from flax import nnx
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, StaticCache

from torch2jax import j2t, tree_t2j
from torch2jax.nnx import TorchModule

MODEL = "distilbert/distilgpt2"
PROMPT = "The lighthouse keeper"
TEXT = f"{PROMPT} counts seven green ships, and writes their names in a book of tides."


class Writer(nnx.Module):
    """A torch language model, with a Flax parameter that is added to its logits."""

    def __init__(self, net: torch.nn.Module, rngs: nnx.Rngs) -> None:
        self.body = TorchModule(net, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(net.config.vocab_size))

    def __call__(self, tokens: jax.Array, cache: Cache | None = None) -> tuple[jax.Array, Cache]:
        output = self.body(tokens, cache=cache)
        return output.logits + self.bias[...], output.cache


@nnx.jit(donate_argnums=(0, 1))
def step(model: Writer, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss_of(model: Writer) -> jax.Array:
        logits, _ = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


@nnx.jit(static_argnames="count")
def generate(model: Writer, prompt: jax.Array, cache: Cache, count: int) -> jax.Array:
    """Greedy decoding, as one compiled loop whose carry is the cache."""

    def advance(carry: tuple[jax.Array, Cache], _: None) -> tuple[object, jax.Array]:
        logits, cache = model(*carry)
        token = logits[:, -1].argmax(-1)
        return (token[:, None], cache), token

    carry, first = advance((prompt, cache), None)
    _, rest = jax.lax.scan(advance, carry, length=count - 1)
    return jnp.vstack([first, rest]).T


def generate_in_torch(model: Writer, prompt: jax.Array, count: int) -> torch.Tensor:
    """The same, by plain torch with the trained weights and no cache."""
    net, bias, tokens = model.body.to_torch(), j2t(model.bias[...]), j2t(prompt).long()
    net.to(tokens.device)
    with torch.no_grad():
        for _ in range(count):
            token = (net(tokens).logits[:, -1] + bias).argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, token], 1)
    return tokens[:, -count:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a model of the GPT-2 family")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    net = AutoModelForCausalLM.from_pretrained(args.model)
    net.requires_grad_(False).transformer.h[-2:].requires_grad_()  # Train the last two blocks.
    tokens, prompt = (jnp.array([tokenizer.encode(text)]) for text in (TEXT, PROMPT))

    model = Writer(net, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(5e-4), wrt=nnx.Param)
    model.train()  # Dropout is on, and draws from the model's own `rngs`.
    for n in range(1, args.steps + 1):
        print(f"step {n:3}  loss {step(model, optimizer, tokens):.4f}", flush=True)

    model.eval()
    count = tokens.size - prompt.size
    cache = tree_t2j(StaticCache(net.config, max_cache_len=tokens.size))
    written = generate(model, prompt, cache, count)[0].tolist()
    print(PROMPT + tokenizer.decode(written))
    if written != generate_in_torch(model, prompt, count)[0].tolist():
        raise SystemExit("Plain torch chooses other tokens.")
    print("Plain torch chooses the same tokens.")


if __name__ == "__main__":
    main()
