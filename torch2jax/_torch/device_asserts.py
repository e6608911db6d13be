"""Turns what would be a device-side assert into an ordinary error.

Given a bad index or probability, a CUDA kernel asserts, and every later CUDA call of the process
fails, JAX's too. The stand-in values of tracing can cause that in correct code: lengths of zero
make `gather(1, lengths - 1)` read at -1. The same operators check their arguments on the CPU.
"""

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MAY_ASSERT = re.compile(
    r"__[gs]etitem__|(index_(select|add|copy|fill|put|reduce)|scatter\w*|put|bernoulli)_?|gather"
    r"|take(_along_dim)?|embedding(_bag)?|one_hot|(binary_)?cross_entropy|nll_loss|max_unpool\dd"
    r"|multi(label)?_margin_loss|multinomial|poisson|repeat_interleave"
)
_BAD_VALUE = re.compile(r"out of (range|bounds)|between 0 and 1|negative|probability|[Ii]nvalid")


class CheckOnCpuFirst(TorchFunctionMode):
    """Runs the functions whose CUDA kernels assert on CPU copies of their arguments, first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # A slice needs no kernel, and is too common to copy a tensor for.
        if _MAY_ASSERT.fullmatch(name) and (not name.endswith("item__") or _indexes(args[1])):
            try:
                func(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in kwargs.items()})
            except Exception as error:  # Any other may be for something that only the CPU lacks.
                if isinstance(error, IndexError) or _BAD_VALUE.search(str(error)):
                    raise
        return func(*args, **kwargs)


def _indexes(key: object) -> bool:
    return any(map(_indexes, key)) if type(key) is tuple else isinstance(key, torch.Tensor | list)


def _on_cpu(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, torch.Generator):
        return torch.Generator("cpu")
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value  # type: ignore[call-overload, call-arg]
