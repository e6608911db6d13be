"""A program is a flat function of tensors. Its derivatives and batched forms are programs too."""

import functools
import math
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch

from torch2jax._objects.captured_use import CapturedUse
from torch2jax._options import Options
from torch2jax._programs.attempt import Attempt
from torch2jax._programs.records import FunctionTraits, ProgramHistory, Strategy

Tensors = Sequence[torch.Tensor]
Indices = tuple[int, ...]
Nodes = Sequence[torch.autograd.graph.Node]
T = TypeVar("T")


class Spec(NamedTuple):
    """One operand or result, in the dtype that JAX holds it in."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The vmap level of each leading axis. A result that lacks a level is a sum over its rows.
    levels: Indices = ()
    differentiable: bool = False
    is_token: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Run(NamedTuple):
    """Where in an attempt a program is called."""

    attempt: Attempt
    strategy: Strategy  # For what is left of the program from here on.
    rows: Indices = ()  # Sizes of the program's own vmap levels in this shard or chunk.
    vmapped: Indices = ()  # Sizes of the enclosing calls of `torch.vmap`.
    leading: Indices = ()  # Batch axes that the user's function handles itself.
    # None outside a derivative. Inside one: the things that its graph must keep alive.
    held: list[object] | None = None
    func_levels: int = 0  # How many calls of `torch.func.vjp` enclose it.
    markers: Tensors = ()  # For draws without a key: a tensor that is batched at each vmap level.

    def inside_graph(self, held: list[object], by_func: bool) -> "Run":
        attempt, strategy, rows, vmapped, leading, _, func_levels, markers = self
        return Run(attempt, strategy, rows, vmapped, leading, held, func_levels + by_func, markers)


Body = Callable[[Run, Tensors], Tensors]


class CapturedState(NamedTuple):
    """What tracing has shown of the state in the objects that a function captures."""

    # Whether it is compiled, and wrapped functions build on each other's writes there.
    needs_order: bool = False
    is_updated: bool = False  # Whether its own writes there are more than notes.
    reads_own_writes: bool = False  # Whether its own writes change its next result.
    # Whether JAX may drop or repeat its calls, as it may all but an eager one.
    is_transformed: bool = False


class RootFunction(Protocol):
    """What every program knows of the user's function, from which it is derived."""

    name: str
    source: object  # The user's function or module.
    options: Options
    traits: FunctionTraits
    inputs: tuple[Spec, ...]  # Every derived program's operands begin with these.
    weights: int  # How many leading operands are a module's weights.
    is_module: bool  # Whether it runs a twin, which gets the module's tensors read-only.
    seeded: bool  # Whether the last operand is a key.
    captured: CapturedState
    updated_inputs: frozenset[int]  # The state whose new value is a result.
    eager: Callable[[], object]  # A weak reference to its programs compiled for eager calls.
    exported: list[object]  # Runners that no executable owns.

    def digest(self) -> str:
        """Equal in two processes only for the same function."""

    def end_tracing(self) -> None:
        """A program of it is being lowered."""

    def note_captured_use(self, use: CapturedUse) -> None:
        """Runs have shown what it does with the objects that it captures."""

    def rule_out_state(self, attempt: Attempt) -> None:
        """Raise if more runs show that it keeps state, as the attempt's watched run suggests."""

    def watch_captured(self) -> Callable[[Container[int]], bool]:
        """A question for later: whether what it captures may have got one of these storages."""

    def expects_trial(self) -> bool:
        """Whether its next call will have to be repeated, after a trial of its module."""

    def note_vmap(self, mapped: Indices) -> None:
        """A `jax.vmap` maps these operands of a program, which may deserve a warning."""


# An optimization may have `derive` make a subclass of its own in place of a kind of program.
REPLACEMENTS: dict[object, type] = {}


class Program:
    function: RootFunction
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    rows: Indices = ()  # Sizes of the vmap levels, outermost first.
    passes = 0  # Backward passes, each through the one before, that the results take.
    records = False  # Whether it also records a graph for one more.
    linear: Indices = ()  # Operands in which it is linear.
    inputs_in_graph = 0  # Leading operands that it does not read if its graph is on the tape.
    shared = False  # Whether one run stands for many, so that it must not draw.
    output_aliases: Mapping[int, int] = {}  # For an operand, the result that shares its buffer.
    skipped = False  # Whether its results are zeros that need no call.
    needs_autograd = False  # Whether `torch.func.vjp` cannot record its graph.
    can_push_by_pulls = False  # Whether it is forward mode of the first order.
    is_plain = False  # Whether it only calls the user's function, once.
    finds_shapes = False  # Whether it runs outside XLA, to find the function's outputs.
    is_retry = False  # Whether it makes a call again that has already run once.
    leaves_no_trace = False  # Whether what it changes in captured objects is taken back.
    sees_values = True  # Whether it runs on real tensors.

    def __init__(self) -> None:
        self.history = ProgramHistory()
        self._derived: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()

    @functools.cached_property
    def input_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.inputs)

    @functools.cached_property
    def differentiates(self) -> bool:
        return self.passes > 0 or self.records

    @functools.cached_property
    def higher_order(self) -> bool:
        return self.passes + self.records > 1

    @property
    def may_draw(self) -> bool:
        """Whether two runs on the same operands may differ."""
        refuses = self.differentiates or self.shared
        return not (refuses or self.function.seeded or self.function.traits.draws is False)

    @property
    def seen_to_draw(self) -> bool:
        """Whether tracing showed that they do."""
        return self.may_draw and bool(self.function.traits.draws)

    @property
    def is_ordered(self) -> bool:
        """Whether it must run once for each call, and in the order of the calls."""
        return self.function.captured.needs_order and not self.passes

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def for_rows(self, run: Run, tensors: Tensors, varying: Indices) -> Body:
        """This program, for many calls that differ from `tensors` only at `varying`."""
        return self

    def transposed(self, results: Indices) -> "Program":
        """The program from the cotangents of `results` to those of the linear operands."""
        raise NotImplementedError

    def untaped(self) -> "Program":
        """This program without its last result, a token."""
        raise NotImplementedError

    def restricted(self, results: Indices) -> "Program | None":
        """A program with only these results, if leaving the others out spares their work."""
        return None

    def derive(self, kind: Callable[..., T], *args: Hashable) -> T:
        """`kind(self, *args)`, and the same object for as long as anything holds it."""
        key = (REPLACEMENTS.get(kind, kind), args)
        derived = self._derived.get(key)
        if derived is None:
            derived = self._derived.setdefault(key, key[0](self, *args))
        return derived  # type: ignore[return-value]


class Derived(Program):
    """A program made from another, whose traits it has unless it says otherwise."""

    label: str

    def __init__(self, inner: Program, *args: Hashable) -> None:
        super().__init__()
        self.inner, self.args, self.function = inner, args, inner.function
        self.inputs, self.outputs, self.rows = inner.inputs, inner.outputs, inner.rows
        self.passes, self.records = inner.passes, inner.records
        self.shared = inner.shared

    def __repr__(self) -> str:
        return f"{self.label}({self.inner!r})"


def pick(items: Sequence[T], indices: Indices) -> list[T]:
    return [items[index] for index in indices]


def replaced(items: Sequence[T], indices: Indices, values: Sequence[T]) -> list[T]:
    result = list(items)
    assert len(indices) == len(values)
    for position, index in enumerate(indices):
        result[index] = values[position]
    return result
