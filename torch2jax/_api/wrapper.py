"""What every wrapped function and module does with a call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from torch2jax import _errors
from torch2jax._jax import jax_private, lowering, per_shard, primitive, sharding
from torch2jax._options import Options
from torch2jax._runtime.runner import Runner
from torch2jax._tracing import trees
from torch2jax._tracing.arguments import Call, Examples
from torch2jax._tracing.calling import Target
from torch2jax._tracing.signature import Signature, build

_MOST_SIGNATURES = 128


class Wrapper:
    def __init__(self, target: Target, examples: Sequence[Any], options: Options) -> None:
        trees.register_tokenizer_output()
        self._target, self._options = target, options
        self._examples = Examples(target, examples, options.example_kw)
        self._signatures: dict[Any, Signature] = {}

    def __repr__(self) -> str:
        return f"<torch2jax {self._target.name}>"

    _flatten: Callable[..., Call]  # Takes what a call takes.

    def _run(self, call: Call) -> tuple[Any, dict[int, Any]]:
        """The result, and the new values of the weights that the call changes."""
        if lowering.inside_call():
            raise _errors.BridgeError(f"{self._target.name}: {_errors.NESTED_CALL}")
        if self._options.out_specs is not None and (found := per_shard.placement(call.operands)):
            return self._run_per_shard(call, *found)
        return self._run_whole(call)

    def _run_whole(self, call: Call) -> tuple[Any, dict[int, Any]]:
        signature = self._signature(call)
        if jax_private.is_eager():
            results = signature.executables.run(signature.function, call.operands)
        else:
            with jax.named_scope(self._target.name):
                results = primitive.bind(signature.function, call.operands)
            if signature.function.seen_to_draw:
                results = [sharding.varying_everywhere(result) for result in results]
        if not signature.updated:
            return signature.structure.unflatten(results), {}
        count = signature.structure.num_leaves
        updates = dict(zip(signature.updated, results[count:], strict=True))
        return signature.structure.unflatten(results[:count]), updates

    def _signature(self, call: Call) -> Signature:
        key = (call.key, self._target.variant)
        signature = self._signatures.get(key)
        if signature is None:
            signature = build(self._target, self._options, self._examples, call)
            signature = self._signatures.setdefault(key, signature)
            for oldest in list(self._signatures)[:-_MOST_SIGNATURES]:
                with contextlib.suppress(KeyError):  # Another thread was first.
                    del self._signatures[oldest]
        return signature

    def _run_per_shard(self, call: Call, mesh: Any, in_specs: Any) -> tuple[Any, dict[int, Any]]:
        runners = []  # What XLA traces while it partitions has no executable to own it.

        def run(mesh: Any, operands: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
            sizes = tuple(mesh.shape.items()) if mesh else None
            key = (call.key, sizes, *(operand.shape for operand in operands))
            shard = call._replace(operands=list(operands), key=key, mesh=mesh)
            if None in in_specs:
                runners.append(self._signature(shard).function.derive(Runner, True))
            return self._run_whole(shard)

        out_specs = (self._options.out_specs, jax.sharding.PartitionSpec())
        if None in in_specs:
            tag = np.array([self._signature(call).function.derive(Runner, True).id]).view(np.uint32)
            return per_shard.as_xla_shards(self._target.name, run, call.operands, out_specs, tag)
        return jax.shard_map(
            lambda *shards: run(mesh, shards), mesh=mesh, in_specs=in_specs, out_specs=out_specs
        )(*call.operands)
