"""The derivatives that the table of remedies supplies, against plain torch and differences."""

import contextlib
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close

from torch2jax import torch2jax
from torch2jax._torch import remedies
from torch2jax._torch.remedies import distances

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
T = torch.tensor
MODES = ("use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
ITEMS, STARTS = [1, 1, 1, 2, 4, 4, 0, 2], [0, 3, 3, 7]


def bag(mode, weighted=False, starts=STARTS, **options):
    def function(x):
        weights = x.flatten()[:8].cos() if weighted else None
        return F.embedding_bag(
            T(ITEMS), x, T(starts), mode=mode, per_sample_weights=weights, **options
        )

    return function


def sample(mode, padding, aligned):
    def function(x):
        axes = x.dim() - 2
        grid = x.flatten(1)[:, : 6 * axes].reshape(len(x), *[1] * (axes - 2), 2, 3, axes) * 1.3
        return F.grid_sample(x, grid, mode, padding, aligned)

    return function


def ctc(targets, durations, lengths, **options):
    return lambda x: F.ctc_loss(x.log_softmax(-1), T(targets), durations, lengths, **options)


def at_zero(function):
    """`function` where some arguments are zero, and yet have tangents."""
    return lambda x: function(x - ORIGIN[: x.numel()].reshape(x.shape).to(x) * (x.detach() > 0))


def point(shape):
    return ORIGIN[: math.prod(shape)].reshape(shape).clone()


ORIGIN = T(np.random.default_rng(0).standard_normal(400).astype(np.float32)).double()

# Name -> the operator whose row it needs, the shape of the argument, and the function.
CASES = {
    **{
        f"cdist p={p}": ("_cdist_backward", (2, 5, 3), lambda x, p=p: torch.cdist(x, x[0] ** 3, p))
        for p in (0, 0.5, 1, 1.5, 2, 3, 4, math.inf)
    },
    "cdist broadcast": ("_cdist_backward", (2, 1, 3, 2), lambda x: torch.cdist(x, x[:, 0] + 1)),
    "cdist to itself": ("_cdist_backward", (4, 3), lambda x: torch.cdist(x, x, 1.5)),
    "cdist product": (
        "_euclidean_dist",
        (4, 3),
        lambda x: torch.cdist(x * (x[:, :1] > 0), x.square() * (x[:, :1] > 0), 2, MODES[0]),
    ),
    **{
        f"pdist p={p}": ("_pdist_backward", (5, 3), lambda x, p=p: F.pdist(x, p))
        for p in (0.5, 1, 2, 3, math.inf)
    },
    "pdist twins": ("_pdist_backward", (3, 2), lambda x: F.pdist(torch.cat([x, x]))),
    "hardsigmoid": ("hardsigmoid_backward", (8,), lambda x: F.hardsigmoid(4 * x)),
    "hardsigmoid_": ("hardsigmoid_backward", (8,), lambda x: F.hardsigmoid(4 * x, inplace=True)),
    **{
        f"multi_margin p={p} {reduction}": (
            "multi_margin_loss_backward",
            (3, 4),
            lambda x, p=p, reduction=reduction: F.multi_margin_loss(
                x, T([1, 0, 3]), p, 0.7, T([1, 2, 3, 4]).to(x), reduction=reduction
            ),
        )
        for p, reduction in [(1, "mean"), (2, "none"), (2, "sum")]
    },
    "multi_margin row": (
        "multi_margin_loss_backward",
        (4,),
        lambda x: F.multi_margin_loss(x, T(1), 2),
    ),
    **{
        f"multilabel_margin {reduction}": (
            "multilabel_margin_loss_backward",
            (2, 4),
            lambda x, reduction=reduction: F.multilabel_margin_loss(
                x, T([[3, 0, -1, 1], [2, -1, 0, 0]]), reduction=reduction
            ),
        )
        for reduction in ("mean", "none")
    },
    **{
        f"grid_sample {len(shape) - 2}d {mode} {padding} {aligned}": (
            "grid_sampler",
            shape,
            sample(mode, padding, aligned),
        )
        for shape, modes in [
            ((2, 2, 3, 4), ("bilinear", "nearest", "bicubic")),
            ((2, 2, 3, 1, 4), ("bilinear", "nearest")),
        ]
        for mode, padding, aligned in itertools.product(
            modes, ("zeros", "border", "reflection"), (False, True)
        )
    },
    **{
        f"embedding_bag {mode} {name}": ("_embedding_bag_backward", (5, 3), bag(mode, **options))
        for mode in ("sum", "mean", "max")
        for name, options in {
            "plain": {},
            "last offset": {"starts": [0, 3, 3, 8], "include_last_offset": True},
            "padded": {"padding_idx": 1},
            "by frequency": {"scale_grad_by_freq": True},
            "sparse": {"sparse": True},
        }.items()
        if mode != "max" or name not in ("by frequency", "sparse")
    },
    "embedding_bag weighted": (
        "_embedding_bag_per_sample_weights_backward",
        (5, 3),
        bag("sum", weighted=True),
    ),
    "embedding_bag 2d": (
        "_embedding_bag_backward",
        (5, 3),
        lambda x: F.embedding_bag(T(ITEMS, dtype=torch.int32).reshape(2, 4), x),
    ),
    "embedding by frequency": (
        "embedding_backward",
        (5, 3),
        lambda x: F.embedding(T(ITEMS).reshape(2, 4), x, scale_grad_by_freq=True),
    ),
    "embedding sparse": (None, (5, 3), lambda x: F.embedding(T(ITEMS), x, sparse=True)),
    **{
        f"segment_reduce {reduce} {initial}": (
            "segment_reduce",
            (2, 5, 2),
            lambda x, reduce=reduce, initial=initial: torch.segment_reduce(
                x, reduce, lengths=T([[2, 3], [4, 1]]), axis=1, initial=initial
            ),
        )
        for reduce, initial in [("sum", None), ("mean", 0.3), ("max", 0.3), ("prod", None)]
    },
    "ctc listed": ("ctc_loss.IntList", (6, 2, 4), ctc([[1, 1, 2], [3, 2, 0]], [6, 4], [3, 2])),
    "ctc": ("ctc_loss.Tensor", (6, 2, 4), ctc([[1, 1, 2], [3, 2, 0]], T([6, 4]), T([3, 2]))),
    "ctc joined": (
        "ctc_loss.Tensor",
        (6, 3, 4),
        ctc([1, 0, 2, 2], T([6, 4, 5]), T([2, 0, 2]), blank=3, reduction="none"),
    ),
    "ctc impossible": (
        "ctc_loss.IntList",
        (3, 2, 4),
        ctc([[1, 1, 2], [3, 2, 0]], [3, 3], [3, 2], zero_infinity=True, reduction="sum"),
    ),
    "ctc unbatched": ("ctc_loss.Tensor", (5, 4), ctc([1, 2], T(5), T(2))),
    "logcumsumexp": ("logcumsumexp", (5, 2), lambda x: x.logcumsumexp(0)[:3]),
    "logcumsumexp wide": (
        "logcumsumexp",
        (5,),
        lambda x: (x + T([-900, 0, -math.inf, 0, 900]).to(x)).logcumsumexp(0)[1:4],
    ),
    "logaddexp": ("logaddexp", (4,), lambda x: x.logaddexp(x[0] - T([0, 1, 1e4, math.inf]).to(x))),
    "logaddexp2": ("logaddexp2", (3,), lambda x: (x[0] - T([0, 1, 1e4]).to(x)).logaddexp2(x)),
    "mish": ("mish", (4,), lambda x: F.mish(x + T([0, 1, -2, 1000]).to(x))),
    "mish_": ("mish_", (4,), lambda x: F.mish(x + T([0, 1, -2, 1000]).to(x), inplace=True)),
    "sinc": ("sinc", (8,), at_zero(torch.sinc)),
    "logit": ("logit", (8,), at_zero(lambda x: torch.logit(-x, 1e-2))),
    "powers of zero": (
        "pow.Tensor_Tensor",
        (8,),
        at_zero(lambda x: x[:, None] ** T([0.0, 3]).to(x)),
    ),
    "zero exponent": ("pow.Tensor_Tensor", (8,), at_zero(lambda x: (x.flip(0) ** 2 + 2) ** x)),
    "transposed convolution": (
        "convolution",
        (2, 2, 3),
        lambda x: F.conv_transpose1d(x, x, stride=3, output_padding=2),
    ),
    "complex zero": ("sgn", (2, 3), lambda x: torch.complex(*x * T([0, 1, 1])).abs()),
    "prelu": ("_prelu_kernel", (8,), at_zero(lambda x: F.prelu(x, x.new_full((1,), 0.2)))),
    "std": ("std.correction", (2, 3), lambda x: (x * T([[0], [1]])).std(1)),
    "std_mean": (
        "std_mean.correction",
        (2, 3),
        lambda x: sum(torch.std_mean(x * T([[0], [1]]), 1)),
    ),
    "native_layer_norm": (
        "native_layer_norm",
        (2, 4),
        lambda x: torch.native_layer_norm(x, (4,), x[0], None, 1e-5)[0],
    ),
    **{
        operator: (
            operator,
            (4, 2),
            lambda x, call=call: call(x, x[0], x[1], x.new_zeros(2), x.new_ones(2))[0],
        )
        for operator, call in {
            "native_batch_norm": lambda *a: torch.native_batch_norm(*a, True, 0.1, 1e-5),
            "_native_batch_norm_legit": lambda *a: torch._native_batch_norm_legit(
                *a, True, 0.1, 1e-5
            ),
            "_native_batch_norm_legit.no_stats": lambda *a: torch._native_batch_norm_legit(
                *a[:3], True, 0.1, 1e-5
            ),
            "_batch_norm_with_update": lambda *a: torch.ops.aten._batch_norm_with_update(
                *a, 0.1, 1e-5
            ),
        }.items()
    },
}


def scale_of(name):
    """Some options scale rows of the gradient, so that it is not the slope of the value.

    Each derivative then passes through that scale, as with `jax.custom_vjp`.
    """
    if "padded" not in name and "frequency" not in name:
        return 1
    if "padded" in name:
        return (torch.arange(5) != 1)[:, None]
    plain = (lambda x: F.embedding(T(ITEMS), x)) if "bag" not in name else bag(name.split()[1])
    x = point((5, 3))
    scaled, unscaled = (slope(f, x, lambda y: y.sum()) for f in (CASES[name][2], plain))
    return (scaled / unscaled).nan_to_num()


def loss(y):
    return (y.flatten() * torch.linspace(0.5, 1.5, y.numel()).to(y)).sin().sum()


def slope(function, x, reduce=loss, create_graph=False):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(reduce(function(x)), x, create_graph=create_graph)[0].to_dense()


def jacobian_of(function, x):
    y = function(x)
    rows = [slope(function, x, lambda y, i=i: y.flatten()[i]) for i in range(y.numel())]
    return torch.stack(rows).reshape(*y.shape, *x.shape)


def differences(function, x, direction, step=1e-5):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@contextlib.contextmanager
def higher_order():
    remedies.switch_on(batched=False, differentiated=True, higher_order=True)
    try:
        yield
    finally:
        remedies.switch_off()


def check_three_orders(name):
    """The value and gradient are plain torch's, and each further order is the last one's slope."""
    _, shape, function = CASES[name]
    x, t = point(shape), ORIGIN[-math.prod(shape) :].reshape(shape)
    moved = t * scale_of(name)

    def derivative(order, x):
        x = x.clone().requires_grad_()
        result = slope(function, x, create_graph=True)
        for _ in range(order - 1):
            result = slope(lambda x, last=result: last * t + 0 * x, x, torch.sum, True)
        return result.detach()

    with higher_order():
        value = function(x.clone().requires_grad_())
        found = [derivative(order, x) for order in (1, 2, 3)]
        third = differences(lambda x: derivative(2, x), x, moved)
        tangent = torch.autograd.functional.jvp(function, x, t)[1]
    assert_close([value, found[0]], [function(x), slope(function, x)], 1e-12)
    assert_close(tangent, jacobian_of(function, x).flatten(value.dim()) @ t.flatten(), 1e-12)
    if name == "prelu":  # At its kink, only the first order has a meaning.
        return
    assert_close(found[1:], [differences(lambda x: slope(function, x), x, moved), third], 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_three_orders(name):
    check_three_orders(name)


@pytest.mark.parametrize("name", ["cdist p=2", "cdist p=1.5", "cdist broadcast", "pdist p=3"])
def test_three_orders_of_distances_in_chunks(name, monkeypatch):
    monkeypatch.setattr(distances, "_MOST_DIFFERENCES", 30)
    check_three_orders(name)


# One case for each row.
NEEDS = {operator: name for name, (operator, _, _) in CASES.items() if operator}
NEEDS |= {"grid_sampler": "grid_sample 2d bilinear reflection False"}


@pytest.mark.parametrize("operator", sorted(set(NEEDS) - {"grid_sampler"}))
def test_torch_still_needs_the_row(operator):
    inner = {"ctc_loss.Tensor": ["ctc_loss.IntList"]}.get(operator, [])
    with remedies.without(operator, *inner), pytest.raises((RuntimeError, AssertionError)):
        check_three_orders(NEEDS[operator])


# `torch.func` cannot run these at any order. Every other case would warn if it fell back.
NOT_UNDER_FUNC = ("ctc listed", "segment_reduce", "_batch_norm_with_update")
PLAIN = {"use_torch_vjp": False, "vmap_method": "sequential"}


def through_the_bridge(name, batched):
    _, shape, function = CASES[name]
    x, t = point(shape), ORIGIN[-math.prod(shape) :].reshape(shape)
    xs = torch.stack([x, x * 0.9]) if batched else x[None]
    plain = name.startswith(NOT_UNDER_FUNC) or "sparse" in name
    wrapped = torch2jax(function, **PLAIN if plain else {})
    weights = jnp.linspace(0.5, 1.5, function(x).numel())

    def derivatives(x):
        gradient = jax.grad(lambda x: jnp.sin(wrapped(x).ravel() * weights).sum())
        product = jax.jvp(gradient, (x,), (jnp.asarray(t.cpu()),))[1]
        return jax.jacfwd(wrapped)(x), jax.jacrev(wrapped)(x), product

    def expected(x):
        jacobian = jacobian_of(function, x)
        return jacobian, jacobian, differences(lambda x: slope(function, x), x, t * scale_of(name))

    compiled = jax.jit(jax.vmap(derivatives) if batched else lambda xs: derivatives(xs[0]))
    columns = [torch.stack(c) for c in zip(*map(expected, xs), strict=True)]
    for _ in range(2):
        found = compiled(jnp.asarray(xs.cpu()))
        wanted = columns if batched else [column[0] for column in columns]
        orders = 2 if name == "prelu" else 3  # At its kink, only the first order has a meaning.
        assert_close(found[:orders], wanted[:orders], 2e-5)


QUICK = ["cdist p=2", "cdist product", "ctc", "embedding by frequency", NEEDS["grid_sampler"]]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *QUICK,
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in NEEDS.values()
            if name not in QUICK
        ),
    ],
)
def test_jacobians_and_hessian_products(name, batched, x64):
    through_the_bridge(name, batched)


