import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import NamedSharding, P
from jax.sharding import AxisType
from support import assert_close, normal
from torch_code import OldSine

from torch2jax import torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")

W, XS = np.asarray(normal(0, 3, 3)), np.asarray(normal(1, 8, 3))


@pytest.fixture(autouse=True)
def on_four_cpus():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_mesh(kind, shape=(4,)):
    names = ("x", "y")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def layer(sine):
    return lambda w, x: sine(x @ w)


def scanned(f):
    return lambda w, x: jax.lax.scan(lambda x, _: (f(w, x), None), x, length=3)[0]


def total(f):
    return lambda *args: (f(*args) ** 2).sum()


@pytest.mark.parametrize("sine", [torch.sin, OldSine.apply])
@pytest.mark.parametrize(
    "inner", [lambda f: f, scanned, jax.checkpoint, lambda f: jax.vmap(f, (None, 0))]
)
def test_every_transformation_through_shard_map(mesh, sine, inner):
    def everything(f):
        sharded = jax.shard_map(inner(f), mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
        grad = jax.grad(total(sharded), (0, 1))
        within = jax.shard_map(
            jax.grad(total(inner(f))), mesh=mesh, in_specs=(P(), P("x")), out_specs=P()
        )
        run = lambda *args: (sharded(*args), within(*args), jax.jvp(grad, args, args))
        with jax.set_mesh(mesh):
            return jax.jit(run)(put(mesh, W), put(mesh, XS, "x"))

    assert_close(everything(torch2jax(layer(sine))), everything(layer(jnp.sin)), 1e-4)


def test_a_module_shared_by_all_devices_is_right_every_time(mesh):
    apply, params, state = wrap_module(torch.nn.Linear(3, 3, bias=False))
    f = lambda w, x: apply({"weight": w[0]}, state, x)[0]
    step = jax.jit(
        jax.shard_map(
            jax.value_and_grad(lambda w, x: jax.lax.psum(total(f)(w, x), "x")),
            mesh=mesh,
            in_specs=P("x"),
            out_specs=(P(), P("x")),
        )
    )
    for seed in range(50):
        ws = np.asarray(normal(seed, 4, *params["weight"].shape))
        dense = lambda ws: (jnp.einsum("dij,dbj->dbi", ws, XS.reshape(4, 2, 3)) ** 2).sum()
        assert_close(
            step(put(mesh, ws, "x"), put(mesh, XS, "x")), jax.value_and_grad(dense)(ws), 1e-4
        )


def test_pmap():
    run = lambda f: jax.pmap(jax.value_and_grad(total(f)), in_axes=(None, 0), backend="cpu")(
        W, XS[:4]
    )
    assert_close(run(torch2jax(layer(torch.sin))), run(layer(jnp.sin)))


@pytest.mark.parametrize("set_mesh", [False, True])
@pytest.mark.parametrize("declared", [None, jax.ShapeDtypeStruct((3,), "float32")])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f, (None, 0)),
        lambda f: jax.vmap(jax.value_and_grad(total(f)), (None, 0)),
        lambda f: jax.value_and_grad(total(jax.vmap(f, (None, 0))), (0, 1)),
        lambda f: lambda *args: jax.jvp(jax.grad(total(jax.vmap(f, (None, 0)))), args, args),
    ],
)
def test_vmap_over_a_sharded_axis_stays_sharded(mesh, transform, declared, set_mesh):
    rows = set()

    def seen(w, x):
        rows.add(torch.func.debug_unwrap(x).shape)
        return torch.sin(x @ w)

    args = put(mesh, W), put(mesh, XS, "x")
    with jax.set_mesh(mesh if set_mesh else None):
        compiled = (
            jax.jit(transform(torch2jax(seen, output_shapes=declared))).lower(*args).compile()
        )
        # With `declared`, the first run looks for state in `rows`, on a single row.
        jax.block_until_ready(compiled(*args))
        rows.clear()
        assert_close(compiled(*args), jax.jit(transform(layer(jnp.sin)))(*args), 1e-4)
    assert rows == {(2, 3)} and "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_two_vmaps_over_two_mesh_axes(kind, jit):
    mesh = make_mesh(kind, (2, 2))
    table = lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None))
    run = lambda f: jax.value_and_grad(total(table(f)), (0, 1))
    ws = np.stack([W, 2 * W])
    with jax.set_mesh(mesh):
        found = jit(run(torch2jax(layer(torch.sin))))(put(mesh, ws, "y"), put(mesh, XS, "x"))
    assert_close(found, run(layer(jnp.sin))(ws, XS), 1e-4)


