"""`wrap_module` and `load_into`: a torch module as a pure JAX function of its weights."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import jax
import torch

from torch2jax import _dtypes
from torch2jax._api import pickling
from torch2jax._api.gradient_hooks import hooked
from torch2jax._api.options import CallOptions, options_from, splitting_from
from torch2jax._api.wrapper import Wrapper
from torch2jax._jax import convert, jax_private
from torch2jax._modules.modes import Mode, mode_of
from torch2jax._modules.module_target import Method
from torch2jax._modules.places import place_of
from torch2jax._modules.trainable import Trainable
from torch2jax._modules.weights import Role, Weight, attribute, named, weights_of
from torch2jax._options import Options
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import differs, has_memory
from torch2jax._tracing.arguments import Call, Operand, as_operand, flatten_call

Arrays = dict[str, jax.Array]
Value = Operand | torch.Tensor

# Keywords that only stored pickles pass to `wrap_module`.
_UNPICKLING, _HOOKS = "unpickling", "gradient_hooks"


class Apply(Wrapper):
    """A module as a pure function of its weights. `wrap_module` makes it."""

    _target: Trainable

    def __init__(self, target: Trainable, examples: Sequence[object], options: Options) -> None:
        super().__init__(target, examples, options)
        self.__name__ = self.__qualname__ = target.name
        self._hooks = {
            index: hooked(f"the hook on {target.weights[index].name}", hooks, options.lock)
            for index, hooks in target.hooks.items()
        }
        self._as_wrapped: Apply | None = None  # Set in one that was made for another mode.
        self._other_modes: dict[Mode, Apply] = {}
        self._mode = mode_of(target.source)

    @property
    def train(self) -> "Apply":
        """The same function in train mode."""
        return self._in_mode(True, True)

    @property
    def eval(self) -> "Apply":
        """The same function in eval mode."""
        return self._in_mode(False, False)

    def _in_mode(self, training: bool | None, norms_training: bool | None) -> "Apply":
        first, mode = self._as_wrapped or self, (training, norms_training)
        if training == norms_training == first._mode:
            return first
        if mode not in first._other_modes:
            other = Apply(first._target.in_mode(*mode), (), first._options)
            other._as_wrapped, other._examples = first, first._examples
            first._other_modes.setdefault(mode, other)
        return first._other_modes[mode]

    def __call__(
        self, params: Arrays, state: Arrays, /, *args: object, rng: object = None, **kwargs: object
    ) -> tuple[Any, Arrays]:
        result, updates = self._run(flatten_call(self._weights(params, state), args, kwargs, rng))
        weights = self._target.weights
        return result, {**state, **{weights[i].name: value for i, value in updates.items()}}

    def _flatten(
        self, params: Arrays, state: Arrays, /, *args: object, rng: object = None, **kwargs: object
    ) -> Call:
        return flatten_call(self._weights(params, state), args, kwargs, rng)

    def _weights(self, params: Arrays, state: Arrays) -> list[Operand]:
        values = _in_order(self._target.name, self._target.weights, params, state)
        operands = [v if isinstance(v, jax.Array) else as_operand(v, "a weight") for v in values]
        for index, hook in self._hooks.items():
            if isinstance(weight := operands[index], jax.core.Tracer):
                operands[index] = hook(weight)
        return operands

    def __reduce__(self) -> tuple[object, ...]:
        target = self._target
        if self._as_wrapped:
            return getattr, (self._as_wrapped, "train" if target.source.training else "eval")
        private: dict[str, Any] = {_UNPICKLING: True, _HOOKS: pickling.hooks_of(target)}
        wrap = functools.partial(
            wrap_module,
            method=target.method,
            mutable=target.splitting.mutable,
            frozen_in_torch=target.splitting.frozen_in_torch,
            **pickling.keywords_of(self._options, self._examples),
            **private,
        )
        return wrap, (target.source,), pickling.labels(vars(self))


def _in_order(
    name: str, weights: Sequence[Weight], params: Mapping[str, Value], state: Mapping[str, Value]
) -> list[Value]:
    """The arrays for `weights`, or one error that names all that is wrong with them."""
    for label, table in (("params", params), ("state", state)):
        if not isinstance(table, Mapping):
            raise TypeError(
                f"{name}: {label} must be a dict from names to arrays, not {type(table).__name__}. "
                "The call is apply(params, state, *args)."
            )
    values, problems = [], []
    for weight in weights:
        label, table = ("params", params) if weight.trainable else ("state", state)
        value = table.get(weight.name)
        if value is None:
            problems.append(f"{label}[{weight.name!r}] is missing")
        elif getattr(value, "shape", None) == weight.example.shape:
            values.append(value)
        else:
            found = (
                tuple(value.shape) if hasattr(value, "shape") else f"none ({type(value).__name__})"
            )
            wanted = tuple(weight.example.shape)
            problems.append(f"{label}[{weight.name!r}] has shape {found}, not {wanted}")
    if problems or len(params) + len(state) != len(weights):
        known = {w.name for w in weights if w.trainable}, {w.name for w in weights if w.in_state}
        for label, table, names in zip(("params", "state"), (params, state), known, strict=True):
            problems += [f"{label}[{key!r}] is unexpected" for key in table if key not in names]
    if problems:
        raise ValueError(
            f"{name}: {'; '.join(problems)}. Pass the names and shapes that wrap_module returned."
        )
    return values


def _check_module(module: object, caller: str) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not {type(module).__name__}.")


def wrap_module(
    module: torch.nn.Module,
    *example_args: object,
    method: Method = None,
    mutable: Sequence[str] = (),
    frozen_in_torch: bool = False,
    **options: Unpack[CallOptions],
) -> tuple[Apply, Arrays, Arrays]:
    """Split a module into a pure JAX function, its trainable weights and the rest of its state.

    `apply(params, state, *args, rng=None, **kwargs)` returns the module's result and its new state.
    It runs in the mode that the module has now. `apply.train` and `apply.eval` are the same
    function in each mode, and take the same arguments. The module itself is never changed.

    Args:
        module: Any `torch.nn.Module`.
        *example_args: As for `torch2jax`, for the module's own arguments.
        method: What to call instead of the module itself: a name, such as `"encode"` or
            `"encoder.forward"`, or a function that takes the module and then the arguments.
        mutable: The dotted names of plain attributes, tensors or numbers, to carry in `state`. A
            parameter that the forward writes to may be named too: it stays in `params`, and the
            value that each call leaves in it comes back in `state`.
        frozen_in_torch: Leave the parameters that do not require grad in torch, where they are
            never copied and never changed. They are then in neither `params` nor `state`.
        **options: The options of `torch2jax`.

    Returns:
        `(apply, params, state)`. `params` has the parameters that require grad and `state` the
            other parameters and the buffers, each once, under torch's own names.

    Example:
        ```python
        import jax, torch
        from torch2jax import wrap_module

        apply, params, state = wrap_module(torch.nn.Linear(3, 1))
        x = jax.numpy.ones((8, 3))
        grads = jax.grad(lambda params: apply(params, state, x)[0].sum())(params)
        assert grads["bias"] == 8
        ```
    """
    _check_module(module, "wrap_module")
    keywords: dict[str, Any] = dict(options)
    is_unpickling = keywords.pop(_UNPICKLING, False)
    if is_unpickling:
        pickling.add_hooks(module, keywords.pop(_HOOKS, {}))
    settings = options_from(keywords)
    target = Trainable(module, method, splitting_from(mutable, frozen_in_torch))
    if is_unpickling:  # That must neither start JAX nor need its x64 flag.
        return Apply(target, example_args, settings)  # type: ignore[return-value]
    check_dtypes(module, target.weights, stacklevel=3)
    return Apply(target, example_args, settings), *arrays_of(target.name, target.weights)


def check_dtypes(module: torch.nn.Module, weights: Sequence[Weight], stacklevel: int) -> None:
    """`stacklevel` leads to the user's line, as for `warnings.warn`."""
    for name, example, role, *_ in weights:
        dtype = example.dtype
        is_narrowed = _dtypes.canonical(dtype, jax_private.x64_flag.value) != dtype
        if role in (Role.TRAINABLE, Role.FROZEN) and _dtypes.is_inexact(dtype) and is_narrowed:
            raise TypeError(
                f"{type(module).__name__}: {name} is {_dtypes.TO_JAX[dtype]}, but JAX would hold "
                "it in 32 bits. Call jax.config.update('jax_enable_x64', True), or module.float()."
            )
    if names := [w.name for w in weights if w.trainable and w.example.is_complex()]:
        warnings.warn(
            f"{type(module).__name__}: {names[0]} is complex, and JAX's gradient for it is the "
            "conjugate of torch's, so an optimizer would step the wrong way. Give the optimizer "
            "jax.tree.map(jnp.conj, grads).",
            stacklevel=stacklevel,
        )


