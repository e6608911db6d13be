"""From one call's arguments to the program that serves all calls like it."""

import dataclasses
import math
import weakref
from collections.abc import Sequence

import jax
import numpy as np
import torch
from jax.tree_util import KeyPath, PyTreeDef

from torch2jax import _dtypes
from torch2jax._jax import jax_private, primitive
from torch2jax._options import Options
from torch2jax._programs.program import Indices, Spec
from torch2jax._programs.user_function import UserFunction
from torch2jax._tracing import numbers, sparse, trees
from torch2jax._tracing.arguments import Call, Examples
from torch2jax._tracing.calling import Caller, Target
from torch2jax._tracing.containers import Place
from torch2jax._tracing.declared import declared_outputs
from torch2jax._tracing.probe import Sample, SampleValue, device_of, probe
from torch2jax._tracing.results import Expected, Output
from torch2jax._tracing.statics import Snapshot


@dataclasses.dataclass
class Signature:
    function: UserFunction
    structure: PyTreeDef  # Of the result.
    updated: Indices  # The weights whose new values follow the result's leaves.
    executables: primitive.Executables
    statics: Snapshot


def build(target: Target, options: Options, examples: Examples, call: Call) -> Signature:
    x64 = jax_private.x64_flag.value
    slots = tuple(i for i, leaf in enumerate(call.leaves) if isinstance(leaf, trees.ARRAY_TYPES))
    statics = Snapshot([None if i in slots else leaf for i, leaf in enumerate(call.leaves)])
    caller = Caller(target, call.structure, statics, slots)
    inputs, samples = _operands(target, options, examples, call, slots)
    _add_sparse_stand_ins(caller, call, slots, samples)

    key = [Spec("rng", call.operands[-1].shape, torch.uint32)] if call.seeded else []
    function = UserFunction(
        caller,
        options,
        (*inputs, *key),
        widened={i: s.dtype for i, s in enumerate(samples) if s.dtype != inputs[i].dtype},
        weights=len(target.weights),
        seeded=call.seeded,
        x64=x64,
    )

    state = [index for index, weight in enumerate(target.weights) if not weight.trainable]
    changing = {*target.volatile, *(state if options.copy_inputs else ())}
    if options.output_shapes is None:
        real = all(jax_private.concrete_value(operand) is not None for operand in call.operands)
        findings, loose = probe(function, caller, samples, device_of(call.operands), real), False
        _leave_room(findings.outputs, findings.structure, caller, call)
    else:
        findings, loose = declared_outputs(
            options, call, statics.leaves, slots, inputs[len(target.weights) :]
        )
    if function.traits.draws is None:  # Only a run on real values shows which buffers change.
        changing |= {index for index in state if target.weights[index].is_buffer}
    changing |= {*function.traits.written_inputs, *findings.rebound}
    updated = tuple(index for index in state if index in changing)
    declared = options.output_shapes is not None
    caller.expect(Expected(findings.structure, findings.outputs, declared, loose), updated)
    if caller.uses_sparse:  # `torch.func` has no rules for sparse tensors.
        function.options = dataclasses.replace(
            options, use_torch_vjp=False, vmap_method="sequential"
        )

    outputs = [
        Spec(name, shape, _dtypes.canonical(dtype, x64), differentiable=_dtypes.is_inexact(dtype))
        for name, shape, dtype in findings.outputs
    ]
    function.outputs = (*outputs, *(inputs[index] for index in updated))
    function.updated_inputs = frozenset(updated)
    executables = primitive.Executables()
    function.eager = weakref.ref(executables)
    return Signature(function, findings.structure, updated, executables, statics)


