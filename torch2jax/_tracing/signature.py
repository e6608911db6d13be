"""From one call's arguments to the program that serves all calls like it."""

import copy
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.tree_util import KeyPath, PyTreeDef

from torch2jax import _dtypes
from torch2jax._calling import numbers, sparse, trees
from torch2jax._calling.caller import Caller
from torch2jax._calling.layouts import Place
from torch2jax._calling.results import Expected, Output
from torch2jax._calling.target import Target
from torch2jax._calling.user_function import UserFunction
from torch2jax._errors import BridgeError
from torch2jax._jax import convert, jax_private, primitive
from torch2jax._modules.trainable import Trainable
from torch2jax._modules.weights import Role, refuse_shared_write
from torch2jax._objects import kinds
from torch2jax._objects.captured_use import CapturedUse
from torch2jax._options import Options
from torch2jax._programs.program import CapturedState, Indices, Spec
from torch2jax._torch import signals, thread_state
from torch2jax._tracing import pinning
from torch2jax._tracing.arguments import Call, Examples
from torch2jax._tracing.declared import declared_outputs
from torch2jax._tracing.output_aliases import aliases_for
from torch2jax._tracing.pinning import Observation, Observer, Timing
from torch2jax._tracing.probe import Findings, Purpose, Sample, SampleValue
from torch2jax._tracing.symbolic import probe


@dataclasses.dataclass
class Signature:
    function: UserFunction
    executables: primitive.Executables
    # Otherwise each eager call finds its own shapes, since one that did not fit would run twice.
    has_fixed_shapes: bool = True


class Earlier(NamedTuple):
    """A signature for such calls, which cannot serve this one."""

    signature: Signature
    was_outgrown: bool  # Whether this very call has run by it, and its result did not fit.


def build(
    observer: Observer,
    options: Options,
    examples: Examples,
    call: Call,
    seen: Observation,
    earlier: Earlier | None = None,
    may_call: bool = False,
) -> tuple[Signature, list[jax.Array] | None]:
    """If it `may_call`, an eager call is its own shape run, whose results come back too."""
    target, x64 = observer.target, jax_private.x64_flag.value
    slots = tuple(i for i, leaf in enumerate(call.leaves) if isinstance(leaf, trees.ARRAY_TYPES))
    leaves = [None if i in slots else leaf for i, leaf in enumerate(call.leaves)]
    statics = observer.statics_for(leaves, seen)
    caller = Caller(target, call.structure, statics, slots)
    inputs, samples = _operands(target, options, examples, call, slots)
    _add_sparse_stand_ins(caller, call, slots, samples)

    key = [Spec("rng", call.operands[-1].shape, torch.uint32)] if call.seeded else []
    widened = {
        i: sample.dtype for i, sample in enumerate(samples) if sample.dtype != inputs[i].dtype
    }
    function = UserFunction(
        caller, options, (*inputs, *key), widened=widened, seeded=call.seeded, x64=x64
    )

    is_eager = seen.timing is Timing.NOW and not any(map(_is_spread, call.operands))
    is_call = may_call and is_eager and options.output_shapes is None and _can_skip_xla(call)
    captured = CapturedState(seen.shares_state)
    if earlier and is_call:
        function.traits = earlier.signature.function.traits
    if options.stateful:
        function.options = options = _for_one_attempt(target, options, is_call)
        function.traits.captured_use = CapturedUse(is_examined=True)
        captured = CapturedState(
            seen.timing is Timing.COMPILED, is_updated=True, reads_own_writes=True
        )
        if seen.timing is not Timing.NOW and statics.recorded:
            statics.note_declared_state()

    if options.output_shapes is None:
        values = [jax_private.concrete_value(operand) for operand in call.operands]
        real = all(value is not None for value in values)
        # A shape may depend on a draw.
        own_key = values[-1] if call.seeded and (earlier or is_call) else None
        arguments = samples, own_key, convert.device_of(call.operands), real
        if is_call:
            purpose = Purpose.RETRY if earlier and earlier.was_outgrown else Purpose.CALL
            findings = probe(function, *arguments, purpose)
        else:
            with pinning.extra_runs(target.name, seen):
                findings, captured = _examine(function, seen, arguments)
        _leave_room(findings.outputs, findings.structure, caller, call)
        on_stand_ins = any(sample.value is None for sample in samples)
        expected = Expected(findings.structure, findings.outputs, on_stand_ins=on_stand_ins)
    else:
        findings, loose = declared_outputs(options, call, leaves, slots, inputs[function.weights :])
        if not options.stateful:
            statics.restart(pinning.numbers_in_values(seen))
            needs_order = seen.shares_state or _captures_training_norm(target, seen)
            captured = CapturedState(needs_order)
        expected = Expected(findings.structure, findings.outputs, declared=True, loose=loose)

    updated = earlier.signature.function.updated if earlier else ()
    if isinstance(target, Trainable):
        updated = _updated(target, function, findings, updated)
    if caller.uses_sparse or expected.matrices:  # `torch.func` has no rules for sparse tensors.
        options = dataclasses.replace(options, use_torch_vjp=False, vmap_method="sequential")
    executables = primitive.Executables()
    if options.out_specs is not None:  # It asks for a call on each shard, in any order.
        captured = CapturedState(reads_own_writes=captured.reads_own_writes)
    elif not findings.outputs and seen.timing is not Timing.COMPILED:
        captured = captured._replace(needs_order=True)  # Only an effect keeps such a call.
    captured = captured._replace(is_transformed=not is_eager)
    whole = function.returning(expected, updated, options, weakref.ref(executables), captured)
    if not is_eager:  # An eager call donates nothing.
        whole.output_aliases = aliases_for(whole, findings.returned, updated)
    if not is_call:
        return Signature(whole, executables), None
    is_steady = earlier is None or earlier.signature.function.outputs == whole.outputs
    signature = Signature(whole, executables, is_steady and not options.stateful)
    whole.history.has_run = True  # The call has made the checks of a first run.
    return signature, thread_state.protected((), _results_of_call, whole, findings, call)


