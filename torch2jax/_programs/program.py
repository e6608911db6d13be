"""A program is a flat function of tensors. Its derivatives and batched forms are programs too."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

if TYPE_CHECKING:
    from torch2jax._optimizations.in_place_gradients import Destinations
    from torch2jax._optimizations.shared_weights import Custody, Trust
    from torch2jax._programs.user_function import Function

Tensors = Sequence[torch.Tensor]
Indices = tuple[int, ...]
Places = dict[int, tuple[int, int]]  # Operand -> its address and bytes.
# A step of a backward pass -> the result that it makes, and in what shape.
Guesses = dict[Any, tuple[int, tuple[int, ...]]]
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


class Route(NamedTuple):
    """One way to run a program. Every route that succeeds gives the same result."""

    autograd: bool = False  # `torch.autograd.grad` rather than `torch.func.vjp`.
    loops: int = 0  # How many of the outermost vmap levels loop rather than use `torch.vmap`.
    share_graph: bool = True  # Whether rows with the same primals pull through one graph.


@dataclasses.dataclass
class Attempt:
    """What all parts of one try at running a program share."""

    device: torch.device
    ordinal: int = 0  # XLA's number for the device, which tells CPU devices apart.
    learning: bool = False  # The program's first run, which affords the costly checks.
    taping: bool = False
    used_tape: bool = False
    weights: Places | None = None  # Those that are in XLA's memory.
    custody: "Custody | None" = None  # For the graph that it files.
    claimed: "list[Custody] | None" = None  # Of the graphs that it has asked the tape for.
    destinations: "Destinations | None" = None


class Run(NamedTuple):
    """Where in an attempt a program is called."""

    attempt: Attempt
    route: Route
    rows: Indices = ()  # Sizes of the program's own vmap levels in this shard or chunk.
    vmapped: Indices = ()  # Sizes of the enclosing calls of `torch.vmap`.
    leading: Indices = ()  # Batch axes that the user's function handles itself.
    # Inside a derivative: the things that its graph must keep alive.
    held: list[Any] | None = None


@dataclasses.dataclass
class Plan:
    """What running a program has taught."""

    learning: bool = True
    route: Route | None = None
    chosen_for: tuple[bool, str] | None = None  # `Habits.route_limits` at that choice.
    why_loop: str = ""
    copied: dict[int, str] = dataclasses.field(default_factory=dict)  # Operand -> reason.
    guesses: Guesses | None = None  # None until a run has looked for some.


class Program:
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    rows: Indices = ()  # Sizes of the vmap levels, outermost first.
    passes = 0  # Backward passes, each through the one before, that the results take.
    records = False  # Whether it also records a graph for one more.
    linear: Indices = ()  # Operands in which it is linear.
    shared = False  # Whether one run stands for many, so that it must not draw.
    skipped = False  # Whether its results are zeros that need no call.
    extensible = False  # Whether a later call adds to its graph, which needs autograd.
    trust: "Trust | None" = None  # If its graph may borrow weights.

    def __init__(self) -> None:
        self.plan = Plan()
        self._derived: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

    @property
    def function(self) -> "Function":
        raise NotImplementedError

    @functools.cached_property
    def differentiates(self) -> bool:
        return self.passes > 0 or self.records

    @property
    def may_draw(self) -> bool:
        """Whether two runs on the same operands may differ."""
        refuses = self.differentiates or self.shared
        return not (refuses or self.function.seeded or self.function.habits.draws is False)

    @property
    def seen_to_draw(self) -> bool:
        """Whether tracing showed that they do."""
        return self.may_draw and bool(self.function.habits.draws)

    @functools.cached_property
    def higher_order(self) -> bool:
        return self.passes + self.records > 1

    def __call__(self, run: Run, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def for_rows(
        self, run: Run, tensors: Tensors, varying: Indices
    ) -> Callable[[Run, Tensors], Tensors]:
        """This program, for many calls that differ from `tensors` only at `varying`."""
        return self

    def transposed(self, results: Indices) -> "Program":
        """The program from the cotangents of `results` to those of the linear operands."""
        raise NotImplementedError

    def untaped(self) -> "Program":
        """This program without its last result, a token."""
        raise NotImplementedError

    def derive(self, kind: Callable[..., T], *args: Any) -> T:
        """`kind(self, *args)`, and the same object for as long as anything holds it."""
        derived = self._derived.get((kind, args))
        if derived is None:
            derived = self._derived.setdefault((kind, args), kind(self, *args))
        return derived


class Derived(Program):
    """A program made from another, whose traits it has unless it says otherwise."""

    label: str

    def __init__(self, inner: Program, *args: Any) -> None:
        super().__init__()
        self.inner, self.args = inner, args
        self.inputs, self.outputs, self.rows = inner.inputs, inner.outputs, inner.rows
        self.passes, self.records = inner.passes, inner.records
        self.shared = inner.shared

    @functools.cached_property
    def function(self) -> "Function":
        return self.inner.function

    def __repr__(self) -> str:
        return f"{self.label}({self.inner!r})"


def pick(items: Sequence[T], indices: Indices) -> list[T]:
    return [items[index] for index in indices]


def replaced(items: Sequence[T], indices: Indices, values: Sequence[T]) -> list[T]:
    result = list(items)
    for index, value in zip(indices, values, strict=True):
        result[index] = value
    return result
