"""The rehearsal can fail: with any one wait or precaution taken out of the source, a test does."""

import inspect
import pathlib
import re
import textwrap

import jax
import numpy as np
import pytest

import torch2jax
from rehearsal import test_converters as converters
from rehearsal import test_jax2torch_order as jax_in_torch
from rehearsal import test_order as order
from rehearsal import test_torch_on_a_gpu as on_gpu
from rehearsal import test_waits as waits
from torch2jax._jax import convert
from torch2jax._jax2torch import autograd
from torch2jax._runtime import conditions
from torch2jax._torch import late_checks
from torch2jax._torch.devices import Cuda
from torch2jax._torch.randomness import Draws

WAIT = "default.wait_stream(other)"
WAIT_BACK = "undo.append(functools.partial(other.wait_stream, default))"

# The function, what is replaced in it and by what, and the test that must then fail.
REMOVALS = {
    "torch waits for XLA": (
        (Cuda.enter, WAIT, f"other is self._xla or {WAIT}"),
        order.test_results_are_ordered_between_their_producer_and_their_consumer,
    ),
    "XLA waits for torch": (
        (Cuda.enter, WAIT_BACK, f"other is self._xla or {WAIT_BACK}"),
        order.test_results_are_ordered_between_their_producer_and_their_consumer,
    ),
    "XLA waits for torch after an error": (
        (Cuda.enter, WAIT_BACK, "self.finish = functools.partial(other.wait_stream, default)"),
        order.test_a_call_that_raises_leaves_no_work_behind_on_xlas_memory,
    ),
    "torch waits for the caller": (
        (Cuda.enter, WAIT, f"other is callers or {WAIT}"),
        order.test_a_call_is_ordered_with_the_callers_own_stream,
    ),
    "the caller waits for torch": (
        (Cuda.enter, WAIT_BACK, f"other is callers or {WAIT_BACK}"),
        order.test_a_call_is_ordered_with_the_callers_own_stream,
    ),
    "several GPUs wait": (
        (Cuda.prepare_for_lock, "torch.cuda.synchronize(self.ordinal)", "pass"),
        order.test_keops_does_not_hold_the_gil_while_a_collective_waits_for_another_gpu,
    ),
    "several GPUs wait for collectives too": (
        (Cuda.prepare_for_lock, "torch.cuda.synchronize(self.ordinal)", "self._xla.synchronize()"),
        order.test_keops_does_not_hold_the_gil_while_a_collective_waits_for_another_gpu,
    ),
    "the event follows the verdicts": (
        (late_checks.LateChecks.send, "stream.record_event()", "torch.cuda.past_event()"),
        waits.test_a_counter_that_overflows_fails_a_later_call,
    ),
    "verdicts are read after their event": (
        (late_checks.raise_what_has_arrived, "arrival.query()", "True"),
        waits.test_a_counter_that_overflows_fails_a_later_call,
    ),
    "the exit waits for the verdicts": (
        (late_checks.raise_the_rest, "arrival.synchronize()", "pass"),
        waits.test_a_counter_that_overflows_in_the_last_call_is_reported_at_exit,
    ),
    "j2t waits for its copy": (
        (convert.j2t, "torch.cuda.current_stream(copied.device).synchronize()", "pass"),
        converters.test_jax_may_reuse_an_arrays_memory_once_j2t_has_returned,
    ),
    "jax2torch waits until XLA has read the tensors": (
        (autograd.run, "jax.block_until_ready((outputs, kept))", "pass"),
        jax_in_torch.test_an_input_may_be_overwritten_as_soon_as_the_call_returns,
    ),
    "cuDNN is made to draw": (
        (Draws.install, "self._on_device.set_offset(self._offset)", "pass"),
        on_gpu.test_a_gradient_through_cudnns_dropout_needs_a_key_once_that_has_a_state,
    ),
    "calls take turns at the generator": (
        (conditions.uses_generator, "function = program.function", "return False"),
        on_gpu.test_unlocked_calls_on_other_threads_do_not_disturb_a_keyed_draw,
    ),
    "a backward stays on the call's thread": (
        (Cuda.prepare_thread, "torch.autograd.set_multithreading_enabled(False)", "pass"),
        on_gpu.test_a_wrapped_call_from_a_backward_is_refused_and_does_not_wait_for_the_lock,
    ),
}


def rewrite(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function)).removeprefix("@atexit.register")
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, made := {})
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)


@pytest.mark.parametrize("name", REMOVALS)
def test_a_test_fails_without_it(gpu, monkeypatch, name):
    change, test = REMOVALS[name]
    rewrite(monkeypatch, *change)
    failures = (AssertionError, RuntimeError, ValueError, pytest.fail.Exception)
    with pytest.raises(failures) as failure:
        test(gpu)
        assert not gpu.machine.races
    assert not re.search("(Name|Attribute|Type)Error", str(failure.value)), "a faulty removal"
    gpu.machine.races.clear()


def test_every_wait_in_the_package_has_a_removal():
    package, removed = pathlib.Path(torch2jax.__file__).parent, [c[1] for c, _ in REMOVALS.values()]
    others = [
        path.name
        for path in package.rglob("*.py")
        for line in path.read_text().splitlines()
        if re.search(r"\.(wait_stream|wait_event|record_event|synchronize|query)\b", line)
        and not any(old in line for old in removed)
    ]
    assert others == []


@pytest.mark.parametrize(
    ("old", "new"),
    [(WAIT, "pass"), ("set_stream(default)", "set_stream(self._xla or default)")],
    ids=["no wait for XLA", "torch on XLA's stream"],
)
def test_a_keops_loss_is_nan_without_its_order(gpu, monkeypatch, old, new):
    step = order.keops_steps(gpu)
    assert step(1.0)[0] == step(1.0)[0] == 4
    rewrite(monkeypatch, Cuda.enter, old, new)
    assert np.isnan(jax.device_get(step(2.0)[0]))
    gpu.machine.races.clear()
