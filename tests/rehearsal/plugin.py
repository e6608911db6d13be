"""What `pytest --rehearse` adds: every test runs on simulated GPUs, and fails on any race."""

import contextlib

import jax
import pytest

from rehearsal.parties import Rehearsal, hide_the_cpu_from_draws
from torch2jax import set_tape_limit

hide_the_cpu_from_draws()


@pytest.fixture(autouse=True)
def gpu(request):
    if "run_script" in request.function.__code__.co_names:
        pytest.skip("the simulation does not reach another process")
    with pytest.MonkeyPatch.context() as patch:
        rehearsal = Rehearsal(patch)
        yield rehearsal
        rehearsal.engine.thread.shutdown()
        for array in jax.live_arrays():  # A call that is still under way must not leave the GPU.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                array.block_until_ready()
        set_tape_limit(0)
        set_tape_limit(None)
    assert not rehearsal.machine.races


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    lines = [f"{step}: {waits}" for report in reports for step, waits in report.user_properties]
    if lines:
        terminalreporter.section("Host waits in a warm step, on simulated GPUs")
        terminalreporter.line("\n".join(lines))
