import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch
from support import normal
from torch_code import OldSine, through_numpy, with_backward

from torch2jax import __main__ as self_test
from torch2jax import check, torch2jax, wrap_module


def lines(report):
    return {line[2:15].strip(): line[15:] for line in str(report).splitlines()[1:]}


def test_a_plain_function_passes_on_the_fast_routes():
    f = torch2jax(lambda x, z, dim: (x.logsumexp(dim), z * z.abs(), x.argmax()))
    report = check(f, normal(0, 200, 100), normal(1, 3) + 1j, dim=0)
    found = lines(report)
    assert report and report.ok and all(line.startswith("ok") for line in found.values())
    assert "torch.func.vjp" in found["gradient"] and "batched" in found["vmap"]
    assert "argument x (args[0]) shared" in found["inputs"]


def test_the_report_says_why_a_slower_route_was_taken():
    report = check(torch2jax(lambda x: OldSine.apply(x.relu_())), normal(0, 200, 100))
    found = lines(report)
    assert report.ok
    assert "torch.autograd.grad" in found["gradient"] and "setup_context" in found["gradient"]
    assert "looped" in found["vmap"] and "writes to it" in found["inputs"]


def test_a_module_with_dropout_is_checked_with_its_key():
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    apply, params, state = wrap_module(net)
    report = check(apply, params, state, normal(0, 6, 3), rng=jax.random.key(0))
    assert all(line.startswith("ok") for line in lines(report).values()), report
    assert "rng=" in lines(check(apply, params, state, normal(0, 6, 3)))["gradient"]


def test_an_impure_function_fails():
    calls = []
    report = check(torch2jax(lambda x: calls.append(1) or x * len(calls)), jnp.ones(3))
    assert not report and "keeps state in calls" in repr(report)


def test_a_missing_derivative_is_reported_not_raised():
    square = with_backward(torch.square, lambda x, c: through_numpy(2 * x * c))
    found = lines(check(torch2jax(square), jnp.ones(5000)))
    assert found["gradient"].startswith("ok") and "cannot itself be" in found["forward mode"]


def test_only_a_wrapped_function_can_be_checked():
    with pytest.raises(TypeError, match="torch2jax or wrap_module"):
        check(torch.sin, jnp.ones(3))


@pytest.mark.parametrize(
    "name",
    [
        "the order of the streams",
        "a module's step",
        pytest.param("a compiled module", marks=pytest.mark.slow),
    ],
)
def test_what_the_self_test_runs_on_a_gpu_passes_on_any_device(name, capsys):
    assert self_test._test(jax.devices()[0], [name]), capsys.readouterr().out


@pytest.mark.parametrize("name", ["the order of the streams", "a module's step"])
def test_the_self_test_reports_a_stale_result(name, capsys, monkeypatch):
    monkeypatch.setattr(self_test, "torch2jax", lambda f: torch2jax(lambda x: f(x - 1)))
    monkeypatch.setattr(self_test, "wrap_module", lambda net: wrap_module(net.eval()))
    assert not self_test._test(jax.devices()[0], [name])
    assert f"{name}: FAILED: \n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "code", "expected"),
    [({"JAX_NUM_CPU_DEVICES": "2"}, 0, ":1 (cpu): ok"), ({"JAX_PLATFORMS": "absent"}, 1, "FAILED")],
)
def test_the_self_test(env, code, expected):
    done = subprocess.run(
        [sys.executable, "-P", "-m", "torch2jax"],
        capture_output=True,
        text=True,
        timeout=180,
        env={**os.environ, **env},
    )
    assert done.returncode == code and expected in done.stdout, done.stdout + done.stderr
    assert torch.__version__ in done.stdout and jax.__version__ in done.stdout
