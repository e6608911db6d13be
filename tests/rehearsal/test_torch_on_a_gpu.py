"""Where torch behaves otherwise on a GPU: generators, autograd's thread, asserts and attention."""

import concurrent.futures
import queue
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, normal, tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from torch2jax import set_tape_limit, torch2jax

KEYS = [jax.random.key(seed) for seed in (0, 1, 0)]
ONES = np.ones(64, np.float32)


@pytest.fixture(params=["fused dropout", "cuDNN's dropout"])
def dropout(request, gpu):
    return gpu.cudnn_rnn_dropout if "cuDNN" in request.param else lambda x: F.dropout(x, 0.5)


@pytest.mark.parametrize("limit", [None, 0], ids=["taped", "recomputed"])
def test_a_mask_follows_the_key_and_the_backward_sees_it(gpu, dropout, limit, jit):
    set_tape_limit(limit)
    wrapped, before = torch2jax(dropout), gpu.cuda.generator.set_offset(40).get_state()

    @jit
    def mask_and_slope(key):
        mask, pullback = jax.vjp(lambda x: wrapped(x, rng=key), ONES)
        return mask, pullback(ONES)[0]

    masks, slopes = zip(*map(mask_and_slope, KEYS), strict=True)
    assert_close(slopes, masks)
    assert (masks[0] == masks[2]).all() and (masks[0] != masks[1]).any()
    assert gpu.cuda.generator.get_state() == before


def test_a_draw_without_a_key_moves_the_gpus_generator(gpu):
    wrapped = torch2jax(lambda x: F.dropout(x, 0.5))
    assert (wrapped(ONES) != wrapped(ONES)).any()
    assert gpu.cuda.generator.get_offset() != 0


def test_a_gradient_through_fused_dropout_needs_a_key(gpu):
    wrapped = torch2jax(lambda x: F.dropout(x, 0.5), output_shapes=lambda x: x)
    with pytest.raises(RuntimeError, match="rng="):
        jax.block_until_ready(jax.vjp(wrapped, ONES))
    assert gpu.cuda.generator.get_offset() == 0


def test_a_gradient_through_cudnns_dropout_needs_a_key_once_that_has_a_state(gpu):
    wrapped = torch2jax(lambda x: gpu.cudnn_rnn_dropout(x), output_shapes=lambda x: x)
    wrapped(ONES).block_until_ready()
    with pytest.raises(RuntimeError, match="rng="):
        jax.block_until_ready(jax.vjp(wrapped, ONES))


def test_unlocked_calls_on_other_threads_do_not_disturb_a_keyed_draw(gpu):
    def slow_noise(x):
        first = torch.rand_like(x)
        time.sleep(0.01)
        return first + torch.rand_like(x)

    noise = torch2jax(slow_noise, lock=False)
    keyed = lambda key: np.asarray(noise(ONES, rng=key))
    expected, _ = [keyed(key) for key in KEYS], noise(ONES).block_until_ready()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        unkeyed = pool.submit(lambda: [np.asarray(noise(ONES)) for _ in range(4)])
        assert_close(list(pool.map(keyed, KEYS * 3)), expected * 3, 0)
        unkeyed.result()


@pytest.mark.xfail(strict=True, reason="a GPU has one generator, and fused kernels take no other")
def test_plain_torch_on_another_thread_does_not_disturb_a_keyed_draw(gpu):
    def noise(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for _ in range(draws_elsewhere):
                pool.submit(gpu.cuda.generator.run, torch.rand, 3).result()
        return torch.rand_like(x)

    wrapped, draws_elsewhere = torch2jax(noise), 0
    alone = np.asarray(wrapped(ONES, rng=KEYS[0]))
    draws_elsewhere = 1
    assert_close(wrapped(ONES, rng=KEYS[0]), alone)


def is_default_device():
    return any(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def test_code_that_works_on_cuda_tensors_does_not_get_another_default_device(gpu, jit):
    seen = []
    slope = jit(jax.grad(torch2jax(lambda x: seen.append(is_default_device()) or (3 * x).sum())))
    assert [slope(jnp.ones(2)).tolist() for _ in range(3)] == [[3, 3]] * 3
    assert seen and not any(seen)


def threes():
    """What torch does when a tensor that was made without a device meets one on the GPU."""
    if not is_default_device():
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found cuda:0 and cpu"
        )
    return torch.full((2,), 3.0)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_code_that_relies_on_the_default_device_gets_it(gpu, where, jit):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (threes() if where == "forward" else 3)

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * (threes() if where == "backward" else 3)

    slope = jit(jax.grad(torch2jax(lambda x: Triple.apply(x).sum(), use_torch_vjp=False)))
    assert [slope(jnp.ones(2)).tolist() for _ in range(3)] == [[3, 3]] * 3
    assert not is_default_device()


def test_a_wrapped_call_from_a_backward_is_refused_and_does_not_wait_for_the_lock(gpu):
    inner = torch2jax(torch.sin)

    def takes_a_gradient(x):
        leaf = x.detach().requires_grad_()
        leaf.register_hook(lambda grad: inner(np.ones(2, np.float32)) is None or grad)
        leaf.sum().backward()
        return leaf.grad

    with pytest.raises(RuntimeError, match="cannot run JAX computations or other wrapped"):
        torch2jax(takes_a_gradient, output_shapes=lambda x: x)(jnp.ones(2)).block_until_ready()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, lengths: x.gather(1, lengths[:, None] - 1),
        lambda x, lengths: x[:, :2][:, 3 - 2 * lengths.clamp(max=1)],
        lambda x, lengths: F.embedding(input=lengths - 1, weight=x),
        lambda x, lengths: F.binary_cross_entropy(x.sigmoid() / (lengths + 0.01).min(), x * 0),
    ],
    ids=["gather", "index", "embedding", "probability"],
)
def test_stand_in_values_trip_no_assert_on_the_device(gpu, function):
    x, lengths = normal(0, 2, 3), jnp.array([1, 2])
    found = jax.jit(torch2jax(function))(x, lengths)
    assert_close(found, function(tensor(x), tensor(lengths)))
    assert not gpu.cuda.failed_asserts


def test_the_check_for_asserts_spares_a_generator_and_what_only_the_cpu_lacks(gpu):
    class OnlyOnTheGpu(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.gather.default and refused.empty():
                refused.put(operator)
                raise NotImplementedError("not implemented for this dtype")
            return operator(*args, **(kwargs or {}))

    def choose(x):
        generator = torch.Generator().manual_seed(0)
        chosen = torch.multinomial(x, 2, generator=generator)
        seen.append(generator.get_state())
        with OnlyOnTheGpu():
            return x.gather(0, chosen)

    refused, seen, x = queue.SimpleQueue(), [], jnp.arange(1.0, 5)
    assert_close(jax.jit(torch2jax(choose))(x), choose(tensor(x)))
    assert not refused.empty() and torch.equal(seen[0], seen[-1])


def test_attention_avoids_the_fused_backward_under_vmap(gpu):
    name = "aten::_scaled_dot_product_efficient_attention_backward"
    assert not torch._C._dispatch_has_kernel_for_dispatch_key(name, "FuncTorchBatched")
    nodes = []

    def attend(x):
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        nodes.append(y.grad_fn and y.grad_fn.name())
        return y.square().sum()

    xs, slope = normal(0, 3, 1, 2, 4, 8), jax.grad(torch2jax(attend))
    rows = jnp.stack([slope(x) for x in xs])
    assert "ScaledDotProduct" in nodes[-1]
    assert_close(jax.vmap(slope)(xs), rows, 1e-4)
    assert "ScaledDotProduct" not in nodes[-1]
