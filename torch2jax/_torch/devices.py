"""The device of a call, as an object. No other code asks whether it is on CUDA."""

import collections
import contextlib
import functools
import os
import pathlib
import threading

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch2jax import _native
from torch2jax._errors import BridgeError
from torch2jax._torch import late_checks, torch_private
from torch2jax._torch.device_asserts import CheckOnCpuFirst
from torch2jax._torch.tensors import is_plain
from torch2jax._torch.thread_state import Lock, Undo


class Device:
    """The CPU, where XLA has finished with the operands before a call begins."""

    torch_device = torch.device("cpu")
    # What a call holds while it seeds, watches or draws from `generator`.
    generator_locks: tuple[Lock, ...] = ()
    # The generator of operators that cannot be given one.
    generator: torch.Generator | None = None
    # Whether a result that is computed in XLA's buffer saves time.
    copies_are_costly = True
    copies_small_inputs = True  # See `Buffers.inputs`.
    can_be_default = False  # Whether new tensors land elsewhere, unless this is made the default.
    reads_are_costly = False  # Whether `read` makes the host wait.
    # What `finish` will have checked later, or None where a check costs no wait.
    checks: late_checks.LateChecks | None = None
    # Whether compiled code crashes on a read-only tensor. On CUDA, Inductor's static launcher does
    # not look whether `data_ptr()` has raised.
    crashes_on_refusal = False
    # The serial in every row of the call's tape token, where the host knows it without reading.
    known_serial: int | None = None

    def __init__(self, ordinal: int = 0) -> None:
        self.ordinal = ordinal  # XLA's number, which tells several CPU devices apart.

    def prepare_for_lock(self) -> None:
        """Do any waiting that must not happen with the lock held."""

    def enter(self, undo: Undo) -> None:
        """Order torch's work after XLA's, and XLA's later work after torch's."""

    def prepare_thread(self, as_default: bool) -> None:
        """With `as_default`, new tensors land here until the thread's state is restored."""

    def note_token(self, serial: int) -> None:
        """The attempt has made a tape token."""

    def token(self, serial: int) -> torch.Tensor:
        """The int32 vector (serial, 0), for a serial above zero."""
        return _native.int32_pair(serial, 0)

    def finish(self) -> None:
        """The attempt has succeeded."""

    def surviving_bad_values(self) -> Lock:
        """A context in which a bad index raises an error that the process can survive."""
        return contextlib.nullcontext()

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is on this device."""
        return tensor.is_cpu

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values that a frozen module's tensor has now, on this device."""
        return tensor.detach().to(self.torch_device)

    def read(self, tensor: torch.Tensor) -> list[int]:
        """The values of a small vector of integers."""
        return tensor.tolist()

    def default_tape_bytes(self) -> int:
        return _host_memory() // 8


