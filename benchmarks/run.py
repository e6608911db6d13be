"""Measures torch2jax beside wrap-torch2jax, `jax.pure_callback` and plain torch."""

import argparse
import functools
import itertools
import math
import os
import pathlib
import platform
import re
import subprocess
from collections.abc import Callable, Iterator

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import host_bound as deep
import jax
import jax_in_torch
import lora
import sampling
import small_steps as small
import sweep
import torch
import whole_process
import workloads as w
from timing import CALLBACK, OURS, PEER, TORCH, WRAP_MODULE, Processes, Row, Work

partial = functools.partial
ON_GPU = w.DEVICE == "cuda"

# The name, the work, the contender that the target is a multiple of, and the target.
TIMED: list[tuple[str, Callable[[], Work], str, float | None]] = [
    ("sin, in a loop", w.sine_in_a_loop, PEER, 0.5),
    ("sin, one jit call", partial(w.sine_per_call, jit=True), PEER, 0.7),
    ("sin, eager", partial(w.sine_per_call, jit=False), PEER, 0.2),
    ("sin of 70 kB, in a loop", partial(w.sine_in_a_loop, 17_500, 100), PEER, 0.95),
    ("sin of 400 kB, in a loop", partial(w.sine_in_a_loop, 10**5, 20), PEER, 0.95),
    ("sin of 4 MB, in a loop", partial(w.sine_in_a_loop, 10**6, 10), PEER, 1.05),
    ("100 arrays, in a loop", w.many_arrays, PEER, 0.9),
    ("Descent, 1,000 floats", small.descent, PEER, 0.75),
    ("Descent, 100,000 floats", partial(small.descent, 100_000, 20), PEER, 0.9),
    ("Rollout", partial(small.rollout, frozen=False), PEER, 0.85),
    ("Rollout, frozen", partial(small.rollout, frozen=True), PEER, 1.15),
    ("Rollout's gradient", small.rollout_gradient, PEER, 0.8),
    ("Deep Llama step", partial(deep.step, deep.llama), TORCH, 1.25),
    ("Deep Llama step, beside a thread", partial(deep.step, deep.llama, True), TORCH, 1.25),
    ("Deep BERT step", partial(deep.step, deep.bert), TORCH, 1.35),
    ("Deep ResNet step", partial(deep.step, deep.resnet), TORCH, 1.45),
    ("Deep GRU step", partial(deep.step, deep.recurrent), TORCH, None),
    ("MLP step", partial(w.training_step, w.mlp), TORCH, 1.05 if ON_GPU else 1.25),
    ("Encoder step", partial(w.training_step, w.encoder), TORCH, 1.05 if ON_GPU else 1.15),
    ("MiniLM step", partial(w.training_step, w.minilm), TORCH, 1.08),
    ("Compiled encoder step", w.compiled_step, TORCH, 1.1),
    ("LoRA step", partial(lora.training_step, int8=False), TORCH, 1.05),
    ("LoRA step, int8", partial(lora.training_step, int8=True), TORCH, 1.05),
    ("MLP, as a Flax layer", partial(w.layer_step, w.flax_step), WRAP_MODULE, 1.05),
    ("MLP, as an Equinox layer", partial(w.layer_step, w.equinox_step), WRAP_MODULE, 1.05),
    ("KeOps step", w.keops_loss, TORCH, 1.08),
    ("vmap(grad), 1,024 rows", w.gradient_per_row, TORCH, 1.5),
    ("Categorical, 4,096 rows with a key each", sampling.actions, sampling.ONE_KEY, 3),
    ("Decoding a token of GPT-2", sampling.decoding, TORCH, 1.15),
    ("Per example, MLP", partial(w.gradient_per_example, w.mlp_with_dropout), TORCH, 3),
    ("Per example, encoder", partial(w.gradient_per_example, w.layer_with_dropout), TORCH, 3),
    ("Per example, narrow LSTM", partial(w.lstm_per_example, 32, 200), TORCH, 1),
    ("Per example, wide LSTM", partial(w.lstm_per_example, 128, 128), TORCH, 1),
    ("HVP, loss in torch", partial(w.hessian_product, loss_in_torch=True), TORCH, 1.3),
    ("HVP, loss in JAX", partial(w.hessian_product, loss_in_torch=False), TORCH, 1.3),
    ("jax2torch, gradient of 1,000 floats", jax_in_torch.small_gradient, jax_in_torch.RECIPE, 0.5),
    ("jax2torch, MLP step", jax_in_torch.training_step, jax_in_torch.JAX, 1.1),
    ("vmap(grad), 1,024 rows, looped", w.gradient_per_row_looped, TORCH, None),
    ("MLP, as a Flax layer under nnx.jit", partial(w.layer_step, w.nnx_step), WRAP_MODULE, None),
    ("Equinox, under filter_jit", partial(w.layer_step, w.filtered_step), WRAP_MODULE, None),
    ("1,000 arrays, in a loop", partial(w.many_arrays, 1000), PEER, None),
    ("vmap(grad), 10,240 rows", partial(w.gradient_per_row, 10_240, peer=False), TORCH, None),
]


