import copy
import pickle
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from modes import PAIRWISE, in_modes
from support import assert_close, normal, tensor
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch2jax import load_into, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning", "ignore:.*torch.jit")


def batch_norm_net():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def shifted(params, by=0.3):
    return {name: value + by * normal(0, *value.shape) for name, value in params.items()}


def holding(net, params):
    """A plain torch copy of the module, with these weights."""
    twin = copy.deepcopy(net)
    with torch.no_grad():
        for name, value in params.items():
            twin.get_parameter(name).copy_(tensor(value))
    return twin


def torch_grads(net, x):
    net(tensor(x)).square().sum().backward()
    return {name: weight.grad for name, weight in net.named_parameters() if weight.requires_grad}


def loss_of(apply, state):
    return lambda params, x: (apply(params, state, x)[0] ** 2).sum()


@in_modes(PAIRWISE)
def test_training_a_batch_norm_network_matches_torch(mode):
    optax = pytest.importorskip("optax")
    net = batch_norm_net()
    before = copy.deepcopy(net.state_dict())
    apply, params, state = mode.wrap_module(net)
    params = shifted(params)
    twin = holding(net, params)
    optimizer, reference = optax.sgd(0.05, 0.9), torch.optim.SGD(twin.parameters(), 0.05, 0.9)

    @mode.jit
    def step(params, state, moments, x):
        def loss(params):
            y, new_state = apply(params, state, x)
            return (y**2).mean(), new_state

        grads, state = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), state, moments

    moments = optimizer.init(params)
    for seed, size in enumerate([8, 8, 8, 3]):
        params, state, moments = step(params, state, moments, normal(seed, size, 3))
        reference.zero_grad()
        twin(tensor(normal(seed, size, 3))).square().mean().backward()
        reference.step()
    assert_close(net.state_dict(), before, 0)
    load_into(net, params, state)
    assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacrev(f, has_aux=True),
        lambda f: jax.jacfwd(f, has_aux=True),
        lambda f: jax.hessian(f, has_aux=True),
        lambda f: jax.jacrev(jax.checkpoint(f), has_aux=True),
        lambda f: lambda x: jax.tree.map(lambda leaf: leaf[1], jax.vmap(f)(jnp.stack([-x, x]))),
    ],
)
@in_modes(PAIRWISE)
def test_buffers_update_exactly_once(transform, mode):
    net, x = batch_norm_net(), normal(0, 5, 3)
    apply, params, state = mode.wrap_module(net)
    f = mode.jit(transform(lambda x: apply(params, state, x)))
    found = [f(x)[1] for _ in range(3)]
    net(tensor(x))
    assert_close(found, [dict(net.named_buffers())] * 3)


def test_state_carried_through_a_differentiated_scan():
    net, xs = batch_norm_net(), normal(0, 4, 5, 3)
    apply, params, state = wrap_module(net)

    def loss(params):
        final, ys = jax.lax.scan(lambda s, x: apply(params, s, x)[::-1], state, xs)
        return (ys**2).sum(), final

    grads, final = jax.jit(jax.grad(loss, has_aux=True))(params)
    expected = [torch_grads(net, x) for x in xs][-1]
    assert_close([grads, final], [expected, dict(net.named_buffers())], 1e-4)


def test_untouched_state_is_not_copied_and_mode_is_fixed():
    net, x = batch_norm_net().eval(), normal(0, 5, 3)
    net[0].weight.requires_grad_(False)
    apply, params, state = wrap_module(net)
    expected = net(tensor(x))
    net.train()
    y, new_state = apply(params, state, x)
    assert "0.weight" in state and "0.weight" not in params
    assert all(new_state[name] is state[name] for name in state)
    assert_close(y, expected)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def encode(self, x, scale=1.0):
        return scale * self.first(x).tanh()

    def forward(self, x):
        return self.second(self.encode(x))


class Checkpointed(Tied):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Caching(Tied):
    cached = None

    def forward(self, x):
        if self.cached is None:
            self.cached = self.first.weight.exp()
        return x @ self.cached + self.second(x) + self.first.bias


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, x):
        return self.lstm(x)[0]


