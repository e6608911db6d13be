"""Modes, methods, hooks and plain attributes of a wrapped module."""

import collections
import copy
import os
import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from torch2jax import _modules, _settings, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

X, ROWS = normal(0, 4, 3), normal(1, 3, 4, 3)


def loss_of(apply, state):
    return lambda params, x: (apply(params, state, x)[0] ** 2).sum()


def torch_grads(net, *xs):
    net.zero_grad()
    sum(net(tensor(x)).square().sum() for x in xs).backward()
    return {name: weight.grad.clone() for name, weight in net.named_parameters()}


def stack(trees):
    return {name: torch.stack([tree[name] for tree in trees]) for name in trees[0]}


# Modes and methods


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.norm = nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3)
        self.encoder = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x, train=1.0, training=0.0):
        return train * self.norm(self.encoder(self.fixed(x))) + training


def test_one_wrap_trains_and_evaluates(jit):
    net = Block()
    apply, params, state = wrap_module(net)
    assert apply.eval.train is apply.train and apply.eval is apply.eval
    y, state = jit(apply)(params, state, X, train=2.0, training=3.0)
    assert_close([y, state], [net(tensor(X), 2.0, 3.0), dict(net.named_buffers())])
    assert state["fixed.num_batches_tracked"] == 0
    stored = pickle.loads(pickle.dumps(apply.eval))
    trained = copy.deepcopy(net).train()(tensor(X))
    expected = [net.eval()(tensor(X)), state]
    assert_close([jit(f)(params, state, X) for f in (apply.eval, stored)], [expected] * 2)
    assert_close(stored.train(params, state, X)[0], trained)
    assert_close(jax.grad(loss_of(apply.eval, state))(params, X), torch_grads(net, X))


def test_a_modules_own_train_method_decides_the_other_mode():
    class KeepsFixed(Block):
        def train(self, mode=True):
            super().train(mode)
            self.fixed.eval().requires_grad_(False)
            return self

    net = KeepsFixed().eval()
    apply, params, state = wrap_module(net)
    found = apply.train(params, state, X)
    assert not net.training
    assert_close(found[0], net.train()(tensor(X)))
    assert (found[1]["fixed.num_batches_tracked"], found[1]["norm.num_batches_tracked"]) == (0, 1)


@pytest.mark.parametrize("work", [lambda w: w.data.add_(1), lambda w: w.requires_grad_(False)])
def test_a_train_method_that_works_on_weights_is_refused(work):
    class Merging(nn.Linear):
        def train(self, mode=True):
            work(self.weight)

    net = Merging(3, 1)
    before = net.weight.clone()
    with pytest.raises(ValueError, match=r"Call .eval\(\) on it in torch, and wrap it again"):
        _ = wrap_module(net)[0].eval
    assert torch.equal(net.weight, before) and net.weight.requires_grad


@pytest.mark.parametrize(
    "method",
    [
        lambda net: "encoder.forward",
        lambda net: "encoder",
        lambda net: lambda net, x: net.encoder(x),
        lambda net: lambda net: net.encoder.forward,
        lambda net: net.encoder.forward,
        lambda net: net.encoder,
    ],
)
def test_method_is_a_dotted_name_or_a_function(method):
    net = Block()
    apply, params, state = wrap_module(net, method=method(net))
    params["encoder.0.bias"] += 1
    twin = copy.deepcopy(net.encoder)
    twin[0].bias.data += 1
    grads = jax.jit(jax.grad(loss_of(apply, state)))(params, X)
    assert_close(grads["encoder.0.weight"], torch_grads(twin, X)["0.weight"])


@pytest.mark.parametrize("method", ["encoder.missing", "training", 3, nn.Tanh().forward])
def test_a_method_that_the_module_lacks_is_refused(method):
    with pytest.raises(AttributeError, match="Block has no method"):
        wrap_module(Block(), method=method)


# Hooks


def mlp(hook):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    net[0].weight.register_hook(hook)
    net[0].weight.register_hook(lambda grad: grad / 2)
    return net


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2, "vmap_method": "sequential"}])
def test_a_parameters_hook_sees_the_gradient_that_it_sees_in_torch(options, jit):
    net = mlp(lambda grad: grad.clamp_(-0.5, 0.5))
    apply, params, state = wrap_module(net, **options)
    loss, rows = loss_of(apply, state), [torch_grads(net, row) for row in ROWS]
    for grad in (jax.grad(loss), jax.grad(jax.checkpoint(loss)), jax.grad(jax.jit(loss))):
        assert_close([jit(grad)(params, ROWS[0]) for _ in range(2)], [rows[0]] * 2)
    assert_close(jit(jax.vmap(jax.grad(loss), (None, 0)))(params, ROWS), stack(rows))
    summed = lambda axis: jit(jax.grad(lambda p: jax.vmap(loss, (axis, 0))(p, ROWS).sum()))
    assert_close(summed(None)(params), torch_grads(net, *ROWS))
    members = jax.tree.map(lambda weight: jnp.stack([weight] * 3), params)
    assert_close(summed(0)(members), stack(rows))


