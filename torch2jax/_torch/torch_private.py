"""Every private name of torch that the bridge uses, and why. A new version breaks things here."""

import contextlib
import copy
import ctypes
import functools
import logging
import math
import re
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, or_
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from torch2jax import _native
from torch2jax._errors import StrategyCannotWork

_C: Any = torch._C
TORCH_LIBRARY: str = _C.__file__

# The classes that libraries have registered as pytrees, each with its `flatten_fn` and
# `unflatten_fn`. Torch's pytree module as a whole is private:
# https://github.com/pytorch/pytorch/issues/65761
PYTREE_NODES = torch.utils._pytree.SUPPORTED_NODES

# The thread's state. Torch offers context managers for most of it, but they are written in Python,
# so an interrupt can split them, and they cannot tell what state the thread is in.

SCRIPT_OPTIMIZER = _C._get_graph_executor_optimize, _C._set_graph_executor_optimize
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = functools.partial(_C._pop_torch_dispatch_stack, None)
_top_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)


def _pop_hooks() -> saved_tensors_hooks:
    return (hooks := saved_tensors_hooks(*_top_hooks())).__exit__() or hooks  # type: ignore[func-returns-value]


def _refuse_hooks(message: str | None) -> None:
    if message is None:
        _C._autograd._saved_tensors_hooks_enable()
    else:
        _C._autograd._saved_tensors_hooks_disable(message)


# `torch.func.vjp` sets this while it runs.
SAVED_TENSOR_HOOKS_REFUSAL = (
    _C._autograd._saved_tensors_hooks_get_disabled_error_message,
    _refuse_hooks,
)
# Depth, pop and push for transforms, function modes, dispatch modes and saved-tensor hooks.
STACKS = (
    (
        _C._functorch.get_dynamic_layer_stack_depth,
        _C._functorch.pop_dynamic_layer_stack,
        _C._functorch.push_dynamic_layer_stack,
    ),
    (
        _C._len_torch_function_stack,
        _C._pop_torch_function_stack,
        torch.overrides.TorchFunctionMode.__enter__,
    ),
    (_C._len_torch_dispatch_stack, pop_dispatch_mode, push_dispatch_mode),
    (lambda: _top_hooks() is not None, _pop_hooks, saved_tensors_hooks.__enter__),
)
SIGNS_OF_A_STACK = (*(depth for depth, _, _ in STACKS[:-1]), _top_hooks)  # True if not empty.
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
# Whether a backward may run on autograd's own threads. `default_autograd_state` restores it.
set_backward_threads: Callable[[bool], None] = _C._set_multithreading_enabled
# What could change a result in a call that takes no derivative. A setting outlasts the function
# that makes it, as the default device does. A context ends with its `with` block.
SIGNS_OF_A_SETTING = is_any_autocast_enabled, _C._len_torch_function_stack
SIGNS_OF_A_CONTEXT = _C._functorch.get_dynamic_layer_stack_depth, _C._len_torch_dispatch_stack


# Grad mode on, inference mode off. Leaving restores those, autocast and all dispatch keys. Unlike
# `torch.inference_mode(False)`, it may be left twice, or without having been entered.
default_autograd_state: Callable[[], contextlib.AbstractContextManager[object]] = functools.partial(
    _C._InferenceMode, False
)
# A tensor without the wrapper, if any, of the `torch.func.vjp` at the given `transform_depth`.
unwrap_level: Callable[[torch.Tensor, int], torch.Tensor] = _C._functorch._unwrap_for_grad
# Under a transform even a new tensor is wrapped, and then has no memory to read or keep.
outside_transforms = _C._DisableFuncTorch
is_wrapped: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
# Python's own warning filters are process-wide, and not safe to change while threads run.
# A torch without this name only warns more.
warn_of_slow_vmap = getattr(_C._functorch, "_set_vmap_fallback_warning_enabled", lambda on: None)
# Every function made by `torch.compile` calls this on entry. `torch.compiler.set_stance` would do
# the same for all threads at once, and would not say that such a function was met.
COMPILED_CODE_ENTRY = "torch._dynamo.eval_frame", "_callback_from_stance"
# `torch.compile` makes one of these for Inductor. Unlike the compiler, it is always imported.
INDUCTOR_BACKEND: type = torch._TorchCompileInductorWrapper
# True while `torch.compile` works on this thread, and not while the code that it made runs.
is_compiling: Callable[[], object] = torch._guards.CompileContext.try_get

