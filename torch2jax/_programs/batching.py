"""Programs over a batch of rows."""

import functools

import torch

from torch2jax._programs import tape
from torch2jax._programs.derivatives import Linear, Taped
from torch2jax._programs.program import (
    Body,
    Derived,
    Indices,
    Program,
    Run,
    Spec,
    Tensors,
    pick,
    replaced,
)
from torch2jax._torch import randomness
from torch2jax._torch.tensors import unwrap


class Batched(Derived):
    """`inner` for each row of the operands at `mapped`. Every result gets the rows in front."""

    label = "vmap"

    def __init__(self, inner: Program, size: int, mapped: Indices) -> None:
        super().__init__(inner, size, mapped)
        self.size, self.mapped = size, mapped
        has_rows = set(mapped)

        def lifted(spec: Spec, batched: bool) -> Spec:
            levels = tuple(level + 1 for level in spec.levels)
            if batched:
                return spec._replace(shape=(size, *spec.shape), levels=(0, *levels))
            return spec._replace(levels=levels)

        self.inputs = tuple(lifted(spec, i in has_rows) for i, spec in enumerate(inner.inputs))
        self.outputs = tuple(lifted(spec, True) for spec in inner.outputs)
        self.rows = (size, *inner.rows)
        self.linear, self.skipped = inner.linear, inner.skipped
        self.can_push_by_pulls = inner.can_push_by_pulls
        self.by_user = user_batches(inner)

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        if self.by_user:
            return self._by_user(run, tensors)
        return self._map(self.inner.for_rows(run, tensors, self.mapped), run, tensors)

    def for_rows(self, run: Run, tensors: Tensors, varying: Indices) -> Body:
        if self.by_user:
            return self
        body = self.inner.for_rows(run, tensors, varying + self.mapped)
        return self if body is self.inner else functools.partial(self._map, body)

    def _map(self, body: Body, run: Run, tensors: Tensors) -> Tensors:
        size, loops = run.rows[0], run.strategy.loops
        strategy = run.strategy._replace(loops=max(loops - 1, 0))
        run = run._replace(rows=run.rows[1:], strategy=strategy)
        if loops or not (self.mapped or run.attempt.plan.rows_draw_without_key):
            return self._loop(body, run, tensors, size)
        return self._vmap(body, run._replace(vmapped=(*run.vmapped, size)), tensors)

    def _vmap(self, body: Body, run: Run, tensors: Tensors) -> Tensors:
        shared = self._written_without_rows()
        mapped = (*self.mapped, *shared)
        columns = list(map(_at_start_of_storage, pick(tensors, self.mapped)))
        columns += [tensors[i].expand(run.vmapped[-1], *tensors[i].shape) for i in shared]
        count = len(mapped)
        if run.attempt.plan.rows_draw_without_key:
            columns.append(torch.empty(run.vmapped[-1], device="cpu"))

        def for_row(*row: torch.Tensor) -> tuple[torch.Tensor, ...]:
            inside = run._replace(markers=(*run.markers, *row[count:]))
            return (*body(inside, replaced(tensors, mapped, row[:count])),)

        randomness.current().enter_vmap()
        results = torch.vmap(for_row)(*columns)
        return [
            tape.number_rows(result) if spec.is_token else result
            for spec, result in zip(self.outputs, results, strict=True)
        ]

    def _written_without_rows(self) -> Indices:
        """The unmapped operands that each row needs its own of. A counter is not among them: it
        is the same in all rows, and the function may read it."""
        function = self.function
        if not function.traits.writes_rows_to_inputs:
            return ()
        written = (function.updated_inputs | function.traits.written_inputs) - set(self.mapped)
        return tuple(i for i in sorted(written) if self.inputs[i].dtype.is_floating_point)

    def _loop(self, body: Body, run: Run, tensors: Tensors, size: int) -> Tensors:
        columns = {index: tensors[index].unbind() for index in self.mapped}
        if body is self.inner:
            for index in set(range(len(tensors))) - set(self.mapped):
                if (rows := self._rows_of_unmapped(index, tensors[index], size)) is not None:
                    columns[index] = rows
        results = []
        for row in range(size):
            operands = [_at_start_of_storage(rows[row]) for rows in columns.values()]
            results.append(body(run, replaced(tensors, tuple(columns), operands)))
        return [torch.stack([*map(_with_own_cotangent, ys)]) for ys in zip(*results, strict=True)]

    def _rows_of_unmapped(
        self, index: int, tensor: torch.Tensor, size: int
    ) -> tuple[torch.Tensor, ...] | None:
        """A tensor for each row, where the rows cannot all get this very one."""
        if tensor.requires_grad or unwrap(tensor) is not tensor:
            # One sum of the rows' gradients: adding them one by one in 16 bits would stall.
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            return tensor.expand(size, *tensor.shape).unbind() if is_narrow else None
        # If the function calls `backward`, an argument's `.grad` and hooks would carry over.
        is_argument = index >= self.function.weights
        return tuple(tensor.detach() for _ in range(size)) if is_argument else None

    def _by_user(self, run: Run, tensors: Tensors) -> Tensors:
        size, axis = run.rows[0], len(run.leading)
        tensors = list(map(_at_start_of_storage, tensors))
        for index in set(range(self.function.weights, len(tensors))) - set(self.mapped):
            tensor = tensors[index].unsqueeze(axis)
            if self.function.options.vmap_method == "broadcast_all":
                shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
                tensor = tensor.expand(shape).contiguous()
            tensors[index] = tensor
        return self.inner(run._replace(rows=run.rows[1:], leading=(*run.leading, size)), tensors)

    def transposed(self, results: Indices) -> Program:
        """Its results all have rows: the caller sums those of operands that had none."""
        inner = self.inner.transposed(results)
        mapped = (*(index for index in self.mapped if index < self.linear[0]), *inner.linear)
        return inner.derive(Batched, self.size, mapped)

    def untaped(self) -> Program:
        return self.inner.untaped().derive(Batched, self.size, self.mapped)

    def restricted(self, results: Indices) -> Program | None:
        inner = self.inner.restricted(results)
        return inner and inner.derive(Batched, self.size, self.mapped)


