"""Libraries whose own containers and tensor classes are what users pass in."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor

from torch2jax import check, t2j, torch2jax, tree_j2t, tree_t2j, wrap_module

pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")]


@pytest.fixture
def tensordict():
    return pytest.importorskip("tensordict")


def particles(tensordict):
    inner = tensordict.TensorDict({"velocity": torch.randn(4, 3)}, [4])
    return tensordict.TensorDict(
        {"position": torch.randn(4, 3), "inner": inner, "name": "gas"}, [4]
    )


def advance(td):
    assert td["name"] == "gas" and td.batch_size == td["position"].shape[:-1]
    td["position"] = td["position"] + td["inner", "velocity"].sin()
    return td


def test_a_tensordict_is_an_argument_and_a_result(tensordict, jit):
    td = particles(tensordict)
    f, expected = torch2jax(advance), advance(td.clone())
    for out in (f(td), *(jit(f)(tree_t2j(td)) for _ in range(3))):
        assert isinstance(out, tensordict.TensorDict) and out.batch_size == (4,)
        assert out["name"] == "gas" and isinstance(out["position"], jax.Array)
        assert_close(out["position"], expected["position"])
    assert_close(tree_j2t(out)[1:]["position"], expected["position"][1:])
    assert jax.eval_shape(f, tree_t2j(td))["position"].shape == (4, 3)
    assert check(f, td)


def test_a_tensordict_is_the_carry_of_a_scan(tensordict, jit):
    td, step = particles(tensordict), torch2jax(advance)

    def loss(td):
        last, path = jax.lax.scan(lambda td, _: (step(td),) * 2, td, length=3)
        assert path.batch_size == (3, 4)
        again = jax.lax.map(step, path)
        return (last["position"] ** 2).sum() + again["position"][0].sum()

    grads = jit(jax.grad(loss))(tree_t2j(td))
    leaves = [td["position"].requires_grad_(), td["inner", "velocity"].requires_grad_()]
    second = advance(advance(td.copy()))
    total = advance(second.copy())["position"].square().sum() + second["position"].sum()
    found = [grads["position"], grads["inner", "velocity"]]
    assert_close(found, torch.autograd.grad(total, leaves))


@pytest.mark.parametrize("batch", [4, 3])  # With 3, the shapes alone do not tell the axes apart.
def test_vmap_maps_the_batch_of_a_tensordict(tensordict, batch, jit):
    net = tensordict.nn.TensorDictModule(torch.nn.Linear(3, 2), ["observation"], ["action"])
    td = tensordict.TensorDict({"observation": torch.randn(batch, 3)}, [batch])
    apply, params, state = wrap_module(net)
    policy = lambda td: apply(params, state, td)[0]
    out = jit(jax.vmap(policy))(tree_t2j(td))
    assert out.batch_size == (batch,)
    assert_close(out["action"], net(td.copy())["action"])
    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jit(jacobian(lambda td: policy(td)["action"].sum(0)))(tree_t2j(td))
        assert_close(found["observation"][:, 0], net.module.weight)


def test_jax_may_change_the_shapes_in_a_tensordict(tensordict):
    td = tree_t2j(tensordict.TensorDict({"a": torch.ones(4, 3), "b": torch.ones(4, 2)}, [4]))
    for change in (jnp.sum, jnp.ravel, lambda x: x[..., None], lambda _: 0, lambda _: object()):
        assert jax.tree.structure(jax.tree.map(change, td)) == jax.tree.structure(td)
    step = jax.vmap(
        torch2jax(lambda td: td.apply(lambda x: 2 * x)), [jax.tree.map(lambda _: 0, td)]
    )
    assert jax.lax.fori_loop(0, 3, lambda _, td: step(td), td)["b"].sum() == 64


def test_jax_arrays_may_be_put_into_a_tensordict(tensordict, jit):
    step = torch2jax(lambda td: td.set("x", td["x"] * td["action"]))

    def rollout(x, actions):
        def body(td, action):
            td["action"] = action
            return step(td), None

        start = tensordict.TensorDict({"x": x, "action": actions[0], "name": "arm"}, [3])
        return jax.lax.scan(body, start, actions)[0]["x"].sum()

    x, actions = normal(0, 3), normal(1, 4, 3)
    expected = jax.grad(lambda x, actions: (x * actions.prod(0)).sum(), (0, 1))(x, actions)
    assert_close(jit(jax.grad(rollout, (0, 1)))(x, actions), expected)


def test_the_size_of_an_empty_tensordict_counts(tensordict):
    reset = torch2jax(lambda td: td.set("x", torch.ones(td.batch_size)))
    assert [reset(tensordict.TensorDict({}, [n]))["x"].shape for n in (2, 3)] == [(2,), (3,)]


def test_a_tensorclass_crosses_both_ways(tensordict, jit):
    @tensordict.tensorclass
    class Body:
        mass: torch.Tensor
        label: str

    f = torch2jax(lambda body: Body(body.mass**2, body.label + "!", batch_size=body.batch_size))
    body = Body(torch.arange(3.0), "a", batch_size=[3])
    for out in (f(body), jit(jax.vmap(f))(tree_t2j(body))):
        assert type(out) is Body and out.label == "a!" and out.mass.tolist() == [0, 1, 4]


def test_poses_are_composed_as_poses(jit):
    pp = pytest.importorskip("pypose")
    a, b, points = pp.randn_SE3(2), pp.randn_SE3(2), normal(0, 2, 3)
    compose = lambda a, b, points: (a * b).Act(points)
    f = torch2jax(compose)
    assert_close(torch2jax(lambda a, b: a * b)(a, b), (a * b).tensor())
    assert_close(jit(lambda p: f(a, b, p))(points), compose(a, b, tensor(points)))

    by_example = torch2jax(compose, a, b)
    grads = jit(jax.grad(lambda *args: by_example(*args).sum(), (0, 2)))(t2j(a), t2j(b), points)
    leaves = [a.clone().requires_grad_(), tensor(points, True)]
    expected = torch.autograd.grad(compose(leaves[0], b, leaves[1]).sum(), leaves)
    assert_close(grads, [torch.Tensor.as_subclass(g, torch.Tensor) for g in expected])
    rows = jit(jax.vmap(by_example))(t2j(a), t2j(b), points)
    assert_close(rows, compose(a, b, tensor(points)))


def test_an_image_keeps_its_affine(jit):
    monai = pytest.importorskip("monai")
    resample = monai.transforms.Spacing(pixdim=(1.0, 1.0))
    f = torch2jax(lambda image, gain: resample(image) * gain)
    for spacing in (2.0, 0.5, 2.0):
        affine = torch.diag(torch.tensor([spacing, spacing, 1.0]))
        image = monai.data.MetaTensor(torch.rand(1, 5, 5), affine=affine)
        expected = resample(image.clone()).as_tensor()
        assert_close(jit(lambda gain, image=image: f(image, gain))(jnp.array(2.0)), 2 * expected)
        slope = jit(jax.grad(lambda gain, image=image: f(image, gain).sum()))(jnp.array(2.0))
        assert_close(slope, expected.sum())
        assert not image.applied_operations
    assert check(f, image, jnp.array(2.0))


def test_an_edge_index_keeps_its_class(jit):
    pyg = pytest.importorskip("torch_geometric")

    def spread(edges, x):
        return edges.matmul(x) + x[edges[0]].sum() * edges.is_sorted_by_row

    f, x = torch2jax(spread), normal(0, 3, 2)
    for pairs in ([[0, 1, 2], [1, 2, 0]], [[0, 0, 1], [1, 2, 2]]):
        edges = functools.partial(pyg.EdgeIndex, pairs, sparse_size=(3, 3), sort_order="row")
        ours, plain = (functools.partial(g, edges()) for g in (f, spread))
        assert_close(jit(ours)(x), plain(tensor(x)))
        expected = torch.autograd.functional.jacobian(plain, tensor(x))
        assert_close(jit(jax.jacrev(ours))(x), expected)
