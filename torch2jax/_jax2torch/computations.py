"""The JAX side: the user's function as a flat, jitted function, and those derived from it.

Each of torch's rules answers with a derived computation, to which the same rules apply again. So
any nest of torch's transforms becomes the same nest of JAX's.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from torch2jax import _dtypes
from torch2jax._jax2torch import trees

Arrays = Sequence[jax.Array]
Indices = tuple[int, ...]
Axes = tuple[int | None, ...]


class Context(NamedTuple):
    """What a call found when it was made. Its backward may run later, and on another thread."""

    name: str
    device: Any
    x64: bool

    @property
    def on_cpu(self) -> bool:
        return self.device.platform == "cpu"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """JAX has these settings inside, and an error gets the function's name."""
        try:
            with jax.default_device(self.device), jax.enable_x64(self.x64):
                yield
        except Exception as error:
            prefix = f"{self.name}: "
            is_plain = type(error).__str__ is BaseException.__str__ and error.args == (str(error),)
            if not is_plain:  # Its arguments may be data, as a `KeyError`'s are.
                error.add_note(f"It was raised in {self.name}, which jax2torch wraps.")
            elif not str(error).startswith(prefix):
                error.args = (prefix + str(error),)
            raise


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rebuild", "axes"]
)
@dataclasses.dataclass(frozen=True)
class Residuals:
    """What a forward keeps for its backward. A backward that gets none runs the forward again."""

    arrays: tuple[Any, ...]
    # Makes the forward's linearization from `arrays` and the forward's inputs.
    rebuild: Callable[[Arrays, Arrays], Callable[..., Arrays]]
    # For each `vmap` around the forward, innermost first, the axis that it gave each array.
    axes: tuple[Axes, ...] = ()


Outcome = tuple[Arrays, Residuals | None]