def arrays_of(name: str, weights: Sequence[Weight]) -> tuple[Arrays, Arrays]:
    """Copies of the weights, as `params` and `state`."""

    def copy(weight: Weight) -> jax.Array:
        with torch_private.without_overrides():
            array = convert.copy_to_jax(weight.example, f"{name}: {weight.name}")
        # On the CPU that array is on borrowed memory, which a step cannot donate, and would copy.
        with jax.ensure_compile_time_eval():
            return jax.device_put(array, may_alias=False).block_until_ready()

    params = {weight.name: copy(weight) for weight in weights if weight.trainable}
    return params, {weight.name: copy(weight) for weight in weights if weight.in_state}


def load_into(
    module: torch.nn.Module, params: Mapping[str, Value], state: Mapping[str, Value] | None = None
) -> None:
    """Copy trained weights back into a module, in place. If any entry is wrong, none is copied.

    As after `load_state_dict`, the module's hooks for loading run, and may clear its caches.

    Args:
        module: The module that was wrapped, or one of the same architecture.
        params: As from `wrap_module`.
        state: As from `wrap_module` or `apply`. Leave it out to load the parameters alone.

    Example:
        ```python
        import torch
        from torch2jax import load_into, wrap_module

        net = torch.nn.Linear(3, 1)
        _, params, state = wrap_module(net)
        load_into(net, {name: 0 * value for name, value in params.items()}, state)
        assert not net.weight.any()
        ```
    """
    _check_module(module, "load_into")
    weights = _weights_to_load(module, params, state)
    values = _in_order(type(module).__name__, weights, params, {} if state is None else state)
    tensors = [v if isinstance(v, torch.Tensor) else convert.j2t(v) for v in values]
    with torch.no_grad():
        for weight, tensor in zip(weights, tensors, strict=True):
            own = weight.example
            # A float64 value that JAX only rounded keeps its own digits.
            rounded = (
                weight.role in (Role.BUFFER, Role.ATTRIBUTE) and own.itemsize > tensor.itemsize
            )
            if rounded and torch.equal(own.to(tensor.device, tensor.dtype), tensor):
                continue
            if weight.role is not Role.ATTRIBUTE:
                own.copy_(tensor)
                continue
            # It is assigned, since the old tensor may also be the module's default for it.
            _, table, key = place_of(module, weight.name)
            new = tensor.to(own.device, own.dtype, copy=True)
            table[key] = new.item() if weight.is_number else new
    _announce_loading(module, {id(weight.example) for weight in weights})