def timed(name: str, make: Callable[[], Work], against: str, target: float, seconds: float) -> Row:
    with Processes() as processes:
        samples = processes.measure(make, seconds)
    ways = [samples.pop(way) for way in list(samples) if way.split(",")[0] == TORCH]
    if ways:
        samples[TORCH] = min(ways, key=min)
    return Row(name, samples, against, target)


def start_up(turns: int) -> Row:
    times = [
        [whole_process.start_up(which) for which in ("ours", "baseline")] for _ in range(turns)
    ]
    ours, baseline = map(list, zip(*times, strict=True))
    return Row("Start-up", {OURS: ours, TORCH: baseline}, TORCH, 1.2)


def first_gradient(turns: int) -> Row:
    times = [
        [whole_process.first_gradient(which) for which in ("ours", "peer")] for _ in range(turns)
    ]
    ours, peer = map(list, zip(*times, strict=True))
    return Row("Deep Llama, first gradient", {OURS: ours, PEER: peer}, PEER, 3)


def peak_of_doubling() -> Row:
    used, allowed = whole_process.peak("double")
    samples = {OURS: [used], "allowed": [allowed]}
    return Row("Peak memory, 2 * x on 1 GB", samples, "allowed", 1.0, "B")


def peak_of_minilm() -> Row:
    (used, copies), (plain, _) = whole_process.peak("minilm"), whole_process.peak("torch")
    samples = {OURS: [used], TORCH: [plain], "allowed": [plain + copies]}
    return Row("Peak memory, MiniLM step", samples, "allowed", 1.0, "B")


def rows(pattern: str, quick: bool, longest: float) -> Iterator[Row]:
    # A least time needs a quiet moment, and a long step needs a longer one.
    seconds = {name: 40.0 if "step" in name else 10.0 if goal else 5.0 for name, *_, goal in TIMED}
    seconds |= {name: 150.0 for name in seconds if "LoRA" in name}  # A step takes a second.
    longest = 1.0 if quick else longest
    jobs = {row[0]: partial(timed, *row, min(longest, seconds[row[0]])) for row in TIMED}
    jobs["Start-up"] = partial(start_up, 2 if quick else 7)
    jobs["Deep Llama, first gradient"] = partial(first_gradient, 1 if quick else 3)
    jobs |= {"Peak memory, 2 * x": peak_of_doubling, "Peak memory, MiniLM": peak_of_minilm}
    jobs["Peak memory, decoding"] = sampling.peak_of_decoding
    for first, int8 in itertools.product((False, True), repeat=2):
        jobs[f"Peak memory, LoRA, {first=}, {int8=}"] = partial(lora.peak_memory, int8, first)
    absent = False
    for name, job in jobs.items():
        if re.search(pattern, name) and not (absent and "MiniLM" in name):
            try:
                yield job()
            except (ImportError, OSError, subprocess.CalledProcessError) as error:
                # An optional library or model is absent.
                absent |= "MiniLM" in name
                print(f"| {name} | skipped: {str(error).splitlines()[0]} |", flush=True)


def cell(row: Row, contender: str) -> str:
    if contender not in row.samples:
        return ""
    least = row.least(contender)
    if row.unit == "B":
        return f"{least / 2**20:,.0f} MiB"
    scale, unit = next(u for u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "")) if least >= u[0])
    return f"{least / (scale or 1e-6):.3g} {unit or 'µs'} ({row.spread(contender):.2f})"


def line(row: Row) -> str:
    ratio, verdict = row.ratio(), ""
    if ratio is not None and row.target is not None:
        verdict = f"{row.target:g}, {'met' if ratio <= row.target else '**missed**'}"
    relative = (
        ""
        if ratio is None
        else f"{ratio:.2f} of {'the peer' if row.against == PEER else row.against}"
    )
    cells = [cell(row, contender) for contender in (OURS, PEER, CALLBACK, TORCH)]
    return f"| {' | '.join([row.name, *cells, relative, verdict])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take fewer samples")
    parser.add_argument("--longest", type=float, default=math.inf, help="seconds for any one row")
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--chart", type=pathlib.Path, help="draw the sweep of sizes to this file")
    arguments = parser.parse_args()

    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {torch.get_num_threads()} torch "
        f"threads; Python {platform.python_version()}, jax {jax.__version__}, torch "
        f"{torch.__version__}\nLeast time of one call; in brackets, the median over the least.\n"
    )
    print(f"| Work | {OURS} | {PEER} | {CALLBACK} | {TORCH} | Ratio | Target |\n{'|---' * 7}|")
    for row in rows(arguments.only, arguments.quick, arguments.longest):
        print(line(row), flush=True)
    if re.search(arguments.only, "Sweep"):
        curves = sweep.measure_curves(0.5 if arguments.quick else 2.0)
        for row in itertools.chain(*curves.values()):
            print(line(row), flush=True)
        if arguments.chart:
            sweep.draw(curves, arguments.chart)


if __name__ == "__main__":
    main()
