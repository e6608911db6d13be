"""Where a call's operands and results live on a mesh.

An axis that `vmap` added is independent by construction, so it may stay sharded. The function may
mix any other axis, so that is never split unless the user says so.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from torch2jax import _dtypes
from torch2jax._programs.program import Program, Spec
from torch2jax._runtime.fallback_warnings import WHOLE_BATCH, warn_once

Arrays = Sequence[jax.Array]
Operands = Sequence[jax.Array | np.ndarray]
# What JAX knows of an array while it traces, or while XLA partitions.
Types = Sequence[jax.core.ShapedArray | jax.ShapeDtypeStruct]
# One entry of a `PartitionSpec`: the mesh axes that an array's axis is split over.
MeshAxes = str | tuple[str, ...] | None
# How a call is partitioned: the mesh, one shard's work, and where results and operands live.
Partitioning = tuple[Mesh, Callable[..., object], object, tuple[NamedSharding, ...]]


def _partition(spec: Spec, axes: dict[int, MeshAxes]) -> PartitionSpec:
    unsplit = [None] * (len(spec.shape) - len(spec.levels))
    return PartitionSpec(*(axes.get(level) for level in spec.levels), *unsplit)


def _names(entry: MeshAxes) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _level_axes(specs: Sequence[Spec], types: Types) -> dict[int, MeshAxes]:
    """The mesh axes that each vmap level is split over."""
    axes: dict[int, MeshAxes] = {}
    taken: set[str] = set()
    for spec, found in zip(specs, types, strict=True):
        for level, entry in zip(spec.levels, found.sharding.spec, strict=False):
            if entry is not None and level not in axes and taken.isdisjoint(_names(entry)):
                axes[level] = entry
                taken.update(_names(entry))
    return axes


def _varying_axes(found: jax.core.ShapedArray) -> frozenset[str]:
    return found.mat.varying


def unify(program: Program, operands: Operands) -> Operands:
    """Gather all but the vmap levels, and make the operands vary over the same manual axes."""
    types = [jax.typeof(operand) for operand in operands]
    if all(found.sharding.mesh.empty for found in types):
        return operands
    axes = _level_axes(program.inputs, types)
    varying = frozenset().union(*map(_varying_axes, types))
    _warn_of_whole_batch(program, lambda index: _is_split(types[index]))
    unified = []
    for operand, found, spec in zip(operands, types, program.inputs, strict=True):
        wanted = _partition(spec, axes)
        if any(found.sharding.spec) and found.sharding.spec != wanted:
            operand = jax.sharding.reshard(operand, NamedSharding(found.sharding.mesh, wanted))
        # The cast's transpose is the one sum that a replicated weight's gradient needs.
        if missing := varying - _varying_axes(found):
            operand = jax.lax.pcast(operand, tuple(sorted(missing)), to="varying")
        unified.append(operand)
    return unified


def _warn_of_whole_batch(program: Program, is_split: Callable[[int], bool]) -> None:
    """`is_split` says whether the operand at an index is sharded along its first axis."""
    function = program.function
    if program.rows or function.options.out_specs is not None:
        return
    for index in range(function.weights, len(function.inputs) - function.seeded):
        if function.inputs[index].shape and is_split(index):
            warn_once(function, WHOLE_BATCH, function.inputs[index].name)


def _is_split(found: jax.core.ShapedArray) -> bool:
    return _count(found.sharding.mesh, found.sharding.spec[0]) > 1


def warn_of_gathered_operands(
    program: Program, module: ir.Module, mesh: AbstractMesh, operands: Sequence[ir.Value]
) -> None:
    """For an Auto mesh, on which only XLA will know how an operand is sharded.

    An operand counts as sharded if it is made from values with as many rows, back to a constraint
    or an argument of the whole program that is sharded by rows.
    """

    def splits_rows(attribute: ir.Attribute) -> bool:
        first = sdy.TensorShardingAttr(attribute).dimension_shardings[:1]
        axes = [axis for each in first for axis in sdy.DimensionShardingAttr(each).axes]
        names = {sdy.AxisRefAttr(axis).name for axis in axes}
        return any(mesh.shape[name] > 1 for name in mesh.auto_axes if name in names)

    main: Any = ir.SymbolTable(module.operation)["main"]
    attributes: Any = main.arg_attrs if "arg_attrs" in main.attributes else ()
    batches = [
        argument
        for argument, given in zip(main.arguments, attributes, strict=False)
        if "sdy.sharding" in given and splits_rows(given["sdy.sharding"])
    ]

    def is_split(index: int) -> bool:
        size, pending, seen = _rows(operands[index]), [operands[index]], set()
        for value in pending:
            if value in seen or _rows(value) != size:
                continue
            seen.add(value)
            maker = value.owner
            if isinstance(maker, sdy.ShardingConstraintOp):
                found = splits_rows(maker.sharding)
            elif not isinstance(maker, ir.Block):
                found = False
                pending += maker.operands
            elif maker == main.entry_block:
                found = value in batches
            else:  # What calls this loop's body or inner function is yet to be lowered.
                found = size in map(_rows, batches)
            if found:
                return True
        return False

    _warn_of_whole_batch(program, is_split)


def _rows(value: ir.Value) -> list[int]:
    return value.type.shape[:1] if isinstance(value.type, ir.RankedTensorType) else []


def is_on_a_shard() -> bool:
    """Whether the caller is inside a `shard_map` or a `pmap` over several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for axis in mesh.manual_axes)


