"""Libraries that keep what they have made from their weights, or from their first input."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor
from ways import X, assert_trains_like_torch, bridged, in_ways

from torch2jax import wrap_module

pytestmark = [
    pytest.mark.clients,
    pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning"),
]


def gaussian_process():
    gpytorch = pytest.importorskip("gpytorch")

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.RBFKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def run(net, x):
        if net.training:
            objective = gpytorch.mlls.ExactMarginalLogLikelihood(net.likelihood, net)
            return -objective(net(*net.train_inputs), net.train_targets)
        prediction = net(x)
        return torch.stack([prediction.mean, prediction.variance])

    points = tensor(normal(1, 8, 3))
    return Process(points, points.sin().sum(1)), run


def cached_lu():
    transforms = pytest.importorskip("nflows.transforms")

    def run(net, x):
        y, log_determinant = net(x)
        return y.square().sum(1) - log_determinant

    return transforms.LULinear(3, using_cache=True, identity_init=False), run


@pytest.mark.parametrize("make", [gaussian_process, cached_lu])
def test_a_prediction_before_wrapping_does_not_answer_after_training(make):
    net, run = make()
    before = run(net.eval(), tensor(X))
    apply, params, state = wrap_module(net, method=run)
    gradient = jax.jit(jax.grad(lambda params: apply.train(params, state, X)[0].mean()))
    optimizer = torch.optim.SGD(net.train().parameters(), 0.1)
    for _ in range(3):
        params = jax.tree.map(lambda value, slope: value - 0.1 * slope, params, gradient(params))
        optimizer.zero_grad()
        run(net, tensor(X)).mean().backward()
        optimizer.step()
    expected = run(net.eval(), tensor(X))
    assert not torch.allclose(expected, before, atol=1e-3)
    for predict in (apply.eval, jax.jit(apply.eval)):
        assert_close(predict(params, state, X)[0], expected, 1e-4)


@in_ways("frozen", "apply")
def test_a_cached_graph_is_state_until_torch_has_cached_it(way, jit):
    layer = pytest.importorskip("torch_geometric.nn").GCNConv(3, 2, cached=True)
    ring, star = jnp.array([[0, 1, 2, 3], [1, 2, 3, 0]]), jnp.array([[0, 0, 0, 1], [1, 2, 3, 0]])
    with pytest.raises(RuntimeError, match=r"changes _cached_edge_index.*once in torch"):
        jit(bridged(way, layer))(X, ring)
    layer(tensor(X), tensor(ring).long())
    assert_close(jit(bridged(way, layer))(X, star), layer(tensor(X), tensor(star).long()))


def pyro_model():
    pyro = pytest.importorskip("pyro")

    class Scaled(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            positive = torch.distributions.constraints.positive
            self.scale = pyro.nn.PyroParam(torch.ones(3), constraint=positive)

        def forward(self, x):
            return x / self.scale + self.scale.log()

    pyro.clear_param_store()
    return Scaled()


@pytest.mark.parametrize("mutable", [(), ("scale_unconstrained",)])
def test_a_pyro_param_in_the_global_store_is_refused_whatever_is_mutable(mutable):
    apply, params, state = wrap_module(pyro_model(), mutable=mutable)
    gradient = jax.jit(jax.grad(lambda params: apply(params, state, X)[0].sum()))
    for _ in range(2):
        with pytest.raises(Exception, match="replaces its parameter scale_unconstrained"):
            jax.block_until_ready(gradient(params))


def test_a_pyro_param_that_stays_in_its_module_trains():
    with pytest.importorskip("pyro").settings.context(module_local_params=True):
        assert_trains_like_torch(pyro_model())


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_ddpg_loss_trains_before_and_after_a_call_in_torch(is_warm):
    pytest.importorskip("torchrl")
    from zoo.libraries import torchrl

    loss = torchrl.ddpg_loss()
    if is_warm:
        torchrl.total(loss, tensor(X))
    assert_trains_like_torch(loss, torchrl.total)
