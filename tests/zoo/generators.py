"""Gives plain torch the draws of a JAX key, from the states that a wrapped function finds."""

import functools
import random

import jax
import numpy as np
import torch
from seeds import go_on_from

from torch2jax import torch2jax


@functools.cache
def key(index):
    return jax.random.key(index)


def current_states():
    return torch.get_rng_state().numpy().tobytes(), np.random.get_state(), random.getstate()


def fingerprint():
    """Changes if anything draws from torch's, NumPy's or Python's global generator."""
    of_torch, (_, words, *position), of_python = current_states()
    return of_torch, words.tobytes(), position, of_python


def follow_key(index):
    """Sets the global generators as a wrapped function finds them when given `key(index)`."""
    of_torch, of_numpy, of_python = _states_under_key(index)
    go_on_from(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
    np.random.set_state(of_numpy)
    random.setstate(of_python)


@functools.cache
def _states_under_key(index):
    seen = []

    def record(x):
        seen.append(current_states())
        # The bridge need not seed a generator from which a function never draws.
        return x + torch.rand(()) + np.random.rand() + random.random()

    torch2jax(record)(np.zeros((), np.float32), rng=key(index)).block_until_ready()
    return seen[-1]  # Any earlier run only found the shapes.
