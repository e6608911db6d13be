from collections.abc import Callable
from typing import Any

JAXLIB_VERSION: str
COPY_LIMIT: int
cpu_handler: Any
cuda_handler: Any

def initialize(
    tensor: type,
    is_zero_tensor: Callable[[Any], bool],
    library: str,
    modes: Any,
    runners: dict[int, Any],
    interrupt_is_fatal: Callable[[], bool],
    /,
) -> None: ...
def copy(output: Any, result: Any, /) -> bool: ...
def refuse_calls() -> None: ...
def seconds_idle() -> float: ...
def stop_calls() -> None: ...
