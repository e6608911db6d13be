"""A `JaxModule` trains, moves and is stored as the same module written in torch."""

import collections
import copy
import io
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, normal, tensor
from torch import func, nn

from torch2jax import JaxModule

X = normal(9, 5, 3)


def mlp(params, x, *, scale=1):
    first, last = params["layers"]
    return jnp.tanh(x @ first["weight"].T + first["bias"]) @ last["weight"].T * scale


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2, bias=False)])

    def forward(self, x, *, scale=1):
        return self.layers[1](self.layers[0](x).tanh()) * scale


def pytree_of(net):
    layers = [dict(layer.named_parameters()) for layer in net.layers]
    return jax.tree.map(lambda weight: jnp.array(weight.tolist()), {"layers": layers})


def pair():
    net = Mlp()
    return JaxModule(mlp, pytree_of(net)), net


def test_it_trains_as_in_torch_and_gives_the_pytree_back():
    twin = Mlp()
    params, before = pytree_of(twin), pytree_of(twin)
    module = JaxModule(mlp, params)
    untrained = module.to_jax()
    for net in (module, twin):
        net.layers.get_submodule("0").bias.requires_grad_(False)
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        for _ in range(4):
            optimizer.zero_grad()
            net(tensor(X), scale=2).square().mean().backward()
            optimizer.step()
    assert jax.tree.structure(module.to_jax()) == jax.tree.structure(params)
    assert_close(module.to_jax(), pytree_of(twin))
    assert_close((params, untrained), (before, before), 0)


def test_its_state_dict_has_the_names_of_the_paths():
    (module, _), other = pair(), Mlp()
    module.load_state_dict(other.state_dict())
    assert_close(module(tensor(X)), other(tensor(X)))
    module.load_state_dict(Mlp().state_dict(), assign=True)
    other.load_state_dict(module.state_dict())
    assert_close(module(tensor(X)), other(tensor(X)))


@pytest.mark.parametrize(("dtype", "tol"), [(torch.bfloat16, 3e-2), (torch.float64, 1e-12)])
def test_to_changes_the_dtype(x64, dtype, tol):
    module, twin = (net.to(dtype) for net in pair())
    y = module(tensor(X).to(dtype))
    assert y.dtype == dtype
    assert_close(y, twin(tensor(X).to(dtype)), tol)


def test_float64_weights_are_never_narrowed():
    module = pair()[0].double()
    for use in (module.to_jax, lambda: module(tensor(X))):
        with pytest.raises(TypeError, match=r"layers\.0\.bias.*jax_enable_x64"):
            use()


def test_torch_func_replaces_its_weights():
    def per_example(net):
        weights = {name: 2 * weight.detach() for name, weight in net.named_parameters()}
        loss = lambda weights, x: func.functional_call(net, weights, x).square().sum()
        return func.vmap(func.grad(loss), (None, 0))(weights, tensor(X))

    assert_close(*map(per_example, pair()), 1e-4)


def test_inside_a_compiled_model():
    def slopes(net):
        model = torch.compile(nn.Sequential(nn.Tanh(), net, nn.Tanh()), backend="aot_eager")
        model(tensor(X)).sum().backward()
        return {name: weight.grad for name, weight in net.named_parameters()}

    assert_close(*map(slopes, pair()))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded]
)
def test_a_copy_has_weights_of_its_own(clone):
    module, twin = pair()
    module(tensor(X))
    copied = clone(module)
    nn.init.zeros_(module.get_parameter("layers.1.weight"))
    assert_close((copied(tensor(X)), copied.to_jax()), (twin(tensor(X)), pytree_of(twin)))


def test_a_pickle_names_no_private_module():
    operations = pickletools.genops(pickle.dumps(pair()[0], 3))
    names = {name for code, name, _ in operations if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("torch2jax")} == {"torch2jax JaxModule"}


def test_any_key_gives_a_name_of_its_own():
    keys = ["", "a.b", "a_b", "conv/~/w", "forward", "to_jax", "training", "training_"]
    point = collections.namedtuple("Point", "x type")
    params = {key: jnp.full(1, float(index)) for index, key in enumerate(keys)}
    params["apply"] = {1: point(jnp.ones(2), jnp.ones(3)), 2: {}}
    module = JaxModule(lambda params: params, params)
    assert set(module.state_dict()) == {
        *("_", "a_b", "a_b_", "conv/~/w", "forward_", "to_jax_", "training_", "training__"),
        *("apply_.1.x", "apply_.1.type_"),
    }
    assert_close((module.eval()(), module.to_jax()), (params, params), 0)
    assert list(JaxModule(jnp.dot, jnp.ones(2)).state_dict()) == ["weight"]


def test_leaves_that_are_not_weights():
    def apply(p, x):
        noise = jax.random.normal(p["key"], (2,))
        return p["activation"](x[p["index"]] * p["w"]) * p["rate"] * len(p["tags"]) + noise

    params = {"w": np.ones(2, np.float32), "index": jnp.array([2, 0]), "key": jax.random.key(1)}
    params |= {"activation": jnp.tanh, "rate": 0.5, "tags": {"a", "b"}, "absent": None}
    module = JaxModule(apply, params)
    assert [name for name, _ in module.named_parameters()] == ["w"]
    assert [name for name, _ in module.named_buffers()] == ["index", "key"]
    expected = apply(params, X[0])
    assert_close([module(tensor(X[0])), apply(module.to_jax(), X[0])], [expected, expected])
    assert module.to_jax()["key"] == params["key"]


def test_one_array_at_two_paths_is_two_parameters_as_for_optax_until_it_is_tied():
    zeros = jnp.zeros(())
    module = JaxModule(lambda p: p["a"] + 2 * p["b"], {"a": zeros, "b": zeros})
    module().backward()
    assert (module.a.grad, module.b.grad) == (1, 2)
    module.zero_grad()
    module.b = module.a
    module().backward()
    assert module.a.grad == 3


def linen_model():
    linen = pytest.importorskip("flax.linen")
    model = linen.Sequential([linen.Dense(4), jnp.tanh, linen.Dense(2)])
    return model.apply, model.init(jax.random.key(0), X)


def nnx_model():
    nnx = pytest.importorskip("flax.nnx")
    graph, state = nnx.split(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), state


def equinox_model():
    eqx = pytest.importorskip("equinox")
    return lambda model, x: jax.vmap(model)(x), eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))


@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model])
def test_a_step_on_a_librarys_model_equals_jaxs(make):
    eqx = pytest.importorskip("equinox")
    apply, params = make()
    module = JaxModule(apply, params)
    module(tensor(X)).square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    grads = eqx.filter_grad(lambda params: (apply(params, X) ** 2).sum())(params)
    expected = eqx.apply_updates(params, jax.tree.map(lambda g: -0.01 * g, grads))
    assert_close([apply(module.to_jax(), X), module(tensor(X))], [apply(expected, X)] * 2)
