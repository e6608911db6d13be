"""`python -m torch2jax`: prints versions and devices, and tests the bridge on each device."""

import platform
import sys

import jax
import jaxlib
import numpy as np
import torch

from torch2jax import __version__, _native, torch2jax
from torch2jax._settings import THRESHOLDS


def _self_test(device: jax.Device) -> None:
    f = torch2jax(lambda x: (x * x.sin()).sum())
    x = np.linspace(-1, 1, 2 * THRESHOLDS.copied_input_bytes, dtype=np.float32).reshape(2, -1)
    with jax.default_device(device):
        step = jax.jit(jax.vmap(jax.value_and_grad(f)))
        for _ in range(2):  # The second call shares its input.
            values, gradients = step(jax.device_put(x, device))
            np.testing.assert_allclose(values, (x * np.sin(x)).sum(1), rtol=1e-4)
            np.testing.assert_allclose(gradients, np.sin(x) + x * np.cos(x), atol=1e-5)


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
    failed = False
    for device in devices:
        try:
            _self_test(device)
            print(f"{device} ({device.device_kind}): ok")
        except Exception as error:
            print(f"{device} ({device.device_kind}): FAILED: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
