"""A module's calls leave the user's objects alone, and pay nothing for what they never use."""

import copy
import itertools
import threading
import time
import tracemalloc
import types

import jax
import numpy as np
import pytest
import torch
from support import assert_close, run_script, tensor
from ways import Forward, X, assert_like_torch, bridged, in_ways

from torch2jax import torch2jax, wrap_module
from torch2jax._modules import module_target


class Trainer:
    def __init__(self):
        self.steps, self.temperature, self.replay, self.last = 0, 1.0, [], None


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.trainer = torch.nn.Linear(3, 3), Trainer()
        self.table, self.visits = np.ones(3, np.float32), np.zeros(1)

    def forward(self, x):
        time.sleep(0.002)  # Another thread gets a turn in every call.
        return self.linear(x) * torch.tensor(self.table)


class Tempered(Model):
    def forward(self, x):
        return super().forward(x) / self.trainer.temperature


@pytest.fixture
def walks(monkeypatch):
    """It gets an entry whenever a call walks its module anew."""
    found, walk = [], module_target.Ownership
    monkeypatch.setattr(module_target, "Ownership", lambda *a: found.append(1) or walk(*a))
    return found


@in_ways("frozen", "apply")
@pytest.mark.parametrize("kind", [Model, Tempered])
def test_what_a_thread_writes_during_the_calls_stays(way, kind, walks):
    net, stop, done = kind(), threading.Event(), itertools.count()
    expected = net(tensor(X))

    def train():
        while not stop.wait(0.0005):
            net.trainer.steps += 1
            net.trainer.replay.append(torch.ones(1))
            net.trainer.last = torch.ones(1)
            net.visits += 1
            next(done)

    f = jax.jit(bridged(way, net))
    (thread := threading.Thread(target=train)).start()
    try:
        assert_close([f(X) for _ in range(30)], [expected] * 30)
    finally:
        stop.set(), thread.join()
    count = next(done)
    assert count > 30 and len(walks) <= 3
    assert net.trainer.steps == len(net.trainer.replay) == net.visits[0] == count


def test_a_thread_keeps_its_writes_to_an_array_that_the_forward_reads():
    net, stop, done = Model(), threading.Event(), itertools.count(1)

    def count():
        while not stop.wait(0.0005):
            net.table[0] += 1
            next(done)

    f = jax.jit(torch2jax(net))
    (thread := threading.Thread(target=count)).start()
    try:
        jax.block_until_ready([f(X) for _ in range(30)])
    finally:
        stop.set(), thread.join()
    assert net.table[0] == next(done)
    assert_close(f(X), net(tensor(X)))


def test_a_frozen_module_follows_its_numbers_and_modes_without_a_new_walk(walks):
    net = torch.nn.Sequential(Tempered(), torch.nn.BatchNorm1d(3)).eval()
    f = torch2jax(net)
    step = jax.jit(jax.value_and_grad(lambda x: (f(x) ** 3).sum()))
    for index in range(8):
        net[0].trainer.temperature, net[0].table[1] = 1 + index / 4, index + 1
        net[0].trainer.replay.append(index)
        net.train(index % 3 == 2)
        y = (copy.deepcopy(net)(x := tensor(X, requires_grad=True)) ** 3).sum()
        assert_close(step(X), (y, torch.autograd.grad(y, x)[0]), 1e-3)
    assert len(walks) == 1


@in_ways("frozen", "apply")
def test_the_users_objects_are_not_written_to_even_during_a_call(way):
    seen = []

    def forward(self, x):
        self.helper.last, self.work[:] = x.detach(), np.arange(3)
        self.log.append(x.detach())
        seen.append(look())
        return self.linear(x) * torch.tensor(self.work)

    net = Forward(forward, helper=types.SimpleNamespace(), work=np.zeros(3, np.float32), log=[])
    # A built-in method hides what it leads to, so the module is still the only owner of these.
    look = {"net": net}.copy
    f = jax.jit(bridged(way, net))
    found = [f(X), f(X)]
    assert not (vars(net.helper) or net.work.any() or net.log) and len(seen) > 2
    assert_close(found, [net(tensor(X))] * 2)


@in_ways("frozen", "apply")
def test_a_write_to_an_array_that_another_views_names_both(way):
    def forward(self, x):
        self.work[:] = 2
        return x * torch.tensor(self.start)

    net = Forward(forward, work=np.zeros(4, np.float32))
    net.start = net.work[:3]
    with pytest.raises(RuntimeError, match="writes to work, which shares memory with start"):
        bridged(way, net)(X)


class Example:
    def __init__(self):
        self.tokens = [1.0]


def unused_things(folder):
    trainer = Trainer()
    trainer.dataset = [Example() for _ in range(100_000)]
    return {
        "trainer": trainer,
        "huge": torch.zeros(1).expand(2**40),
        "huge_array": np.lib.stride_tricks.as_strided(np.zeros(1), (2**40,), (0,)),
        "on_disk": np.asarray(np.memmap(folder / "data", np.float32, "w+", shape=2**28)),
    }


@in_ways("frozen", "apply", "equinox")
def test_what_no_code_names_is_neither_walked_nor_copied(way, tmp_path):
    net = Forward(lambda self, x: self.norm(self.linear(x)), norm=torch.nn.BatchNorm1d(3))
    small = copy.deepcopy(net)
    jax.jit(bridged(way, small))(X)  # So that nothing is imported below.
    vars(net).update(unused_things(tmp_path))
    net.trainer.model = net
    tracemalloc.start()
    try:
        f = jax.jit(bridged(way, net))
        found = jax.block_until_ready([f(X), f(X)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(found, [small(tensor(X))] * 2, 1e-4)
    assert peak < 4 * 2**20


def test_a_tensor_whose_storage_was_freed_is_left_alone():
    run_script("""
        import copy
        from ways import *

        def freed():
            tensor = torch.ones(1000)
            tensor.untyped_storage().resize_(0)
            return tensor

        def forward(self, x):
            self.last = x.detach()
            return self.norm(self.linear(x))

        for way in ("frozen", "apply"):
            net = Forward(forward, norm=torch.nn.BatchNorm1d(3))
            plain = copy.deepcopy(net)
            net.shard = freed()
            net.register_buffer("other_shard", freed())
            f = bridged(way, net)
            assert_close([f(X), jax.jit(f)(X)], [plain(tensor(X))] * 2, 1e-4)
    """)


def test_a_small_list_of_layers_that_no_code_names_still_gets_the_calls_weights():
    net = Forward(lambda self, x: object.__getattribute__(self, "st" + self.suffix)[0](x))
    net.suffix, net.stages = "ages", [net.linear]
    apply, params, state = wrap_module(net)
    doubled = {name: 2 * value for name, value in params.items()}
    assert_close(apply(doubled, state, X)[0], 2 * net(tensor(X)))
    assert_like_torch(torch2jax(net), net)


@in_ways("frozen", "apply")
def test_a_trial_leaves_nothing_in_a_tensor_that_a_hook_writes_to(way):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        return self.linear(x) * self.table

    def gather(module, args):
        total.add_(args[0].detach().sum(0))

    net, total = Forward(forward, table=None), torch.zeros(3)
    net.linear.register_forward_pre_hook(gather)
    with pytest.raises(RuntimeError, match=r"keeps state in .*total"):
        jax.jit(bridged(way, net))(X)
    assert not total.any()
