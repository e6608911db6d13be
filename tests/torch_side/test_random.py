import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from modes import PAIRWISE, in_modes
from seeds import go_on_from
from support import assert_close, normal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch2jax import set_tape_limit, torch2jax
from torch2jax._torch import seeding

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

KEY = jax.random.key(0)
ONES = jnp.ones(64)


def dropout(x):
    return F.dropout(x, 0.5)


DROPOUTS = {
    "plain": dropout,
    "checkpoint": lambda x: checkpoint(lambda x: dropout(dropout(x)), x, use_reentrant=False),
}


@pytest.fixture(params=[None, 0], ids=["tape", "no tape"])
def any_tape(request):
    set_tape_limit(request.param)
    yield
    set_tape_limit(None)


@in_modes(PAIRWISE)
@pytest.mark.parametrize("name", DROPOUTS)
def test_backward_sees_the_forwards_dropout_mask(name, any_tape, mode):
    # On ones, a dropout's value is its mask, and so is its gradient.
    f = lambda x, wrapped=mode.wrap(DROPOUTS[name]): wrapped(x, rng=KEY)
    mask = f(ONES)
    assert 0 < (mask == 0).sum() < 64
    scanned = lambda x: jax.lax.scan(lambda c, _: (c, f(x)), 0, length=3)[1].mean(0)
    for g in map(mode.jit, (f, jax.checkpoint(f), scanned)):
        y, pull = jax.vjp(g, ONES)
        assert_close([y, pull(ONES), pull(ONES), jax.jvp(g, (ONES,), (ONES,))], [mask] * 5)


def test_a_key_gives_plain_torchs_draw_and_leaves_its_generator(mode, request):
    starts = []

    def draw(x):
        starts.append((torch.initial_seed(), torch.get_rng_state()))
        return dropout(x) + torch.randn(64), torch.randperm(9), torch.poisson(x), torch.rand_like(x)

    f = mode.jit(mode.wrap(draw))
    for key in jax.random.split(KEY, 3):
        before = torch.get_rng_state()
        found = jax.block_until_ready(f(ONES, rng=key))
        assert torch.equal(torch.get_rng_state(), before)
        torch.manual_seed(starts[-1][0])  # For a GPU's generator.
        if not request.config.getoption("rehearse"):  # There the CPU stands in for the GPU.
            go_on_from(starts[-1][1])
        expected = draw(torch.ones(64))
        assert_close(found[0], expected[0], 1e-6)  # NumPy's logarithm and sine round otherwise.
        assert_close(found[1:], expected[1:], 0)


def test_the_initial_seed_follows_the_key():
    f = torch2jax(lambda: torch.tensor(torch.initial_seed() % 2**31))
    seeds = [f(rng=jax.random.key(number)).item() for number in (0, 1, 2, 0)]
    assert len(set(seeds)) == 3 and seeds[0] == seeds[3]


@pytest.mark.cpu_only("a GPU's generator takes all 64 bits of a seed")
def test_keys_whose_seeds_share_32_bits_draw_differently():
    seen = {}
    for number in itertools.count():
        if (other := seen.setdefault(seeding.seed_of([0, number]) % 2**32, number)) != number:
            break
    keys = jnp.stack([jax.random.key(number), jax.random.key(other)])
    seed = torch2jax(lambda: torch.tensor(torch.initial_seed() % 2**31))
    assert seed(rng=keys[0]) == seed(rng=keys[1])
    noise = lambda key, f=torch2jax(lambda: torch.rand(700)): f(rng=key)
    for first, second in (jax.vmap(noise)(keys), map(noise, keys)):
        assert (first != second).all()


@pytest.mark.slow
def test_300_000_keys_repeat_no_draw():
    f = torch2jax(lambda: torch.rand(4), chunk_size=10_000)
    draws = np.asarray(jax.vmap(lambda key: f(rng=key))(jax.random.split(KEY, 300_000)))
    assert len(np.unique(draws, axis=0)) == 300_000
    assert_close([draws.mean(0), np.corrcoef(draws.T)], [np.full(4, 0.5), np.eye(4)], 0.01)


