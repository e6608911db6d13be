"""The host runs ahead of the GPU, and no guard is lost for it."""

import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from support import Counted, assert_close, normal, tensor
from torch import nn

from rehearsal.test_order import on_two_gpus
from torch2jax import set_tape_limit, torch2jax, wrap_module
from torch2jax._runtime import pairing
from torch2jax._runtime.runner import Runner
from torch2jax._torch import late_checks


def warm_waits(gpu, step):
    for _ in range(4):
        gpu.machine.waits.clear()
        jax.block_until_ready(step())
        gpu.catch_up()
    return collections.Counter(gpu.machine.waits)


def network(dropout):
    hidden = lambda: (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(dropout))
    return nn.Sequential(*hidden(), *hidden(), nn.Linear(4, 1))


def training(dropout=0.0, inner=lambda f: f, outer=jax.jit, steps=None, keyed=False):
    apply, params, state = wrap_module(network(dropout))
    optimizer, x = optax.sgd(0.1, momentum=0.9), normal(0, 6, 4)

    @inner
    def loss(params, state, key):
        y, state = apply(params, state, x, **({"rng": key} if dropout or keyed else {}))
        return jnp.mean(y**2), state

    def step(carry, _=None):
        params, state, moments, key = carry
        key, used = jax.random.split(key)
        (value, state), slopes = jax.value_and_grad(loss, has_aux=True)(params, state, used)
        updates, moments = optimizer.update(slopes, moments)
        return (optax.apply_updates(params, updates), state, moments, key), value

    run = outer(step if steps is None else lambda carry: jax.lax.scan(step, carry, length=steps))
    return lambda carry=(params, state, optimizer.init(params), jax.random.key(0)): run(carry)


def on(function, *shape):
    return lambda x=normal(0, *shape): function(x)


def gradient(transform=lambda f: f, module=None):
    wrapped = torch2jax(module or torch.sin)
    return transform(jax.grad(lambda x: jnp.sum(wrapped(x) ** 2)))


def rows_with_dropout():
    wrapped, keys = torch2jax(nn.Dropout()), jax.random.split(jax.random.key(0), 3)
    slopes = jax.jit(jax.vmap(jax.grad(lambda x, key: jnp.sum(wrapped(x, rng=key) ** 2))))
    return on(lambda x: slopes(x, keys), 3, 4)


STEPS = {
    "BatchNorm": (training, 0),
    "BatchNorm, with a key that it does not use": (lambda: training(keyed=True), 0),
    "BatchNorm, three steps in a scan (the tokens)": (lambda: training(steps=3), 3),
    "BatchNorm and dropout (the key)": (lambda: training(0.5), 1),
    "BatchNorm, loss under an inner jit (the token)": (lambda: training(inner=jax.jit), 1),
    "BatchNorm, no jit (the token)": (lambda: training(outer=lambda f: f), 1),
    "BatchNorm under jax.checkpoint (the token)": (lambda: training(inner=jax.checkpoint), 1),
    "vmap(grad)": (lambda: on(jax.jit(gradient(jax.vmap)), 3, 4), 0),
    "vmap(grad) with dropout (the keys)": (rows_with_dropout, 1),
    "A frozen module on the CPU": (lambda: on(jax.jit(gradient(module=network(0))), 3, 4), 0),
    "argmax (the range of int64)": (lambda: on(jax.jit(torch2jax(torch.argmax)), 4), 1),
    "Two GPUs (each call, and each token)": (lambda: on(on_two_gpus(gradient()), 4), 6),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_waits_of_a_warm_step(gpu, name, record_property):
    make, expected = STEPS[name]
    waits = warm_waits(gpu, make())
    assert waits.total() == expected, waits
    record_property(name, waits.total())


def test_steps_in_a_scan_train_as_torch_does(gpu):
    torch.manual_seed(0)
    (params, state, *_), losses = training(steps=5)()
    torch.manual_seed(0)
    net, expected = network(0.0), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        expected.append(net(tensor(normal(0, 6, 4))).square().mean())
        expected[-1].backward()
        optimizer.step()
    assert_close((losses, params | state), (torch.stack(expected), dict(net.state_dict())), 1e-4)


# A backward that does not read its token must still get its own forward's graph.


def slope(f, x, cotangent=1.0):
    y, pullback = jax.vjp(f, x)
    return y + pullback(cotangent * y)[0]


def scanned(f, x, **options):
    return jax.lax.scan(lambda x, _: (slope(f, x) / 2, x), x, length=5, **options)


def independent_rows(f, x):
    return jax.lax.scan(lambda _, row: (None, slope(f, row)), None, x, unroll=4)[1]


def in_a_while_loop(f, x):
    body = lambda carry: (carry[0] + 1, slope(f, carry[1]) / 2)
    return jax.lax.while_loop(lambda carry: carry[0] < 4, body, (0, x))


def one_function_called_often(f, x):
    """XLA could merge the forwards that have equal operands, and drop the unused backward."""
    inner = jax.jit(lambda x, cotangent: (f(x), slope(f, x, cotangent)))
    return inner(x, 1.0), inner(2 * x, 2.0)[0], inner(3 * x, x), inner(x, inner(-x, 3.0)[1])


def invariant_forward(f, x):
    """XLA could hoist one forward out of the loop, and not the other."""
    inner = jax.jit(lambda x, cotangent: slope(f, x, cotangent))
    return jax.lax.fori_loop(0, 3, lambda _, y: inner(x, jnp.tanh(inner(y, 1.0))), x)


def pulled_twice_in_a_loop(f, x):
    def body(_, x):
        y, pullback = jax.vjp(f, x)
        return pullback(y)[0] + pullback(x)[0]

    return jax.lax.fori_loop(0, 4, body, x, unroll=2)


def pulled_in_a_loop_or_a_branch(f, x):
    def body(step, x):
        y, pullback = jax.vjp(f, x)
        y = jax.lax.cond(step % 2, lambda y: pullback(y)[0], jnp.cos, y)
        return jax.lax.fori_loop(0, step, lambda _, y: pullback(y)[0] + 1, y)

    return jax.lax.fori_loop(0, 4, body, x)


def through_a_scan(f, x):
    return slope(lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=4)[0], x)


