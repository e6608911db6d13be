"""A call sees what it captures as it was when it was made, although its operands are not ready."""

import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_close, normal, tensor

from torch2jax import torch2jax, wrap_module

pytestmark = pytest.mark.cpu_only("on a GPU the handler runs before the dispatch returns")

X = normal(0, 4, 3)


@jax.jit
def slowly(x):
    """`x`, some tens of milliseconds after this has returned."""
    square = jnp.full((200, 200), x[0, 0] * 0 + 0.005)
    square = jax.lax.fori_loop(0, 60, lambda _, a: a @ square, square)
    return x + 0 * square[0, 0]


def frozen_module():
    net = torch.nn.Linear(3, 3).requires_grad_(False)
    return torch2jax(net), net, lambda: net.weight.mul_(0.8)


def mode_of_a_module():
    net = torch.nn.Sequential(torch.nn.Identity())
    net.forward = lambda x: 2 * x if net.training else x
    function = lambda x: net(x)
    return torch2jax(function), function, lambda: net.train(not net.training)


def closure_over_a_tensor():
    scale = torch.ones(3)
    function = lambda x: x * scale
    return torch2jax(function), function, lambda: scale.add_(1)


def closure_over_a_config():
    config = types.SimpleNamespace(rate=1.0)
    function = lambda x: x * config.rate
    return torch2jax(function), function, lambda: setattr(config, "rate", config.rate + 1)


def base_frozen_in_torch():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3).requires_grad_(False), torch.nn.Linear(3, 3))
    apply, params, state = wrap_module(net, frozen_in_torch=True)
    return lambda x: apply(params, state, x)[0], net, lambda: net[0].weight.mul_(0.8)


def eager_scan(f):
    body = lambda carry, x: (carry, f(x))
    return lambda xs: jax.lax.scan(body, None, xs)[1]


def on_four_devices(f):
    mesh = jax.make_mesh((4,), "x", (jax.sharding.AxisType.Auto,))
    rows = NamedSharding(mesh, PartitionSpec("x"))
    return jax.jit(jax.vmap(f), in_shardings=rows)


def with_an_effect(f):
    return jax.jit(lambda x: (jax.debug.callback(lambda: None), f(x))[1])


WAYS = {
    "jit": jax.jit,
    "compiled ahead of time": lambda f: jax.jit(f).lower(X).compile(),
    "eager scan": eager_scan,
    "eager vmap of jit": lambda f: jax.vmap(jax.jit(f)),
    "four devices": on_four_devices,
    "with an effect": with_an_effect,
}
CAPTURES = [
    frozen_module,
    mode_of_a_module,
    closure_over_a_tensor,
    closure_over_a_config,
    base_frozen_in_torch,
]


def assert_sees_each_value(capture, way):
    wrapped, plain, change = capture()
    f, found, expected = WAYS[way](wrapped), [], []
    for _ in range(4):
        expected.append(plain(tensor(X)).detach())
        found.append(f(slowly(X)))
        change()
    assert_close(found, expected)


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_change_after_the_call_does_not_reach_it(capture):
    assert_sees_each_value(capture, "jit")


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_run_compiled_code_waits(way):
    assert_sees_each_value(closure_over_a_tensor, way)


def test_it_waits_with_debug_nans_which_still_finds_them():
    with jax.debug_nans(True):
        assert_sees_each_value(closure_over_a_tensor, "jit")
        root = jax.jit(torch2jax(torch.sqrt))
        root(jnp.ones(2)), root(jnp.ones(2))
        with pytest.raises(FloatingPointError):
            root(-jnp.ones(2))
    assert_sees_each_value(closure_over_a_tensor, "jit")


def test_a_call_without_results_waits():
    scale, seen = torch.ones(()), []
    double = torch2jax(lambda x: x.sum() * scale)
    f = jax.jit(lambda x: jax.debug.callback(seen.append, double(x)))
    for _ in range(3):
        f(slowly(X))
        scale.add_(1)
    assert_close(seen, [X.sum() * n for n in (1, 2, 3)])


def test_the_results_keep_their_structure():
    sine = torch2jax(torch.sin)
    f = jax.jit(lambda x, key: {"key": key, "none": None, "pair": (sine(x), [x])})
    for _ in range(3):
        out = f(X, jax.random.key(1))
        assert out["key"] == jax.random.key(1) and out["none"] is None
        assert_close(out["pair"], (np.sin(X), [X]))


def test_a_program_without_a_wrapped_call_is_not_waited_for():
    jax.jit(torch2jax(torch.sin))(X)
    f = jax.jit(jnp.sin)
    f(slowly(X)).block_until_ready()
    assert not all(f(slowly(X)).is_ready() for _ in range(3))


def test_threads_each_wait_for_their_own_calls():
    errors = []

    def work():
        try:
            assert_sees_each_value(closure_over_a_tensor, "jit")
        except AssertionError as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors
