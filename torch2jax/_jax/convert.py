"""Conversions of concrete arrays between torch and JAX."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch2jax import _dtypes
from torch2jax._calling import containers
from torch2jax._errors import BridgeError
from torch2jax._jax import jax_private, lowering
from torch2jax._torch import thread_state, torch_private
from torch2jax._torch.devices import Cuda

_ROUTES = ("dlpack", "cpu", "host")
_PATIENCE_SECONDS = 10.0


def default_device() -> Any:
    """The device on which JAX puts an array that nothing else places."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def device_of(operands: Sequence[object]) -> torch.device:
    """Where JAX would run a call on these operands."""
    for operand in operands:
        value = jax_private.concrete_value(operand)
        if isinstance(value, jax.Array) and value.committed:
            return torch_device(value.addressable_shards[0].device)
    return torch_device(default_device())


def torch_device(device: Any) -> torch.device:
    if device.platform == "cpu":
        return torch.device("cpu")
    if device.platform not in ("gpu", "cuda"):
        raise RuntimeError(f"torch2jax runs on CPU and CUDA devices, not on {device}.")
    return Cuda(device.local_hardware_id).torch_device


def _check(value: Any, via: str, caller: str) -> None:
    if via not in _ROUTES:
        raise ValueError(f"via must be one of {_ROUTES}, not {via!r}")
    if isinstance(value, jax.core.Tracer):
        raise RuntimeError(
            f"{caller} needs a concrete array, but got a tracer. Under jit, grad or vmap, wrap "
            "the torch code with torch2jax instead of converting its arguments."
        )


def _dense(tensor: torch.Tensor, what: str, copy: bool) -> torch.Tensor:
    """The tensor's values in row-major order, in the dtype that JAX will hold them in."""
    if tensor.layout != torch.strided:
        raise TypeError(f"{what} has layout {tensor.layout}. Call .to_dense() on it first.")
    dtype = _dtypes.canonical(_dtypes.to_torch(tensor.dtype, what), jax_private.x64_flag.value)
    tensor = tensor.detach()
    if dtype != tensor.dtype and (complaint := _dtypes.overflow(tensor, dtype)):
        raise OverflowError(f"{what} {complaint}")
    shareable = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if not copy and shareable and dtype == tensor.dtype and tensor.data_ptr() % 64 == 0:
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)


def _as_numpy(dense: torch.Tensor) -> np.ndarray:
    flat = dense.cpu().as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(_dtypes.TO_JAX[dense.dtype]).reshape(dense.shape)


