"""Turns a bound program into the XLA custom call."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from torch2jax import _native, _settings
from torch2jax._errors import BridgeError
from torch2jax._jax import effects, jax_private, sharding
from torch2jax._programs.batching import Shared
from torch2jax._programs.derivatives import Linear, Pushforward
from torch2jax._programs.program import Derived, Program
from torch2jax._runtime import pairing
from torch2jax._runtime.runner import Runner, connect_handler
from torch2jax._torch import signals
from torch2jax._torch.devices import Cuda
from torch2jax._torch.thread_state import Switch

TARGET = "torch2jax_call"


class _InsideCall:
    """JAX runs nothing while its flag is true. This value also marks the thread as ours."""

    def __bool__(self) -> bool:
        return not signals.in_handler()  # One may save a checkpoint when the job is pre-empted.


_INSIDE_CALL = _InsideCall()

connect_handler(Switch(jax_private.read_no_execution, jax_private.swap_no_execution, _INSIDE_CALL))
jax.ffi.register_ffi_target(TARGET, _native.cpu_handler, platform="cpu")
jax.ffi.register_ffi_target(TARGET, _native.cuda_handler, platform="CUDA")
jax_private.cache_executables_that_own(Runner)

# On the CPU, JAX queues an executable whose operands are not ready, and returns. The function
# would then read what it captures after the caller has changed that, as by `net.train()`. So such
# an executable is waited for. On a GPU the handler runs before the dispatch returns in any case.
_WAIT = object()
jax_private.wait_for_executables_that_keep(_WAIT)

# One device's part of a split call. `custom_partitioning` takes it as a JAX function.
_shard_p = core.Primitive("torch2jax_shard")
_shard_p.multiple_results = True
_shard_p.def_abstract_eval(lambda *_, types, rule: types)
mlir.register_lowering(_shard_p, lambda *args, types, rule: rule(*args), cacheable=False)


def inside_call() -> bool:
    """Whether this thread is running a wrapped function."""
    return jax_private.read_no_execution() is _INSIDE_CALL


def lower(ctx: Any, *operands: Any, program: Program) -> Sequence[Any]:
    for spec in program.inputs:
        if any(map(jax.export.is_symbolic_dim, spec.shape)):
            raise TypeError(
                f"{program.function.name}: {spec.name} has a symbolic shape, which serves "
                "jax.eval_shape, but torch needs sizes to run. Export with concrete shapes."
            )
    if program.skipped:
        return [mlir.ir_constant(np.zeros(aval.shape, aval.dtype)) for aval in ctx.avals_out]
    module = ctx.module_context
    context = module.axis_context
    if hasattr(context, "manual_axes"):  # Inside `shard_map`.
        devices, can_split = context.mesh.size, False
        partitioned = set(context.manual_axes) != set(context.mesh.axis_names)
    else:
        devices = context.num_devices
        partitioned = devices > 1
        can_split = partitioned and context.abstract_mesh is not None
        if partitioned and program.function.captured.is_updated and not program.passes:
            raise BridgeError(
                f"{program.function.name}: changes an object that it captures, and each of the "
                f"{devices} devices would do so. Keep that state in wrap_module, or pass it in and "
                "return it. For one call on each shard, use jax.shard_map."
            )
    if can_split:
        sharding.warn_of_gathered_operands(program, module.module, context.abstract_mesh, operands)
    if partitioned and program.may_draw and not (can_split and program.seen_to_draw):
        program = program.derive(Shared)

    runner = program.derive(Runner, devices > 1)
    runner.note_lowering()
    _keep_alive(module, runner)
    attributes = {"id": np.uint64(runner.id), "name": program.function.name}
    # Calls that take turns anyway lose nothing by sharing a thread.
    has_worker = "worker_thread" not in _settings.DISABLED
    attributes["may_move"] = np.bool_(has_worker and program.function.options.lock is True)
    is_one_gpu = _is_cuda(module) and devices == 1
    attributes["site"] = np.uint64(_site(module, program, operands) if is_one_gpu else 0)
    emit = functools.partial(_custom_call, _profile_name(program), attributes)
    if can_split and (program.rows or program.may_draw):

        def call(results: sharding.Types, operands: sharding.Arrays) -> sharding.Arrays:
            types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
            rule = functools.partial(emit, program.may_draw, {})
            return _shard_p.bind(*operands, types=types, rule=rule)

        # XLA cannot see into the split call, so a constant tells it apart from all others.
        tag = np.array([runner.id, _calls_so_far(module)], np.uint64).view(np.uint32)
        split = functools.partial(sharding.split_by_rows(program, call), tag)
        results = mlir.lower_fun(split)(ctx.replace(tokens_in=mlir.TokenSet()), *operands)
        ctx.set_tokens_out(ctx.tokens_in)  # `custom_partitioning` takes no token.
        return results
    # A function may draw on data that tracing did not see, so XLA must never merge plain calls.
    unseeded = not (program.function.seeded or program.differentiates)
    # XLA would drop a call whose results are all empty, though on other data they may not be.
    is_empty = not any(aval.size for aval in ctx.avals_out)
    return emit((unseeded or is_empty) and not partitioned, program.output_aliases, ctx, *operands)


def _custom_call(
    name: str,
    attributes: Mapping[str, object],
    has_side_effect: bool,
    aliases: Mapping[int, int],
    ctx: Any,
    *operands: Any,
) -> Sequence[Any]:
    rule = jax.ffi.ffi_lowering(
        TARGET, has_side_effect=has_side_effect, operand_output_aliases=aliases
    )
    fence = _fence if _is_cuda(ctx.module_context) else list
    fenced = fence(operands)
    with _location(ctx, name):
        results: Any
        if effects.STATE in ctx.tokens_in.effects():
            last = jax_private.TOKEN_TYPE
            typed = ctx.replace(avals_in=[*ctx.avals_in, last], avals_out=[*ctx.avals_out, last])
            *results, token = rule(typed, *fenced, ctx.tokens_in.get(effects.STATE), **attributes)
            ctx.set_tokens_out(mlir.TokenSet({effects.STATE: token}))
        else:
            results = rule(ctx, *fenced, **attributes)
    return fence(results)


def _is_cuda(module: mlir.ModuleContext) -> bool:
    return "cuda" in module.platforms


def _fence(values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Hide from XLA where a call's operands come from, or where its results go.

    On jax 0.11.1 and 0.11.2, the GPU pass in `dynamic_slice_fusion_rewriter_v2.cc` clones a custom
    call that reads a slice or is written into one, and runs the original too. Each value
    gets its own barrier: on jax 0.12.1, that pass logs a warning for one around several results.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


def _profile_name(program: Program) -> str:
    """The function and its role, as in `energy_backward`. XLA allows few characters in a name."""
    outer = program
    while isinstance(outer, Derived) and not isinstance(outer, Linear):
        outer = outer.inner
    role = "jvp" if isinstance(outer, Pushforward) else "backward" if outer.passes else "forward"
    return "_".join([*re.findall(r"[A-Za-z0-9_]+", program.function.name), role])


def _location(ctx: Any, name: str) -> ir.Location:
    """XLA names an instruction after the last part of its location, where JAX puts `torch2jax`."""
    source = ir.Location.current
    while isinstance(source, ir.NameLoc):
        source = source.child_loc
    path = ir.Location.name(f"{ctx.name_stack}/{name}".lstrip("/"), childLoc=source)
    return ir.Location.name(f"{name}:", childLoc=path)


def _calls_so_far(module: mlir.ModuleContext) -> int:
    return len(module.host_callbacks) + len(module.keepalives)  # Each call adds its runner to one.


def _site(module: mlir.ModuleContext, program: Program, operands: Sequence[ir.Value]) -> int:
    """The number that a forward shares with its backward, or 0: see `_runtime/pairing.py`."""
    tokens = pairing.tokens(program)
    parent = ir.InsertionPoint.current.block.owner
    is_top_level = "sym_name" in parent.attributes and parent.attributes["sym_name"].value == "main"
    if len(tokens) != 1 or not is_top_level or module.lowering_parameters.for_export:
        return 0
    if program.records:
        return _calls_so_far(module)
    # A token that comes straight from a forward has passed through one fence, and nothing else.
    fence = operands[tokens[0]].owner
    if not isinstance(fence, stablehlo.OptimizationBarrierOp) or len(fence.operands) != 1:
        return 0
    forward = fence.operands[0].owner
    if not isinstance(forward, stablehlo.CustomCallOp) or forward.call_target_name.value != TARGET:
        return 0
    return ir.IntegerAttr(ir.DictAttr(forward.attributes["mhlo.backend_config"])["site"]).value


def _keep_alive(module: Any, runner: Runner) -> None:
    if not set(module.platforms) <= {"cpu", "cuda"}:
        raise NotImplementedError(f"torch2jax runs on CPU and CUDA, not on {module.platforms}.")
    if module.lowering_parameters.for_export:
        runner.program.function.exported.append(runner)
    elif jax_private.only_compiles(module.backend):
        module.add_keepalive(runner)  # Such a client refuses host callbacks.
    else:
        if getattr(module.backend, "platform", None) == "gpu":
            Cuda(0)  # The handler could only say that it failed to make a tensor.
        # The executable now owns the runner, and on the CPU reports errors where it is called.
        module.add_host_callback(runner)
        if not _is_cuda(module):
            module.add_keepalive(_WAIT)
