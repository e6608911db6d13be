"""Kernels that ask for a tensor's address, which torch counts as a write to it."""

import copy
import queue

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from support import address, assert_close, normal, tensor
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from rehearsal.test_waits import warm_waits
from torch2jax import torch2jax, wrap_module

X = normal(0, 5, 4)
ERRORS = (RuntimeError, ValueError)  # JAX's fast path turns a failed call into a ValueError.


def drained(seen):
    return [seen.get() for _ in range(seen.qsize())]


class StaticLauncher:
    """As `getPointer` in Inductor's launcher, which crashes if `data_ptr` raises."""

    def __init__(self):
        self.launches, self.crashes = queue.SimpleQueue(), queue.SimpleQueue()

    def compile(self, code):
        torch.compiler.reset()
        return torch.compile(code, backend=aot_autograd(fw_compiler=self._kernel))

    def _kernel(self, graph, _):
        def launch(*tensors):
            self.launches.put(None)
            for each in tensors:
                try:
                    each.data_ptr()
                except RuntimeError:
                    self.crashes.put(each.shape)
            return graph(*tensors)

        return make_boxed_func(launch)


def on_gpu(gpu, net):
    for each in (*net.parameters(), *net.buffers()):
        gpu.cuda.allocate(each)
    return net


def loss_of(way, net, **options):
    """A loss of the arrays that JAX differentiates, and those arrays."""
    if way == "frozen":
        wrapped = torch2jax(net, **options)
        return lambda _, x: (wrapped(x) ** 2).sum(), {}
    apply, params, state = wrap_module(net, frozen_in_torch=way == "base in torch", **options)
    return lambda params, x: (apply(params, state, x)[0] ** 2).sum(), params


def in_torch(net, names, x):
    x = tensor(x, requires_grad=True)
    value = net(x).square().sum()
    *slopes, slope = torch.autograd.grad(value, [*map(net.get_parameter, names), x])
    return value, (dict(zip(names, slopes, strict=True)), slope)


WAYS = ["frozen", "trainable", "base in torch"]


@pytest.mark.parametrize("declared", [None, lambda x: x], ids=["probed", "declared"])
@pytest.mark.parametrize("way", WAYS)
def test_compiled_code_never_gets_a_read_only_tensor(gpu, way, declared):
    launcher = StaticLauncher()
    plain = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 4))
    net = launcher.compile(on_gpu(gpu, copy.deepcopy(plain)))
    loss, params = loss_of(way, net, output_shapes=declared)
    names = [name.removeprefix("_orig_mod.") for name in params]
    value, step = jax.jit(loss), jax.jit(jax.value_and_grad(loss, (0, 1)))
    for scale in (1, 2, 3, 4):
        expected = in_torch(plain, names, scale * X)
        assert_close(value(params, scale * X), expected[0])
        assert_close(step(params, scale * X), expected)
    assert not drained(launcher.crashes)
    assert not warm_waits(gpu, lambda: step(params, X))
    drained(launcher.launches)
    jax.block_until_ready(step(params, X))
    assert len(drained(launcher.launches)) == 2


@pytest.mark.parametrize("options", [{}, {"use_torch_vjp": False}], ids=["vjp", "autograd"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad], ids=["value", "gradient"])
def test_compiled_code_that_only_a_later_call_reaches(transform, options):
    launcher = StaticLauncher()
    compiled = launcher.compile(lambda x: x.sin() * x)
    f = torch2jax(lambda x: (compiled(x) if x[0, 0] > 50 else x).sum(), **options)
    step = jax.jit(transform(f))
    native = transform(lambda x: jnp.where(x[0, 0] > 50, jnp.sin(x) * x, x).sum())
    for shift in (0, 0, 0, 100, 100, 100):
        assert_close(step(X + shift), native(X + shift), 1e-3)
    assert drained(launcher.launches) and not drained(launcher.crashes)


class Asks(nn.Linear):
    """Asks for its weight's address, as Triton and `cudnn.benchmark` do, or does `late` to it."""

    def __init__(self, seen, late=None):
        super().__init__(4, 4)
        self.seen, self.late = seen, late

    def forward(self, x):
        self.ask(self.weight)
        if self.late and x[0, 0] > 50:
            self.late(self.weight)
        return super().forward(x).tanh()

    def ask(self, weight):
        self.seen.put(torch.func.debug_unwrap(weight).data_ptr())


