"""Every private name of torch that the bridge uses, and why. A new version breaks things here."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, or_
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.graph import Node, saved_tensors_hooks

from torch2jax import _native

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
# What could change a result in a call that takes no derivative. A setting outlasts the function
# that makes it, as the default device does. A context ends with its `with` block.
SIGNS_OF_A_SETTING = _C._is_any_autocast_enabled, _C._len_torch_function_stack
SIGNS_OF_A_CONTEXT = _C._functorch.get_dynamic_layer_stack_depth, _C._len_torch_dispatch_stack


def default_autograd_state() -> contextlib.AbstractContextManager[object]:
    """Grad mode on, inference mode off. Leaving restores those, autocast and all dispatch keys.

    Unlike `torch.inference_mode(False)`, it may be left twice, or without having been entered.
    """
    return _C._InferenceMode(False)


# Under a transform even a new tensor is wrapped, and then has no memory to read or keep.
outside_transforms = _C._DisableFuncTorch
# Python's own warning filters are process-wide, and not safe to change while threads run.
warn_of_slow_vmap = _C._functorch._set_vmap_fallback_warning_enabled
# Every function made by `torch.compile` calls this on entry. `torch.compiler.set_stance` would do
# the same for all threads at once, and would not say that such a function was met.
COMPILED_CODE_ENTRY = "torch._dynamo.eval_frame", "_callback_from_stance"

# Tensors and storages.

# The count of in-place writes, which autograd keeps for its own checks.
version: Callable[[torch.Tensor], int] = attrgetter("_version")
# Generators and storages get a new Python object on each trip through C++.
identity: Callable[[torch.Generator | torch.UntypedStorage], int] = attrgetter("_cdata")
# Such a tensor has no memory. The backward of `sgn` returns one.
is_zero_tensor = _C.TensorBase._is_zerotensor
CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
FAKE_TENSOR = "FakeTensor"


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Re-point a storage, and so all of its tensors, at a copy, if this torch can."""
    if CAN_MOVE_STORAGE:
        storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
    return CAN_MOVE_STORAGE


def storage_holders(tensor: torch.Tensor) -> int:
    """How many tensors use its memory, those that only C++ holds included.

    A method for this was reverted: https://github.com/pytorch/pytorch/pull/139426
    """
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(identity(storage))


def is_parameter(tensor: torch.Tensor) -> bool:
    """Or a view of one, as the transposed weight that a linear layer saves."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def as_fakes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors without values. Unlike meta tensors, they refuse `data_ptr()` rather than crash.

    Their mode is not entered, so that what the user's code makes and caches stays real.
    """
    from torch._functorch import config as settings  # Slow to import, and rarely needed.
    from torch._subclasses import FakeTensorMode

    with settings.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True)
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]


# Modules.


def module_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """Setting an attribute would refuse a plain tensor in a parameter's place."""
    return module._parameters, module._buffers


def gradient_hooks(parameter: torch.Tensor) -> tuple[list[Callable[..., object]], bool]:
    """Those from `register_hook`, and whether it has one that runs after `.grad` is accumulated.

    Torch has no public way to list the hooks of a tensor.
    """
    hooks = parameter._backward_hooks or {}
    return list(hooks.values()), bool(parameter._post_accumulate_grad_hooks)


def compile_like(original: Any, twin: Any) -> None:
    """Repeat `original.compile(...)`, which a deep copy forgets, with the same options."""
    compiled = getattr(original, "_compiled_call_impl", None)
    if isinstance(compiled, types.FunctionType):
        for cell in compiled.__closure__ or ():
            if type(cell.cell_contents).__name__ == "OptimizeContext":
                twin._compiled_call_impl = cell.cell_contents(twin._call_impl)


# The autograd graph.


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


def unpacks_by_hook(node: Node) -> bool:
    return any(saved.unpack_hook is not None for saved in _saved(node))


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
        if on:
            self._register()
        _C._dispatch_tls_set_dispatch_key_included(self._key, on)

    def _register(self) -> None:
        if not self._registered:
            _native.protected((self._registering,), lambda _: self._register_alone())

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

    def hidden(self) -> contextlib.AbstractContextManager[object]:
        return _C._ExcludeDispatchKeyGuard(self._keys)


def _operators_that_draw() -> Iterator[Overload]:
    """Those with a kernel of their own that takes a generator. All others call one of these."""
    for qualified in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        name, _, overload = qualified.partition(".")
        arguments = _C._get_schema(name, overload).arguments if name.startswith("aten::") else ()
        if any(each.name == "generator" for each in arguments):
            yield getattr(getattr(torch.ops.aten, name[6:]), overload or "default")


class RandomCall(NamedTuple):
    """One call of a random operator."""

    name: str  # Without the overload.
    arguments: dict[str, Any]  # In the schema's order. Those left at their defaults may be missing.
    written: tuple[str, ...]
    function: Callable[..., Any]
    # For one that leaves the draw to another random operator: runs it, as it was called.
    composite: Callable[[], object] | None = None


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
        self._schemas: dict[Overload, tuple[str, list[str], tuple[str, ...], bool]] = {}

    def _operators(self) -> Iterator[Overload]:
        aten = torch.ops.aten
        own_kernel = [*_operators_that_draw(), aten.native_dropout.default]
        # Inductor draws its seeds with this, and its first run hides the operators beneath it.
        own_kernel += [aten.randint.low_out, aten.randint.low_generator_out]
        packets = [getattr(aten, name) for name in self._composites]
        others = [getattr(packet, name) for packet in packets for name in packet.overloads()]
        for operator in dict.fromkeys([*own_kernel, *others]):
            name, _, overload = operator.name().partition(".")
            arguments = _C._get_schema(name, overload).arguments
            names, is_composite = [each.name for each in arguments], operator not in own_kernel
            written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
            if not (is_composite and ("out" in names or "names" in names or "Tensor" in overload)):
                self._schemas[operator] = name.removeprefix("aten::"), names, written, is_composite
                yield operator

    def _run(self, operator: Overload, keys: KeySet, /, *args: Any, **kwargs: object) -> object:
        if operator is torch.ops.aten.randint.low_out:
            operator, kwargs["generator"] = torch.ops.aten.randint.low_generator_out, None
        name, names, written, is_composite = self._schemas[operator]
        given = dict(zip(names, args, strict=False), **kwargs)
        draws = given.get("training", "training" not in names) and given.get("train") is not False
        # What the compiler draws while it works is no part of the function.
        if not draws or torch._guards.CompileContext.try_get():
            return self._original(operator, keys, args, kwargs)
        # The key stays switched on, so the operators that it calls come here too.
        proceed = functools.partial(operator.redispatch, keys - self._keys, *args, **kwargs)
        call = RandomCall(name, given, written, operator, proceed if is_composite else None)
        if (result := self._intercept(call)) is not NotImplemented:
            return result
        if is_composite or "generator" not in names:
            return proceed()
        if keys.has(torch.DispatchKey.CPU) or given.get("generator") is not None:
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
