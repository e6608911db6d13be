"""Compiled calls that share state in a captured module run once each, and in their order."""

import copy
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, normal, tensor

from torch2jax import torch2jax, wrap_module


class Digits(torch.nn.Module):
    """It appends a digit to a number, and scales by that number."""

    number = 0.0

    def forward(self, x):
        self.number = self.number * 10 + x.flatten()[0].item()
        return x * self.number


def digits():
    held = Digits()
    return held, torch2jax(lambda x: held(x))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, step=1):
        return self.count.add_(step).clone()


def total(*ys):
    return sum(y.sum() for y in ys)


# Each makes three calls that no array connects, with the digits 1, 2 and 3.
PROGRAMS = {
    "reversed results": lambda f, x: [f(x), f(2 * x), f(3 * x)][::-1],
    "slow operand": lambda f, x: (f(jnp.sort(jnp.cos(x - 1))), f(2 * x), f(3 * x)),
    "unused results": lambda f, x: (f(x), f(2 * x), f(3 * x))[2],
    "grad": lambda f, x: jax.grad(lambda x: total(f(jnp.sort(x)), f(2 * x), f(3 * x)))(x),
    "scan": lambda f, x: (jax.lax.map(lambda k: f(k * x), jnp.array([1.0, 2])), f(3 * x)),
    "inner jit": lambda f, x: (jax.jit(f)(x), f(2 * x), jax.jit(f)(3 * x))[::-1],
    "cond": lambda f, x: (jax.lax.cond(x[0] > 0, f, jnp.sin, x), f(2 * x), f(3 * x))[::-1],
    "fori_loop": lambda f, x: (f(x), jax.lax.fori_loop(2, 4, lambda k, _: f(k * x), x))[::-1],
}


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("name", PROGRAMS)
def test_calls_keep_their_order(name, size):
    held, f = digits()
    step = jax.jit(lambda x: PROGRAMS[name](f, x))
    for expected in (123, 123_123, 123_123_123):
        jax.block_until_ready(step(jnp.ones(size)))
        jax.effects_barrier()
        assert held.number == expected


def test_equal_calls_are_neither_merged_nor_moved_out_of_a_loop():
    held, f = digits()
    value, grad = jax.jit(jax.value_and_grad(lambda x: f(x) + f(x) + f(x)))(1.0)
    assert value == grad == 1 + 11 + 111

    held.number = 0.0
    loop = lambda y: jax.lax.scan(lambda c, _: (c * f(jnp.ones(())), None), y, length=3)[0]
    assert jax.jit(jax.grad(loop))(1.0) == 1 * 11 * 111


def test_a_norm_layer_in_a_closure_and_a_function_that_only_reads_it():
    net = torch.nn.BatchNorm1d(3)
    twin = copy.deepcopy(net)
    train, mean = torch2jax(lambda x: net(x)), torch2jax(lambda x: x + net.running_mean)
    real, fake = normal(0, 20_000, 3), normal(1, 4, 3) + 5

    @jax.jit
    def step(real, fake):
        train(jnp.sort(real, 0))
        between = mean(jnp.zeros(3))
        return train(fake), between

    for _ in range(3):
        twin(tensor(real))
        between = twin.running_mean.clone()
        assert_close(step(real, fake), (twin(tensor(fake)), between), 1e-4)
        assert_close(net.state_dict(), twin.state_dict(), 1e-4)


def test_a_total_is_kept_although_the_function_returns_nothing():
    totals = Counter()

    @torch2jax
    def update(x):
        totals(x.sum())

    step = jax.jit(lambda xs: jax.lax.scan(lambda c, x: (c + 1, update(x)), 0, xs)[0])
    for count in (1, 2, 3):
        jax.block_until_ready(step(jnp.ones((4, 3))))
        assert totals.count == 12 * count


def test_a_record_a_cache_and_a_count_of_runs_need_no_order():
    held = types.SimpleNamespace(last=None, table=None, runs=0)

    def function(x):
        if held.table is None:
            held.table = torch.arange(3)
        held.last = x.sum()
        held.runs += 1
        return x * held.table

    assert not jax.make_jaxpr(torch2jax(function))(jnp.ones(3)).effects
    assert jax.make_jaxpr(digits()[1])(jnp.ones(3)).effects


