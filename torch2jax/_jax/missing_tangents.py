"""Keeps an output without a derivative from blocking the others in eager forward mode.

Under `jit`, a tangent that nothing reads is pruned before it is computed. An eager `jax.jvp` asks
for all of them before it knows which will be read, so there the error must wait for the reader.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
from jax.extend import core

from torch2jax._jax import sharding
from torch2jax._programs.program import Program

Arrays = Sequence[jax.Array]


class _MissingTangent(jax.core.Tracer):
    """Passes through JAX's transformations as an array does, and raises when it is used."""

    def __init__(self, aval: jax.core.ShapedArray, message: str) -> None:
        with jax.core.eval_context(), core.take_current_trace() as eager:
            super().__init__(eager, aval)
        self._message = message

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise jax.errors.JaxRuntimeError(self._message)

    # JAX calls `full_lower` on each operand of an eager operation.
    full_lower = to_concrete_value = block_until_ready = item = tolist = _refuse
    __array__ = __bool__ = __float__ = __complex__ = _refuse

    def __repr__(self) -> str:
        return f"<no tangent: {self._message.splitlines()[0]}>"


def one_by_one(
    run: Callable[[Program, Arrays], Arrays], program: Program, operands: Arrays
) -> Arrays | None:
    """The tangents of a pushforward that failed as a whole, or None if none of them exists."""
    if not program.can_push_by_pulls or len(program.outputs) < 2:
        return None
    results: list[jax.Array] = []
    for index, aval in enumerate(sharding.result_types(program, [*map(jax.typeof, operands)])):
        try:
            results += jax.block_until_ready(run(program.restricted((index,)) or program, operands))
        except jax.errors.JaxRuntimeError as error:
            results.append(_MissingTangent(aval, str(error)))
    return None if all(isinstance(result, _MissingTangent) for result in results) else results
