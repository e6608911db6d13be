"""Settings for those who work on the bridge. None of them changes an answer."""

import dataclasses
import os

OPTIMIZATIONS = (
    "native_path",
    "worker_thread",
    "plain_autograd",
    "shared_inputs",
    "in_place_gradients",
    "in_place_operands",
    "hessian_products",
    "skipped_products",
)


@dataclasses.dataclass
class Thresholds:
    """Every size at which a call changes its way. Tests set them to 0 before they wrap."""

    # Up to this size, copying a CPU input is cheaper than checking what torch did with it.
    copied_input_bytes: int = 64 * 2**10
    # From this size, a gradient is worth computing in XLA's buffer.
    in_place_gradient_bytes: int = 8 * 2**20
    # Watching one autograd node for such a gradient takes about as long as copying this much.
    in_place_bytes_per_node: int = 2**20
    # From this total, the operands that a function returns are worth leaving the native path for.
    in_place_operand_bytes: int = 2**20
    # With fewer elements in its cotangent, a matrix product costs less than skipping it does.
    skipped_product_elements: int = 2**15


THRESHOLDS = Thresholds()


def _read_disabled() -> frozenset[str]:
    names = set(os.environ.get("TORCH2JAX_DISABLE", "").replace(",", " ").split())
    if unknown := names - {"all", *OPTIMIZATIONS}:
        raise ValueError(
            f"TORCH2JAX_DISABLE names {', '.join(sorted(unknown))}, which is no optimization. "
            f"Choose from all, {', '.join(OPTIMIZATIONS)}."
        )
    return frozenset(OPTIMIZATIONS if "all" in names else names)


DISABLED = _read_disabled()
