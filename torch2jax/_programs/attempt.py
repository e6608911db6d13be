"""One try at running a program: a frozen `Plan` goes in, and an `Observed` comes back."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from torch2jax._objects.captured_use import CapturedUse, WatchedRun
from torch2jax._objects.write_log import WriteLog
from torch2jax._programs.records import Strategy
from torch2jax._torch.devices import Device
from torch2jax._torch.patches import Hooks
from torch2jax._torch.randomness import DrawLayouts


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """How an attempt runs. `_runtime/learning.py` makes it from what earlier attempts observed."""

    strategy: Strategy = dataclasses.field(default_factory=Strategy)
    # Whether the program has yet to succeed. It then runs on copies, and affords the costly checks.
    first_run: bool = False
    may_tape: bool = False  # Whether a forward may keep its graph for the backward.
    # Whether a backward counts on finding its graph on the tape, and so goes without its primals.
    expects_graph: bool = False
    # After torch has refused a write, the function gets copies that show what it writes to.
    seeks_writes: bool = False
    sees_values: bool = True  # Whether it runs on real tensors, and not on fake ones.
    finds_shapes: bool = False  # Whether it is an extra run, made while JAX traces.
    is_retry: bool = False  # Whether an earlier attempt may have run the function for this call.
    # Whether `torch.vmap` must give each row a draw of its own, although there is no key.
    rows_draw_without_key: bool = False
    # Whether a gradient is differentiated. Unlike `Program.higher_order`, this is false in plain
    # forward mode.
    beyond_first_order: bool = False
    notes_layouts: bool = False  # Whether to fill `Observed.draw_layouts`.
    # Whether the inputs are copies that show any write. A property would slow each call.
    is_revealing: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_revealing", self.first_run or self.seeks_writes)


class Observed:
    """What the function did in one attempt. `_runtime/learning.py` learns from it.

    Every call makes one, so each field stays an attribute of the class until it is set.
    """

    used_tape = False  # Whether a backward found its graph there.
    drew = False  # Whether it drew random numbers.
    took_gradients = False  # Whether it called `torch.autograd.grad`.
    met_custom_backward = False
    # Whether a derivative was zero because no result had a graph. None unless a first run looked.
    lacks_graph: bool | None = None
    written_inputs: Sequence[int] = ()
    # Those that it got writable in XLA's memory. Their old values are lost to another attempt.
    overwritten_inputs: Set[int] = frozenset()
    kept_inputs: Sequence[int] = ()  # Those that something still held when it had returned.
    # The names of the tensors that a module keeps in torch, and wrote to.
    written_constants: frozenset[str] = frozenset()
    # Asks the module for those names again, since a backward may write after the forward has ended.
    find_written_constants: Callable[[], Iterable[str]] | None = None
    draw_layouts: DrawLayouts | None = None  # The strides of the tensors that it drew into.
    # What the forward gave whose token a backward has just read, if the tape remembers that.
    first_results: Any = None

    # Whether this backward follows a forward whose state a repeat would read.
    must_not_run = False
    watched: WatchedRun | None = None  # Set where nothing was known yet of what it captures.
    first_operands: Sequence[torch.Tensor] | None = None  # Copies, to examine the function on.
    writes: WriteLog | None = None  # What it wrote there that can be taken back.
    captured_use: CapturedUse | None = None  # What an examination has found.

    def __init__(self) -> None:
        self.hooks = Hooks()


class Plugin:
    """An optimization's part in one attempt, in the order of its steps. The defaults do nothing."""

    shared_bytes = 0  # Of the inputs that it lets a taped graph point at in XLA's memory.

    def inputs_to_share(self, in_xlas_memory: dict[int, torch.Tensor]) -> Container[int]:
        """The inputs that a graph may point at although it outlives the call."""
        return ()

    def inputs_to_overwrite(self, in_xlas_memory: dict[int, torch.Tensor]) -> Set[int]:
        """The inputs that the function may write to where they lie."""
        return frozenset()

    def note_inputs(self, inputs: Sequence[torch.Tensor]) -> None:
        """These are what the program gets."""

    def note_for_tape(
        self, wrt: Sequence[int], leaves: Sequence[torch.Tensor], nodes: Sequence[Node]
    ) -> object:
        """A graph goes on the tape. The result is filed with it."""
        return None

    def accepts(self, note: object) -> bool:
        """Whether a graph that was filed with this note may be used."""
        return True

    def hook_backward(
        self, nodes: Sequence[Node], values_are_used: bool
    ) -> list[Callable[[], None]]:
        """Hook the nodes of a backward pass that is about to run. Returns how to unhook them."""
        return []

    def results_to_write(self, results: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Those results that are not yet in XLA's buffers."""
        return results

    def finish(self, succeeded: bool) -> Sequence[int]:
        """The inputs and results have been dropped. After an interrupt this may be called again.

        Returns the shared inputs that it leaves in XLA's memory, and from now on answers for.
        """
        return ()


class Attempt(NamedTuple):
    """What every part of one attempt can reach."""

    plan: Plan
    device: Device
    plugins: Sequence[Plugin]
    observed: Observed
