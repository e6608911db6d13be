"""The device of a call, as an object. No other code asks whether it is on CUDA."""

import functools
import os
import pathlib

import torch

from torch2jax import _native
from torch2jax._errors import BridgeError
from torch2jax._torch.thread_state import PROCESS_LOCK, Lock, Undo


class Device:
    """The CPU, where XLA has finished with the operands before a call begins."""

    torch_device = torch.device("cpu")
    # What a seeded call holds while it borrows `generator`.
    generator_locks: tuple[Lock, ...] = ()
    # The generator of operators that cannot be given one.
    generator: torch.Generator | None = None
    # Whether a result that is computed in XLA's buffer saves time.
    copies_are_costly = True

    def __init__(self, ordinal: int = 0) -> None:
        self.ordinal = ordinal  # XLA's number, which tells several CPU devices apart.

    def prepare_for_lock(self) -> None:
        """Do any waiting that must not happen with the lock held."""

    def enter(self, undo: Undo) -> None:
        """Order torch's work after XLA's, and XLA's later work after torch's."""

    def make_default(self) -> None:
        """Have new tensors land here, until the thread's state is restored."""

    def read(self, tensor: torch.Tensor) -> list[int]:
        """The values of a small vector of integers."""
        return tensor.tolist()

    def checksum(self, tensor: torch.Tensor, most_bytes: int) -> int:
        """A number that changes with a contiguous tensor's bytes, if that is cheap to find."""
        return _native.checksum(tensor, most_bytes)

    def default_tape_bytes(self) -> int:
        return _host_memory() // 8


class Cuda(Device):
    """A GPU. Torch stays on its default stream, because KeOps launches on the NULL stream."""

    generator_locks = (PROCESS_LOCK,)
    copies_are_costly = False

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
        self._one_of_many = one_of_many
        self._xla = None
        if xla_stream is not None:
            self._xla = torch.cuda.ExternalStream(xla_stream, self.torch_device)

    def prepare_for_lock(self) -> None:
        # XLA's stream may be waiting for a collective. A call that blocked on it with the lock held
        # would stop the other GPUs from ever joining.
        if self._one_of_many and self._xla:
            self._xla.synchronize()

    def enter(self, undo: Undo) -> None:
        default = torch.cuda.default_stream(self.torch_device)
        callers = torch.cuda.current_stream(self.torch_device)
        undo.append(functools.partial(torch.cuda.set_device, torch.cuda.current_device()))
        undo.append(functools.partial(torch.cuda.set_stream, callers))
        torch.cuda.set_device(self.ordinal)
        torch.cuda.set_stream(default)
        for other in (callers, self._xla):
            if other is not None and other != default:
                undo.append(functools.partial(other.wait_stream, default))
                default.wait_stream(other)

    def make_default(self) -> None:
        self.torch_device.__enter__()

    def checksum(self, tensor: torch.Tensor, most_bytes: int) -> int:
        return 0  # Reading one would make the host wait for the device.

    def default_tape_bytes(self) -> int:
        return _free_gpu_memory(self.torch_device) // 2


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
def _free_gpu_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