def varying_everywhere(array: jax.Array) -> jax.Array:
    """Tell `shard_map` that each device has a value of its own."""
    axes = set(jax.sharding.get_abstract_mesh().manual_axes) - _varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(axes)), to="varying") if axes else array


def like(array: jax.Array, wanted: jax.core.ShapedArray) -> jax.Array:
    """A cotangent, sharded as its primal is."""
    if tuple(jax.typeof(array).sharding.spec) == tuple(wanted.sharding.spec):
        return array
    mesh = (jax.typeof(array) if wanted.sharding.mesh.empty else wanted).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, wanted.sharding.spec))


def result_types(
    program: Program, operands: Sequence[jax.core.ShapedArray]
) -> list[jax.core.ShapedArray]:
    model = next((found for found in operands if not found.sharding.mesh.empty), None)
    if model is None:
        return [jax.core.ShapedArray(s.shape, _dtypes.TO_JAX[s.dtype]) for s in program.outputs]
    axes = _level_axes(program.inputs, operands)
    return [
        model.update(
            shape=spec.shape,
            dtype=_dtypes.TO_JAX[spec.dtype],
            weak_type=False,
            sharding=NamedSharding(model.sharding.mesh, _partition(spec, axes)),
        )
        for spec in program.outputs
    ]


def split_by_rows(
    program: Program, call: Callable[[Types, Arrays], Arrays]
) -> Callable[..., Arrays]:
    """`call(result types, operands)` on each device's own rows. It takes an ignored tag first."""
    inputs = (Spec("tag", (4,), _dtypes.TO_TORCH[jax.numpy.dtype("uint32")]), *program.inputs)

    def types(shapes: Sequence[tuple[int, ...]]) -> Types:
        pairs = zip(shapes, program.outputs, strict=True)
        return [jax.ShapeDtypeStruct(shape, _dtypes.TO_JAX[spec.dtype]) for shape, spec in pairs]

    @custom_partitioning
    def whole(_tag: jax.Array, *operands: jax.Array) -> Arrays:
        return tuple(call(types([spec.shape for spec in program.outputs]), operands))

    def partition(mesh: Mesh, operands: Types, results: Types) -> Partitioning:
        proposed = _level_axes((*inputs, *program.outputs), (*operands, *results))
        axes = {
            level: entry
            for level, entry in proposed.items()
            if program.rows[level] % _count(mesh, entry) == 0
        }
        placed = [NamedSharding(mesh, _partition(spec, axes)) for spec in program.outputs]

        def shard(_tag: jax.Array, *operands: jax.Array) -> Arrays:
            shapes = [p.shard_shape(s.shape) for p, s in zip(placed, program.outputs, strict=True)]
            results = []
            for spec, result in zip(program.outputs, call(types(shapes), operands), strict=True):
                summed = [
                    n for level in axes if level not in spec.levels for n in _names(axes[level])
                ]
                results.append(jax.lax.psum(result, tuple(summed)) if summed else result)
            split = {name for entry in axes.values() for name in _names(entry)}
            replicas = tuple(name for name in mesh.axis_names if name not in split)
            if program.may_draw and replicas:  # Each drew for itself, and all must agree.
                results = [jax.lax.all_gather(result, replicas)[0] for result in results]
            return tuple(results)

        def untyped_shard(*operands: jax.Array) -> Arrays:
            # Under the caller's Explicit mesh, JAX would annotate the sum in a way XLA refuses.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return shard(*operands)

        wanted = tuple(NamedSharding(mesh, _partition(spec, axes)) for spec in inputs)
        return mesh, untyped_shard, tuple(placed), wanted

    whole.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, operands, _: tuple(
            NamedSharding(mesh, _partition(spec, _level_axes(inputs, operands)))
            for spec in program.outputs
        ),
        sharding_rule=_rule(inputs, program.outputs),
    )
    return whole


def _count(mesh: Mesh | AbstractMesh, entry: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in _names(entry))


def _rule(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> SdyShardingRule:
    unsplit: list[str] = []

    def factors(spec: Spec) -> ArrayMapping:
        own = [f"axis{len(unsplit) + n}" for n in range(len(spec.shape) - len(spec.levels))]
        unsplit.extend(own)
        return ArrayMapping(*(f"level{level}" for level in spec.levels), *own)

    operands, results = tuple(map(factors, inputs)), tuple(map(factors, outputs))
    return SdyShardingRule(operands, results, need_replication_factors=tuple(unsplit))
