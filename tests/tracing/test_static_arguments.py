"""A static argument that changes never gives a stale or a mixed result."""

import argparse
import collections
import dataclasses
import gc
import logging
import threading
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import Counted

from torch2jax import set_tape_limit, torch2jax

ONE = np.float32(1)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("unset", "weight")

    def __init__(self, weight):
        self.weight = weight


@dataclasses.dataclass
class Mutable:
    weight: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    loss: object


class Settings(dict):
    pass


def cyclic():
    config = Mutable(2)
    config.weight = SimpleNamespace(parent=config, cycle=[], value=2)
    config.weight.cycle.append(config.weight.cycle)
    return config


def attribute(make):
    return make, lambda c: c.loss.weight, lambda c, value: setattr(c.loss, "weight", value)


def item(make, key):
    return make, lambda c: float(c.loss[key]), lambda c, value: c.loss.__setitem__(key, value)


# How to make a configuration that holds a 2, how to read that number, and how to change it.
CONFIGURATIONS = {
    "namespaces": attribute(lambda: SimpleNamespace(loss=SimpleNamespace(weight=2))),
    "dataclasses": attribute(lambda: Frozen(Mutable(2))),
    "argparse": attribute(lambda: argparse.Namespace(loss=argparse.Namespace(weight=2))),
    "objects": attribute(lambda: Plain(loss=Slotted(2), lock=threading.Lock())),
    "list": item(lambda: Frozen([1, 2]), 1),
    "dict": item(lambda: SimpleNamespace(loss=collections.defaultdict(int, w=2)), "w"),
    "array": item(lambda: SimpleNamespace(loss=np.full(2, 2.0)), 0),
    "tensor": item(lambda: Plain(loss=torch.full((2,), 2.0).bfloat16()), 0),
    "set": (
        lambda: SimpleNamespace(loss=({2},)),
        lambda c: max(c.loss[0]),
        lambda c, value: c.loss[0].clear() or c.loss[0].add(value),
    ),
    "dict subclass": (lambda: Settings(w=2), lambda c: c["w"], lambda c, value: c.update(w=value)),
    "cycle": (
        cyclic,
        lambda c: c.weight.parent.weight.value,
        lambda c, value: setattr(c.weight, "value", value),
    ),
    "module": (
        lambda: torch.nn.Sequential(torch.nn.LeakyReLU(2)),
        lambda c: -c(-torch.ones(())).item(),
        lambda c, value: setattr(c[0], "negative_slope", value),
    ),
}


@pytest.fixture
def no_tape():
    set_tape_limit(0)  # Every backward pass then calls the function again.
    yield
    set_tape_limit(None)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_each_call_reads_the_configuration_as_it_was_then(name, no_tape):
    make, read, write = CONFIGURATIONS[name]
    f, config = torch2jax(lambda x, config: x * read(config)), make()
    for value in (2, 3, 2):
        write(config, value)
        assert f(ONE, config) == value

    def both(x):
        write(config, 2)
        first = f(x, config)
        write(config, 3)
        return first + 10 * f(x, config)

    assert jax.value_and_grad(both)(ONE) == (32, 32)
    compiled = jax.jit(jax.value_and_grad(both))
    assert compiled(ONE) == (32, 32) and read(config) == 3
    write(config, 7)
    assert compiled(ONE) == (32, 32) and read(config) == 7


@pytest.mark.parametrize("kind", [SimpleNamespace, Plain])
def test_a_change_may_change_the_shape(kind):
    f, config = torch2jax(lambda x, c: x.repeat(c.inner.times)), kind(inner=kind(times=1))
    for times in (1, 2, 1):
        config.inner.times = times
        assert f(jnp.ones(1), config).shape == (times,)


def test_equal_configurations_share_a_trace():
    counted = Counted(lambda x, c: x * c.loss.weights[0])
    f = torch2jax(counted)
    assert counted.calls_in(lambda: f(ONE, Frozen(SimpleNamespace(weights=[2.0])))) == 1