MODULES = {
    "tied": Tied,
    "checkpointed": Checkpointed,
    "caching": Caching,
    "recurrent": Recurrent,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "encoder": lambda: nn.TransformerEncoderLayer(3, 1, 4, 0.0, batch_first=True).eval(),
}


@in_modes(PAIRWISE)
@pytest.mark.parametrize("name", MODULES)
def test_two_calls_in_flight_an_ensemble_and_per_example_gradients(name, mode):
    net, x = MODULES[name](), normal(0, 4, 3)
    apply, params, state = mode.wrap_module(net)
    loss, members = loss_of(apply, state), [shifted(params, 0.2), shifted(params, -0.4)]
    expected = [torch_grads(holding(net, member), x) for member in members]
    both = mode.jit(jax.value_and_grad(lambda members: sum(loss(member, x) for member in members)))
    assert_close([both(members)[1] for _ in range(3)], [expected] * 3, 1e-4)

    stack = lambda trees: jax.tree.map(
        lambda *leaves: np.stack([x.tolist() for x in leaves]), *trees
    )
    ensemble = lambda members: jax.vmap(loss, (0, None))(members, x).sum()
    assert_close(jax.grad(ensemble)(stack(members)), stack(expected), 1e-4)

    rows = [torch_grads(holding(net, members[0]), row[None]) for row in x]
    assert_close(jax.vmap(jax.grad(loss), (None, 0))(members[0], x[:, None]), stack(rows), 1e-4)


NEEDS_SCRIPT = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def compiled_in_place(net):
    net.compile(backend="aot_eager")
    return net


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda net: torch.jit.script(net), marks=NEEDS_SCRIPT),
        compiled_in_place,
        lambda net: torch.compile(net, backend="aot_eager"),
    ],
)
def test_scripted_and_compiled_modules(convert):
    net, x = batch_norm_net(), normal(0, 4, 3)
    apply, params, state = wrap_module(convert(copy.deepcopy(net)))
    params = shifted(params)
    twin = holding(net, {name.removeprefix("_orig_mod."): value for name, value in params.items()})
    expected = torch_grads(twin, x)
    for _ in range(4):
        assert_close(jax.grad(loss_of(apply, state))(params, x), expected, 1e-4)
    assert_close(apply(params, state, x)[1], dict(twin.named_buffers()))


def test_closures_lists_and_locks_inside_a_module():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock = nn.Linear(3, 1, bias=False), threading.Lock()
            self.call, self.listed = lambda x: self.layer(x), [self.layer.weight]

        def forward(self, x):
            return self.call(x) + self.listed[0].sum()

    apply, _, state = wrap_module(Odd())
    assert apply({"layer.weight": jnp.ones((1, 3))}, state, jnp.ones(3))[0] == 6


def test_a_weight_reached_around_the_module_is_refused():
    net = nn.Linear(3, 1)
    outside = {"net": net}
    net.register_forward_hook(lambda _, __, y: y + outside["net"].bias)
    apply, params, state = wrap_module(net)
    with pytest.raises(RuntimeError, match=r"own bias instead of params\['bias'\]"):
        apply(params, state, jnp.ones(3))


def test_another_method_with_its_own_arguments():
    net, x = Tied(), normal(0, 3)
    apply, params, state = wrap_module(net, method="encode")
    assert sorted(params) == ["first.bias", "first.weight", "second.bias"]
    assert_close(apply(params, state, x, scale=2.0)[0], net.encode(tensor(x), 2.0))
    with pytest.raises(AttributeError, match="no method 'decode'"):
        wrap_module(net, method="decode")