def _is_spread(operand: object) -> bool:
    return isinstance(operand, jax.Array) and len(operand.devices()) > 1


def _can_skip_xla(call: Call) -> bool:
    """Whether JAX would do no more with the results than put them on the operands' device."""
    checks_values = jax.debug_nans.value or jax.debug_infs.value
    has_mesh = not jax.sharding.get_abstract_mesh().empty or any(
        isinstance(getattr(operand, "sharding", None), jax.NamedSharding)
        for operand in call.operands
    )
    return not (checks_values or has_mesh)


def _results_of_call(
    function: UserFunction, findings: Findings, call: Call, undo: thread_state.Undo
) -> list[jax.Array]:
    thread_state.make_neutral(undo, shuts_out_jax=False)
    device, expected = convert.device_of(call.operands), function.expected
    placed = [x.sharding for x in call.operands if isinstance(x, jax.Array) and x.committed]
    try:
        leaves = expected.leaves(findings.structure.unflatten(findings.leaves), device)
        results = [convert.t2j(function.conform(i, y, device)) for i, y in enumerate(leaves)]
        for position, index in enumerate(function.updated, len(leaves)):
            if index in findings.weights:
                results.append(
                    convert.t2j(function.conform(position, findings.weights[index], device))
                )
            else:
                results.append(jnp.asarray(call.operands[index]))
    except BridgeError as error:
        raise BridgeError(f"{function.name}: {error}") from None
    return jax.device_put(results, placed[0]) if placed else results


def _for_one_attempt(target: Target, options: Options, is_call: bool) -> Options:
    """A stateful function is run in the plainest way, since no other could be tried after it."""
    if options.output_shapes is None and not is_call:
        raise BridgeError(
            f"{target.name}: is stateful, so it must not run to find its shapes. Under a "
            "transformation, pass output_shapes= too. For no results, that is an empty tuple."
        )
    vmap_method = "sequential" if options.vmap_method == "auto" else options.vmap_method
    return dataclasses.replace(
        options, use_torch_vjp=False, vmap_method=vmap_method, copy_inputs=True
    )


def _captures_training_norm(target: Target, seen: Observation) -> bool:
    """With `output_shapes`, no run shows in time that calls update a captured module."""
    if seen.timing is not Timing.COMPILED or seen.recorded is None or target.is_module:
        return False
    modules = (vars(v) for v in seen.recorded.values() if kinds.is_a(v, torch.nn.Module))
    return any(each.get("training") and each.get("track_running_stats") for each in modules)


