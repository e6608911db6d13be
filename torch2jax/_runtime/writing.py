"""Fills XLA's results from a program's, whole or in chunks of rows."""

from collections.abc import Sequence

import torch

from torch2jax import _native
from torch2jax._programs.program import Indices, Program, Run, Spec, Tensors, replaced


def row_counts(program: Program, tensors: Tensors) -> Indices:
    """The sizes of the levels in this call's operands and results, which may be a shard."""
    sizes = list(program.rows)
    if sizes:
        for spec, tensor in zip((*program.inputs, *program.outputs), tensors, strict=True):
            for axis, level in enumerate(spec.levels):
                sizes[level] = tensor.shape[axis]
    return tuple(sizes)


def write_in_chunks(
    program: Program, run: Run, inputs: Tensors, outputs: Tensors, limit: int
) -> None:
    """Run `program` on at most `limit` rows of each level at a time, and fill `outputs`."""
    level = next((level for level, size in enumerate(run.rows) if size > limit), None)
    if level is None:
        results, destinations = program(run, inputs), run.attempt.destinations
        left = destinations.still_to_write(results) if destinations else dict(enumerate(results))
        for index, result in left.items():
            write(outputs[index], result)
        return
    sums = {i: out for i, out in enumerate(outputs) if level not in program.outputs[i].levels}
    totals: dict[int, torch.Tensor] = {}
    for start in range(0, run.rows[level], limit):
        size = min(limit, run.rows[level] - start)
        parts = _narrowed(program.outputs, outputs, level, start, size)
        chunk = run._replace(rows=tuple(replaced(run.rows, (level,), (size,))))
        write_in_chunks(
            program, chunk, _narrowed(program.inputs, inputs, level, start, size), parts, limit
        )
        for index, part in sums.items():
            wide = torch.float32 if part.itemsize < 4 else part.dtype
            totals[index] = totals[index].add_(part) if start else part.to(wide, copy=True)
    for index, total in totals.items():
        write(sums[index], total)


def _narrowed(
    specs: Sequence[Spec], tensors: Tensors, level: int, start: int, size: int
) -> Tensors:
    return [
        tensor.narrow(spec.levels.index(level), start, size) if level in spec.levels else tensor
        for spec, tensor in zip(specs, tensors, strict=True)
    ]


def write(output: torch.Tensor, result: torch.Tensor) -> None:
    if not (output.is_cpu and output.is_contiguous() and _native.copy(output, result)):
        assert output.shape == result.shape, (output.shape, result.shape)
        output.copy_(result.detach() if result.requires_grad else result)
