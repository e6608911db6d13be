"""`jax.checkpoint` recomputes the function that first ran, or raises."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import NamedSharding, P
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from support import Counted, assert_close, normal, tensor
from torch import nn

from torch2jax import torch2jax

X, KEY = normal(0, 4, 3), jax.random.key(0)
CHANGED = "other values when jax.checkpoint ran it again"
POLICIES = jax.checkpoint_policies


def scan(f):
    return lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=3)[0]


def named(f):
    policy = POLICIES.save_only_these_names("y")
    return jax.checkpoint(lambda x: jnp.sin(checkpoint_name(f(x), "y")), policy=policy)


def squared(f):
    return lambda x: f(x) ** 2


# Each takes a function of the rows of `X`, in JAX or wrapped.
PLACES = {
    "alone": jax.checkpoint,
    "with its result read": lambda f: jax.checkpoint(squared(f)),
    "twice": lambda f: jax.checkpoint(lambda x: f(f(x))),
    "nested": lambda f: jax.checkpoint(squared(jax.checkpoint(squared(f)))),
    "nested alone": lambda f: jax.checkpoint(jax.checkpoint(f)),
    "in a scan": lambda f: scan(jax.checkpoint(f)),
    "round a scan": lambda f: jax.checkpoint(scan(f)),
    "round a jit": lambda f: jax.checkpoint(jax.jit(squared(f))),
    "round a cond": lambda f: jax.checkpoint(lambda x: jax.lax.cond(x[0, 0] < 9, f, jnp.cos, x)),
    "round a vmap": lambda f: jax.checkpoint(jax.vmap(squared(f))),
    "in a vmap": lambda f: jax.vmap(jax.checkpoint(f)),
    "with its result saved": named,
    "not differentiated": lambda f: jax.checkpoint(lambda x: x * f(jax.lax.stop_gradient(x))),
    "its gradient stopped": lambda f: jax.checkpoint(lambda x: x * jax.lax.stop_gradient(f(x))),
}


def total(f):
    return lambda x: jnp.sum(f(x) ** 2)


def pulled(f, x):
    y, pull = jax.vjp(f, x)
    return y, pull(jnp.ones_like(y))[0]


@pytest.mark.parametrize("place", PLACES)
def test_a_captured_tensor_that_changes_before_the_recompute_is_an_error(place):
    scale = torch.ones(3)
    f = PLACES[place](torch2jax(lambda x: torch.sin(scale * x)))
    forward, backward = jax.jit(lambda x: jax.vjp(f, x)), jax.jit(lambda pull: pull(X))
    y, pull = jax.block_until_ready(forward(X))
    scale.mul_(2)
    with pytest.raises(jax.errors.JaxRuntimeError, match=CHANGED):
        jax.block_until_ready(backward(pull))
    reference = PLACES[place](lambda x: jnp.sin(2 * x))
    for x in (X, -X / 2, X / 3):
        (y, pull), (expected, native) = forward(x), jax.vjp(reference, x)
        assert_close((y, backward(pull)), (expected, native(X)), 1e-4)


def test_a_small_change_in_a_later_step_is_an_error(mode):
    scale = torch.ones(3)
    f = jax.checkpoint(mode.wrap(lambda x: torch.sin(scale * x)))
    forward = mode.jit(lambda x: jax.vjp(f, x))
    for _ in range(3):
        assert_close(forward(X)[1](X)[0], X * jnp.cos(X))
    pull = jax.block_until_ready(forward(X))[1]
    scale.add_(1e-3)
    with pytest.raises(jax.errors.JaxRuntimeError, match=CHANGED):
        jax.block_until_ready(pull(X))


def own_draws():
    numpy, python = np.random.default_rng(0), random.Random(0)
    return {
        "NumPy": lambda x: x * float(numpy.random()),
        "Python": lambda x: x * python.random(),
        "a shuffle": lambda x: x.flatten()[numpy.permutation(12).tolist()].view(4, 3),
        "indices": lambda x: torch.tensor(numpy.permutation(12).tolist()).view(4, 3).to(x.device),
    }


@pytest.mark.parametrize("draw", own_draws())
@pytest.mark.parametrize("declared", [False, True])
def test_a_draw_from_a_captured_generator_is_refused(draw, declared, jit):
    shapes = X.astype("int32" if draw == "indices" else X.dtype) if declared else None
    f = torch2jax(own_draws()[draw], output_shapes=shapes)
    step = jit(jax.value_and_grad(total(jax.checkpoint(lambda x: x * f(x, rng=KEY)))))
    with pytest.raises(RuntimeError, match="keeps state in"):
        jax.block_until_ready(step(X))


@pytest.mark.parametrize("draw", own_draws())
def test_a_stateful_functions_draw_is_made_once(draw, jit):
    shapes = X.astype("int32" if draw == "indices" else X.dtype)
    f, twin = torch2jax(own_draws()[draw], stateful=True, output_shapes=shapes), own_draws()[draw]
    # A stateful call with no float result must get constants.
    given = jax.lax.stop_gradient if draw == "indices" else lambda x: x
    step = jit(jax.grad(lambda x: jax.checkpoint(lambda x: x * f(given(x)))(x).sum()))
    for _ in range(3):
        x = torch.tensor(np.asarray(X), requires_grad=True)
        assert_close(step(X), torch.autograd.grad((x * twin(x)).sum(), x))


@pytest.mark.parametrize("declared", [None, X])
def test_a_draw_from_entropy_is_made_once_or_refused(declared):
    f = torch2jax(lambda x: x * np.random.default_rng().random(), output_shapes=declared)
    step = jax.jit(lambda x: pulled(jax.checkpoint(f), x))
    if declared is None:
        y, slope = step(X)
        assert_close(slope * X, y)
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match=CHANGED):
            jax.block_until_ready(step(X))


@pytest.mark.cpu_only("a warm step on a GPU does not look whether NumPy has drawn")
def test_a_draw_that_first_comes_in_a_later_call_is_an_error():
    f = torch2jax(lambda x: x * float(np.random.rand()) if x > 5 else x)
    step = jax.jit(jax.value_and_grad(jax.checkpoint(f)))
    for _ in range(2):
        assert step(1.0) == (1, 1)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="rng="):
        jax.block_until_ready(step(10.0))


@pytest.mark.parametrize("rows", [False, True])
def test_dropout_with_a_key_is_recomputed_with_its_mask(rows):
    dropout = torch2jax(nn.Dropout())
    f = jax.checkpoint(lambda x, key: dropout(x, rng=key))
    f = jax.vmap(f) if rows else f
    step = jax.jit(lambda key: pulled(lambda x: f(x, key), X))
    for seed in range(3):
        key = jax.random.key(seed)
        y, slope = step(jax.random.split(key, 4) if rows else key)
        assert 0 < np.count_nonzero(y) < y.size
        assert_close(slope * X, y)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_layer_that_takes_another_path_while_it_records_is_no_error():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    net = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def encode(x):
        return net(x, src_key_padding_mask=padding)

    f = torch2jax(encode)
    step = jax.jit(lambda x: pulled(jax.checkpoint(lambda x: f(x)[..., 0]), x))
    for seed in range(3):
        x = tensor(normal(seed, 2, 3, 8), requires_grad=True)
        encode(x)[..., 0].sum().backward()
        assert_close(step(normal(seed, 2, 3, 8)), (encode(x.detach())[..., 0], x.grad), 1e-4)


@pytest.mark.parametrize("place", ["alone", "twice", "in a vmap", "round a jit"])
def test_the_first_run_is_dropped_where_only_the_gradient_is_wanted(place, zero_thresholds):
    counted = Counted(torch.sin)
    f, runs = PLACES[place](torch2jax(counted)), 1 + (place == "twice")
    gradient = jax.jit(jax.grad(lambda x: f(x).sum()))
    both = jax.jit(jax.value_and_grad(lambda x: f(x).sum()))
    assert counted.calls_in(lambda: gradient(X)) == runs
    assert counted.calls_in(lambda: both(X)) == 2 * runs
    assert_close(gradient(X), pulled(PLACES[place](jnp.sin), X)[1])


def in_and_outside_a_while_loop(f):
    f = jax.jit(f)

    def body(x):
        start = f(jax.lax.stop_gradient(x))
        return (
            x * jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, start))[1]
        )

    return jax.grad(total(jax.checkpoint(body)))


def forward_through_a_while_loop(f):
    def body(x):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]

    return lambda x: jax.linearize(jax.checkpoint(body), x)[1](x)


DERIVATIVES = {
    "hessian": lambda f: jax.hessian(total(jax.checkpoint(squared(f)))),
    "hessian alone": lambda f: jax.hessian(total(jax.checkpoint(f))),
    "reverse twice": lambda f: jax.value_and_grad(total(jax.grad(total(PLACES["twice"](f))))),
    "of a gradient": lambda f: jax.value_and_grad(total(jax.checkpoint(jax.grad(total(f))))),
    "jacrev": lambda f: jax.jacrev(squared(jax.checkpoint(f))),
    "per example": lambda f: jax.vmap(jax.value_and_grad(total(PLACES["twice"](f)))),
    "gradient alone per example": lambda f: jax.vmap(
        jax.grad(lambda x: scan(jax.checkpoint(f))(x).sum())
    ),
    "everything saved": lambda f: jax.grad(
        total(jax.checkpoint(f, policy=POLICIES.everything_saveable))
    ),
    "while_loop": in_and_outside_a_while_loop,
    "linearized while_loop": forward_through_a_while_loop,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_through_a_checkpoint_are_jaxs_own(name):
    with jax.enable_checks(True):
        ours, native = (jax.jit(DERIVATIVES[name](f)) for f in (torch2jax(torch.sin), jnp.sin))
        for x in (X, -X / 2, X / 3):
            assert_close(ours(x), native(x), 1e-4)


@pytest.mark.parametrize(
    "options",
    [{"vmap_method": "expand_dims"}, {"vmap_method": "sequential"}, {"chunk_size": 3}],
    ids=str,
)
def test_each_way_to_batch_notices_a_change(options):
    scale = torch.ones(3)
    f = jax.checkpoint(torch2jax(lambda x: torch.sin(scale * x), **options))
    forward, backward = jax.vmap(lambda x: jax.vjp(f, x)), jax.vmap(lambda pull, x: pull(x)[0])
    pull = jax.block_until_ready(forward(X))[1]
    scale.mul_(2)
    with pytest.raises(jax.errors.JaxRuntimeError, match=CHANGED):
        jax.block_until_ready(backward(pull, X))
    assert_close(backward(forward(X)[1], X), 2 * X * jnp.cos(2 * X))


def test_a_function_with_declared_shapes_is_recomputed_in_a_while_loop_unless_it_draws():
    def gradient(f):
        return in_and_outside_a_while_loop(torch2jax(f, output_shapes=lambda x: x))(X)

    assert_close(gradient(torch.sin), in_and_outside_a_while_loop(jnp.sin)(X))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Pass rng=key"):
        jax.block_until_ready(gradient(torch.rand_like))


def test_the_gradient_of_a_checkpointed_quadratic_is_transposed():
    f = jax.grad(total(jax.checkpoint(torch2jax(lambda x: 3 * x))))
    assert_close(jax.linear_transpose(f, X)(X)[0], 18 * X)


@pytest.mark.cpu_only("it needs four devices")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_sharded_rows_notice_a_change(kind):
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,)
    mesh = jax.make_mesh((4,), ("rows",), types)
    scale = torch.ones(3)
    sine = torch2jax(lambda x: torch.sin(scale * x))
    f = jax.checkpoint(jax.vmap(lambda x: sine(sine(x))))
    if kind == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    x = jax.device_put(X, NamedSharding(mesh, P("rows")))
    expected = X * jnp.cos(X) * jnp.cos(jnp.sin(X))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(lambda x: jax.vjp(f, x)[1](x)[0])(x), expected)
        forward, backward = jax.jit(lambda x: jax.vjp(f, x)), jax.jit(lambda pull, x: pull(x)[0])
        assert_close(backward(forward(x)[1], x), expected)
        pull = jax.block_until_ready(forward(x))[1]
        scale.mul_(2)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=CHANGED):
            jax.block_until_ready(backward(pull, x))