def _examine(
    function: UserFunction, seen: Observation, arguments: tuple[Any, Any, Any, Any]
) -> tuple[Findings, CapturedState]:
    """Find the shapes by extra runs, which also show what the function does with its objects."""
    target, statics = function.caller.target, function.caller.statics
    own = pinning.with_own_values(statics, seen.mutable)
    on_copies = copy.copy(function)
    on_copies.caller = function.caller.with_statics(own.statics)
    findings = probe(on_copies, *arguments, Purpose.EXAMINE, own.copies)
    if isinstance(target, Trainable) and (buffers := _may_carry_gradients(target, findings)):
        with signals.suppress_errors():  # Then it has no derivative at all.
            tracked = probe(on_copies, *arguments, Purpose.GRADIENTS, own.copies).tracked
            function.differentiate(buffers & tracked)

    use = function.traits.captured_use or CapturedUse()
    written = own.in_originals(findings.changed_values)
    statics.note(CapturedUse(changed=written))
    if use.reads_own_writes and seen.timing is Timing.COMPILED and statics.recorded:
        # Compiled code is called again without the fresh value that the caller may have meant for
        # each call. So what the function writes to in a value and then reads starts anew each run.
        nodes = statics.recorded.nodes
        statics.restart(e for e in written if e[0] in nodes and type(nodes[e[0]].value) is not list)
    if not (use.places.tensors or use.builds_on_writes):
        return findings, CapturedState(seen.shares_state)
    statics.note_state(use.places)
    is_updated = use.reads_own_writes or use.updates_tensors
    return findings, CapturedState(seen.timing is Timing.COMPILED, is_updated, use.reads_own_writes)


def _may_carry_gradients(target: Trainable, findings: Findings) -> frozenset[int]:
    """The buffers that could be a hidden state, through which torch differentiates."""
    return frozenset(
        index
        for index in findings.written - target.running_statistics()
        if (weight := target.weights[index]).role is Role.BUFFER
        if _dtypes.is_inexact(weight.example.dtype)
    )


def _updated(
    target: Trainable, function: UserFunction, findings: Findings, known: Indices
) -> Indices:
    """The weights whose new values every call returns. To return the others would copy them."""
    if lost := sorted(index for index in findings.changed if not target.can_return(index)):
        raise BridgeError(f"{target.name}: {target.refuse_change(*lost)}")
    tensors = {weight.name: weight.example for weight in target.weights}
    for index in findings.in_place:
        try:
            refuse_shared_write(target.weights[index].name, tensors)
        except BridgeError as error:
            raise BridgeError(f"{target.name}: {error}") from None
    weights, traits = list(enumerate(target.weights)), function.traits
    # A call of other shapes may put back what one has changed, and that does not show in tracing.
    target.seen_to_change |= findings.changed
    updated = {*known, *target.seen_to_change, *filter(target.can_return, findings.written)}
    updated |= {index for index, weight in weights if weight.is_mutable}
    if function.options.copy_inputs:
        updated |= {index for index, weight in weights if not weight.trainable}
    buffers = {index for index, weight in weights if weight.role is Role.BUFFER}
    if traits.draws is None:  # Only a run on real values shows which buffers change.
        updated |= buffers
    # A kernel that takes a buffer's address may write to it on other data. But a layer must be
    # given a place for every update, which a module that only reads should not need.
    if updated or not target.splitting.is_layer:
        updated |= buffers & traits.written_inputs
    # A teacher that starts equal to its student is written whole, but changes only in part.
    frozen = {index for index, weight in weights if weight.role is Role.FROZEN}
    if frozen & findings.changed:
        updated |= frozen & traits.written_inputs
    # LayerDrop, or a branch on the data, may have skipped a norm layer while tracing.
    if updated or traits.draws or not target.splitting.is_layer:
        updated |= target.running_statistics()
    return tuple(sorted(updated))


