"""Real programs through XLA's GPU compiler. `make gpu-compile` installs it and runs this file.

Nothing runs: these tests read the optimized HLO. The sizes are realistic, because XLA's passes have
thresholds. The one that repeats a call leaves rows of 32 bytes alone.
"""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from hlo import Compiled, h100s, placed
from jax import P
from jax.sharding import AxisType
from torch import nn

from torch2jax import equinox as torch_equinox
from torch2jax import nnx as torch_nnx
from torch2jax import torch2jax, wrap_module
from torch2jax._jax import lowering

pytestmark = pytest.mark.usefixtures("optimized")

WIDTH, BATCH, STEPS = 512, 64, 8


def shape(*sizes, dtype="float32"):
    return jax.ShapeDtypeStruct(sizes, dtype)


ROW, ROWS, BATCHES = shape(WIDTH), shape(BATCH, WIDTH), shape(STEPS, BATCH, WIDTH)
KEY = jax.eval_shape(jax.random.key, 0)


@pytest.fixture(autouse=True)
def xla_says_nothing_of_our_calls(capfd):
    yield
    assert not re.findall(r".*_(?:forward|backward|jvp)\b.*", capfd.readouterr().err)


f = torch2jax(lambda x: torch.tanh(x).cumsum(-1))
noisy = torch2jax(lambda x: x + torch.randn_like(x))
linear = torch2jax(lambda x: 3 * x + x.roll(1, -1))


def loss(x):
    return jnp.sum(f(x) ** 2)


def rollout(x):
    return jax.lax.scan(lambda x, _: (noisy(x),) * 2, x, length=STEPS)


def through_a_scan(xs):
    return jax.lax.scan(lambda c, x: (f(c + x), None), xs[0], xs)[0].sum()


def descend(x):
    body = lambda carry: (carry[0] + 1, carry[1] - jax.grad(loss)(carry[1]))
    return jax.lax.while_loop(lambda carry: carry[1].max() > carry[0], body, (0, x))


def keyed_rows(xs, key):
    slope = jax.grad(lambda x, key: jnp.sum(noisy(x, rng=key) ** 2))
    return jax.vmap(slope)(xs, jax.random.split(key, len(xs)))


def both(forward=1, backward=1):
    return {"forward": forward, "backward": backward}


FORWARD = {"forward": 1}

