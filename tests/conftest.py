import dataclasses
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
import torch
from modes import MODES

from torch2jax import _settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")

ON_GPU = jax.default_backend() == "gpu" and torch.cuda.is_available()
if ON_GPU:
    # The plain-torch references, and the tensors that test functions capture, follow the arrays.
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not ON_GPU:
        pytest.skip("needs a GPU that both JAX and torch see")
    for marker in item.iter_markers("needs_optimization"):
        assert marker.args and set(marker.args) <= set(_settings.OPTIMIZATIONS), marker
        if off := _settings.DISABLED.intersection(marker.args):
            pytest.skip(f"TORCH2JAX_DISABLE turns off {', '.join(sorted(off))}")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "jit"])
def jit(request):
    """Runs a test both ways."""
    return jax.jit if request.param == "jit" else lambda f, **_: f


@pytest.fixture
def zero_thresholds(monkeypatch):
    """Makes every array count as large, in whatever the test wraps."""
    for field in dataclasses.fields(_settings.THRESHOLDS):
        monkeypatch.setattr(_settings.THRESHOLDS, field.name, 0)


@pytest.fixture(params=MODES, ids=str)
def mode(request):
    """Runs a test in every `modes.Mode`."""
    if request.param.large:
        request.getfixturevalue("zero_thresholds")
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
