"""The draws of a key on the CPU: their values, their distributions and their independence."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from seeds import seeder
from support import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch2jax import torch2jax

pytestmark = pytest.mark.cpu_only("a GPU draws from torch's own generator")

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)
WEIGHTS = torch.tensor([[1.0, 0.0, 3.0, 4.0, 2.0], [0.0, 5.0, 1.0, 1.0, 0.0]])

DRAWS = {
    "uniform": lambda n: torch.rand(n),
    "uniform, float64": lambda n: torch.empty(n, dtype=torch.float64).uniform_(-2, 5).float(),
    "uniform, bfloat16": lambda n: torch.rand(n, dtype=torch.bfloat16).float(),
    "normal": lambda n: torch.normal(1.0, 3.0, (n,)),
    "normal, float64": lambda n: torch.randn(n, dtype=torch.float64).float(),
    "normal, of tensors": lambda n: torch.normal(torch.ones(n), torch.tensor([3.0])),
    "exponential": lambda n: torch.empty(n).exponential_(4),
    "bernoulli": lambda n: torch.empty(n).bernoulli_(0.3),
    "bernoulli, of a tensor": lambda n: torch.bernoulli(torch.full((n,), 0.3)),
    "integers": lambda n: torch.randint(-3, 4, (n,)),
    "multinomial": lambda n: torch.multinomial(WEIGHTS[0], n, replacement=True),
    "one of many": lambda n: torch.multinomial(WEIGHTS[0].expand(n, 5), 1)[:, 0],
    "first of two": lambda n: torch.multinomial(WEIGHTS[0].expand(n, 5), 2)[:, 0],
    "by torch's kernel": lambda n: torch.poisson(torch.full((n,), 3.0)),
}
CHOICE = stats.rv_discrete(values=(range(5), [0.1, 0, 0.3, 0.4, 0.2]))
DISTRIBUTIONS = {
    "uniform": stats.uniform(),
    "uniform, float64": stats.uniform(-2, 7),
    "uniform, bfloat16": stats.rv_discrete(values=(np.arange(256) / 256, [1 / 256] * 256)),
    "normal": stats.norm(1, 3),
    "normal, float64": stats.norm(),
    "normal, of tensors": stats.norm(1, 3),
    "exponential": stats.expon(scale=1 / 4),
    "bernoulli": stats.bernoulli(0.3),
    "bernoulli, of a tensor": stats.bernoulli(0.3),
    "integers": stats.randint(-3, 4),
    "multinomial": CHOICE,
    "one of many": CHOICE,
    "first of two": CHOICE,
    "by torch's kernel": stats.poisson(3),
}
each_draw = pytest.mark.parametrize("name", DRAWS)


def for_each_key(function, keys):
    wrapped = torch2jax(function)
    return jax.tree.map(np.asarray, jax.vmap(lambda key: wrapped(rng=key))(keys))


@each_draw
@pytest.mark.parametrize("size", [11, 40_001], ids=["small", "for several threads"])
def test_calls_and_rows_draw_what_numpys_philox_gives(name, size):
    def thrice():
        return DRAWS[name](size), torch.randperm(5), DRAWS[name](size)

    rows, alone = for_each_key(thrice, KEYS), torch2jax(thrice)
    for row, key in enumerate(KEYS):
        found = alone(rng=key)
        assert_close([each[row] for each in rows], list(found), 0)
        seeder(key)()
        assert_close(found, thrice(), 1e-5)


@each_draw
def test_draws_have_their_distribution_and_are_independent(name):
    keys = jax.vmap(jax.random.key)(jnp.arange(4000))  # Neighbours differ in a bit or two.
    draws = for_each_key(lambda: torch.cat([DRAWS[name](10), DRAWS[name](10)]), keys)
    points, counts = np.unique(draws, return_counts=True)
    distance = np.abs(counts.cumsum() / draws.size - DISTRIBUTIONS[name].cdf(points)).max()
    assert distance < stats.kstwo(draws.size).isf(1e-4)
    assert np.all(DISTRIBUTIONS[name].cdf(points) > 0)
    # Each element against the others of its draw, of the next draw, and of the next row.
    correlations = np.corrcoef(np.hstack([draws[:-1], draws[1:]]).T) - np.eye(40)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(len(draws))


def test_a_draw_without_replacement_has_the_chances_of_one_pick_after_another():
    picks = torch2jax(lambda: torch.multinomial(WEIGHTS[0].expand(40_000, 5), 2))(rng=KEY)
    found = np.histogram2d(*np.asarray(picks).T, bins=range(6))[0] / len(picks)
    p = WEIGHTS[0].numpy() / 10
    assert_close(found, np.outer(p / (1 - p), p) * (1 - np.eye(5)), 0.01)


def test_a_normal_draw_has_its_tails():
    beyond = torch2jax(lambda: (torch.randn(4_000_000).abs() > 4).sum())(rng=KEY)
    assert stats.binomtest(int(beyond), 4_000_000, 2 * stats.norm.sf(4)).pvalue > 1e-4


def test_a_draw_does_not_depend_on_its_tensors_layout():
    fill = lambda x: x.normal_()
    across = torch2jax(lambda: fill(torch.empty(5, 3).T))(rng=KEY)
    assert_close(across, torch2jax(lambda: fill(torch.empty(3, 5)))(rng=KEY), 0)


UNUSUAL = {
    "complex": lambda: torch.view_as_real(torch.randn(3, dtype=torch.complex64)),
    "sparse": lambda: torch.ones(3, 2).to_sparse_csr().normal_().to_dense(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2)] * 3).normal_().to_padded_tensor(0),
    "float16, in a range": lambda: torch.empty(3, 2, dtype=torch.float16).uniform_(2, 5),
    "integers without bounds": lambda: torch.empty(3, 2, dtype=torch.int32).random_(),
}


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_tensor_follows_the_key_too(name):
    f = torch2jax(UNUSUAL[name])
    first, other, again = (np.asarray(f(rng=key)) for key in (KEYS[0], KEYS[1], KEYS[0]))
    assert (first == again).all() and (first != other).all()


def test_a_state_carries_the_count_and_a_seed_gives_plain_torchs_draws():
    def draws():
        first = torch.rand(4)
        with torch.random.fork_rng():
            forked = torch.rand(4)
            torch.manual_seed(3)
            seeded = torch.rand(4) + torch.randn(4)
        return first, forked, seeded, torch.rand(4)

    torch.manual_seed(3)
    expected = torch.rand(4) + torch.randn(4)
    rows = for_each_key(draws, KEYS)
    for first, forked, seeded, last in [*zip(*rows, strict=True), torch2jax(draws)(rng=KEY)]:
        assert (first != forked).all()
        assert_close([last, seeded], [forked, expected], 0)


INVALID = {
    "a negative weight": lambda: torch.multinomial(WEIGHTS - 0.5, 1),
    "no weight": lambda: torch.multinomial(0 * WEIGHTS, 2, True),
    "an infinite weight": lambda: torch.multinomial(1 / WEIGHTS, 1),
    "too many picks": lambda: torch.multinomial(WEIGHTS, 6),
    "a chance above 1": lambda: torch.bernoulli(WEIGHTS),
    "a negative deviation": lambda: torch.normal(WEIGHTS, -WEIGHTS),
    "an empty range": lambda: torch.randint(3, 3, (2,)),
    "a range that does not fit": lambda: torch.randint(300, (2,), dtype=torch.uint8),
    "a reversed interval": lambda: torch.empty(2).uniform_(1, 0),
    "a negative rate": lambda: torch.empty(2).exponential_(-1),
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_arguments_get_torchs_own_error(name):
    with pytest.raises(RuntimeError) as plain:
        INVALID[name]()
    with pytest.raises(RuntimeError) as bridged:
        torch2jax(INVALID[name])(rng=KEY)
    assert str(plain.value) in str(bridged.value)


IN_A_ROW = {
    "dropout": lambda row: F.dropout(row.T),
    "dropout of a constant": lambda row: row * F.dropout(torch.ones(8)),
    "a factory": lambda row: row * torch.rand(8),
    "a fill": lambda row: row * torch.empty_like(row).normal_(),
    "multinomial": lambda row: row * torch.multinomial(row.detach(), 8, True),
    "after a permutation": lambda row: row * torch.randperm(8) * torch.rand(8),
}


@pytest.mark.parametrize(("randomness", "different"), [("different", 3), ("same", 1)])
@pytest.mark.parametrize("name", IN_A_ROW)
def test_a_vmap_of_the_functions_own_keeps_its_rule(name, randomness, different):
    function, ones = torch.vmap(IN_A_ROW[name], randomness=randomness), jnp.ones((3, 5, 8))
    if (name, randomness) == ("multinomial", "same"):
        pytest.skip("torch refuses it")
    f = lambda x, wrapped=torch2jax(function): wrapped(x, rng=KEY)
    rows, step = f(ones), jax.jit(lambda x: jax.vjp(f, x))
    assert len(np.unique(rows, axis=0)) == different
    assert_close([step(ones)[0] for _ in range(3)], [rows] * 3, 0)


class PassOn(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


@each_draw
def test_modes_and_the_inference_mode_change_no_draw(name):
    def inside():
        with contextlib.ExitStack() as stack:
            for mode in (PassOn(), torch.overrides.BaseTorchFunctionMode(), torch.inference_mode()):
                stack.enter_context(mode)
            return DRAWS[name](11)

    assert_close(torch2jax(inside)(rng=KEY), torch2jax(lambda: DRAWS[name](11))(rng=KEY), 0)
