"""Draws from the global generators of NumPy and Python, by their modules and by earlier imports."""

import concurrent.futures
import pickle
import random
import sys
import threading
from random import gauss as imported_gauss
from random import random as imported_random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
from modes import PAIRWISE, in_modes
from numpy.random import randn as imported_randn
from seeds import go_on_from
from support import Counted, assert_close, normal, tensor

from torch2jax import FallbackWarning, set_tape_limit, torch2jax

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

KEYS = jax.random.split(jax.random.key(0), 3)
ONES = jnp.ones(3)

# Normal draws come in pairs, so an odd number of them leaves one over in the generator.
DRAWS = {
    "numpy": lambda: np.random.randn(3) + np.random.choice(9, 3, replace=False),
    "python": lambda: [random.random(), random.gauss(0, 1), random.randint(0, 10**6)],
    "both": lambda: np.random.rand(3) + random.random(),
}
ALIASES = {
    "numpy, imported": lambda: imported_randn(3),
    "numpy, one normal draw": lambda: [imported_randn()] * 3,
    "python, imported": lambda: [imported_random(), imported_gauss(0, 1), imported_random()],
    "scipy": lambda: scipy.stats.norm.rvs(size=3),
}
ALL = DRAWS | ALIASES
each_draw = pytest.mark.parametrize("name", DRAWS)
each_alias = pytest.mark.parametrize("name", ALIASES)


def scaled_by(name):
    return lambda x: x * torch.tensor(ALL[name](), dtype=x.dtype)


def states():
    return pickle.dumps((np.random.get_state(), random.getstate()))


def set_states(saved):
    numpys, pythons = pickle.loads(saved)
    np.random.set_state(numpys)
    random.setstate(pythons)


@pytest.fixture(autouse=True)
def seeded_with_a_normal_draw_left_over():
    np.random.seed(0), np.random.randn(), random.seed(0), random.gauss(0, 1)
    yield
    set_tape_limit(None)
    assert random.random is imported_random and np.random.randn is imported_randn


@in_modes(PAIRWISE)
@each_draw
def test_a_key_gives_plain_codes_draw_and_leaves_the_generators(name, mode):
    starts, before = [], states()
    f = mode.jit(mode.wrap(lambda x: starts.append(states()) or scaled_by(name)(x), shapes=ONES))
    found = []
    for key in (*KEYS, KEYS[0]):
        found.append(np.asarray(f(ONES, rng=key)))
        assert states() == before
        set_states(starts[-1])
        assert_close(found[-1], np.float32(DRAWS[name]()), 0)
        set_states(before)
    assert len(np.unique(found, axis=0)) == 3 and (found[0] == found[3]).all()


@pytest.mark.parametrize("limit", [None, 0], ids=["tape", "no tape"])
@pytest.mark.parametrize("declared", [None, ONES], ids=["probed", "declared"])
@each_draw
def test_every_backward_and_every_row_sees_the_forwards_draw(name, declared, limit):
    set_tape_limit(limit)
    wrapped, before = torch2jax(scaled_by(name), output_shapes=declared), states()
    f = lambda x, key: wrapped(x, rng=key)
    slopes = jax.jit(jax.vmap(jax.grad(lambda x, key: f(x, key).sum()), (None, 0)))
    rows = [slopes(ONES, KEYS) for _ in range(3)]
    loop = jnp.stack([f(ONES, key) for key in KEYS])
    assert_close([*rows, jax.vmap(f, (None, 0))(ONES, KEYS)], [loop] * 4)
    for g in (f, jax.checkpoint(f)):
        y, pull = jax.vjp(lambda x, g=g: g(x, KEYS[0]), ONES)
        assert_close([y, pull(ONES), pull(ONES)], [loop[0]] * 3)
    assert states() == before


@each_draw
def test_a_backward_that_draws_goes_on_from_its_forward(name):
    class Noisy(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: scaled_by(name)(x))

    twice = torch2jax(lambda x: (scaled_by(name)(x), scaled_by(name)(x)))(ONES, rng=KEYS[0])
    f = torch2jax(lambda x: Noisy.apply(x), use_torch_vjp=False)
    for _ in range(3):
        y, pull = jax.vjp(lambda x: f(x, rng=KEYS[0]), ONES)
        assert_close([y, pull(ONES), pull(ONES)], [*twice, twice[1]])


@pytest.mark.parametrize("declared", [None, ONES], ids=["probed", "declared"])
@each_draw
def test_an_error_leaves_the_generators(name, declared):
    f, before = torch2jax(lambda x: scaled_by(name)(x)[7], output_shapes=declared), states()
    for _ in range(2):
        with pytest.raises(Exception, match="out of bounds"):
            jax.block_until_ready(f(ONES, rng=KEYS[0]))
        assert states() == before


