"""Watches the user's code for what `torch.vmap` and `torch.func.vjp` get wrong without an error."""

import re
import sys
from typing import Any

import torch

from torch2jax._errors import StrategyCannotWork
from torch2jax._torch import tensors

_QUESTIONS = (torch.Tensor.requires_grad, torch.Tensor.grad_fn)
# These choose their gradients by the answer, and the guard is off while they run.
_ASK_UNSEEN = ("linear_cross_entropy", "lobpcg")
# What torch says when a transform is the only reason for an error.
_TRANSFORMS_FAULT = re.compile(
    r"functorch transform|torch\.func|vmap|[Bb]atching rule|Cannot access (data pointer|storage)"
)


def is_transforms_fault(error: BaseException) -> bool:
    """Whether the error shows by itself that the transform cannot run this code."""
    return isinstance(error, StrategyCannotWork) or (
        isinstance(error, RuntimeError) and bool(_TRANSFORMS_FAULT.search(str(error)))
    )


class TransformGuard(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.takes_gradients = False
        self._errors: list[Exception] = []

    def raise_caught_error(self, any_kind: bool) -> None:
        """Raise an operator's error that the user's code caught, if plain torch might not have.

        Under vmap that is `any_kind`: one bad row would send all rows down the `except` branch.
        """
        caught = [error for error in self._errors if any_kind or is_transforms_fault(error)]
        self._errors.clear()
        if caught:
            raise caught.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.takes_gradients |= func is torch.autograd.grad
        kwargs = kwargs or {}
        try:
            if getattr(func, "__name__", "") in _ASK_UNSEEN and kwargs.get("options", True):
                _refuse_untrue_answer(*args, *kwargs.values())
            result = func(*args, **kwargs)
            if getattr(func, "__self__", None) in _QUESTIONS and not result:
                asker = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
                if asker not in ("torch", "torch2jax"):
                    _refuse_untrue_answer(args[0])
        except (RuntimeError, IndexError, ValueError) as error:
            self._errors.append(error)
            raise
        return result


def _refuse_untrue_answer(*values: object) -> None:
    """A transform hides the derivatives that enclose it, so `requires_grad` can be a false no."""
    asked = [value for value in values if isinstance(value, torch.Tensor)]
    if any(tensors.carries_grad(tensor) and not tensor.requires_grad for tensor in asked):
        raise StrategyCannotWork("asks whether a tensor requires grad, which the transform hides")
