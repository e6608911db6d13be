"""A derivative is that of the function which ran, or an error. It is never silently another."""

import concurrent.futures
import queue
import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import Counted, assert_close, normal, tensor
from torch import nn
from ways import Forward, X, assert_like_torch, bridged, in_ways

from torch2jax import set_tape_limit, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")


@pytest.fixture
def no_tape():
    set_tape_limit(0)
    yield
    set_tape_limit(None)


class ForceField(nn.Module):
    def __init__(self, by_backward=False):
        super().__init__()
        self.linear, self.by_backward = nn.Linear(3, 3), by_backward

    def forward(self, x, training=False):
        x.requires_grad_()
        energy = self.linear(x).sin().sum()
        (slope,) = torch.autograd.grad(energy, x, retain_graph=True, create_graph=training)
        return {"energy": energy, "forces": -slope}


DERIVATIVES = {
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "vmap": lambda f: jax.vmap(jax.jacrev(f)),
    "scan": lambda f: jax.grad(lambda x: jax.lax.map(f, x).sum()),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@in_ways("closure", "apply")
def test_forces_without_a_graph_have_no_derivative_but_the_energy_has(way, derivative):
    net, transform = ForceField(), DERIVATIVES[derivative]
    f, (weight, bias) = bridged(way, net), (jnp.asarray(w.detach()) for w in net.parameters())

    def energy(x):
        return jnp.sin(x @ weight.T + bias).sum()

    step = jax.jit(transform(lambda x: f(x)["forces"]))
    for _ in range(2):
        with pytest.raises(Exception, match=r"forces.*create_graph=True"):
            step(X).block_until_ready()
    assert_close(jax.jit(transform(lambda x: f(x)["energy"]))(X), transform(energy)(X))
    if way == "apply":
        fixed = jax.jit(transform(lambda x: f(x, True)["forces"]))
        assert_close(fixed(X), jax.jit(transform(lambda x: -jax.grad(energy)(x)))(X), 1e-4)


def test_forces_without_a_graph_may_be_constants_beside_a_loss(jit):
    net = ForceField()
    apply, params, state = wrap_module(net)

    def loss(params):
        found = apply(params, state, X)[0]
        return found["energy"] * jax.lax.stop_gradient(found["forces"]).sum(), found

    expected = net(tensor(X))
    (expected["energy"] * expected["forces"].sum()).backward()
    grads, found = jit(jax.grad(loss, has_aux=True))(params)
    assert_close(dict(found), expected)
    assert_close(grads, {name: weight.grad for name, weight in net.named_parameters()})


def by_backward(x):
    own = x.detach().requires_grad_()
    own.sin().sum().backward()
    return own.grad


def by_jacobian(x):
    return torch.autograd.functional.jacobian(lambda x: x.sin().sum(), x)


def by_early_import(x, grad=torch.autograd.grad):
    return grad(x.requires_grad_().sin().sum(), x)[0]


@pytest.mark.parametrize("slope", [by_backward, by_jacobian, by_early_import])
def test_any_inner_gradient_without_a_graph_is_named(slope, jit):
    f = torch2jax(lambda x: (slope(x) ** 2).sum())
    assert_close(jit(f)(X), (jnp.cos(X) ** 2).sum())
    with pytest.raises(Exception, match="create_graph=True"):
        jit(jax.grad(f))(X).block_until_ready()


CHANGES = {
    "in place": lambda held: held["scale"].mul_(2),
    "data": lambda held: held["scale"].data.mul_(2),
    "replaced": lambda held: held.update(scale=held["scale"] + 1),
    "reordered": lambda held: held["scale"].copy_(held["scale"].flip(0)),
}


@pytest.mark.parametrize("size", [3, 2**15])
@pytest.mark.parametrize("change", CHANGES)
def test_a_repeat_that_disagrees_with_its_forward_is_an_error(change, size, no_tape, jit):
    held = {"scale": torch.linspace(1, 2, size)}
    f, x = jit(torch2jax(lambda x: x * held["scale"])), jnp.ones(size)
    for _ in range(2):
        _, pull = jax.vjp(f, x)
        assert_close(pull(x), held["scale"])
    CHANGES[change](held)
    with pytest.raises(Exception, match="gradient would be that of another function"):
        jax.block_until_ready(pull(x))
    assert_close(jax.vjp(f, x)[1](x), held["scale"])


@pytest.mark.parametrize("way", ["closure", "frozen"])
@pytest.mark.parametrize("pulls_before", [0, 1])
def test_a_weight_that_changes_before_a_pull_gives_no_other_gradient(way, pulls_before):
    net = nn.Linear(3, 3)
    y, pull = jax.vjp(bridged(way, net), X)
    for _ in range(pulls_before):
        jax.block_until_ready(pull(y))
    with torch.no_grad():
        net.weight.mul_(2)
    with pytest.raises(Exception, match="another function"):
        jax.block_until_ready(pull(y))


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.random()])
def test_a_draw_that_first_comes_in_a_later_gradient_needs_a_key(draw):
    f = torch2jax(lambda x: (x * (draw() if x.max() > 100 else 1.0)).sum())
    step = jax.jit(jax.value_and_grad(jax.checkpoint(lambda x, key=None: f(x, rng=key))))
    jax.block_until_ready([step(X), step(X), step(X)])
    large = jnp.full((4, 3), 200.0)
    with pytest.raises(Exception, match="rng=key"):
        jax.block_until_ready(step(large))
    value, grad = step(large, jax.random.key(0))
    assert_close(value, (large * grad).sum())


