"""What was stored opens whole: in formats 1 (commit e907d7b), 2 (b8f56c3), 3 (c1a7866), today."""

import copy
import pickle
import pickletools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_cases
import stored_layers
import stored_mutable
import torch
from stored_cases import FOLDER, OPTIONS, SPD, Net, X
from stored_layers import V2, V3, Average, update
from stored_mutable import NAMES, Keeper
from support import assert_close, tensor

import torch2jax

STORED = {
    "pickle 1": FOLDER / "pickle.pkl",
    "cloudpickle 1": FOLDER / "cloudpickle.pkl",
    "pickle 2": V2 / "wrappers.pkl",
    "pickle 3": V3 / "wrappers.pkl",
}


@pytest.fixture(scope="module", params=[*STORED, "pickle", "cloudpickle", "deepcopy"])
def loaded(request):
    way = request.param.split()[0]
    if way == "deepcopy":
        return copy.deepcopy(stored_cases.cases())
    library = pytest.importorskip(way)
    if way == request.param:
        return pickle.loads(library.dumps(stored_cases.cases()))
    if way == "cloudpickle" and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle stores bytecode, which only the same Python runs")
    # Once more, since what was loaded must be as good as new.
    return pickle.loads(library.dumps(pickle.loads(STORED[request.param].read_bytes())))


@pytest.fixture(params=[V2, V3], ids=["format 2", "format 3"])
def folder(request):
    return request.param.resolve()


@pytest.fixture(params=["as stored", "stored again"])
def unpickle(request):
    def unpickle(path):
        found = pickle.loads(path.read_bytes())
        return found if request.param == "as stored" else pickle.loads(pickle.dumps(found))

    return unpickle


@pytest.fixture
def load(folder, unpickle):
    return lambda name: unpickle(folder / name)


def test_functions_and_methods(loaded):
    f = loaded["function"]
    assert (f.__name__, f.__doc__, f.note) == ("cube", "The scaled cube.", "mine")
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(X), 6 * X**2)
    assert_close(loaded["builtin"](X), np.sin(X))
    assert loaded["decorated"] is stored_cases.decorated
    assert_close([loaded["owner"].wrapped(X), loaded["owned"](X)], [5 * X, 5 * X])
    assert loaded["functions"] == [getattr(torch2jax, name) for name in stored_cases.FUNCTIONS]


def test_examples_and_options(loaded):
    index, one = np.ones(1, np.int32), np.ones(1, np.float32)
    found = loaded["typed examples"](index, {"a": [one, one]}, index, wide=one)
    assert found.tolist() == [4, 8, 4, 8]
    assert_close(jax.jit(loaded["valued example"])(SPD), np.linalg.cholesky(SPD))
    assert {name: getattr(f._options, name) for name, f in loaded["options"].items()} == OPTIONS


def test_a_frozen_wrapper_follows_the_module_that_was_stored_with_it(loaded):
    (net, whole, encode), twin = loaded["frozen"], Net()
    twin.slope = 9
    for _ in range(2):
        x = tensor(X, requires_grad=True)
        expected = [copy.deepcopy(twin)(x), twin.encode(x)]
        assert_close([whole(X), encode(X)], expected, 1e-4)
        slope = jax.grad(lambda x: jnp.sin(whole(x)).sum())(X)
        assert_close(slope, torch.autograd.grad(expected[0].sin().sum(), x), 1e-3)
        for module in (net, twin):
            module.slope = 0.5
            module.eval().first.bias = torch.nn.Parameter(torch.ones(3))


def test_apply_keeps_the_mode_and_attributes_of_its_wrapping(loaded):
    (apply, params, state), twin = loaded["apply"], Net()

    def loss(params):
        y, new_state = apply(params, state, X)
        return (y**2).sum(), new_state

    grads, new_state = jax.grad(loss, has_aux=True)(params)
    twin(tensor(X)).square().sum().backward()
    assert_close(grads, {n: w.grad for n, w in twin.named_parameters() if w.requires_grad}, 1e-3)
    assert_close(new_state["norm.running_var"], twin.norm.running_var)
    encoded = loaded["encode"](params, state, X)[0]
    assert encoded.dtype == "bfloat16"
    assert_close(encoded, twin.encode(tensor(X)), 3e-2)
    with jax.enable_x64(True):
        _, params, state = torch2jax.wrap_module(Net().double())
        x = X.astype(float)
        assert_close(loaded["float64"](params, state, x)[0], Net().double()(tensor(x)), 1e-12)


def test_results(loaded):
    record, largest = jax.jit(lambda *trees: trees)(loaded["record"], loaded["named tuple"])
    assert_close([record.mean, record["var"]], [X.mean(), X.var(ddof=1)])
    assert_close([largest.values, largest.indices], [X.max(0), X.argmax(0)])