# `torch.autograd.grad` and `backward` both end here, with `create_graph` as the fourth argument.
BACKWARD_ENTRY = "_engine_run_backward"


# No subclass or mode sees the torch functions that are called inside.
without_overrides = _C.DisableTorchFunction
# Unlike torch's other guards, that one is not left when it is freed, so an interrupt may skip it.
are_overrides_off: Callable[[], bool] = _C._is_torch_function_all_disabled


def switch_overrides_off(is_off: bool) -> None:
    states = _C._TorchFunctionState
    _C._set_torch_function_state(states.ALL_DISABLED if is_off else states.ENABLED)


def plain_tensors() -> contextlib.AbstractContextManager[object]:
    """No transform wraps a result, and no subclass or mode runs code of its own."""
    return _native.Guards(outside_transforms, without_overrides)


# Tensors and storages.

# The count of in-place writes, which autograd keeps for its own checks.
version: Callable[[torch.Tensor], int] = attrgetter("_version")
# The tensor that a view was made of, and None for any other.
base_of: Callable[[torch.Tensor], Any] = attrgetter("_base")
# Generators and storages get a new Python object on each trip through C++.
identity: Callable[[torch.Generator | torch.UntypedStorage], int] = attrgetter("_cdata")
# Such a tensor has no memory. The backward of `sgn` returns one.
is_zero_tensor = _C.TensorBase._is_zerotensor
CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
FAKE_TENSOR = "FakeTensor"
# Where a tensor's storage begins. Unlike `data_ptr()`, this asks for no right to write.
storage_address: Callable[[torch.Tensor], int] = _C._data_address
storage_id: Callable[[torch.Tensor], int] = _C._storage_address
# From now on any write to the tensor's storage, and any request for a writable pointer, raises
# `WRITE_REFUSED` before it happens. Torch made this for its compiler, hence the wording.
make_read_only: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
WRITE_REFUSED = "Cannot access data pointer of Tensor (e.g. FakeTensor"
# A copy-on-write clone. It and its source each stop being one when they are first written to.
lazy_clone: Callable[[torch.Tensor], torch.Tensor] = torch._lazy_clone
is_lazy_clone: Callable[[torch.Tensor], bool] = _C._is_cow_tensor
# What it says where it cannot make the copy: inside a parallel loop, and after `resize_`.
LAZY_CLONE_FAILED = re.compile(r"Materializing a storage in the loop function|COW\.cpp")
# An attribute that makes any tensor an instance of `torch.nn.Parameter`.
PARAMETER_FLAG = "_is_param"
# A leaf of a given class, without a call of that class's constructor.
make_subclass: Callable[..., torch.Tensor] = torch.Tensor._make_subclass


def address(tensor: torch.Tensor) -> int:
    """Where its first value is, which for a view such as `table[3]` is inside its storage."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def can_clone_lazily(tensor: torch.Tensor) -> bool:
    """Only for memory that torch allocated, and that no NumPy array views."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() > 0 and not tensor.is_pinned()


def checksum(tensor: torch.Tensor) -> int:
    """Of all of a dense tensor's values. `.numpy()` would count as a write, and fix its size."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * dense.nbytes).from_address(address(dense) if dense.nbytes else 1)
    return _native.checksum(memoryview(memory))


def parts_of(tensor: Any) -> list[torch.Tensor]:
    """The tensors that a subclass wraps, as a quantized weight does, if it says which they are."""
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def with_parts(tensor: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor | None:
    """Such a subclass, made anew round other tensors. None for any other tensor."""
    if not parts_of(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    parts = {name: replace(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def repoint(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, together with whether it is read-only."""
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def require_grad_in_transform(tensors: Iterable[torch.Tensor]) -> None:
    """`requires_grad_()` for each, which torch refuses while a transform is active."""
    allowed = _C._functorch.get_inplace_requires_grad_allowed()
    try:
        _C._functorch.set_inplace_requires_grad_allowed(True)
        for tensor in tensors:
            tensor.requires_grad = True
    finally:
        _C._functorch.set_inplace_requires_grad_allowed(allowed)


