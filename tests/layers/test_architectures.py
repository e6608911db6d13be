"""Which modules get the same static part. This needs neither Flax nor Equinox."""

import functools
import gc
import threading
import types
import warnings
import weakref

import jax
import numpy as np
import pytest
import torch
from layer_cases import X
from support import assert_close, normal, tensor
from torch import nn
from torch.nn.utils import parametrizations, prune

from torch2jax import wrap_module
from torch2jax._api import architecture as layers

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse CSR", "ignore::FutureWarning", "ignore::DeprecationWarning"
)


def split(source, method=None, **options):
    return layers.split(source, lambda: jax.random.key(0), method, options)


class Holder(nn.Linear):
    def __init__(self, held, read=float):
        super().__init__(3, 3)
        self._held, self.read = held, read

    def forward(self, x):
        return super().forward(x) * self.read(self._held)


def local_class(n):
    class Local(nn.Linear):
        def forward(self, x):
            return n * super().forward(x)

    return Local(3, 3)


def hooked(n):
    net = nn.Linear(3, 3)
    net.register_forward_hook(lambda net, args, kwargs, y: n * y + net.bias, with_kwargs=True)
    return net


def with_gradient_hook(n):
    net = nn.Linear(3, 3)
    net.weight.register_hook(lambda grad: n * grad)
    return net


def tied(n):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    if n == 1:
        net[1].weight = net[0].weight
    return net


def closes_over_itself(n):
    net = Holder(n)
    net.read = lambda held: held * net.bias
    return net


def graph_layer(n):
    net = Holder(0, lambda _: torch.sparse.mm(net.adjacency, torch.ones(3, 1))[:, 0])
    net.register_buffer("adjacency", (n * torch.eye(3)).to_sparse_csr())
    return net


# Each makes one architecture of 1 and another of 2.
FAMILIES = {
    "slope": lambda n: nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(n / 10)),
    "class": lambda n: nn.Tanh() if n == 1 else nn.Sigmoid(),
    "frozen": lambda n: nn.Linear(3, 3).requires_grad_(n == 1),
    "submodule's mode": lambda n: nn.Sequential(nn.BatchNorm1d(3).train(n == 1)),
    "tied": tied,
    "private number": Holder,
    "signed zero": lambda n: Holder(0.0 if n == 1 else -0.0),
    "tensor": lambda n: Holder(torch.ones(10_000).index_fill(0, torch.tensor(4321), n), torch.max),
    "array": lambda n: Holder(np.array([1.0, n]), np.sum),
    "configuration": lambda n: Holder(types.SimpleNamespace(a={"b": [n]}), lambda c: c.a["b"][0]),
    "set": lambda n: Holder({"a", "b", "c" * n}, len),
    "closure": lambda n: Holder(0, lambda _: n),
    "default": lambda n: Holder(0, lambda _, n=n: n),
    "partial": lambda n: Holder(2, functools.partial(pow, n)),
    "built-in": lambda n: Holder(torch.ones(()), torch.sin if n == 1 else torch.cos),
    "method": lambda n: Holder(torch.ones(()), torch.Tensor.sin if n == 1 else torch.Tensor.cos),
    "local class": local_class,
    "closure over itself": closes_over_itself,
    "hook": hooked,
    "gradient hook": with_gradient_hook,
    "sparse buffer": graph_layer,
    "LSTM": lambda n: nn.LSTM(3, 2, n),
    "transformer": lambda n: nn.TransformerEncoderLayer(3, 1, 4, 0.0, ["relu", "gelu"][n - 1]),
    "parametrized": lambda n: parametrizations.weight_norm(nn.Linear(3, 3), dim=n - 1),
    "old weight norm": lambda n: nn.utils.weight_norm(nn.Linear(3, 3), dim=n - 1),
    "pruned": lambda n: prune.l1_unstructured(Holder(n), "weight", 0.5),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_only_equal_architectures_are_one(name):
    build = FAMILIES[name]
    first, net = split(build(1))[0], build(1)
    architecture, params, state, _ = split(net)
    assert architecture is first is split(lambda: build(1))[0]
    assert split(build(2))[0] is not first
    y, _ = architecture.call((True, True), (params, state), (X,), {}, jax.random.key(0), None)
    assert_close(y, net(tensor(X)))


def test_the_method_and_the_options_count():
    net = tied(2)
    found = [split(net), split(net, "0"), split(net, "1"), split(net, autocast=torch.bfloat16)]
    assert len({architecture for architecture, *_ in found}) == 4


@pytest.mark.parametrize(
    "build",
    [
        lambda: Holder(threading.Lock(), bool),
        lambda: torch.compile(nn.Linear(3, 3), backend="eager"),
        pytest.param(
            lambda: torch.jit.script(nn.Linear(3, 3)),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
            ),
        ),
    ],
)
def test_what_cannot_be_compared_is_taken_to_differ(build):
    assert split(build)[0] is not split(build)[0]


def test_a_later_change_reaches_no_layer():
    scale = 1
    net = Holder(0, lambda _: scale)
    expected = net(tensor(X))
    architecture, params, state, _ = split(net)
    scale, net._held = 2, 5
    assert split(net)[0] is not architecture
    assert_close(
        architecture.call((True, True), (params, state), (X,), {}, None, None)[0], expected
    )


def test_a_closures_configuration_is_not_shared_with_an_equal_layer():
    build = lambda config: Holder(0, lambda _: config["scale"])
    config, net = {"scale": 1}, build({"scale": 1})
    first = split(build(config))[0]
    assert split(build(config))[0] is first
    architecture, *weights, _ = split(net)
    config["scale"] = 2
    assert_close(architecture.call((True, True), weights, (X,), {}, None, None)[0], net(tensor(X)))


def test_a_class_that_keeps_a_log_still_equals_itself():
    log, count = [], 0

    class Logging(nn.Linear):
        def __init__(self):
            nonlocal count
            super().__init__(3, 3)
            count += 1
            log.append(count)

    class Counting(Logging):
        made = 0

        def __init__(self):
            super().__init__()
            Counting.made += 1

    for kind in (Logging, Counting):
        assert split(kind)[0] is split(kind())[0]


def test_an_architecture_goes_with_its_last_layer():
    net = Holder(12345)
    references = [weakref.ref(split(net)[0]), weakref.ref(net)]
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_wrap_module_warns_of_batch_norm_only_for_batches_of_one():
    apply, params, state = wrap_module(nn.BatchNorm1d(3), vmap_method="sequential")
    rows = jax.vmap(lambda x: apply(params, state, x)[0])
    with pytest.warns(UserWarning, match="instance norm"):
        rows(normal(0, 2, 1, 3, 5))
    with warnings.catch_warnings(action="error", category=UserWarning):
        rows(normal(0, 2, 4, 3, 5))
