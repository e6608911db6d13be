import dataclasses
import gc
import os
import signal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
import torch
from modes import MODES

from torch2jax import _settings
from torch2jax._torch import torch_private

# Most of the suite's time is LLVM's, on JAX's own operators. These flags cut it to a third, and
# leave alone the passes that merge, drop and reorder calls. XLA aborts on a flag that it lacks.
QUICK_COMPILATION = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
if QUICK_COMPILATION not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{QUICK_COMPILATION} {os.environ.get('XLA_FLAGS', '')}".strip()

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")

ON_GPU = jax.default_backend() == "gpu" and torch.cuda.is_available()
if ON_GPU:
    # The plain-torch references, and the tensors that test functions capture, follow the arrays.
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False
else:
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.


@pytest.fixture(autouse=True, scope="module")
def cheap_collections():
    """Keeps `gc.collect` from walking all that earlier files imported and compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def optimized():
    """For the tests of XLA's passes, most of which the suite turns off."""
    flag = "jax_disable_most_optimizations"
    before = jax.config.values[flag]
    jax.config.update(flag, False)
    yield
    jax.config.update(flag, before)


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="take the CUDA path, simulated")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "rehearsal" and not config.getoption("rehearse")) or None


def pytest_configure(config):
    if config.getoption("rehearse"):
        config.pluginmanager.import_plugin("rehearsal.plugin")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") and (ON_GPU or item.config.getoption("rehearse")):
        pytest.skip(item.get_closest_marker("cpu_only").args[0])
    if item.get_closest_marker("cuda") and not ON_GPU:
        pytest.skip("needs a GPU that both JAX and torch see")
    for marker in item.iter_markers("needs_optimization"):
        assert marker.args and set(marker.args) <= set(_settings.OPTIMIZATIONS), marker
        if off := _settings.DISABLED.intersection(marker.args):
            pytest.skip(f"TORCH2JAX_DISABLE turns off {', '.join(sorted(off))}")
        if not torch_private.CAN_MOVE_STORAGE and "in_place_gradients" in marker.args:
            pytest.skip("this torch cannot re-point a storage, so it gets copies")


def pytest_runtest_logfinish():
    """A device-side assert would fail every later test. pytest-xdist replaces the process."""
    if ON_GPU and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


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


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