def _announce_loading(module: torch.nn.Module, loaded: set[int]) -> None:
    """A part may hold what it has computed from its weights, and drop that when new ones load."""
    tensors = [*module.parameters(), *module.buffers()]
    if loaded.isdisjoint(map(id, tensors)):
        return
    if not torch_private.reacts_to_loading(module):
        for child in module.children():
            _announce_loading(child, loaded)
        return
    saved = [(t, t.data, t.data.clone()) for t in tensors if has_memory(t)]
    try:
        module.load_state_dict(module.state_dict())
    finally:  # A hook may convert what it takes for a checkpoint in another format.
        for tensor, memory, values in saved:
            tensor.data = memory.copy_(values) if differs(values, memory) else memory


def _weights_to_load(
    module: torch.nn.Module, params: Mapping[str, Value], state: Mapping[str, Value] | None
) -> list[Weight]:
    """What is frozen may differ between the wrapped module and this one, so this goes by name."""
    own = weights_of(module)
    weights = []
    for weight in own:
        if weight.name in params:
            weights.append(weight._replace(role=Role.TRAINABLE, is_mutable=True))
        elif weight.name in (state or ()):
            weights.append(weight._replace(role=Role.FROZEN) if weight.trainable else weight)
        elif weight.trainable or (state is not None and weight.role is Role.BUFFER):
            weights.append(weight)  # It is missing. A frozen parameter may have stayed in torch.
    known = {weight.name for weight in own}
    for name in (state or {}).keys() - known:
        with contextlib.suppress(ValueError, TypeError):  # Then it is reported as unexpected.
            weights.append(attribute(name, named(module, name)))
    return weights
