"""Frees what an un-jitted `scan`, `while_loop` or `cond` compiled, once its body is gone.

JAX runs those through `dispatch.xla_primitive_callable`, whose cache holds their jaxprs strongly.
A jaxpr with a wrapped call in it holds the user's module, which would then never be freed. Control
flow with such a call therefore gets a cache that holds its jaxprs weakly, as that of `jit` does.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives

from torch2jax._jax import jax_private

# Each entry also has the weak references whose callbacks remove it.
_compiled: dict[Hashable, tuple[Callable[..., Any], list[object]]] = {}
_verdicts: weakref.WeakKeyDictionary[core.Jaxpr, bool] = weakref.WeakKeyDictionary()


def has_call(call: core.Primitive, params: dict[str, Any]) -> bool:
    """Whether the bridge's primitive `call` is anywhere in the jaxprs among these parameters."""
    for jaxpr in core.jaxprs_in_params(params):
        if jaxpr not in _verdicts:
            _verdicts[jaxpr] = any(
                equation.primitive is call or has_call(call, equation.params)
                for equation in jaxpr.eqns
            )
        if _verdicts[jaxpr]:
            return True
    return False


def free_with_their_bodies(call: core.Primitive) -> None:
    """Take over the eager control flow that has `call` in it, and leave all else to JAX."""

    def run(
        primitive: core.Primitive, own: Callable[..., Any], /, *args: Any, **params: Any
    ) -> Any:
        if not has_call(call, params):
            return own(*args, **params)
        with jax.disable_jit(False):
            return _compile(primitive, params)(*args)

    # With a JAX that lacks these names, such a loop only keeps its module alive.
    for name in ("scan_p", "while_p", "cond_p"):
        primitive = getattr(primitives, name, None)
        if primitive is not None and jax_private.CAN_COMPILE_EAGERLY:
            primitive.def_impl(functools.partial(run, primitive, primitive.impl))


def _compile(primitive: core.Primitive, params: dict[str, Any]) -> Callable[..., Any]:
    key = primitive, *((name, _map_jaxprs(weakref.ref, value)) for name, value in params.items())
    entry = _compiled.get(key)
    if entry is None:
        references: list[object] = []

        def stand_in(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
            """A copy for the jitted function to hold: the original would keep its own key alive."""
            references.append(weakref.ref(jaxpr, functools.partial(_compiled.pop, key)))
            return copy.copy(jaxpr)

        copies = {name: _map_jaxprs(stand_in, value) for name, value in params.items()}
        entry = _compiled[key] = jax_private.compile_eagerly(primitive, copies), references
    return entry[0]


def _map_jaxprs(function: Callable[[core.ClosedJaxpr], object], param: object) -> object:
    if type(param) is tuple:  # The branches of a `cond`.
        return tuple(_map_jaxprs(function, item) for item in param)
    return function(param) if isinstance(param, core.ClosedJaxpr) else param