def test_a_mask_holds_in_forward_mode_and_in_hessian_products():
    net = mlp(lambda grad: grad.tril())
    apply, params, state = wrap_module(net)
    loss = lambda params: loss_of(apply, state)(params, X)
    assert_close(jax.jacfwd(loss)(params), torch_grads(net, X))

    weights, ones = dict(net.named_parameters()), jax.tree.map(jnp.ones_like, params)
    slopes = torch.autograd.grad(
        net(tensor(X)).square().sum(), [*weights.values()], create_graph=True
    )
    products = torch.autograd.grad(sum(slope.sum() for slope in slopes), [*weights.values()])
    forward = jax.jvp(jax.grad(loss), (params,), (ones,))[1]
    (reverse,) = jax.vjp(jax.grad(loss), params)[1](ones)
    assert_close([forward, reverse], [dict(zip(weights, products, strict=True))] * 2, 1e-4)


def test_forward_mode_through_a_hook_that_is_not_linear_is_refused():
    apply, params, state = wrap_module(mlp(lambda grad: grad.sign()))
    with pytest.raises(RuntimeError, match="not linear in its cotangent"):
        jax.block_until_ready(jax.jvp(lambda p: apply(p, state, X)[0], (params,), (params,)))


def test_a_hook_that_could_never_run_is_refused():
    net = mlp(lambda grad: grad)
    net[2].bias.register_post_accumulate_grad_hook(lambda bias: None)
    with pytest.raises(ValueError, match=r"2.bias has a post-accumulate-grad hook.*register_hook"):
        wrap_module(net)


@pytest.mark.parametrize("duplicate", [lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy])
def test_a_stored_apply_keeps_the_hooks_of_its_parameters(duplicate):
    net = nn.Linear(3, 3)
    net.weight.register_hook(torch.tril)
    net.weight.register_hook(torch.neg)
    apply, params, state = wrap_module(net)
    assert_close(jax.grad(loss_of(duplicate(apply), state))(params, X), torch_grads(net, X))


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "backward_hook"])
def test_a_modules_backward_hook_runs(kind):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    getattr(net[1], f"register_{kind}")(lambda _, grads, *rest: (3 * grads[0],))
    apply, params, state = wrap_module(net)
    loss, rows = loss_of(apply, state), [torch_grads(net, row) for row in ROWS]
    summed = jax.grad(lambda params: jax.vmap(loss, (None, 0))(params, ROWS).sum())
    assert_close(summed(params), torch_grads(net, *ROWS))
    assert_close(jax.vmap(jax.grad(loss), (None, 0))(params, ROWS), stack(rows))
    assert_close(jax.grad(loss)(params, ROWS[0]), rows[0])


# Plain attributes


class Changes(nn.Module):
    """Its result has the `reading` that it found, before its `statement` ran."""

    default = 0

    def __init__(self, statement, reading="1"):
        super().__init__()
        self.statement, self.reading, self.scale = statement, reading, nn.Parameter(torch.ones(()))
        self.steps, self.rate, self.total, self.ready = 0, 1.0, torch.zeros(()), False
        self.history, self.counts, self.seen = [], {"calls": 0}, collections.Counter()
        self.cache, self.tables, self.positions = None, {}, torch.arange(4.0)

    def forward(self, x):
        names = {"self": self, "x": x.detach(), "torch": torch}
        y = self.scale * x * (1 + eval(self.reading, names))
        exec(self.statement, names)
        return y


def values_and_slopes(net, *xs, frozen=False):
    if frozen:
        f = torch2jax(net)
    else:
        apply, params, state = wrap_module(net)
        f = lambda x: jax.tree.leaves(apply(params, state, x)[0])[0]
    grad = jax.jit(jax.grad(lambda x: jnp.sin(f(x)).sum()))
    return [jax.block_until_ready([f(x), grad(x)]) for x in xs]


@pytest.mark.parametrize(
    ("statement", "reading", "name"),
    [
        ("self.steps += 1", "self.steps", "steps"),
        ("self.default += 1", "self.default", "default"),
        ("self.rate *= 0.9", "self.rate", "rate"),
        ("self.ready = True", "self.ready", "ready"),
        ("self.steps = self.steps + x.sum()", "self.steps", "steps"),
        ("self.total = self.total + x.sum()", "self.total", "total"),
        ("self.total += 1", "self.total", "total"),
        ("self.counts['calls'] += 1", "self.counts['calls']", "counts.calls"),
        ("self.seen['x'] += 1", "self.seen['x']", "seen.x"),
        ("self.steps += 1; self.cache = torch.ones(4)", "self.steps", "steps"),
        ("if x.max() > 100: self.steps += 1", "self.steps", "steps"),
    ],
)
def test_an_attribute_that_would_be_lost_is_refused(statement, reading, name):
    net = nn.Sequential(nn.Identity(), nn.Sequential(Changes(statement, reading)))
    message = rf"changes 1.0.{name} when.*mutable=\('1.0.{name}',\)"
    with pytest.raises((RuntimeError, ValueError), match=message):
        values_and_slopes(net, X, X, 1000 * X)


