"""torch's CUDA side on the simulated machine: `torch.cuda`, kernels, allocator and generators.

Tensors stay CPU tensors. One counts as on the GPU if a kernel made it, or XLA lent it.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import re
import threading
import weakref
import zlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rehearsal.machine import Deadlock, Event, Hardware, Memory, Stream
from torch2jax._torch import torch_private

aten = torch.ops.aten

GPUS = 4
_CPU_GENERATOR = threading.RLock()
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ASSERTS = re.compile(r"out of (range|bounds)|between 0 and 1|probability tensor")


class Philox(Hardware):
    """A GPU's generator, as in `CUDAGeneratorImpl.cpp`: a seed, an offset, and a flag for cuDNN."""

    def __init__(self, ordinal):
        self._cpu_states = {}
        self.manual_seed(ordinal)

    def manual_seed(self, seed):
        return self.set_state((seed, 0))

    def get_state(self):
        return self._seed, self._offset

    def set_state(self, state):
        (self._seed, self._offset), self.resets_rnn_state = state, True
        return self

    def get_offset(self):
        return self._offset

    def set_offset(self, offset):
        return self.set_state((self._seed, offset))

    def run(self, operator, *args, **kwargs):
        """Torch's CPU kernel, with draws that depend on the seed and the offset alone.

        An offset names a state of the CPU's generator, so that a seed gives the draws that plain
        torch makes from it, as on a GPU that is also the default device.
        """
        with _CPU_GENERATOR, _show_inner_draws(_is_composite(operator)):
            cpu, (seed, offset) = torch.default_generator, self.get_state()
            before = cpu.get_state()
            fresh = cpu.manual_seed((seed + offset) % 2**64).get_state()
            start = cpu.set_state(self._cpu_states.get((seed, offset), fresh)).get_state()
            try:
                return operator(*args, **kwargs)
            finally:
                if not torch.equal(end := cpu.get_state(), start):
                    self._offset = 4 * zlib.crc32(bytes(end.numpy()))
                    self._cpu_states[seed, self._offset] = end
                cpu.set_state(before)


def _is_composite(operator):
    return not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def _show_inner_draws(show):
    """A dispatch mode would hide from the bridge that `randn` calls `normal_`."""
    key = torch._C._parse_dispatch_key(torch_private.DrawKernels.key_name)
    return torch._C._SetExcludeDispatchKeyGuard(key, not show)


class _Thread(threading.local):
    device = 0
    lent = None  # In a call, XLA's memory by address.

    def __init__(self):
        self.streams = {}


class TorchCuda(Hardware):
    """Stands in for the module `torch.cuda`."""

    Stream = Stream

    def __init__(self, machine):
        self.machine, self.thread = machine, _Thread()
        self.default_generators = [Philox(n) for n in range(GPUS)]
        self._defaults = [Stream(machine, n, "the default stream") for n in range(GPUS)]
        self.external = {}
        self.failed_asserts = []
        self._memory = weakref.WeakKeyDictionary()  # By storage: its `Memory`, or XLA's address.
        self._pinned = weakref.WeakSet()

    def init(self):
        pass

    def device_count(self):
        return GPUS

    def current_device(self):
        return self.thread.device

    def set_device(self, ordinal):
        self.thread.device = ordinal

    def default_stream(self, ordinal):
        return self._defaults[ordinal]

    def current_stream(self, ordinal=None):
        ordinal = self.thread.device if ordinal is None else ordinal
        return self.thread.streams.get(ordinal, self._defaults[ordinal])

    def set_stream(self, stream):
        self.thread.device, self.thread.streams[stream.ordinal] = stream.ordinal, stream

    def ExternalStream(self, handle, ordinal):
        assert self.external[handle].ordinal == ordinal
        return self.external[handle]

    def synchronize(self, ordinal):
        self.machine.synchronize(ordinal)

    def mem_get_info(self, ordinal):
        return 2**32, 2**34

    def memory_reserved(self, ordinal):
        return 0

    def manual_seed_all(self, seed):
        for generator in self.default_generators:
            generator.manual_seed(seed)

    # The rest is no part of `torch.cuda`.

    def past_event(self):
        return Event(self.machine, {})

    @property
    def generator(self):
        return self.default_generators[self.thread.device]

    @contextlib.contextmanager
    def on_new_stream(self):
        """The user's own torch code, outside any call, under `torch.cuda.stream`."""
        before = self.current_stream()
        self.set_stream(stream := Stream(self.machine, 0, "the user's stream"))
        try:
            with Kernels(self):
                yield stream
        finally:
            self.set_stream(before)

    def memory_of(self, tensor):
        """None for a tensor on the host."""
        storage = _storage(tensor)
        found = None if storage is None else self._memory.get(storage)
        if not isinstance(found, int):
            return found
        if found != _address(storage):  # The bridge has moved it to memory of torch's.
            return self.allocate(tensor)
        return (self.thread.lent or {}).get(found) or Memory("XLA's buffer", is_freed=True)

    def borrow(self, tensor):
        if tensor.numel():
            self._memory[_storage(tensor)] = tensor.data_ptr()
        return tensor

    def share(self, tensor):
        """Memory that JAX owns and frees, as DLPack gives it outside any call."""
        return self._memory.setdefault(_storage(tensor), Memory("an array"))

    def allocate(self, tensor):
        """The caching allocator hands freed memory to the next kernel of the stream that got it."""
        memory, storage = Memory("a tensor"), _storage(tensor)
        if storage is not None:
            self._memory[storage] = memory
            reuse = self.current_stream().launch
            weakref.finalize(
                storage, reuse, "the allocator's next user", (), [memory]
            ).atexit = False
        return memory

    def empty(self, *size, pin_memory=False, **options):
        tensor = torch.empty(*size, **options)
        if pin_memory:
            self._pinned.add(_storage(tensor))
        return tensor

    def read_on_host(self, tensor):
        """Pinned memory is read as it is. Any other is first copied on the current stream."""
        memory = self.memory_of(tensor)
        if memory is None:
            return
        if _storage(tensor) in self._pinned:
            is_right = self.machine.done.covers(memory.writer)
            self.machine.races += [] if is_right else ["the host reads a copy before it arrives"]
        else:
            is_right = self.current_stream().launch("a copy to the host", [memory])
            self.current_stream().synchronize()
        if not is_right:
            poison(tensor)