class AsksInBackward(Asks):
    """As the backward of a BatchNorm in eval mode."""

    def forward(self, x):
        y, weight = nn.Linear.forward(self, x), self.weight
        if y.requires_grad:
            y.register_hook(lambda _: self.ask(weight))
        return y.tanh()


class Override(Asks):
    """As those in `torch/_native/ops`, which leave a copy-on-write tensor to the usual kernel."""

    def ask(self, weight):
        if torch._C._is_cow_tensor(torch.func.debug_unwrap(weight)):
            self.seen.put(None)
        else:
            super().ask(weight)


@pytest.mark.parametrize("kind", [Asks, AsksInBackward, Override])
@pytest.mark.parametrize("way", WAYS)
def test_a_warm_step_neither_waits_nor_runs_again_nor_copies_a_base(gpu, way, kind):
    seen = queue.SimpleQueue()
    net = on_gpu(gpu, nn.Sequential(*(kind(seen) for _ in range(6))))
    net[:5].requires_grad_(False)
    loss, params = loss_of(way, net)
    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    assert not warm_waits(gpu, lambda: step(params, X))
    drained(seen)
    found, addresses = jax.block_until_ready(step(params, X)), drained(seen)
    assert len(addresses) == len(net) and None not in addresses
    if way != "trainable":
        assert {address(layer.weight) for layer in net[:5]} <= set(addresses)
    assert_close(found, in_torch(net, list(params), X))


def warm_step_that_writes_late(gpu, way, late):
    net = on_gpu(gpu, Asks(queue.SimpleQueue(), late))
    loss, params = loss_of(way, net)
    step = jax.jit(jax.value_and_grad(loss, 1))
    warm_waits(gpu, lambda: step(params, X))
    return lambda x: jax.block_until_ready(step(params, x)), params, net


def test_a_frozen_module_that_writes_and_asks_is_left_as_it_was(gpu):
    seen = queue.SimpleQueue()
    net = on_gpu(gpu, nn.Sequential(Asks(seen), nn.BatchNorm1d(4), Asks(seen)))
    before = copy.deepcopy(net.state_dict())
    step = jax.jit(jax.value_and_grad(loss_of("frozen", net)[0], 1))
    assert not warm_waits(gpu, lambda: step({}, X))
    assert_close(dict(net.state_dict()), dict(before), 0)


def test_a_late_write_to_a_weight_that_was_only_asked_for_is_refused(gpu):
    step, params, net = warm_step_that_writes_late(gpu, "trainable", lambda w: w.detach().zero_())
    with pytest.raises(ERRORS, match="writes to its parameter weight"):
        step(X + 100)
    assert_close(params["weight"], net.weight, 0)


def test_one_that_torch_does_not_count_fails_a_later_call(gpu):
    step, params, net = warm_step_that_writes_late(gpu, "trainable", lambda w: w.data.zero_())
    step(X + 100)
    gpu.catch_up()
    with pytest.raises(ERRORS, match=r"earlier call of Asks writes to its parameter weight"):
        step(X)
    assert_close(params["weight"], net.weight, 0)


def test_a_late_write_to_a_frozen_weight_that_was_only_asked_for_is_reported(gpu):
    step, _, net = warm_step_that_writes_late(gpu, "frozen", lambda w: w.detach().add_(1))
    with pytest.raises(ERRORS, match="has written to weight"):
        step(X + 100)
    once = np.array(net.weight.tolist())
    step(X + 100)
    assert_close(net.weight, once, 0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad], ids=["value", "gradient"])
def test_a_stateful_function_runs_its_compiled_code_once_for_each_call(transform):
    launcher, calls = StaticLauncher(), queue.SimpleQueue()
    compiled = launcher.compile(lambda x: (x.sin() * x).sum())
    scalar = jax.ShapeDtypeStruct((), "float32")
    f = torch2jax(lambda x: calls.put(None) or compiled(x), stateful=True, output_shapes=scalar)
    step = jax.jit(transform(f))
    for _ in range(3):
        assert_close(step(X), transform(lambda x: (jnp.sin(x) * x).sum())(X), 1e-4)
    assert len(drained(calls)) == 3
    assert drained(launcher.launches) and not drained(launcher.crashes)