@each_draw
def test_without_a_key_calls_and_rows_draw_from_the_callers_generator(name):
    f, before = torch2jax(scaled_by(name)), states()
    step = jax.jit(lambda x: jnp.stack([f(x), f(x), *jax.vmap(lambda _: f(x))(jnp.arange(2))]))
    step.lower(ONES)
    assert states() == before
    found = np.concatenate([step(ONES) for _ in range(3)])
    set_states(before)
    assert_close(found, np.float32([DRAWS[name]() for _ in found]))


@in_modes(PAIRWISE)
@each_draw
def test_a_derivative_without_a_key_is_refused(name, mode):
    f, before = mode.jit(jax.jacrev(mode.wrap(scaled_by(name), shapes=ONES))), states()
    for _ in range(3):
        with pytest.raises(RuntimeError, match="Pass rng=key"):
            jax.block_until_ready(f(ONES))
    assert states() == before


@each_draw
def test_a_draw_on_later_data_follows_the_key(name):
    f = jax.jit(torch2jax(lambda x: scaled_by(name)(x) if x[0] > 1 else x))
    assert_close([f(ONES, rng=KEYS[0]) for _ in range(3)], [ONES] * 3)
    expected = torch2jax(scaled_by(name))(2 * ONES, rng=KEYS[0])
    assert_close([f(2 * ONES, rng=KEYS[0]) for _ in range(3)], [expected] * 3, 0)


@in_modes(PAIRWISE)
@each_alias
def test_an_alias_is_refused_with_a_key_and_in_a_derivative(name, mode):
    f = mode.wrap(scaled_by(name), shapes=ONES)
    keyed = lambda x: f(x, rng=KEYS[0])
    for step in map(mode.jit, (keyed, jax.jacrev(jax.checkpoint(keyed)), jax.jacrev(f))):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"by an alias.*random_state="):
                jax.block_until_ready(step(ONES))


def test_scipy_follows_the_key_once_it_is_given_a_state():
    noise = lambda: scipy.stats.norm.rvs(size=3, random_state=np.random.randint(2**31))
    f = torch2jax(lambda x: x * torch.tensor(noise(), dtype=x.dtype))
    y, pull = jax.vjp(jax.checkpoint(lambda x: f(x, rng=KEYS[0])), ONES)
    assert_close([pull(ONES), f(ONES, rng=KEYS[0])], [y, y])
    assert (f(ONES, rng=KEYS[1]) != y).all()


@pytest.mark.parametrize("declared", [None, ONES], ids=["probed", "declared"])
@each_alias
def test_without_a_key_each_row_has_its_own_draw_from_an_alias(name, declared):
    rows = jax.jit(jax.vmap(torch2jax(scaled_by(name), output_shapes=declared)))
    found = np.concatenate([rows(jnp.ones((3, 3))) for _ in range(3)])
    assert len(np.unique(found, axis=0)) == 9


@pytest.mark.parametrize("name", ALL)
def test_a_warm_step_that_starts_to_draw_is_refused(name):
    f = torch2jax(lambda x: (scaled_by(name)(x) if x[0] > 1 else x).sum())
    step = jax.jit(jax.value_and_grad(jax.checkpoint(f)))
    assert_close([step(ONES)[1] for _ in range(3)], [ONES] * 3)
    with pytest.raises((RuntimeError, ValueError), match="Pass rng=key"):
        jax.block_until_ready(step(2 * ONES))


def test_the_loop_over_rows_names_its_reason():
    f = torch2jax(scaled_by("numpy"))
    with pytest.warns(FallbackWarning, match="generator of NumPy"):
        jax.block_until_ready(jax.vmap(lambda key: f(ONES, rng=key))(KEYS))


@pytest.fixture
def elsewhere():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()


@pytest.mark.parametrize("other", ALL)
@each_draw
def test_another_thread_disturbs_no_draw_and_gets_none_twice(name, other, elsewhere):
    def disturbed(x):
        drawn.append(tuple(elsewhere(ALL[other])))
        return scaled_by(name)(x)

    drawn, f = [], jax.jit(torch2jax(disturbed))
    expected = torch2jax(scaled_by(name))(ONES, rng=KEYS[0])
    assert_close([f(ONES, rng=KEYS[0]) for _ in range(3)], [expected] * 3, 0)
    before, drawn[:] = states(), []
    assert_close([f(ONES, rng=KEYS[0]) for _ in range(3)], [expected] * 3, 0)
    set_states(before)
    assert drawn == [tuple(ALL[other]()) for _ in range(3)]


