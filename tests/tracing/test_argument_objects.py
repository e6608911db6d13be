"""An object that is an argument, or that a function captures, is read as plain Python would."""

import collections
import dataclasses
import functools
import time
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close

from torch2jax import register_container, torch2jax

X = jnp.arange(1.0, 4.0)


@dataclasses.dataclass
class Batch:
    x: object
    name: str = "a"
    scale = 1.0

    def __post_init__(self):
        self.scale, self.shifted = 3.0, self.x + 1


@dataclasses.dataclass(frozen=True)
class FrozenBatch:
    x: object
    scale = 1.0

    def __post_init__(self):
        vars(self).update(scale=3.0, shifted=self.x + 1)


def subclass_of(base, *first):
    class Table(base):
        scale = 1.0
        x = property(lambda self: self["x"])

    def make(x):
        table = Table(*first, {"x": x})
        table.scale, table.shifted = 3.0, x + 1
        return table

    return make


class AttributeDict(dict):
    """Its attributes are its items."""

    def __init__(self, x):
        super().__init__(x=x, scale=3.0, shifted=x + 1)
        self.__dict__ = self


class Forwarding(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Sequence(list):
    x = property(lambda self: self[0])

    def __init__(self, x):
        super().__init__([x])
        self.scale, self.shifted = 3.0, x + 1


ARGUMENTS = {
    "dataclass": Batch,
    "frozen dataclass": FrozenBatch,
    "dict": subclass_of(dict),
    "OrderedDict": subclass_of(collections.OrderedDict),
    "defaultdict": subclass_of(collections.defaultdict, list),
    "UserDict": subclass_of(collections.UserDict),
    "own table": AttributeDict,
    "forwarding": lambda x: Forwarding(x=x, scale=3.0, shifted=x + 1),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_keeps_its_attributes(name, jit):
    def plain(batch):
        return (batch.x * batch.scale * batch.shifted).sum()

    f, make = torch2jax(plain), ARGUMENTS[name]
    step = jit(jax.value_and_grad(lambda x: f(make(x))))
    for x in (X, 2 * X):
        assert_close(step(x), jax.value_and_grad(lambda x: plain(make(x)))(x))


def test_a_container_that_refers_to_itself_compiles_once():
    @register_container
    class Graph:
        def __init__(self, x):
            self.store = types.SimpleNamespace(x=x, parent=weakref.ref(self))

    traces = []

    @jax.jit
    def step(graph):
        traces.append(None)
        return torch2jax(lambda graph: graph.store.parent().store.x.sin())(graph)

    for x in (X, 2 * X, 3 * X):
        assert_close(step(Graph(x)), jnp.sin(x))
    assert len(traces) == 1


def decorated(f):
    @functools.wraps(f)
    def inner(*args):
        return f(*args)

    return inner


class Holder:
    def __init__(self, f):
        self.f = f

    def __call__(self, x):
        return self.f(x)


DECORATORS = {
    "vmap": torch.vmap,
    "partial": functools.partial,
    "wraps": decorated,
    "no_grad": torch.enable_grad(),
    "object": Holder,
    "method": lambda f: Holder(f).__call__,
    "grad": lambda f: torch.func.grad(lambda t: (f(t) * t).sum() / 2),
    "cache": lambda f: functools.lru_cache(0)(f),
    "update_wrapper": lambda f: functools.update_wrapper(functools.partial(f), f),
    "autocast": torch.autocast("cpu", enabled=False),
}


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("name", DECORATORS)
def test_a_function_wrapped_in_a_loop_sees_that_turns_variables(name, jit):
    def loop(x):
        for s in (2.0, 3.0):
            x = torch2jax(DECORATORS[name](lambda t: t * s))(x)  # noqa: B023
        return x.sum()

    assert_close(jit(jax.value_and_grad(loop))(X), (6 * X.sum(), jnp.full(3, 6.0)))


@dataclasses.dataclass
class Config:
    temperature: float = 8.0


class PlainConfig:
    temperature = 8.0


CONFIGS = {
    "dataclass": Config,
    "namespace": lambda: types.SimpleNamespace(temperature=8.0),
    "object": PlainConfig,
    "array": lambda: Holder(np.array(8.0)),
}


def halve(x, config):
    if isinstance(config, Holder):
        config.f /= 2
        return x * float(config.f)
    config.temperature /= 2
    return x * config.temperature


@pytest.mark.parametrize("declared", [None, X], ids=["probed", "declared"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_function_that_changes_a_fresh_argument_starts_afresh(name, declared):
    f, make = torch2jax(halve, output_shapes=declared), CONFIGS[name]
    for _ in range(3):
        assert_close(f(X, make()), 4 * X)
        compiled = jax.jit(lambda x: f(x, make()))
        gradient = jax.grad(lambda x: f(x, make()).sum())
        if name in ("dataclass", "namespace"):
            assert_close([compiled(X), compiled(X), gradient(X)], [4 * X, 4 * X, np.full(3, 4)])
            continue
        for transformed in (compiled, gradient):  # Any other object holds state.
            with pytest.raises(RuntimeError, match="keeps state in"):
                jax.block_until_ready(transformed(X))


@pytest.mark.parametrize("name", ["dataclass", "namespace"])
def test_compiled_code_starts_from_the_value_that_it_was_traced_with(name):
    f = torch2jax(halve)
    step = jax.jit(lambda x: f(x, CONFIGS[name]()))
    assert_close([step(X) for _ in range(3)], 3 * [4 * X])


@pytest.mark.parametrize("how", ["argument", "captured", "module"])
@pytest.mark.parametrize("ran_first", [False, True])
def test_compiled_code_follows_an_object_whether_or_not_it_has_run(how, ran_first):
    config = torch.nn.Softplus() if how == "module" else Holder(torch.nn.Softplus())
    layer = config if how == "module" else config.f
    f = {
        "argument": lambda x: torch2jax(lambda x, config: config(x))(x, config),
        "captured": torch2jax(lambda x: config(x)),
        "module": torch2jax(config),
    }[how]
    compiled = jax.jit(f).lower(X).compile()
    if ran_first:
        compiled(X).block_until_ready()
    for layer.beta in (2.0, 0.5):
        assert_close(compiled(X), jax.nn.softplus(layer.beta * X) / layer.beta)


def pairs(words):
    return [(word, word) for word in words]


@dataclasses.dataclass
class Vocabulary:
    words: object


@pytest.mark.parametrize(
    "make", [list, tuple, lambda words: dict(zip(words, range(len(words)), strict=True)), pairs]
)
def test_a_large_static_argument_is_quick_and_read_in_full(make):
    vocabulary = Vocabulary(make([f"word {i}" for i in range(100_000)]))
    f = torch2jax(lambda x, vocabulary: x * ("new" in vocabulary.words))

    def seconds(action):
        start = time.thread_time()
        action()
        return time.thread_time() - start

    assert not f(X, vocabulary).any()
    one_walk = seconds(lambda: [hash((type(word), word)) for word in vocabulary.words])
    assert min(seconds(lambda: f(X, vocabulary)) for _ in range(3)) < 6 * one_walk
    if type(vocabulary.words) is list:
        vocabulary.words[23_457] = "new"
        assert_close(f(X, vocabulary), X)
