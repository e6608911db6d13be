"""Adapters on a small language model, which the user merges and switches after wrapping."""

import contextlib
import functools

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from zoo.entry import Entry, Way, inputs

# By default an adapter starts as the identity, and switching it off would change nothing.
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


def adapted(config_class, **options):
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    adapter = config_class(task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(LlamaForCausalLM(config), adapter)


def two_adapters():
    net = adapted(peft.LoraConfig, **LORA)
    net.add_adapter("other", peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    return net


def tokens():
    ids = torch.randint(32, (2, 5))
    return inputs(input_ids=ids, labels=ids.clone())


def embeddings():
    return inputs(inputs_embeds=torch.randn(2, 5, 16), labels=torch.randint(32, (2, 5)))


@contextlib.contextmanager
def merged(net):
    net.merge_adapter()
    yield
    net.unmerge_adapter()


def disabled(net):
    return net.disable_adapter()


@contextlib.contextmanager
def switched(net):
    net.set_adapter("other")
    yield
    net.set_adapter("default")


def beside_the_reference(call, net, **batch):
    """Preference tuning gets its reference model by switching the adapter off."""
    policy = call(**batch).logits
    with net.disable_adapter():
        return policy, call(**batch).logits


def entry(build, *later_changes, **fields):
    return Entry(build, tokens, embeddings, later_changes=later_changes, **fields)


lora = functools.partial(adapted, peft.LoraConfig, **LORA)

ENTRIES = {
    "lora": entry(lambda: lora(lora_dropout=0.2)),
    "lora_merged": entry(lora, merged),
    "lora_disabled": entry(lora, disabled),
    # `wrap_module` takes the module as it is at wrapping.
    "lora_disabled_in_one_trace": entry(
        lora, program=beside_the_reference, omits=(Way.WRAP_MODULE,)
    ),
    "lora_switched": entry(two_adapters, switched),
    "dora": entry(lambda: lora(use_dora=True), merged, disabled),
    "ia3": entry(lambda: adapted(peft.IA3Config, init_ia3_weights=False), disabled),
    "prefix_tuning": entry(lambda: adapted(peft.PrefixTuningConfig, num_virtual_tokens=3)),
}
