"""Turns a bound program into the XLA custom call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from torch2jax import _native, _settings
from torch2jax._jax import jax_private, sharding
from torch2jax._programs.batching import Shared
from torch2jax._programs.program import Program
from torch2jax._runtime import pairing
from torch2jax._runtime.runner import Runner, connect_handler
from torch2jax._torch.devices import Cuda
from torch2jax._torch.thread_state import Switch

TARGET = "torch2jax_call"

# JAX refuses to run anything while its flag has this value, which also marks the thread as ours.
_INSIDE_CALL = "inside a torch2jax call"

connect_handler(Switch(jax_private.read_no_execution, jax_private.swap_no_execution, _INSIDE_CALL))
jax.ffi.register_ffi_target(TARGET, _native.cpu_handler, platform="cpu")
jax.ffi.register_ffi_target(TARGET, _native.cuda_handler, platform="CUDA")


def inside_call() -> bool:
    """Whether this thread is running a wrapped function."""
    return jax_private.read_no_execution() is _INSIDE_CALL


def lower(ctx: Any, *operands: Any, program: Program) -> Sequence[Any]:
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
    if partitioned and program.may_draw and not (can_split and program.seen_to_draw):
        program = program.derive(Shared)

    runner = program.derive(Runner, devices > 1)
    _keep_alive(module, runner)
    attributes = {"id": np.uint64(runner.id), "name": program.function.name}
    # Calls that take turns anyway lose nothing by sharing a thread.
    has_worker = "worker_thread" not in _settings.DISABLED
    attributes["may_move"] = np.bool_(has_worker and program.function.options.lock is True)
    is_one_gpu = _is_cuda(module) and devices == 1
    site = _pair_with_forward(module, program, operands) if is_one_gpu else 0
    attributes["site"] = np.uint64(site)
    if can_split and (program.rows or program.may_draw):

        def call(results: Any, operands: Sequence[Any]) -> Sequence[Any]:
            ffi_call = jax.ffi.ffi_call(TARGET, results, has_side_effect=program.may_draw)
            return ffi_call(*operands, **attributes)

        # XLA cannot see into the split call, so a constant tells it apart from all others.
        tag = np.array([runner.id, len(module.host_callbacks)], np.uint64).view(np.uint32)
        split = functools.partial(sharding.split_by_rows(program, call), tag)
        return mlir.lower_fun(split)(ctx, *operands)
    # A function may draw on data that tracing did not see, so XLA must never merge plain calls.
    unseeded = not (program.function.seeded or program.differentiates)
    is_pinned = bool(site) or (unseeded and not partitioned)
    rule = jax.ffi.ffi_lowering(TARGET, has_side_effect=is_pinned)
    return rule(ctx, *operands, **attributes)


def _is_cuda(module: mlir.ModuleContext) -> bool:
    return "cuda" in module.platforms


def _pair_with_forward(
    module: mlir.ModuleContext, program: Program, operands: Sequence[ir.Value]
) -> int:
    """The site that a backward now shares with its forward, or 0: see `_runtime/pairing.py`."""
    tokens = pairing.tokens(program)
    if len(tokens) != 1 or program.records or module.lowering_parameters.for_export:
        return 0
    forward = operands[tokens[0]].owner
    if isinstance(forward, ir.Block) or forward.operation.block != ir.InsertionPoint.current.block:
        return 0
    attributes = forward.attributes
    is_custom_call = "call_target_name" in attributes
    if not is_custom_call or ir.StringAttr(attributes["call_target_name"]).value != TARGET:
        return 0
    config = ir.DictAttr(attributes["mhlo.backend_config"])
    given = {config[index].name: config[index].attr for index in range(len(config))}
    if ir.IntegerAttr(given["site"]).value:  # It has a backward already.
        return 0
    site = len(module.host_callbacks)  # Each call adds its runner to these.
    given["site"] = mlir.ir_attribute(np.uint64(site))
    attributes["mhlo.backend_config"] = ir.DictAttr.get(given)
    attributes["has_side_effect"] = ir.BoolAttr.get(True)
    return site


def _keep_alive(module: Any, runner: Runner) -> None:
    if not set(module.platforms) <= {"cpu", "cuda"}:
        raise NotImplementedError(f"torch2jax runs on CPU and CUDA, not on {module.platforms}.")
    if module.lowering_parameters.for_export:
        runner.program.function.exported.append(runner)
        return
    if _is_cuda(module):
        Cuda(0)  # The handler could only say that it failed to make a tensor.
    # The executable now owns the runner, and on the CPU reports errors where it is called.
    module.add_host_callback(runner)
