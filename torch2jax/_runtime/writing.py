"""Runs a program and fills XLA's results from its own, whole or in chunks of rows."""

from collections.abc import Callable, Iterable, Sequence

import torch

from torch2jax._programs.attempt import Attempt
from torch2jax._programs.program import Indices, Program, Run, Spec, Tensors, replaced
from torch2jax._runtime.buffers import Buffers


def run_and_write(
    program: Program,
    attempt: Attempt,
    inputs: Tensors,
    buffers: Buffers,
    verify: Callable[[Tensors], None],
) -> None:
    """`verify` gets the results, before the last writing.

    To write a result that is a read-only input asks for its address, which counts as a refusal.
    """
    run = Run(attempt, attempt.plan.strategy)
    if program.rows:
        outputs = [buffers.output(index) for index in range(len(program.outputs))]
        run = run._replace(rows=_row_counts(program, [*inputs, *outputs]))
        if 0 in run.rows:
            for output in outputs:
                output.zero_()
            return None
        chunk_size = program.function.options.chunk_size
        if chunk_size and max(run.rows) > chunk_size:
            _write_in_chunks(program, run, inputs, outputs, chunk_size)
            return verify(outputs)
        del outputs
    results = program(run, inputs)
    verify(results)
    left: Iterable[tuple[int, torch.Tensor]] = enumerate(results)
    for plugin in attempt.plugins:
        left = plugin.results_to_write(dict(left)).items()
    for index, result in left:
        if not buffers.try_write(index, result):
            _write(buffers.output(index), result)
    return None


def _row_counts(program: Program, tensors: Tensors) -> Indices:
    """The sizes of the levels in this call's operands and results, which may be a shard."""
    sizes = list(program.rows)
    for spec, tensor in zip((*program.inputs, *program.outputs), tensors, strict=True):
        for axis, level in enumerate(spec.levels):
            sizes[level] = tensor.shape[axis]
    return tuple(sizes)


def _write_in_chunks(
    program: Program, run: Run, inputs: Tensors, outputs: Tensors, limit: int
) -> None:
    """Run `program` on at most `limit` rows of each level at a time, and fill `outputs`."""
    level = next((level for level, size in enumerate(run.rows) if size > limit), None)
    if level is None:
        for output, result in zip(outputs, program(run, inputs), strict=True):
            _write(output, result)
        return
    sums = {i: out for i, out in enumerate(outputs) if level not in program.outputs[i].levels}
    totals: dict[int, torch.Tensor] = {}
    for start in range(0, run.rows[level], limit):
        size = min(limit, run.rows[level] - start)
        parts = _narrowed(program.outputs, outputs, level, start, size)
        chunk = run._replace(rows=tuple(replaced(run.rows, (level,), (size,))))
        _write_in_chunks(
            program, chunk, _narrowed(program.inputs, inputs, level, start, size), parts, limit
        )
        for index, part in sums.items():
            wide = torch.float32 if part.itemsize < 4 else part.dtype
            totals[index] = totals[index].add_(part) if start else part.to(wide, copy=True)
    for index, total in totals.items():
        _write(sums[index], total)


def _narrowed(
    specs: Sequence[Spec], tensors: Tensors, level: int, start: int, size: int
) -> Tensors:
    return [
        tensor.narrow(spec.levels.index(level), start, size) if level in spec.levels else tensor
        for spec, tensor in zip(specs, tensors, strict=True)
    ]


def _write(output: torch.Tensor, result: torch.Tensor) -> None:
    assert output.shape == result.shape, (output.shape, result.shape)
    output.copy_(result.detach() if result.requires_grad else result)
