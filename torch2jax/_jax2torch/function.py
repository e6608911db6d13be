"""`jax2torch`: from a call's pytrees to a computation, and back."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch2jax import _dtypes
from torch2jax._jax import convert
from torch2jax._jax2torch import trees
from torch2jax._jax2torch.computations import Context, UserFunction

_MOST_SIGNATURES = 128


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def jax_dtype(dtype: torch.dtype, x64: bool, what: str) -> Any:
    """Integers narrow, since `t2j` checks that they fit. Floats would lose digits unnoticed."""
    narrow = _dtypes.canonical(_dtypes.to_torch(dtype, what), x64)
    if narrow != dtype and _dtypes.is_inexact(dtype):
        raise TypeError(
            f"{what} has dtype {dtype}, but jax_enable_x64 is off. Call "
            f"jax.config.update('jax_enable_x64', True), or cast it to {narrow}."
        )
    return _dtypes.TO_JAX[narrow]


class TorchFunction:
    """What `jax2torch` returns."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        # It imports torch's compiler, which takes a second that other users should not pay.
        from torch2jax._jax2torch import autograd

        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name, self._autograd = fn, name_of(fn), autograd
        self._computation = functools.lru_cache(_MOST_SIGNATURES)(self._trace)
        self._uncompiled = torch.compiler.disable(self._call)

    def __repr__(self) -> str:
        return f"<jax2torch {self._name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # A decorated function's name now means this wrapper, so pickle finds only it by name.
        found = sys.modules.get(self.__module__)
        path = getattr(self, "__qualname__", "")
        for name in path.split("."):
            found = getattr(found, name, None)
        return path if found is self else (jax2torch, (self._fn,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._uncompiled(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._autograd.refuse_inside_torch2jax(self._name)
        arrays, call = trees.split((args, kwargs), torch.Tensor)
        self._check_statics(call)
        device = self._device_of([x for x in arrays if isinstance(x, torch.Tensor)])
        tensors = [x if isinstance(x, torch.Tensor) else convert.j2t(jnp.array(x)) for x in arrays]
        tensors = [x if x.device == device else x.to(device) for x in tensors]
        signature = tuple((x.shape, x.dtype, x.layout) for x in tensors)
        computation = self._computation(call, signature, device, jax.enable_x64.value)
        *outputs, _ = self._autograd.call(computation, tensors)
        return computation.result.fill(outputs)

    def _check_statics(self, call: trees.Skeleton) -> None:
        for position, value in call.statics:
            try:
                hash(value)
            except TypeError:
                raise TypeError(
                    f"{self._name}: {_spell(call.paths()[position])} is not a tensor, so it is "
                    f"static, but a {type(value).__name__} cannot be hashed. Pass a hashable "
                    "value, or register its class as a JAX pytree."
                ) from None

    def _device_of(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        """As in torch, a scalar on the CPU may join tensors on a GPU."""
        devices = {x.device for x in tensors if x.ndim or x.device.type != "cpu"}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"{self._name}: got tensors on {found}. Move them to one device.")
        if devices:
            return devices.pop()
        return torch.device("cpu") if tensors else torch.get_default_device()

    def _trace(
        self, call: trees.Skeleton, signature: Sequence[Any], device: torch.device, x64: bool
    ) -> UserFunction:
        inputs = []
        for path, (shape, dtype, layout) in zip(call.array_paths(), signature, strict=True):
            what = f"{self._name}: {_spell(path)}"
            if layout != torch.strided:
                raise TypeError(f"{what} has layout {layout}. Call .to_dense() on it first.")
            inputs.append(jax.ShapeDtypeStruct(shape, jax_dtype(dtype, x64, what)))
        context = Context(self._name, self._jax_device(device), x64)
        return UserFunction(context, inputs, self._fn, call)

    def _jax_device(self, device: torch.device) -> Any:
        try:
            candidates = jax.local_devices(backend=device.type)
        except RuntimeError:  # JAX has no such backend.
            candidates = []
        for candidate in candidates:
            if convert.torch_device(candidate) == device:
                return candidate
        raise RuntimeError(
            f"{self._name}: got tensors on {device}, a device that JAX does not have. Move them to "
            "the CPU, or for a GPU install JAX's CUDA plugin, and check JAX_PLATFORMS."
        )


def _spell(path: Sequence[Any]) -> str:
    """A path in `(args, kwargs)`."""
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))


def jax2torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function that takes and returns tensors, and that torch can differentiate.

    It works under `backward` to any order, forward mode, `torch.func`, `torch.utils.checkpoint`
    and `torch.compile`. It runs on the tensors' device, and is compiled once for each signature.

    Args:
        fn: A function that `jax.jit` can trace. Its arguments and its result may be any pytrees.
            A tensor, a NumPy array, a JAX array or a key reaches it as a JAX array. Any other
            value is static: it must be hashable, and each new one compiles `fn` again.

    Example:
        ```python
        import jax.numpy as jnp, torch
        from torch2jax import jax2torch

        x = torch.zeros(3, requires_grad=True)
        jax2torch(jnp.sin)(x).sum().backward()
        assert x.grad.tolist() == [1, 1, 1]
        ```
    """
    if not callable(fn):
        raise TypeError(
            f"jax2torch takes a function, not {type(fn).__name__}. To convert arrays, use j2t or "
            "tree_j2t."
        )
    return TorchFunction(fn)
