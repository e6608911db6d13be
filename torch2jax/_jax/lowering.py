"""Turns a bound program into the XLA custom call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from torch2jax import _native, _settings
from torch2jax._jax import jax_private, sharding
from torch2jax._programs.batching import Shared
from torch2jax._programs.program import Program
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
    rule = jax.ffi.ffi_lowering(TARGET, has_side_effect=unseeded and not partitioned)
    return rule(ctx, *operands, **attributes)


def _keep_alive(module: Any, runner: Runner) -> None:
    if not set(module.platforms) <= {"cpu", "cuda"}:
        raise NotImplementedError(f"torch2jax runs on CPU and CUDA, not on {module.platforms}.")
    if module.lowering_parameters.for_export:
        runner.program.function.exported.append(runner)
        return
    if "cuda" in module.platforms:
        Cuda(0)  # The handler could only say that it failed to make a tensor.
    # The executable now owns the runner, and on the CPU reports errors where it is called.
    module.add_host_callback(runner)
