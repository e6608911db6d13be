"""The bridge takes back only what it saw itself write, and what a function never uses is free.

Each program runs twice: through the bridge, and in plain torch.
"""

import dataclasses
import functools
import gc
import io
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, normal, run_script, tensor
from torch import nn

from torch2jax import set_tape_limit, torch2jax, wrap_module
from torch2jax._calling.user_function import UserFunction

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

X = normal(0, 4, 3)


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


def in_torch(loss):
    def step(x):
        y = loss(x := tensor(x, requires_grad=True))
        return y, torch.autograd.grad(y, x)[0]

    return step


def with_fallback(loss):
    return jax.jit(jax.value_and_grad(torch2jax(lambda x: loss(OldStyle.apply(x)))))


WAYS = {
    "torch": in_torch,
    "jit": lambda loss: jax.jit(jax.value_and_grad(torch2jax(loss))),
    "eager": lambda loss: jax.value_and_grad(torch2jax(loss)),
    "declared": lambda loss: jax.jit(jax.value_and_grad(torch2jax(loss, output_shapes=X[0, 0]))),
    "fallback": with_fallback,
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def expected(scale=1):
    return scale * jnp.sin(X).sum(), scale * jnp.cos(X)


class Trainer:
    """Its loss lets something else happen in the middle of each run."""

    def __init__(self):
        self.replay, self.steps, self.should_stop, self.table = [], 0, False, {}
        self.net = nn.Linear(1, 1, bias=False)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 1.0)
        self.items = self.pause = None

    def loss(self, x):
        self.pause()
        return x.sin().sum()

    def collect(self):
        self.replay.append(self.steps)
        self.table[self.steps] = 1
        self.steps += 1
        self.net.weight.grad = -torch.ones(1, 1)
        self.optimizer.step()


class Relay:
    """Runs an action on another thread whenever it is called, and shows no walk that action."""

    def __init__(self, action):
        self._requests, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self.count = 0

        def serve():
            while self._requests.acquire(timeout=20):
                action()
                self.count += 1
                self._done.release()

        threading.Thread(target=serve, daemon=True).start()
        self.ask, self.wait = self._requests.release, self._done.acquire


def relayed(trainer, action):
    relay = Relay(action)
    ask, wait = relay.ask, relay.wait
    trainer.pause = lambda: (ask(), wait())
    return relay


def test_another_threads_writes_stay(way):
    trainer = Trainer()
    start = trainer.net.weight.item()
    relay = relayed(trainer, trainer.collect)
    step = way(trainer.loss)
    for _ in range(3):
        assert_close(step(X), expected())
    assert trainer.steps == relay.count >= 3
    assert trainer.replay == list(trainer.table) == list(range(relay.count))
    assert trainer.net.weight.item() == pytest.approx(start + relay.count, abs=1e-4)


class ReadingTrainer(Trainer):
    def loss(self, x):
        self.pause()
        return x.sin().sum() + 1e-3 * self.steps + self.net.weight.detach().sum()


def test_a_function_may_read_what_another_thread_writes(way):
    trainer = ReadingTrainer()
    start = trainer.net.weight.item()
    relay = relayed(trainer, trainer.collect)
    step = way(trainer.loss)
    for _ in range(3):
        found = jax.block_until_ready(step(X))
        offset = 1e-3 * relay.count + start + relay.count
        assert_close(found, (jnp.sin(X).sum() + offset, jnp.cos(X)), 1e-4)
    assert trainer.steps == relay.count


def test_a_function_may_sample_a_buffer_that_a_thread_fills(way):
    replay, stop = [1.0], threading.Event()

    def fill():
        while not stop.wait(0.001):
            replay.append(len(replay) + 1.0)

    def loss(x):
        time.sleep(0.01)
        return x.sin().sum() + replay[-1]

    thread = threading.Thread(target=fill)
    thread.start()
    try:
        assert_close(way(loss)(X)[1], jnp.cos(X))
    finally:
        stop.set()
        thread.join()
    assert replay == [float(n) for n in range(1, len(replay) + 1)]


def test_another_process_writes_to_a_mapped_file(way, tmp_path):
    path = tmp_path / "counts"
    path.write_bytes(bytes(8))
    code = "import sys; f = open(sys.argv[1], 'r+b'); n = f.read(1)[0]; f.seek(0); f.write(bytes([n + 1]))"  # noqa: E501
    trainer = Trainer()
    trainer.mapped = np.memmap(path, np.uint8, "r+")
    relay = relayed(trainer, lambda: subprocess.run([sys.executable, "-S", "-c", code, path]))
    assert_close(way(trainer.loss)(X), expected())
    assert path.read_bytes()[0] == trainer.mapped[0] == relay.count > 0


