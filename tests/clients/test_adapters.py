"""LoRA by peft, on a base of floats or of torchao's int8, which stays in torch."""

import queue

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from holders import WrapModule, in_every_holder, squared_error, train_in_torch
from support import address, assert_close, tensor

from torch2jax import torch2jax

pytestmark = [pytest.mark.clients, pytest.mark.slow]

TOKENS = jnp.asarray(np.random.default_rng(0).integers(0, 32, (4, 2, 5)))
BASES = {
    "float": None,
    "int8 weights": "Int8WeightOnlyConfig",
    "int8 activations": "Int8DynamicActivationInt8WeightConfig",
}


def base_model(base):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if BASES[base]:
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model.model, getattr(quantization, BASES[base])())
    return model


def adapted(base):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(base_model(base), config)


def loss(output):
    return squared_error(output.logits)


def frozen_tensors(net):
    """Those that have memory: a quantized weight holds its integers and its scales."""
    found = []
    for weight in net.parameters():
        names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
        if not weight.requires_grad:
            found += [getattr(weight, name) for name in names] or [weight]
    return found


@in_every_holder
@pytest.mark.parametrize("base", ["float", "int8 weights"])
def test_adapters_train_as_in_torch_and_reload_from_save_pretrained(hold, base, tmp_path):
    net, twin = adapted(base), adapted(base)
    addresses = list(map(address, frozen_tensors(net)))
    held = hold(net, frozen_in_torch=True)

    assert_close(held.train(TOKENS, loss), train_in_torch(twin, TOKENS, loss))

    in_jax = [*net.buffers(), *(weight for weight in net.parameters() if weight.requires_grad)]
    assert sum(array.size for array in held.arrays()) == sum(map(torch.numel, in_jax))
    trained = held.to_torch()
    assert list(map(address, frozen_tensors(trained))) == addresses
    assert_close(frozen_tensors(net), frozen_tensors(twin), 0)
    trained.save_pretrained(tmp_path)
    loaded = type(net).from_pretrained(base_model(base), tmp_path)
    assert_close(loaded(tensor(TOKENS[0])).logits, twin(tensor(TOKENS[0])).logits)


@pytest.mark.parametrize("base", BASES)
def test_the_base_is_followed_when_the_user_gives_it_other_memory(base):
    net = adapted(base)
    held = WrapModule(net, frozen_in_torch=True)
    for _ in range(3):
        assert_close(held(TOKENS[0]).logits, net(tensor(TOKENS[0])).logits)
        for part in frozen_tensors(net):
            part.data = part.roll(1, 0)


@pytest.mark.parametrize("base", BASES)
def test_the_base_is_followed_when_torch_moves_its_memory(base):
    net = adapted(base).cpu()
    held = WrapModule(net, frozen_in_torch=True)
    jax.block_until_ready(held(TOKENS[0]))
    for part in frozen_tensors(net):  # Each storage frees its old memory.
        part.share_memory_().copy_(part.roll(1, 0))
    assert_close(held(TOKENS[0]).logits, net(tensor(TOKENS[0])).logits)


@pytest.mark.parametrize("base", BASES)
def test_the_base_stays_where_it_is(base):
    net, twin = adapted(base), adapted(base)
    addresses = list(map(address, frozen_tensors(net)))
    seen = queue.SimpleQueue()
    layer = net.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    layer.register_forward_pre_hook(lambda own, _: seen.put(address(frozen_tensors(own)[0])))
    for call in (WrapModule(net, frozen_in_torch=True), jax.jit(torch2jax(net))):
        for tokens in TOKENS:
            assert_close(call(tokens).logits, twin(tensor(tokens)).logits)
    assert list(map(address, frozen_tensors(net))) == addresses
    if base != "int8 activations":  # `_int_mm` asks for a writable pointer, so it gets a copy.
        assert {seen.get() for _ in range(seen.qsize())} == {address(frozen_tensors(layer)[0])}


def test_merging_the_adapter_after_wrapping_is_an_error_and_not_counted_twice():
    net = adapted("float")
    held = WrapModule(net, frozen_in_torch=True)
    jax.block_until_ready(held(TOKENS[0]))
    net.merge_adapter()
    with pytest.raises(Exception, match=r"as when an adapter is merged\. Wrap it again"):
        jax.block_until_ready(held(TOKENS[0]))