@pytest.fixture
def on_waiting_thread():
    """A thread that was started earlier, and whose queues tell `threading` nothing."""
    work, done = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while job := work.get():
            try:
                done.put(job())
            except Exception as error:
                done.put(error)

    def run(job):
        work.put(job)
        if isinstance(result := done.get(), Exception):
            raise result
        return result

    (thread := threading.Thread(target=serve)).start()
    yield run
    work.put(None), thread.join()


@in_ways("closure", "apply")
@pytest.mark.parametrize("part", ["all", "a term", "the start"])
def test_work_on_a_waiting_thread_has_its_gradient(way, part, on_waiting_thread):
    def forward(self, x):
        if part == "all":
            return on_waiting_thread(lambda: self.linear(x).sin())
        if part == "a term":
            y = self.linear(x)
            return y + on_waiting_thread(lambda: y.sin())
        return self.linear(on_waiting_thread(lambda: x * x))

    net = Forward(forward)
    assert_like_torch(bridged(way, net), net)


def test_work_on_a_waiting_thread_has_higher_derivatives(on_waiting_thread):
    f = torch2jax(lambda x: (x * on_waiting_thread(lambda: x.sin())).sum())
    for transform in (jax.hessian, jax.jacfwd, lambda f: jax.vmap(jax.grad(f))):
        assert_close(jax.jit(transform(f))(X), transform(lambda x: (x * jnp.sin(x)).sum())(X))


def next_node_number():
    """Each thread counts the autograd nodes that it makes."""
    return (torch.ones((), requires_grad=True) + 1).grad_fn._sequence_nr()


def skip_to_node_number(number):
    while next_node_number() < number:
        pass


def handed_over(run, lead):
    """Has the other thread compute, with its count of nodes `lead` ahead of this thread's."""

    def compute(job):
        skip_to_node_number(run(next_node_number) + 8)
        own = next_node_number()
        return run(lambda: skip_to_node_number(own + lead) or job())

    return compute


# Each has the gradient 1 + cos(w) in `w`, times the row `x`.
HANDED_OVER = {
    "a term": lambda other, w, x: ((other(w.sin) + w) * x).sum(),
    "from a result": lambda other, w, x: ((other((1 * w).sin) + w) * x).sum(),
    "in place": lambda other, w, x: ((y := w.clone(), other(lambda: y.add_(w.sin())))[0] * x).sum(),
    "straight to the rows": lambda other, w, x: (other(w.sin) * x + w * x).sum(),
}


@pytest.mark.parametrize("lead", [-3, 0, 1, 2])
@pytest.mark.parametrize("name", HANDED_OVER)
def test_a_waiting_threads_term_counts_whatever_its_nodes_numbers(name, lead, on_waiting_thread):
    other, w = handed_over(on_waiting_thread, lead), X[0]
    wrapped = lambda: torch2jax(lambda w, x: HANDED_OVER[name](other, w, x))
    assert_close(jax.grad(wrapped())(w, X[1]), (1 + jnp.cos(w)) * X[1])
    assert_close(jax.vmap(jax.grad(wrapped()), (None, 0))(w, X), (1 + jnp.cos(w)) * X)


@pytest.mark.parametrize("second", [jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))])
def test_a_waiting_threads_term_that_is_only_added_has_its_hessian(second, on_waiting_thread):
    f = torch2jax(lambda x: (x * x + on_waiting_thread(x.sin)).sum())
    assert_close(jax.jit(second(f))(X[0]), jnp.diag(2 - jnp.sin(X[0])))


def test_an_idle_thread_costs_no_strategy(on_waiting_thread):
    net = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.LayerNorm(3))
    captured = nn.Linear(3, 3)
    loss = Counted(lambda p, x: captured(torch.func.functional_call(net, p, x)).sin().sum())
    params = wrap_module(net)[1]
    slopes = jax.jit(jax.vmap(jax.grad(torch2jax(loss)), (None, 0)))
    assert loss.calls_in(lambda: slopes(params, X)) == 1


def test_rows_of_a_module_stay_batched_beside_an_idle_thread(on_waiting_thread):
    calls = queue.SimpleQueue()
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.LayerNorm(3))
    net.register_forward_hook(lambda *_: calls.put(None))
    apply, params, state = wrap_module(net)
    slope = jax.grad(lambda params, x, key: apply(params, state, x, rng=key)[0].var())
    slopes, keys = jax.jit(jax.vmap(slope, (None, 0, 0))), jax.random.split(jax.random.key(0), 4)
    for _ in range(3):
        before = calls.qsize()
        jax.block_until_ready(slopes(params, X, keys))
    assert calls.qsize() == before + 1


@pytest.mark.parametrize("size", [3, 2**15])
def test_a_thread_pool_that_is_first_used_in_a_later_call(size):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:

        def f(x):
            return (x + (sum(pool.map(torch.sin, [x, x])) if x[0] > 100 else 0)).sum()

        step, x = jax.jit(jax.grad(torch2jax(f))), normal(0, size)
        for large in (False, False, True, True, False):
            given = x.at[0].set(200.0) if large else x
            assert_close(step(given), 1 + 2 * large * jnp.cos(given))