def test_a_failure_does_not_reach_later_calls():
    counter = Counter()

    def function(x):
        if x.sum() < 0:
            raise ValueError("negative")
        return x.sum() * counter()

    step, x = jax.jit(torch2jax(function)), jnp.ones(2_000_000)
    for count in (1, 2, 3):
        with pytest.raises(Exception, match="negative"):
            step(jnp.sort(-x)).block_until_ready()  # JAX queues it, as the operand is not ready.
        assert step(x) == count * x.size


def test_order_under_a_checkpoint_is_that_of_torch():
    net = torch.nn.BatchNorm1d(3)
    twin, f, x = (
        copy.deepcopy(net),
        torch2jax(lambda x: net(x), use_torch_vjp=False),
        normal(0, 4, 3),
    )
    step = jax.jit(jax.grad(jax.checkpoint(lambda x: (f(x) ** 3).sum())))
    for _ in range(3):
        given = tensor(x, True)
        loss = lambda x: (twin(x) ** 3).sum()
        torch.utils.checkpoint.checkpoint(loss, given, use_reentrant=False).backward()
        assert_close(step(x), given.grad, 1e-4)
        assert_close(net.state_dict(), twin.state_dict())


def test_order_holds_in_an_export():
    counter = Counter()
    f = torch2jax(lambda x: x * counter())
    step = jax.jit(lambda x: (f(jnp.sort(x)), f(x))[::-1])
    exported = jax.export.export(
        step, disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("torch2jax_call")]
    )(jnp.ones(8))
    for run in (step, exported.call, step):
        counter.count.zero_()
        assert_close(run(jnp.ones(8)), (np.full(8, 2), np.full(8, 1)))


@pytest.mark.cpu_only("it needs four devices")
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_state_that_each_device_would_update_is_refused(jit):
    net = torch.nn.BatchNorm1d(3)
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(normal(0, 8, 3), NamedSharding(mesh, P("rows")))
    norm = torch2jax(lambda x: net(x))
    with pytest.raises(RuntimeError, match="each of the 4 devices"):
        jit(norm)(x)
    assert net.num_batches_tracked == 0

    apply, params, state = wrap_module(net)
    twin, reader = copy.deepcopy(net), torch2jax(lambda x: x + net.running_var)
    for _ in range(3):
        y, state = jit(apply)(params, state, x)
        assert_close((y, state), (twin(tensor(x)), dict(twin.named_buffers())))
        assert_close(jit(jax.vmap(reader))(x), x + 1)
    by_shard = jax.shard_map(norm, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    jax.block_until_ready(jax.jit(by_shard)(x))
    assert net.num_batches_tracked == 4


def counting():
    counter = Counter()
    return torch2jax(lambda x: (x * counter()) ** 2, use_torch_vjp=False)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_a_derivative_that_would_see_the_next_state_is_refused(outer, jit):
    f = counting()
    with pytest.raises(Exception, match="reads that in its next call"):
        jax.block_until_ready(jit(outer(jax.grad(lambda x: jnp.sin(f(x)))))(1.0))


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
def test_first_derivatives_see_the_state_of_their_own_call():
    rows = jax.jit(jax.vmap(jax.grad(counting())))
    assert [rows(jnp.ones(2)).tolist() for _ in range(3)] == [[2, 8], [18, 32], [50, 72]]
    checkpointed = jax.jit(jax.grad(jax.checkpoint(counting())))
    assert [checkpointed(1.0) for _ in range(3)] == [2, 8, 18]


@pytest.mark.cpu_only("it needs four devices")
def test_times_and_a_history_are_no_reason_to_refuse_sharded_arrays():
    notes = types.SimpleNamespace(seconds=0.0, history=[], last=None, previous=None)

    def function(x):
        notes.seconds += time.perf_counter()
        notes.history.append(x.detach().sum())
        notes.previous, notes.last = notes.last, x.detach().sum()
        return x.sin()

    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    x, f = jax.device_put(normal(0, 8, 3), NamedSharding(mesh, P("rows"))), torch2jax(function)
    for g in (f, jax.vmap(f)):
        step = jax.jit(jax.grad(lambda x, g=g: g(x).sum()))
        assert_close([step(x) for _ in range(3)], [jnp.cos(x)] * 3)