def test_wrong_entries_are_named_and_nothing_is_loaded():
    net = batch_norm_net()
    before = copy.deepcopy(net.state_dict())
    apply, params, state = wrap_module(net)
    params = {**shifted(params), "3.bias": jnp.ones(2), "typo": jnp.ones(1)}
    del state["1.running_var"]
    for action in (
        lambda: apply(params, state, normal(0, 2, 3)),
        lambda: load_into(net, params, state),
    ):
        with pytest.raises(
            ValueError, match=r"'3.bias'\] has shape.*running_var'\] is missing.*typo"
        ):
            action()
    assert_close(net.state_dict(), before, 0)


class Rare(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("outliers", torch.zeros(()))

    def forward(self, x):
        if x.max() > 100:
            self.outliers += 1
        return x


def test_a_buffer_that_first_changes_later_is_never_lost():
    usual, rare = jnp.ones(2), jnp.full(2, 200.0)
    apply, params, state = wrap_module(Rare())
    apply(params, state, usual)
    assert apply(params, state, rare)[1]["outliers"] == 1

    compiled = jax.jit(wrap_module(Rare())[0])
    compiled(params, state, usual)
    with pytest.raises((RuntimeError, ValueError), match=r"mutable=\('outliers',\)"):
        jax.block_until_ready(compiled(params, state, rare))
    for remedy in ({"mutable": ["outliers"]}, {"copy_inputs": True}):
        compiled = jax.jit(wrap_module(Rare(), **remedy)[0])
        assert [compiled(params, state, x)[1]["outliers"] for x in (usual, rare)] == [0, 1]
    assert state["outliers"] == 0


def test_a_frozen_module_stays_unchanged_and_follows_torchs_weights(mode):
    net, x = batch_norm_net(), normal(0, 5, 3)
    grad = mode.jit(jax.grad(lambda x, f=mode.wrap(net): (f(x) ** 2).sum()))
    for _ in range(3):
        before, twin, leaf = copy.deepcopy(net.state_dict()), copy.deepcopy(net), tensor(x, True)
        twin(leaf).square().sum().backward()
        assert_close(grad(x), leaf.grad, 1e-4)
        assert_close(net.state_dict(), before, 0)
        assert all(weight.grad is None and weight.requires_grad for weight in net.parameters())
        net[3].weight.data.mul_(2)
        net.eval()


@pytest.mark.filterwarnings("error::torch2jax.FallbackWarning")
def test_a_frozen_module_that_is_first_met_under_a_transform_needs_no_fallback():
    net, x = nn.Linear(3, 1), normal(0, 3)
    f = torch2jax(net, output_shapes=jnp.ones(1))
    grad = jax.jit(jax.grad(lambda x: f(x).sum()))
    for _ in range(3):
        assert_close(grad(x), net.weight[0])
        net.weight.data = 2 * net.weight.data


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_float32_gradients(dtype):
    net, x = Tied(), normal(0, 4, 3)
    apply, params, state = wrap_module(net, autocast=dtype)
    y, pull = jax.vjp(lambda params: apply(params, state, x)[0], params)
    # With its cache, autocast would sum a tied weight's two gradients in low precision.
    with torch.autocast(net.first.bias.device.type, dtype, cache_enabled=False):
        expected = net(tensor(x))
    expected.sum().backward()
    (grads,) = pull(jnp.ones_like(y))
    assert str(dtype).endswith(y.dtype.name) and {g.dtype.name for g in grads.values()} == {
        "float32"
    }
    assert_close([y, grads], [expected, {n: w.grad for n, w in net.named_parameters()}], 1e-6)


def test_a_float64_module_needs_x64():
    net = Tied().double()
    with pytest.raises(TypeError, match="jax_enable_x64"):
        wrap_module(net)
    with jax.enable_x64(True):
        apply, params, state = wrap_module(net)
        assert_close(apply(params, state, normal(0, 3))[0], net(tensor(normal(0, 3))), 1e-14)


def test_modules_pickle():
    net, x = Tied(), normal(0, 3)
    apply, params, state = wrap_module(net)
    apply(params, state, x)
    apply, frozen = pickle.loads(pickle.dumps((apply, torch2jax(net))))
    assert_close([apply(params, state, x)[0], frozen(x)], [net(tensor(x))] * 2)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_encoder_gives_padded_rows_one_value_however_it_is_called(frozen):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    net, x = nn.TransformerEncoder(layer, 1).eval(), normal(0, 2, 3, 4)
    mask = np.array([[False, False, True], [False] * 3])
    apply, params, state = wrap_module(net)
    f = torch2jax(net) if frozen else lambda *args, **kw: apply(params, state, *args, **kw)[0]
    assert_close(f(x, src_key_padding_mask=mask), net(tensor(x), src_key_padding_mask=tensor(mask)))


def test_a_view_of_a_weight_made_at_construction_is_refused():
    net = nn.Linear(3, 3)
    net.transposed = net.weight.t()
    net.register_forward_hook(lambda module, _, y: y @ module.transposed)
    apply, params, state = wrap_module(net)
    with pytest.raises(RuntimeError, match="a view made earlier"):
        apply(params, state, jnp.ones(3))


@pytest.mark.parametrize("by_default", [False, True])
def test_features_collected_by_a_hook(by_default):
    class Features(Tied):
        def __init__(self):
            super().__init__()
            self.found = found = {}
            closure = lambda _, __, y: found.update(first=y)
            default = lambda _, __, y, store=found: store.update(first=y)
            self.first.register_forward_hook(default if by_default else closure)

        def forward(self, x):
            return super().forward(x) * self.found["first"]

    net, x = Features(), normal(0, 2, 3)
    net(torch.zeros(2, 3))
    apply, params, state = wrap_module(net)
    assert_close(jax.grad(loss_of(apply, state))(params, x), torch_grads(net, x))


def test_buffers_in_tuples_caches_that_grow_and_state_that_appears():
    class Buffers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))
            self.register_buffer("table", torch.zeros(1), persistent=False)
            self.register_buffer("mean", None)
            self.nested = ({"scale": self.scale},)

        def forward(self, x, track=False):
            self.table = torch.arange(float(len(x)))
            self.mean = x.mean() if track else None
            return self.nested[0]["scale"] * x + self.table

    apply, params, state = wrap_module(Buffers())
    state["scale"] *= 2
    assert_close(apply(params, state, jnp.ones(3)), (np.array([2, 3, 4]), state))
    with pytest.raises(RuntimeError, match="creates mean when it is called"):
        apply(params, state, jnp.ones(3), track=True)


