"""Every private name of JAX that the bridge uses. A new version breaks things here."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core, dispatch, effects, source_info_util
from jax._src.interpreters import partial_eval as pe

is_eager = core.trace_ctx.is_top_level
outside_tracing = core.eval_context
x64_flag = config.enable_x64
disable_jit_flag = config.disable_jit
no_execution_flag = config.no_execution
swap_no_execution = config.no_execution.swap_local


def allow_everywhere(effect: type) -> None:
    """Let an unordered effect appear under jit, control flow, checkpoint and custom rules."""
    effects.lowerable_effects.add_type(effect)
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)
    effects.custom_derivatives_allowed_effects.add_type(effect)


def jit_one_primitive(bind: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, except that `jax_debug_nans` blames `bind` instead of running it again."""
    bind._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(bind)


def require_devices_when_lowering(primitive: Any) -> None:
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def scan_is_hoisting() -> bool:
    """Whether a differentiated `scan` is looking for work to move out of its loop."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "_scan_known_hoisting" for frame in frames)


def stage(trace: Any, primitive: Any, tracers: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Leave an operation for later in a partial evaluation, even if its operands are known."""
    tracers = [trace.instantiate_const(tracer) for tracer in tracers]
    types, found = primitive.abstract_eval(*(tracer.aval for tracer in tracers), **params)
    results = [pe.JaxprTracer(trace, pe.PartialVal.unknown(aval), None) for aval in types]
    source = source_info_util.current()
    recipe = pe.new_eqn_recipe(trace, tracers, results, primitive, params, found, source)
    for result in results:
        result.recipe = recipe
    return results


def policy_saves(verdict: Any) -> bool:
    return verdict is True or isinstance(verdict, pe.SaveableType)


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.mat.varying


def concrete_value(array: Any) -> Any:
    """The value behind a tracer, or None where tracing has none."""
    return core.to_concrete_value(array)
