"""The run that finds shapes, and an attempt that fails, leave captured modules as they were."""

import functools
import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, normal, tensor
from torch import nn

from torch2jax import set_tape_limit, torch2jax

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

X = normal(0, 4, 3)
NETS = {}


def through_global(x):
    return NETS["net"](x)


class Owner:
    def __init__(self, net):
        self.net = net

    def loss(self, x):
        return self.net(x)


ROUTES = {
    "closure": lambda net: lambda x: net(x),
    "partial": lambda net: functools.partial(lambda net, x: net(x), net),
    "method": lambda net: Owner(net).loss,
    "global": lambda net: NETS.update(net=net) or through_global,
    "default": lambda net: lambda x, net=net: net(x),
    "decorated": lambda net: torch.enable_grad()(lambda x: net(x)),
    "class attribute": lambda net: type("Model", (), {"net": net, "__call__": Owner.loss})(),
    "cached getter": lambda net: (lambda get: get() and (lambda x: get()(x)))(
        functools.cache(lambda: net)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_tracing_leaves_a_batch_norms_statistics(route):
    net, twin = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    f = torch2jax(ROUTES[route](net))
    jax.jit(f).lower(X), jax.eval_shape(jax.grad(lambda x: f(x).sum()), X[:2])
    assert_close(net.state_dict(), twin.state_dict(), 0)
    for g in (jax.jit(f), f):
        assert_close(g(X), twin(tensor(X)))
        assert_close(net.state_dict(), twin.state_dict())


def test_tracing_leaves_a_module_that_is_an_argument():
    net, f = nn.BatchNorm1d(3), torch2jax(lambda x, net: net(x))
    jax.jit(lambda x: f(x, net)).lower(X)
    assert_close(net.state_dict(), nn.BatchNorm1d(3).state_dict(), 0)


class Scheduler(nn.Module):
    """Every kind of state that a module may keep on itself between its calls."""

    def __init__(self):
        super().__init__()
        self.index, self.graph, self.past = None, None, []
        self.tensor, self.large, self.grown = torch.zeros(2), torch.zeros(2**15), torch.zeros(0)
        self.average = nn.Linear(1, 1, bias=False).requires_grad_(False)
        self.average.weight.zero_()

    def forward(self, x):
        self.index = 0 if self.index is None else self.index + 1
        self.graph = x.detach().mean(0) if self.graph is None else self.graph
        self.past.append(x.detach().sum())
        self.tensor.add_(1), self.large.data.add_(1)
        self.grown.resize_(self.index + 1).fill_(1)
        self.average.weight.data = self.average.weight / 2 + 1
        self.made = getattr(self, "made", 0) + 1
        tensors = self.graph.sum(), sum(self.past), self.tensor[0], self.large[-1], self.grown.sum()
        others = self.index, self.made, self.average.weight
        return x.sum() * torch.tensor([float(each) for each in (*tensors, *others)])


def test_a_captured_module_starts_at_its_first_step(mode):
    own, twin = Scheduler(), Scheduler()
    f = mode.jit(mode.wrap(lambda x: own(x), jax.ShapeDtypeStruct((8,), jnp.float32)))
    for x in (X, 2 * X, -X):
        assert_close(f(x), twin(tensor(x)))


class Counter(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


def test_tracing_does_not_move_a_captured_torch_generator(jit):
    def make():
        generator = torch.Generator().manual_seed(1)
        torch.rand((), generator=generator)
        return lambda: float(torch.rand((), generator=generator))

    own, twin = make(), make()
    f = jit(torch2jax(lambda x: x * own()))
    assert_close([f(X).block_until_ready() for _ in range(2)], [X * twin(), X * twin()])


def test_tracing_leaves_no_gradient_in_a_captured_module():
    net = nn.Linear(3, 1)

    def f(x):
        net.zero_grad()
        net(x).sum().backward()
        return net.weight.grad.clone()

    jax.jit(torch2jax(f)).lower(X)
    assert net.weight.grad is None
    net(tensor(X)).sum().backward()
    jax.jit(torch2jax(f)).lower(X)
    assert_close(net.weight.grad, X.sum(0)[None])


def test_a_captured_lazy_module_is_not_initialized_from_stand_ins(jit):
    net = nn.LazyBatchNorm1d()
    twin = nn.LazyBatchNorm1d()
    assert_close(jit(torch2jax(lambda x: net(x)))(X), twin(tensor(X)))
    assert_close(net.state_dict(), twin.state_dict())


def test_a_trace_that_fails_leaves_nothing():
    net = nn.BatchNorm1d(3)
    with pytest.raises(ZeroDivisionError):
        jax.jit(torch2jax(lambda x: net(x) * (1 / 0))).lower(X)
    assert_close(net.state_dict(), nn.BatchNorm1d(3).state_dict(), 0)


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g


def test_an_attempt_that_falls_back_to_autograd_counts_once(mode):
    count = Counter()
    net, twin = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    f = mode.wrap(lambda x: OldStyle.apply(count(x)).sum() + 0 * net(x).sum(), X[0, 0])
    step = mode.jit(jax.grad(f))
    for calls in (1, 2, 3):
        assert_close(step(X), np.full((4, 3), calls))
        twin(tensor(X))
        assert_close(net.state_dict(), twin.state_dict())


def test_an_attempt_that_falls_back_to_a_loop_counts_each_row_once(jit):
    count = Counter()
    f = jit(jax.vmap(torch2jax(lambda x: count(x) * bool(x.sum() < 100))))
    assert_close(f(X), X * jnp.arange(1, 5)[:, None])


@pytest.mark.parametrize("limit", [None, 0])
def test_a_backward_that_runs_the_function_again_updates_nothing(limit, jit, request):
    set_tape_limit(limit), request.addfinalizer(lambda: set_tape_limit(None))
    net, twin = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    step = jit(jax.value_and_grad(torch2jax(lambda x: net(x).sin().sum())))
    for x in (X, 2 * X, -X):
        own = tensor(x, requires_grad=True)
        y = twin(own).sin().sum()
        assert_close(step(x), (y, torch.autograd.grad(y, own)), 1e-4)
        assert_close(net.state_dict(), twin.state_dict())


def endless():
    while True:
        yield from [1, 2, 3]


def started(iterator):
    next(iterator)
    return iterator


SPENT = {
    "a generator": endless,
    "a started generator": lambda: started(endless()),
    "a map": lambda: map(float, [1, 2, 3, 4]),
    "a cycle": lambda: itertools.cycle([1, 2, 3]),
    "a data loader": lambda: iter(torch.utils.data.DataLoader([1, 2, 3, 4], batch_size=None)),
}


@pytest.mark.parametrize("name", SPENT)
def test_taking_items_is_refused(name):
    items = SPENT[name]()
    with pytest.raises(RuntimeError, match="keeps state in items"):
        jax.jit(torch2jax(lambda x: x * next(items)))(jnp.ones(()))


@pytest.mark.parametrize("name", SPENT)
def test_an_iterator_that_the_function_only_reaches_is_left_alone(name, jit):
    items, twin, log = SPENT[name](), SPENT[name](), io.StringIO()
    f = jit(torch2jax(lambda x: print(type(items), file=log) or 2 * x))
    for _ in range(3):
        assert f(jnp.array(next(items))) == 2 * next(twin)


@pytest.mark.parametrize(
    ("mode", "read"), [("r", next), ("r", lambda f: f.readline()), ("rb", lambda f: f.read(2))]
)
def test_reading_a_file_is_state(mode, read, tmp_path):
    (path := tmp_path / "numbers").write_text("1\n2\n3\n4\n")
    with path.open(mode) as file:
        scale = lambda x: x * int(read(file))
        with pytest.raises(RuntimeError, match="keeps state in"):
            jax.jit(torch2jax(scale))(1.0)
        file.seek(0)
        step = jax.jit(torch2jax(scale, stateful=True, output_shapes=jnp.ones(())))
        assert [step(1.0).item() for _ in range(4)] == [1, 2, 3, 4]