def leaves_at_level(tensors: Sequence[torch.Tensor], level: int) -> list[torch.Tensor]:
    """What the `torch.func.vjp` at this `transform_depth` would make of them as its arguments."""
    leaves = [_C._functorch._wrap_for_grad(tensor, level) for tensor in tensors]
    require_grad_in_transform(leaves)
    return leaves


def wrapper_at_level(tensor: torch.Tensor, level: int) -> torch.Tensor | None:
    """The tensor as the transform at this `transform_depth` sees it, if that one has wrapped it."""
    while (found := _C._functorch.maybe_get_level(tensor)) > level:
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor if found == level else None


def dot_and_norm(tensor: torch.Tensor, weights: torch.Tensor) -> tuple[float, float] | None:
    """Without the fixed cost of six operators. None unless `tensor` is as plain as `weights`.

    Those are a vector of float32 on the CPU, with one number for each of `tensor`.
    """
    if type(tensor) is not torch.Tensor or tensor.dtype is not torch.float32:
        return None
    if not tensor.is_contiguous() or is_zero_tensor(tensor) or tensor.is_neg():
        return None
    return _native.dot_and_norm(address(tensor), address(weights), tensor.numel())


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Re-point a storage, and so all of its tensors, at a copy, if this torch can."""
    if CAN_MOVE_STORAGE:
        repoint(storage, storage.clone())
    return CAN_MOVE_STORAGE


def storage_holders(tensor: torch.Tensor) -> int:
    """How many tensors use its memory, those that only C++ holds included.

    A method for this was reverted: https://github.com/pytorch/pytorch/pull/139426
    """
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(identity(storage))


def is_parameter(tensor: torch.Tensor) -> bool:
    """Or a view of one, as the transposed weight that a linear layer saves."""
    return issubclass(type(tensor if tensor._base is None else tensor._base), torch.nn.Parameter)


def as_fakes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors without values. Unlike meta tensors, they refuse `data_ptr()` rather than crash.

    Their mode is not entered, so that what the user's code makes and caches stays real.
    """
    from torch._functorch import config as settings  # Slow to import, and rarely needed.
    from torch._subclasses import FakeTensorMode

    logging.getLogger(FakeTensorMode.__module__).addFilter(_is_about_other_fakes)
    with settings.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True)
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]


def _is_about_other_fakes(record: logging.LogRecord) -> bool:
    """Torch logs the whole stack when an operator refuses fake tensors. For those of `as_fakes`,
    the user is about to get the error that real tensors gave."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return record.exc_info is None or "torch2jax._tracing.probe" not in modules


# Modules.


def module_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """Setting an attribute would refuse a plain tensor in a parameter's place."""
    return module._parameters, module._buffers


def submodule_table(module: torch.nn.Module) -> Any:
    return module._modules


# `Module.__call__` calls this attribute unless it is None, and else `call_uncompiled`.
COMPILED_CALL = "_compiled_call_impl"


