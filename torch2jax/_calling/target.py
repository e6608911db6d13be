"""What is wrapped. This base is a plain function, and `_modules/` adds the two kinds of module."""

import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch2jax._dtypes import is_inexact
from torch2jax._errors import TryAgain
from torch2jax._programs.program import Run, Tensors
from torch2jax._programs.records import FunctionTraits

Args = Sequence[object]
Kwargs = Mapping[str, object]
Variation = Callable[[torch.Tensor], torch.Tensor]


class TrialArguments(NamedTuple):
    """The arguments of one call, for a trial to make anew."""

    tensors: Tensors
    build: Callable[[Tensors], tuple[Args, Kwargs]]

    def varied(self, variation: Variation) -> Tensors:
        """New tensors, with that variation of each floating-point one."""
        return [variation(x) if is_inexact(x.dtype) else x.clone() for x in self.tensors]

    def size(self) -> int:
        return sum(x.numel() for x in self.tensors)

    def without_floats(self) -> "TrialArguments":
        """One that is cheap to keep, for a variation that reads no values."""
        tensors = [x.new_zeros(()).expand_as(x) if is_inexact(x.dtype) else x for x in self.tensors]
        return self._replace(tensors=tensors)


class NeedsTrial(TryAgain):
    """A call has changed something, and only further calls can show whether that matters."""

    def __init__(self, trial: Callable[[Tensors, TrialArguments], None]) -> None:
        """`trial` takes plain copies of the weights. It raises if the change does matter."""
        super().__init__("changes attributes that may be state")
        self.trial = trial


class Target:
    weight_count = 0  # How many leading operands of a call are weights.
    is_module = False

    def __init__(self, source: Callable[..., object]) -> None:
        self.source = source
        named = source.func if isinstance(source, functools.partial) else source
        self.name: str = getattr(named, "__name__", None) or type(named).__name__

    @property
    def roots(self) -> list[Any]:
        """The objects that decide what it computes. A call gets these, or copies as they were."""
        return [self.source]

    @property
    def protected_tensors(self) -> Mapping[int, Hashable]:
        """Tensors among the `roots` whose values no call reads or changes: their names, by id."""
        return {}

    def twinned_objects(self) -> Container[int]:
        """The ids of the objects among the `roots` of which a call gets copies."""
        return ()

    @property
    def variant(self) -> Hashable:
        """What, besides the arguments, calls for a new signature in an eager call."""
        return None

    @property
    def code(self) -> Callable[..., object]:
        """The callable whose parameters name the arguments."""
        return self.source

    def expects_trial(self, traits: FunctionTraits) -> bool:
        """Whether other signatures' calls have left something that this one has yet to meet."""
        return False

    def note_vmap(self, row_shapes: Sequence[tuple[int, ...]]) -> None:
        """A `jax.vmap` maps arguments with rows of these shapes, and none of the weights."""

    def flows(self, index: int) -> bool:
        """Whether a gradient flows back through the new value of this weight."""
        return False

    def refuse_change(self, index: int) -> Exception:
        """The error for a call that changes a weight which it does not return."""
        raise NotImplementedError

    def __call__(
        self,
        roots: Args,
        weights: Tensors,
        args: Args,
        kwargs: Kwargs,
        run: Run,
        traits: FunctionTraits,
    ) -> tuple[object, Mapping[int, object]]:
        """The result, and what the call has put in the places of some weights, by their index."""
        return roots[0](*args, **kwargs), {}  # type: ignore[operator]
