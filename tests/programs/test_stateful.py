"""State in a captured object is declared: with `stateful=True` it is exact, and else an error."""

import collections
import copy
import itertools
import queue
import random
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, normal, tensor
from torch import nn

from torch2jax import FallbackWarning, check, set_tape_limit, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

X = normal(0, 3)
COUNT = 0


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def in_a_global():
    globals().update(COUNT=0)

    def f(x):
        global COUNT
        COUNT += 1
        return x * COUNT

    return f


def in_a_cell():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * count

    return f


def in_a_class():
    class Counter:
        count = 0

        def __call__(self, x):
            type(self).count += 1
            return x * self.count

    return Counter()


def warm_up():
    held = Holder(step=0)

    def f(x):
        held.step += 1
        return x * (held.step > 3)  # Two equal calls give equal results.

    return f


def in_a_dict():
    table = {"step": 0}

    def f(x):
        table["step"] += 1
        return x * (table["step"] > 3)

    return f


def previous_input():
    held = Holder(previous=torch.zeros(3))

    def f(x):
        y, held.previous = x - held.previous, x.detach()
        return y

    return f


def first_scale():
    held = Holder(scale=None)

    def f(x):
        if held.scale is None:
            held.scale = x.detach().abs().max().item()
        return x / held.scale

    return f


def first_call_differs():
    held = Holder(is_first=True)

    def f(x):
        y, held.is_first = x * held.is_first, False
        return y

    return f


def by_length():
    seen = []
    return lambda x: seen.append(1) or x * len(seen)


def by_a_late_length():
    pending = []
    return lambda x: pending.append(1) or x * (len(pending) > 4)


def by_a_mean():
    rewards = []
    return lambda x: rewards.append(x.sum().item()) or x - float(np.mean(rewards))


def first_of(summary):
    def make():
        held = Holder(found=None)

        def f(x):
            if held.found is None:
                held.found = summary(x)
            return x * torch.tensor(held.found)

        return f

    return make


def largest_so_far():
    peaks = np.zeros(3, np.float32)

    def f(x):
        peaks[:] = np.maximum(peaks, x.numpy())
        return x * torch.tensor(peaks)

    return f


def most_so_far():
    held = Holder(most=0)

    def f(x):
        held.most = max(held.most, int(100 * x.max()))
        return x * held.most

    return f


def by_an_alias():
    held = Holder(history=[])

    def f(x):
        history = held.history
        history.append(1)
        return x * len(history)

    return f


def in_an_array():
    held = Holder(total=np.zeros(1))

    def f(x):
        held.total[0] += 1
        return x * float(held.total[0])

    return f


def in_a_tensor():
    total = torch.zeros(3)
    return lambda x: x * total.add_(x.detach()).clone()


def stepping(optimizer_class):
    def make():
        weight = nn.Parameter(torch.ones(3))
        optimizer = optimizer_class([weight], 0.1)

        def f(x):
            optimizer.zero_grad()
            (weight * x.detach()).sum().backward()
            optimizer.step()
            return x * weight.detach().clone()

        f.weight = weight
        return f

    return make


def stepping_by_hand():
    weight = nn.Parameter(torch.ones(3))

    def f(x):
        weight.data = weight.data - 0.1 * x.detach()
        return x * weight.detach()

    f.weight = weight
    return f


def learning_rate():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(()))], 1.0)
    optimizer.step()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return lambda x: schedule.step() or x * schedule.get_last_lr()[0]


def taking(make):
    def build():
        items = make()
        return lambda x: x * float(next(items))

    return build


def drawing(make):
    def build():
        generator = make(0)
        return lambda x: x * generator.random()

    return build


def from_a_queue():
    items = queue.SimpleQueue()
    collections.deque(map(items.put, range(1, 30)), 0)
    return lambda x: x * items.get_nowait()


def in_a_default():
    def f(x, calls=[0]):  # noqa: B006
        calls[0] += 1
        return x * (calls[0] > 3)

    return f


def in_a_keyword_default():
    def f(x, *, seen=[]):  # noqa: B006
        seen.append(x.detach())
        return x * (len(seen) > 3)

    return f


