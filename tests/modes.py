"""The ways in which one case can reach the runtime. The `mode` fixture runs a test in each.

def test_sine(mode):
    mode.assert_matches(jax.grad(mode.wrap(torch.sin)), jnp.cos, normal(0))
"""

import copy
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close

from torch2jax import torch2jax, wrap_module

# A program's first call is checked more than the others, and its third is the first that can use
# what two earlier calls have taught. Each gets other values, so that a stale result cannot pass.
SCALES = (1.0, -0.75, 0.5)


@dataclasses.dataclass(frozen=True)
class Mode:
    declared: bool  # Whether `output_shapes` is given, so that nothing runs while tracing.
    large: bool  # Whether the fixture has set every size threshold to 0.
    jitted: bool

    def __str__(self):
        return "-".join(
            [
                "declared" if self.declared else "probed",
                "large" if self.large else "small",
                "jit" if self.jitted else "eager",
            ]
        )

    def wrap(self, fn, shapes=None, **options):
        """`torch2jax`. Give `shapes` where an extra run of `fn` in plain torch would be noticed."""
        return torch2jax(fn, output_shapes=self._output_shapes(fn, shapes), **options)

    def wrap_module(self, module, shapes=None, **options):
        return wrap_module(module, output_shapes=self._output_shapes(module, shapes), **options)

    def jit(self, f, **options):
        return jax.jit(f, **options) if self.jitted else f

    def assert_matches(self, f, reference, *args, tol=1e-5):
        """Three calls of `f`, on multiples of `args`, give what `reference` gives on them."""
        f = self.jit(f)
        for scale in SCALES:
            given = scaled(args, scale)
            assert_close(f(*given), reference(*scaled(args, scale)), tol)
            assert_close(given, scaled(args, scale), 0)

    def _output_shapes(self, fn, shapes):
        if not self.declared:
            return None
        return shapes_in_plain_torch(fn) if shapes is None else shapes


MODES = [Mode(*flags) for flags in itertools.product([False, True], repeat=3)]
# Any two settings meet in these four, which is enough for a test that has many cases of its own.
PAIRWISE = [mode for mode in MODES if (mode.declared + mode.large + mode.jitted) % 2 == 0]


def in_modes(modes):
    """Narrows the `mode` fixture for one test."""
    return pytest.mark.parametrize("mode", modes, ids=str, indirect=True)


def scaled(tree, scale):
    """New arrays, with the floating and complex ones multiplied by `scale`."""

    def scale_leaf(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return jnp.asarray((np.asarray(leaf) * scale).astype(leaf.dtype))

    return jax.tree.map(scale_leaf, tree)


def shapes_in_plain_torch(fn):
    """An `output_shapes` that runs `fn`, or a copy if it is a module, on ones."""

    def ones(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        dtype = torch.int64 if leaf.dtype == "int32" else getattr(torch, leaf.dtype.name)
        return torch.ones(leaf.shape, dtype=dtype)

    def output_shapes(*args, **kwargs):
        args, kwargs = jax.tree.map(ones, (args, kwargs))
        code = copy.deepcopy(fn) if isinstance(fn, torch.nn.Module) else fn
        with torch.random.fork_rng(), torch.enable_grad():
            return code(*args, **kwargs)

    return output_shapes
