"""Lets plain torch draw what a wrapped function draws from a key.

A key's draws on the CPU come from Philox, which torch lacks there. So this is a second
implementation of them, on NumPy's Philox, that shares no code with the bridge. It takes over
torch's random operators while the default generator holds a state that was recorded under a key.
"""

import functools
import hashlib
import math

import numpy as np
import torch

from torch2jax import torch2jax

aten = torch.ops.aten
# Where a recorded state has the seed, the mark of a key, and the number of draws so far.
SEED, MARK, COUNT = 0, slice(3, 5), 5


def seeder(key):
    """A function that puts torch's generators in the state in which a call with `key` begins."""
    starts = []

    def note():
        starts.append((torch.initial_seed(), torch.get_rng_state()))
        return torch.ones(())

    torch2jax(note)(rng=key).block_until_ready()

    def seed():
        torch.manual_seed(starts[-1][0])  # For a GPU's generator.
        go_on_from(starts[-1][1])

    return seed


def go_on_from(state):
    """`torch.set_rng_state`, for a state that a wrapped function got from `get_rng_state`."""
    _take_over_operators()
    torch.set_rng_state(state)


class Draw:
    """One draw of a key."""

    def __init__(self, seed, count):
        self.seed, self.count = seed, count

    def words(self, count, kind):
        # NumPy adds one to its counter before it makes a block.
        bits = np.random.Philox(key=self.seed, counter=((self.count << 64) - 1) % 2**256)
        return bits.random_raw(count).view(kind)[:count]

    def unit(self, count, dtype):
        if dtype == torch.float64:
            return (self.words(count, np.uint64) >> 11) / 2.0**53
        return (self.words(count, np.uint32) >> 8) / 2.0**24

    def open_unit(self, count, dtype):
        if dtype == torch.float64:
            return ((self.words(count, np.uint64) >> 1) + 0.5) / 2.0**63
        unit = (self.words(count, np.uint32).astype(np.float32) + 0.5) / 2.0**32
        return unit.clip(max=1 - 2.0**-24).astype(np.float64)

    def uniform_(self, x, low=0.0, high=1.0):
        unit = self.unit(x.numel(), x.dtype)
        if x.itemsize < 4:
            step = torch.finfo(x.dtype).eps / 2
            return unit // step * step if (low, high) == (0, 1) else None
        return low + (high - low) * unit

    def normal_(self, x, mean=0.0, std=1.0):
        even = x.numel() + x.numel() % 2
        radii = np.sqrt(-2 * np.log(self.open_unit(even, x.dtype)[::2]))
        points = radii * np.exp(2j * math.pi * self.unit(even, x.dtype)[1::2])
        return mean + std * points.view(np.float64)[: x.numel()]

    def exponential_(self, x, rate=1.0):
        return -np.log(self.open_unit(x.numel(), x.dtype)) / rate

    def bernoulli_(self, x, p=0.5):
        if isinstance(p, torch.Tensor):
            return self.unit(x.numel(), p.dtype) < np.ravel(p.expand(x.shape).tolist())
        return self.words(x.numel(), np.uint32) / 2.0**32 < round(p * 2**32) / 2**32

    def random_(self, x, *bounds):
        if not bounds or bounds[-1] is None:
            return None
        low, high = (0, *bounds)[-2:]
        words = self.words(x.numel(), np.uint64).tolist()
        return np.array([low + ((high - low) * word >> 64) for word in words], np.int64)

    def normal(self, mean, std=1.0):
        like = mean + std
        noise = torch.from_numpy(self.normal_(like)).view(like.shape)
        return (mean + std * noise).to(like.dtype).contiguous()

    def multinomial(self, weights, count, replacement=False):
        table = np.array(weights.tolist(), ndmin=2)
        if replacement or count == 1:
            points = self.unit(len(table) * count, torch.float64).reshape(-1, count)
            sums = table.cumsum(1)
            found = (sums[:, None] <= (points * sums[:, -1:])[..., None]).sum(2)
        else:
            waits = -np.log(self.open_unit(table.size, torch.float64)).reshape(table.shape)
            found = np.argsort(-table / waits, 1)[:, :count]
        return torch.from_numpy(found.copy()).view(*weights.shape[:-1], count)

    def generator(self):
        """For the operators that keep torch's own kernel."""
        seed = 0
        for word in (self.seed, self.count + 1):
            seed = (seed + word + 0x9E3779B97F4A7C15) % 2**64
            for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
                seed = (seed ^ seed >> shift) * factor % 2**64
        state = torch.Generator().manual_seed(0).get_state()
        factors = np.frombuffer(hashlib.shake_128(b"torch2jax").digest(8 * 624), "<u8") | 1
        state.numpy().view(np.uint64)[3 : 3 + 624] = factors * np.uint64(seed) >> 32
        return torch.Generator().set_state(state)


def _next_draw():
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        state = torch.default_generator.get_state()
        words = state.numpy().view(np.uint64)
    if words[MARK].astype(">u4").tobytes() != b"torch2ja":
        return None
    words[COUNT] += 1
    torch.default_generator.set_state(state)
    return Draw(int(words[SEED]), int(words[COUNT]) - 1)


def _kernel(operator, keys, *args, **kwargs):
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    keys = keys.remove(torch.DispatchKey.BackendSelect)
    is_default = given.pop("generator", None) is None and not keys.has(torch.DispatchKey.Meta)
    draw = _next_draw() if is_default and given.get("training", "training" not in names) else None
    if draw is None:
        return operator.redispatch(keys, *args, **kwargs)
    name, first = operator.overloadpacket.__name__, next(iter(given.values()))
    if hasattr(draw, name) and "out" not in given and not torch.as_tensor(first).is_complex():
        values = getattr(draw, name)(*given.values())
        if isinstance(values, np.ndarray):
            return first.copy_(torch.from_numpy(values).view(first.shape))
        if values is not None:
            return values
    if operator is aten.randint.low_out:
        operator = aten.randint.low_generator_out
    return operator.redispatch(keys, **given, generator=draw.generator())


@functools.cache
def _take_over_operators():
    """Every call passes `BackendSelect`. A dispatch mode would change how other operators run."""
    library, operators = torch.library.Library("aten", "IMPL"), [aten.randint.low_out]
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        name, _, overload = qualified.partition(".")
        if name.startswith("aten::") and "Generator" in str(torch._C._get_schema(name, overload)):
            operators.append(getattr(getattr(aten, name[6:]), overload or "default"))
    for operator in operators:
        kernel = functools.partial(_kernel, operator)
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library