# Each makes a function that keeps state, and says what the error names.
KINDS = {
    "global": (in_a_global, "COUNT"),
    "cell": (in_a_cell, "count"),
    "class": (in_a_class, "count"),
    "default": (in_a_default, "calls"),
    "keyword default": (in_a_keyword_default, "seen"),
    "warm-up": (warm_up, "held.step"),
    "dict": (in_a_dict, r"table\['step'\]"),
    "previous input": (previous_input, "held.previous"),
    "length": (by_length, "seen"),
    "late length": (by_a_late_length, "pending"),
    "mean": (by_a_mean, "rewards"),
    "array": (in_an_array, "held.total"),
    "tensor": (in_a_tensor, "total"),
    "SGD": (stepping(torch.optim.SGD), "weight"),
    "Adam": (stepping(torch.optim.Adam), "weight"),
    "by hand": (stepping_by_hand, "weight"),
    "StepLR": (learning_rate, "schedule."),
    "count": (taking(lambda: itertools.count(1)), "items"),
    "list": (taking(lambda: iter([1, 1, 1, 1, *range(30)])), "items"),
    "generator": (taking(lambda: (n for n in range(1, 30))), "items"),
    "data loader": (taking(lambda: iter(torch.utils.data.DataLoader(range(30)))), "items"),
    "NumPy": (drawing(np.random.default_rng), "generator"),
    "Python": (drawing(random.Random), "generator"),
}
# No one run gives these away, so with `output_shapes` they are called as the program says.
ONLY_BY_RESULTS = {"alias": (by_an_alias, "held.history"), "queue": (from_a_queue, "an object")}
ONLY_BY_RESULTS["first scale"] = first_scale, "held.scale"
ONLY_BY_RESULTS["first call"] = first_call_differs, "held.is_first"
ONLY_BY_RESULTS["first index"] = first_of(lambda x: int(x.argmax())), "held.found"
ONLY_BY_RESULTS["first list"] = first_of(lambda x: x.tolist()), "held.found"
ONLY_BY_RESULTS["first array"] = first_of(lambda x: x.numpy().copy()), "held.found"
ONLY_BY_RESULTS["largest"] = largest_so_far, "peaks"
ONLY_BY_RESULTS["most"] = most_so_far, "held.most"
ALL = KINDS | ONLY_BY_RESULTS


@pytest.mark.parametrize("name", ALL)
def test_undeclared_state_is_an_error_that_names_it(name):
    make, path = ALL[name]
    for declared in (None, X)[: 1 + (name in KINDS)]:
        f = make()
        with pytest.raises(Exception, match=f"keeps state in [^:]*{path}.*already run.*stateful"):
            jax.block_until_ready(jax.jit(torch2jax(f, output_shapes=declared))(X))
        if hasattr(f, "weight"):
            assert f.weight.tolist() == [1, 1, 1] and f.weight.grad is None


@pytest.mark.parametrize("name", ONLY_BY_RESULTS)
def test_with_declared_shapes_a_call_that_nothing_repeats_is_right(name):
    make, _ = ONLY_BY_RESULTS[name]
    step, twin = jax.jit(torch2jax(make(), output_shapes=X)), make()
    assert_close([step(k * X) for k in (1, 2, 3)], [twin(tensor(k * X)) for k in (1, 2, 3)])


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
@pytest.mark.parametrize("declared", [None, lambda x: x])
def test_it_is_an_error_under_eager_transformations_too(transform, declared):
    with pytest.raises(Exception, match="keeps state in count"):
        transform(torch2jax(in_a_cell(), output_shapes=declared))(X)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("options", [{}, {"stateful": True}, {"output_shapes": X}], ids=str)
def test_an_eager_call_runs_the_function_once(name, options):
    twin = ALL[name][0]()
    expected = [twin(tensor(k * X)) for k in range(1, 6)]
    f = torch2jax(ALL[name][0](), **options)
    assert_close([f(k * X) for k in range(1, 6)], expected)


