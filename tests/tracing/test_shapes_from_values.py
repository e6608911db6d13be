"""Shapes that depend on values, the stand-ins that find shapes under `jit`, and NumPy results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from holders import in_every_holder
from support import assert_close, normal, tensor
from torch import nn
from torch.nn.utils import rnn

from torch2jax import torch2jax, wrap_module

CLOUDS = [scale * normal(0, 6, 3) for scale in (0.2, 1, 100, 0.6, 1)]


def neighbours(x):
    pairs = (torch.cdist(x, x) < 2).triu(1).nonzero()
    return pairs, (x[pairs[:, 0]] - x[pairs[:, 1]]).square().sum(1)


class Neighbours(nn.Linear):
    def __init__(self):
        super().__init__(1, 2)

    def forward(self, x):
        return super().forward(neighbours(x)[1][:, None])


def test_a_neighbour_list_has_its_own_length_in_each_eager_call():
    wrapped = torch2jax(neighbours)
    assert len({len(neighbours(tensor(x))[0]) for x in CLOUDS}) == 4
    for x in CLOUDS:
        assert_close(wrapped(x), neighbours(tensor(x)))


def test_an_eager_gradient_passes_through_a_neighbour_list():
    wrapped = torch2jax(neighbours)
    for x in CLOUDS:
        expected = torch.func.grad(lambda x: neighbours(x)[1].sin().sum())(tensor(x))
        assert_close(jax.grad(lambda x: jnp.sin(wrapped(x)[1]).sum())(x), expected)


def test_a_modules_result_may_change_its_length_too():
    net = Neighbours()
    apply, params, state = wrap_module(net)
    for x in CLOUDS:
        assert_close(apply(params, state, x)[0], net(tensor(x)))
        grads = jax.grad(lambda params, x: apply(params, state, x)[0].sum())(params, x)
        assert_close(grads["weight"], torch.autograd.grad(net(tensor(x)).sum(), net.weight))


def test_a_layers_result_may_change_its_length_too():
    nnx = pytest.importorskip("flax.nnx")
    pytest.importorskip("equinox")
    from torch2jax import equinox, nnx as flax  # isort: skip

    net = Neighbours()
    for layer in (equinox.TorchModule(net), flax.TorchModule(net, rngs=nnx.Rngs(0))):
        for x in CLOUDS:
            assert_close(layer(x), net(tensor(x)))


def test_under_jit_another_length_is_an_error_that_says_to_pad():
    with pytest.raises(Exception, match=r"output\[0\] has shape \(0, 2\)(.|\n)*pad the result"):
        jax.block_until_ready(jax.jit(torch2jax(neighbours))(CLOUDS[2]))


class Packed(nn.Module):
    def __init__(self, is_sorted):
        super().__init__()
        self.rnn, self.is_sorted = nn.LSTM(3, 4, batch_first=True), is_sorted

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), True, self.is_sorted)
        outputs, (last, _) = self.rnn(packed)
        return rnn.pad_packed_sequence(outputs, True, total_length=x.shape[1])[0], last


@in_every_holder
def test_a_packed_sequence_runs_under_jit(hold):
    net, x = Packed(is_sorted=False), normal(0, 3, 5, 3)
    held = hold(net)
    for lengths in ([5, 3, 1], [2, 4, 2], [1, 1, 5]):
        assert_close(held(x, jnp.array(lengths)), net(tensor(x), torch.tensor(lengths)))


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_packed_sequence_has_torchs_gradient_under_jit(is_sorted):
    net, x = Packed(is_sorted), normal(0, 3, 5, 3)
    apply, params, state = wrap_module(net, use_torch_vjp=False)  # `torch.func` cannot pack.
    total = lambda result: result[0].sum() + (result[1] ** 2).sum()
    gradient = jax.jit(jax.grad(lambda params, n: total(apply(params, state, x, n)[0])))
    for lengths in ([5, 3, 1], [4, 2, 2], [5, 5, 5]):
        net.zero_grad()
        total(net(tensor(x), torch.tensor(lengths))).backward()
        expected = {name: weight.grad for name, weight in net.named_parameters()}
        assert_close(gradient(params, jnp.array(lengths)), expected)


def test_indices_that_must_differ_get_stand_ins_that_do():
    def inverse(order):
        if len(order.unique()) < len(order):
            raise ValueError("not a permutation")
        return order.argsort()

    order = jnp.array([2, 0, 3, 1])
    assert_close(jax.jit(torch2jax(inverse))(order), jnp.argsort(order))


@pytest.mark.clients
def test_a_shape_that_stand_ins_got_wrong_names_remedies_that_work():
    pool = pytest.importorskip("torch_geometric.nn").global_mean_pool
    x, graphs = normal(0, 6, 2), jnp.array([0, 0, 1, 1, 1, 2])
    message = r"shape \(3, 2\), but had shape \(1, 2\)(.|\n)*dummy values.*output_shapes="
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(torch2jax(pool))(x, graphs))

    expected = pool(tensor(x), tensor(graphs))
    declared = torch2jax(pool, output_shapes=jax.ShapeDtypeStruct((3, 2), jnp.float32))
    assert_close(jax.jit(declared)(x, graphs), expected)
    assert_close(jax.jit(torch2jax(pool, tensor(x), tensor(graphs)))(x, graphs), expected)
    assert_close(torch2jax(pool)(x, graphs), expected)


def with_numpy(x):
    values = x.detach().cpu().numpy()
    return {"tensor": 2 * x, "sorted": np.sort(values)[::-1], "order": np.argsort(values)}


def test_a_numpy_array_is_a_result(mode):
    reference = lambda x: {"tensor": 2 * x, "sorted": jnp.sort(x)[::-1], "order": jnp.argsort(x)}
    x = normal(0, 5)
    mode.assert_matches(mode.wrap(with_numpy, reference(x)), reference, x)


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")  # `torch.func` has no `.numpy()`.
def test_a_numpy_result_has_no_gradient(jit):
    def loss(x):
        result = torch2jax(with_numpy)(x)
        return (result["tensor"] * result["sorted"]).sum()

    gradient = jit(jax.grad(loss))
    for x in normal(0, 3, 5):
        assert_close(gradient(x), 2 * jnp.sort(x)[::-1])


def test_a_numpy_result_is_not_changed_by_a_later_call(jit):
    kept = np.zeros(3, np.float32)

    def reuse(x):
        kept[:] = x.cpu().numpy()
        return kept

    wrapped, rows = jit(torch2jax(reuse)), normal(0, 4, 3)
    assert_close(jnp.stack([wrapped(row) for row in rows]), rows)


@pytest.mark.parametrize(
    "array",
    [np.float64(1.5), np.array(2), np.eye(2, dtype=bool), np.eye(2)[:, ::-1], np.zeros((0, 3))],
    ids=["scalar", "no axes", "bool", "reversed", "empty"],
)
def test_any_numeric_numpy_result_crosses(array, jit):
    assert_close(jit(torch2jax(lambda x: array))(jnp.ones(1)), array)


def test_a_numpy_result_of_strings_is_named():
    with pytest.raises((TypeError, RuntimeError), match=r"output\['names'\] has dtype"):
        torch2jax(lambda x: {"names": np.array(["a"])})(jnp.ones(1))
