"""A warm first-order step leaves out the level of `torch.func`, and none of its effects."""

import gc
import queue
import warnings
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from support import Counted, assert_close, normal, tensor
from torch import nn

from torch2jax import FallbackWarning, set_tape_limit, torch2jax, wrap_module

X = normal(0, 4, 3)


def is_transformed(x):
    return torch.func.debug_unwrap(x) is not x


def drained(seen):
    return [seen.get() for _ in range(seen.qsize())]


@pytest.mark.needs_optimization("plain_autograd")
@pytest.mark.parametrize("gradient", [jax.grad, jax.value_and_grad])
def test_only_the_first_gradient_runs_under_the_transform(gradient):
    seen = queue.SimpleQueue()
    f = torch2jax(lambda x: seen.put(is_transformed(x)) or x.sin().sum())
    step = jax.jit(gradient(f)).lower(X).compile()
    drained(seen)
    for scale in (1, 2, 3):
        assert_close(step(scale * X), gradient(lambda x: jnp.sin(x).sum())(scale * X))
    assert drained(seen) == [True, False, False]


@pytest.mark.parametrize("transform", [jax.jacrev, jax.jacfwd])
def test_a_warm_jacobian_takes_one_forward(transform):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    counted = Counted(net)
    jacobian = transform(torch2jax(counted))
    assert [counted.calls_in(lambda: jacobian(X)) for _ in range(2)] == [1, 1]
    assert_close(jacobian(X), torch.autograd.functional.jacobian(net, tensor(X)))
    assert all(weight.grad is None for weight in net.parameters())


@pytest.mark.needs_optimization("plain_autograd")
def test_code_that_only_the_transform_can_run_keeps_it_silently():
    def only_transformed(x):
        if x.requires_grad and not is_transformed(x):
            raise NotImplementedError
        return x.sin().sum()

    counted = Counted(only_transformed)
    step = jax.jit(jax.value_and_grad(torch2jax(counted)))
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            assert_close(step(X)[1], jnp.cos(X))
    assert counted.calls_in(lambda: step(X)) == 1


def test_code_that_the_transform_refuses_is_still_warned_of():
    step = jax.jit(jax.value_and_grad(torch2jax(lambda x: (x * x.detach().numpy()[0, 0]).sum())))
    with pytest.warns(FallbackWarning, match="torch.func.vjp failed"):
        for _ in range(3):
            assert_close(step(X)[1], jnp.full(X.shape, X[0, 0]))


def test_a_step_leaves_no_graph_of_an_earlier_one():
    activations = queue.SimpleQueue()
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    net.register_forward_hook(lambda net, _, y: activations.put(weakref.ref(y)))
    apply, params, state = wrap_module(net)
    step = jax.jit(jax.value_and_grad(lambda params: apply(params, state, X)[0].sum()))
    for _ in range(4):
        jax.block_until_ready(step(params))
    gc.collect()
    assert all(activation() is None for activation in drained(activations))


def test_a_late_assignment_to_a_weights_data_is_refused():
    def clip(net, args):
        if args[0][0, 0] > 100:
            net.weight.data = net.weight.data.clamp(max=0)

    net = nn.Linear(3, 3)
    net.register_forward_pre_hook(clip)
    apply, params, state = wrap_module(net)
    step = jax.jit(jax.value_and_grad(lambda params, x: apply(params, state, x)[0].sum()))
    for _ in range(3):
        jax.block_until_ready(step(params, X))
    with pytest.raises((RuntimeError, ValueError), match="writes to its parameter weight"):
        jax.block_until_ready(step(params, X + 200))


def test_a_backward_that_loses_its_graph_after_finding_others_runs_the_forward_again():
    counted = Counted(lambda w, x: torch.tanh(x @ w).sum())
    step, w = jax.jit(jax.value_and_grad(torch2jax(counted))), normal(1, 3, 3)
    expected = jax.value_and_grad(lambda w: jnp.tanh(X @ w).sum())(w)
    jax.block_until_ready(step(w, X))
    try:
        for limit, calls in [(None, 1), (None, 1), (0, 2), (0, 2), (None, 1), (None, 1)]:
            set_tape_limit(limit)
            counted.calls = 0
            assert_close(step(w, X), expected)
            assert counted.calls == calls
    finally:
        set_tape_limit(None)
