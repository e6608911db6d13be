"""Reads `output_shapes`."""

from typing import Any

import jax
import torch

from torch2jax import _dtypes
from torch2jax._calling import sparse, trees
from torch2jax._calling.results import Output
from torch2jax._jax import per_shard
from torch2jax._options import Options
from torch2jax._programs.program import Indices, Spec
from torch2jax._tracing.arguments import Call
from torch2jax._tracing.probe import Findings


def _is_size(value: Any) -> bool:
    return isinstance(value, int) or jax.export.is_symbolic_dim(value)


def _size(value: Any) -> int:
    return value if _is_size(value) else int(value)


def _is_bare_shape(leaf: object) -> bool:
    return isinstance(leaf, torch.Size) or (
        isinstance(leaf, list | tuple) and bool(leaf) and all(map(_is_size, leaf))
    )


def declared_outputs(
    options: Options, call: Call, statics: list[object], slots: Indices, arguments: list[Spec]
) -> tuple[Findings, bool]:
    """The outputs that `output_shapes` promises, and whether it gives any by shape alone."""
    declared = options.output_shapes
    is_function = callable(declared)
    if is_function:
        leaves = list(statics)
        for slot, spec in zip(slots, arguments, strict=True):
            leaves[slot] = jax.ShapeDtypeStruct(spec.shape, _dtypes.TO_JAX[spec.dtype])
        args, kwargs = call.structure.unflatten(leaves)
        declared = declared(*args, **kwargs)
    declared = sparse.with_result_flags(declared)
    loose = any(map(_is_bare_shape, jax.tree.leaves(declared, is_leaf=_is_bare_shape)))
    # Beside other bare shapes, an empty tuple is a scalar's.
    found, structure = jax.tree.flatten_with_path(
        trees.open_results(declared) if not loose else declared,
        is_leaf=lambda leaf: loose and (_is_bare_shape(leaf) or (type(leaf) is tuple and not leaf)),
    )
    outputs: list[Output] = []
    for path, leaf in found:
        name = f"output{jax.tree_util.keystr(path)}"
        if isinstance(leaf, list | tuple):
            outputs.append((name, tuple(leaf), _common_float(arguments, name)))
        elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            dtype = _dtypes.to_torch(leaf.dtype, f"{name} in output_shapes")
            outputs.append((name, tuple(map(_size, leaf.shape)), dtype))
        else:
            raise TypeError(
                f"output_shapes gives {leaf!r} for {name}. Use jax.ShapeDtypeStruct(shape, dtype)."
            )
    if call.mesh is not None and not is_function:
        shapes = per_shard.shard_shapes(
            jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(out[1], bool) for out in outputs]),
            options.out_specs,
            call.mesh,
        )
        outputs = [
            (name, new, dtype) for (name, _, dtype), new in zip(outputs, shapes, strict=True)
        ]
    return Findings(structure, outputs), loose


def _common_float(arguments: list[Spec], name: str) -> torch.dtype:
    dtypes = {spec.dtype for spec in arguments if spec.dtype.is_floating_point}
    if len(dtypes) != 1:
        raise ValueError(
            f"output_shapes gives only a shape for {name}, which needs inputs of one floating "
            f"dtype, but they have {sorted(map(str, dtypes))}. Use jax.ShapeDtypeStruct."
        )
    return dtypes.pop()
