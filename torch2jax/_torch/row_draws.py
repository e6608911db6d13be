"""Random draws inside `torch.vmap`, where each row gets the draw that a call of its own would.

`torch.vmap` fills a batch from one generator. So its own rules stay switched off
(`randomness="error"`), and a kernel above them makes each draw on plain tensors. `philox` serves
the common CPU draws for all rows at once. Any other random operator runs once for each row, with
that row's generator. All other operators are batched as usual.

What torch's own kernel draws also depends on the strides of its tensors, and vmap does not keep
those: many batching rules return a contiguous result where the operator would not. So the strides
are noted in a run without vmap, and the rows are laid out by that note.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from torch2jax._errors import BridgeError, StrategyCannotWork
from torch2jax._torch import philox, randomness, seeding, torch_private
from torch2jax._torch.devices import Device
from torch2jax._torch.randomness import DrawLayouts
from torch2jax._torch.seeding import Stream
from torch2jax._torch.tensors import carries_grad, unwrap
from torch2jax._torch.torch_private import RandomCall

T = TypeVar("T")

_FILLS = "bernoulli|cauchy|exponential|geometric|log_normal|normal|random|uniform"
_WRITES_A_DRAW = re.compile(f"(kaiming_)?({_FILLS})_|.*(dropout|rrelu).*")
_IN_PLACE = re.compile("[a-z].*_|__setitem__|__i(add|sub|mul|div|truediv)__")
# These fill a tensor of their own making, which has rows only if their first argument has.
_DRAWS_INSIDE = re.compile("gumbel_softmax|scaled_dot_product_attention|multi_head_attention_.*")


class RowDraws:
    """The draws of one call of the user's function under `torch.vmap`."""

    def __init__(
        self,
        device: Device,
        key: torch.Tensor | None,
        markers: Sequence[torch.Tensor],
        layouts: DrawLayouts,
        higher_order: bool,
    ) -> None:
        """Without a `key`, rows differ wherever one of the `markers` is batched."""
        self._draws, self._device = randomness.current(), device
        self._key, self._markers, self._layouts = key, markers, layouts
        self._higher_order = higher_order
        self._depth = torch_private.transform_depth()
        self._position = 0
        self._sets_global_state = False
        self._failure: Exception | None = None
        self._stream: Stream | None = None
        # Fused operators take no generator, so for the device a row has only a state.
        self._device_states: list[torch.Tensor] = []
        # Which of the stream's rows a row uses. It is batched only at the levels where they differ,
        # so a shared key draws once.
        self._numbers: torch.Tensor | None = None

    def run(self, function: Callable[[], T]) -> T:
        draws = self._draws
        draws.rows, draws.interceptor = self, self.draw
        try:
            with _GiveRowsToFills(self):
                result = function()
        finally:
            draws.rows = draws.interceptor = None
        if self._sets_global_state and self._position:
            self.refuse("both sets torch's generator and draws from it, and has no rng=")
        if self._failure:  # The function may have caught it.
            raise self._failure
        return result

    def refuse(self, reason: str, kind: type[Exception] = StrategyCannotWork) -> NoReturn:
        self._failure = kind(reason)
        raise self._failure

    # Tensors with rows.

    def _row_numbers(self) -> torch.Tensor:
        if self._numbers is None:
            self._numbers = _marker(*self._markers) if self._key is None else _marker(self._key)
            count = self._count_off()
            if self._key is not None:
                words = self._copy(self._key)[1]
                with torch_private.plain_draws():
                    is_far = self._device.generator is not None
                    flat = self._device.read(words.flatten()) if is_far else words.numpy()
                seeds = seeding.seed_of(np.array(flat).astype(np.uint64).reshape(count, -1).T)
                self._stream = Stream(seeds)
                if is_far:
                    self._device_states = list(map(self._state_on_device, seeds.tolist()))
        return self._numbers

    def _count_off(self) -> int:
        assert self._numbers is not None
        with torch_private.plain_draws():
            numbers = unwrap(self._numbers)
            numbers.copy_(torch.arange(numbers.numel(), device="cpu").view_as(numbers))
        return numbers.numel()

    def _state_on_device(self, seed: int) -> torch.Tensor:
        own = self._device.generator
        assert own is not None
        return self._draws.on_device(lambda: own.manual_seed(seed).get_state())

    def _split_by(self, tensors: Sequence[torch.Tensor]) -> None:
        """How far a draw moves a generator can depend on values, so rows that shared one part."""
        old = self._row_numbers()
        if tensors and unwrap(new := _marker(old, *tensors)).dim() > unwrap(old).dim():
            self._numbers = new.copy_(old)
            if self._stream is not None:
                with torch_private.plain_draws():
                    parents = unwrap(new).flatten().tolist()
                self._stream = self._stream.select(parents)
                if self._device_states:
                    self._device_states = [self._device_states[parent] for parent in parents]
            self._count_off()

    def _blank(
        self, like: torch.Tensor, strides: Sequence[int] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """An empty tensor with rows, and its memory as a plain tensor with the rows in front."""
        numbers, shape = self._row_numbers(), like.shape
        if strides is None:
            blank = numbers.new_empty(shape, dtype=like.dtype, device=like.device)
        else:
            blank = numbers.new_empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        with torch_private.plain_draws():
            return blank, unwrap(blank).view(unwrap(numbers).numel(), *shape)

    def _copy(
        self, tensor: torch.Tensor, strides: Sequence[int] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        blank, rows = self._blank(tensor, strides)
        return blank.copy_(tensor.detach()), rows

    def _stacked(self, results: Sequence[torch.Tensor]) -> torch.Tensor:
        blank, rows = self._blank(results[0])
        with torch_private.plain_draws():
            torch.stack(list(results), out=rows)
        return blank

    def with_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy of it that is batched wherever the rows' draws differ."""
        return _batched_like(tensor, self._row_numbers())

    # Operators.

    def draw(self, call: RandomCall) -> object:
        # The layouts and the row numbers hold only among the transforms that the bridge applied.
        if torch_private.transform_depth() != self._depth:
            self.refuse(f"draws with {call.name} inside an operator or a transform of its own")
        self._draws.note_draw(call.arguments.get("generator"))  # It may refuse that one.
        if call.name in ("rrelu", "rrelu_"):
            call = _with_noise(call)
        if call.composite:
            return self._make_and_fill(call)
        given = call.arguments
        source = next(iter(given.values()))
        if call.name == "native_dropout":
            mask = self._dropout_mask(call)
            return source * mask * (1 / (1 - given["p"]) if given["p"] < 1 else 0.0), mask
        values = self._draw_by_counter(call)
        if values is not None:
            return source.copy_(values) if call.written else values
        results, written = self._each_row(call)
        if call.name.startswith("rrelu") and "out" not in given:
            noise = written["noise"]
            return source.mul_(noise) if "self" in written else source * noise
        for name, values in written.items():
            given[name].copy_(values)
        if written:
            return given[call.written[0]]
        result = self._stacked(results)
        if call.name == "_standard_gamma" and carries_grad(source):
            if self._higher_order:  # The line below has the right value and first derivative only.
                self.refuse("takes a higher derivative through a draw from a gamma distribution")
            slope = torch_private.gamma_slope(source.detach(), result)
            return result + (source - source.detach()) * slope
        return result

    def _draw_by_counter(self, call: RandomCall) -> torch.Tensor | None:
        """What the operator would write or return, if `philox` serves it."""
        tensors = list(_tensors(call).values())
        if self._key is None or not self._draws.is_on_cpu(tensors[0]):
            return None
        self._split_by(tensors[len(call.written) :])
        assert self._stream is not None
        values = philox.draw(call, self._stream, lambda tensor: self._copy(tensor)[1])
        if values is None:
            return None
        dtype, numbers = philox.result_dtype(call), self._row_numbers()
        result = numbers.new_empty(values.shape[1:], dtype=dtype)
        with torch_private.plain_draws():
            unwrap(result).view(values.shape).copy_(values)
        return result

    def _dropout_mask(self, call: RandomCall) -> torch.Tensor:
        source = call.arguments["input"]
        if not self._draws.is_on_cpu(source):
            return self._stacked([mask for _, mask in self._each_row(call)[0]])
        # The CPU's kernel takes no generator, and leaves the draw to this operator.
        mask = torch.empty_like(source, dtype=torch.bool)
        arguments = {"self": mask, "p": 1 - call.arguments["p"]}
        return self._fill(RandomCall("bernoulli_", arguments, ("self",), torch.bernoulli))

    def _fill(self, call: RandomCall) -> torch.Tensor:
        values = self._draw_by_counter(call)
        return self._each_row(call)[1][call.written[0]] if values is None else values

    def _make_and_fill(self, call: RandomCall) -> torch.Tensor:
        name, options = randomness.FILLED_BY[call.name], dict(call.arguments)
        if name == "random_":
            options.setdefault("low", 0)
        if call.name in ("randint", "randperm"):
            options.setdefault("dtype", torch.int64)
        if call.name == "bernoulli":
            options.setdefault("p", options["self"])
        order = ("low", "high", "mean", "std", "p", "n")
        given = {each: options.pop(each) for each in order if each in options}
        given["generator"] = options.pop("generator", None)
        if "self" in options:
            like = torch.empty_like(options.pop("self"), **options)
        else:
            like = torch.empty(options.pop("size") if "size" in options else given["n"], **options)
        target = "out" if name == "randperm" else "self"
        fill = RandomCall(name, {target: like, **given}, (target,), torch.randperm)
        return _batched_like(self._fill(fill), like)

    def _each_row(self, call: RandomCall) -> tuple[list[Any], dict[str, torch.Tensor]]:
        """The operator's result for each row, and the new values of the tensors that it writes."""
        given, tensors = call.arguments, _tensors(call)
        strides = self._layouts.get(_place(self._position, call), {})
        self._position += 1
        if not strides and self._key is not None:
            reason = f"draws with {call.name} where a call of one row does not"
            self.refuse(reason, BridgeError)  # No proof: the loop that follows notes the layouts.
        is_fill = call.name.endswith("_") and "noise" not in given
        unread = ("out", "noise", "input", "self" if is_fill else "")
        self._split_by([tensor for name, tensor in tensors.items() if name not in unread])
        buffers = {
            name: (self._blank if name in unread else self._copy)(tensor, strides.get(name))
            for name, tensor in tensors.items()
        }
        function = call.function
        if is_fill:  # A method takes a third of the time of an operator with named arguments.
            function = functools.partial(_call_method, getattr(torch.Tensor, call.name))
        with torch_private.plain_draws():
            columns = zip(*(rows.unbind() for _, rows in buffers.values()), strict=True)
            rows = [given | dict(zip(buffers, row, strict=True)) for row in columns]
            if self._draws.is_on_cpu(next(iter(tensors.values()))):
                results = self._on_cpu(function, rows)
            else:
                results = self._draws.on_device(lambda: self._on_device(function, rows))
        return results, {name: buffers[name][0] for name in call.written}

    def _on_cpu(self, function: Callable[..., T], rows: list[dict[str, object]]) -> list[T]:
        if self._stream is not None:
            for row, generator in zip(rows, self._stream.next_generators(), strict=True):
                row["generator"] = generator
        with randomness.unwatched():
            return [function(**row) for row in rows]

    def _on_device(self, function: Callable[..., T], rows: list[dict[str, object]]) -> list[T]:
        own, results = self._device.generator, []
        if own is None or not self._device_states:
            return [function(**row) for row in rows]
        for index, row in enumerate(rows):
            own.set_state(self._device_states[index])
            row.pop("generator", None)
            results.append(function(**row))
            self._device_states[index] = own.get_state()
        return results

    # What `torch.manual_seed`, `fork_rng` and `checkpoint` call.

    def generator_method(self, name: str) -> Callable[..., object]:
        if self._key is None:
            self._sets_global_state |= name not in ("get_state", "initial_seed")
            return getattr(torch.default_generator, name)
        return functools.partial(self._call_generators, name)

    def _call_generators(self, name: str, *args: Any) -> object:
        self._split_by(args if name == "set_state" else ())
        stream = self._stream
        assert stream is not None
        if name == "get_state":
            return self._stacked(stream.get_states())
        if name == "set_state":
            states = self._copy(args[0])[1]
            with torch_private.plain_draws():
                stream.set_states([state.clone() for state in states])
            return None
        if name != "manual_seed" and (name == "seed" or len(set(stream.seeds)) > 1):
            self.refuse(f"asks for the generator's {name}, which differs from row to row")
        return getattr(stream, name)(*args)


def _with_noise(call: RandomCall) -> RandomCall:
    """What `rrelu` calls, and vmap would refuse before it got there."""
    name, source = call.name.replace("rrelu", "rrelu_with_noise"), call.arguments["self"]
    noise = torch.empty_like(source, memory_format=torch.contiguous_format)
    arguments = {"self": source, "noise": noise} | call.arguments
    return RandomCall(name, arguments, (*call.written, "noise"), getattr(torch.ops.aten, name))


def _call_method(method: Callable[..., T], /, generator: object = None, **arguments: object) -> T:
    return method(*arguments.values(), generator=generator)


def _marker(*tensors: torch.Tensor) -> torch.Tensor:
    """A new integer that is batched at every level where one of the tensors is."""
    zeros = [tensor.new_zeros((), dtype=torch.int64, device="cpu") for tensor in tensors]
    return functools.reduce(torch.add, zeros).new_empty(())


def _levels(tensor: torch.Tensor) -> int:
    return unwrap(tensor).dim() - tensor.dim()


def _batched_like(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if not _levels(other) or _levels(_marker(tensor, other)) == _levels(tensor):
        return tensor
    return tensor * other.new_ones((), dtype=tensor.dtype, device=tensor.device)


def _tensors(call: RandomCall) -> dict[str, torch.Tensor]:
    return {name: x for name, x in call.arguments.items() if isinstance(x, torch.Tensor)}


def _place(position: int, call: RandomCall) -> tuple[object, ...]:
    return position, call.name, *(x.shape for x in _tensors(call).values() if not x.is_nested)


class _GiveRowsToFills(torch.overrides.TorchFunctionMode):
    """Lets `torch.empty(3).normal_()` work, as `torch.distributions` writes it, and `h += noise`.

    A tensor without rows cannot take a draw for each. If the function has just made it, and nothing
    else uses its memory, it is exchanged for one with rows, under the same Python object.
    """

    def __init__(self, rows: RowDraws) -> None:
        super().__init__()
        self._rows = rows
        self._new: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        writes, draws_inside, in_place = _kind(name)
        if in_place and args:
            for other in (*args[1:], *kwargs.values()):
                if isinstance(other, torch.Tensor):
                    self._exchange(args[0], functools.partial(_batched_like, other=other))
        if writes and (name.endswith("_") or kwargs.get("inplace")) and kwargs.get("training", 1):
            self._exchange(args[0] if args else kwargs.get("tensor"), self._rows.with_rows)
        elif draws_inside and args:
            first = self._rows.with_rows(args[0])
            args = [first if argument is args[0] else argument for argument in args]
        result = func(*args, **kwargs)
        if name != "__get__" and id(result) not in map(id, (*args, *kwargs.values())):
            self._new.add(id(result))
        return result

    def _exchange(self, tensor: object, with_rows: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not isinstance(tensor, torch.Tensor) or id(tensor) not in self._new:
            return
        batched = with_rows(tensor)
        # The two holders are the tensor, and the storage object that counts them.
        if batched is not tensor and torch_private.storage_holders(unwrap(tensor)) <= 2:
            torch.utils.swap_tensors(tensor, batched)


@functools.cache
def _kind(name: str) -> list[bool]:
    return [bool(kind.fullmatch(name)) for kind in (_WRITES_A_DRAW, _DRAWS_INSIDE, _IN_PLACE)]


def noting_layouts(function: Callable[[], T], layouts: DrawLayouts) -> T:
    """Call the user's function without vmap, and add the strides of its draws to `layouts`."""
    draws, positions = randomness.current(), itertools.count()

    def note(call: RandomCall) -> object:
        is_dropout = call.name == "native_dropout"
        # On the CPU, `native_dropout` leaves its draw to `bernoulli_`, which comes here next.
        if call.composite or (is_dropout and draws.is_on_cpu(call.arguments["input"])):
            return NotImplemented
        with torch_private.plain_draws():
            # An expanded tensor cannot be filled. `empty_like` keeps the order of its axes.
            layouts[_place(next(positions), call)] = {
                name: (x if name in call.written else torch.empty_like(unwrap(x))).stride()
                for name, x in _tensors(call).items()
                if x.layout == torch.strided and not x.is_nested
            }
        # Under vmap a draw inside a device's `native_dropout` takes no position. So the operator
        # runs here, where `note` is not told of inner draws either.
        return call.function(**call.arguments) if is_dropout else NotImplemented

    draws.interceptor = note
    try:
        return function()
    finally:
        draws.interceptor = None