def test_keys_differ_and_both_kinds_agree():
    f = torch2jax(dropout)
    assert_close(f(ONES, rng=jax.random.PRNGKey(0)), f(ONES, rng=KEY), 0)
    assert (f(ONES, rng=jax.random.key(1)) != f(ONES, rng=KEY)).any()


@in_modes(PAIRWISE)
@pytest.mark.parametrize("name", DROPOUTS)
def test_vmap_over_keys_is_a_loop_and_one_key_is_shared(name, any_tape, mode):
    wrapped = mode.wrap(DROPOUTS[name])
    f = mode.jit(lambda x, key: wrapped(x, rng=key))
    keys, rows = jax.random.split(KEY, 3), jnp.ones((3, 64))
    loop = jnp.stack([f(ONES, key) for key in keys])
    assert len(np.unique(loop, axis=0)) == 3
    assert_close(jax.vmap(f, (None, 0))(ONES, keys), loop)
    assert_close(jax.grad(lambda rows: jax.vmap(f)(rows, keys).sum())(rows), loop)
    assert_close(jax.vmap(jax.grad(lambda x, key: f(x, key).sum()))(rows, keys), loop)
    assert_close(jax.vmap(f, (0, None))(rows, keys[0]), jnp.stack([loop[0]] * 3))


@pytest.mark.parametrize("name", DROPOUTS)
def test_another_thread_that_draws_disturbs_nothing_and_is_not_disturbed(name):
    def draw_elsewhere():
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1, device="cpu").item()))
        thread.start()
        thread.join()

    def disturbed(x):
        draw_elsewhere()
        return DROPOUTS[name](x)

    drawn = []
    mask = torch2jax(DROPOUTS[name])(ONES, rng=KEY)
    y, pull = jax.vjp(lambda x: torch2jax(disturbed)(x, rng=KEY), ONES)
    assert_close([y, pull(ONES)], [mask, mask])
    assert_close(jax.grad(torch2jax(lambda x: draw_elsewhere() or x.sum()))(ONES), ONES)
    torch.manual_seed(0)
    assert len(drawn) >= 2 and drawn == [torch.rand(1, device="cpu").item() for _ in drawn]


def test_a_function_that_seeds_itself_keeps_its_own_draw():
    def projection(x):
        generator = torch.Generator(x.device).manual_seed(5)
        return (
            x * torch.randn(64, generator=generator) * torch.rand(64, generator=generator)
        ).sum()

    leaf = torch.ones(64, requires_grad=True)
    projection(leaf).backward()
    assert_close(jax.grad(torch2jax(projection))(ONES), leaf.grad)


def test_without_a_key_calls_draw_from_torch_and_never_merge(mode):
    f = mode.wrap(dropout)

    @mode.jit
    def draws(x):
        looped = jax.lax.scan(lambda c, _: (c, f(x)), 0, length=2)[1]
        return jnp.stack([f(x), f(x), *looped, *jax.vmap(f)(jnp.stack([x, x]))])

    assert len(np.unique(np.concatenate([draws(ONES) for _ in range(3)]), axis=0)) == 18
    torch.manual_seed(3)
    found = f(ONES)
    torch.manual_seed(3)
    assert_close(found, dropout(torch.ones(64)))


def test_rows_draw_independently_even_with_no_mapped_argument(jit):
    noise = torch2jax(lambda: torch.rand(8))
    assert len(np.unique(jax.vmap(jit(lambda _: noise()))(jnp.arange(3)), axis=0)) == 3
    hidden = torch2jax(dropout, output_shapes=ONES)
    with pytest.raises(RuntimeError, match="share one draw"):
        jax.block_until_ready(jax.vmap(lambda _: hidden(ONES))(jnp.arange(3)))