def _at_start_of_storage(rows: torch.Tensor) -> torch.Tensor:
    """A row or a chunk of rows, laid out as an operand of a call of its own would be.

    `as_strided` counts its offset from the start of the storage, so on a view of a later row it
    would read the first row.
    """
    return rows.clone() if rows.storage_offset() else rows


def _with_own_cotangent(row: torch.Tensor) -> torch.Tensor:
    """A row's result, whose cotangent will begin its storage as that of a call of its own would.

    The backward of `stack` gives each row a view of the batch's cotangent, from which a backward
    that uses `as_strided` would read the first row. A flip of no axes is a copy in both directions.
    """
    return row.flip(()) if row.requires_grad else row


class Shared(Derived):
    """One call that stands for many rows or devices, which is right only if it draws nothing."""

    label = "shared"

    def __init__(self, inner: Program) -> None:
        super().__init__(inner)
        self.shared = True

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        return self.inner(run, tensors)


def user_batches(program: Program) -> bool:
    """Whether a batch of `program` is one call of a function that takes the batch axis itself."""
    if isinstance(program, Batched):
        return program.by_user
    if isinstance(program, Shared):
        return user_batches(program.inner)
    function = program.function
    takes_batches = function.options.vmap_method in ("expand_dims", "broadcast_all")
    return program.is_plain and takes_batches and not function.seeded


def batched_by_user(program: Program, size: int) -> Program | None:
    """A batch of derivatives as the derivative of the user's own batch, every operand mapped."""
    if user_batches(program) and not program.function.weights:
        return program.derive(Batched, size, tuple(range(len(program.inputs))))
    if isinstance(program, Taped | Linear) and (inner := batched_by_user(program.inner, size)):
        return inner.derive(type(program), *program.args)
    return None
