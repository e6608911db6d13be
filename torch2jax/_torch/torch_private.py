"""Every private name of torch that the bridge uses. A new version breaks things here."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
TORCH_LIBRARY = _C.__file__

# torch: modes

any_autocast_enabled = _C._is_any_autocast_enabled
function_modes_active = _C._len_torch_function_stack
outside_transforms = _C._DisableFuncTorch
script_is_optimized = _C._get_graph_executor_optimize
optimize_script = _C._set_graph_executor_optimize
backward_is_threaded = _C._is_multithreading_enabled
thread_backward = _C._set_multithreading_enabled


class DispatchMode(TorchDispatchMode):
    """A mode that a node's hooks switch on and off. It leaves torch's process-wide flags alone."""

    def switch_on(self, cotangents: Sequence[Any]) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def switch_off(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import the compiler.


class QuietVmap:
    """Silences the warning that an operator has no batching rule."""

    def __enter__(self) -> None:
        _C._functorch._set_vmap_fallback_warning_enabled(False)

    def __exit__(self, *_: object) -> None:
        _C._functorch._set_vmap_fallback_warning_enabled(True)


def default_autograd_state() -> contextlib.AbstractContextManager[Any]:
    """Grad mode on, inference mode off. Leaving restores these and whether autocast is on."""
    return _C._InferenceMode(False)


def as_fakes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors without values, which refuse `data_ptr()` rather than crash a kernel.

    Their mode is not entered, so that what the user's code makes and caches stays real.
    """
    from torch._functorch import config as settings  # Slow to import, and rarely needed.
    from torch._subclasses import FakeTensorMode

    with settings.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True)
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]


def is_fake(tensor: torch.Tensor) -> bool:
    return type(unwrap(tensor)).__name__ == "FakeTensor"


# torch: tensors and storages

CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# Such a tensor has no memory. The backward of `sgn` returns one.
is_zero_tensor = _C.TensorBase._is_zerotensor


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor under all of `torch.func`'s wrappers, with vmap's axes in place."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def carries_grad(tensor: torch.Tensor) -> bool:
    """Whether a derivative at any level may pass through it."""
    return tensor.requires_grad or unwrap(tensor) is not tensor


def is_batched(tensor: torch.Tensor) -> bool:
    return unwrap(tensor).dim() != tensor.dim()


def map_like_vmap(
    function: Callable[..., Sequence[Any]], size: int, columns: Sequence[Any]
) -> list[Any]:
    """`torch.vmap(function)(*columns)` on flat tensors, without its costly pytrees."""
    functorch = _C._functorch
    level = functorch._vmap_increment_nesting(size, "error")
    try:
        results = function(*[functorch._add_batch_dim(column, 0, level) for column in columns])
        return [functorch._remove_batch_dim(result, level, size, 0) for result in results]
    finally:
        functorch._vmap_decrement_nesting()


def as_rows(tensor: torch.Tensor, levels: int) -> torch.Tensor:
    """Hand the leading axes of a plain tensor to the innermost `levels` calls of `torch.vmap`."""
    for depth in reversed(range(levels)):
        tensor = _C._functorch._add_batch_dim(tensor, 0, _C._functorch.current_level() - depth)
    return tensor


version: Callable[[torch.Tensor], int] = attrgetter("_version")


def is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def watch_storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def storage_holders(watched: StorageWeakRef) -> int:
    return _C._storage_Use_Count(watched.cdata)