def test_noise_beside_a_gradient_is_neither_redrawn_nor_hoisted(mode):
    noise = mode.jit(mode.wrap(lambda: torch.rand(8)))
    rematerialized = mode.jit(jax.checkpoint(lambda x: x * noise()))
    if mode.declared:  # Tracing cannot know that this call has to be saved.
        with pytest.raises(RuntimeError, match=r"jax\.checkpoint would disagree.*rng=key"):
            jax.block_until_ready(jax.vjp(rematerialized, jnp.ones(8))[0])
    else:
        y, pull = jax.vjp(rematerialized, jnp.ones(8))
        assert_close(pull(jnp.ones(8)), y)
    steps = lambda x: jax.lax.scan(lambda c, _: (c, c * noise()), x, length=3)[1]
    assert len(np.unique(jax.vjp(mode.jit(steps), jnp.ones(8))[0], axis=0)) == 3


@pytest.mark.parametrize("transform", [jax.jacrev, jax.jacfwd])
def test_differentiating_a_draw_without_a_key_is_refused(transform, mode):
    apply, params, state = mode.wrap_module(torch.nn.Dropout())
    f = mode.jit(transform(lambda x: apply(params, state, x)[0]))
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"rng=.*\.eval\(\)"):
            jax.block_until_ready(f(ONES))


def test_a_captured_generator_counts_as_a_draw():
    generator = torch.Generator(torch.empty(0).device)
    f = torch2jax(lambda x: x * torch.rand(64, generator=generator))
    with pytest.raises(RuntimeError, match="rng="):
        jax.block_until_ready(jax.jacrev(f)(ONES))
    assert_close(jnp.diag(jax.jacrev(lambda x: f(x, rng=KEY))(ONES)), f(ONES, rng=KEY))


@pytest.mark.cpu_only("the simulated GPU has no generators but its own")
@pytest.mark.parametrize("first", ["plain", "gradient", "rows"])
def test_a_captured_generator_that_was_just_seeded_follows_the_key(first, mode):
    generator = torch.Generator(torch.empty(0).device).manual_seed(0)
    before = generator.get_state()
    wrapped = mode.wrap(lambda x: x * torch.rand(64, generator=generator), shapes=ONES)
    f = lambda x, key: wrapped(x, rng=key)
    steps = {
        "plain": lambda key: f(ONES, key),
        "gradient": lambda key: jax.grad(lambda x: f(x, key).sum())(ONES),
        "rows": lambda key: jax.vmap(f, (None, 0))(ONES, key[None])[0],
    }
    default = torch2jax(lambda: torch.rand(64))
    for step in map(mode.jit, (steps[first], steps["plain"])):
        for key in (KEY, KEY, jax.random.key(1)):
            assert_close(step(key), default(rng=key), 0)
            assert torch.equal(generator.get_state(), before)


def test_a_gradient_through_a_captured_generator_that_was_just_seeded_needs_a_key(mode):
    generator = torch.Generator(torch.empty(0).device).manual_seed(0)
    f = mode.wrap(lambda x: x * torch.rand(64, generator=generator), shapes=ONES)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="rng="):
            jax.block_until_ready(mode.jit(jax.jacrev(f))(ONES))


@pytest.mark.cpu_only("the simulated GPU has no generators but its own")
@pytest.mark.parametrize("captured", [False, True])
def test_a_generator_that_the_function_seeds_ignores_the_key(captured, mode):
    kept, other = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)

    def draw(x):
        generator = (kept if captured else torch.Generator()).manual_seed(5)
        return x * torch.rand(64, generator=generator), torch.rand(64, generator=other)

    f, default = mode.jit(mode.wrap(draw, shapes=(ONES, ONES))), torch2jax(lambda: torch.rand(64))
    constant = torch.rand(64, generator=torch.Generator().manual_seed(5))
    for key in jax.random.split(KEY, 3):
        assert_close(f(ONES, rng=key), (constant, default(rng=key)), 0)


