"""From one call's arguments to the program that serves all calls like it."""

import dataclasses
import weakref
from typing import Any

import jax
import numpy as np
import torch

from torch2jax import _dtypes
from torch2jax._jax import jax_private, primitive
from torch2jax._options import Options
from torch2jax._programs.program import Indices, Spec
from torch2jax._programs.user_function import UserFunction
from torch2jax._tracing import trees
from torch2jax._tracing.arguments import Call, Examples, as_of_now
from torch2jax._tracing.calling import Caller, Target
from torch2jax._tracing.declared import declared_outputs
from torch2jax._tracing.probe import Sample, SampleValue, device_of, probe


@dataclasses.dataclass
class Signature:
    function: UserFunction
    structure: Any  # Of the result.
    updated: Indices  # The weights whose new values follow the result's leaves.
    executables: primitive.Executables


def build(target: Target, options: Options, examples: Examples, call: Call) -> Signature:
    x64 = jax_private.x64_flag.value
    slots = tuple(i for i, leaf in enumerate(call.leaves) if isinstance(leaf, trees.ARRAY_TYPES))
    statics = [
        None if isinstance(leaf, trees.ARRAY_TYPES) else as_of_now(leaf) for leaf in call.leaves
    ]
    caller = Caller(target, call.structure, statics, slots)
    inputs, samples = _operands(target, options, examples, call, slots)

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
    else:
        findings, loose = declared_outputs(
            options, call, statics, slots, inputs[len(target.weights) :]
        )
    if function.traits.draws is None:  # Only a run on real values shows which buffers change.
        changing |= {index for index in state if target.weights[index].is_buffer}
    changing |= {*function.traits.written_inputs, *findings.rebound}
    updated = tuple(index for index in state if index in changing)
    caller.expect(findings.structure, updated, options.output_shapes is not None, loose)

    outputs = [
        Spec(name, shape, _dtypes.canonical(dtype, x64), differentiable=_dtypes.is_inexact(dtype))
        for name, shape, dtype in findings.outputs
    ]
    function.outputs = (*outputs, *(inputs[index] for index in updated))
    function.updated_inputs = frozenset(updated)
    executables = primitive.Executables()
    function.eager = weakref.ref(executables)
    return Signature(function, findings.structure, updated, executables)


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
    paths = _paths(call.structure)
    for slot in slots:
        path = paths[slot]
        described.append((examples.name(path), examples.find(path), _moves(options, paths, slot)))

    x64 = jax_private.x64_flag.value
    specs, samples = [], []
    for operand, (name, example, moves) in zip(call.operands, described, strict=False):
        dtype = _dtypes.to_torch(operand.dtype, f"{target.name}: {name}")
        if not all(isinstance(size, int) for size in operand.shape):
            raise TypeError(f"{target.name}: {name} has a symbolic shape, but torch needs sizes.")
        specs.append(Spec(name, operand.shape, dtype, (), moves and _dtypes.is_inexact(dtype)))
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


def _paths(structure: Any) -> list[Any]:
    numbered = structure.unflatten([np.empty(0)] * structure.num_leaves)
    return [path for path, _ in jax.tree.flatten_with_path(trees.open_arguments(numbered))[0]]


def _moves(options: Options, paths: list[Any], slot: int) -> bool:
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