# The function, its arguments, its calls by role, and how many backwards need not read their token.
TRANSFORMATIONS = {
    "jit": (f, [ROWS], FORWARD, 0),
    "no operands": (lambda: torch2jax(lambda: torch.ones(WIDTH))(), [], FORWARD, 0),
    "transposed operand and result": (lambda x: f(x.T).T @ x.T, [ROWS], FORWARD, 0),
    "between convolutions": (
        lambda x: f(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1).sum(0),
        [shape(8, 32, 32, 64, dtype="bfloat16")],
        FORWARD,
        0,
    ),
    "grad": (jax.grad(loss), [ROWS], both(), 1),
    "grad of a slice": (lambda xs: jax.grad(loss)(xs[1]), [BATCHES], both(), 1),
    "result written into a slice": (lambda xs, x: xs.at[2].set(f(x)), [BATCHES, ROWS], FORWARD, 0),
    "grad of two calls": (jax.grad(lambda x: loss(f(x))), [ROWS], both(2, 2), 2),
    "grad of an inner jit": (jax.grad(jax.jit(loss)), [ROWS], both(), 0),
    "vjp": (lambda x: jax.vjp(f, x), [ROWS], FORWARD, 0),
    "jvp": (lambda x: jax.jvp(f, (x,), (x,)), [ROWS], {"forward": 1, "jvp": 1}, 1),
    "linearize": (lambda x: jax.linearize(f, x)[1](x), [ROWS], {"jvp": 1}, 0),
    "jacrev": (jax.jacrev(lambda x: f(x) ** 2), [ROW], both(), 1),
    "jacfwd": (jax.jacfwd(lambda x: f(x) ** 2), [ROW], {"forward": 1, "jvp": 1}, 1),
    "hessian": (jax.hessian(loss), [ROW], {"forward": 1, "jvp": 2}, 0),
    "vmap": (jax.vmap(f, 1, 1), [BATCHES], FORWARD, 0),
    "vmap(grad)": (jax.vmap(jax.grad(loss)), [ROWS], both(), 1),
    "vmap(grad) with keys": (keyed_rows, [ROWS, KEY], both(), 1),
    "map": (lambda xs: jax.lax.map(f, xs), [ROWS], FORWARD, 0),
    "map(grad)": (lambda xs: jax.lax.map(jax.grad(loss), xs), [BATCHES], both(), 0),
    "noisy rollout": (rollout, [ROWS], FORWARD, 0),
    "two equal draws": (lambda x: noisy(x) - noisy(x), [ROWS], {"forward": 2}, 0),
    "grad(scan)": (jax.grad(through_a_scan), [BATCHES], both(), 0),
    "while(grad)": (descend, [ROWS], both(), 0),
    "cond": (lambda xs: jax.lax.cond(xs.max() > 0, f, jnp.cos, xs[1]), [BATCHES], FORWARD, 0),
    "grad(cond)": (
        jax.grad(lambda x: jax.lax.cond(x.max() > 0, loss, jnp.sum, x)),
        [ROWS],
        both(),
        0,
    ),
    "checkpoint": (jax.value_and_grad(jax.checkpoint(loss)), [ROWS], both(2, 1), 0),
    "linear_transpose": (lambda x: jax.linear_transpose(linear, x)(x), [ROWS], {"backward": 1}, 0),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_compiles_to_the_calls_that_it_asks_for(name):
    function, args, roles, pairs = TRANSFORMATIONS[name]
    on_gpu = jax.NamedSharding(h100s(1), P())
    compiled = Compiled(function, *args, out_shardings=on_gpu).check()
    assert (compiled.roles, compiled.pairs, compiled.collectives) == (roles, pairs, set())


@pytest.mark.skipif(
    jax.__version__ not in ("0.11.1", "0.11.2"), reason="this compiler does not repeat calls"
)
@pytest.mark.parametrize(
    ("name", "fault"),
    [("map", "XLA repeated"), ("noisy rollout", "XLA repeated"), ("grad of a slice", "is inside")],
)
def test_without_the_barriers_the_check_fails(name, fault, monkeypatch):
    function, args, *_ = TRANSFORMATIONS[name]
    monkeypatch.setattr(lowering, "_fence", list)
    compiled = Compiled(lambda *args: function(*args), *args)
    with pytest.raises(AssertionError, match=fault):
        compiled.check()


def test_calls_that_share_captured_state_are_all_kept_in_their_order():
    counts = torch.zeros(())

    def first(x):
        return x * counts.add_(1)

    def second(x):
        return x + counts

    write, read = (torch2jax(f, stateful=True, output_shapes=lambda x: x) for f in (first, second))
    compiled = Compiled(lambda x: (write(jnp.sort(x)), read(x), write(x))[1], ROWS).check()
    assert [call.name.split("_")[0] for call in compiled.calls] == ["first", "second", "first"]


def test_command_buffers_take_the_kernels_on_both_sides_of_a_call():
    compiled = Compiled(lambda x: jnp.cos(f(jnp.sin(x))), ROWS).check()
    outermost = re.findall(r"^\d+: (k\w+)", compiled.thunks, re.MULTILINE)
    assert outermost == ["kCommandBuffer", "kCustomCall", "kCommandBuffer"]


def test_lowering_for_cuda_needs_no_gpu_and_the_cpu_gets_no_barrier():
    traced = jax.jit(jax.grad(loss)).trace(ROWS)
    on_gpu, on_cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "cpu"))
    assert (on_gpu.count("optimization_barrier"), on_cpu.count("optimization_barrier")) == (7, 0)


# Training steps


def block():
    layers = nn.Linear(WIDTH, 4 * WIDTH), nn.BatchNorm1d(4 * WIDTH), nn.GELU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(4 * WIDTH, WIDTH))


def training(module, around=lambda loss: loss):
    """A step of Adam, and its first carry."""
    apply, params, state = wrap_module(module)
    optimizer = optax.adam(1e-3)

    @around
    def loss(params, state, x, key):
        y, state = apply(params, state, x, rng=key)
        return jnp.mean((y - x) ** 2), state

    def step(carry, x):
        params, state, moments, key = carry
        key, used = jax.random.split(key)
        (value, state), slopes = jax.value_and_grad(loss, has_aux=True)(params, state, x, used)
        updates, moments = optimizer.update(slopes, moments)
        return (optax.apply_updates(params, updates), state, moments, key), value

    return step, (params, state, optimizer.init(params), KEY)


def test_a_donated_step_updates_in_place_and_copies_no_weight():
    step, carry = training(block())
    compiled = Compiled(step, carry, ROWS, donate_argnums=0).check()
    assert (compiled.roles, compiled.pairs) == (both(), 1)
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(carry[0]))
    memory = compiled.executable.memory_analysis()
    assert memory.alias_size_in_bytes >= 3 * weights  # With Adam's two moments.
    assert memory.temp_size_in_bytes < 1.2 * weights  # Their gradients.


def test_a_transformers_step():
    step, carry = training(nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True))
    compiled = Compiled(step, carry, shape(8, 128, WIDTH)).check()
    assert (compiled.roles, compiled.pairs) == (both(), 1)


