"""`torch2jax.nnx.TorchModule`, against plain torch."""

import copy
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from layer_cases import (
    SometimesNoisy,
    X,
    batches_counted,
    block,
    loss,
    mixed_modes,
    partly_frozen,
    train_in_torch,
)
from support import assert_close, normal, tensor
from torch import nn

nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")
from flax.errors import TraceContextError  # noqa: E402

from torch2jax.nnx import TorchModule  # noqa: E402

pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore:.*loops over its rows")]


def layer_of(module, seed=0, **options):
    return TorchModule(module, rngs=nnx.Rngs(seed), **options)


def member(stacked, index):
    return jax.tree.map(lambda leaf: leaf[index], stacked)


call = nnx.jit(lambda model, x: model(x))


def test_a_call_takes_and_returns_what_the_module_does():
    net = nn.MultiheadAttention(3, 1)
    expected = net(*[tensor(X)] * 3, average_attn_weights=False)
    assert_close(layer_of(net)(X, X, value=X, average_attn_weights=False), expected)


def test_method_and_options_are_those_of_wrap_module():
    net = block()
    layer = layer_of(net, method=net[0], autocast=torch.bfloat16)
    assert layer(X).dtype == jnp.bfloat16
    assert_close(layer(X), net[0](tensor(X)), 2e-2)


@pytest.mark.parametrize("build", [block, partly_frozen])
def test_an_optimizer_trains_it_as_torchs_does(build):
    net = build()
    model = nnx.Sequential(layer_of(net))
    optimizer = nnx.Optimizer(model, optax.adamw(0.01, weight_decay=0.5), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss(model(X)))(model))

    for _ in range(3):
        step(model, optimizer)
    assert_close(dict(model.layers[0].to_torch().state_dict()), train_in_torch(net), 1e-4)


def test_buffers_are_batch_stats_that_a_call_updates():
    net = block()
    layer = layer_of(net)
    for f in (layer, lambda x: call(layer, x)) * 2:
        assert_close(f(X), net(tensor(X)))
        assert_close(nnx.state(layer, nnx.BatchStat), dict(net.named_buffers()))


@pytest.mark.parametrize("build", [block, nn.Dropout])
@pytest.mark.parametrize("transform", [jax.jit, jax.jacrev])
def test_an_update_that_would_be_lost_is_refused(build, transform):
    layer = layer_of(build())
    with pytest.raises(TraceContextError, match=r"Pass the model as an argument of nnx\.jit"):
        transform(lambda x: layer(x))(X)
    layer.eval()
    assert jnp.isfinite(transform(lambda x: layer(x))(X)).all()


def test_a_layer_without_updates_can_be_closed_over_or_shared_by_a_scan():
    net = nn.Linear(3, 3)
    layer = layer_of(net)
    assert_close(jax.jit(jax.vmap(lambda x: layer(x)))(X), net(tensor(X)))
    repeat = nnx.scan(
        lambda layer, x: layer(x), in_axes=(None, nnx.Carry), out_axes=nnx.Carry, length=2
    )
    assert_close(repeat(layer, X), net(net(tensor(X))))


@pytest.mark.parametrize("starts_training", [True, False])
def test_a_parent_sets_the_mode(starts_training):
    net = block().train(starts_training)
    model = nnx.Sequential(nnx.Sequential(layer_of(net)))
    assert_close(call(model, X), net(tensor(X)))
    for training in (False, True, False):
        model.train() if training else model.eval()
        assert_close(call(model, X), net.train(training)(tensor(X)))
    view = nnx.view(model, deterministic=False, use_running_average=False)
    assert_close(call(view, X), net.train()(tensor(X)))
    assert_close(call(model, X), net.eval()(tensor(X)))  # With the statistics that the view left.
    assert "use_running_average" in nnx.view_info(model)


@pytest.mark.parametrize("root_trains", [False, True])
def test_parts_keep_their_modes_until_one_is_set_for_all(root_trains):
    net = mixed_modes(root_trains)
    layer = layer_of(net)
    for method in (None, "eval", "train"):
        if method:
            getattr(layer, method)(), getattr(net, method)()
        call(layer, X)
        counts = [int(layer.state[f"{i}.num_batches_tracked"][...]) for i in (0, 1)]
        assert counts == batches_counted(net)


def test_a_view_sets_dropout_and_statistics_apart():
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))
    layer = layer_of(net)
    noisy = nnx.view(layer, use_running_average=True)(X)
    assert 0 < (noisy == 0).sum() < X.size
    assert_close(noisy, jnp.where(noisy == 0, 0, 2 * X), 1e-4)
    assert_close(nnx.view(layer, deterministic=True)(X), net[0](tensor(X)))