def test_closures_and_local_classes():
    cloudpickle = pytest.importorskip("cloudpickle")
    stored = [cloudpickle.dumps(stored_cases.local_cases())]
    if sys.version_info[:2] == (3, 11):
        stored.append((FOLDER / "cloudpickle.pkl").read_bytes())
    params = {"weight": np.ones((1, 3), np.float32), "bias": np.zeros(1, np.float32)}
    for found in map(pickle.loads, stored):
        assert_close(found["closure"](X), 4 * X)
        assert_close(found["local"](params, {}, X)[0], 4 * X.sum(1, keepdims=True))


def test_a_module_that_holds_wrappers_of_itself():
    net = Net()
    net.wrapped, net.encoder = torch2jax.torch2jax(net), torch2jax.torch2jax(net.encode)
    for twin in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        twin.first.bias = torch.nn.Parameter(torch.ones(3))
        assert_close(twin.encoder(X), twin.encode(tensor(X)))


def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing():
    code = """if True:
        import pickle
        found = pickle.load(open("stored/pickle.pkl", "rb"))
        assert found["report"].ok and "cube against plain torch" in repr(found["report"])
        import jax
        print(found["function"](jax.numpy.array(3.0)))
        """
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, cwd=FOLDER.parent)
    assert done.stdout == "54.0\n", done.stderr


def test_an_apply_that_was_stored_in_eval_mode_has_both_modes(load):
    apply, (_, params, state) = load("wrappers.pkl")["eval"], torch2jax.wrap_module(Net())
    assert_close(apply(params, state, X)[0], Net().eval()(tensor(X)))
    assert_close(apply.train(params, state, X)[0], Net()(tensor(X)), 1e-4)


@pytest.mark.parametrize("name", ["container.pkl", "container_structure.pkl"])
def test_a_stored_container_goes_on_where_it_was(name, load):
    average = load(name)
    if name == "container_structure.pkl":
        average = jax.tree.unflatten(average[1], average[0])
    assert (type(average), average.name, average.count) == (Average, "mine", 2)
    assert jax.grad(lambda x: update(average, x)[1])(jnp.array(5.0)) == np.float32(1 / 3)
    # A loop needs the stored structure to equal the one that a call returns today.
    average, means = jax.lax.scan(update, average, jnp.array([5.0, 7.0]))
    assert means.tolist() == [3, 4] and average.parts["total"][0] == 16 and average.count == 4


def second_step_in_torch():
    """The stored layers have been called once. This is their next step."""
    twin = Net()
    twin(tensor(X))
    loss = twin(tensor(2 * X)).sin().sum()
    loss.backward()
    slopes = {name: w.grad for name, w in twin.named_parameters() if w.requires_grad}
    return loss, slopes, dict(twin.named_buffers())


def assert_flax_layer_is_whole(layer):
    nnx = pytest.importorskip("flax.nnx")
    loss, grads = nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(2 * X)).sum()))(layer)
    buffers = dict(layer.to_torch().named_buffers())
    assert_close((loss, grads["params"], buffers), second_step_in_torch(), 1e-3)
    assert layer.architecture._apply._options.vmap_method == "sequential"


def assert_equinox_layer_is_whole(layer, state):
    eqx = pytest.importorskip("equinox")

    def loss(layer):
        y, new_state = layer(2 * X, state)
        return jnp.sin(y).sum(), new_state.get(layer.index)

    (value, buffers), grads = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(layer)
    assert_close((value, grads.params, buffers), second_step_in_torch(), 1e-3)
    assert layer.architecture._apply._options.chunk_size == 2


def test_a_stored_flax_layer_trains_on(load):
    pytest.importorskip("flax")
    assert_flax_layer_is_whole(load("flax.pkl"))


@pytest.mark.clients
def test_a_flax_checkpoint_fits_a_new_layer(folder):
    nnx, ocp = pytest.importorskip("flax.nnx"), pytest.importorskip("orbax.checkpoint")
    layer = stored_layers.flax_layer()
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(layer, checkpointer.restore(folder / "flax", nnx.state(layer)))
    assert_flax_layer_is_whole(layer)


def test_a_stored_equinox_layer_trains_on(load):
    pytest.importorskip("equinox")
    layer, state, without_state = load("equinox.pkl")
    assert_equinox_layer_is_whole(layer, state)
    assert_close(without_state(X), Net().eval()(tensor(X)))


def test_stored_equinox_leaves_fit_a_new_layer(folder):
    eqx = pytest.importorskip("equinox")
    found = eqx.tree_deserialise_leaves(folder / "layer.eqx", stored_layers.equinox_layer())
    assert_equinox_layer_is_whole(*found)


def carried_by(net):
    return [net.total, net.rate, net.steps, net.is_odd, net.hidden, net.seen, net.gain, net.offset]