@pytest.mark.parametrize("unroll", [1, 2])
def test_steps_in_a_scan_over_batches(unroll):
    step, carry = training(block())
    epoch = functools.partial(jax.lax.scan, step, unroll=unroll)
    compiled = Compiled(epoch, carry, BATCHES, donate_argnums=0).check()
    assert (compiled.roles, compiled.pairs) == (both(unroll, unroll), 0)


def test_a_checkpointed_step():
    step, carry = training(block(), jax.checkpoint)
    assert Compiled(step, carry, ROWS).check().roles == both(2, 1)


def test_a_flax_models_step():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(WIDTH, WIDTH, rngs=rngs), torch_nnx.TorchModule(block, rngs=rngs)
    )
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))

    def step(state, x):
        model, optimizer = nnx.merge(graph, state)
        value, slopes = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, slopes)
        return nnx.state((model, optimizer)), value

    compiled = Compiled(step, state, ROWS, donate_argnums=0).check()
    assert (compiled.roles, compiled.pairs) == (both(), 1)


def test_a_stack_of_equinox_layers_in_a_scan():
    """Each layer's weights are a slice of the stack's, and its gradients are written into one."""
    mlp = lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
    make = eqx.filter_vmap(lambda key: torch_equinox.TorchModule(mlp, key=key))
    stack = make(jax.random.split(jax.random.key(0), 4))
    weights, rest = eqx.partition(stack, eqx.is_inexact_array)

    def loss(weights, x):
        layer = lambda x, weights: (eqx.combine(weights, rest)(x), None)
        return jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2)

    assert Compiled(jax.value_and_grad(loss), weights, ROWS).check().roles == both()


def test_the_demos_step():
    """That of `examples/point_clouds.py`. XLA sees only the loss's shapes, so it needs no KeOps."""
    mean_distance = lambda x, y: torch.cdist(x, y).mean()
    energy = torch2jax(lambda x, y: 2 * mean_distance(x, y) - mean_distance(x, x))
    mlp = eqx.nn.MLP(2, 2, width_size=128, depth=3, key=jax.random.key(0))
    weights, rest = eqx.partition(mlp, eqx.is_array)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 1000))

    def step(weights, moments, key, *clouds):
        keys = jax.random.split(key)
        x, y = (jax.random.choice(k, c, (1000,)) for k, c in zip(keys, clouds, strict=True))
        loss = lambda weights: energy(x + jax.vmap(eqx.combine(weights, rest))(x), y)
        value, slopes = jax.value_and_grad(loss)(weights)
        updates, moments = optimizer.update(slopes, moments)
        return eqx.apply_updates(weights, updates), moments, value

    cloud = shape(5000, 2)
    compiled = Compiled(step, weights, optimizer.init(weights), KEY, cloud, cloud).check()
    assert (compiled.roles, compiled.pairs) == (both(), 1)


# Two GPUs


def layer(w, x):
    return torch.relu(x @ w)


by_vmap = jax.vmap(torch2jax(layer), (None, 0))
by_out_specs = torch2jax(layer, out_specs=P("rows"))


def by_shard_map(w, x):
    return jax.shard_map(torch2jax(layer), in_specs=(P(), P("rows")), out_specs=P("rows"))(w, x)


def weights_gradient(f):
    return jax.grad(lambda w, x: jnp.sum(f(w, x) ** 2))


def in_a_scan(f):
    return lambda w, x: jax.lax.scan(lambda x, _: (f(w, x),) * 2, x, length=STEPS)[1]


# The function, its calls by role, its collectives, and the rows that each call gets.
SHARDED = {
    "whole": (torch2jax(layer), FORWARD, {"all-gather"}, BATCH),
    "vmap": (by_vmap, FORWARD, set(), BATCH // 2),
    "scan(vmap)": (in_a_scan(by_vmap), FORWARD, set(), BATCH // 2),
    "grad(vmap)": (weights_gradient(by_vmap), both(), {"all-reduce"}, BATCH // 2),
    "shard_map": (by_shard_map, FORWARD, set(), BATCH // 2),
    "scan(shard_map)": (in_a_scan(by_shard_map), FORWARD, set(), BATCH // 2),
    "grad(shard_map)": (weights_gradient(by_shard_map), both(), {"all-reduce"}, BATCH // 2),
    "out_specs": (by_out_specs, FORWARD, set(), BATCH // 2),
}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
@pytest.mark.parametrize("name", SHARDED)
def test_two_gpus_exchange_only_what_they_must(name, axis_type):
    function, roles, collectives, rows = SHARDED[name]
    mesh = h100s(2, axis_type)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        x = placed(ROWS, mesh, "rows")
        compiled = Compiled(function, shape(WIDTH, WIDTH), x, mesh=mesh).check()
    assert (compiled.roles, compiled.collectives, compiled.pairs) == (roles, collectives, 0)
    for call in compiled.calls:
        assert compiled.operands_of(call)[1].type.startswith(f"f32[{rows},{WIDTH}]")
