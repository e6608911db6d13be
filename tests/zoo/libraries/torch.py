"""Torch's own layers and quantization observers that update buffers in every call."""

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

from zoo import remedies
from zoo.entry import Entry, inputs


def layers():
    return [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)]


def images():
    return inputs(torch.randn(4, 2, 4, 4))


def eager_mode(config):
    net = nn.Sequential(quantization.QuantStub(), *layers(), quantization.DeQuantStub())
    net.qconfig = config
    return quantization.prepare_qat(quantization.fuse_modules_qat(net, [["1", "2", "3"]]))


def graph_mode():
    configs = quantization.get_default_qat_qconfig_mapping("x86")
    return quantize_fx.prepare_qat_fx(nn.Sequential(*layers()), configs, images().args)


def spectral_lstm():
    return nn.utils.parametrizations.spectral_norm(nn.LSTM(3, 2), "weight_hh_l0")


def entry(build):
    # An observer for each channel learns its buffers' shapes in its first call.
    return Entry(build, images, stateful=True, refusals=(remedies.CALL_ONCE,))


def real_and_fake(discriminate, net, real):
    """The running statistics depend on the order of the two calls."""
    return discriminate(real), discriminate(3 * real**2)


ENTRIES = {
    "batch_norm_twice": Entry(
        lambda: nn.Sequential(*layers()), images, program=real_and_fake, stateful=True
    ),
    "qat_per_tensor": entry(lambda: eager_mode(quantization.default_qat_qconfig)),
    "qat_fused_observers": entry(lambda: eager_mode(quantization.get_default_qat_qconfig("x86"))),
    "qat_graph_mode": entry(graph_mode),
    "spectral_lstm": Entry(spectral_lstm, lambda: inputs(torch.randn(4, 3)), stateful=True),
}