class Logging(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


UNDER_A_MODE = {
    "randn": lambda x: x * torch.randn(64),
    "rand_like": lambda x: x * torch.rand_like(x),
    "randint": lambda x: x * torch.randint(9, (64,)),
    "randperm": lambda x: x * torch.randperm(64),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach() / 2),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
}


@pytest.mark.parametrize("name", UNDER_A_MODE)
def test_a_draw_under_a_dispatch_mode_follows_the_key_and_needs_one(name):
    def logged(x):
        with logging, Logging():
            return UNDER_A_MODE[name](x)

    logging, before = Logging(), torch.get_rng_state()
    f, expected = torch2jax(logged), torch2jax(UNDER_A_MODE[name])(ONES, rng=KEY)
    for _ in range(3):
        assert_close(f(ONES, rng=KEY), expected, 0)
        y, pull = jax.vjp(jax.checkpoint(lambda x: f(x, rng=KEY)), ONES)
        assert_close([y, pull(ONES), pull(ONES)], [expected] * 3)
    assert name in logging.names and torch.equal(torch.get_rng_state(), before)
    assert_close(jax.vmap(lambda key: f(ONES, rng=key))(KEY[None])[0], expected)
    with pytest.raises(RuntimeError, match="rng="):
        jax.block_until_ready(jax.vjp(f, ONES))


def test_rows_cannot_share_a_draw_that_happens_only_on_some_data(jit):
    f = torch2jax(lambda x: x + torch.rand(64) if x[0] > 1 else x)
    rows = jax.jit(lambda x: jax.vmap(jit(lambda _: f(x)))(jnp.arange(3)))
    for _ in range(3):
        assert_close(rows(ONES), jnp.ones((3, 64)))
    with pytest.raises((RuntimeError, ValueError), match=r"(?s)share one draw.*rng="):
        jax.block_until_ready(rows(2 * ONES))


def test_an_eval_mode_rrelu_draws_nothing():
    x = normal(0, 5)
    assert_close(
        jax.grad(torch2jax(lambda x: F.rrelu(x, 0.2, 0.2).sum()))(x), jnp.where(x > 0, 1, 0.2)
    )


@pytest.mark.parametrize("rng", [0, jax.random.split(KEY), jnp.ones(2)])
def test_a_bad_key_is_refused(rng):
    with pytest.raises(TypeError, match="one JAX key"):
        torch2jax(dropout)(ONES, rng=rng)


def test_calls_that_draw_only_on_some_data_are_not_merged():
    f = torch2jax(lambda x: x + torch.rand(64) if x[0] > 1 else x)
    first, second = jax.jit(lambda x: (f(x), f(x)))(2 * ONES)
    assert (first != second).any()


def test_a_frozen_module_switched_to_train_mode_draws_for_each_row():
    net = torch.nn.Dropout().eval()
    rows = jax.vmap(lambda _, f=torch2jax(net): f(ONES))
    assert len(np.unique(rows(jnp.arange(3)), axis=0)) == 1
    net.train()
    assert len(np.unique(rows(jnp.arange(3)), axis=0)) == 3


@pytest.mark.slow
@pytest.mark.clients  # Inductor needs a C++ compiler at run time, and half a minute.
def test_a_key_decides_the_draws_of_inductor_from_its_first_run():
    wrapped = torch2jax(torch.compile(lambda x: (dropout(x) * x).sum()))
    f, x = lambda x: wrapped(x, rng=KEY), normal(0, 64)
    before = torch.get_rng_state()
    value, grad = jax.value_and_grad(f)(x)
    assert_close([f(x), f(x), (grad * x).sum() / 2, jax.grad(f)(x)], [value] * 3 + [grad])
    assert torch.equal(torch.get_rng_state(), before)
