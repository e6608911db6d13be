"""The one JAX primitive. Each of its rules binds it again, with a derived program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import Saveable
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from torch2jax import _dtypes, _exception_classes
from torch2jax._jax import (
    eager_control_flow,
    effects,
    jax_private,
    linearity,
    lowering,
    missing_tangents,
    sharding,
)
from torch2jax._jax.sharding import Arrays, Operands
from torch2jax._programs import checkpoints
from torch2jax._programs.batching import Batched, Shared, batched_by_user
from torch2jax._programs.derivatives import Pushforward, Skipped, Taped
from torch2jax._programs.program import Indices, Program, pick, replaced
from torch2jax._programs.transposes import DeclaredLinear

# In a rule, a symbolic zero or an undefined primal may stand in an array's place.
Values = Sequence[Any]
Dims = Sequence[int | None]  # Where each array has its batch axis.

call_p = core.Primitive("torch2jax")
call_p.multiple_results = True


def bind(program: Program, operands: Operands) -> Arrays:
    return call_p.bind(*sharding.unify(program, operands), program=program)


class Executables(dict[Program, Callable[..., Arrays]]):
    """Programs compiled for eager calls.

    The wrapper owns this, not the programs: JAX's caches hold a program for as long as its jitted
    function lives, so a program that held the function would never be freed.
    """

    def __missing__(self, program: Program) -> Callable[..., Arrays]:
        def torch_call(*operands: jax.Array) -> Arrays:
            return bind(program, operands)

        torch_call.__name__ = torch_call.__qualname__ = program.function.name
        return self.setdefault(program, jax_private.jit_one_primitive(torch_call))

    def run(self, program: Program, operands: Operands) -> Arrays:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with jax.disable_jit(False):
                return self.run(program, operands)
        try:
            # An error is raised here, since `lowering.py` has JAX wait for a CPU executable.
            return self[program](*operands)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # From its second call on, jit reports a failure as a ValueError.
            if not str(error).startswith("INTERNAL: "):
                raise
            raise _exception_classes.restored(jax.errors.JaxRuntimeError, str(error)) from None


@call_p.def_impl
def _evaluate(*operands: jax.Array, program: Program) -> Arrays:
    executables = program.function.eager()
    if not isinstance(executables, Executables):  # The wrapper is gone, but a jaxpr remains.
        executables = Executables()
    try:
        return executables.run(program, operands)
    except jax.errors.JaxRuntimeError:
        if tangents := missing_tangents.one_by_one(executables.run, program, operands):
            return tangents
        raise


@call_p.def_effectful_abstract_eval
def _types(*operands: jax.core.ShapedArray, program: Program) -> tuple[sharding.Types, object]:
    return sharding.result_types(program, operands), effects.of(program)


def _jvp(primals: Arrays, tangents: Values, *, program: Program) -> tuple[Arrays, Values]:
    wrt = tuple(
        index
        for index, spec in enumerate(program.inputs)
        if spec.differentiable and type(tangents[index]) is not ad.Zero
    )
    of = tuple(index for index, spec in enumerate(program.outputs) if spec.differentiable)
    if wrt and not of and program.function.options.stateful:
        raise NotImplementedError(
            f"{program.function.name}: is stateful and has no result to differentiate, so a "
            "gradient through what it stores would be lost. Apply jax.lax.stop_gradient to its "
            "arguments, or return that state and pass it to the call that reads it."
        )
    if not (wrt and of):
        outputs, of, moved = bind(program, primals), (), []
    elif set(wrt) <= set(program.linear):
        outputs = bind(program, primals)
        linear = [ad.instantiate_zeros(tangent) for tangent in pick(tangents, program.linear)]
        moved = pick(bind(program, replaced(primals, program.linear, linear)), of)
    else:
        *outputs, token = bind(program.derive(Taped, wrt), primals)
        pushforward = program.derive(Pushforward, wrt, of)
        moved = list(bind(pushforward, [*primals, token, *pick(tangents, wrt)]))
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, replaced(zeros, of, moved)


def _transpose(cotangents: Values, *operands: Any, program: Program) -> Values:
    wanted = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    given = tuple(index for index, value in enumerate(cotangents) if type(value) is not ad.Zero)
    pulled: list[jax.Array | None] = [None] * len(operands)
    if not given:
        return pulled
    if not set(wanted) <= set(program.linear):
        return _transpose_declared(cotangents, operands, program, wanted, given)
    transposed = program.transposed(given)
    # torch's cotangents are the conjugates of JAX's.
    linear = [_conjugate(cotangent) for cotangent in pick(cotangents, given)]
    results = bind(transposed, [*operands[: program.linear[0]], *linear])
    for index, spec, result in zip(program.linear, transposed.outputs, results, strict=True):
        if ad.is_undefined_primal(operands[index]):
            own = program.inputs[index].levels
            axes = tuple(axis for axis, level in enumerate(spec.levels) if level not in own)
            summed = jnp.sum(result, axes, _dtypes.TO_JAX[spec.dtype]) if axes else result
            pulled[index] = sharding.like(_conjugate(summed), operands[index].aval)
    return pulled


def _transpose_declared(
    cotangents: Values, operands: Values, program: Program, wanted: Sequence[int], given: Indices
) -> Values:
    """Transpose a call that is linear only by the user's word, as an operator for GMRES is."""
    wrt = tuple(index for index in wanted if not program.inputs[index].is_token)
    of = tuple(index for index in given if not program.outputs[index].is_token)
    for spec in (*pick(program.inputs, wrt), *pick(program.outputs, of)):
        if not spec.differentiable:
            raise NotImplementedError(
                f"{program.function.name}: JAX transposes it as a linear operator, but {spec.name} "
                "has no derivative. Use floating or complex arrays that are differentiable."
            )
    if not (wrt and of):
        return [None] * len(operands)
    if program.function.options.stateful:
        raise NotImplementedError(
            f"{program.function.name}: is stateful, so it runs exactly once for each call, but to "
            "transpose it as a linear operator would run it again."
        )
    if not jax_private.is_eager():  # Otherwise the transpose is about to run, with its own test.
        linearity.refuse_nonlinear(program, operands, wrt, of)
    linear = program.derive(DeclaredLinear, wrt, of)
    # Zeros hold the places of the operands at `wrt`. For a token they are a miss on the tape.
    known = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    token = np.zeros(linear.inputs[linear.token].shape, np.int32)
    pulled = _transpose(pick(cotangents, of), *known, token, *pick(operands, wrt), program=linear)
    return replaced([None] * len(operands), wrt, pick(pulled, linear.linear))