class Computation:
    """A function of arrays of fixed types. `jitted(residuals, *arrays)` gives an `Outcome`."""

    # Whether a call that requires grad should keep residuals. A derivative keeps none, because
    # `torch.func.grad` asks for the graph of every backward, though few are differentiated again.
    may_record = False
    is_gradient = False
    last_seconds = 0.0  # How long its last run took.

    def __init__(self, context: Context, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.context, self.inputs, self.outputs = context, tuple(inputs), tuple(outputs)
        traced: Any = functools.partial(self.trace)
        traced.__name__ = context.name  # For JAX's errors and its profiler.
        self.jitted = jax.jit(traced)
        self._derived: dict[Hashable, Any] = {}

    def trace(self, residuals: Residuals | None, *arrays: jax.Array) -> Outcome:
        raise NotImplementedError

    def derive(self, make: Callable[..., "Computation"], *args: Hashable) -> "Computation":
        """`make(self, *args)`, made once."""
        key = make, *args
        if key not in self._derived:
            self._derived.setdefault(key, make(self, *args))
        return self._derived[key]

    def without_recording(self) -> "Computation":
        return self

    def ignored_by(self, used: Indices) -> Indices:
        """The inputs that the outputs `used` are known not to be computed from."""
        return ()

    @functools.cached_property
    def differentiable(self) -> Indices:
        """The outputs that have a derivative."""
        inexact = [jnp.issubdtype(output.dtype, jnp.inexact) for output in self.outputs]
        return tuple(index for index, is_inexact in enumerate(inexact) if is_inexact)

    def as_function_of(self, varied: Indices, arrays: Arrays) -> Callable[..., Any]:
        """From the inputs `varied` to the differentiable outputs, and to all outputs as an aux."""

        def function(*values: jax.Array) -> tuple[Arrays, Arrays]:
            given = dict(zip(varied, values, strict=True))
            outputs, _ = self.jitted(None, *(given.get(i, x) for i, x in enumerate(arrays)))
            return pick(outputs, self.differentiable), outputs

        return function


def pick(values: Sequence[Any], indices: Indices) -> list[Any]:
    return [values[index] for index in indices]


class UserFunction(Computation):
    """The user's function, for one signature."""

    may_record = True
    result: trees.Skeleton

    def __init__(
        self, context: Context, inputs: Sequence[Any], fn: Callable[..., Any], call: trees.Skeleton
    ) -> None:
        super().__init__(context, inputs, ())
        self._fn, self._call = fn, call
        with context.entered():
            traced = self.jitted.trace(None, *inputs)
        self.outputs, self._jaxpr = tuple(traced.out_info[0]), traced.jaxpr.jaxpr
        self._ignored: dict[Indices, Indices] = {}

    def ignored_by(self, used: Indices) -> Indices:
        if used not in self._ignored:
            is_used = [index in used for index in range(len(self.outputs))]
            _, is_read = partial_eval.dce_jaxpr(self._jaxpr, is_used)
            self._ignored[used] = tuple(index for index, read in enumerate(is_read) if not read)
        return self._ignored[used]

    def trace(self, residuals: Residuals | None, *arrays: jax.Array) -> Outcome:
        args, kwargs = self._call.fill(arrays)
        outputs, result = trees.split(self._fn(*args, **kwargs))
        for output in outputs:
            _dtypes.to_torch(output.dtype, "a result")
        self.result = result._replace(keys=())  # A key stays raw data, as `jax.random` takes too.
        return outputs, None


class Recording(Computation):
    """`inner`, which also returns the residuals for a gradient of the inputs `varied`.

    It linearizes instead of calling `jax.vjp`, whose pullback needs a cotangent for every output.
    Torch gives none for an output that the loss does not use, and zeros would not do in its place:
    times an infinite slope, they make NaN.
    """

    def __init__(self, inner: Computation, varied: Indices) -> None:
        super().__init__(inner.context, inner.inputs, inner.outputs)
        self.inner, self.varied = inner, varied

    def without_recording(self) -> Computation:
        return self.inner

    def trace(self, residuals: Residuals | None, *arrays: jax.Array) -> Outcome:
        function = self.inner.as_function_of(self.varied, arrays)
        _, linear, outputs = jax.linearize(function, *pick(arrays, self.varied), has_aux=True)
        structure: Any
        leaves, structure = jax.tree.flatten(linear)
        # The backward gets the inputs again. As residuals, XLA would copy them.
        positions = {id(array): index for index, array in enumerate(arrays)}
        sources = [positions.get(id(leaf)) for leaf in leaves]

        def rebuild(kept: Arrays, inputs: Arrays) -> Callable[..., Arrays]:
            remaining = iter(kept)
            return structure.unflatten(next(remaining) if i is None else inputs[i] for i in sources)

        kept = tuple(leaf for leaf in leaves if id(leaf) not in positions)
        return outputs, Residuals(kept, rebuild)


def recording_if_possible(inner: Computation, varied: Indices) -> Computation:
    """As in torch, a function without a derivative can be called, and its backward raises."""
    recording = inner.derive(Recording, varied)
    try:
        with inner.context.entered():
            recording.jitted.eval_shape(None, *inner.inputs)
    except Exception:
        return inner
    return recording


class Pullback(Computation):
    """From the inputs, and cotangents for the outputs `used`, to the gradients of `varied`.

    For complex numbers, torch's cotangents and gradients are the conjugates of JAX's.
    """

    is_gradient = True

    def __init__(self, inner: Computation, varied: Indices, used: Indices) -> None:
        inputs = *inner.inputs, *pick(inner.outputs, used)
        super().__init__(inner.context, inputs, pick(inner.inputs, varied))
        self._inner, self._varied = inner, varied
        self._used = tuple(map(inner.differentiable.index, used))

    def trace(self, residuals: Residuals | None, *arrays: jax.Array) -> Outcome:
        inputs, cotangents = arrays[: -len(self._used)], arrays[-len(self._used) :]
        if residuals is None:
            _, residuals = self._inner.derive(Recording, self._varied).jitted(None, *inputs)
        linear = residuals.rebuild(residuals.arrays, inputs)
        transpose = jax.linear_transpose(
            lambda *tangents: pick(linear(*tangents), self._used), *pick(inputs, self._varied)
        )
        return [*map(jnp.conj, transpose([*map(jnp.conj, cotangents)]))], None


class Pushforward(Computation):
    """From the inputs, and tangents for those `varied`, to the differentiable outputs' tangents."""

    def __init__(self, inner: Computation, varied: Indices) -> None:
        inputs = *inner.inputs, *pick(inner.inputs, varied)
        super().__init__(inner.context, inputs, pick(inner.outputs, inner.differentiable))
        self._inner, self._varied = inner, varied

    def trace(self, residuals: Residuals | None, *arrays: jax.Array) -> Outcome:
        inputs, given = arrays[: -len(self._varied)], arrays[-len(self._varied) :]
        primals = pick(inputs, self._varied)
        # Torch lets a tangent have another dtype than its primal.
        tangents = [t.astype(x.dtype) for t, x in zip(given, primals, strict=True)]
        function = self._inner.as_function_of(self._varied, inputs)
        return jax.jvp(function, primals, tangents, has_aux=True)[1], None


class Batched(Computation):
    """`jax.vmap` of `inner`. Every output has its rows on axis 0."""

    def __init__(self, inner: Computation, size: int, axes: Axes, maps_residuals: bool) -> None:
        """`maps_residuals`: the forward whose residuals this gets ran under the same `vmap`."""
        inputs = [_with_rows(x, size, axis) for x, axis in zip(inner.inputs, axes, strict=True)]
        super().__init__(inner.context, inputs, [_with_rows(y, size, 0) for y in inner.outputs])
        self._inner, self._size, self._axes = inner, size, axes
        self._maps_residuals, self.may_record = maps_residuals, inner.may_record

    def without_recording(self) -> Computation:
        inner = self._inner.without_recording()
        return inner.derive(Batched, self._size, self._axes, self._maps_residuals)

    def ignored_by(self, used: Indices) -> Indices:
        return self._inner.ignored_by(used)

    def trace(self, residuals: Residuals | None, *arrays: jax.Array) -> Outcome:
        residual_axes = None
        if residuals is not None and self._maps_residuals:
            *inner_axes, own_axes = residuals.axes
            residuals = Residuals(residuals.arrays, residuals.rebuild, tuple(inner_axes))
            residual_axes = dataclasses.replace(residuals, arrays=own_axes)
        vmap = functools.partial(
            jax.vmap, in_axes=(residual_axes, *self._axes), axis_size=self._size
        )
        with jax.disable_jit(False):  # Both traces must get the same `rebuild`, from jit's cache.
            kept_axes = _axes_of_residuals(vmap, self._inner, residuals, arrays)
            outputs, kept = vmap(self._inner.jitted, out_axes=(0, kept_axes))(residuals, *arrays)
        if kept_axes is not None:
            kept = dataclasses.replace(kept, axes=(*kept.axes, kept_axes.arrays))
        return outputs, kept


def _with_rows(array: Any, size: int, axis: int | None) -> jax.ShapeDtypeStruct:
    shape = array.shape if axis is None else (*array.shape[:axis], size, *array.shape[axis:])
    return jax.ShapeDtypeStruct(shape, array.dtype)


def _axes_of_residuals(
    vmap: Callable[..., Any], inner: Computation, residuals: Residuals | None, arrays: Arrays
) -> Residuals | None:
    """0 for each new residual that differs by row, and None for the others.

    With `out_axes=0`, a residual that is made from the weights alone would be copied for each row.
    Only the rule of a `custom_vmap` is told which of its arguments have rows.
    """
    found: Any = None

    @jax.custom_batching.custom_vmap
    def observe(kept: Arrays) -> tuple[()]:
        return ()

    @observe.def_vmap
    def note_rows(size: int, has_rows: Sequence[Sequence[bool]], kept: Arrays) -> Any:
        nonlocal found
        found = dataclasses.replace(found, arrays=tuple(0 if x else None for x in has_rows[0]))
        return (), ()

    def row(*args: Any) -> None:
        nonlocal found
        _, kept = inner.jitted(*args)
        if kept is not None:
            found = dataclasses.replace(kept, arrays=(None,) * len(kept.arrays))
            observe(kept.arrays)

    jax.eval_shape(vmap(row), residuals, *arrays)
    return found
