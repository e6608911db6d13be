"""Takes tasks through the bridge.

Tracing and compiling cost far more than a small operator does. So all tasks of an entry and a
column go through one wrapped function, whose arguments are theirs joined into a few vectors.
"""

import collections
import contextlib
import functools

import jax
import numpy as np
import torch

from conformance.cases import ROWS, as_real, as_vector, leaves
from conformance.columns import EACH, INNER, OUTER
from conformance.tasks import BOTH, variant
from torch2jax import torch2jax, wrap_module


class Carrier:
    """Lays the tasks' arguments out as named arrays, and splits an answer among the tasks."""

    def __init__(self, tasks):
        self.tasks, self.column = tasks, tasks[0].column
        self.raised = set()  # The tasks that raised on some route, which the bridge then left.
        self.misshapen = set()
        self.looped = False
        # The bridge differentiates a call that draws only if it has a key. Torch's own seeding
        # wrapper inside the entry then decides the draws, on both sides.
        self._key = np.zeros(2, np.uint32) if any(task.case.draws for task in tasks) else None
        self.x, self.fixed = collections.defaultdict(list), collections.defaultdict(list)
        for task in tasks:
            for index in range(len(task.masks)):
                table = self.x if index in task.case.moving else self.fixed
                table[f"{task.masks[index]} {self._group(task, index)}"].append((task, index))

    def answers(self, calls):
        """For each call of one compiled function, each task's answer."""
        column = self.column
        operands = [self._arrays(table, _rows) for table in (self.x, self.fixed)]
        cotangents = tangents = None
        if column.cotangents is not None:
            joined = np.concatenate([task.reference.cotangents for task in self.tasks], -1)
            cotangents = joined[column.cotangents]
        if column.tangents is not None:
            tangents = self._arrays(self.x, _tangents)
        transformed = functools.partial(column.transformed, self._wrapped())
        compiled = jax.jit(transformed, compiler_options=_quick_compilation())
        return [self._split(compiled(*operands, cotangents, tangents)) for _ in range(calls)]

    def _arrays(self, table, values):
        return {
            name: self._shaped(np.concatenate([values(*slot) for slot in slots], -1), slots)
            for name, slots in table.items()
        }

    def _examples(self):
        first = lambda task, index: task.case.variants[index][0].reshape(-1).numpy()
        return [self._arrays(table, first) for table in (self.x, self.fixed)]

    def _split(self, answer):
        if not self.column.by_argument:
            return _cut(np.asarray(answer), [task.reference.outputs for task in self.tasks])
        parts = {}
        for name, slots in self.x.items():
            array = self._flat(np.asarray(answer[name]), slots)
            parts.update(zip(slots, _cut(array, [_first(*s).numel() for s in slots]), strict=True))
        answers = []
        for task in self.tasks:
            own = [parts[task, index] for index in task.case.moving]
            if self.column.sums_rows:
                own = [np.broadcast_to(part, (ROWS, part.shape[-1])) for part in own]
            answers.append(np.concatenate(own, -1))
        return answers


class Pack(Carrier):
    """Many tasks as one function for `torch2jax`."""

    def _group(self, task, index):
        return str(_first(task, index).dtype)

    def _shaped(self, array, slots):
        return array

    _flat = _shaped

    def _wrapped(self):
        def pack(x, fixed):
            levels = torch._C._functorch.get_interpreter_stack() or ()
            self.looped = sum(level.key().name == "Vmap" for level in levels) < self.column.depth
            tensors = {}
            for table, vectors in ((self.x, x), (self.fixed, fixed)):
                for name, slots in table.items():
                    parts = vectors[name].split([_first(*slot).numel() for slot in slots])
                    tensors.update(zip(slots, parts, strict=True))
            results, errors = [], []
            for task in self.tasks:
                own = [tensors[task, i].view(_first(task, i).shape) for i in range(len(task.masks))]
                try:
                    found = task.case.results(own)
                except Exception as error:
                    self.raised.add(task)
                    errors.append(error)
                    continue
                # If a result should be empty and is not, the bridge sees that in the whole pack.
                if [r.shape for r in found] != task.case.shapes and task.reference.outputs:
                    self.misshapen.add(task)
                results += found
            if errors:
                raise errors[0]
            return as_vector(results)

        return functools.partial(torch2jax(_Opaque(pack), *self._examples()), rng=self._key)


class Alone(Carrier):
    """One task, whose arguments and results are the call's own.

    In a pack, torch makes every result and cotangent anew. That hides the faults of an operator
    that takes the address of XLA's memory, or that reads a row from the start of its storage.
    """

    def _group(self, task, index):
        return f"{index:03}"

    def _shaped(self, array, slots):
        return array.reshape((*array.shape[:-1], *_first(*slots[0]).shape))

    def _flat(self, array, slots):
        first = _first(*slots[0])
        return array.reshape(*array.shape[: array.ndim - first.dim()], first.numel())

    def _in_order(self, x, fixed):
        return [array for _, array in sorted((x | fixed).items(), key=lambda p: p[0][2:])]

    def _wrapped(self):
        call = self.tasks[0].case.call
        results = lambda tensors: [as_real(result) for result in leaves(call(tensors))]
        wrapped = torch2jax(_Opaque(results), self._in_order(*self._examples()))

        def f(x, fixed):
            found = wrapped(self._in_order(x, fixed), rng=self._key)
            return jax.numpy.concatenate([result.ravel().astype(float) for result in found])

        return f


class OneModule(Alone):
    """One task of a module for `wrap_module`, with each weight an array of its own."""

    def _wrapped(self):
        case = self.tasks[0].case
        names = [*dict(case.module.named_parameters()), *dict(case.module.named_buffers())]
        names = [f"inner.{name}" for name in names]
        examples = self._in_order(*self._examples())[len(names) :]
        apply, params, state = wrap_module(_AsVector(case), examples)

        def f(x, fixed):
            arrays = self._in_order(x, fixed)
            weights = dict(zip(names, arrays, strict=False))
            given = [{name: weights[name] for name in table} for table in (params, state)]
            vector, new = apply(*given, arrays[len(names) :], rng=self._key)
            updated = [new[name].ravel().astype(float) for name in names if name in state]
            return jax.numpy.concatenate([vector, *updated]) if updated else vector

        return f


class _Opaque:
    """Keeps the bridge from hashing the whole catalogue as a part of the function."""

    __slots__ = ("function",)

    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)


class _AsVector(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.inner, self.call = case.module, _Opaque(case.call_module)

    def forward(self, tensors):
        return as_vector(leaves(self.call(self.inner, tensors)))


@functools.cache
def _quick_compilation():
    """XLA compiles only a few sums around the calls. Not every version has every option."""
    wanted = {
        "xla_backend_optimization_level": 0,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_llvm_disable_expensive_passes": True,
    }
    accepted = {}
    for name, value in wanted.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value})()
            accepted[name] = value
    return accepted


def _first(task, index):
    return task.case.variants[index][0]


def _rows(task, index):
    values = [value.reshape(-1).numpy() for value in task.case.variants[index]]
    mask = task.masks[index]
    if mask == BOTH:
        return np.array([[values[variant(mask, i, j)] for j in EACH] for i in EACH])
    return np.array(values[:ROWS]) if mask in (OUTER, INNER) else values[0]


def _tangents(task, index):
    joined = task.reference.tangents[task.column.tangents]
    own = _cut(joined, task.reference.sizes)[task.case.moving.index(index)]
    return own.astype(_first(task, index).numpy().dtype)


def _cut(array, sizes):
    return np.split(array, np.cumsum(sizes)[:-1], -1)
