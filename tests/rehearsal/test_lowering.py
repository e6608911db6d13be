"""What a call lowers to for CUDA. `make gpu-compile` checks what XLA's compiler makes of that."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal

from torch2jax import torch2jax
from torch2jax._jax import jax_private, lowering

IS_CUDA = lowering._is_cuda  # The rehearsal replaces it.
X = jnp.ones(3)


@pytest.fixture
def by_platform(gpu, monkeypatch):
    monkeypatch.setattr(lowering, "_is_cuda", IS_CUDA)


def step():
    return jax.jit(jax.value_and_grad(torch2jax(lambda x: x.sin().sum())))


def lowered_for(platform):
    return step().trace(X).lower(lowering_platforms=(platform,)).as_text()


def sites(text):
    return [int(site) for site in re.findall(r"site = (\d+)", text)]


def test_only_on_cuda_is_each_operand_and_result_behind_a_barrier(by_platform):
    text = lowered_for("cuda")
    calls = re.findall(r"(%\w+)(?::(\d+))? = stablehlo.custom_call @torch2jax_call\((.*?)\)", text)
    barriers = dict(re.findall(r"(%\w+) = stablehlo.optimization_barrier (%[\w#]+)", text))
    assert len(calls) == 2
    for name, count, operands in calls:
        results = {f"{name}#{index}" for index in range(int(count))} if count else {name}
        assert set(operands.split(", ")) <= barriers.keys() and results <= set(barriers.values())
    assert "optimization_barrier" not in lowered_for("cpu")


def test_only_on_cuda_and_in_this_process_is_a_backward_paired(by_platform):
    forward, backward = sites(lowered_for("cuda"))
    assert forward == backward != 0
    checks = [jax.export.DisabledSafetyCheck.custom_call(lowering.TARGET)]
    exported = jax.export.export(step(), platforms=["cuda"], disabled_checks=checks)(X)
    assert sites(exported.mlir_module()) == sites(lowered_for("cpu")) == [0, 0]


def test_a_token_that_has_passed_a_barrier_with_other_values_is_read(gpu):
    def slope(f, x):
        y, pullback = jax.vjp(f, x)
        return jax.lax.optimization_barrier(pullback)(y)[0]

    ours, x = jax.jit(lambda x, f=torch2jax(torch.sin): slope(f, x)), normal(0, 3)
    assert sites(ours.lower(x).as_text())[1] == 0
    assert_close(ours(x), slope(jnp.sin, x))


def test_a_token_from_another_operation_is_not_taken_for_a_forwards(gpu):
    def slope(f, x):
        y, pullback = jax.vjp(f, x)
        negated = jax.tree.map(jnp.negative, pullback)
        fenced = jax.tree.map(jax.lax.optimization_barrier, jax.tree.map(jnp.negative, negated))
        return fenced(y)[0]

    ours, x = jax.jit(lambda x, f=torch2jax(torch.sin): slope(f, x)), normal(0, 3)
    assert sites(ours.lower(x).as_text())[1] == 0
    assert_close(ours(x), slope(jnp.sin, x))


def test_another_platform_is_refused(by_platform):
    with pytest.raises(NotImplementedError, match="runs on CPU and CUDA"):
        lowered_for("tpu")


@pytest.mark.parametrize("only_compiles", [False, True])
def test_torch_needs_a_gpu_only_if_jax_has_one(gpu, monkeypatch, only_compiles):
    class Backend:
        platform = "gpu"

    class Module:
        """JAX's own, but for its backend."""

        backend = Backend()

        def __init__(self, real):
            self._real = real

        def __getattr__(self, name):
            return getattr(self._real, name)

    keep_alive, wrapped = lowering._keep_alive, torch2jax(torch.sin, output_shapes=X)
    monkeypatch.setattr(lowering, "_keep_alive", lambda real, run: keep_alive(Module(real), run))
    monkeypatch.setattr(jax_private, "only_compiles", lambda _: only_compiles)
    monkeypatch.setattr(gpu.cuda, "device_count", lambda: 0)
    if only_compiles:
        assert lowering.TARGET in jax.jit(wrapped).lower(X).as_text()
    else:
        with pytest.raises(RuntimeError, match="Install a CUDA build of torch"):
            jax.jit(wrapped).lower(X)


def test_calls_that_share_state_keep_their_order_on_one_gpu_and_are_refused_on_two(gpu):
    counts = torch.zeros(())
    f = torch2jax(lambda x: x * counts.add_(1).clone(), stateful=True, output_shapes=lambda x: x)
    slopes = jax.jit(jax.grad(lambda x, y: f(jnp.sort(x)).sum() + f(y).sum(), (0, 1)))
    for count in (1, 3, 5):
        assert_close(slopes(X, X), (count * X, (count + 1) * X))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    with pytest.raises(RuntimeError, match="each of the 2 devices"):
        jax.jit(f)(jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("rows"))))


@pytest.mark.parametrize("is_cuda", [False, True])
def test_only_on_the_cpu_does_a_call_wait_for_its_executable(gpu, monkeypatch, is_cuda):
    monkeypatch.setattr(lowering, "_is_cuda", lambda _: is_cuda)
    dispatch = step().lower(X).compile()._executable.unsafe_call
    assert isinstance(dispatch, jax_private._ExecuteAndWait) != is_cuda


def test_a_batch_that_each_gpu_computes_whole_gets_a_warning(gpu):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("rows")))
    with pytest.warns(UserWarning, match="is sharded, but"):
        assert_close(jax.jit(torch2jax(torch.sin))(x), jnp.sin(x))


def test_an_export_for_cuda_needs_concrete_shapes(by_platform):
    f = jax.jit(torch2jax(torch.sin, output_shapes=lambda x: x))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), jnp.float32)
    with pytest.raises(TypeError, match="Export with concrete shapes"):
        jax.export.export(f, platforms=["cuda"])(batch)