def assert_second_step_of_keeper(loss, grads, net):
    """What was stored had been called once. `net` holds the state after its next step."""
    twin = Keeper()
    twin(tensor(X))
    expected = twin(tensor(2 * X)).sin().sum()
    expected.backward()
    assert_close((loss, grads), (expected, {"gain": twin.gain.grad, "weight": twin.weight.grad}))
    assert_close(carried_by(net), carried_by(twin))
    assert list(map(type, carried_by(net))) == list(map(type, carried_by(twin)))


def assert_carried_state_is_whole(apply, params, state):
    def loss(params):
        y, new_state = apply(params, state, 2 * X)
        return jnp.sin(y).sum(), new_state

    params = {name: state.get(name, value) for name, value in params.items()}
    (value, new_state), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    net = Keeper()
    torch2jax.load_into(net, params, new_state)
    assert new_state.keys() == state.keys()
    assert_second_step_of_keeper(value, grads, net)


@pytest.mark.parametrize("name", ["plain", "frozen in torch"])
def test_a_stored_apply_carries_its_mutable_attributes_on(name, unpickle):
    assert_carried_state_is_whole(*unpickle(V3 / "mutable.pkl")[name])


def test_a_checkpoint_of_mutable_attributes_fits_a_new_wrapper():
    apply, *fresh = torch2jax.wrap_module(Keeper(), mutable=NAMES)
    stored = [dict(np.load(V3 / f"mutable_{part}.npz")) for part in ("params", "state")]
    assert jax.eval_shape(lambda: stored) == jax.eval_shape(lambda: jax.device_get(fresh))
    assert_carried_state_is_whole(apply, *stored)


@pytest.mark.parametrize("way", ["pickle", pytest.param("orbax", marks=pytest.mark.clients)])
def test_a_stored_flax_layer_carries_its_mutable_attributes_on(way):
    nnx = pytest.importorskip("flax.nnx")
    if way == "pickle":
        layer = pickle.loads((V3 / "mutable_flax.pkl").read_bytes())
    else:
        layer = stored_mutable.flax_layer()
        with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            nnx.update(layer, checkpointer.restore(V3.resolve() / "mutable_flax", nnx.state(layer)))
    loss, grads = nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(2 * X)).sum()))(layer)
    assert_second_step_of_keeper(loss, grads["params"], layer.to_torch())


@pytest.mark.parametrize("way", ["pickle", "leaves"])
def test_a_stored_equinox_layer_carries_its_mutable_attributes_on(way):
    eqx = pytest.importorskip("equinox")
    if way == "pickle":
        layer, state = pickle.loads((V3 / "mutable_equinox.pkl").read_bytes())
    else:
        fresh = stored_mutable.equinox_layer()
        layer, state = eqx.tree_deserialise_leaves(V3 / "mutable.eqx", fresh)

    def loss(layer):
        y, new_state = layer(2 * X, state)
        return jnp.sin(y).sum(), new_state

    layer = layer.with_written(state)
    (value, state), grads = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(layer)
    assert_second_step_of_keeper(value, grads.params, layer.to_torch(state))


def our_names_in(value):
    # In this protocol a global's module and name are one argument.
    operations = pickletools.genops(pickle.dumps(value, 3))
    names = {name for code, name, _ in operations if code.name == "GLOBAL"}
    return {name.replace(" ", ".") for name in names if name.startswith("torch2jax")}


def test_a_pickle_of_wrappers_names_only_the_calls_that_make_them():
    wrappers = stored_cases.cases()
    del wrappers["record"], wrappers["named tuple"], wrappers["functions"]
    assert our_names_in(wrappers) == {"torch2jax.torch2jax", "torch2jax.wrap_module"}


def returned_container():
    return update(Average(), jnp.array(1.0))[0]


NEW = {
    "results and functions": (None, stored_cases.cases),
    "report": (None, lambda: torch2jax.check(torch2jax.torch2jax(stored_cases.cube), X)),
    "container": (None, returned_container),
    "container's structure": (None, lambda: jax.tree.flatten(returned_container())),
    "flax": ("flax", stored_layers.flax_layer),
    "equinox": ("equinox", stored_layers.equinox_layer),
    "equinox without a state": ("equinox", lambda: torch2jax.equinox.TorchModule(Net())),
}


@pytest.mark.parametrize("name", NEW)
def test_a_pickle_names_only_public_modules(name):
    library, make = NEW[name]
    if library:
        pytest.importorskip(library)
        pytest.importorskip("torch2jax.nnx" if library == "flax" else "torch2jax.equinox")
    names = our_names_in(make())
    assert names and not [name for name in names if "._" in name.rpartition(".")[0]]


def test_a_key_gives_the_draw_that_it_has_given_since_0_3():
    if jax.default_backend() != "cpu":
        pytest.skip("the stored draws are the CPU generator's")
    assert_close(stored_cases.draws(), dict(np.load(FOLDER / "draws.npz")), 1e-6)
