"""`torch2jax.equinox.TorchModule`, against plain torch."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from layer_cases import X, batches_counted, block, loss, mixed_modes, partly_frozen, train_in_torch
from support import assert_close, normal, tensor
from torch import nn

eqx = pytest.importorskip("equinox")
optax = pytest.importorskip("optax")
from torch2jax.equinox import TorchModule  # noqa: E402

pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore:.*loops over its rows")]

KEYS = jax.random.split(jax.random.key(0), 3)
with_state = eqx.nn.make_with_state(TorchModule)
call = eqx.filter_jit(lambda model, *args, **kwargs: model(*args, **kwargs))


def member(stacked, index):
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, stacked)


def test_a_call_takes_and_returns_what_the_module_does():
    net = nn.GRU(3, 2)
    assert_close(TorchModule(net)(X, hx=X[:1, :2]), net(tensor(X), tensor(X[:1, :2])))


@pytest.mark.parametrize("build", [block, partly_frozen])
def test_an_optimizer_with_weight_decay_trains_it_as_torchs_does(build):
    net = build()
    layer, state = with_state(net) if build is block else (TorchModule(net), None)
    optimizer = optax.adamw(0.01, weight_decay=0.5)

    def objective(layer, state):
        y, state = (layer(X), None) if state is None else layer(X, state)
        return loss(y), state

    @eqx.filter_jit
    def step(layer, state, moments):
        grads, state = eqx.filter_grad(objective, has_aux=True)(layer, state)
        updates, moments = optimizer.update(grads, moments, eqx.filter(layer, eqx.is_inexact_array))
        return eqx.apply_updates(layer, updates), state, moments

    moments = optimizer.init(eqx.filter(layer, eqx.is_inexact_array))
    for _ in range(3):
        layer, state, moments = step(layer, state, moments)
    assert_close(dict(layer.to_torch(state).state_dict()), train_in_torch(net), 1e-4)


def test_only_trainable_weights_are_floating_leaves():
    net = partly_frozen()
    layer = TorchModule(net)
    assert_close(eqx.filter(layer, eqx.is_inexact_array), dict(net[2].named_parameters()), 0)
    with pytest.raises(TypeError, match="has made them floats"):
        jax.tree.map(lambda leaf: leaf * 1.0, layer)(X)


def test_a_parent_passes_the_state_and_sets_the_mode():
    nets = nn.Sequential(block(), nn.Linear(3, 3), block())
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)([*map(TorchModule, nets)])
    for training in (True, True, False, True):
        y, state = call(eqx.nn.inference_mode(model, not training), X, state, key=KEYS[0])
        assert_close(y, nets.train(training)(tensor(X)))
        assert_close(state.get(model[2].index), dict(nets[2].named_buffers()))
    assert model[1](X, state)[1] is state


def test_constant_buffers_need_no_state():
    net = nn.Sequential(block().eval(), partly_frozen())
    assert_close(call(eqx.nn.Sequential([*map(TorchModule, net)]), X), net(tensor(X)))


def test_an_update_that_would_be_lost_is_refused():
    layer, state = with_state(block())
    for model, args, message in [
        (TorchModule(block()), (), "updates 1.num_batches_tracked, 1.running_mean"),
        (eqx.nn.Sequential([TorchModule(block())]), (), "would be lost"),
        (eqx.nn.inference_mode(layer), (), "but got none"),
        (TorchModule(block()), (state,), "was not made with one"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*make_with_state"):
            call(model, X, *args)


def test_an_update_of_a_frozen_parameter_is_refused():
    class Averaging(nn.Linear):
        def forward(self, x):
            self.bias.data.lerp_(x.mean(0), 0.1)
            return super().forward(x)

    layer, state = with_state(Averaging(3, 3).requires_grad_(False))
    with pytest.raises(ValueError, match=r"updates bias.*make it a buffer"):
        layer(X, state)


def test_draws_come_from_the_key():
    layer, x = TorchModule(nn.Dropout()), jnp.ones(64)
    masks = [layer(x, key=key) for key in KEYS]
    assert set(np.unique(masks[0])) == {0, 2} and not np.allclose(*masks[:2])
    assert_close(call(layer, x, key=KEYS[0]), masks[0], 0)
    assert_close(jax.grad(lambda x: layer(x, key=KEYS[1]).sum())(x), masks[1], 0)
    assert_close(jax.vmap(lambda key: layer(x, key=key))(KEYS), jnp.stack(masks), 0)
    assert_close(eqx.nn.inference_mode(layer)(x), x, 0)
    with pytest.raises(RuntimeError, match="so it needs a key"):
        layer(x)


def test_a_functions_weights_are_drawn_from_the_key_under_any_transformation():
    make = lambda key: TorchModule(partly_frozen, key=key)
    eager = [make(key) for key in KEYS]
    assert not np.allclose(eager[0](X), eager[1](X))
    assert eqx.tree_equal(eqx.filter_jit(make)(KEYS[1]), eager[1])
    ensemble = eqx.filter_vmap(make)(KEYS)
    assert eqx.tree_equal([member(ensemble, index) for index in range(3)], eager)
    abstract = eqx.filter_eval_shape(make, KEYS[0])
    assert jax.tree.structure(abstract) == jax.tree.structure(eager[0])
    expected = torch.stack([layer.to_torch()(tensor(X)) for layer in eager])
    assert_close(eqx.filter_vmap(lambda layer: layer(X))(ensemble), expected)


def test_an_ensemble_and_a_stack_match_their_members():
    stacked, state = eqx.filter_vmap(lambda key: with_state(block, key=key))(KEYS)
    nets = [member(stacked, index).to_torch(member(state, index)) for index in range(3)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        ys, state = eqx.filter_vmap(lambda layer, state: layer(X, state))(stacked, state)
    assert_close(ys, torch.stack([net(tensor(X)) for net in nets]))

    def objective(stacked, state):
        arrays, static = eqx.partition(stacked, eqx.is_array)
        one = lambda x, row: eqx.combine(row[0], static)(x, row[1])
        y, state = jax.lax.scan(one, X, (arrays, state))
        return loss(y), state

    grads, state = eqx.filter_jit(eqx.filter_grad(objective, has_aux=True))(stacked, state)
    loss(nn.Sequential(*nets)(tensor(X))).backward()
    for index, net in enumerate(nets):
        assert_close(member(grads, index), {n: p.grad for n, p in net.named_parameters()}, 1e-4)
        assert_close(member(state, index), dict(net.named_buffers()))


def test_separate_layers_stack_and_pass_through_plain_jax():
    nets = [partly_frozen(), partly_frozen().eval()]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(TorchModule, nets))
    y, _ = jax.lax.scan(lambda x, layer: (layer(x), None), X, stacked)
    assert_close(y, nn.Sequential(*nets)(tensor(X)))
    jitted, dropout = jax.jit(lambda layer: layer(X, key=KEYS[0])), TorchModule(nn.Dropout())
    assert_close(jitted(dropout), dropout(X, key=KEYS[0]), 0)
    assert_close(jitted(eqx.nn.inference_mode(dropout)), X, 0)


def test_equal_architectures_share_a_trace_and_others_do_not():
    traces = []
    counted = eqx.filter_jit(lambda layer: traces.append(0) or layer(X))
    for slope, count in [(0.1, 1), (0.1, 1), (0.2, 2)]:
        net = nn.Sequential(partly_frozen(), nn.LeakyReLU(slope))
        assert_close(counted(TorchModule(net)), net(tensor(X)))
        assert len(traces) == count


@pytest.mark.parametrize("inner", [lambda f: f, eqx.filter_jit])
def test_batch_norm_over_single_examples_warns(inner):
    (layer, state), xs = with_state(nn.BatchNorm1d(3), vmap_method="sequential"), normal(0, 2, 5, 3)
    per_example = lambda layer: jax.vmap(
        inner(lambda x: layer(x, jax.tree.map(jnp.copy, state))[0])
    )
    with pytest.warns(UserWarning, match=r"instance norm.*layer\(xs, state\)"):
        per_example(layer)(xs)
    with warnings.catch_warnings(action="error", category=UserWarning):
        per_example(eqx.nn.inference_mode(layer))(xs)
        jax.jacrev(lambda x: layer(x, state)[0])(X)


def test_its_leaves_are_saved_and_restored(tmp_path):
    make = lambda key: with_state(lambda: nn.Sequential(block(), partly_frozen()), key=key)
    layer, state = make(KEYS[0])
    _, state = layer(X, state)
    expected = layer.to_torch(state).eval()(tensor(X))
    eqx.tree_serialise_leaves(tmp_path / "saved.eqx", (layer, state))
    like = eqx.filter_eval_shape(make, KEYS[1])
    for restored, restored_state in (
        eqx.tree_deserialise_leaves(tmp_path / "saved.eqx", like),
        pickle.loads(pickle.dumps((layer, state))),
    ):
        assert_close(eqx.nn.inference_mode(restored)(X, restored_state)[0], expected)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.directions = torch.randn(3)


@pytest.mark.parametrize(
    ("source", "key", "error", "message"),
    [
        (block, None, TypeError, "pass key="),
        ("block", KEYS[0], TypeError, "or a function that builds one, not str"),
        (lambda: 3, KEYS[0], TypeError, "must build a torch.nn.Module"),
        (lambda: nn.LazyLinear(3), KEYS[0], ValueError, "has no shape yet"),
        (lambda: block().double(), KEYS[0], TypeError, "in 32 bits"),
        (lambda: nn.Sequential(block(), Features()), KEYS[0], RuntimeError, "differ in 1.dir"),
        (lambda: nn.Sequential(Features()), KEYS[0], RuntimeError, "differ in 0.directions"),
    ],
)
def test_a_bad_source_is_refused(source, key, error, message):
    with pytest.raises(error, match=message):
        TorchModule(source, key=key)


@pytest.mark.parametrize("root_trains", [False, True])
def test_inference_mode_reaches_every_part_of_a_module_with_mixed_modes(root_trains):
    net = mixed_modes(root_trains)
    layer, state = with_state(net)
    for model in (layer, eqx.nn.inference_mode(layer)):
        _, state = call(model, X, state)
        counts = [int(state.get(layer.index)[f"{i}.num_batches_tracked"]) for i in (0, 1)]
        assert counts == batches_counted(net)
        net.eval()
