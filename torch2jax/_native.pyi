import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeVar

from torch import Tensor

_Result = TypeVar("_Result")

JAXLIB_VERSION: str
cpu_handler: object
cuda_handler: object

class XlaBuffers:
    def inputs(self, copied_bytes: int, /) -> list[Tensor]: ...
    def uncopied(self, copied_bytes: int, /) -> list[int]: ...
    def output(self, index: int, /) -> Tensor: ...
    def try_write(self, index: int, result: Tensor, /) -> bool: ...

def initialize(
    tensor: type[Tensor],
    is_zero_tensor: Callable[[Tensor], bool],
    library: str,
    hooks: object,
    runners: Mapping[int, weakref.ref[object]],
    interrupt_is_fatal: Callable[[], bool],
    /,
) -> None: ...
def protected(
    locks: tuple[AbstractContextManager[object], ...],
    body: Callable[[list[Callable[[], object]]], _Result],
    /,
) -> _Result: ...
def checksum(tensor: Tensor, most_bytes: int, /) -> int: ...
def refuse_calls() -> None: ...
def seconds_idle() -> float: ...
def stop_calls() -> None: ...
