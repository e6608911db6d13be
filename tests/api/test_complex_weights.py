"""JAX's gradient for a complex weight is the conjugate of torch's, which wrapping points out."""

import warnings

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, tensor
from ways import TRAINABLE, Forward, X, bridged, in_ways

from torch2jax import wrap_module


def spectral():
    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(self.linear(x)) * self.modes)

    return Forward(forward, modes=torch.nn.Parameter(torch.randn(2, dtype=torch.complex64)))


@in_ways(*TRAINABLE)
def test_wrapping_warns_once_and_names_the_remedy(way):
    with pytest.warns(UserWarning, match=r"modes is complex.*jnp\.conj") as caught:
        f = bridged(way, spectral())
        f(X), f(X)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*is complex")
def test_the_remedy_gives_torchs_gradient():
    net = spectral()
    apply, params, state = wrap_module(net)
    grads = jax.grad(lambda params: jnp.square(apply(params, state, X)[0]).sum())(params)
    net(tensor(X)).square().sum().backward()
    assert_close(jax.tree.map(jnp.conj, grads), {n: p.grad for n, p in net.named_parameters()})


def test_a_complex_weight_that_is_frozen_needs_no_warning():
    net = spectral()
    net.modes.requires_grad_(False)
    with warnings.catch_warnings(action="error"):
        assert_close(bridged("apply", net)(X), net(tensor(X)))
