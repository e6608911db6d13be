"""Checks that a backward differentiates the function that ran, be it taped or run again."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch2jax._errors import BridgeError
from torch2jax._objects.captured_use import CapturedUse
from torch2jax._programs.attempt import Attempt
from torch2jax._programs.program import Nodes, Run, Spec, Tensors
from torch2jax._programs.records import FunctionTraits
from torch2jax._torch import torch_private
from torch2jax._torch.tensors import has_memory, unwrap

Summary = tuple[complex | torch.Tensor, ...]  # A result's weighted sum and norm, or its one number.
Versions = list[tuple[torch.Tensor, int]]  # Each with its count of writes at the forward.

_MOST_GRAPHS = 32
# A prime, so that rows of any usual length do not all get the same weights.
_PERIOD = 4093


ADVICE = (
    "so the gradient would be that of another function. Something that it captures has changed "
    "since the forward, or it draws random numbers that no key decides. Pass what changes as an "
    "argument, or change it after the backward. For draws, pass rng=key."
)


def captured_use(traits: FunctionTraits, attempt: Attempt) -> CapturedUse | None:
    """Also in the first run, from which the function's `traits` have yet to learn."""
    watched = attempt.observed.watched
    return traits.captured_use or (watched.use() if watched else None)


class FirstResults:
    """A few numbers for each differentiable result of a forward. Make it outside transforms."""

    __slots__ = ("_circumstances", "_summaries", "_use", "_version")

    def __init__(
        self, run: Run, specs: Sequence[Spec], outputs: Tensors, use: CapturedUse | None
    ) -> None:
        self._use, self._version = use, use and use.version()
        self._circumstances = run.attempt.device.ordinal, run.vmapped, run.rows
        self._summaries = [
            _summary(unwrap(y) if run.vmapped else y, run) if spec.differentiable else ()
            for spec, y in zip(specs, outputs, strict=False)
        ]

    def is_like(self, run: Run) -> bool:
        """Whether that forward ran on the same device, and on the same rows."""
        return self._circumstances == (run.attempt.device.ordinal, run.vmapped, run.rows)

    def verify(self, run: Run, specs: Sequence[Spec], outputs: Tensors, is_exact: bool) -> None:
        if self._use and self._use.version() != self._version:
            raise BridgeError(
                "reads a tensor that was changed in place before its backward had to run it again, "
                f"{ADVICE}"
            )
        # To read the numbers would make the host wait, which forward mode need not do each time.
        if run.attempt.device.reads_are_costly and not (is_exact or run.attempt.plan.first_run):
            return
        for spec, first, output in zip(specs, self._summaries, outputs, strict=False):
            with torch_private.outside_transforms():
                plain = unwrap(output)
                if first and not _agree(*_on_host(first, _summary(plain, run)), plain, is_exact):
                    raise BridgeError(
                        f"gave other values for {spec.name} when its backward had to run it again, "
                        f"{ADVICE}"
                    )


class SavedConstants:
    """Finds the tensors that a graph has saved and that their owner may change before its backward.

    Autograd refuses such a backward. But `torch.func.vjp` saves a wrapper of each captured tensor,
    with a count of writes of its own, and would mix the new values with the old.
    """

    def __init__(self) -> None:
        # To ask every node is slow. So for each graph, by its nodes' classes: where to look.
        self._places: dict[tuple[type, ...], list[tuple[int, str]]] = {}

    def of(self, nodes: Nodes, inputs: Tensors) -> Versions:
        places = self._places.get(outline := tuple(map(type, nodes)))
        if places is None:
            if len(self._places) >= _MOST_GRAPHS:
                self._places.clear()
            with torch_private.outside_transforms():
                places = self._places[outline] = _places_of_constants(nodes, inputs)
        if not places:
            return []
        return [
            (plain := unwrap(tensor), torch_private.version(plain))
            for index, name in places
            for tensor in torch_private.saved_as(nodes[index], name)
        ]


def _places_of_constants(nodes: Nodes, inputs: Tensors) -> list[tuple[int, str]]:
    own = {torch_private.storage_id(unwrap(x)) for x in inputs}

    def is_constant(tensor: torch.Tensor) -> bool:
        plain = unwrap(tensor)
        is_input = has_memory(plain) and torch_private.storage_id(plain) in own
        return not (tensor.requires_grad or is_input or plain.is_inference())

    return [
        (index, name)
        for index, node in enumerate(nodes)
        for name in torch_private.saved_operands(node)
        if any(map(is_constant, torch_private.saved_as(node, name)))
    ]


def are_current(versions: Versions) -> bool:
    return not versions or all(torch_private.version(t) == version for t, version in versions)


def _summary(result: torch.Tensor, run: Run) -> Summary:
    stays_on_device = run.attempt.device.reads_are_costly
    if not (result.is_floating_point() or result.is_complex()) or result.itemsize < 2:
        return ()
    if not result.dim() and not stays_on_device:
        return (result.item(),)
    if not (stays_on_device or run.vmapped) and (count := result.numel()) < _PERIOD:
        weights = _weights(count, torch.float32, run.attempt.device.torch_device)
        if quick := torch_private.dot_and_norm(result, weights):
            return quick
    result, wide = result.detach(), torch.promote_types(result.dtype, torch.float32)
    # Under `torch.vmap`, two runs may put the axis of the rows in different places.
    total = result.sum(dtype=wide) if run.vmapped else _weighted_sum(result.to(wide).reshape(-1))
    found = total, torch.linalg.vector_norm(result, dtype=wide)
    return found if stays_on_device else tuple(number.item() for number in found)


def _weighted_sum(flat: torch.Tensor) -> torch.Tensor:
    """Unlike a plain sum, it changes if numbers change places, as under another dropout mask."""
    rest = flat.numel() % _PERIOD
    if rest == flat.numel():
        return flat.dot(_weights(rest, flat.dtype, flat.device))
    periods = flat[rest:].view(-1, _PERIOD).mv(_weights(_PERIOD, flat.dtype, flat.device))
    return periods.sum() + _weighted_sum(flat[:rest])


@functools.lru_cache(64)
def _weights(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Between 0 and 1, in no order."""
    return torch.arange(1, count + 1, device=device).square().sin().add(1).div(2).to(dtype)


def tolerances(eps: float, is_exact: bool) -> tuple[float, float]:
    """The relative and the absolute difference that rounding explains."""
    # Even the same kernels may add in another order, on other threads or on a GPU.
    return (0.1 * eps**0.5, 10 * eps) if is_exact else (0.05, eps**0.5)


def _on_host(first: Summary, again: Summary) -> tuple[list[complex], list[complex]]:
    """The host waits for each read from a GPU, so the numbers are read together."""
    numbers: list[Any] = [*first, *again]
    if isinstance(numbers[0], torch.Tensor):
        numbers = torch.stack(numbers).tolist()
    return numbers[: len(first)], numbers[len(first) :]


def _agree(
    first: list[complex], again: list[complex], result: torch.Tensor, is_exact: bool
) -> bool:
    relative, floor = tolerances(torch.finfo(result.dtype).eps, is_exact)
    scale = max(abs(first[-1]), abs(again[-1]))
    allowed = [(relative * scale + floor) * math.sqrt(result.numel()), relative * scale + floor]
    return not any(abs(a - b) > most for a, b, most in zip(first, again, allowed, strict=False))
