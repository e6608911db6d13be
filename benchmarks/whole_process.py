"""What only a process of its own can measure: start-up, a first gradient and peak memory."""

import gc
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

_START = "import jax, torch; {}(jax.numpy.ones(16)).block_until_ready()"
START_UP = {
    "ours": "from torch2jax import torch2jax; " + _START.format("jax.jit(torch2jax(torch.sin))"),
    "baseline": _START.format("jax.jit(jax.numpy.sin)"),
}


def start_up(which: str) -> float:
    start = time.time()
    code = f"{START_UP[which]}; import time; print(time.time())"
    return float(subprocess.check_output([sys.executable, "-P", "-c", code], text=True)) - start


def first_gradient(which: str) -> float:
    """The seconds from a model in torch to its first gradient in JAX, for "ours" or the "peer"."""
    command = [sys.executable, __file__, "first gradient", which]
    return float(subprocess.check_output(command, text=True).split()[-1])


def _time_first_gradient(which: str) -> float:
    import host_bound
    import jax
    import workloads as w

    make_step = {"ours": w.our_step, "peer": w.peer_step}[which]
    # Libraries load, and the peer's extension compiles, when they are first used.
    jax.block_until_ready(make_step(*w.mlp())())
    net, x = host_bound.llama()
    w.torch_step(net, x)()
    gc.collect()  # Or the imports would decide which side meets the next full collection.
    start = time.perf_counter()
    jax.block_until_ready(make_step(net, x)())
    return time.perf_counter() - start


def peak(which: str) -> tuple[float, float]:
    """The work's peak bytes and what its target allows beyond the baseline, in whole MiB."""
    output = subprocess.check_output([sys.executable, __file__, which], text=True)
    used, allowance = (round(int(n) / 2**20) * 2**20 for n in output.splitlines()[-1].split())
    return used, allowance


def _status(field: str) -> int:
    text = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", text)[1])


def _peak_during(step: Callable[[], Any]) -> int:
    """The most memory that a step holds above what is held before it, once it is warm."""
    import ctypes

    import jax
    import torch

    for _ in range(2):
        jax.block_until_ready(step())
    if jax.default_backend() == "gpu":
        # XLA's peak cannot be reset, but the warm-up gave it the same work.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + jax.devices()[0].memory_stats()["bytes_in_use"]
        result = jax.block_until_ready(step())
        xla = jax.devices()[0].memory_stats()["bytes_in_use"]
        del result
        return torch.cuda.max_memory_allocated() + xla - before
    ctypes.CDLL(None).malloc_trim(0)
    before = _status("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    jax.block_until_ready(step())
    return _status("VmHWM") - before


def _measure(which: str) -> tuple[int, int]:
    import ctypes

    import jax
    import workloads

    from torch2jax import torch2jax

    # With a fixed threshold, glibc returns each freed tensor, so the peak is what is in use.
    ctypes.CDLL(None).mallopt(-3, 1 << 17)
    if which == "double":
        x, double = jax.numpy.ones(1 << 28), jax.jit(torch2jax(lambda x: 2 * x))
        return x.nbytes + _peak_during(lambda: double(x)), 3 * x.nbytes
    net, x = workloads.minilm()
    weights = sum(weight.nbytes for weight in net.parameters())
    step = workloads.our_step if which == "minilm" else workloads.torch_step
    # The module's weights are there on both sides. JAX's copy of them counts against us.
    return _peak_during(step(net, x)) + weights * (2 if which == "minilm" else 1), 2 * weights


if __name__ == "__main__":
    if sys.argv[1] == "first gradient":
        print(_time_first_gradient(sys.argv[2]))
    else:
        print(*_measure(sys.argv[1]))
