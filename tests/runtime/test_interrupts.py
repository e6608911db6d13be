"""Ctrl-C at any moment leaves torch as it was, and every later gradient right."""

import copy
import gc
import os
import re
import sys
import threading

import jax
import jax.numpy as jnp
import pytest
import torch
from seeds import seeder
from support import assert_close, normal, run_script, tensor
from torch import nn

import torch2jax as package
from torch2jax import torch2jax, wrap_module
from torch2jax._torch.thread_state import PROCESS_LOCK

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="traces the main thread")

# The bridge's own lines, and those of the context managers that it relies on.
TRACED = (
    os.path.dirname(package.__file__),
    os.path.dirname(torch._functorch.__file__),
    os.path.join(os.path.dirname(torch.__file__), "autograd"),
    os.path.join(os.path.dirname(torch.__file__), "overrides.py"),
)
KEY = jax.random.key(0)


def torchs_state():
    private = torch._C
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": (torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()),
        "keys": str(private._dispatch_tls_local_include_set()),
        "excluded keys": str(private._dispatch_tls_local_exclude_set()),
        "levels": private._functorch.get_dynamic_layer_stack_depth(),
        "modes": (private._len_torch_function_stack(), private._len_torch_dispatch_stack()),
        "overrides": private._get_torch_function_state(),
        "hooks": private._autograd._saved_tensors_hooks_is_enabled(),
        "threads": private._is_multithreading_enabled(),
        "script": private._get_graph_executor_optimize(),
        "generator": (type(torch.random), vars(torch.random)["default_generator"]),
        "draws": torch.get_rng_state().numpy().tobytes(),
        "attention": (
            torch.backends.mha.get_fastpath_enabled(),
            torch.backends.cuda.flash_sdp_enabled(),
        ),
        "patches": (torch.utils.checkpoint.check_backward_validity, threading.Condition.__enter__),
        "lock": PROCESS_LOCK._is_owned(),
        "jax": jax.no_execution.value,
    }


def traced(action, on_line):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        if event == "line":
            on_line((frame.f_code, frame.f_lasti))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        jax.block_until_ready(action())
    finally:
        sys.settrace(previous)


def interrupt_at(place, action):
    """Returns whether the place was reached."""
    reached = []

    def on_line(here):
        if here == place:
            reached.append(here)
            raise KeyboardInterrupt

    try:
        traced(action, on_line)
    except KeyboardInterrupt:
        return True
    except (RuntimeError, ValueError) as error:  # XLA's error, and then the signal anew.
        assert "KeyboardInterrupt" in str(error)
        with pytest.raises(KeyboardInterrupt):
            threading.Event().wait(5)
    return bool(reached)


def places_in(action):
    places = {}
    traced(action, lambda place: places.setdefault(place))
    return list(places)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(4, 1, 0.25), nn.BatchNorm1d(4)

    def forward(self, x):
        return nn.functional.dropout(self.norm(self.attention(x, x, x)[0]), 0.25).square().sum()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("case", "files"),  # The later cases leave out the files in which they add no new lines.
    [
        ("jit", ""),
        ("jit, large", "input_guard|_optimizations"),
        pytest.param("eager", "_api|_jax|_tracing", marks=pytest.mark.slow),
        pytest.param("hessian", "_optimizations|derivatives|graph", marks=pytest.mark.slow),
        pytest.param("rows", "batching|vmap|torch2jax/_torch", marks=pytest.mark.slow),
    ],
)
def test_an_interrupt_at_each_line_of_a_step_spoils_nothing(case, files, request, monkeypatch):
    if "large" in case:
        request.getfixturevalue("zero_thresholds")
    monkeypatch.setattr(package._settings, "DISABLED", {"worker_thread"})  # It is not traced.
    net, x = Net(), normal(0, 3, 4)
    apply, params, state = wrap_module(net)
    loss = lambda params, x=x: apply(params, state, x, rng=KEY)[0]
    step = {
        "eager": jax.value_and_grad(loss),
        "hessian": jax.jit(lambda p: jax.jvp(jax.value_and_grad(loss), (p,), (p,))),
        "rows": jax.jit(lambda p: jax.vmap(jax.grad(loss), (None, 0))(p, jnp.stack([x, -x]))),
    }.get(case, jax.jit(jax.value_and_grad(loss)))
    action = lambda: step(params)

    twin = copy.deepcopy(net)
    seeder(KEY)()
    twin(tensor(x)).backward()
    assert_close(jax.grad(loss)(params), {n: p.grad for n, p in twin.named_parameters()}, 1e-4)

    expected = [jax.block_until_ready(action()) for _ in range(3)][-1]
    places = [place for place in places_in(action) if re.search(files, place[0].co_filename)]
    before, reached = torchs_state(), 0
    for place in places:
        reached += interrupt_at(place, action)
        assert torchs_state() == before, place
        assert_close(action(), expected, 1e-4)
    gc.collect()
    # Where the optimizations are off, or torch is too old for them, only the input guard is left.
    least = 50 if "large" in case else 100
    assert torchs_state() == before and reached > max(least, 0.9 * len(places))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_each_line_of_a_first_call_spoils_nothing():
    def fresh():
        f = jax.value_and_grad(torch2jax(lambda x: x.relu_().sin().sum()))
        return lambda: f(x)

    x = jnp.array([0.5, -1.0])
    fresh()()
    before = torchs_state()
    places = [p for p in places_in(fresh()) if "_runtime" in p[0].co_filename]
    for place in places[::3]:
        action = fresh()
        interrupt_at(place, action)
        assert torchs_state() == before, place
        assert_close(action(), (jnp.sin(0.5), jnp.array([jnp.cos(0.5), 0])))


@pytest.mark.slow
def test_real_signals_at_random_moments_spoil_nothing():
    run_script(
        """
        import random, signal, sys, time
        sys.path.append("runtime")
        from test_interrupts import KEY, Net, assert_close, normal, torchs_state

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        sys.unraisablehook = lambda _: None
        apply, params, state = wrap_module(Net())
        x = normal(0, 3, 4)
        step = jax.jit(jax.grad(lambda params: apply(params, state, x, rng=KEY)[0]))
        expected, before = jax.block_until_ready(step(params)), torchs_state()
        random.seed(0)
        for _ in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
                for _ in range(20):
                    jax.block_until_ready(step(params))
                time.sleep(0.01)
            except KeyboardInterrupt:
                pass
            assert torchs_state() == before
            assert_close(step(params), expected)
        """
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "action",
    [
        "jax.eval_shape(torch2jax(lambda x: net(x)), x)",
        "jax.eval_shape(torch2jax(net.eval()), x)",
        "wrap_module(net)",
    ],
    ids=["closure", "frozen", "wrapping"],
)
def test_real_signals_outside_a_call_leave_torch_as_it_was(action):
    run_script(
        f"""
        import random, signal, sys, timeit
        sys.path.append("runtime")
        from test_interrupts import normal, torch2jax, torchs_state, wrap_module

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None
        net = torch.nn.Sequential(*(torch.nn.BatchNorm1d(4) for _ in range(8)))
        x = normal(0, 3, 4)
        action = lambda: {action}
        seconds, before = min(timeit.repeat(action, number=1)), torchs_state()
        random.seed(0)
        interrupts = []  # Kept, with their frames, as a notebook keeps the last one.
        while len(interrupts) < 400:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, seconds))
                action()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)
            assert torchs_state() == before
        """
    )