def test_what_a_signal_handler_sets_stays(way):
    trainer, net = Trainer(), nn.BatchNorm1d(3)
    trainer.pause = functools.partial(signal.raise_signal, signal.SIGUSR1)
    net.register_forward_pre_hook(lambda *_: trainer.pause())

    def stop(number, frame):
        trainer.should_stop = net.was_signalled = True

    before = signal.signal(signal.SIGUSR1, stop)
    try:
        assert_close(way(lambda x: trainer.loss(x) + 0 * net(x).sum())(X), expected())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert trainer.should_stop and net.was_signalled


SOURCES = {
    "iterator": lambda: iter(range(1000)),
    "generator": lambda: (n for n in range(1000)),
    "data loader": lambda: iter(torch.utils.data.DataLoader(range(1000), batch_size=None)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_prefetcher_gets_each_item_once(source, way):
    trainer, taken = Trainer(), []
    trainer.items = SOURCES[source]()
    relayed(trainer, lambda: taken.append(int(next(trainer.items))))
    assert_close(way(trainer.loss)(X), expected())
    assert taken == list(range(len(taken))) and taken


def test_ctrl_c_at_any_line_of_a_trace_leaves_the_users_objects():
    run_script(
        """
        import sys
        table, net = {n: n for n in range(50)}, torch.nn.BatchNorm1d(3)
        setters = dict(vars(torch.nn.Module))

        def loss(x):
            table["last"] = 1
            return net(x).sum()

        def interrupted_after(lines):
            def trace(frame, event, _):
                nonlocal lines
                if "torch2jax/_objects" not in frame.f_code.co_filename:
                    return None
                lines -= event == "line"
                if lines == 0:
                    lines = -1
                    raise KeyboardInterrupt
                return trace

            sys.settrace(trace)
            try:
                jax.eval_shape(torch2jax(loss), jnp.ones((4, 3)))
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(None)

        lines = 1
        while interrupted_after(lines):
            assert all(table[n] == n for n in range(50))
            assert set(net.state_dict()) == set(torch.nn.BatchNorm1d(3).state_dict())
            assert dict(vars(torch.nn.Module)) == setters
            assert not torch._C._len_torch_dispatch_stack()
            lines += 401
        assert lines > 2000
        """
    )


@pytest.mark.parametrize("where", ["function", "forward"])
def test_weights_that_a_cached_getter_loads_stay(where, way):
    trained = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    trained(torch.randn(8, 3))

    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())

        def forward(self, x):
            return loaded()(x).sin().sum()

    scorer = Scorer()

    @functools.cache
    def loaded():
        scorer.net.load_state_dict(trained.state_dict())
        return scorer.net.eval()

    step = way((lambda x: scorer(x)) if where == "forward" else (lambda x: scorer.forward(x)))
    for _ in range(2):
        assert_close(step(X), in_torch(lambda x: trained.eval()(x).sin().sum())(X))
    assert_close(scorer.net.state_dict(), trained.state_dict(), 0)
    assert not any(part.training for part in scorer.net.modules())


def test_a_lazy_import_that_fills_a_registry(way, tmp_path, monkeypatch):
    (tmp_path / "registry.py").write_text("LOSSES = {}")
    (tmp_path / "plugin.py").write_text("import registry, torch\nregistry.LOSSES['f'] = torch.sin")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("registry", "plugin"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    losses = __import__("registry").LOSSES

    def loss(x):
        __import__("plugin")
        return losses["f"](x).sum()

    step = way(loss)
    assert_close([step(X), step(X)], [expected()] * 2)


# A freed library's operators stay listed in `torch.ops`. On torch 2.10 that breaks the first import
# of Inductor, in whichever later test compiles.
KEPT_LIBRARIES = []


def test_an_operator_that_is_defined_on_first_use(way):
    operator, name = None, f"no_harm::sine{time.monotonic_ns()}"

    def loss(x):
        nonlocal operator
        if operator is None:
            operator = torch.library.Library("no_harm", "FRAGMENT")
            operator.define(f"{name.partition('::')[2]}(Tensor x) -> Tensor")
            operator.impl(name, torch.sin, "CompositeImplicitAutograd")
        return getattr(torch.ops.no_harm, name.partition("::")[2])(x).sum()

    step = way(loss)
    assert_close([step(X), step(X)], [expected()] * 2)
    KEPT_LIBRARIES.append(operator)


class Lazy:
    @functools.cached_property
    def model(self):
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def loss(self, x):
        return self.model(x).sin().sum()


@pytest.mark.parametrize("name", ["torch", "jit", "eager"])
def test_a_model_that_is_built_on_first_use(name):
    first, second = Lazy(), Lazy()
    step, twin = WAYS[name](first.loss), Lazy()
    found = [step(X), step(X)]
    WAYS[name](second.loss)(X)
    twin.model[0].load_state_dict(first.model[0].state_dict())
    assert_close(found, [in_torch(twin.loss)(X) for _ in range(2)], 1e-4)
    assert_close(first.model.state_dict(), twin.model.state_dict())
    assert not torch.equal(first.model[0].weight, second.model[0].weight)


class BufferedLog:
    def __init__(self):
        self.rows, self.file = [], io.StringIO()

    def loss(self, x):
        self.rows.append(f"{time.monotonic_ns()}\n")
        self.file.writelines(self.rows)
        self.rows.clear()
        return x.sin().sum()


def test_a_buffered_log_writes_no_row_twice(way):
    log = BufferedLog()
    log.rows.append("header\n")
    step = way(log.loss)
    assert_close([step(X), step(X)], [expected()] * 2)
    rows = log.file.getvalue().split()
    assert rows[0] == "header" and len(set(rows)) == len(rows)


@pytest.mark.parametrize("last", [lambda y: y, OldStyle.apply])
def test_hooks_that_a_module_installs_in_its_first_call_are_installed_once(way, last):
    class Doubling(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.is_hooked = nn.Identity(), False

        def forward(self, x):
            if not self.is_hooked:
                self.inner.register_forward_hook(lambda _, __, y: 2 * y)
                self.is_hooked = True
            return last(self.inner(x.sin())).sum()

    net = Doubling()
    step = way(lambda x: net(x))
    assert_close([step(X), step(X)], [expected(2)] * 2)


class Sample:
    def __init__(self):
        self.parts = [object()]


def seconds(action):
    best = float("inf")
    for _ in range(3):
        start = time.process_time()
        jax.block_until_ready(action())
        best = min(best, time.process_time() - start)
    return best


class Logging:
    def __init__(self, count):
        self.losses = [torch.zeros(())] * count + [torch.zeros(()) for _ in range(count // 10)]

    def loss(self, x):
        y = x.sin().sum()
        self.losses.append(y.detach())
        return y


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_long_log_costs_a_step_nothing(size):
    x = jnp.ones(size)
    steps = [jax.jit(jax.value_and_grad(torch2jax(Logging(n).loss))) for n in (0, 1_000_000)]
    short, long = (seconds(lambda step=step: [step(x) for _ in range(20)]) for step in steps)
    assert long < 3 * short + 0.01


@dataclasses.dataclass
class Holder:
    unused: object
    scale: float = 2.0

    def loss(self, x):
        return getattr(self, "scale", 1) * x.sin().sum()


class Plain:
    def __init__(self, unused):
        self.unused, self.scale, self.step = unused, 2.0, 0

    def loss(self, x):
        return self.scale * x.sin().sum()

    def train(self):
        return len(self.unused)

    @torch2jax
    def decorated(self, x):
        return self.scale * x.sin().sum()


def on_a_module(unused):
    net = nn.Identity()
    net.trainer = Plain(unused)
    return lambda x: 2 * net.eval()(x).sin().sum()


def emptied():
    found = torch.ones(2**20)
    found.untyped_storage().resize_(0)
    return found


UNUSED = {
    "dataset": lambda: [Sample() for _ in range(300_000)],
    "windows": lambda: np.lib.stride_tricks.sliding_window_view(np.zeros(2**22), 2**12),
    "shared": lambda: torch.zeros(2**24).share_memory_(),
    "emptied": emptied,
}
HOLDERS = {
    "method": lambda unused: Plain(unused).loss,
    "dataclass": lambda unused: Holder(unused).loss,
    "module": on_a_module,
    "decorated": lambda unused: Plain(unused).decorated,
}


@pytest.mark.parametrize("kind", UNUSED)
def test_what_the_function_never_uses_is_never_read(kind):
    unused = UNUSED[kind]()
    for name, holder in HOLDERS.items():
        loss = holder(unused)
        step = jax.jit(jax.value_and_grad(loss if name == "decorated" else torch2jax(loss)))
        tracemalloc.start()
        try:
            assert_close([step(X), step(X)], [expected(2)] * 2)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 8 * 2**20, name


def test_a_named_tensor_whose_storage_is_gone_is_not_read():
    gone = emptied()
    f = torch2jax(lambda x: x.sin().sum() * (gone.shape[0] > 0))
    assert_close(jax.jit(jax.value_and_grad(f))(X), expected())


def test_a_decorated_method_keeps_nothing_of_earlier_steps():
    owner, traces = Plain(np.zeros(2**20)), []
    dataset = weakref.ref(owner.unused)
    for _ in range(5):
        owner.step += 1
        assert_close(jax.grad(owner.decorated)(X), expected(2)[1])
        traces.append(len(Plain.decorated._signatures))
    owner.unused = None
    gc.collect()
    assert dataset() is None and len(set(traces)) == 1


class Annealed:
    def __init__(self):
        self.step, self.data = 0, np.ones(2**20, np.float32)

    @torch2jax
    def loss(self, x):
        return self.step * float(self.data[0]) * x.sin().sum()


def test_a_decorated_method_that_reads_its_step_keeps_few_copies_of_its_arrays():
    owner, datasets = Annealed(), []
    for owner.step in range(12):
        owner.data = np.ones(2**20, np.float32)
        datasets.append(weakref.ref(owner.data))
        assert_close(jax.grad(owner.loss)(X), expected(owner.step)[1])
    gc.collect()
    assert sum(dataset() is not None for dataset in datasets) <= 6


@pytest.mark.parametrize("used", [False, True])
def test_a_second_import_leaves_python_as_it_was(used):
    code = f"""
import sys, jax, jax.numpy as jnp, torch
from unittest import mock

def use(package):
    f = package.torch2jax(lambda x: x.add_(1).sin().sum() + 0 * torch.rand(()))
    step = jax.jit(jax.grad(lambda x: f(x, rng=jax.random.key(0))))
    assert all(jnp.allclose(step(jnp.ones(99_999)), jnp.cos(2.0)) for _ in range(3))

with mock.patch.dict(sys.modules):
    import torch2jax
    if {used}:
        use(torch2jax)
import torch2jax
assert RuntimeError("x").args == ("x",)
use(torch2jax)
"""
    subprocess.run([sys.executable, "-P", "-c", code], check=True, timeout=180)


def test_runtime_error_is_pythons_own_outside_a_call():
    run_script(
        """
        import ctypes, os, random, sys
        def slots(kind):
            words = (ctypes.c_void_p * (type.__basicsize__ // 8)).from_address(id(kind))
            return words[37]  # tp_init
        seen = []
        def f(x):
            seen.append((os.urandom, random.Random.seed, sys.getprofile()))
            return x + 1
        step = jax.jit(jax.vmap(torch2jax(f)))
        for _ in range(3):
            assert slots(RuntimeError) == slots(ValueError) == slots(BaseException)
            step(jnp.ones((2, 99_999))).block_until_ready()
        assert set(seen) == {(os.urandom, random.Random.seed, None)}
        """
    )


@pytest.mark.parametrize("declared", [None, X[0, 0]])
def test_a_captured_tensor_that_was_permuted_before_a_second_pull_is_an_error(declared, jit):
    weights = torch.tensor([1.0, 2, 3])
    f = torch2jax(lambda x: (weights * x).sum(), output_shapes=declared)
    _, pull = jax.block_until_ready(jit(lambda x: jax.vjp(f, x))(jnp.ones(3)))
    assert_close(pull(1.0), [weights])
    weights.copy_(weights.flip(0))
    with pytest.raises(Exception, match="changed in place"):
        jax.block_until_ready(pull(1.0))
    set_tape_limit(0)
    try:
        assert_close(jit(jax.value_and_grad(f))(jnp.ones(3))[1], weights)
    finally:
        set_tape_limit(None)


def test_what_is_set_up_for_a_gradient_sees_inputs_that_require_grad(jit):
    kernels = {}

    def square(x):
        best = torch.square if x.requires_grad else lambda x: x.detach() ** 2
        return kernels.setdefault("square", best)(x).sum()

    assert_close(jit(jax.grad(torch2jax(square)))(X), 2 * X)


def test_a_metric_beside_a_loss_may_leave_autograd():
    metric = torch2jax(lambda x: torch.tensor(x.cpu().numpy().max(), device=x.device))
    step = jax.jit(jax.grad(lambda x: (x.sum(), metric(x)), has_aux=True))
    assert step(X)[1] == X.max()


def test_tracing_leaves_no_graph_on_a_buffer():
    class Averaging(nn.Linear):
        def forward(self, x):
            self.average.lerp_(y := super().forward(x), 0.1)
            return y

    net = Averaging(3, 2)
    net.average = nn.Buffer(torch.zeros(4, 2))
    jax.eval_shape(torch2jax(lambda x: net(x)), X)
    assert net.average.grad_fn is None and not net.average.any()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_tracing_does_not_make_a_module_seem_to_keep_its_weights(transform):
    apply, params, state = wrap_module(nn.Linear(3, 2))
    step = jax.jit(transform(lambda params: apply(params, state, X)[0].sum()))
    with mock.patch.object(UserFunction, "_refuse_change") as compare:
        for _ in range(3):
            step(params)
    assert not compare.called
