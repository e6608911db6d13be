"""What every wrapped function and module does with a call."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from torch2jax import _errors
from torch2jax._jax import jax_private, lowering, per_shard, primitive, sharding
from torch2jax._options import Options
from torch2jax._runtime.runner import Runner
from torch2jax._tracing import containers, statics
from torch2jax._tracing.arguments import Call, Examples, Mesh
from torch2jax._tracing.calling import Target
from torch2jax._tracing.signature import Signature, build

_MOST_SIGNATURES = 128

# A call's result, and the new values of the weights that it changes, by their index.
Outcome = tuple[Any, dict[int, jax.Array]]


class Wrapper:
    def __init__(self, target: Target, examples: Sequence[object], options: Options) -> None:
        containers.register_loaded()
        self._target, self._options = target, options
        self._examples = Examples(target, examples, options.example_kw)
        self._signatures: dict[Hashable, Signature] = {}

    def __repr__(self) -> str:
        return f"<torch2jax {self._target.name}>"

    _flatten: Callable[..., Call]  # Takes what a call takes.

    def _run(self, call: Call) -> Outcome:
        if lowering.inside_call():
            raise _errors.BridgeError(f"{self._target.name}: {_errors.NESTED_CALL}")
        if self._options.out_specs is not None and (found := per_shard.placement(call.operands)):
            return self._run_per_shard(call, *found)
        return self._run_whole(call)

    def _run_whole(self, call: Call, may_retrace: bool = True) -> Outcome:
        signature = self._signature(call)
        try:
            if jax_private.is_eager():
                results = signature.executables.run(signature.function, call.operands)
                if call.mutable:  # The caller may change them as soon as this returns.
                    jax.block_until_ready(results)
            else:
                with jax.named_scope(self._target.name):
                    results = primitive.bind(signature.function, call.operands)
                if signature.function.seen_to_draw:
                    results = [sharding.varying_everywhere(result) for result in results]
        except _errors.BridgeError as error:
            # Outside `jit`, a result that no longer fits its trace can simply be traced again.
            outgrown = isinstance(error, _errors.OutgrownError) or signature.statics.is_outdated()
            if not (may_retrace and outgrown):
                raise
            self._signatures.pop(self._key(call), None)
            return self._run_whole(call, may_retrace=False)
        if not signature.updated:
            return signature.structure.unflatten(results), {}
        count = signature.structure.num_leaves
        updates = dict(zip(signature.updated, results[count:], strict=True))
        return signature.structure.unflatten(results[:count]), updates

    def _key(self, call: Call) -> Hashable:
        return call.key, self._target.variant, statics.key(call.mutable) if call.mutable else None

    def _signature(self, call: Call) -> Signature:
        signature = self._signatures.get(self._key(call))
        if signature is None:
            signature = build(self._target, self._options, self._examples, call)
            # The key is made anew, since it leaves out what the function has just written to.
            signature = self._signatures.setdefault(self._key(call), signature)
            for oldest in list(self._signatures)[:-_MOST_SIGNATURES]:
                with contextlib.suppress(KeyError):  # Another thread was first.
                    del self._signatures[oldest]
        signature.statics.just_traced = True
        return signature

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
