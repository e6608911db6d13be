"""Stored wrappers open whole: those of commit e907d7b, and today's."""

import copy
import pickle
import pickletools
import subprocess
import sys

import jax
import numpy as np
import pytest
import stored_cases
import torch
from stored_cases import FOLDER, OPTIONS, SPD, Net, X
from support import assert_close, tensor

import torch2jax


@pytest.fixture(
    scope="module", params=["old pickle", "old cloudpickle", "pickle", "cloudpickle", "deepcopy"]
)
def loaded(request):
    way = request.param.removeprefix("old ")
    if way == "deepcopy":
        return copy.deepcopy(stored_cases.cases())
    library = pytest.importorskip(way)
    if way == request.param:
        return pickle.loads(library.dumps(stored_cases.cases()))
    if way == "cloudpickle" and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle stores bytecode, which only the same Python runs")
    # Once more, since what was loaded must be as good as new.
    return pickle.loads(library.dumps(pickle.loads((FOLDER / f"{way}.pkl").read_bytes())))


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


def test_a_frozen_module_keeps_its_attributes_and_follows_its_weights_and_mode(loaded):
    (net, whole, encode), twin = loaded["frozen"], Net()
    for _ in range(2):
        expected = [copy.deepcopy(twin)(tensor(X)), twin.encode(tensor(X))]
        assert_close([whole(X), encode(X)], expected)
        for module in (net, twin):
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


def test_a_pickle_names_only_public_functions():
    wrappers = stored_cases.cases()
    del wrappers["record"], wrappers["named tuple"], wrappers["functions"]
    # In this protocol a global's module and name are one argument.
    operations = pickletools.genops(pickle.dumps(wrappers, 3))
    names = {name for code, name, _ in operations if code.name == "GLOBAL"}
    ours = {name for name in names if name.startswith("torch2jax")}
    assert ours == {"torch2jax torch2jax", "torch2jax wrap_module"}


def test_a_key_gives_the_draw_that_it_always_gave():
    if jax.default_backend() != "cpu":
        pytest.skip("the stored draws are the CPU generator's")
    assert_close(stored_cases.draws(), dict(np.load(FOLDER / "draws.npz")), 1e-6)