def _conjugate(array: jax.Array) -> jax.Array:
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _batch(axis: Any, operands: Arrays, dims: Dims, *, program: Program) -> tuple[Arrays, Dims]:
    mapped = tuple(index for index, dim in enumerate(dims) if dim is not None)
    if all(dim is None for dim in dims) and not program.seen_to_draw:
        # Even if tracing saw no draw, since a function may draw only on some data.
        if not (program.differentiates or program.shared or program.function.seeded):
            program = program.derive(Shared)
        return bind(program, operands), [None] * len(program.outputs)
    program.function.note_vmap(mapped)
    batched = None
    if program.differentiates and not set(mapped) <= set(program.linear):
        batched = batched_by_user(program, axis.size)
    if batched is None:
        batched = program.derive(Batched, axis.size, mapped)
    else:
        mapped = tuple(range(len(operands)))
    columns = [
        batching.bdim_at_front(operands[index], dims[index], axis.size, axis.explicit_mesh_axis)
        for index in mapped
    ]
    return bind(batched, replaced(operands, mapped, columns)), [0] * len(batched.outputs)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    """Keep no graph and push no tangent that nothing reads, and skip a forward that none needs."""
    equation = rest[-1]  # The arguments before it differ between JAX's versions.
    program: Program = equation.params["program"]
    live: Indices = tuple(index for index, is_used in enumerate(used) if is_used)
    if not live and not equation.effects:
        checkpoints.note_dropped(program)
        return [False] * len(equation.invars), None
    outputs = equation.outvars
    if live and all(program.outputs[index].is_token for index in live) and not program.is_ordered:
        if not program.skipped:
            checkpoints.note_dropped(program)
            program, outputs = program.derive(Skipped, live), pick(outputs, live)
    else:
        while outputs and program.outputs[-1].is_token and not used[len(outputs) - 1]:
            program, outputs = program.untaped(), outputs[:-1]
        if 0 < len(live) < len(outputs) and (restricted := program.restricted(live)):
            program, outputs = restricted, pick(outputs, live)
    pruned = equation.replace(params={"program": program}, outvars=outputs)
    return [True] * len(equation.invars), pruned


def _split_known(trace: Any, *tracers: partial_eval.JaxprTracer, program: Program) -> Values:
    # Each step needs a draw of its own, and must update the state.
    if (program.may_draw or program.is_ordered) and jax_private.scan_is_hoisting():
        return jax_private.stage(trace, call_p, tracers, {"program": program})
    return trace.default_process_primitive(call_p, tracers, {"program": program})


def _split_for_checkpoint(
    policy: Callable[..., object],
    unknown: Sequence[bool],
    staged: Sequence[bool],
    equation: core.JaxprEqn,
) -> tuple[
    core.JaxprEqn | None, core.JaxprEqn | None, Sequence[bool], Sequence[bool], list[core.Var]
]:
    """JAX's own rule, except that a call which a recompute could not reproduce is saved."""
    yes, no = [True] * len(equation.outvars), [False] * len(equation.outvars)
    pairs = zip(equation.invars, staged, strict=True)
    residuals = [var for var, is_staged in pairs if isinstance(var, core.Var) and not is_staged]
    program: Program = equation.params["program"]
    verdict = policy(call_p, *(var.aval for var in equation.invars), **equation.params)
    if checkpoints.must_be_saved(program) or verdict in (True, Saveable):
        return (
            (None, equation, yes, yes, residuals) if any(unknown) else (equation, None, no, no, [])
        )
    if program.may_draw and not any(unknown):  # Tracing did not run it, so it must not draw.
        program = program.derive(Shared)
    first, again = (
        equation.replace(params={"program": checkpoints.as_run(program, is_recompute)})
        for is_recompute in (False, True)
    )
    if any(unknown):
        return None, again, yes, yes, residuals
    return first, again, no, yes, residuals


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.fancy_primitive_batchers[call_p] = _batch
partial_eval.dce_rules[call_p] = _prune
partial_eval.custom_partial_eval_rules[call_p] = _split_known
partial_eval.partial_eval_jaxpr_custom_rules[call_p] = _split_for_checkpoint
mlir.register_lowering(call_p, lowering.lower, cacheable=False)
jax_private.require_devices_when_lowering(call_p)
eager_control_flow.free_with_their_bodies(call_p)
