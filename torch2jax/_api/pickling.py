"""A wrapper is stored as the public call that makes it, so a pickle outlives our private names."""

import dataclasses
import functools
from collections.abc import Callable

from torch2jax._options import Options
from torch2jax._tracing.arguments import Examples

_LABELS = ("__name__", "__qualname__", "__module__", "__doc__")


def call_of(
    wrap: Callable[..., object], options: Options, examples: Examples, **keywords: object
) -> Callable[..., object]:
    """`wrap` with these examples, and with each option that is not at its default."""
    for field in dataclasses.fields(options):
        if (value := getattr(options, field.name)) is not field.default:
            keywords[field.name] = value
    keywords["example_kw"] = examples.as_keywords()
    return functools.partial(wrap, **keywords)


def labels(attributes: dict[str, object]) -> dict[str, object]:
    """A wrapper's names, and the attributes that its user gave it."""
    return {
        name: value
        for name, value in attributes.items()
        if name in _LABELS or not name.startswith("_")
    }