@pytest.mark.parametrize("build", [nn.Dropout, SometimesNoisy])
def test_draws_are_fresh_and_follow_the_seed(build):
    x = jnp.full(64, 200.0)
    first, again, other = layer_of(build()), layer_of(build()), layer_of(build(), seed=1)
    draws = [call(first, x), call(first, x), call(other, x)]
    assert len({draw.tobytes() for draw in map(np.asarray, draws)}) == 3
    assert_close(again(x), draws[0], 0)
    assert_close(nnx.grad(lambda m, x: m(x).sum(), argnums=1)(again, x), draws[1] / 200)
    assert_close(first(x, rngs=nnx.Rngs(5)), other(x, rngs=nnx.Rngs(5)), 0)


def test_a_draw_in_eval_mode_is_fresh_too():
    class Sampler(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    first, again = layer_of(Sampler().eval()), layer_of(Sampler().eval())
    assert_close(call(first, X), again(X), 0)
    assert not np.allclose(call(first, X), call(first, X))


def test_a_functions_weights_are_drawn_from_the_key_under_any_transformation():
    def make(key):
        return TorchModule(block, rngs=nnx.Rngs(params=key))

    def weights(layer):
        return nnx.state(layer, nnx.Any(nnx.Param, nnx.BatchStat))

    keys, before = jax.random.split(jax.random.key(0), 2), torch.get_rng_state()
    eager = [weights(make(key)) for key in keys]
    assert not np.allclose(*(found["params"]["0.weight"][...] for found in eager))
    jitted, ensemble = nnx.jit(make), nnx.jit(nnx.vmap(make))(keys)
    assert_close([weights(jitted(key)) for key in keys], eager, 0)
    assert_close([member(weights(ensemble), index) for index in range(2)], eager, 0)
    abstract = nnx.eval_shape(lambda: make(jax.random.key(0)))
    assert abstract.params["0.weight"].shape == (3, 3)
    assert abstract.architecture is ensemble.architecture
    assert torch.equal(torch.get_rng_state(), before)


def test_an_ensemble_and_a_stack_match_their_members():
    stacked = nnx.vmap(layer_of, in_axes=(None, 0))(block, jax.random.split(jax.random.key(0), 3))
    nets = [member(stacked, index).to_torch() for index in range(3)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        ys = nnx.vmap(lambda layer, x: layer(x))(stacked, jnp.stack([X] * 3))
    assert_close(ys, torch.stack([net(tensor(X)) for net in nets]))

    through = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    grads = nnx.jit(nnx.grad(lambda stacked: loss(through(stacked, X))))(stacked)
    loss(nn.Sequential(*nets)(tensor(X))).backward()
    for index, net in enumerate(nets):
        assert_close(member(grads, index), {n: p.grad for n, p in net.named_parameters()}, 1e-4)
        assert_close(member(stacked.state, index), dict(net.named_buffers()))


def test_equal_architectures_share_a_trace_and_others_do_not():
    traces = []
    counted = nnx.jit(lambda layer: traces.append(0) or layer(X))
    for slope, count in [(0.1, 1), (0.1, 1), (0.2, 2)]:
        net = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(slope))
        assert_close(counted(layer_of(net)), net(tensor(X)))
        assert len(traces) == count


def test_batch_norm_over_single_examples_warns():
    layer = layer_of(nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.warns(UserWarning, match="Call it on the whole batch"):
        nnx.vmap(lambda layer, x: layer(x[None]), in_axes=(None, 0))(layer, normal(0, 2, 3, 5))


def test_orbax_restores_it(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    build = lambda: nn.Sequential(block(), partly_frozen(), nn.Dropout())
    layer = layer_of(build)
    layer(X)
    graphdef, abstract = nnx.split(nnx.eval_shape(lambda: layer_of(build, seed=1)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graphdef, checkpointer.restore(tmp_path / "saved", abstract))
    assert_close(restored(X), layer(X), 0)
    restored.eval()
    assert_close(restored(X), layer.to_torch().eval()(tensor(X)))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, nnx.clone, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_an_equal_layer_with_its_own_state(clone):
    net = block()
    layer = layer_of(net)
    twin = clone(layer)
    assert nnx.graphdef(twin) == nnx.graphdef(layer)
    assert_close(twin(X), net(tensor(X)))
    assert layer.state["1.num_batches_tracked"][...] == 0
