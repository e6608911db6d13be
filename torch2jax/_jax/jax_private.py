"""Every private name of JAX that the bridge uses, and why. A new version breaks things here."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import core, dispatch, effects
from jax._src.interpreters.partial_eval import new_eqn_recipe
from jax.extend import source_info_util
from jax.extend.core import Effect, Primitive
from jax.interpreters.partial_eval import JaxprTracer, PartialVal

Function = TypeVar("Function", bound=Callable[..., object])

# Outside all transformations, a call can skip `bind` and go straight to its executable.
is_eager: Callable[[], bool] = core.trace_ctx.is_top_level

x64_flag = jax.enable_x64
# The handler cannot afford a `with` block for this flag, which stops JAX from running anything.
read_no_execution = jax.no_execution.get_local
swap_no_execution = jax.no_execution.swap_local


def concrete_value(operand: object) -> jax.Array | np.ndarray | None:
    """The value behind a tracer of an eager `grad`, or None where tracing has none."""
    value = core.to_concrete_value(operand)
    # `grad(f)(1.0)` keeps the Python number inside its tracer.
    return np.asarray(value) if isinstance(value, int | float | complex) else value


def allow_everywhere(effect: type[Effect]) -> None:
    """Let an unordered effect appear under jit, control flow, checkpoint and custom rules.

    Each has a list of the effects that it allows: https://github.com/jax-ml/jax/issues/11916
    """
    effects.lowerable_effects.add_type(effect)
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)
    effects.custom_derivatives_allowed_effects.add_type(effect)


def jit_one_primitive(bind: Function) -> Function:
    """`jax.jit`, except that `jax_debug_nans` blames `bind` instead of running it again."""
    bind._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(bind)  # type: ignore[return-value]


def require_devices_when_lowering(primitive: Primitive) -> None:
    """`custom_partitioning`, which the lowering rule may use, needs them."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def scan_is_hoisting() -> bool:
    """Whether a differentiated `scan` is looking for work to move out of its loop.

    It does so whatever an operation's effects, and tells the rules nothing of it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "_scan_known_hoisting" for frame in frames)


def stage(
    trace: Any, primitive: Primitive, tracers: Sequence[JaxprTracer], params: Mapping[str, object]
) -> list[JaxprTracer]:
    """Leave an operation for later in a partial evaluation, even if its operands are known."""
    tracers = [trace.instantiate_const(tracer) for tracer in tracers]
    types, found = primitive.abstract_eval(*(tracer.aval for tracer in tracers), **params)
    results = [JaxprTracer(trace, PartialVal.unknown(aval), None) for aval in types]
    source = source_info_util.current()
    recipe = new_eqn_recipe(trace, tracers, results, primitive, dict(params), found, source)
    for result in results:
        result.recipe = recipe
    return results