def copy_to_jax(tensor: torch.Tensor, what: str) -> jax.Array:
    """A copy on JAX's default device, free to move to wherever it is used."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(_as_numpy(_dense(tensor, what, copy=True)))


def as_argument(tensor: torch.Tensor) -> jax.Array | np.ndarray:
    """The tensor, uncopied if possible, for a jitted call that ends before torch uses it again."""
    copy = tensor.data_ptr() == 0  # A cotangent that torch knows to be zero has no memory.
    if tensor.is_cuda:
        return t2j(tensor, copy=copy)
    # A jitted function takes this in a tenth of the time of `jax.device_put`.
    return _as_numpy(_dense(tensor, "a tensor", copy))


def t2j(x: torch.Tensor, via: str = "dlpack", *, copy: bool = True) -> jax.Array:
    """A JAX array with a tensor's values, on the same device.

    With `jax_enable_x64` off, 64-bit values narrow; an integer that would not fit is an error.

    Args:
        x: A dense tensor of any strides.
        via: `"dlpack"` stays on the device; `"cpu"` or `"host"` goes through host memory.
        copy: With `False`, share the tensor's memory if it is contiguous, aligned to 64 bytes and
            needs no narrowing. Never write to it again, and on a GPU keep it alive.

    Example:
        ```python
        import torch
        from torch2jax import t2j

        assert t2j(torch.eye(3).T).shape == (3, 3)
        ```
    """
    _check(x, via, "t2j")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"t2j takes a tensor, not {type(x).__name__}. {_instead_of_t2j(x)}")
    if torch_private.is_wrapped(x) and torch_private.transform_depth():
        raise RuntimeError(
            "t2j needs a plain tensor, but got one that a transform of torch.func holds. There, "
            "wrap the JAX code with jax2torch instead of converting its arguments."
        )
    with jax.ensure_compile_time_eval(), torch_private.outside_transforms():
        dense = _dense(x, "the tensor", copy and not x.is_cuda)
        if dense.is_cuda and via == "dlpack" and dense.numel():
            with torch.cuda.device(dense.device):
                view = jax.dlpack.from_dlpack(dense)
            # XLA gives a view back to torch's allocator before its kernels have read it.
            return jax.numpy.array(view, copy=True).block_until_ready() if copy else view
        candidates = jax.local_devices(backend=dense.device.type)
        device = next(device for device in candidates if torch_device(device) == dense.device)
        # An array that is not committed to a device can still join a sharded computation.
        is_default = torch_device(default_device()) == dense.device
        return jax.device_put(_as_numpy(dense), None if is_default else device)


def _instead_of_t2j(value: object) -> str:
    """Another package called torch2jax converts modules and functions with its `t2j`."""
    if isinstance(value, torch.nn.Module):
        return (
            "To train a module in JAX, use `apply, params, state = wrap_module(module)`. To call "
            "it with its weights frozen, use `torch2jax(module)`."
        )
    if callable(value):
        return (
            "To call a torch function from JAX, use `torch2jax(fn)`; for a module, `wrap_module`."
        )
    return "For a pytree use tree_t2j."


def j2t(x: jax.Array | np.ndarray, via: str = "dlpack", *, copy: bool = True) -> torch.Tensor:
    """A tensor with an array's values and dtype, on the same device.

    Args:
        x: A concrete JAX array, or a NumPy array. A sharded one is gathered on its first device.
        via: `"dlpack"` stays on the device; `"cpu"` or `"host"` goes through host memory.
        copy: With `False`, share the memory of an array that is on one device. Writing to the
            tensor then corrupts the array.

    Example:
        ```python
        import jax.numpy as jnp
        from torch2jax import j2t

        assert j2t(jnp.arange(3.0)).sum() == 3
        ```
    """
    _check(x, via, "j2t")
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"j2t takes an array, not {type(x).__name__}. For a pytree use tree_j2t.")
    _dtypes.to_torch(x.dtype, "the array")  # DLPack's own refusal does not name the dtype.
    device = torch.device("cpu")
    if isinstance(x, jax.Array):
        if lowering.inside_call():
            _wait_inside_call(x)
        if via == "dlpack" and len(x.devices()) == 1 and x.size:
            shared = torch.from_dlpack(x)
            if not copy:
                return shared
            copied = shared.clone()
            if copied.is_cuda:  # JAX may reuse the memory as soon as the array is dropped.
                torch.cuda.current_stream(copied.device).synchronize()
            return copied
        device = torch_device(x.addressable_shards[0].device)
    with torch_private.outside_transforms():  # A transform's new tensor has no memory to fill.
        return copy_to_host(x).to(device)


def copy_to_host(array: jax.Array | np.ndarray) -> torch.Tensor:
    dtype = _dtypes.to_torch(array.dtype, "the array")
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    _as_numpy(tensor)[...] = np.asarray(array)
    return tensor


def _wait_inside_call(array: jax.Array) -> None:
    """The array may be the result of another wrapped call, which waits for this call's lock."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not array.is_ready():  # type: ignore[attr-defined]
        if time.monotonic() > deadline:
            raise BridgeError(
                "calls j2t on an array that JAX has yet to compute, and may compute only after "
                "this call. Pass the array as an argument, or call jax.block_until_ready on it "
                "first."
            )
        thread_state.let_others_call(0.005)


def tree_t2j(xs: Any, via: str = "dlpack", *, copy: bool = True) -> Any:
    """`t2j` on each tensor of a pytree. Other leaves stay as they are."""
    containers.register_loaded()
    convertible = torch.Tensor | jax.core.Tracer
    return jax.tree.map(lambda x: t2j(x, via, copy=copy) if isinstance(x, convertible) else x, xs)  # type: ignore[arg-type]


def tree_j2t(xs: Any, via: str = "dlpack", *, copy: bool = True) -> Any:
    """`j2t` on each JAX array of a pytree. Other leaves stay as they are."""
    return jax.tree.map(lambda x: j2t(x, via, copy=copy) if isinstance(x, jax.Array) else x, xs)


def dtype_t2j(dtype: Any) -> np.dtype:
    """The JAX dtype of the same name as a torch dtype. 64-bit dtypes are not narrowed."""
    return _dtypes.TO_JAX[_dtypes.to_torch(dtype, "the argument")]
