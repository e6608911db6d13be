"""`torch2jax`: a torch function as a JAX function."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Unpack

import torch

from torch2jax._api import pickling
from torch2jax._api.options import PeerOptions, VmapMethod, options_from
from torch2jax._api.wrapper import Wrapper
from torch2jax._calling.target import Target
from torch2jax._modules.frozen import Frozen
from torch2jax._modules.module_target import bound
from torch2jax._objects import kinds
from torch2jax._options import Options
from torch2jax._tracing.arguments import Call, flatten_call


class WrappedFunction(Wrapper):
    def __init__(self, fn: Any, examples: tuple[Any, ...], options: Options) -> None:
        owner = fn.__self__ if inspect.ismethod(fn) else None
        target: Target
        if options.stateful:  # A module is called itself, so that its changes last.
            target = Target(fn)
        elif isinstance(fn, torch.nn.Module):
            target = Frozen(fn, None)
        elif isinstance(owner, torch.nn.Module) and getattr(owner, fn.__name__, None) == fn:
            target = Frozen(owner, fn.__name__)
        else:
            target = Target(fn)
        super().__init__(target, examples, options)
        self.__name__ = self.__qualname__ = target.name
        if inspect.isfunction(fn):
            functools.update_wrapper(self, fn, updated=())
            # JAX checks `static_argnames` and the like against the signature, which has one more.
            del self.__wrapped__  # type: ignore[attr-defined]
            self.__signature__ = _with_rng(inspect.signature(fn))

    def __call__(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        return self._run(flatten_call((), args, kwargs, rng))[0]

    def _flatten(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> Call:
        return flatten_call((), args, kwargs, rng)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and inspect.isfunction(self._target.source)
        return types.MethodType(self, instance) if binds else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A decorated function's name now means this wrapper, so pickle finds only it by name.
        if kinds.is_importable(self, self.__module__, self.__qualname__):
            return self.__qualname__
        target = self._target
        fn = bound(target.source, target.method) if isinstance(target, Frozen) else target.source
        wrap = functools.partial(torch2jax, **pickling.keywords_of(self._options, self._examples))
        return wrap, (fn,), pickling.labels(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.labels(state))
        # Version 0.1 stored a copy of a frozen module, and under this name the module itself first.
        if isinstance(self._target, Frozen) and "__submodules__" in state:
            self._target.source = state["__submodules__"][0]


def _with_rng(signature: inspect.Signature) -> inspect.Signature:
    rng = inspect.Parameter("rng", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = {"rng": rng, **signature.parameters}
    ordered = sorted(parameters.values(), key=lambda parameter: parameter.kind)
    return signature.replace(parameters=ordered)


def torch2jax(
    fn: Callable[..., Any] | None = None,
    *example_args: Any,
    output_shapes: Any = None,
    use_torch_vjp: bool = True,
    vmap_method: VmapMethod = "auto",
    chunk_size: int | None = None,
    autocast: torch.dtype | None = None,
    copy_inputs: bool = False,
    stateful: bool = False,
    lock: Any = True,
    out_specs: Any = None,
    **peer: Unpack[PeerOptions],
) -> Callable[..., Any]:
    """Make a torch function callable from JAX, under every JAX transformation.

    The result takes what `fn` takes, plus `rng=`, a JAX key for torch's random draws. Array leaves
    of the arguments reach `fn` as tensors. Other leaves reach it unchanged, and each new value is
    traced anew. `fn` returns a pytree of tensors, numbers and static values.

    Like any JAX function, `fn` must be pure unless it is `stateful`: tracing may run it on dummy
    values, and JAX may drop or repeat a call.

    Args:
        fn: A function of tensors, or a module to call with its weights frozen in torch. Leave it
            out to get a decorator with the other options.
        *example_args: Tensors, arrays or `ShapeDtypeStruct`s in the places of the arguments. Their
            values replace the dummy ones in the runs that find the output shapes. An int32
            example keeps its argument int32; with x64 off, a float64 example widens it.
        output_shapes: A pytree of objects with a shape and a dtype, or a function from the
            arguments, with `ShapeDtypeStruct`s for arrays, to one. Nothing then runs while tracing.
        use_torch_vjp: `False` takes gradients from `torch.autograd.grad` without first trying
            `torch.func.vjp`, and without a `FallbackWarning`.
        vmap_method: `"auto"` uses `torch.vmap`, or a loop where that fails. `"sequential"` always
            loops. `"expand_dims"` and `"broadcast_all"` call `fn` once with the batch axis in
            front, as in `jax.ffi.ffi_call`.
        chunk_size: The most rows of each `jax.vmap` that torch gets at once.
        autocast: `torch.bfloat16` or `torch.float16`, to run `fn` under `torch.autocast`.
        copy_inputs: Always give `fn` copies. With `wrap_module`, every call then also returns all
            of `state`.
        stateful: `fn` keeps state in what it captures, as an optimizer or an environment does. It
            then runs exactly once for each call, in order, and whatever would run it again is an
            error. Under a transformation it needs `output_shapes`. A module is then not frozen.
        lock: `True` holds one process-wide lock during each call, `False` holds none, and a lock
            of your own is held instead.
        out_specs: Run `fn` once for each shard of its arguments, with these `PartitionSpec`s for
            the results.
        **peer: The keywords of wrap-torch2jax that the migration page lists.

    Example:
        ```python
        import jax, torch
        from torch2jax import torch2jax

        @torch2jax
        def energy(x, *, power=2):
            return torch.sum(x**power)

        assert jax.jit(jax.grad(energy))(jax.numpy.ones(3)).tolist() == [2, 2, 2]
        ```
    """
    if fn is None:
        fn = peer.pop("torch_fn", None)
    given = {
        "output_shapes": output_shapes,
        "use_torch_vjp": use_torch_vjp,
        "vmap_method": vmap_method,
        "chunk_size": chunk_size,
        "autocast": autocast,
        "copy_inputs": copy_inputs,
        "stateful": stateful,
        "lock": lock,
        "out_specs": out_specs,
    }
    options = options_from(given | peer)

    def wrap(fn: Callable[..., Any]) -> WrappedFunction:
        if not callable(fn):
            raise TypeError(f"torch2jax wraps a function or a module, not {type(fn).__name__}.")
        return WrappedFunction(fn, example_args, options)

    return wrap if fn is None else wrap(fn)