def _operands(
    target: Target, options: Options, examples: Examples, call: Call, slots: Indices
) -> tuple[list[Spec], list[Sample]]:
    """Each operand as JAX holds it, and as the function gets it."""
    described: list[tuple[str, Sample | None, bool]] = [
        (
            f"{'params' if weight.trainable else 'state'}[{weight.name!r}]",
            Sample(tuple(weight.example.shape), weight.example.dtype, weight.example),
            weight.differentiable,
        )
        for weight in (target.weights if isinstance(target, Trainable) else ())
    ]
    paths = [path for path, _ in jax.tree.flatten_with_path(call.arguments)[0]]
    for slot in slots:
        path = paths[slot]
        example = _counter(path) or examples.find(path)
        described.append((examples.name(path), example, _is_differentiable(options, paths, slot)))

    x64 = jax_private.x64_flag.value
    specs, samples = [], []
    for operand, (name, example, trainable) in zip(call.operands, described, strict=False):
        dtype = _dtypes.to_torch(operand.dtype, f"{target.name}: {name}")
        specs.append(Spec(name, operand.shape, dtype, (), trainable and _dtypes.is_inexact(dtype)))
        if example and _dtypes.canonical(example.dtype, x64) == dtype:
            dtype = example.dtype
        elif dtype == torch.int32 and not x64:  # torch wants its indices and labels in int64.
            dtype = torch.int64
        value: SampleValue = jax_private.concrete_value(operand)
        if not getattr(value, "is_fully_addressable", True):
            value = None
        if value is None and example and example.shape == operand.shape:
            value = example.value
        # A module's extra runs are on a twin, so nothing that they set up stays.
        is_tracked = not target.is_module and trainable and jax_private.has_tangent(operand)
        samples.append(Sample(operand.shape, dtype, value, is_tracked))
    return specs, samples


def _counter(path: KeyPath) -> Sample | None:
    """An example for a container's counter, such as how many tokens a cache has seen."""
    if not isinstance(path[-1], Place) or path[-1].number is None:
        return None
    number = path[-1].number
    value = torch.tensor(number, dtype=numbers.dtype_of(number, str(path[-1])), device="cpu")
    return Sample((), value.dtype, value)


def _add_sparse_stand_ins(
    caller: Caller, call: Call, slots: Indices, samples: list[Sample]
) -> None:
    for matrix in caller.sparse_arguments:
        leaves = range(len(call.leaves))[matrix.leaves][1:]
        places = [caller.target.weight_count + slots.index(leaf) for leaf in leaves]
        if any(samples[place].value is None for place in places):
            values = sparse.stand_in_indices(matrix, [samples[place].shape for place in places])
            for place, value in zip(places, values, strict=True):
                samples[place] = samples[place]._replace(value=value)


def _leave_room(outputs: list[Output], structure: PyTreeDef, caller: Caller, call: Call) -> None:
    """Give a sparse result as many entries as a sparse argument of its shape, at least.

    The run that found its size saw that argument without padding and duplicates. The next call's
    may have fewer of those, and a loop's carry must keep its size.
    """
    for result in sparse.find(structure):
        for argument in caller.sparse_arguments:
            if argument.shape == result.shape:
                given = np.shape(call.leaves[argument.start + 1])  # type: ignore[call-overload]
                own = outputs[result.start + 1][1]
                axis, given_axis = result.entry_axis(own), argument.entry_axis(given)
                room = math.prod(argument.shape[axis:given_axis]) * given[given_axis]
                for index in (result.start, result.start + 1):
                    name, shape, dtype = outputs[index]
                    shape = (*shape[:axis], max(shape[axis], room), *shape[axis + 1 :])
                    outputs[index] = name, shape, dtype


def _is_differentiable(options: Options, paths: Sequence[KeyPath], slot: int) -> bool:
    """Whether wrap-torch2jax's `nondiff_` options leave this leaf differentiable."""
    if options.nondiff_argnums is not None:
        group, first = paths[slot][:2]
        return not (group.idx == 0 and first.idx in options.nondiff_argnums)
    if options.nondiff_mask is None:
        return True
    if len(options.nondiff_mask) != len(paths):
        raise ValueError(
            f"nondiff_mask has {len(options.nondiff_mask)} entries, but the arguments have "
            f"{len(paths)} leaves. Give one bool for each leaf."
        )
    return not options.nondiff_mask[slot]