@pytest.mark.parametrize("name", ALL)
def test_a_stateful_function_runs_once_for_each_call_in_order(name):
    twin, xs = ALL[name][0](), jnp.stack([k * X for k in range(1, 4)])
    expected = [[twin(tensor(x)) for x in (*xs, X, X, X)] for _ in range(3)]
    f = torch2jax(ALL[name][0](), stateful=True, output_shapes=X)

    @jax.jit
    def program(xs):
        ys = jax.lax.map(f, xs)
        first, _, third = f(jnp.sort(X)[jnp.argsort(jnp.argsort(X))]), f(X), f(X)
        return [third, first, *ys]

    for want in expected:
        assert_close(program(xs), [want[5], want[3], *want[:3]])


def test_what_each_call_stores_before_it_reads_it_is_no_state():
    held = Holder(log=[], count=0)

    def f(x):
        held.count = int((x > 0).sum())
        held.log.append(x.sum().item())
        return x * held.count * held.log[-1]

    step = jax.jit(torch2jax(f))
    assert_close([step(k * X) for k in (1, -2, 3)], [f(tensor(k * X)) for k in (1, -2, 3)])


def test_a_constant_that_is_made_on_first_use_is_no_state():
    held = Holder(window=None)

    def f(x):
        if held.window is None:
            held.window = np.hanning(len(x)).astype(np.float32)
        return torch.from_numpy(x.numpy() * held.window)

    assert_close(jax.jit(torch2jax(f))(X), X * np.hanning(3).astype(np.float32))


def test_a_call_that_only_stores_a_value_reaches_its_reader():
    box = Holder(value=None)
    store = torch2jax(lambda x: setattr(box, "value", x.clone()), stateful=True, output_shapes=())
    load = torch2jax(lambda: box.value, stateful=True, output_shapes=X)
    step = jax.jit(lambda x: (store(jnp.sort(x)), load())[1])
    for k in (1, -2, 3):
        assert_close(step(k * X), jnp.sort(k * X))


def test_a_reader_of_what_another_trace_has_left_is_refused():
    box = Holder(value=None)
    store, load = (
        torch2jax(lambda x: setattr(box, "value", 2 * x)),
        torch2jax(lambda: box.value + 1),
    )
    with pytest.raises(RuntimeError, match=r"keeps state in box\.value"):
        jax.jit(lambda x: (store(x), load()))(X)


def test_rows_are_calls_in_their_order():
    f = torch2jax(in_a_cell(), stateful=True, output_shapes=lambda x: x)
    rows = jax.jit(jax.vmap(f))
    assert [rows(jnp.ones(3)).tolist() for _ in range(2)] == [[1, 2, 3], [4, 5, 6]]


def counted_square():
    f = in_a_cell()
    return torch2jax(lambda x: f(x) ** 2, stateful=True, output_shapes=lambda x: x)


def in_a_scan(f):
    return lambda x: jax.lax.scan(lambda c, _: (c + f(x), None), 0.0, length=5)[0]


@pytest.mark.parametrize(
    ("transform", "slopes"),
    [
        (jax.grad, [2, 8, 18]),
        (lambda f: lambda x: jax.jvp(f, (x,), (x,))[1], [2, 8, 18]),
        (lambda f: jax.grad(jax.checkpoint(f)), [2, 8, 18]),
        (lambda f: jax.grad(in_a_scan(f)), [110, 660, 1710]),
    ],
)
def test_a_first_derivative_runs_it_once(transform, slopes, jit):
    step = jit(transform(counted_square()))
    assert [step(1.0) for _ in range(3)] == slopes


def remembering(keep):
    last = [torch.ones(())]

    def step(x):
        result, last[0] = x * last[0], keep(2 * x)
        return result

    return torch2jax(step, stateful=True, output_shapes=lambda x: x)


@pytest.mark.parametrize("share_of_first", [lambda y: y, lambda y: 0.0])
def test_a_gradient_from_call_to_call_through_the_state_is_refused(share_of_first, jit):
    def slope(f):
        return jax.block_until_ready(jit(jax.grad(lambda x: share_of_first(f(x)) + f(x)))(3.0))

    with pytest.raises(RuntimeError, match="cannot differentiate from one call to the other"):
        slope(remembering(lambda state: state))
    assert slope(remembering(torch.detach)) == share_of_first(1) + 6