def test_a_frozen_module_that_writes_to_a_parameter_is_unchanged():
    net = nn.Embedding(4, 3, max_norm=0.1)
    before, f = net.weight.clone(), torch2jax(net)
    for index in range(3):
        assert_close(jnp.linalg.norm(f(jnp.array(index))), 0.1)
    assert torch.equal(net.weight, before)


def test_a_cache_in_a_helper_object_does_not_outlive_the_call():
    class Cached(nn.Linear):
        def forward(self, x):
            return x @ self.helper.caches["a"].setdefault("doubled", 2 * self.weight)

    net = Cached(1, 1, bias=False)
    net.helper = types.SimpleNamespace(caches={"a": {}})
    apply = jax.jit(wrap_module(net)[0])
    assert [apply({"weight": jnp.full((1, 1), w)}, {}, jnp.ones(1))[0][0] for w in (1.0, 3.0)] == [
        2,
        6,
    ]


def test_load_into_runs_the_hooks_for_loading_but_keeps_the_given_values():
    def convert(module, values, prefix, *_):
        values[f"{prefix}weight"] = values[f"{prefix}weight"].T.clone()

    linear, holder = nn.Linear(2, 2), nn.Module()
    linear.register_load_state_dict_pre_hook(convert)
    holder.register_buffer("scale", torch.ones(()))
    holder.register_load_state_dict_post_hook(lambda m, _: setattr(m, "inverse", 1 / m.scale))
    net = nn.Sequential(linear, holder)
    _, params, state = wrap_module(net)
    params, state = jax.tree.map(lambda value: 2 * value, (params, state))
    load_into(net, params, state)
    assert_close(dict(net.state_dict()), params | state, 0)
    assert holder.inverse == 0.5