def surviving_storage(watched: StorageWeakRef) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(watched.cdata)


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Re-point a storage, and so all of its tensors, at a copy, if this torch can."""
    if CAN_MOVE_STORAGE:
        storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
    return CAN_MOVE_STORAGE


def module_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    return module._parameters, module._buffers


def compile_like(original: Any, twin: Any) -> None:
    """Repeat `original.compile(...)`, which a deep copy forgets, with the same options."""
    compiled = getattr(original, "_compiled_call_impl", None)
    if isinstance(compiled, types.FunctionType):
        for cell in compiled.__closure__ or ():
            if type(cell.cell_contents).__name__ == "OptimizeContext":
                twin._compiled_call_impl = cell.cell_contents(twin._call_impl)


# torch: the autograd graph

next_node_number = _C._autograd._get_sequence_nr
_saved_names: dict[type, list[str]] = {}


def node_number(node: Any) -> int:
    return node._sequence_nr()


def cotangent_shape(node: Any) -> Sequence[int]:
    return node._input_metadata[0].shape


def is_custom_node(node: Any) -> bool:
    """Whether the backward is a user's code, in Python or C++, rather than torch's own formula."""
    return isinstance(node, _C._FunctionBase) or "CppNode" in node.name()


def is_missing_derivative(node: Any) -> bool:
    return node.name().endswith("WarnNotImplemented")


def run_backward(node: Any, cotangents: Sequence[Any]) -> Sequence[Any]:
    results = (node.apply if isinstance(node, _C._FunctionBase) else node)(*cotangents)
    return results if isinstance(results, tuple) else (results,)


def grad(
    roots: Sequence[Any],
    leaves: Sequence[Any],
    cotangents: Sequence[Any],
    keep: bool,
    differentiable: bool,
) -> Sequence[Any]:
    """`torch.autograd.grad`, which is slower and hides the default device from the backward."""
    roots, leaves, cotangents = tuple(roots), tuple(leaves), tuple(cotangents)
    if _C._has_torch_function(roots) and not function_modes_active():
        return torch.autograd.grad(
            roots, leaves, cotangents, keep, differentiable, allow_unused=True
        )
    return torch.autograd.Variable._execution_engine.run_backward(
        roots, cotangents, keep, differentiable, leaves, True, False
    )


def record_like_vjp(
    forward: Callable[[Sequence[Any]], Sequence[Any]], primals: Sequence[Any]
) -> list[Any]:
    """The forward pass of `torch.func.vjp` on flat tensors, without its costly pytrees."""
    functorch, autograd = _C._functorch, _C._autograd
    hooks_refusal = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_disable("torch.func.vjp does not support saved tensor hooks")
    level = functorch._grad_increment_nesting()
    try:
        allowed = functorch.get_inplace_requires_grad_allowed()
        functorch.set_inplace_requires_grad_allowed(True)
        leaves = [functorch._wrap_for_grad(primal, level).requires_grad_() for primal in primals]
        functorch.set_inplace_requires_grad_allowed(allowed)
        return [functorch._unwrap_for_grad(result, level) for result in forward(leaves)]
    finally:
        functorch._grad_decrement_nesting()
        if hooks_refusal is None:
            autograd._saved_tensors_hooks_enable()


def _saved(node: Any) -> list[Any]:
    kind = type(node)
    if kind not in _saved_names:
        _saved_names[kind] = [name for name in dir(node) if name.startswith("_raw_saved_")]
    found: list[Any] = []
    for name in _saved_names[kind]:
        with contextlib.suppress(RuntimeError):  # The function's own backward pass freed it.
            saved = getattr(node, name)
            found += saved if isinstance(saved, tuple) else (saved,)
    return found


def unpacks_by_hook(node: Any) -> bool:
    """Whether running the node runs other code too, as a checkpoint's recomputation."""
    return any(saved.unpack_hook is not None for saved in _saved(node))


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """What a node holds, read without the unpacking that would make a checkpoint recompute."""
    held = list(getattr(node, "__dict__", {}).values())
    for saved in _saved(node):
        with contextlib.suppress(RuntimeError):
            held.append(saved.data)
    for item in held:
        for value in item if isinstance(item, list | tuple) else (item,):
            if isinstance(value, torch.Tensor):
                yield unwrap(value)


# torch: stand-ins for names inside torch


class StandIn:
    """Replaces a module attribute while any thread is inside the block.

    Other threads meet the replacement too, so it must act as the original for them.
    """

    def __init__(self, module: str, name: str, make: Callable[[Any], Any]) -> None:
        self._module, self._name, self._make = module, name, make
        self._lock = threading.Lock()
        self._users = 0
        self._original: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            module = sys.modules.get(self._module)
            if self._original is None and hasattr(module, self._name):
                self._original = getattr(module, self._name)
                setattr(module, self._name, self._make(self._original))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._original is not None:
                setattr(sys.modules[self._module], self._name, self._original)
                self._original = None


def compiled_code_hook(run_eagerly: Callable[[], bool]) -> StandIn:
    """Asks `run_eagerly` on entry to each function made by `torch.compile`."""

    def make(original: Any) -> Any:
        return lambda callback: None if callback and run_eagerly() else original(callback)

    return StandIn("torch._dynamo.eval_frame", "_callback_from_stance", make)


def reentrant_checkpoint_hook(notify: Callable[[], None]) -> StandIn:
    """Calls `notify` on entry to each `checkpoint(..., use_reentrant=True)`."""

    def make(original: Any) -> Any:
        def check(inputs: Any) -> None:
            notify()
            original(inputs)

        return check

    return StandIn("torch.utils.checkpoint", "check_backward_validity", make)


def default_generator_hook(make: Callable[[torch.Generator], Any]) -> StandIn:
    """Replaces the generator behind `torch.manual_seed`, `get_rng_state` and `set_rng_state`."""
    return StandIn("torch.random", "default_generator", make)


def no_attention_fast_path() -> StandIn:
    return StandIn("torch.backends.mha", "_is_fastpath_enabled", lambda _: False)


# torch: kernels of our own