@pytest.mark.parametrize("declared", [None, jax.ShapeDtypeStruct((8, 3), "float32")])
def test_a_function_that_mixes_rows_is_never_split(mesh, jit, declared):
    f = torch2jax(lambda x: x.softmax(0), output_shapes=declared)
    assert_close(jit(f)(put(mesh, XS, "x")), jax.nn.softmax(XS, 0))
    with jax.set_mesh(mesh):
        grad = jit(jax.grad(total(f)))(put(mesh, XS, "x"))
    assert_close(grad, jax.grad(total(lambda x: jax.nn.softmax(x, 0)))(XS))


@pytest.mark.parametrize("manual", [{"x"}, {"x", "y"}])
def test_shard_map_over_some_or_all_axes_with_output_shapes(manual):
    mesh = make_mesh(AxisType.Auto, (2, 2))
    f = torch2jax(lambda x: x.softmax(0), output_shapes=lambda x: x)
    sharded = jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names=manual)
    expected = jax.nn.softmax(XS.reshape(2, 4, 3), 1).reshape(8, 3)
    assert_close(jax.jit(sharded)(put(mesh, XS, ("x", "y"))), expected)


def test_replicas_of_a_random_result_agree(mesh):
    noisy = jax.jit(torch2jax(lambda x: x + torch.rand(3)))(put(mesh, XS, "x"))
    assert len(np.unique(np.round(np.asarray(noisy) - XS, 4), axis=0)) == 1
    copies = jax.jit(torch2jax(torch.rand_like), out_shardings=NamedSharding(mesh, P()))(
        put(mesh, XS)
    )
    assert len(np.unique([shard.data for shard in copies.addressable_shards], axis=0)) == 1


@pytest.mark.parametrize("declared", [None, jax.ShapeDtypeStruct((8, 3), "float32")])
def test_out_specs_runs_once_per_shard(jit, declared):
    mesh = make_mesh(AxisType.Explicit)
    f = torch2jax(lambda w, x: (x @ w).softmax(0), out_specs=P("x"), output_shapes=declared)
    blockwise = lambda w, x: jax.nn.softmax((x @ w).reshape(4, 2, 3), 1).reshape(8, 3)
    args = put(mesh, W), put(mesh, XS, "x")
    assert jit(f)(*args).sharding.spec[0] == "x"
    assert_close(jit(f)(*args), blockwise(W, XS))
    with jax.set_mesh(mesh):
        found = jit(jax.grad(total(f), (0, 1)))(*args)
    assert_close(found, jax.grad(total(blockwise), (0, 1))(W, XS))


@pytest.mark.parametrize("declared", [None, jax.ShapeDtypeStruct((8, 3), "float32")])
def test_out_specs_on_an_auto_mesh(jit, declared):
    mesh = make_mesh(AxisType.Auto)
    f = torch2jax(lambda w, x: (x @ w).softmax(0), out_specs=P("x"), output_shapes=declared)
    found = jit(f)(put(mesh, W), put(mesh, XS, "x"))
    assert found.sharding.spec[0] == "x"
    assert_close(found, jax.nn.softmax((XS @ W).reshape(4, 2, 3), 1).reshape(8, 3))
    with pytest.raises(NotImplementedError, match=r"Explicit mesh, or jax\.shard_map"):
        jax.jit(jax.grad(total(f)))(put(mesh, W), put(mesh, XS, "x"))


def test_keys_and_the_tape_work_per_device(mesh):
    calls = []
    wrapped = torch2jax(lambda x: calls.append(1) or torch.nn.functional.dropout(x))

    def shard(x):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("x"))
        y, pull = jax.vjp(lambda x: wrapped(x, rng=key), x)
        return y, pull(x)[0]

    run = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    ones = put(mesh, np.ones((4, 64), "float32"), "x")
    jax.block_until_ready(run(ones))
    calls.clear()
    mask, grad = jax.block_until_ready(run(ones))
    assert len(calls) == 4
    keys = [jax.random.fold_in(jax.random.key(0), index) for index in range(4)]
    assert_close(
        [mask, grad], [np.concatenate([wrapped(jnp.ones((1, 64)), rng=k) for k in keys])] * 2
    )


def test_shard_map_knows_that_each_device_draws_its_own(mesh):
    noisy = jax.shard_map(torch2jax(torch.rand_like), mesh=mesh, in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(noisy)(put(mesh, W))
