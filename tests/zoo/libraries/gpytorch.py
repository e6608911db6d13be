"""An exact Gaussian process, which caches the terms of its predictions."""

import gpytorch
import torch

from zoo.entry import Calling, Entry, inputs


class Process(gpytorch.models.ExactGP):
    def __init__(self):
        x = torch.rand(8, 2, dtype=torch.float64)
        super().__init__(x, (5 * x).sin().sum(1), gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.MaternKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def predict(model, x):
    # In train mode a process takes only its training inputs.
    prediction = model.forward(x) if model.training else model(x)
    return prediction.mean, prediction.variance


def entry(**fields):
    def draw():
        return inputs(torch.rand(3, 2, dtype=torch.float64))

    # Nobody trains through a prediction: torch itself would go on using the first step's cache.
    build = lambda: Calling(Process().double(), predict)
    return Entry(build, draw, x64=True, omits=("steps",), **fields)


ENTRIES = {"exact": entry(), "warm_cache": entry(called_once=True)}