def test_an_object_may_change_between_calls_without_a_new_trace(jit):
    counted, schedule = Counted(lambda x, s: x * s.rate), Plain(rate=0)
    f = jit(torch2jax(counted), static_argnums=1)
    for schedule.rate in (1, 2, 3):
        assert f(ONE, schedule) == schedule.rate
    assert counted.calls == 3 + 2 * (jit is jax.jit)


@pytest.mark.parametrize("kind", [SimpleNamespace, Plain])
@pytest.mark.parametrize("declared", [None, lambda x, _: x])
def test_what_the_function_writes_reaches_the_caller(kind, declared, jit):
    def logs(x, config):
        config.log.append(x.item())
        config.stats.calls += 1
        return x * config.stats.scale

    f, config = torch2jax(logs, output_shapes=declared), kind(log=[], stats=kind(calls=0))

    def both(x):
        config.stats.scale = 2
        first = f(x, config)
        config.stats.scale = 3
        return first + f(x, config)

    both = jit(both)
    assert both(ONE) == both(ONE) == 5
    config.log.clear()
    config.stats.calls = 0
    assert both(2 * ONE) == 10
    assert config.log == [2, 2] and config.stats.calls == 2


def halves(x, config):
    config.rate /= 2
    return x * config.rate


def counts_in_a_dict(x, config):
    config.table["calls"] += 1
    return x * config.table["rate"]


def scales_in_place(x, config):
    return x * config.scale.mul_(2)


@pytest.mark.parametrize(
    ("function", "change", "path"),
    [
        (halves, lambda config: setattr(config, "rate", 64), "rate"),
        (counts_in_a_dict, lambda config: config.table.update(rate=3), r"table\['rate'\]"),
        (scales_in_place, lambda config: config.scale.add_(1), "scale"),
    ],
)
def test_a_change_between_two_traced_calls_to_what_they_write_is_refused(function, change, path):
    f = torch2jax(function, stateful=True, output_shapes=ONE)
    config = Plain(rate=8, table={"calls": 0, "rate": 2}, scale=torch.ones(()))

    def both(x):
        first = f(x, config)
        change(config)
        return first + f(x, config)

    with pytest.raises(RuntimeError, match=f"{path} changed between two calls"):
        jax.jit(both)(ONE)


def test_a_compiled_call_that_runs_between_two_traced_ones_is_no_change():
    f, config = torch2jax(halves, stateful=True, output_shapes=ONE), Plain(rate=8)
    compiled = jax.jit(lambda x: f(x, config)).lower(ONE).compile()

    def both(x):
        first = f(x, config)
        with jax.ensure_compile_time_eval():
            assert compiled(ONE) == 4
        return f(first, config)

    assert jax.jit(both)(ONE) == 2 * 1


def test_equal_logs_stay_apart():
    f = torch2jax(lambda x, config: config.log.append(1) or x)
    first, second = SimpleNamespace(log=[]), SimpleNamespace(log=[])
    for config in (first, second, first, second):
        f(ONE, config)
    assert first.log == second.log == [1, 1]


def test_objects_that_cannot_be_copied_arrive_as_they_are(jit):
    held = [threading.Lock(), logging.getLogger(), torch.Generator(), iter([]), Plain()]
    config = Plain(held=held, big=np.zeros(2**20), long=[0] * 10**5)
    seen = []
    f = torch2jax(lambda x, c: seen.append(c is config and c.held is held) or x)
    jax.block_until_ready(jit(lambda x: f(x, config))(ONE))
    assert seen and all(seen)


def test_a_static_argument_is_freed_with_its_wrapper():
    f, config = torch2jax(lambda x, c: x * c.scale), Plain(scale=2)
    jax.grad(f)(ONE, config)
    reference = weakref.ref(config)
    del f, config
    jax.clear_caches()
    gc.collect()
    assert reference() is None
