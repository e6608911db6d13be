"""Every private name of JAX that the bridge uses, and why. A new version breaks things here."""

import contextvars
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import callback, core, dispatch, effects, pjit
from jax._src import tree_util as private_tree_util
from jax._src.interpreters import ad, batching, pxla
from jax._src.interpreters.partial_eval import DynamicJaxprTrace, new_eqn_recipe
from jax._src.lib import _jax
from jax.extend import source_info_util
from jax.extend.core import Effect, Primitive
from jax.interpreters.partial_eval import JaxprTracer, PartialVal

from torch2jax import _native

Function = TypeVar("Function", bound=Callable[..., object])

# Outside all transformations, a call can skip `bind` and go straight to its executable.
is_eager: Callable[[], bool] = core.trace_ctx.is_top_level

TOKEN_TYPE = core.abstract_token

# The batching rules of `cond` and `while_loop` look for this very effect, which `io_callback` has.
IO_EFFECT = callback._IOEffect

x64_flag = jax.enable_x64
# The handler cannot afford a `with` block for this flag, which stops JAX from running anything.
read_no_execution = jax.no_execution.get_local
swap_no_execution = jax.no_execution.swap_local


def outermost_jaxpr_trace() -> object:
    """The trace of the outermost `jit`, `scan` or the like that is building a program, or None."""
    found, trace = None, core.trace_ctx.trace
    while trace is not None:
        found = trace if isinstance(trace, DynamicJaxprTrace) else found
        trace = getattr(trace, "parent_trace", None)
    return found


def concrete_value(operand: object) -> jax.Array | np.ndarray | None:
    """The value behind a tracer of an eager `grad`, or None where tracing has none."""
    value = core.to_concrete_value(operand)
    # `grad(f)(1.0)` keeps the Python number inside its tracer.
    return np.asarray(value) if isinstance(value, int | float | complex) else value


def has_tangent(operand: object) -> bool:
    """Whether a derivative is being taken through it. An inner `jit` or loop hides that."""
    while isinstance(operand, batching.BatchTracer):
        operand = operand.val
    return hasattr(operand, "tangent") and type(operand.tangent) is not ad.Zero


def variables_in(size: Any) -> set[str]:
    """The names in a symbolic size."""
    return size._get_vars()


def size_at(size: Any, values: Any) -> int:
    """A size, with these values for the variables in it if it is symbolic."""
    return int(size._evaluate(values)) if jax.export.is_symbolic_dim(size) else size


def allow_everywhere(effect: type[Effect]) -> None:
    """Let an effect appear under jit, control flow, checkpoint and custom rules.

    Each has a list of the effects that it allows: https://github.com/jax-ml/jax/issues/11916
    """
    effects.lowerable_effects.add_type(effect)
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)
    effects.custom_derivatives_allowed_effects.add_type(effect)


def order_within_executables(effect: type[Effect]) -> None:
    """Have JAX pass a token from each operation with this effect to the next.

    JAX would also pass it from one executable to the next, although a device runs those in order
    anyway. After one had failed, all later ones would then fail with its error.
    """
    effects.ordered_effects.add_type(effect)
    effects.shardable_ordered_effects.add_type(effect)
    keep = dispatch.RuntimeTokenSet.set_token_result

    @functools.wraps(keep)
    def keep_others(tokens: Any, kind: Effect, token: Any) -> None:
        if not isinstance(kind, effect):
            keep(tokens, kind, token)

    dispatch.RuntimeTokenSet.set_token_result = keep_others  # type: ignore[method-assign,assignment]


def wait_for_executables_that_keep(mark: object) -> None:
    """Have a call return only once its executable has run, if that has `mark` among its keepalives.

    An effect would not make JAX wait, and would cost each call JAX's dispatch in Python. Other
    executables are called as before, at no cost.
    """
    initialize, get_fastpath_data = pxla.ExecuteReplicated.__init__, pjit._get_fastpath_data

    @functools.wraps(initialize)
    def initialize_and_mark(execute: Any, *args: Any, **kwargs: Any) -> None:
        initialize(execute, *args, **kwargs)
        if any(kept is mark for kept in execute.keepalive or ()):
            execute.__class__ = _ExecuteAndWait

    @functools.wraps(get_fastpath_data)
    def get_waiting_fastpath_data(executable: Any, *args: Any, **kwargs: Any) -> Any:
        data = get_fastpath_data(executable, *args, **kwargs)
        if data is None or not isinstance(executable.unsafe_call, _ExecuteAndWait):
            return data
        waiting = private_tree_util.dispatch_registry.flatten(_Awaited(data.out_pytree_def))[1]
        return data._replace(out_pytree_def=waiting)

    pxla.ExecuteReplicated.__init__ = initialize_and_mark  # type: ignore[method-assign,assignment]
    pjit._get_fastpath_data = get_waiting_fastpath_data


