"""Acquisition functions over a Gaussian process, which caches its predictions' terms."""

import torch
from botorch import acquisition
from botorch.models import SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood

from zoo import remedies
from zoo.entry import Calling, Entry, inputs


def process(**options):
    x = torch.rand(8, 2, dtype=torch.float64)
    return SingleTaskGP(x, (5 * x).sin().sum(1, keepdim=True), **options)


def candidates(points=1):
    return inputs(torch.rand(3, points, 2, dtype=torch.float64))


def improvement():
    return acquisition.LogExpectedImprovement(process(), best_f=1.0)


def warmed():
    """The cache outlives the weights that made it, so computing it anew gives other numbers."""
    function = improvement().eval()
    with torch.no_grad():
        function(*candidates().args)
    function.model.mean_module.constant = 0.5
    return function


def monte_carlo():
    sampler = SobolQMCNormalSampler(torch.Size([16]), seed=0)
    return acquisition.qLogExpectedImprovement(process(), best_f=1.0, sampler=sampler)


def marginal_likelihood():
    def evaluate(objective, targets):
        model = objective.model
        return objective(model.forward(*model.train_inputs), targets)

    # The default likelihood leaves its bounds to L-BFGS-B, and SGD would make the noise negative.
    model = process(likelihood=GaussianLikelihood())
    return Calling(ExactMarginalLogLikelihood(model.likelihood, model), evaluate)


def entry(build, draw=candidates, omits=()):
    # Nobody trains through a prediction: torch itself would go on using the first step's cache.
    return Entry(build, draw, x64=True, omits=("steps", *omits), refusals=(remedies.CALL_ONCE,))


ENTRIES = {
    "log_expected_improvement": entry(improvement),
    # `wrap_module` drops the cache, as training would.
    "warmed_cache": entry(warmed, omits=("wrap_module",)),
    "upper_confidence_bound": entry(lambda: acquisition.UpperConfidenceBound(process(), 0.2)),
    "monte_carlo": entry(monte_carlo, lambda: candidates(2)),
    "marginal_likelihood": Entry(
        marginal_likelihood, lambda: inputs(torch.randn(8, dtype=torch.float64)), x64=True
    ),
}