def reordered_rows(f, x):
    y, pullbacks = jax.vmap(lambda row: jax.vjp(f, row))(x)
    return jax.vmap(lambda pull, c: pull(c))(jax.tree.map(lambda r: r[::-1], pullbacks), y)


def pulled_in_another_order(f, x):
    ys, pullbacks = zip(*(jax.vjp(f, scale * x) for scale in (1, 2, 3)), strict=True)
    return ys, [pullbacks[index](ys[index]) for index in (1, 0, 2, 1)]


PROGRAMS = {
    "one step": slope,
    "pulled in another order": pulled_in_another_order,
    "scan": scanned,
    "unrolled scan": lambda f, x: scanned(f, x, unroll=2),
    "unrolled rows": independent_rows,
    "while": in_a_while_loop,
    "one function called often": one_function_called_often,
    "invariant forward": invariant_forward,
    "pulled twice": pulled_twice_in_a_loop,
    "pulled in a loop or a branch": pulled_in_a_loop_or_a_branch,
    "through a scan": through_a_scan,
    "rows": lambda f, x: jax.vmap(lambda row: slope(f, row))(x),
    "reordered rows": reordered_rows,
    "jacobian": lambda f, x: jax.jacrev(lambda x: f(x) ** 2)(x),
    "hessian product": lambda f, x: jax.jvp(lambda x: slope(f, x), (x,), (x,)),
}


