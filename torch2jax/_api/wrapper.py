"""What every wrapped function and module does with a call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from torch2jax import _errors
from torch2jax._calling import containers, statics
from torch2jax._calling.target import Target
from torch2jax._jax import lowering, per_shard, primitive, sharding
from torch2jax._modules.batch_statistics import refuse_synchronized
from torch2jax._options import Options
from torch2jax._runtime.runner import Runner
from torch2jax._tracing import pinning
from torch2jax._tracing.arguments import Call, Examples, Mesh
from torch2jax._tracing.pinning import Observation, Observer, Timing
from torch2jax._tracing.signature import Earlier, Signature, build

_MOST_SIGNATURES = 128
# Of those whose objects have changed since. A few may be needed again, as a module's two modes are.
_MOST_OUTDATED = 4

# A call's result, and the new values of the weights that it changes, by their index.
Outcome = tuple[Any, dict[int, jax.Array]]


class Wrapper:
    def __init__(self, target: Target, examples: Sequence[object], options: Options) -> None:
        if options.stateful and target.is_module:
            raise TypeError(
                f"{target.name}: stateful=True is an option of torch2jax. Here JAX carries the "
                "module's state: its buffers, and the attributes that mutable= names."
            )
        containers.register_loaded()
        self._target, self._options = target, options
        self._examples = Examples(target, examples, options.example_kw)
        self._observer = Observer(target)
        self._signatures: dict[Hashable, Signature] = {}

    def __repr__(self) -> str:
        return f"<torch2jax {self._target.name}>"

    _flatten: Callable[..., Call]  # Takes what a call takes.

    def _run(self, call: Call) -> Outcome:
        if lowering.inside_call():
            raise _errors.BridgeError(f"{self._target.name}: {_errors.NESTED_CALL}")
        if self._examples.subclasses:
            call = self._examples.with_classes(call)
        found = None if self._options.out_specs is None else per_shard.placement(call.operands)
        if found or sharding.is_on_a_shard():
            refuse_synchronized(self._target.name, [*self._target.roots, *call.mutable])
        return self._run_per_shard(call, *found) if found else self._run_whole(call)

    def _run_whole(self, call: Call, outgrown: Signature | None = None) -> Outcome:
        seen = self._observer.observe(call.mutable)
        signature, results = self._signature_and_results(call, seen, outgrown)
        function = signature.function
        try:
            if results is not None:
                pass  # The run that found the shapes was this call.
            elif seen.timing is not Timing.NOW:
                if seen.timing is Timing.COMPILED:
                    pinning.note_call(function.name, function.caller.statics, seen)
                with jax.named_scope(function.name):
                    results = primitive.bind(function, call.operands)
                if function.seen_to_draw:
                    results = [sharding.varying_everywhere(result) for result in results]
            elif call.mutable:
                results = self._run_on_own_objects(signature, call, seen)
            else:
                results = signature.executables.run(function, call.operands)
        except _errors.BridgeError as error:
            # Outside `jit`, a result that no longer fits its trace can simply be traced again.
            is_outdated = isinstance(error, _errors.OutgrownError) or (
                seen.timing is Timing.NOW and function.caller.statics.callers_changes()
            )
            if outgrown or not is_outdated or seen.timing is Timing.COMPILED:
                raise
            return self._run_whole(call, signature)
        structure = function.expected.structure
        if not function.updated:
            return structure.unflatten(results), {}
        updates = dict(zip(function.updated, results[structure.num_leaves :], strict=True))
        return structure.unflatten(results[: structure.num_leaves]), updates

    def _run_on_own_objects(self, signature: Signature, call: Call, seen: Observation) -> Any:
        """An eager call gets the caller's very objects, not the equal ones that were traced."""
        own = signature.function.caller.statics
        with own.lock:
            traced = own.leaves
            own.leaves = [*call.leaves, *traced[len(call.leaves) :]]
            try:
                # The caller may change them as soon as this returns.
                return jax.block_until_ready(
                    signature.executables.run(signature.function, call.operands)
                )
            finally:
                own.leaves = traced
                statics.note_changes(seen.recorded.changes() if seen.recorded else ())

    def _signature(self, call: Call) -> Signature:
        seen = self._observer.observe(call.mutable)
        return self._signature_and_results(call, seen, None, may_call=False)[0]

    def _signature_and_results(
        self, call: Call, seen: Observation, outgrown: Signature | None, may_call: bool = True
    ) -> tuple[Signature, Sequence[jax.Array] | None]:
        """The results are those of an eager call whose shapes only the call itself could show."""
        key = call.key, self._target.variant, seen.key
        known = outgrown or self._signatures.get(key)
        if known and call.mutable and seen.timing is not Timing.NOW:
            known = None if known.function.caller.statics.writes_to_others(call.leaves) else known
        if known and known.has_fixed_shapes and not outgrown:
            return known, None
        earlier = Earlier(known, was_outgrown=outgrown is not None) if known else None
        arguments = self._observer, self._options, self._examples, call, seen
        signature, results = build(*arguments, earlier, may_call)
        if seen.timing is Timing.NOW:
            self._signatures[key] = signature
        # The key is made anew, since it leaves out what the function has just written to.
        self._signatures[call.key, key[1], self._observer.observe(call.mutable).key] = signature
        self._forget_old_signatures()
        return signature, results

    def _forget_old_signatures(self) -> None:
        """Each holds its objects as they were, and so what the user has replaced since."""
        known = list(self._signatures.items())
        outdated = [key for key, each in known if each.function.caller.statics.is_outdated()]
        for key in (*outdated[:-_MOST_OUTDATED], *dict(known[:-_MOST_SIGNATURES])):
            self._signatures.pop(key, None)  # Another thread may have been first.

    def _run_per_shard(
        self, call: Call, mesh: Mesh, in_specs: tuple[PartitionSpec | None, ...]
    ) -> Outcome:
        runners = []  # What XLA traces while it partitions has no executable to own it.

        def run(mesh: Mesh | None, operands: Sequence[jax.Array]) -> Outcome:
            sizes = tuple(mesh.shape.items()) if mesh else None
            key = (call.key, sizes, *(operand.shape for operand in operands))
            shard = call._replace(operands=list(operands), key=key, mesh=mesh)
            if None in in_specs:
                runners.append(self._signature(shard).function.derive(Runner, True))
            return self._run_whole(shard)

        out_specs = (self._options.out_specs, PartitionSpec())
        if None in in_specs:
            tag = np.array([self._signature(call).function.derive(Runner, True).id]).view(np.uint32)
            return per_shard.as_xla_shards(self._target.name, run, call.operands, out_specs, tag)
        return jax.shard_map(
            lambda *shards: run(mesh, shards), mesh=mesh, in_specs=in_specs, out_specs=out_specs
        )(*call.operands)
