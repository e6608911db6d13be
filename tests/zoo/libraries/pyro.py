"""Constrained parameters, which Pyro keeps in a global store unless it is told not to."""

import pyro
import torch
from pyro.nn import PyroModule, PyroParam

from zoo.entry import Entry, inputs


class Likelihood(PyroModule):
    def __init__(self):
        pyro.settings.set(module_local_params=True)
        super().__init__()
        self.mean = PyroModule[torch.nn.Linear](3, 3)
        self.scale = PyroParam(torch.rand(3) + 1, torch.distributions.constraints.positive)

    def forward(self, x):
        return pyro.distributions.Normal(self.mean(x), self.scale).log_prob(x)


ENTRIES = {"local_parameters": Entry(Likelihood, lambda: inputs(torch.randn(4, 3)))}