@pytest.mark.parametrize("vmap_method", ["auto", "sequential"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_backward_gets_the_graph_of_its_own_forward(name, vmap_method, optimized):
    program, wrapped = PROGRAMS[name], torch2jax(torch.sin, vmap_method=vmap_method)
    if vmap_method == "sequential":  # Each row then has a graph of its own.
        wrapped = jax.vmap(wrapped)
    ours, native = (jax.jit(lambda x, f=f: program(f, x)) for f in (wrapped, jnp.sin))
    for seed in range(3):
        assert_close(ours(normal(seed, 4, 2)), native(normal(seed, 4, 2)), 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiler_that_repeats_calls_changes_no_result(name, monkeypatch, optimized):
    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: (run(*args), run(*args))[1])
    program, wrapped = PROGRAMS[name], torch2jax(torch.sin)
    ours, native = (jax.jit(lambda x, f=f: program(f, x)) for f in (wrapped, jnp.sin))
    for seed in range(3):
        assert_close(ours(normal(seed, 4, 2)), native(normal(seed, 4, 2)), 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_forward_that_a_run_asks_for_once_has_a_site(name, monkeypatch, optimized):
    """That is why no order of the calls can mislead a backward."""
    sites, end_forward = [], pairing.end_forward
    monkeypatch.setattr(
        pairing, "end_forward", lambda site, *rest: (sites.append(site), end_forward(site, *rest))
    )
    jax.block_until_ready(
        jax.jit(lambda x: PROGRAMS[name](torch2jax(torch.sin), x))(normal(0, 4, 2))
    )
    assert len(sites) == len(set(sites))
    assert sites or name != "one step"


@pytest.mark.parametrize("limit", [None, 0], ids=["taped", "recomputed"])
def test_a_step_neither_waits_nor_runs_a_forward_for_nothing(gpu, limit):
    """A backward that runs its forward again waits once, to see that the two agree."""
    set_tape_limit(limit)
    counted = Counted(torch.sin)
    step = on(jax.jit(lambda x, f=torch2jax(counted): slope(f, slope(f, x))), 3)
    assert warm_waits(gpu, step).total() == (0 if limit is None else 2)
    assert counted.calls_in(step) == (2 if limit is None else 4)


def test_forwards_without_a_backward_do_not_pile_up_and_a_forgotten_one_is_read(gpu, monkeypatch):
    monkeypatch.setattr(pairing, "_serials", {})
    monkeypatch.setattr(pairing, "MOST_SITES", 1)
    sine, x = torch2jax(torch.sin), normal(0, 3)
    jax.block_until_ready([jax.vjp(sine, x) for _ in range(3)])
    assert len(pairing._serials) == 1
    twice = lambda f: jax.jit(jax.grad(lambda x: jnp.sum(f(f(x)) ** 2)))
    step = twice(sine)
    assert warm_waits(gpu, lambda: step(x)).total() == 1
    assert_close(step(x), twice(jnp.sin)(x))


def test_a_step_that_failed_between_its_two_calls_does_not_mislead_the_next():
    def checked(x):
        if x.max() > 0.99:
            raise ValueError("too large")
        return x

    sine, check = torch2jax(torch.sin), torch2jax(checked)
    step = jax.jit(jax.grad(lambda x: jnp.sum(check(sine(x)) ** 2)))
    with pytest.raises((RuntimeError, ValueError), match="too large"):
        step(jnp.full(2, np.pi / 2)).block_until_ready()
    assert_close(step(jnp.full(2, 0.3)), np.full(2, np.sin(0.6)))


# Guards that were moved off the critical path.


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * torch.rand_like(cotangent)


LATE_DRAWS = {
    "a draw": lambda x: x * torch.rand_like(x) if x[0] > 1 else x,
    "the seed": lambda x: x * (torch.initial_seed() % 97) if x[0] > 1 else x,
    "in the backward": lambda x: NoisyBackward.apply(x),
}


@pytest.mark.parametrize("name", LATE_DRAWS)
def test_a_draw_that_tracing_did_not_see_still_follows_its_key(name):
    def scanned(**options):
        f = torch2jax(LATE_DRAWS[name], use_torch_vjp=False, **options)
        total = lambda xs: jax.lax.map(lambda row: f(row[0], rng=row[1]), (xs, keys)).sum()
        return jax.jit(jax.value_and_grad(total))

    keys = jax.random.split(jax.random.key(0), 3)
    probed, always_reads = scanned(), scanned(output_shapes=lambda x: x)
    for value in (0.5, 2.0, 2.0):
        assert_close(probed(jnp.full((3, 4), value)), always_reads(jnp.full((3, 4), value)), 0)
    assert len(np.unique(probed(jnp.full((3, 4), 2.0))[1], axis=0)) == 3


def overflow_a_counter():
    apply, params, state = wrap_module(nn.BatchNorm1d(2))
    step = jax.jit(lambda state: apply(params, state, normal(0, 3, 2)))
    jax.block_until_ready(step(state))
    jax.block_until_ready(step(state | {"num_batches_tracked": jnp.array(2**31 - 1)}))
    return lambda: jax.block_until_ready(step(state))


def test_a_counter_that_overflows_fails_a_later_call(gpu):
    step = overflow_a_counter()
    step()  # The GPU has not got that far.
    gpu.catch_up()
    with pytest.raises((RuntimeError, ValueError), match=r"earlier call.*num_batches_tracked"):
        step()
    assert step()[1]["num_batches_tracked"] == 1


def test_a_counter_that_overflows_in_the_last_call_is_reported_at_exit(gpu):
    overflow_a_counter()
    with pytest.raises(RuntimeError, match=r"earlier call.*num_batches_tracked"):
        late_checks.raise_the_rest()


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.weight.detach().mul_(2),
        lambda net: net.weight.data[77, 3].add_(1),
        lambda net: setattr(net.weight, "data", net.weight.data.flip(0)),
        lambda net: setattr(net, "bias", nn.Parameter(net.bias + 1)),
    ],
    ids=["in place", "one number through .data", "new .data", "new parameter"],
)
def test_a_frozen_module_is_uploaded_again_when_it_has_changed(gpu, change):
    net, x = nn.Linear(128, 128), normal(0, 128)
    step = jax.jit(torch2jax(net))
    assert not warm_waits(gpu, lambda: step(x))
    change(net)
    assert_close(step(x), net(tensor(x)))
    assert len(gpu.machine.waits) == 1


def test_a_frozen_modules_sparse_buffer_is_moved_as_it_is_in_each_call(gpu):
    net, x = nn.Identity(), normal(0, 3, 2)
    net.register_buffer("matrix", torch.eye(3).flip(0).to_sparse())
    net.register_forward_hook(lambda net, _, y: net.matrix.to_dense() @ y)
    step = jax.jit(torch2jax(net))
    for scale in (1, 2):
        assert_close(step(x), scale * x[::-1])
        net.matrix.mul_(2)


def test_a_frozen_module_on_the_gpu_is_used_where_it_is(gpu):
    net, x = nn.Linear(3, 3), normal(0, 3)
    expected = copy.deepcopy(net)(tensor(x))
    for parameter in net.parameters():
        gpu.cuda.allocate(parameter)
    step = jax.jit(torch2jax(net))
    assert not warm_waits(gpu, lambda: step(x))
    assert_close(step(x), expected)