class _ExecuteAndWait(pxla.ExecuteReplicated):
    """JAX's dispatch in Python: of a first call, of one with effects, and of a `Compiled`."""

    __slots__ = ()

    def __call__(self, *args: Any) -> Any:
        _native.before_waiting()
        results = jax.block_until_ready(super().__call__(*args))
        for device in () if results else self._local_devices:
            dispatch.runtime_tokens.output_runtime_tokens[device].block_until_ready()
        return results


class _Awaited:
    """A pytree that waits for its leaves when it is unflattened, and then becomes `structure`.

    JAX's dispatch in C++ runs no Python for one executable alone, except to unflatten its results.
    """

    def __init__(self, structure: jax.tree_util.PyTreeDef) -> None:
        self.structure = structure

    def flatten(self) -> tuple[Sequence[int], jax.tree_util.PyTreeDef]:
        return range(self.structure.num_leaves), self.structure

    @staticmethod
    def unflatten(structure: jax.tree_util.PyTreeDef, results: Any) -> Any:
        if results:
            _native.before_waiting()
            results[0].block_until_ready()  # All results of an executable become ready together.
        return structure.unflatten(results)


jax.tree_util.register_pytree_node(_Awaited, _Awaited.flatten, _Awaited.unflatten)


def jit_one_primitive(bind: Function) -> Function:
    """`jax.jit`, except that `jax_debug_nans` blames `bind` instead of running it again."""
    bind._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(bind)  # type: ignore[return-value]


def require_devices_when_lowering(primitive: Primitive) -> None:
    """`custom_partitioning`, which the lowering rule may use, needs them."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def only_compiles(backend: object) -> bool:
    """Whether this is the client of a topology, which compiles for devices that it has not."""
    return isinstance(backend, getattr(_jax, "CompileOnlyPyClient", ()))


CAN_COMPILE_EAGERLY = hasattr(dispatch, "xla_primitive_callable")


def compile_eagerly(primitive: Primitive, params: Mapping[str, object]) -> Callable[..., Any]:
    """The jitted function by which JAX runs one primitive, but not from its everlasting cache."""
    return inspect.unwrap(dispatch.xla_primitive_callable)(primitive, **params)


def cache_executables_that_own(kind: type) -> None:
    """Let the persistent cache store an executable whose host callbacks are all of this kind.

    Newer versions of JAX store any executable, and attach this process's callbacks when they load
    it. The older ones store none that has a callback, although their jaxlib can do the same.
    """
    try:
        from jax._src import compilation_cache, compiler

        load, get = compilation_cache.get_executable_and_time, compiler.compile_or_get_cached
        read, write = compiler._cache_read, compiler._cache_write
    except (AttributeError, ImportError):  # At worst, such an executable is compiled again.
        return
    if "host_callbacks" in inspect.signature(load).parameters:
        return
    owned: contextvars.ContextVar[Sequence[object]] = contextvars.ContextVar("owned", default=())

    @functools.wraps(get)
    def get_with_owned(*args: Any, **kwargs: Any) -> Any:
        callbacks = inspect.signature(get).bind(*args, **kwargs).arguments["host_callbacks"]
        before = owned.set(callbacks if all(isinstance(c, kind) for c in callbacks) else ())
        try:
            return get(*args, **kwargs)
        finally:
            owned.reset(before)

    def read_and_attach(name: str, key: str, options: Any, backend: Any, devices: Any) -> Any:
        if callbacks := list(owned.get()):
            backend = _Attaching(backend, callbacks)
        return read(name, key, options, backend, devices)

    def write_despite_callbacks(*args: Any) -> None:
        *entry, callbacks = args
        write(*entry, host_callbacks=() if owned.get() else callbacks)  # type: ignore[misc]

    compiler.compile_or_get_cached = get_with_owned
    compiler._cache_read = read_and_attach  # type: ignore[assignment]
    compiler._cache_write = write_despite_callbacks  # type: ignore[assignment]


class _Attaching:
    """A backend that gives these host callbacks to each executable that it loads."""

    def __init__(self, backend: Any, callbacks: Sequence[object]) -> None:
        self._backend, self._callbacks = backend, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def deserialize_executable(self, serialized: bytes, devices: Any, options: Any) -> Any:
        return self._backend.deserialize_executable(serialized, devices, options, self._callbacks)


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
    avals, found = primitive.abstract_eval(*(tracer.aval for tracer in tracers), **params)
    results = [JaxprTracer(trace, PartialVal.unknown(aval), None) for aval in avals]
    source = source_info_util.current()
    recipe = new_eqn_recipe(trace, tracers, results, primitive, dict(params), found, source)
    for result in results:
        result.recipe = recipe
    return results