class Cuda(Device):
    """A GPU. Torch stays on its default stream, because KeOps launches on the NULL stream."""

    copies_are_costly, reads_are_costly, can_be_default = False, True, True
    copies_small_inputs, crashes_on_refusal = False, True

    def __init__(
        self, ordinal: int, xla_stream: int | None = None, one_of_many: bool = False
    ) -> None:
        """`xla_stream` is None while tracing. `one_of_many`: the program runs on several GPUs."""
        super().__init__(ordinal)
        if ordinal >= torch.cuda.device_count():
            raise BridgeError(
                f"JAX runs this on GPU {ordinal}, but torch {torch.__version__} sees "
                f"{torch.cuda.device_count()} GPUs. Install a CUDA build of torch, or set "
                "JAX_PLATFORMS=cpu."
            )
        torch.cuda.init()
        self.torch_device = torch.device("cuda", ordinal)
        self.generator = torch.cuda.default_generators[ordinal]
        self.generator_locks = (_GENERATOR_LOCKS.setdefault(ordinal, threading.RLock()),)
        self.serials: set[int] = set()  # Of the tokens that the attempt has made.
        # A GPU of another process needs neither this one's lock nor its GIL.
        self._one_of_many = one_of_many and torch.cuda.device_count() > 1
        self._default = torch.cuda.default_stream(ordinal)
        self._xla = None
        if xla_stream is not None:
            self._xla = torch.cuda.ExternalStream(xla_stream, ordinal)

    def prepare_for_lock(self) -> None:
        late_checks.raise_what_has_arrived()
        # A collective ends only once every GPU has joined it, and the others may first need the
        # lock or the GIL. So none may be under way when the function waits for the GPU with those
        # held, as KeOps does. XLA has other streams for collectives, hence the whole device.
        if self._one_of_many:
            torch.cuda.synchronize(self.ordinal)

    def enter(self, undo: Undo) -> None:
        self.serials, self.checks = set(), late_checks.LateChecks()
        default, callers = self._default, torch.cuda.current_stream(self.ordinal)
        undo.append(functools.partial(torch.cuda.set_device, torch.cuda.current_device()))
        undo.append(functools.partial(torch.cuda.set_stream, callers))
        torch.cuda.set_device(self.ordinal)
        torch.cuda.set_stream(default)
        # The operands are XLA's, and the weights of a frozen module may be the caller's. Both may
        # overwrite those afterwards, so the wait is mutual, also if the function raises.
        for other in (callers, self._xla):
            if other is not None and other != default:
                undo.append(functools.partial(other.wait_stream, default))
                default.wait_stream(other)

    def prepare_thread(self, as_default: bool) -> None:
        # To be the default puts every torch function through Python, and moves what the code meant
        # to keep on the host. So it is only for code that has failed without it.
        if as_default:
            self.torch_device.__enter__()
        # A backward that the function starts would run on autograd's thread for this GPU. There a
        # nested call would not be refused, and would wait for ever for this call's lock.
        torch.autograd.set_multithreading_enabled(False)

    def note_token(self, serial: int) -> None:
        self.serials.add(serial)

    def token(self, serial: int) -> torch.Tensor:
        # `torch.tensor` would copy from the host, for which the call must wait.
        return torch.arange(serial, -1, -serial, dtype=torch.int32, device=self.torch_device)

    def finish(self) -> None:
        assert self.checks is not None
        self.checks.send(self._default)

    def surviving_bad_values(self) -> Lock:
        return CheckOnCpuFirst()

    def holds(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cpu and tensor.device == self.torch_device

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_cpu and is_plain(tensor)):
            return super().fetch(tensor)
        # An upload makes the host wait, so it is repeated only when the values have changed. The
        # version counter would not do: it misses writes through `.data`.
        with torch_private.outside_transforms():
            source = tensor.detach()
            mark = (torch_private.checksum(source), source.shape, source.dtype)
            found, copy = _UPLOADS[self.ordinal].get(tensor, (None, source))
            if found != (mark, torch_private.version(copy)):
                copy = source.to(self.torch_device, copy=True)
                _UPLOADS[self.ordinal][tensor] = (mark, torch_private.version(copy)), copy
        return copy.detach()

    def default_tape_bytes(self) -> int:
        return _free_gpu_memory(self.ordinal) // 2


# Each GPU has one generator, which a call seeds and puts back.
_GENERATOR_LOCKS: dict[int, Lock] = {}
_UPLOADS: dict[int, WeakIdKeyDictionary] = collections.defaultdict(WeakIdKeyDictionary)


def device_for(device: torch.device) -> Device:
    """The device of a run outside XLA."""
    return Device() if device.type == "cpu" else Cuda(device.index)


@functools.cache
def _host_memory() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            memory = min(memory, int(pathlib.Path("/sys/fs/cgroup", name).read_text()))
        except (OSError, ValueError):  # Not in a container, or in one without a limit.
            continue
    return memory


@functools.cache
def _free_gpu_memory(ordinal: int) -> int:
    return torch.cuda.mem_get_info(ordinal)[0] + torch.cuda.memory_reserved(ordinal)