def test_a_list_that_would_be_lost_is_refused():
    with pytest.raises(RuntimeError, match=r"changes history when.*Keep its values in a buffer"):
        values_and_slopes(Changes("self.history.append(1)", "len(self.history)"), X)


def test_a_frozen_module_that_would_lose_an_attribute_is_refused():
    with pytest.raises(RuntimeError, match=r"changes steps when.*wrap_module\(module, mutable="):
        values_and_slopes(Changes("self.steps += 1", "self.steps"), X, frozen=True)


ORDINARY = {
    "cache": lambda: Changes("if self.cache is None: self.cache = self.scale * x"),
    "record": lambda: Changes("self.history.append(x.sum()); self.total = x.mean()"),
    "keyed cache": lambda: Changes("self.tables.setdefault(len(x), torch.ones(4))"),
    "cache and length": lambda: Changes("self.steps, self.cache = len(x), torch.ones(len(x))"),
    "cache and flag": lambda: Changes("self.ready, self.cache = True, torch.ones(2)"),
    "equal values": lambda: Changes("self.positions, self.rate = torch.arange(4.0), 2 / 2"),
    "LSTM": lambda: nn.LSTM(3, 2),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(3, 2), "weight", 0.5),
    "batch norm": Block,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ORDINARY)
def test_caches_and_records_are_no_lost_state(name):
    def make():
        torch.manual_seed(0)
        return ORDINARY[name]()

    x = tensor(X, requires_grad=True)
    y = jax.tree.leaves(make()(x))[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*buffer")
        found = values_and_slopes(make(), X, X)
    assert_close(found, [[y, torch.autograd.grad(y.sin().sum(), x)]] * 2, 1e-4)


# Checks on every call


@pytest.mark.parametrize("use_torch_vjp", [True, False])
@pytest.mark.parametrize("message", ["own bias instead of", "creates extra when"])
def test_a_fault_on_a_branch_first_taken_later_is_refused(message, use_torch_vjp):
    outside = []

    class Late(nn.Linear):
        def forward(self, x):
            if x.max() > 100 and "bias" in message:
                return outside[0].bias * x
            if x.max() > 100:
                self.register_buffer("extra", torch.ones(()))
            return super().forward(x)

    outside.append(Late(3, 3))
    apply, params, state = wrap_module(outside[0], use_torch_vjp=use_torch_vjp)
    loss = loss_of(apply, state)
    for f in (jax.jit(loss), jax.jit(jax.grad(loss))):
        jax.block_until_ready([f(params, X) for _ in range(3)])
        with pytest.raises((RuntimeError, ValueError), match=message):
            jax.block_until_ready(f(params, 1000 * X))


@pytest.mark.cpu_only("traces the main thread")
def test_an_interrupt_at_any_line_is_raised_and_spoils_no_later_call(monkeypatch):
    class Caching(nn.Linear):
        cache = None

        def forward(self, x):
            if self.cache is None:
                self.cache = self.weight.exp()
            return checkpoint(super().forward, x, use_reentrant=False) @ self.cache

    monkeypatch.setattr(_settings, "DISABLED", {"worker_thread"})  # It is not traced.
    net, folder = Caching(3, 3), os.path.dirname(_modules.__file__)
    apply, params, state = wrap_module(net, use_torch_vjp=False)
    value_and_grad = jax.jit(jax.value_and_grad(loss_of(apply, state)))
    swallowed = []
    monkeypatch.setattr(sys, "unraisablehook", swallowed.append)

    @jax.jit
    @jax.value_and_grad
    def native(params):
        return (((X @ params["weight"].T + params["bias"]) @ jnp.exp(params["weight"])) ** 2).sum()

    def step(scale):
        scaled = jax.block_until_ready({name: scale * value for name, value in params.items()})
        assert_close(value_and_grad(scaled, X), native(scaled), 1e-4)

    def interrupt(frame, event, _):
        if frame.f_code.co_filename.startswith(folder):
            if event == "line" and next(lines) == line:
                reached.append(f"{frame.f_code.co_qualname}, line {frame.f_lineno}")
                raise KeyboardInterrupt
            return interrupt

    for _ in range(3):
        step(1.0)
    for line in range(10_000):
        lines, reached = iter(range(10_000)), []
        sys.settrace(interrupt)
        try:
            step(2.0)
        except KeyboardInterrupt:
            pass
        else:
            assert not reached and line > 50
            break
        finally:
            sys.settrace(None)
        step(0.5)
    assert not swallowed
