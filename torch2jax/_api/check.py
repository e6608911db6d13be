"""`check`: compares a wrapped function with plain torch, and says which routes it took."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from torch2jax._api.comparison import Comparison, outcome_of
from torch2jax._api.wrapper import Wrapper
from torch2jax._errors import ImpureFunction
from torch2jax._tracing.signature import build


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check` found. Print it; it is true if every comparison passed."""

    ok: bool
    _text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def check(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compare a wrapped function with plain torch on these arguments.

    Compares the value, the gradient, forward mode, Hessian products, and these under `vmap`, with
    `torch.autograd` on one row at a time. It also looks whether the inputs are unchanged. A
    difference or an error is reported, not raised. Many functions have no second derivative, so
    there, and for batched derivatives, an error counts as skipped.

    Args:
        f: What `torch2jax` returned, or the `apply` of `wrap_module`.
        *args: Concrete arguments for `f`.
        **kwargs: Its keyword arguments, `rng=` included.

    Returns:
        A report to print, which also says how each transformation ran and why. It is
            true, as is its `ok`, if every comparison passed.

    Example:
        ```python
        import jax.numpy as jnp, torch
        from torch2jax import check, torch2jax

        report = check(torch2jax(torch.logsumexp), jnp.ones((2, 3)), dim=1)
        print(report)
        assert report.ok
        ```
    """
    if not isinstance(f, Wrapper):
        raise TypeError("check takes the function that torch2jax or wrap_module returned.")
    if f._options.stateful:
        raise ValueError("check calls a function many times, so it cannot take a stateful one.")
    call = f._flatten(*args, **kwargs)
    if f._examples.subclasses:
        call = f._examples.with_classes(call)
    if any(isinstance(operand, jax.core.Tracer) for operand in call.operands):
        raise RuntimeError("check needs concrete arguments. Call it outside jit, grad and vmap.")
    # A signature of its own, so that the report does not depend on what earlier calls have taught.
    seen = f._observer.observe(call.mutable)
    try:
        signature, _ = build(f._observer, f._options, f._examples, call, seen)
    except ImpureFunction as error:
        return Report(False, f"FAILED: {error}")
    signature.function.source = None  # Nor does it use up the function's one warning.
    comparison = Comparison(signature.function, signature.executables, call)
    steps = {
        "value": comparison.value,
        "gradient": comparison.gradient,
        "forward mode": comparison.forward_mode,
        "vmap": comparison.vmap,
        "second order": comparison.second_order,
        "grad(vmap)": comparison.grad_of_vmap,
        "vmap(jacrev)": comparison.vmap_of_jacrev,
        "vmap(hvp)": comparison.vmap_of_products,
        "inputs": comparison.inputs,
    }
    ok, lines = True, [f"{signature.function.name} against plain torch"]
    for label, step in steps.items():
        passed, remark = outcome_of(step, on_error=False)
        ok &= passed is not False
        verdict = {True: "ok", False: "FAILED", None: "skipped"}[passed]
        lines.append(f"  {label:<13}{verdict:<8}{remark}")
    return Report(ok, "\n".join(lines))