def test_a_call_without_results_must_get_constants():
    seen = []
    log = torch2jax(lambda x: seen.append(float(x)), stateful=True, output_shapes=())
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(lambda x: (log(x), x)[1])(2.0)
    assert jax.grad(lambda x: (log(jax.lax.stop_gradient(x)), x)[1])(3.0) == 1
    assert seen == [3]


@pytest.mark.parametrize(
    "options", [{}, {"output_shapes": ()}, {"stateful": True, "output_shapes": ()}]
)
def test_an_eager_call_without_results_is_made(options):
    seen = []
    log = torch2jax(lambda x: seen.append(float(x)), **options)
    for count in (1, 2, 3):
        log(2.0)
        assert seen == [2] * count


def pulled_twice(f, x):
    pull = jax.vjp(f, x)[1]
    return pull(1.0), pull(2.0)


def without_a_tape(f, x):
    set_tape_limit(0)
    try:
        return jax.block_until_ready(jax.grad(f)(x))
    finally:
        set_tape_limit(None)


@pytest.mark.parametrize(
    "use",
    [
        pulled_twice,
        without_a_tape,
        lambda f, x: jax.grad(jax.grad(f))(x),
        lambda f, x: jax.linear_transpose(f, x)(x),
    ],
)
def test_whatever_would_run_it_again_is_an_error(use):
    runs = []
    f = torch2jax(lambda x: runs.append(1) or 2 * x, stateful=True, output_shapes=lambda x: x)
    with pytest.raises(Exception, match="is stateful"):
        jax.block_until_ready(use(f, 1.0))
    assert len(runs) <= 1


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: jax.lax.cond(x > 1, f, lambda x: x, x),
        lambda f, x: jax.lax.while_loop(lambda x: x < 2, f, x),
    ],
)
def test_it_does_not_run_for_rows_that_skip_its_branch(use):
    runs = []
    f = torch2jax(lambda x: runs.append(1) or 2 * x, stateful=True, output_shapes=lambda x: x)
    with pytest.raises(Exception, match="IO effect"):
        jax.vmap(lambda x: use(f, x))(jnp.array([1.0, 2.0]))
    assert jax.lax.map(lambda x: use(f, x), jnp.array([1.0, 2.0])).shape == (2,)
    assert len(runs) == 1


def test_a_failure_is_not_tried_again():
    runs = []
    f = torch2jax(
        lambda x: runs.append(1) or x / (1 // 0), stateful=True, output_shapes=lambda x: x
    )
    with pytest.raises(Exception, match="ZeroDivisionError"):
        jax.block_until_ready(jax.jit(jax.vmap(jax.grad(f)))(X))
    assert len(runs) == 1


def test_writes_to_large_inputs_and_fresh_generators_need_no_second_run():
    runs, generator = [], torch.Generator().manual_seed(0)

    def f(x):
        runs.append(1)
        return x.add_(len(runs)).sum() + 0 * torch.rand((), generator=generator).item()

    wrapped = torch2jax(f, stateful=True, output_shapes=X[0])
    step, x = (
        jax.jit(jax.value_and_grad(lambda x: wrapped(x, rng=jax.random.key(0)))),
        jnp.zeros(10**5),
    )
    assert [step(x)[0] for _ in range(3)] == [1e5, 2e5, 3e5] and not x.any()


def test_a_stateful_module_keeps_its_changes():
    net = nn.BatchNorm1d(3)
    twin, x = copy.deepcopy(net), normal(1, 4, 3)
    step = jax.jit(torch2jax(net, stateful=True, output_shapes=x))
    for _ in range(3):
        assert_close(step(x), twin(tensor(x)))
        assert_close(net.state_dict(), twin.state_dict())


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="pass output_shapes="):
        jax.jit(torch2jax(torch.sin, stateful=True))(X)
    with pytest.raises(TypeError, match="mutable="):
        wrap_module(nn.Linear(1, 1), stateful=True)
    with pytest.raises(ValueError, match="stateful"):
        check(torch2jax(torch.sin, stateful=True), X)


