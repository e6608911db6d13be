"""`out_specs`: one call of the user's function for each shard of its arguments."""

import itertools
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from torch2jax._jax import jax_private
from torch2jax._jax.sharding import Arrays, Operands, Partitioning, Types

Results = TypeVar("Results")


def _leaf_specs(outputs: object, out_specs: object) -> list[PartitionSpec]:
    return jax.tree.leaves(jax.tree.broadcast(out_specs, outputs))


def shard_shapes(
    outputs: object, out_specs: object, mesh: Mesh | AbstractMesh
) -> list[tuple[int, ...]]:
    """Each shard's part of outputs that are declared whole."""
    pairs = zip(_leaf_specs(outputs, out_specs), jax.tree.leaves(outputs), strict=True)
    return [NamedSharding(mesh, spec).shard_shape(output.shape) for spec, output in pairs]


def placement(
    operands: Operands,
) -> tuple[Mesh | AbstractMesh, tuple[PartitionSpec | None, ...]] | None:
    """The mesh and each operand's spec, or None where there is nothing left to split.

    A spec is None for a tracer on an Auto mesh, whose sharding only XLA will know.
    """
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return None
    mesh: Mesh | AbstractMesh = context
    specs: list[PartitionSpec | None] = []
    for operand in operands:
        value = jax_private.concrete_value(operand)
        sharding = getattr(value, "sharding", None) or jax.typeof(operand).sharding
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            specs.append(PartitionSpec())
            continue
        if context.empty and not isinstance(mesh, Mesh):
            mesh = sharding.mesh
        specs.append(None if value is None and sharding.mesh.auto_axes else sharding.spec)
    return None if mesh.empty else (mesh, tuple(specs))


def as_xla_shards(
    name: str,
    run: Callable[[Mesh | None, Arrays], Results],
    operands: Operands,
    out_specs: object,
    tag: np.ndarray,
) -> Results:
    """`run(mesh, shards)` once XLA has chosen the shards. `run(None, operands)` is the whole."""

    @custom_partitioning
    def whole(_tag: jax.Array, *operands: jax.Array) -> Results:
        return run(None, operands)

    def placed(mesh: Mesh, _operands: object, results: object) -> object:
        shardings = [NamedSharding(mesh, spec) for spec in _leaf_specs(results, out_specs)]
        return jax.tree.unflatten(jax.tree.structure(results), shardings)

    def partition(mesh: Mesh, operands: Types, results: object) -> Partitioning:
        given = tuple(operand.sharding for operand in operands)
        return mesh, lambda _, *shards: run(mesh, shards), placed(mesh, operands, results), given

    def unrelated_axes(
        mesh: Mesh, operands: Sequence[ir.RankedTensorType], results: Sequence[ir.RankedTensorType]
    ) -> SdyShardingRule:
        names = (f"axis{number}" for number in itertools.count())
        operand_axes, result_axes = (
            tuple(ArrayMapping(*itertools.islice(names, kind.rank)) for kind in kinds)
            for kinds in (operands, results)
        )
        return SdyShardingRule(operand_axes, result_axes)

    whole.def_partition(partition, placed, sharding_rule=unrelated_axes)
    forward_only = jax.custom_jvp(lambda *operands: whole(tag, *operands))

    @forward_only.defjvp
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"{name}: a derivative with out_specs must know how the arguments are sharded, which "
            "an Auto mesh does not say while tracing. Use an Explicit mesh, or jax.shard_map."
        )

    results = forward_only(*operands)
    mesh = next(found for x in operands if not (found := jax.typeof(x).sharding.mesh).empty)
    return jax.lax.with_sharding_constraint(results, placed(mesh, operands, results))