def _operands(
    target: Target, options: Options, examples: Examples, call: Call, slots: Indices
) -> tuple[list[Spec], list[Sample]]:
    """Each operand as JAX holds it, and as the function gets it."""
    described: list[tuple[str, Sample | None, bool]] = [
        (
            f"{'params' if weight.trainable else 'state'}[{weight.name!r}]",
            Sample(tuple(weight.example.shape), weight.example.dtype, weight.example),
            weight.trainable,
        )
        for weight in target.weights
    ]
    paths = [path for path, _ in jax.tree.flatten_with_path(call.arguments)[0]]
    for slot in slots:
        path = paths[slot]
        example = _counter(path) or examples.find(path)
        described.append((examples.name(path), example, _is_differentiable(options, paths, slot)))

    x64 = jax_private.x64_flag.value
    specs, samples = [], []
    for operand, (name, example, trainable) in zip(call.operands, described, strict=False):
        dtype = _dtypes.to_torch(operand.dtype, f"{target.name}: {name}")
        if not all(isinstance(size, int) for size in operand.shape):
            raise TypeError(f"{target.name}: {name} has a symbolic shape, but torch needs sizes.")
        specs.append(Spec(name, operand.shape, dtype, (), trainable and _dtypes.is_inexact(dtype)))
        if example and _dtypes.canonical(example.dtype, x64) == dtype:
            dtype = example.dtype
        elif dtype == torch.int32 and not x64:  # torch wants its indices and labels in int64.
            dtype = torch.int64
        value: SampleValue = jax_private.concrete_value(operand)
        if not getattr(value, "is_fully_addressable", True):
            value = None
        if value is None and example and example.shape == operand.shape:
            value = example.value
        samples.append(Sample(operand.shape, dtype, value))
    return specs, samples


def _counter(path: KeyPath) -> Sample | None:
    """An example for a container's counter, such as how many tokens a cache has seen."""
    if not isinstance(path[-1], Place) or path[-1].number is None:
        return None
    number = path[-1].number
    value = torch.tensor(number, dtype=numbers.dtype_of(number, str(path[-1])), device="cpu")
    return Sample((), value.dtype, value)


def _add_sparse_stand_ins(
    caller: Caller, call: Call, slots: Indices, samples: list[Sample]
) -> None:
    for matrix in caller.sparse_arguments:
        leaves = range(len(call.leaves))[matrix.leaves][1:]
        places = [len(caller.target.weights) + slots.index(leaf) for leaf in leaves]
        if any(samples[place].value is None for place in places):
            values = sparse.stand_in_indices(matrix, [samples[place].shape for place in places])
            for place, value in zip(places, values, strict=True):
                samples[place] = samples[place]._replace(value=value)


def _leave_room(outputs: list[Output], structure: PyTreeDef, caller: Caller, call: Call) -> None:
    """Give a sparse result as many entries as a sparse argument of its shape, at least.

    The run that found its size saw that argument without padding and duplicates. The next call's
    may have fewer of those, and a loop's carry must keep its size.
    """
    for result in sparse.find(structure):
        for argument in caller.sparse_arguments:
            if argument.shape == result.shape:
                given = np.shape(call.leaves[argument.start + 1])  # type: ignore[call-overload]
                own = outputs[result.start + 1][1]
                axis, given_axis = result.entry_axis(own), argument.entry_axis(given)
                room = math.prod(argument.shape[axis:given_axis]) * given[given_axis]
                for index in (result.start, result.start + 1):
                    name, shape, dtype = outputs[index]
                    shape = (*shape[:axis], max(shape[axis], room), *shape[axis + 1 :])
                    outputs[index] = name, shape, dtype


def _is_differentiable(options: Options, paths: Sequence[KeyPath], slot: int) -> bool:
    """Whether the legacy `nondiff_` options leave this leaf differentiable."""
    if options.nondiff_argnums is not None:
        group, first = paths[slot][:2]
        return not (group.idx == 0 and first.idx in options.nondiff_argnums)
    if options.nondiff_mask is None:
        return True
    if len(options.nondiff_mask) != len(paths):
        raise ValueError(
            f"nondiff_mask has {len(options.nondiff_mask)} entries, but the arguments have "
            f"{len(paths)} leaves. Give one bool for each leaf."
        )
    return not options.nondiff_mask[slot]
