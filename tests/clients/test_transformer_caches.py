"""Hugging Face models with their default outputs, against plain torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close

from torch2jax import torch2jax, tree_t2j, wrap_module

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")]

PROMPT = np.array([[5, 9, 2], [7, 3, 11]])
STEPS = 4
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SMALL, n_head=2, bos_token_id=0, eos_token_id=0),
    "llama": lambda: transformers.LlamaConfig(**SMALL, **HEADS),
    "sliding": lambda: transformers.MistralConfig(**SMALL, **HEADS, sliding_window=5),
}


def decoder(name):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()


def greedy(logits_of, tokens=PROMPT):
    """Each step's logits, by plain torch without a cache."""
    tokens, steps = torch.tensor(tokens), []
    for _ in range(STEPS):
        steps.append(logits_of(tokens)[:, -1])
        tokens = torch.cat([tokens, steps[-1].argmax(-1, keepdim=True)], 1)
    return torch.stack(steps)


@pytest.mark.parametrize("name", ["gpt2", "sliding"])
def test_the_cache_goes_in_again(name, jit):
    model = decoder(name)
    apply, params, state = wrap_module(model)
    step = jit(lambda params, tokens, cache: apply(params, state, tokens, past_key_values=cache)[0])
    tokens, cache, steps = PROMPT, None, []
    for _ in range(STEPS):
        before = jax.tree.map(np.array, cache)
        out = step(params, tokens, cache)
        assert jax.tree.all(jax.tree.map(np.array_equal, cache, before))
        assert out["past_key_values"] is out.past_key_values
        tokens, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
        steps.append(out.logits[:, -1])
    assert isinstance(cache, transformers.DynamicCache)
    assert_close(jnp.stack(steps), greedy(lambda tokens: model(tokens).logits), 1e-3)


@pytest.mark.parametrize("name", ["llama", "sliding"])
def test_a_static_cache_is_a_carry(name):
    model = decoder(name)
    f = torch2jax(model)

    def step(carry, _):
        out = f(carry[0], past_key_values=carry[1])
        return (out.logits[:, -1:].argmax(-1), out.past_key_values), out.logits[:, -1]

    @jax.jit
    def generate(prompt, cache):
        carry, first = step((prompt, cache), None)
        return jnp.concatenate([first[None], jax.lax.scan(step, carry, length=STEPS - 1)[1]])

    cache = tree_t2j(transformers.StaticCache(model.config, max_cache_len=8))
    for prompt in (PROMPT, PROMPT + 1):
        assert_close(generate(prompt, cache), greedy(lambda t: model(t).logits, prompt), 1e-3)


def test_the_callers_own_cache_stays_unchanged():
    model = decoder("gpt2")
    f, empty = torch2jax(model), transformers.DynamicCache()
    filled = model(torch.tensor(PROMPT[:, :2])).past_key_values
    expected = model(torch.tensor(PROMPT)).logits[:, -1]
    for _ in range(2):
        assert_close(f(PROMPT, past_key_values=empty).logits[:, -1], expected, 1e-3)
        assert_close(f(PROMPT[:, 2:], past_key_values=filled).logits[:, -1], expected, 1e-3)
    assert (empty.get_seq_length(), filled.get_seq_length()) == (0, 2)


def test_gradients_pass_through_the_cache():
    model = decoder("llama")
    apply, params, state = wrap_module(model)

    def loss(params):
        first = apply(params, state, PROMPT[:, :2], labels=PROMPT[:, :2])[0]
        second = apply(params, state, PROMPT[:, 2:], past_key_values=first.past_key_values)[0]
        return first.loss + second.logits.mean()

    tokens = torch.tensor(PROMPT)
    total = model(tokens[:, :2], labels=tokens[:, :2]).loss + model(tokens).logits[:, 2:].mean()
    total.backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    assert_close(jax.jit(jax.value_and_grad(loss))(params), (total, expected), 1e-3)


@pytest.mark.parametrize("static", [False, True])
def test_vmap_maps_over_the_cache(static):
    model = decoder("gpt2")
    f = torch2jax(model)
    fresh = transformers.StaticCache(model.config, max_cache_len=4) if static else None
    caches = jax.vmap(lambda row: f(row[None], past_key_values=fresh).past_key_values)(
        PROMPT[:, :2]
    )
    last = jax.vmap(lambda row, cache: f(row[None], past_key_values=cache).logits[0])
    assert_close(last(PROMPT[:, 2:], caches), model(torch.tensor(PROMPT)).logits[:, 2:], 1e-3)


def test_an_encoder_decoder_cache():
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config).eval()
    f, start = jax.jit(torch2jax(model)), np.zeros((2, 1), int)
    tokens, cache, steps = start, None, []
    for _ in range(STEPS):
        out = f(PROMPT, decoder_input_ids=tokens, past_key_values=cache)
        tokens, cache = out.logits.argmax(-1), out.past_key_values
        steps.append(out.logits[:, -1])
    logits_of = lambda tokens: model(torch.tensor(PROMPT), decoder_input_ids=tokens).logits
    assert_close(jnp.stack(steps), greedy(logits_of, start), 1e-3)
