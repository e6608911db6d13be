"""The refusals that several libraries share."""

import ast
import dataclasses
import functools

import torch

from zoo import arrays
from zoo.entry import Calling, Refusal, inputs

PADDED_SIZE = 100_000


def refusal(pattern, remedy, **fields):
    """A refusal whose remedy gives new values to fields of the entry."""
    return Refusal(pattern, remedy, functools.partial(dataclasses.replace, **fields))


def _with_mutable(entry, names):
    return dataclasses.replace(entry, module_options={"mutable": ast.literal_eval(names)})


def _with_examples(entry):
    """Examples are positional, so the model gets an adapter that takes only such arguments."""
    call = lambda model, args, kwargs: model(*args, **kwargs, **entry.static)
    return dataclasses.replace(
        entry,
        build=lambda: Calling(entry.build(), call),
        draw=lambda: inputs(*entry.draw()),
        draw_floats=entry.draw_floats and (lambda: inputs(*entry.draw_floats())),
        static={},
        with_examples=True,
    )


def _padded(entry):
    def pad(result):
        flat = result.flatten()
        mask = torch.arange(PADDED_SIZE) < len(flat)
        return torch.cat([flat, flat.new_zeros(PADDED_SIZE - len(flat))]), mask

    def call(model, *args, **kwargs):
        results = arrays.results_of(entry, model(*args, **kwargs))
        return {path: pad(result) for path, result in results.items()}

    return dataclasses.replace(entry, build=lambda: Calling(entry.build(), call), outputs=())


MUTABLE = Refusal(r"mutable=(?P<names>\(.*?\))", "the mutable= that it spells out", _with_mutable)
PAD_AND_MASK = Refusal(r"pad the result", "padding and a mask", _padded)
EXAMPLES = Refusal(r"dummy values", "example arguments", _with_examples)
STATEFUL = refusal(r"stateful=True", "stateful=True", declared_stateful=True)
CALL_ONCE = refusal(r"once in torch", "a call in torch before wrapping", called_once=True)
FROZEN_IN_TORCH = refusal(
    r"frozen_in_torch", "frozen_in_torch=True", module_options={"frozen_in_torch": True}
)