class _ThreadKernels:
    """Kernels on a dispatch key that torch leaves unused, which a thread can switch on.

    All other operators fall through the key, so unlike a dispatch mode this costs them nothing and
    leaves compiled code compiled. A backend's key would not do: composite kernels claim those.
    """

    key_name: str

    def __init__(self) -> None:
        self._key = _C._parse_dispatch_key(self.key_name)
        self._keys = _C.DispatchKeySet(self._key)
        self._libraries: list[Any] = []
        self._registered = False
        self._registering = threading.RLock()

    def _operators(self) -> Iterator[Any]:
        raise NotImplementedError

    def _run(self, operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _original(self, operator: Any, keys: Any, args: Any, kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(self._keys):
            return operator.redispatch(keys - self._keys, *args, **kwargs)

    def on_this_thread(self) -> contextlib.AbstractContextManager[Any]:
        self._register()
        return _C._IncludeDispatchKeyGuard(self._key)

    def switch(self, on: bool) -> None:
        if on:
            self._register()
        _C._dispatch_tls_set_dispatch_key_included(self._key, on)

    def _register(self) -> None:
        if not self._registered:
            with self._registering:
                self._register_alone()

    def _register_alone(self) -> None:
        if self._registered:
            return
        # An interrupt may have left half of the work. `torch.library.Library` could not
        # start over, since it keeps a second record of its kernels in Python.
        for library in self._libraries:
            library.reset()
        self._libraries = [_C._dispatch_library("IMPL", name, "") for name in ("_", "aten")]
        everything, aten = self._libraries
        everything.fallback(self._key, torch.library.fallthrough_kernel, False)
        # Higher-order operators dispatch in Python. So does `autograd.Function` under
        # `torch.func`.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self._key)
        for higher_order in list(torch._ops._higher_order_ops.values()):
            higher_order.fallthrough(self._key)
        for operator in self._operators():
            aten.impl(operator.name(), self._key, functools.partial(self._run, operator), True)
        self._registered = True


class DrawKernels(_ThreadKernels):
    """Gives each random operator the generator `choose(the one it was given)`.

    Off the CPU that goes only for operators that were given one.
    """

    key_name = "TESTING_ONLY_GenericMode"

    def __init__(self, choose: Callable[[Any], Any]) -> None:
        super().__init__()
        self._choose = choose
        self._arguments: dict[Any, list[str]] = {}

    def _operators(self) -> Iterator[Any]:
        # Inductor draws its seeds with this, and its first run hides the operators beneath it.
        randint = torch.ops.aten.randint
        self._arguments[randint.low_generator_out] = ["low", "high", "size", "generator", "out"]
        yield randint.low_out
        for qualified in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
            name, _, overload = qualified.partition(".")
            if name.startswith("aten::"):
                arguments = [argument.name for argument in _C._get_schema(name, overload).arguments]
                if "generator" in arguments:
                    operator = getattr(getattr(torch.ops.aten, name[6:]), overload or "default")
                    self._arguments[operator] = arguments
                    yield operator

    def _run(self, operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if operator is torch.ops.aten.randint.low_out:
            operator, kwargs["generator"] = torch.ops.aten.randint.low_generator_out, None
        arguments = self._arguments[operator]
        given = dict(zip(arguments, args, strict=False), **kwargs)
        draws = given.get("training", "training" not in arguments)
        ours = keys.has(_C.DispatchKey.CPU) or given.get("generator") is not None
        # What the compiler draws while it works is no part of the function.
        if draws and ours and not torch._guards.CompileContext.try_get():
            generator = self._choose(given.get("generator"))
            position = arguments.index("generator")
            if position < len(args):
                args = (*args[:position], generator, *args[position + 1 :])
            else:
                kwargs["generator"] = generator
        return self._original(operator, keys, args, kwargs)


class RemedyKernels(_ThreadKernels):
    """Calls `by_name[name](torch's own)` in place of the operator of that name in `ops.aten`."""

    key_name = "TESTING_ONLY_GenericWrapper"

    def __init__(self, by_name: Mapping[str, Callable[..., Callable[..., object]]]) -> None:
        super().__init__()
        self._by_name = by_name

    def _operators(self) -> Iterator[Any]:
        for name in self._by_name:
            yield attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)

    def _run(self, operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        def original(*args: object, **kwargs: object) -> object:
            # Not a redispatch: a remedy may pass tensors that need other keys than it was given.
            with _C._ExcludeDispatchKeyGuard(self._keys):
                return operator(*args, **kwargs)

        return self._by_name[operator.name().removeprefix("aten::")](original)(*args, **kwargs)


# Attention in the form that has every derivative. The public switch for it is process-wide.
math_attention: Callable[..., Sequence[torch.Tensor]] = torch._scaled_dot_product_attention_math


def generator_identity(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]