@pytest.mark.parametrize("name", ALL)
def test_another_threads_draw_is_not_taken_for_the_functions(name, elsewhere):
    drawn, before = [], states()
    f = torch2jax(lambda x: drawn.append(tuple(elsewhere(ALL[name]))) or x.sum())
    assert_close([jax.grad(f)(ONES) for _ in range(3)], [ONES] * 3)
    set_states(before)
    assert drawn == [tuple(ALL[name]()) for _ in drawn]


@pytest.mark.parametrize("name", ALL)
def test_a_prefetcher_causes_no_error_and_loses_no_draw(name):
    def prefetch():
        while not stop.wait(1e-4):
            drawn.append(tuple(ALL[name]()))

    def loss(x):
        stop.wait(1e-3)
        return torch.nn.functional.dropout(x).sum() + x.sum() * np.random.rand()

    f, plain = torch2jax(loss), torch2jax(lambda x: stop.wait(1e-3) or x.square().sum())
    step = jax.jit(jax.grad(lambda x: f(x, rng=KEYS[0]) + plain(x)))
    drawn, stop, before = [], threading.Event(), states()
    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        found = jax.block_until_ready([step(ONES) for _ in range(25)])
    finally:
        stop.set()
        thread.join()
        stop.clear()
    assert_close(found, [step(ONES)] * 25, 0)
    set_states(before)
    assert drawn and drawn == [tuple(ALL[name]()) for _ in drawn]


def test_unlocked_calls_on_several_threads_keep_their_draws():
    many = lambda x: sum(scaled_by("both")(x) for _ in range(30))
    f, before = jax.jit(torch2jax(many, lock=False)), states()
    call = lambda key: np.asarray(f(ONES, rng=key))
    expected, interval = list(map(call, KEYS)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert_close(list(pool.map(call, [*KEYS] * 4)), expected * 4, 0)
    finally:
        sys.setswitchinterval(interval)
    assert states() == before


@pytest.mark.clients
@pytest.mark.slow
def test_wav2vec2_in_training_has_plain_torchs_gradient_under_checkpoint():
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8,),
        conv_kernel=(4,),
        conv_stride=(2,),
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.4,
        mask_time_length=2,
    )
    model, starts, before = transformers.Wav2Vec2Model(config).train(), [], states()
    model.freeze_feature_encoder()  # Otherwise it sets `requires_grad` on its input.

    def loss(x):
        starts.append((states(), torch.get_rng_state()))
        return model(x).last_hidden_state.sin().sum()

    wrapped, x = torch2jax(loss), normal(0, 2, 60)
    step = jax.jit(jax.value_and_grad(jax.checkpoint(lambda x: wrapped(x, rng=KEYS[0]))))
    found = jax.block_until_ready([step(x) for _ in range(3)])
    assert states() == before
    set_states(starts[-1][0]), go_on_from(starts[-1][1])
    value = loss(leaf := tensor(x, True))
    assert_close(found, [(value, *torch.autograd.grad(value, leaf))] * 3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["python", "numpy"])
def test_a_draw_beside_compiled_code_follows_the_key(name):
    compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
    f = torch2jax(lambda x: compiled(scaled_by(name)(x)))
    expected = 2 * jnp.sin(torch2jax(scaled_by(name))(ONES, rng=KEYS[0]))
    assert_close([f(ONES, rng=KEYS[0]) for _ in range(3)], [expected] * 3)


@each_draw
def test_a_warm_call_runs_once(name):
    counted = Counted(scaled_by(name))
    f = jax.jit(torch2jax(counted))
    assert counted.calls_in(lambda: f(ONES, rng=KEYS[0])) == 1


def test_a_mock_stays_in_place_and_a_name_imported_in_a_call_keeps_working(monkeypatch):
    kept = []
    f = torch2jax(lambda x: kept.append(np.random.rand) or x * random.random())
    with monkeypatch.context() as patch:
        patch.setattr(random, "random", lambda: 3.0)
        assert_close([f(ONES, rng=KEYS[0]), random.random()], [3 * ONES, 3.0])
    assert f(ONES, rng=KEYS[0])[0] < 1
    before, found = states(), kept[-1](2)
    set_states(before)
    assert_close(found, np.random.rand(2), 0)
    assert kept[-1] in {np.random.rand} and kept[-1].__self__ is np.random.rand.__self__
    assert pickle.loads(pickle.dumps(kept[-1]))(2).shape == (2,)


def test_another_bit_generator_follows_the_key_and_stays():
    usual, other = np.random.get_bit_generator(), np.random.PCG64(0)
    np.random.set_bit_generator(other)
    try:
        f, before = torch2jax(scaled_by("numpy")), other.state
        assert_close(f(ONES, rng=KEYS[0]), f(ONES, rng=KEYS[0]), 0)
        assert np.random.get_bit_generator() is other and other.state == before
    finally:
        np.random.set_bit_generator(usual)