POLES = {
    "root of a relu": lambda x: x.relu().sqrt(),
    "lp_pool": lambda x: F.lp_pool1d(x.relu()[None], 2, 2),
    "norm": lambda x: x.relu().view(2, 2).norm(3, 1),
}


@pytest.mark.parametrize("name", POLES)
def test_forward_mode_passes_a_pole_that_the_backward_masks(name):
    xs = T([[-1.0, -2, 4, 1], [3, 1, -1, -5]])
    expected = torch.stack([jacobian_of(POLES[name], x) for x in xs])
    assert expected.isfinite().all()
    jacobian, xs = jax.jacfwd(torch2jax(POLES[name])), jnp.asarray(xs.cpu())
    for _ in range(3):
        assert_close([jacobian(xs[0]), jax.vmap(jacobian)(xs)], [expected[0], expected])


def test_a_pole_that_nothing_masks_stays_nan_in_its_row_alone():
    f = torch2jax(lambda x: (x[0] ** 3) ** (1 / 3) + x[1].relu().sqrt())
    push = jax.vmap(lambda x: jax.jvp(f, [x], [jnp.ones(2)])[1])
    for _ in range(3):
        found = push(jnp.array([[0.0, 1], [2, -1]]))
        assert jnp.isnan(found[0]) and jnp.isclose(found[1], 1)
