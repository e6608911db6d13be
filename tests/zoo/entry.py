"""What an entry of the zoo is: a module, its inputs, and the refusals that it accepts."""

import dataclasses
import enum
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch


class LeftOut(Exception):
    """Plain torch cannot run this, so there is nothing to compare the bridge with."""


class Way(enum.StrEnum):
    FROZEN = "frozen"
    WRAP_MODULE = "wrap_module"
    CLOSURE = "closure"


class Inputs(NamedTuple):
    args: tuple
    kwargs: dict


def inputs(*args, **kwargs):
    return Inputs(args, kwargs)


def seed_everything(seed):
    # `torch.manual_seed` also queues a call for each kind of accelerator, which takes longer.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """An error that an entry accepts, provided that the entry is right with the remedy."""

    pattern: str
    remedy: str
    # It takes the entry, and what the named groups of `pattern` have found in the message.
    apply: Callable[..., "Entry"]


@dataclasses.dataclass(frozen=True)
class Entry:
    build: Callable[[], torch.nn.Module]
    # Draws random inputs, always of the same shapes. They hold only tensors.
    draw: Callable[[], Inputs]
    # Replaces `draw` where integer inputs would leave a way without `params` no gradient to check.
    draw_floats: Callable[[], Inputs] | None = None
    # One step of the user's program. It gets a function that calls the model, the module itself,
    # and the inputs. In JAX the whole of it is traced at once.
    program: Callable = lambda call, net, *args, **kwargs: call(*args, **kwargs)
    # Keyword arguments that are not tensors.
    static: Mapping = dataclasses.field(default_factory=dict)
    # The keys of the result that are compared and differentiated. By default, all are.
    outputs: tuple[str, ...] = ()
    x64: bool = False
    # Whether a call changes the results of later calls, even in eval mode.
    stateful: bool = False
    # What the user does to the module after wrapping it. Each makes a context manager.
    later_changes: tuple[Callable, ...] = ()
    # Whether plain torch raises when asked for a gradient. Any number is then wrong.
    lacks_gradient: bool = False
    # Whether gradients are taken only for the weights.
    constant_inputs: bool = False
    # The names of ways and checks that have no meaning for it.
    omits: tuple[str, ...] = ()
    refusals: tuple[Refusal, ...] = ()

    # The fields below are for remedies.
    called_once: bool = False
    with_examples: bool = False
    declared_stateful: bool = False
    # Options that only `wrap_module` takes. With any, it stands in for the other ways.
    module_options: Mapping = dataclasses.field(default_factory=dict)

    def new_module(self, training=False):
        """The same module at every call, sharing nothing with the earlier ones."""
        seed_everything(0)
        net = self.build()
        # A second `eval()` would drop the prediction cache that a Gaussian process has warmed.
        if net.training != training:
            net.train(training)
        if self.called_once:
            args, kwargs = self.batch(-1)
            net(*args, **kwargs, **self.static)
        return net

    def batch(self, index):
        """New tensors, whose values depend only on `index`."""
        seed_everything(100 + index)
        return self.draw()

    def remedied(self, refusal, **groups):
        others = tuple(other for other in self.refusals if other is not refusal)
        return refusal.apply(dataclasses.replace(self, refusals=others), **groups)


class Calling(torch.nn.Module):
    """Gives a `forward` to a model that its library uses through other methods or functions."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function, self.training = model, function, model.training

    def forward(self, *args, **kwargs):
        return self.function(self.model, *args, **kwargs)
