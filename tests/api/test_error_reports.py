"""An error from inside a call shows the cause and the user's frames, and little else."""

import logging
import re
import traceback

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from torch2jax import torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning", "ignore:.*vmap")

NANS = jnp.full((200, 3), jnp.nan)
DISPATCH = r"torch2jax/_(calling|programs|modules)|torch/(_|autograd|nn/modules/(module|container))"


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """As by default. The first `torch.compile` in a process switches that off."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


class Density(nn.Module):
    def forward(self, x):
        return Normal(x, 1.0).log_prob(torch.zeros(())).sum()


def failure_of(f, *args):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        jax.block_until_ready(f(*args))
    return caught.value


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.vmap, jax.hessian])
def test_a_deep_models_error_is_short_and_shows_the_users_line(jit, transform):
    net = Density()
    for _ in range(8):
        net = nn.Sequential(nn.Identity(), net)
    apply, params, state = wrap_module(net)
    text = str(failure_of(jit(transform(lambda x: apply(params, state, x)[0])), NANS))
    assert len(text) < 2500 and not re.search(DISPATCH, text)
    assert text.count("Expected parameter loc") == text.count("return Normal(x, 1.0)") == 1
    assert "validate_args=False" in text


def test_a_nan_sample_names_the_option_with_which_it_gives_nan(jit):
    def density(x, **options):
        return Normal(0.0, 1.0, **options).log_prob(x)

    assert "validate_args=False" in str(failure_of(jit(torch2jax(density)), NANS))
    assert jnp.isnan(torch2jax(density)(NANS, validate_args=False)).all()


def test_the_cause_that_python_prints_while_tracing_has_only_the_users_frames():
    error = failure_of(jax.jit(torch2jax(nn.Sequential(nn.Linear(3, 3)))), jnp.ones(4))
    printed = "".join(traceback.format_exception(error))
    assert "shapes cannot be multiplied" in printed and "F.linear(input" in printed
    assert not re.search(DISPATCH, printed)


def test_causes_and_notes_are_kept(jit):
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError as cause:
            error = ValueError("no factor")
            error.add_note("Add jitter.")
            raise error from cause

    text = str(failure_of(jit(torch2jax(factor, jnp.eye(2))), -jnp.eye(2)))
    parts = (
        "no factor",
        "Add jitter.",
        "raise error from",
        "not positive-definite",
        "cholesky(matrix)",
    )
    assert re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def test_the_try_on_fake_tensors_logs_nothing(caplog):
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    try:
        failure_of(jax.jit(torch2jax(lambda x: x @ x)), jnp.ones((2, 3)))
        assert not caplog.records
        with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
        assert caplog.records, "the user's own fake tensors still log"
    finally:
        logger.removeHandler(caplog.handler)
