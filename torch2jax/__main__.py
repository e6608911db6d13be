"""`python -m torch2jax`: prints versions and devices, and tests the bridge on each device."""

import copy
import platform
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import torch
from torch import nn

from torch2jax import __version__, _native, j2t, jax2torch, torch2jax, wrap_module
from torch2jax._jax.convert import torch_device
from torch2jax._settings import THRESHOLDS

_Weights = dict[str, jax.Array]


def _batched_gradient(device: torch.device) -> None:
    f = torch2jax(lambda x: (x * x.sin()).sum())
    x = np.linspace(-1, 1, 2 * THRESHOLDS.copied_input_bytes, dtype=np.float32).reshape(2, -1)
    step = jax.jit(jax.vmap(jax.value_and_grad(f)))
    for _ in range(2):  # The second call shares its input.
        values, gradients = step(jnp.asarray(x))
        np.testing.assert_allclose(values, (x * np.sin(x)).sum(1), rtol=1e-4)
        np.testing.assert_allclose(gradients, np.sin(x) + x * np.cos(x), atol=1e-5)


def _stream_order(device: torch.device) -> None:
    """Each side makes its result late, so a reader that did not wait would find older values."""
    size = 4096 if device.type == "cuda" else 8

    def late_in_jax(x: jax.Array) -> jax.Array:
        ballast = jnp.sin(x[0] + jnp.arange(size * size).reshape(size, size))
        return x + 1 + 0 * (ballast @ ballast).sum()

    def late_in_torch(x: torch.Tensor) -> torch.Tensor:
        ballast = x.new_ones(size, size)
        return 2 * x + 0 * (ballast @ ballast).sum()

    inside_jax, inside_torch = torch2jax(late_in_torch), jax2torch(late_in_jax)
    step = jax.jit(lambda x: inside_jax(late_in_jax(x)) + 1)
    starts = [np.full(256, start, np.float32) for start in range(20)]
    from_jax = [step(start) for start in starts]  # Nothing waits between these.
    from_torch = [inside_torch(late_in_torch(j2t(start).to(device))) + 1 for start in starts]
    np.testing.assert_array_equal(from_jax, 2 * np.stack(starts) + 3)
    np.testing.assert_array_equal(torch.stack(from_torch).cpu(), 2 * np.stack(starts) + 2)


def _compare_steps(net: nn.Module, twin: nn.Module, device: torch.device) -> None:
    """Three steps of descent, since later calls take other ways than the first."""
    apply, params, state = wrap_module(net)
    x = torch.randn(32, 256, device=device)

    def loss(params: _Weights, state: _Weights, x: jax.Array) -> tuple[jax.Array, _Weights]:
        y, state = apply(params, state, x)
        return jnp.mean(jnp.sin(y)), state

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(3):
        grads, state = gradient(params, state, x.cpu().numpy())
        params = jax.tree.map(lambda weight, slope: weight - 0.5 * slope, params, grads)
        optimizer.zero_grad()
        twin(x).sin().mean().backward()
        optimizer.step()
    for name, expected in twin.state_dict().items():
        found = (params | state)[name]
        np.testing.assert_allclose(found, expected.cpu(), rtol=1e-3, atol=1e-4, err_msg=name)


def _module_step(device: torch.device) -> None:
    net = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Linear(256, 4))
    _compare_steps(net.to(device), copy.deepcopy(net), device)


def _compiled_module(device: torch.device) -> None:
    net = nn.Sequential(nn.Linear(256, 256), nn.Tanh()).to(device)
    twin = copy.deepcopy(net)
    net.compile()
    _compare_steps(net, twin, device)


_TESTS: dict[str, Callable[[torch.device], None]] = {
    "a batched gradient": _batched_gradient,
    "the order of the streams": _stream_order,
    "a module's step": _module_step,
    "a compiled module": _compiled_module,
}


def _test(device: jax.Device, names: list[str]) -> bool:
    """Whether all of these tests pass. Each is named before it runs, in case it crashes."""
    print(f"Testing {device}")
    passed = True
    for name in names:
        print(f"  {name}: ", end="", flush=True)
        try:
            torch.manual_seed(0)
            with jax.default_device(device):
                _TESTS[name](torch_device(device))
            print("ok")
        except Exception as error:
            print(f"FAILED: {error}")
            passed = False
    print(f"{device} ({device.device_kind}): {'ok' if passed else 'FAILED'}")
    return passed


def main() -> int:
    print(f"torch2jax {__version__}, built on jaxlib {_native.JAXLIB_VERSION}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"jax {jax.__version__}, jaxlib {jaxlib.__version__}")
    print(f"torch {torch.__version__}, which sees {torch.cuda.device_count()} GPUs")
    try:
        devices = jax.local_devices()
    except Exception as error:
        print(f"FAILED: JAX cannot start: {error or type(error).__name__}. Check JAX_PLATFORMS.")
        return 1
    if devices[0].platform == "cpu" and torch.cuda.device_count():
        print("JAX sees no GPU, so calls run on the CPU. For the GPU, install JAX's CUDA plugin.")
    elif devices[0].platform != "cpu" and "cpu" in (jax.config.values["jax_platforms"] or "cpu"):
        devices += jax.local_devices(backend="cpu")
    # Compiling takes most of the time, so only the first GPU gets every test.
    first_gpu = next((device for device in devices if device.platform != "cpu"), None)
    passed = [_test(each, [*_TESTS] if each is first_gpu else [*_TESTS][:1]) for each in devices]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
