"""Finds the large operands that a function returns, so that each can share its result's buffer."""

from collections.abc import Mapping, Sequence

import jax
import torch

from torch2jax import _settings
from torch2jax._calling import trees
from torch2jax._calling.user_function import UserFunction
from torch2jax._programs.program import Indices

# For an operand, the leaf of the result that it is. None for a weight that stayed in its place.
Returned = Mapping[int, int | None]


def returned_operands(
    arguments: Sequence[torch.Tensor], result: object, left: Mapping[int, object]
) -> Returned:
    """`left` has what is in the places of a module's weights after the call."""
    leaves = {id(leaf): n for n, leaf in enumerate(jax.tree.leaves(trees.open_results(result)))}
    as_leaves = {index: leaves[id(x)] for index, x in enumerate(arguments) if id(x) in leaves}
    return as_leaves | {index: None for index, new in left.items() if new is arguments[index]}


def aliases_for(function: UserFunction, returned: Returned, updated: Indices) -> dict[int, int]:
    """The index of the result for each such operand. The `updated` weights are the last results."""
    thresholds, aliases = _settings.THRESHOLDS, {}
    first_weight = len(function.outputs) - len(updated)
    for index, leaf in returned.items():
        place = first_weight + updated.index(index) if index in updated else leaf
        if place is not None and index not in function.widened:
            operand, result = function.inputs[index], function.outputs[place]
            is_alike = (operand.shape, operand.dtype) == (result.shape, result.dtype)
            if is_alike and operand.nbytes > thresholds.copied_input_bytes:
                aliases[index] = place
    saved_bytes = sum(function.inputs[index].nbytes for index in aliases)
    is_worth_it = saved_bytes >= thresholds.in_place_operand_bytes
    return aliases if is_worth_it and "in_place_operands" not in _settings.DISABLED else {}
