import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from modes import PAIRWISE, in_modes
from support import Counted, assert_close, normal
from torch_code import OldSine

from torch2jax import set_tape_limit, torch2jax
from torch2jax._programs import tape

DEVICE = torch.empty(0).device


@pytest.fixture(autouse=True)
def empty_tape():
    set_tape_limit(0)
    set_tape_limit(None)
    yield
    set_tape_limit(None)


@pytest.fixture(params=[None, 0, 40_000], ids=["default", "off", "full"])
def any_limit(request):
    set_tape_limit(request.param)


@pytest.mark.parametrize("sine", [torch.sin, OldSine.apply])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.value_and_grad(lambda x: f(x).sum()),
        lambda f: lambda x: (jax.jacrev(lambda x: (f(x),) * 2, has_aux=True))(x),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    ],
)
def test_the_forward_runs_once(transform, sine, jit):
    counted = Counted(lambda x: sine(x) * x)
    g = jit(transform(torch2jax(counted, use_torch_vjp=sine is torch.sin)))
    assert counted.calls_in(lambda: g(normal(0, 5))) == 1


def test_the_forward_runs_once_for_a_batch_of_gradients(jit):
    counted = Counted(lambda w, x: (w * x).sin().sum())
    g = jit(jax.vmap(jax.value_and_grad(torch2jax(counted)), (None, 0)))
    assert counted.calls_in(lambda: g(normal(0, 5), normal(1, 7, 5))) == 1


def test_a_scan_of_large_graphs_runs_each_forward_once():
    counted = Counted(lambda x: x.expand(2_000_000).sin().mean() + x)
    f = torch2jax(counted)
    g = jax.jit(jax.value_and_grad(lambda x: jax.lax.scan(lambda c, _: (f(c), 0), x, length=12)[0]))
    assert counted.calls_in(lambda: g(jnp.float32(0.1))) == 12


def test_with_the_tape_off_it_runs_twice():
    set_tape_limit(0)
    counted = Counted(torch.sin)
    assert counted.calls_in(lambda f=torch2jax(counted): jax.grad(f)(jnp.ones(()))) == 2


@in_modes(PAIRWISE)
def test_pullbacks_in_any_order_twice_or_never(any_limit, mode):
    f = mode.jit(mode.wrap(torch.sin))
    xs = [normal(seed, 3) for seed in range(8)]
    pulls = [jax.vjp(f, x)[1] for x in xs]
    for index in (5, 0, 5, 7, 2):
        assert_close(pulls[index](jnp.ones(3)), jnp.cos(xs[index]))


def test_a_graph_outlives_donated_inputs(any_limit):
    f = torch2jax(lambda x: (x * x * x).sum())
    forward = jax.jit(lambda x: jax.vjp(lambda x: f(x + 1), x), donate_argnums=0)
    pulls = [forward(jnp.full(100_000, float(value)))[1] for value in range(4)]
    for value in (3, 2, 1, 0):
        assert_close(pulls[value](1.0), jnp.full(100_000, 3.0 * (value + 1) ** 2))


def test_reordered_rows_of_a_batch_of_pullbacks():
    f, xs = torch2jax(torch.sin), normal(0, 4, 3)
    pulls = jax.vmap(lambda x: jax.vjp(f, x)[1])(xs)
    flipped = jax.tree.map(lambda leaf: leaf[::-1], pulls)
    assert_close(jax.vmap(lambda pull: pull(jnp.ones(3)))(flipped), jnp.cos(xs[::-1]))


def test_a_scan_of_5000_steps(any_limit, x64):
    def loss(f):
        step = lambda c, _: (c + 1e-3 * f(c), None)
        return jax.jit(jax.value_and_grad(lambda x: jax.lax.scan(step, x, length=5000)[0].sum()))

    assert_close(loss(torch2jax(torch.sin))(normal(0, 2)), loss(jnp.sin)(normal(0, 2)), 1e-9)


class Activations:
    """A function whose graph holds 16 MB, and which counts the graphs that are still alive."""

    def __init__(self):
        self._storages = []

    def __call__(self, x):
        wide = x * torch.ones(2_000_000)
        self._storages.append(weakref.ref(wide.untyped_storage()))
        return wide.sin().mean()

    def alive(self):
        gc.collect()
        return sum(storage() is not None for storage in self._storages)


@pytest.mark.parametrize(("limit", "most"), [(None, 4), (20_000_000, 1), (1_000_000, 0)])
def test_dropped_pullbacks_do_not_pile_up(limit, most):
    set_tape_limit(limit)
    activations = Activations()
    f = torch2jax(activations, use_torch_vjp=False)
    for _ in range(30):
        jax.vjp(f, jnp.ones(()))[0].block_until_ready()
    assert activations.alive() == most
    del f
    assert activations.alive() == 0


def test_the_limit_counts_what_torch_func_saves():
    f = torch2jax(lambda x: (x * torch.ones(2_000_000)).sin().mean())
    jax.vjp(f, jnp.ones(()))[0].block_until_ready()
    assert 16e6 < tape.bytes_used(DEVICE) < 17e6


@pytest.mark.parametrize(("wrap", "alive"), [(lambda f: f, 1), (jax.checkpoint, 0)])
def test_checkpoint_frees_the_activations(wrap, alive, jit):
    activations = Activations()
    f = wrap(torch2jax(activations, use_torch_vjp=False))
    y, pull = jit(lambda x: jax.vjp(f, x))(jnp.ones(()))
    y.block_until_ready()
    assert activations.alive() == alive
    assert_close(pull(1.0), jnp.cos(1.0), 1e-4)
    assert activations.alive() == 0


def test_a_bad_limit_is_refused():
    with pytest.raises(ValueError, match="number of bytes"):
        set_tape_limit(-1)