def _storage(tensor):
    with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(tensor)
        has_memory = tensor.layout == torch.strided and torch._C._has_storage(tensor)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        return tensor.untyped_storage() if has_memory and is_plain else None


def _address(storage):
    """`data_ptr()` is refused for memory that the bridge has made read-only."""
    with torch._C._DisableTorchDispatch(), torch_private.plain_tensors():
        return torch_private.address(torch.empty(0, dtype=torch.uint8).set_(storage))


def poison(tensor):
    """All bits set is NaN in every floating type."""
    storage = _storage(tensor)
    ctypes.memset(_address(storage), 1 if tensor.dtype == torch.bool else 255, storage.nbytes())


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Kernels(TorchDispatchMode):
    """Launches each operator on the thread's current stream."""

    supports_higher_order_operators = True

    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    @classmethod
    def ignore_compile_internals(cls):
        """Or `torch.compile` would leave all code uncompiled under this mode."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_kernel = isinstance(operator, torch._ops.OpOverload) and not operator.is_view
        if not (is_kernel or operator is aten.lift_fresh.default):
            return operator(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._launch(operator, args, kwargs)

    def _launch(self, operator, args, kwargs):
        cuda, stream, given = self._cuda, self._cuda.current_stream(), _tensors((args, kwargs))
        reads = [memory for tensor in given if (memory := cuda.memory_of(tensor))]
        is_upload = self._is_upload(operator, given, kwargs)
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        if given and not (reads or is_upload or draws):
            return operator(*args, **kwargs)
        try:
            run = functools.partial(cuda.generator.run, operator) if draws else operator
            result = run(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if _ASSERTS.search(str(error)):
                cuda.failed_asserts.append(str(operator))
            raise
        schema = operator._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False), **kwargs)
        written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        made = [tensor for tensor in _tensors((written, result)) if _storage(tensor) is not None]
        writes = [cuda.memory_of(tensor) or cuda.allocate(tensor) for tensor in made]
        if not stream.launch(operator, reads, writes):
            for tensor in made:
                poison(tensor)
        # An index of integers has a known shape, but a mask has not.
        by_integers = operator is aten.index.Tensor and all(
            index.dtype != torch.bool for index in given[1:]
        )
        if is_upload or (_WAITS.intersection(operator.tags) and not by_integers):
            stream.synchronize()
        return result

    def _is_upload(self, operator, given, kwargs):
        """`torch.tensor`, `.to` or `.copy_` from memory of the host's, which makes it wait."""
        on_gpu = [self._cuda.memory_of(tensor) is not None for tensor in given]
        if operator is aten.copy_.default:
            return on_gpu == [True, False] and given[1].numel() > 0
        moves = operator is aten._to_copy.default and "device" in kwargs
        return (moves or operator is aten.lift_fresh.default) and on_gpu == [False]


class Engine:
    """Autograd runs a GPU's backward on a thread of its own, unless multithreading is off."""

    def __init__(self, cuda, real):
        self._cuda, self._real = cuda, real
        self.thread = concurrent.futures.ThreadPoolExecutor(1)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def run_backward(self, *args, **kwargs):
        if self._cuda.thread.lent is None or not torch.autograd.is_multithreading_enabled():
            return self._real.run_backward(*args, **kwargs)
        future = self.thread.submit(self._real.run_backward, *args, **kwargs)
        if concurrent.futures.wait([future], timeout=1).not_done:
            raise Deadlock("waits for autograd's thread, which does not come back")
        return future.result()
