"""Warnings for what is right, but probably not what was meant."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, normal

from torch2jax import check, torch2jax, wrap_module

X = normal(0, 8, 3)


@contextlib.contextmanager
def warning_count(count, text):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert sum(text in str(warning.message) for warning in caught) == count


def in_numpy(x, scale):
    return torch.from_numpy(np.sin(x.numpy(force=True))).to(x.device) * scale.item()


WITHOUT_GRAPH = {
    "numpy": lambda: lambda x, scale: in_numpy(x, scale),
    "no_grad": lambda: torch.no_grad()(lambda x, scale: x * scale),
}
DERIVATIVES = {
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [x])[1],
    "vmap(grad)": lambda f: jax.vmap(jax.grad(lambda x: f(x).sum())),
    "grad(vmap)": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", WITHOUT_GRAPH)
def test_a_derivative_without_a_graph_warns_once(name, derivative, jit):
    f = torch2jax(WITHOUT_GRAPH[name]())
    slope = jit(DERIVATIVES[derivative](lambda x: f(x, jnp.array(2.0))))
    with warning_count(1, "jax.lax.stop_gradient"):
        for x in (jnp.ones((2, 3)), X, X):
            assert not slope(x).any()


@pytest.mark.parametrize("name", WITHOUT_GRAPH)
def test_check_fails_a_function_without_a_graph(name):
    report = check(torch2jax(WITHOUT_GRAPH[name]()), X, jnp.array(2.0))
    assert not report and "no result has an autograd graph" in str(report)


CONSTANT = {
    "a mask": lambda x, y: (x > 0.5).float(),
    "an unused argument": lambda x, y: y.sin(),
    "a detached target": lambda x, y: (y - x.detach()) ** 2,
    "one of two results": lambda x, y: (x.detach().sin(), x.cos()),
    "an empty loss": lambda x, y: x.sum() if (x > 99).any() else x.new_zeros(()),
}


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("name", CONSTANT)
def test_a_derivative_that_is_meant_to_be_zero_does_not_warn(name, jit):
    f = torch2jax(CONSTANT[name])
    with warning_count(0, "autograd graph"):
        assert not jit(jax.grad(lambda x: jax.tree.leaves(f(x, -X))[0].sum()))(X).any()
    assert check(f, X, -X)


def test_results_that_no_gradient_passes_through_do_not_warn(jit):
    f = torch2jax(WITHOUT_GRAPH["no_grad"]())
    loss = lambda x: ((x * jax.lax.stop_gradient(f(x, 2))).sum(), f(x, 3))
    with warning_count(0, "autograd graph"):
        assert_close(jit(jax.grad(loss, has_aux=True))(X), [2 * X, 3 * X])


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (request.param,))):
        yield mesh


def placed(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def test_a_sharded_batch_that_every_device_computes_warns_once(mesh, jit):
    f, x = torch2jax(lambda x: x.sin()), placed(mesh, X, "x")
    with warning_count(1, "argument x (args[0]) is sharded"):
        assert_close(jit(lambda x: f(2 * x))(x), np.sin(2 * X))
        assert_close(jit(jax.grad(lambda x: f(x).sum()))(x), np.cos(X))


def test_the_first_step_of_a_sharded_training_loop_warns(mesh):
    apply, params, state = wrap_module(torch.nn.Linear(3, 1))
    step = jax.jit(jax.grad(lambda params, x: apply(params, state, x)[0].sum()))
    with warning_count(1, "out_specs="):
        assert_close(step(params, placed(mesh, X, "x"))["weight"][0], X.sum(0))


def test_a_sharded_batch_warns_inside_an_inner_jit(mesh):
    inner = jax.jit(torch2jax(lambda x: x.sin()))
    with warning_count(1, "is sharded"):
        assert_close(jax.jit(lambda x: inner(x) + 1)(placed(mesh, X, "x")), np.sin(X) + 1)


def replicated_first(f):
    def call(x):
        is_auto = jax.sharding.get_abstract_mesh().auto_axes
        return f((jax.lax.with_sharding_constraint if is_auto else jax.sharding.reshard)(x, P()))

    return call


REMEDIES = {
    "vmap": lambda fn: jax.vmap(torch2jax(fn)),
    "shard_map": lambda fn: jax.shard_map(torch2jax(fn), in_specs=P("x"), out_specs=P("x")),
    "out_specs": lambda fn: torch2jax(fn, out_specs=P("x")),
    "replicated first": lambda fn: replicated_first(torch2jax(fn)),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_the_remedies_for_a_sharded_batch_do_not_warn(mesh, remedy, jit):
    with warning_count(0, "is sharded"):
        assert_close(jit(REMEDIES[remedy](lambda x: x.sin()))(placed(mesh, X, "x")), np.sin(X))


def test_sharded_weights_and_replicated_arguments_do_not_warn(mesh):
    apply, params, state = wrap_module(torch.nn.Linear(3, 8))
    params = {name: placed(mesh, weight, "x") for name, weight in params.items()}
    total, scale = torch2jax(lambda scale: scale.exp()), placed(mesh, jnp.ones(3))
    with warning_count(0, "is sharded"):
        y = jax.jit(apply)(params, state, placed(mesh, X))[0]
        z = jax.jit(lambda x, scale: x * total(scale))(placed(mesh, X, "x"), scale)
    assert_close(
        [y, z], [X @ np.asarray(params["weight"]).T + np.asarray(params["bias"]), X * np.e]
    )
