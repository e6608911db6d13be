"""Draws under vmap: one call of the function, and each row's draw that of a call of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
import torch.utils.checkpoint
from modes import PAIRWISE, in_modes
from seeds import go_on_from
from support import Counted, assert_close, normal, tensor
from torch import nn

from torch2jax import FallbackWarning, torch2jax, wrap_module

KEYS = jax.random.split(jax.random.key(0), 3)
XS = normal(0, 3, 4, 6)


def attention(x, dropout):
    heads = x.view(1, 2, 2, 6).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)


def filled_by_a_statement(x):
    noise = torch.zeros(6, 4)
    noise.uniform_(-1, 1)
    return x * noise.T


def filled_in_part(x):
    y = x + 0 * torch.rand(())
    y[:, ::2].normal_()
    return y


def forked(x):
    with torch.random.fork_rng():
        first = torch.rand(6)
    return x * first + torch.rand(6)


def reseeded(x):
    first = torch.rand(6)
    torch.manual_seed(3)
    return x * first + torch.rand(6)


def adds_in_place(x):
    h = x.sin()
    h += torch.randn_like(h)
    h[0] = h[1] * torch.rand(6)
    return h


OPERATORS = {
    "noise added in place": adds_in_place,
    "a fill with probabilities": lambda x: x * torch.empty(4, 6).bernoulli_(x.detach().sigmoid()),
    "Beta": lambda x: D.Beta(x.exp(), 2.0).rsample(),
    "Dirichlet": lambda x: D.Dirichlet(x.exp()).rsample((2,)),
    "Multinomial": lambda x: x * D.Multinomial(5, logits=x).sample(),
    "dropout": lambda x: F.dropout(F.dropout(x, 0.3).T, 0.4),
    "dropout in place": lambda x: F.dropout(2 * x, 0.3, inplace=True),
    "channel dropout": lambda x: F.dropout1d(x, 0.5) + F.dropout2d(x.view(2, 2, 2, 3)).view(4, 6),
    "alpha dropout": lambda x: (
        F.alpha_dropout(x, 0.3, True) + F.feature_alpha_dropout(x, 0.3, True)
    ),
    "native_dropout": lambda x: torch.native_dropout(x.T, 0.3, True)[0] + torch.rand(4),
    "attention": lambda x: attention(x, 0.4),
    "rrelu": lambda x: F.rrelu(x, training=True) + F.rrelu(2 * x, training=True, inplace=True),
    "factories": lambda x: (
        x * torch.rand(6) + torch.randn(4, 6) + torch.normal(1.0, 2.0, (6,), device=x.device)
    ),
    "integers": lambda x: x[torch.randint(4, (5,))][:, torch.randperm(6)] + torch.randint(2, 9, ()),
    "like": lambda x: torch.rand_like(x).mul_(x) + torch.randn_like(x) + torch.randint_like(x, 5),
    "like, transposed": lambda x: x.T * torch.randn_like(x.T) + torch.rand_like(x.T),
    "like, expanded": lambda x: x * torch.randn_like(x[0].expand(4, 6)),
    "like, in another dtype": lambda x: x * torch.rand_like(x, dtype=torch.float64).float(),
    "like a result that vmap lays out otherwise": lambda x: torch.randn_like(attention(x, 0.0)),
    "channels last": lambda x: torch.randn_like(F.avg_pool2d(x.view(1, 2, 3, 4).movedim(3, 1), 1)),
    "fills": lambda x: x * torch.empty_like(x).exponential_(2) + x.new_empty(6).log_normal_(0, 0.5),
    "more fills": lambda x: x * torch.empty(6).geometric_(0.3) + torch.empty(4, 1).random_(2, 7),
    "fill by a statement": filled_by_a_statement,
    "fill of a slice": filled_in_part,
    "init": lambda x: x * torch.nn.init.normal_(torch.empty(4, 6), std=2),
    "bernoulli": lambda x: x * torch.bernoulli(x.sigmoid()) + x.clone().detach().bernoulli(0.3),
    "normal": lambda x: x * torch.normal(x.T, x.T.exp()).T + torch.normal(x, 2.0),
    "poisson, then more": lambda x: x * torch.poisson(9 * x.abs()) + torch.rand(6),
    "multinomial": lambda x: x.gather(1, torch.multinomial(x.exp(), 3)),
    "multinomial with replacement": lambda x: x[0][torch.multinomial(x[0].exp(), 9, True)],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x),
    "fractional pooling": lambda x: F.fractional_max_pool2d(x[None], 2, (2, 3)),
    "nothing to draw": lambda x: x + torch.randn(0, 3).sum() + torch.rand(()),
    "fork_rng": forked,
    "manual_seed": reseeded,
    "Normal": lambda x: D.Normal(x, x.exp()).rsample((2,)) + D.Normal(x, 1.0).sample(),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x, torch.eye(6)).rsample(),
    "Uniform, Laplace": lambda x: D.Uniform(x, x + 1).rsample() + D.Laplace(x, 1.0).rsample(),
    "Exponential, Cauchy": lambda x: D.Exponential(x.exp()).rsample() + D.Cauchy(x, 1.0).rsample(),
    "Gamma": lambda x: D.Gamma(x.exp(), 2.0).rsample(),
    "StudentT": lambda x: D.StudentT(3 + x.exp()).rsample(),
    "Categorical": lambda x: x * D.Categorical(logits=x).sample((6,)).T,
    "Binomial": lambda x: x * D.Binomial(20, logits=x).sample() + D.Bernoulli(logits=x).sample(),
}
AXES = {"both": (0, 0), "keys": (None, 0), "inputs": (0, None)}


def keyed(function, **options):
    counted = Counted(function)
    wrapped = torch2jax(counted, **options)
    return (lambda x, key: wrapped(x, rng=key)), counted


def looped(f, axes):
    def loop(*args):
        rows = [
            f(*(arg if axis is None else arg[row] for arg, axis in zip(args, axes, strict=True)))
            for row in range(len(args[axes.index(0)]))
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)

    return loop


def arguments(axes):
    return [arg[0] if axis is None else arg for arg, axis in zip((XS, KEYS), axes, strict=True)]


LOOPS_ON_A_GPU = pytest.mark.cpu_only("on a GPU, a function that sets the generator loops")
MARKS = {"fork_rng": LOOPS_ON_A_GPU, "manual_seed": LOOPS_ON_A_GPU}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in OPERATORS])
def test_a_batch_is_one_call_and_each_row_has_its_own_calls_draw(name):
    f, counted = keyed(OPERATORS[name])
    pull = jax.jit(jax.value_and_grad(lambda x, key: jnp.sin(f(x, key)).sum()))
    for g, cases in [(f, AXES.values()), (pull, [AXES["keys"]])]:
        for axes in cases:
            batch, args = jax.vmap(g, axes), arguments(axes)
            assert_close(batch(*args), looped(g, axes)(*args), 1e-4)
            assert counted.calls_in(functools.partial(batch, *args)) == 1


@pytest.mark.cpu_only("it repeats the draw with the CPU's state")
@pytest.mark.filterwarnings("ignore:.*loops over its rows")
def test_a_dirichlet_draw_has_torchs_gradient_and_no_second_derivative():
    states = []
    note_state = torch2jax(lambda x: states.append(torch.get_rng_state()) or x)
    note_state(XS, rng=KEYS[0]).block_until_ready()
    leaf = tensor(XS[0]).requires_grad_()
    go_on_from(states[-1])
    OPERATORS["Dirichlet"](leaf).sin().sum().backward()
    f, _ = keyed(OPERATORS["Dirichlet"])
    loss = lambda x: jnp.sin(f(x, KEYS[0])).sum()
    for derivative in (jax.jit(jax.grad(loss)), jax.jit(jax.jacfwd(loss))):
        assert_close([derivative(XS[0]) for _ in range(3)], [leaf.grad] * 3, 1e-4)
    with pytest.raises(Exception, match="Dirichlet"):
        jax.block_until_ready(jax.hessian(loss)(XS[0]))


def seeds_its_own(x):
    generator = torch.Generator(x.device).manual_seed(5)
    return x * torch.multinomial(torch.ones(6), 6, generator=generator) + torch.rand(6)


def fills_a_view(x):
    noise = torch.zeros(2, 6)
    noise[0].normal_()
    return x * noise.sum(0)


def seeds_first(x):
    torch.manual_seed(3)
    return x * torch.rand(6)


def adds_behind_a_view(x):
    total = torch.zeros(4, 6)
    view = total.T
    total += x * torch.rand(6)
    return view


HARD_TO_BATCH = {
    "fork_rng": forked,
    "manual_seed": reseeded,
    "manual_seed before any draw": seeds_first,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=False),
    "a generator of its own": seeds_its_own,
    "a view of a tensor without rows": fills_a_view,
    "a vmap of its own": torch.vmap(lambda row: F.dropout(row), randomness="different"),
    "a check that reads values": lambda x: D.MultivariateNormal(
        x[0], x.T @ x + torch.eye(6)
    ).rsample(),
    "a write to a tensor that has a view": adds_behind_a_view,
    "rejection": lambda x: x * D.VonMises(x.detach(), 2.0).sample(),
}


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("name", HARD_TO_BATCH)
def test_what_cannot_be_batched_gives_the_same_result(name):
    f, _ = keyed(HARD_TO_BATCH[name])
    pull = jax.jit(jax.value_and_grad(lambda x, key: jnp.sin(f(x, key)).sum()))
    for g, axes in [(f, AXES["inputs"]), (f, AXES["both"]), (pull, AXES["both"])]:
        for _ in range(3):
            args = arguments(axes)
            assert_close(jax.vmap(g, axes)(*args), looped(g, axes)(*args), 1e-4)


def test_a_loop_is_announced_once_with_the_line_that_draws():
    f, _ = keyed(fills_a_view)
    with pytest.warns(FallbackWarning, match="loops over its rows") as caught:
        for _ in range(4):
            jax.block_until_ready(jax.vmap(f)(XS, KEYS))
    line = fills_a_view.__code__.co_firstlineno + 2
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]


@pytest.mark.parametrize("drop", [F.dropout, F.alpha_dropout])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_key_drops_the_same_elements_under_grad_on_any_layout(drop, inplace):
    f, _ = keyed(lambda x: drop((2 * x).T, 0.3, True, inplace))
    plain = f(XS[0], KEYS[0])
    for _ in range(3):
        assert_close(jax.vjp(lambda x: f(x, KEYS[0]), XS[0])[0], plain)


def noisy(x):
    return torch.tanh(F.dropout(x.T, 0.3) * torch.randn_like(x.T)).T + torch.rand(6)


@pytest.mark.parametrize("outer", AXES)
@pytest.mark.parametrize("inner", AXES)
def test_nested_batches_are_one_call(outer, inner):
    f, counted = keyed(noisy)
    outer, inner = AXES[outer], AXES[inner]
    grid = [normal(1, 2, 3, 4, 6), jax.random.split(KEYS[0], (2, 3))]
    args = [
        arg[tuple(0 if axis is None else slice(None) for axis in axes)]
        for arg, *axes in zip(grid, outer, inner, strict=True)
    ]
    for g in (f, jax.grad(lambda x, key: f(x, key).sum())):
        batch = jax.vmap(jax.vmap(g, inner), outer)
        assert_close(batch(*args), looped(looped(g, inner), outer)(*args))
        assert counted.calls_in(functools.partial(batch, *args)) == 1


@in_modes(PAIRWISE)
def test_every_derivative_of_a_batch_sees_the_rows_own_draws(mode):
    wrapped = mode.wrap(noisy)
    f = lambda x, key: wrapped(x, rng=key)
    loss = lambda x, key: jnp.sin(f(x, key)).sum()
    product = lambda x, key: jax.jvp(lambda x: jax.grad(loss)(x, key), [x], [XS[0]])[1]
    both = AXES["both"]
    for g in (f, jax.jacrev(f), jax.jacfwd(f), product):
        batch, expected = mode.jit(jax.vmap(g)), looped(jax.jit(g), both)(XS, KEYS)
        for _ in range(3):
            assert_close(batch(XS, KEYS), expected, 1e-4)
    summed = mode.jit(jax.grad(lambda xs: jax.vmap(loss)(xs, KEYS).sum()))
    assert_close([summed(XS)] * 3, [looped(jax.grad(loss), both)(XS, KEYS)] * 3, 1e-4)


def test_chunks_change_no_draw():
    whole, chunked = keyed(noisy)[0], keyed(noisy, chunk_size=2)[0]
    assert_close(jax.vmap(chunked)(XS, KEYS), looped(whole, AXES["both"])(XS, KEYS))


def test_without_a_key_nested_rows_all_differ_in_one_call():
    counted = Counted(lambda x: F.dropout(x) + torch.empty(6).normal_() + torch.rand_like(x))
    f = torch2jax(counted)
    batch = lambda: jax.vmap(lambda _: jax.vmap(f)(jnp.ones((3, 6))))(jnp.arange(2))
    assert len(np.unique(np.concatenate([batch(), batch()]).reshape(12, 6), axis=0)) == 12
    assert counted.calls_in(batch) == 1
    torch.manual_seed(1)
    first = np.asarray(batch())
    torch.manual_seed(1)
    assert_close(batch(), first, 0)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


MODULES = {
    "encoder": lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True),
    "encoder, time first": lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.3, norm_first=True),
    "convolutions": lambda: nn.Sequential(nn.Conv1d(4, 3, 2), nn.Dropout1d(), nn.Dropout()),
    "recurrent": lambda: Recurrent(6, 5, num_layers=2, dropout=0.4, batch_first=True),
}


@pytest.mark.parametrize("name", MODULES)
def test_per_example_gradients_of_a_module_in_training(name, recwarn, request):
    apply, params, state = wrap_module(MODULES[name]())
    loss = lambda params, x, key: jnp.sin(apply(params, state, x, rng=key)[0]).sum()
    one, axes, xs = jax.jit(jax.value_and_grad(loss)), (None, 0, 0), normal(2, 3, 2, 4, 6)
    batch, expected = jax.jit(jax.vmap(one, axes)), looped(one, axes)(params, xs, KEYS)
    for _ in range(3):
        assert_close(batch(params, xs, KEYS), expected, 1e-4)
    # On a GPU only cuDNN draws a recurrent layer's masks, and `torch.vmap` has no rule for it.
    on_gpu = jax.default_backend() == "gpu" or request.config.getoption("rehearse")
    assert any(w.category is FallbackWarning for w in recwarn) == (name == "recurrent" and on_gpu)


def test_a_fill_in_a_vmap_of_the_users_own_differs_from_row_to_row():
    fill = torch.vmap(lambda row: torch.empty_like(row).uniform_(), randomness="different")
    rows = torch2jax(fill)(jnp.ones((3, 4)), rng=KEYS[0])
    assert len(set(rows[:, 0].tolist())) == 3