def test_an_eager_call_that_has_to_be_made_again_refuses_state():
    count = in_a_cell()
    f = torch2jax(lambda x: count(x)[x > 0])
    assert f(jnp.array([1.0, -1])).tolist() == [1]
    with pytest.raises(RuntimeError, match="keeps state in count"):
        f(jnp.array([1.0, 1]))
    count = in_a_cell()
    f = torch2jax(lambda x: count(x)[x > 0], stateful=True)
    assert [f(jnp.array([1.0, sign])).tolist() for sign in (-1, 1, -1)] == [[1], [2, 2], [3]]


def test_records_logs_caches_and_timers_are_no_state(mode):
    held = types.SimpleNamespace(table=None, last=None, calls=0, log=[], stats={"runs": 0, "k": 2})
    scratch = torch.zeros(3)

    def f(x):
        held.start = time.perf_counter()
        if held.table is None:
            held.table = torch.arange(3)
        held.last = x.detach().sum().item()
        held.calls += 1
        held.stats["runs"] += 1
        held.log.append((held.last, time.perf_counter() - held.start))
        return scratch.copy_(x.detach().abs() + 1).log() * held.table * held.stats["k"]

    reference = lambda x: jnp.log(jnp.abs(x) + 1) * jnp.arange(3) * 2
    mode.assert_matches(mode.wrap(f, X), reference, X)


def test_a_count_a_log_and_a_cache_in_default_arguments_are_no_state(mode):
    def f(x, calls=[0], log=[], *, tables={}):  # noqa: B006
        calls[0] += 1
        log.append(x.detach().sum().item())
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x))
        return x * tables[len(x)]

    mode.assert_matches(mode.wrap(f, X), lambda x: x * jnp.arange(3), X)


class Assigning(nn.Module):
    def __init__(self, rule, start):
        super().__init__()
        self.rule = rule
        self.register_buffer("held", start)

    def forward(self, x):
        self.held = self.rule(self.held, x.detach())
        return x * self.held


ASSIGNMENTS = {
    "first input": (lambda held, x: x.clone() if held is None else held, None),
    "total": (torch.add, torch.zeros(())),
    "peak": (torch.maximum, torch.zeros(())),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
@pytest.mark.parametrize("declared", [None, X[0]], ids=["traced", "declared"])
def test_under_vmap_a_module_that_reads_what_it_has_assigned_gets_rows_in_turn(name, declared, jit):
    net, twin = (Assigning(*ASSIGNMENTS[name]) for _ in range(2))
    f = jit(jax.vmap(torch2jax(lambda x: net(x), output_shapes=declared)))
    with pytest.warns(FallbackWarning, match="loops over its rows"):
        for xs in (X, X[::-1] / 2, 3 * X):
            assert_close(f(xs), torch.stack([*map(twin, tensor(xs))]))
            assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("declared", [None, X[0]], ids=["traced", "declared"])
def test_under_vmap_a_module_that_only_stores_a_tensor_is_called_once(declared, jit):
    ranks = []
    net = Assigning(lambda _, x: ranks.append(torch.func.debug_unwrap(x).ndim) or 2 * x, None)
    f = jit(jax.vmap(torch2jax(lambda x: net(x), output_shapes=declared)))
    for _ in range(3):
        ranks.clear()
        assert_close(f(X), 2 * X**2)
    assert ranks == [1]


class Normalizer(nn.Module):
    """It updates itself in methods other than `forward`, and gathers a list, as a metric does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("peak", torch.zeros(3))
        self.count, self.seen = 0, []

    def update(self, x):
        self.count += 1
        self.total.add_(x)
        self.peak.data = torch.maximum(self.peak, x)
        self.seen.append(x.clone())
        return self.total / self.count + self.peak


def test_a_captured_module_updates_itself_with_no_option(mode):
    net, twin = Normalizer(), Normalizer()
    f = mode.jit(mode.wrap(lambda x: net.update(x), X))
    for x in (X, 2 * X, -X):
        assert_close(f(x), twin.update(tensor(x)))
        assert_close(
            [net.state_dict(), net.count, net.seen], [twin.state_dict(), twin.count, twin.seen]
        )
