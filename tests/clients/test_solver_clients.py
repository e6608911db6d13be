"""JAX solvers and samplers get the same answers from a torch model as from its twin in JAX."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal

from torch2jax import torch2jax

pytestmark = [pytest.mark.clients, pytest.mark.usefixtures("x64")]


def twins(model):
    """`model(xp, ...)` through the bridge with `xp = torch`, and natively with `xp = jnp`."""
    return torch2jax(lambda *args: model(torch, *args)), lambda *args: model(jnp, *args)


def equations(xp, y, theta):
    return y + 0.3 * xp.tanh(xp.roll(y, 1)) + 0.1 * y**3 - theta


def test_newton_finds_the_root_and_its_implicit_derivatives(jit):
    optx = pytest.importorskip("optimistix")
    theta = normal(0, 4)

    def solve(f):
        def root(theta):
            return optx.root_find(f, optx.Newton(1e-12, 1e-12), jnp.zeros(4), theta).value

        return jit(root)(theta), jit(jax.jacrev(root))(theta), jit(jax.jacfwd(root))(theta)

    bridged, native = twins(equations)
    result = solve(bridged)
    assert_close(native(result[0], theta), jnp.zeros(4), 1e-10)
    assert_close(result, solve(native), 1e-10)


def test_vmap_of_newton_solves_each_system():
    optx = pytest.importorskip("optimistix")

    def solve(f):
        root = lambda theta: optx.root_find(f, optx.Newton(1e-12, 1e-12), jnp.zeros(4), theta).value
        # The scales make the rows converge after different numbers of steps.
        thetas = normal(0, 3, 4) * jnp.array([[0.01], [1.0], [30.0]])
        return jax.jit(jax.vmap(jax.value_and_grad(lambda theta: root(theta).sum())))(thetas)

    assert_close(*map(solve, twins(equations)), 1e-10)


@pytest.mark.slow
def test_levenberg_marquardt_fits_a_curve_with_implicit_gradients(jit):
    optx = pytest.importorskip("optimistix")
    t = jnp.linspace(0, 3, 20)
    observed = 2 * jnp.exp(-1.3 * t) + 0.5 + 0.02 * normal(0, 20)

    def residuals(xp, p, data):
        t, observed = data
        return p[0] * xp.exp(-p[1] * t) + p[2] - observed

    def solve(f):
        def fit(observed):
            solver = optx.LevenbergMarquardt(1e-10, 1e-10)
            p = optx.least_squares(f, solver, jnp.ones(3), (t, observed)).value
            return jnp.sum(p**2), p

        return jit(jax.value_and_grad(fit, has_aux=True))(observed)

    bridged, native = map(solve, twins(residuals))
    assert_close(native[0][1], jnp.array([2, 1.3, 0.5]), 0.05)
    # Rounding hides the slope of a sum of squares within about sqrt(eps) of its minimum.
    assert_close(bridged, native, 1e-7)


@pytest.mark.slow
def test_kvaerno3_integrates_a_stiff_system_and_differentiates_it():
    diffrax = pytest.importorskip("diffrax")

    def robertson(xp, t, y, rates):
        decay, reaction, pairing = rates[0] * y[0], rates[1] * y[1] * y[2], rates[2] * y[1] ** 2
        return xp.stack([reaction - decay, decay - reaction - pairing, pairing])

    def solve(field):
        def final(log_rates):
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(field),
                diffrax.Kvaerno3(),
                t0=0.0,
                t1=10.0,
                dt0=1e-4,
                y0=jnp.array([1.0, 0.0, 0.0]),
                args=jnp.exp(log_rates),
                stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-8),
                max_steps=512,
            )
            return solution.ys[0, 2], (solution.ys, solution.stats["num_steps"])

        return jax.jit(jax.value_and_grad(final, has_aux=True))(
            jnp.log(jnp.array([0.04, 1e4, 3e7]))
        )

    assert_close(*map(solve, twins(robertson)), 1e-9)


@pytest.mark.slow
def test_nuts_with_vectorized_chains_draws_the_same_samples():
    numpyro = pytest.importorskip("numpyro")
    x = normal(0, 40, 3)
    y = (x @ jnp.array([1.5, -1.0, 0.0]) + normal(1, 40) > 0).astype(float)

    def log_likelihood(xp, w, x, y):
        logits = x @ w
        return xp.sum(y * logits - xp.log1p(xp.exp(logits)))

    def sample(f):
        def model():
            w = numpyro.sample("w", numpyro.distributions.Normal(jnp.zeros(3), 1.0))
            numpyro.factor("y", f(w, x, y))

        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model, step_size=0.2, adapt_step_size=False),
            num_warmup=20,
            num_samples=40,
            num_chains=3,
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), extra_fields=("num_steps",))
        return mcmc.get_samples(group_by_chain=True)["w"], mcmc.get_extra_fields()["num_steps"]

    bridged, native = map(sample, twins(log_likelihood))
    assert (native[0].std(1) > 0.1).all()
    assert_close(bridged, native, 1e-7)