def call_uncompiled(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
    return module._call_impl(*args, **kwargs)


def gradient_hooks(parameter: torch.Tensor) -> tuple[list[Callable[..., object]], bool]:
    """Those from `register_hook`, and whether it has one that runs after `.grad` is accumulated.

    Torch has no public way to list the hooks of a tensor.
    """
    hooks = parameter._backward_hooks or {}
    return list(hooks.values()), bool(parameter._post_accumulate_grad_hooks)


@contextlib.contextmanager
def without_gradient_hooks(parameter: torch.Tensor) -> Iterator[None]:
    table = parameter._backward_hooks or {}
    hooks = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(hooks)


# The attributes in which every module keeps its tensors, its submodules and its hooks.
MODULE_TABLES = tuple(n for n, v in vars(torch.nn.Module()).items() if isinstance(v, dict | set))
HOOK_TABLES = tuple(name for name in MODULE_TABLES if "hooks" in name)
BACKWARD_HOOK_TABLES = "_backward_hooks", "_backward_pre_hooks"


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether `state_dict` has it. To call that method would run the user's hooks."""
    return buffer not in module._non_persistent_buffers_set


def reacts_to_loading(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` runs code of this very module that is not torch's own."""
    hooks = (
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    code = type(module)._load_from_state_dict, *(getattr(hook, "hook", hook) for hook in hooks)
    return any(not str(getattr(each, "__module__", "")).startswith("torch.") for each in code)


def without_handle_numbers(attributes: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """A module's attributes without what differs by chance: hooks are filed under numbers that
    count up for the whole process, and compiled code notes its own address."""
    tables = {name: attributes[name][0] for name in HOOK_TABLES if name in attributes}
    handles = list(dict.fromkeys(handle for table in tables.values() for handle in table))
    renumbered = {
        name: tuple(
            part for handle, hook in table.items() for part in (handles.index(handle), hook)
        )
        for name, table in tables.items()
    }
    return attributes | renumbered | {"_torchdynamo_wrapper_id": ()}


def is_machinery(module_name: str) -> bool:
    """Whether a class from there is part of torch's compilers, full of counters and caches."""
    return module_name.startswith(("torch._", "torch.fx.", "torch.jit.", "torch.library", "sympy"))


def operator_name(value: object) -> str | None:
    """For what `torch.ops` holds."""
    kinds = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    return str(value) if issubclass(type(value), kinds) else None


def count_as_compiled() -> None:
    """Code that `fullgraph=True` has made raises if, by its end, no frame was compiled."""
    set_count = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if set_count and set_count(-1) >= 0:  # A negative count means that torch is not counting.
        set_count(1)


def _compiler_of(function: types.FunctionType) -> Any:
    if function.__globals__.get("__name__") == COMPILED_CODE_ENTRY[0]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "self" in cells and "_torchdynamo_orig_callable" in vars(function):
            return cells["self"].cell_contents
    return None


def uncompiled(function: types.FunctionType) -> object:
    """What `torch.compile` made this function from, or None."""
    return None if _compiler_of(function) is None else vars(function)["_torchdynamo_orig_callable"]


def compiled_like(function: types.FunctionType, other: object) -> object:
    """`other`, compiled with the options that `function` was."""
    return _compiler_of(function)(other)


def script_attributes(module: Any) -> dict[str, object]:
    """All that a TorchScript module holds in C++. Lists come as text, since each is a new copy."""
    found = {
        name: repr(value) if isinstance(value, list | dict | tuple) else value
        for name, value in _C._jit_debug_module_iterators(module._c)["named_attributes"]
        if not isinstance(value, torch.ScriptObject | torch.device)
    }
    return found | dict(module._modules.items())


def set_script_attribute(module: Any, name: str, value: object) -> None:
    if name in module._modules:
        module._modules[name] = value
    elif not isinstance(value, str) or isinstance(module._c.getattr(name), str):
        module._c.setattr(name, value)


def script_shell(module: Any) -> torch.nn.Module:
    """A TorchScript module with attributes of its own, which hold what those of `module` hold."""
    shell = torch.jit._recursive.wrap_cpp_module(copy.copy(module._c))
    for name, value in vars(module).items():
        if isinstance(value, types.MethodType) and value.__self__ is module:
            vars(shell)[name] = types.MethodType(value.__func__, shell)
        elif name in HOOK_TABLES or not (name in vars(shell) or type(value) is torch.ScriptMethod):
            vars(shell)[name] = value
    return shell


def script_code(value: object) -> str | None:
    if type(value) is torch.jit.RecursiveScriptModule:
        methods = map(value._c._get_method, value._c._method_names())
        return "".join(method.code for method in methods)
    return value.code if type(value) in (torch.ScriptFunction, torch.ScriptMethod) else None  # type: ignore[attr-defined]


# The autograd graph.


def is_old_style(custom: Node) -> bool:
    """Whether a custom node's function lacks the `setup_context` that `torch.func` requires."""
    function = getattr(custom, "_forward_cls", torch.autograd.Function)  # One in C++ has none.
    return function.setup_context is torch.autograd.Function.setup_context


def grad(
    roots: Sequence[torch.Tensor],
    leaves: Sequence[torch.Tensor],
    cotangents: Sequence[torch.Tensor],
    keep: bool,
    differentiable: bool,
) -> Sequence[torch.Tensor | None]:
    """`torch.autograd.grad`, which hides the default device from a backward, and imports SymPy."""
    arguments = tuple(roots), tuple(leaves), tuple(cotangents)
    if torch.overrides.has_torch_function(arguments[0]) and not _C._len_torch_function_stack():
        return torch.autograd.grad(*arguments, keep, differentiable, allow_unused=True)
    return torch.autograd.Variable._execution_engine.run_backward(
        arguments[0], arguments[2], keep, differentiable, arguments[1], True, False
    )


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved(node: Node) -> list[Any]:
    """What a node has saved, without the unpacking that would make a checkpoint recompute."""
    found: list[object] = []
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError):  # The function's own backward pass freed it.
            saved = getattr(node, name)
            found += saved if isinstance(saved, tuple) else (saved,)
    return found


def saved_operands(node: Node) -> list[str]:
    """The names by which `saved_as` gives what a node has saved, but for its own results."""
    return [name for name in _saved_names(type(node)) if not name.startswith("_raw_saved_result")]


def saved_as(node: Node, name: str) -> list[torch.Tensor]:
    try:
        saved = getattr(node, name)
        held = [each.data for each in saved] if isinstance(saved, tuple) else [saved.data]
    except RuntimeError:  # The function's own backward pass freed it.
        return []
    return [each for each in held if isinstance(each, torch.Tensor)]


def unpack_hooks(node: Node) -> list[object]:
    """What keeps the tensors that a node has saved by a hook, as a checkpoint does."""
    return [saved.unpack_hook for saved in _saved(node) if saved.unpack_hook is not None]


def saved_in(value: object) -> list[object]:
    """The arguments that a checkpoint keeps in this object, if it is one of those that it uses."""
    if type(value) is _C._autograd.SavedTensor:
        return [value.data]  # type: ignore[attr-defined]
    node = getattr(value, "grad_fn", None) if type(value) is torch.Tensor else None
    return [*saved_tensors(node)] if node and "NoopSaveInputs" in node.name() else []


def hidden_bytes(node: Node) -> int:
    """An in-place operator on a view hides its own node, which may have saved two operands."""
    if type(node).__name__ != "CopySlices":
        return 0
    return sum(2 * math.prod(each.shape) * each.dtype.itemsize for each in node._input_metadata)


def saved_tensors(node: Node) -> Iterator[torch.Tensor]:
    """The tensors that a node holds, those on a custom function's `ctx` included."""
    held = list(getattr(node, "__dict__", {}).values())
    for saved in _saved(node):
        with contextlib.suppress(RuntimeError):
            held.append(saved.data)
    for item in held:
        for value in item if isinstance(item, list | tuple) else (item,):
            if isinstance(value, torch.Tensor):
                yield value


# Kernels of our own.

# Torch has no public name for an overload of an operator.
Overload: TypeAlias = Any
KeySet: TypeAlias = torch.DispatchKeySet


def signature_of(
    operator: Overload,
) -> tuple[str, tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Its name, its arguments' names, those that it writes to, and those that only take results."""
    schema = getattr(operator, "_schema", None)  # A higher-order operator has none.
    arguments = schema.arguments if schema else ()
    return (
        schema.name.partition("::")[2] if schema else "",
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        tuple(each.name for each in arguments if each.is_out),
    )


class OperatorMode(TorchDispatchMode):
    """Has `run(operator, args, kwargs)` run each operator. Push it by `push_dispatch_mode`.

    To enter a mode as a context would set flags for the whole process.
    """

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Overload, Any, Any], object]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import the compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Overload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return self._run(func, args, kwargs or {})


def remove_dispatch_mode(mode: object) -> None:
    """From wherever it is on this thread's stack, if it is there."""
    modes = [pop_dispatch_mode() for _ in range(_C._len_torch_dispatch_stack())]
    for other in reversed(modes):
        if other is not mode:
            push_dispatch_mode(other)


class _ThreadKernels:
    """Kernels on a dispatch key that torch leaves unused, which a thread can switch on.

    All other operators fall through the key, so unlike a dispatch mode this costs them nothing and
    leaves compiled code compiled. A backend's key would not do: composite kernels claim those.
    """

    key_name: str

    def __init__(self) -> None:
        self._key = _C._parse_dispatch_key(self.key_name)
        self._keys = torch.DispatchKeySet(self._key)
        self._libraries: list[Any] = []
        self._registered = False
        self._registering = threading.RLock()

    def _operators(self) -> Iterator[Overload]:
        raise NotImplementedError

    def _run(self, operator: Overload, keys: KeySet, /, *args: object, **kwargs: object) -> object:
        raise NotImplementedError

    def _original(
        self, operator: Overload, keys: KeySet, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        with _C._ExcludeDispatchKeyGuard(self._keys):
            return operator.redispatch(keys - self._keys, *args, **kwargs)

    def switch(self, on: bool) -> None:
        if on and not self._registered:
            _native.protected((self._registering,), lambda _: self._register())
        _C._dispatch_tls_set_dispatch_key_included(self._key, on)

    def _register(self) -> None:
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

    def hidden(self) -> contextlib.AbstractContextManager[object]:
        return _C._ExcludeDispatchKeyGuard(self._keys)


def _operators_that_draw() -> Iterator[Overload]:
    """Those with a kernel of their own that takes a generator. All others call one of these."""
    for qualified in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        name, _, overload = qualified.partition(".")
        arguments = _C._get_schema(name, overload).arguments if name.startswith("aten::") else ()
        if any(each.name == "generator" for each in arguments):
            yield getattr(getattr(torch.ops.aten, name[6:]), overload or "default")


# `tensor.data = other` first asks this operator. `DrawKernels` guards it as well, since those
# kernels are switched on in every call that uses a transform.
_ASSIGNS_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
_FUNCTORCH = _C._parse_dispatch_key("FuncTorchDynamicLayerFrontMode")


def _refuse_assignment(*tensors: torch.Tensor) -> None:
    """Torch would copy a wrapper's dispatch keys to a plain tensor, and crash on its next use."""
    # Inside `outside_transforms` the stack is as deep as before, but no operator enters it.
    is_transformed = transform_depth() and not _C._dispatch_tls_is_dispatch_key_excluded(_FUNCTORCH)
    if is_transformed or any(map(is_wrapped, tensors)):
        raise StrategyCannotWork(
            "assigns a tensor's .data, which no functorch transform can follow"
        )


class RandomCall(NamedTuple):
    """One call of a random operator."""

    name: str  # Without the overload.
    arguments: dict[str, Any]  # In the schema's order. Those left at their defaults may be missing.
    written: tuple[str, ...]
    function: Callable[..., Any]
    # For one that leaves the draw to another random operator: runs it, as it was called.
    composite: Callable[[], object] | None = None


class _ShowInnerDraws(TorchDispatchMode):
    """Lies beneath the user's dispatch modes while one operator, such as `randn`, runs.

    Torch switches our key off inside a mode, which would hide that `randn` calls `normal_`.
    """

    def __init__(self, operator: Overload, key: torch.DispatchKey) -> None:
        super().__init__()
        self._operator, self._key = operator, key

    def around(self, action: Callable[[], object]) -> object:
        modes = [pop_dispatch_mode() for _ in range(_C._len_torch_dispatch_stack())][::-1]
        for mode in (self, *modes):
            push_dispatch_mode(mode)
        try:
            return action()
        finally:
            for _ in range(_C._len_torch_dispatch_stack()):
                pop_dispatch_mode()
            for mode in modes:
                push_dispatch_mode(mode)

    def __torch_dispatch__(
        self, func: Overload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is not self._operator:
            return func(*args, **(kwargs or {}))
        with _C._SetExcludeDispatchKeyGuard(self._key, False):
            _beneath_modes.operator = func
            try:
                return func(*args, **(kwargs or {}))
            finally:
                _beneath_modes.operator = None


_beneath_modes = threading.local()  # The operator that `DrawKernels` is about to see a second time.
_ON_CPU = [_C._parse_dispatch_key(f"{kind}CPU") for kind in ("", "SparseCsr", "NestedTensor")]
# A tensor elsewhere may come with a scalar on the CPU, so the CPU's key alone says nothing.
_OTHER_DEVICES = torch.DispatchKey.CUDA, torch.DispatchKey.Meta


class DrawKernels(_ThreadKernels):
    """Offers each draw to `intercept`, and if that returns `NotImplemented`, lets the operator
    draw from `choose(the generator that it was given)`.

    Off the CPU, only an operator that was given a generator gets another.
    """

    key_name = "TESTING_ONLY_GenericMode"

    def __init__(
        self,
        composites: Iterable[str],
        intercept: Callable[[RandomCall], object],
        choose: Callable[[torch.Generator | None], torch.Generator | None],
    ) -> None:
        super().__init__()
        self._composites, self._intercept, self._choose = composites, intercept, choose
        self._schemas: dict[Overload, tuple[str, Sequence[str], tuple[str, ...], bool]] = {}

    def _operators(self) -> Iterator[Overload]:
        aten = torch.ops.aten
        own_kernel = [*_operators_that_draw(), aten.native_dropout.default]
        # Inductor draws its seeds with this, and its first run hides the operators beneath it.
        own_kernel += [aten.randint.low_out, aten.randint.low_generator_out]
        packets = [getattr(aten, name) for name in self._composites]
        others = [getattr(packet, name) for packet in packets for name in packet.overloads()]
        for operator in dict.fromkeys([*own_kernel, *others]):
            name, names, written, _ = signature_of(operator)
            is_composite, overload = operator not in own_kernel, operator.name().partition(".")[2]
            if not (is_composite and ("out" in names or "names" in names or "Tensor" in overload)):
                self._schemas[operator] = name, names, written, is_composite
                yield operator
        yield _ASSIGNS_DATA

    def _run(self, operator: Overload, keys: KeySet, /, *args: Any, **kwargs: object) -> object:
        if operator is _ASSIGNS_DATA:
            _refuse_assignment(*args)
            return self._original(operator, keys, args, kwargs)
        if vars(_beneath_modes).pop("operator", None) is operator:
            return operator.redispatch(keys - self._keys, *args, **kwargs)
        if operator is torch.ops.aten.randint.low_out:
            # Not a redispatch: `keys` may have some that the other overload has no kernel for.
            return torch.ops.aten.randint.low_generator_out(*args, **kwargs, generator=None)
        name, names, written, is_composite = self._schemas[operator]
        given = dict(zip(names, args, strict=False), **kwargs)
        draws = given.get("training", "training" not in names) and given.get("train") is not False
        # What the compiler draws while it works is no part of the function.
        if not draws or is_compiling():
            return self._original(operator, keys, args, kwargs)
        # The key stays switched on, so the operators that it calls come here too.
        proceed = functools.partial(operator.redispatch, keys - self._keys, *args, **kwargs)
        call = RandomCall(name, given, written, operator, proceed if is_composite else None)
        if (result := self._intercept(call)) is not NotImplemented:
            return result
        if is_composite or "generator" not in names:
            if _C._len_torch_dispatch_stack():
                return _ShowInnerDraws(operator, self._key).around(proceed)
            return proceed()
        on_cpu = any(map(keys.has, _ON_CPU)) and not any(map(keys.has, _OTHER_DEVICES))
        if on_cpu or given.get("generator") is not None:
            generator, position = self._choose(given.get("generator")), names.index("generator")
            if position < len(args):
                args = (*args[:position], generator, *args[position + 1 :])
            else:
                kwargs["generator"] = generator
        return self._original(operator, keys, args, kwargs)


# Inside an operator that vmap has taken apart, `outside_transforms` leaves vmap's random rules on.
plain_draws = functools.partial(
    _C._ExcludeDispatchKeyGuard,
    functools.reduce(
        or_,
        (
            torch.DispatchKeySet(_C._parse_dispatch_key(f"FuncTorch{name}"))
            for name in ("DynamicLayerFrontMode", "DynamicLayerBackMode", "VmapMode")
        ),
    ),
)
transform_depth: Callable[[], int] = STACKS[0][0]
VMAP, FUNCTIONALIZE = attrgetter("Vmap", "Functionalize")(_C._functorch.TransformType)
# What `autograd.Function.apply` does under each transform. For `functionalize` it raises.
FUNCTION_RULES: dict[object, Any] = torch.autograd.function.custom_function_call.functorch_table


def is_inside(transform: object) -> bool:
    """A transform's dispatch key is on only while its level handles an operator, and not before."""
    return any(level.key() == transform for level in _C._functorch.get_interpreter_stack() or ())


def beneath_functionalize(level: Any, pure: Callable[..., Any], *operands: Any) -> Any:
    """What a rule of `FUNCTION_RULES` would do for a function that writes to no operand."""
    from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

    api = FunctorchFunctionalizeAPI(level)
    plain = api.unwrap_tensors(operands)
    with api.redispatch_to_next():
        results = pure(*plain)
    return api.wrap_tensors(results)


# `vectorize=True` and `is_grads_batched=True` use a vmap that is older than `torch.func`, and that
# asks no `autograd.Function` for its rule.
has_legacy_rows: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
_LEGACY_LEVELS = 64


def take_legacy_rows(tensors: Sequence[torch.Tensor]) -> tuple[int, list[torch.Tensor | None]]:
    """The innermost level of that vmap, and with its rows on axis 0, each tensor that has them."""
    for level in reversed(range(_LEGACY_LEVELS)):
        # Torch does not tell a tensor's levels. One that lacks this level is expanded to no rows.
        taken = [torch._remove_batch_dim(tensor, level, 0, 0) for tensor in tensors]
        if any(map(len, taken)):
            return level, [rows if len(rows) else None for rows in taken]
    raise ValueError("vectorize=True and is_grads_batched=True need at least one row.")


def give_legacy_rows(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, level)


# The derivative of a draw from a gamma distribution with respect to its concentration.
gamma_slope: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = torch._standard_gamma_grad
# The two halves of `Dirichlet.rsample`, which joins them in a function that `torch.func` refuses.
draw_dirichlet: Callable[[torch.Tensor], torch.Tensor] = torch._sample_dirichlet
dirichlet_backward: Callable[..., torch.Tensor] = torch.distributions.dirichlet._Dirichlet.backward


class RemedyKernels(_ThreadKernels):
    """Calls `by_name[name](torch's own)` in place of the operator of that name in `ops.aten`."""

    key_name = "TESTING_ONLY_GenericWrapper"

    def __init__(self, by_name: Mapping[str, Callable[..., Callable[..., object]]]) -> None:
        super().__init__()
        self._by_name = by_name

    def _operators(self) -> Iterator[Overload]:
        for name in self._by_name:
            yield attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)

    def _run(self, operator: Overload, keys: KeySet, /, *args: object, **kwargs: object) -> object:
        def original(*args: object, **kwargs: object) -> object:
            # Not a redispatch: a remedy may pass tensors that need other keys than it was given.
            with _C._ExcludeDispatchKeyGuard(self._keys):
                return operator(*args, **kwargs)

        return self._by_name[operator.name().removeprefix("aten::")](original)(*args, **kwargs)


# Attention in the form that has every derivative. The public switch for it is process-wide.
# https://github.com/pytorch/pytorch/issues/116350
math_attention: Callable[..., Sequence[torch.Tensor]] = torch._scaled_dot_product_attention_math
