"""`BCOO` and `BCSR` arguments and results, against the same work on dense JAX arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.sparse import BCOO, BCSR
from support import assert_close, normal, run_script

from torch2jax import check, load_into, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")

SHAPE = (3, 4)
# Unsorted, with a duplicate and with padding. The padding's value is not zero.
MESSY = np.array([[2, 1], [0, 3], [3, 4], [2, 1], [1, 0], [0, 0]], "int32")
COLUMNS, POINTERS = np.array([3, 0, 0, 1, 1, 2], "int32"), np.array([0, 2, 3, 5], "int32")
MAKERS = {
    "coo": lambda values: BCOO((values, MESSY), shape=SHAPE),
    "csr": lambda values: BCSR((values, COLUMNS, POINTERS), shape=SHAPE),
}


def dense_coo(values):
    return jnp.zeros(SHAPE).at[MESSY[:, 0], MESSY[:, 1]].add(values, mode="drop")


def dense_csr(values):
    return jnp.zeros(SHAPE).at[np.array([0, 0, 1, 2, 2]), COLUMNS[:5]].add(values[:5])


DENSE = {"coo": dense_coo, "csr": dense_csr}
TRANSFORMS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1)),
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, tuple(map(jnp.cos, xs))),
    "hessian": lambda f: jax.hessian(lambda *xs: jnp.sin(f(*xs)).sum()),
    "vmap": lambda f: lambda v, x: jax.vmap(f, (0, None))(jnp.stack([v, v * v]), x),
}


def compare(transform, jit, found, expected):
    found, expected = jit(TRANSFORMS[transform](found)), jax.jit(TRANSFORMS[transform](expected))
    for seed in range(3):
        arguments = normal(seed, 6), normal(seed + 3, 4, 2)
        assert_close(found(*arguments), expected(*arguments), 1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layout", MAKERS)
def test_a_sparse_argument(layout, transform, jit):
    def product(matrix, x):
        assert matrix.layout == getattr(torch, f"sparse_{layout}")
        return (matrix @ x).tanh() + matrix.values().square().sum()

    f = torch2jax(product)
    reference = lambda v, x: jnp.tanh(DENSE[layout](v) @ x) + (DENSE[layout](v) ** 2).sum()
    compare(transform, jit, lambda v, x: f(MAKERS[layout](v), x), reference)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layout", MAKERS)
def test_a_sparse_result(layout, transform):
    def build(values, x):
        values = values * x.sum()
        if layout == "csr":
            parts = [0, 2, 3, 4], [0, 3, 0, 1], values[:4]
            return torch.sparse_csr_tensor(*parts, SHAPE, check_invariants=True)
        indices = [[2, 0, 2, 1], [1, 3, 1, 0]]
        return torch.sparse_coo_tensor(indices, values[:4], SHAPE, check_invariants=True)

    rows, columns = (
        ([0, 0, 1, 2], [0, 3, 0, 1]) if layout == "csr" else ([2, 0, 2, 1], [1, 3, 1, 0])
    )
    f = torch2jax(build)
    assert type(f(jnp.ones(6), jnp.ones((4, 2)))) is {"coo": BCOO, "csr": BCSR}[layout]

    def found(v, x):
        matrix = f(v, x)
        return (matrix if layout == "coo" else matrix.to_bcoo()).todense()

    reference = lambda v, x: jnp.zeros(SHAPE).at[rows, columns].add(v[:4] * x.sum())
    compare(transform, jax.jit, found, reference)


@pytest.mark.parametrize("kind", [BCOO, BCSR])
@pytest.mark.parametrize(("n_batch", "n_dense"), [(0, 1), (1, 0), (1, 1), (2, 0)])
def test_batch_and_dense_axes_cross_both_ways(kind, n_batch, n_dense):
    mask = np.array([[1, 0, 1], [0, 1, 0]]).reshape(2, 3, *[1] * n_dense)
    array = normal(0, *[2] * n_batch, 2, 3, *[2] * n_dense) * mask
    matrix = kind.fromdense(array, n_batch=n_batch, n_dense=n_dense, nse=4)
    as_dense, same = jax.jit(torch2jax(lambda m: (m.to_dense(), m)))(matrix)
    assert_close([as_dense, same.todense()], [array, array])


def test_vmap_over_matrices_with_different_patterns(jit):
    arrays = normal(0, 3, *SHAPE) * (normal(1, 3, *SHAPE) > 0)
    f, x = torch2jax(lambda m, x: (m @ x, 2 * m)), normal(2, 4, 2)
    product, doubled = jit(jax.vmap(f, (0, None)))(BCOO.fromdense(arrays, n_batch=1), x)
    assert_close([product, doubled.todense()], [arrays @ x, 2 * arrays])


def test_a_batched_csr_with_unequal_counts_is_refused():
    matrix = BCSR.fromdense(jnp.array([[[1.0, 1.0]], [[1.0, 0.0]]]), n_batch=1)
    with pytest.raises(RuntimeError, match="from 1 to 2 entries"):
        torch2jax(lambda m: m.to_dense())(matrix)


def test_a_write_to_the_values_is_kept_or_refused():
    def doubled(matrix):
        matrix.values().mul_(2)
        return matrix.to_dense().sum()

    f = lambda values: torch2jax(doubled)(MAKERS["coo"](values))
    assert f(jnp.ones(6)) == 10
    with pytest.raises(RuntimeError, match="writes to the values"):
        jax.grad(f)(jnp.ones(6))


def test_a_matrix_without_entries():
    empty = BCOO.fromdense(jnp.zeros(SHAPE))
    product, same = jax.jit(torch2jax(lambda m, x: (m @ x, m)))(empty, jnp.ones((4, 1)))
    assert_close([product, same.todense()], [np.zeros((3, 1)), np.zeros(SHAPE)])


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_a_number_of_entries_that_depends_on_values(kind):
    sparsify = torch.Tensor.to_sparse if kind is BCOO else torch.Tensor.to_sparse_csr
    arrays = [jnp.eye(3), jnp.eye(3) * jnp.arange(3), jnp.ones((3, 3))]
    room = jax.eval_shape(lambda x: kind.fromdense(x, nse=9), arrays[0])
    for f in (torch2jax(sparsify), jax.jit(torch2jax(sparsify, output_shapes=room))):
        assert_close([f(x).todense() for x in arrays], arrays)
    with pytest.raises(RuntimeError, match=r"output has 9 entries, but has room for 3"):
        jax.block_until_ready(jax.jit(torch2jax(sparsify, torch.eye(3)))(arrays[2]))


class GraphNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)

    def forward(self, graph, x):
        hidden = torch.sparse.mm(graph["edges"], self.first(x)).tanh()
        return torch.sparse.mm(graph["edges"], self.second(hidden)).square().mean()


def test_a_graph_network_gives_plain_torchs_gradients(jit):
    net, x = GraphNetwork(), normal(0, 5, 2)
    edges = BCOO.fromdense(normal(1, 5, 5) * (normal(2, 5, 5) > 0))
    apply, params, state = wrap_module(net)
    loss = lambda params, edges: apply(params, state, {"edges": edges}, x)[0]
    found = jit(jax.grad(loss, (0, 1), allow_int=True))(params, edges)

    weights = torch.tensor(np.asarray(edges.data), requires_grad=True)
    indices = torch.tensor(np.asarray(edges.indices.T))
    adjacency = torch.sparse_coo_tensor(indices, weights, (5, 5), check_invariants=True)
    net({"edges": adjacency}, torch.tensor(np.asarray(x))).backward()
    assert_close(found[0], {name: p.grad for name, p in net.named_parameters()})
    assert_close(found[1].data, weights.grad)
    assert check(apply, params, state, {"edges": edges}, x).ok


@pytest.mark.slow
def test_jaxs_sparse_module_is_imported_only_when_needed():
    run_script("""
        import sys
        torch2jax(lambda x: {"y": x})(jnp.ones(1))
        assert "jax.experimental.sparse" not in sys.modules
    """)


class GraphLayer(torch.nn.Linear):
    def __init__(self, adjacency, step=lambda adjacency: adjacency):
        super().__init__(2, 2)
        self.register_buffer("adjacency", adjacency)
        self.step = step

    def forward(self, x):
        self.adjacency = self.step(self.adjacency)
        return torch.sparse.mm(self.adjacency, super().forward(x)).tanh().sum()


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_is_a_constant(layout, jit):
    net, x = GraphLayer(torch.rand(4, 4).tril().to_sparse(layout=layout)), normal(0, 4, 2)
    apply, params, state = wrap_module(net)
    net(torch.tensor(np.asarray(x))).backward()
    net.adjacency.mul_(2)
    grad = jit(jax.grad(lambda params: apply(params, state, x)[0]))
    assert_close([grad(params) for _ in range(3)], [[net.bias.grad, net.weight.grad]] * 3)
    assert state == {}
    load_into(net, params, state)


@pytest.mark.parametrize("step", [lambda matrix: matrix * 2, lambda matrix: matrix.mul_(2)])
def test_an_update_of_a_sparse_buffer_is_refused(step):
    apply, params, state = wrap_module(GraphLayer(torch.eye(4).to_sparse(), step))
    with pytest.raises(RuntimeError, match="changes the sparse buffer adjacency"):
        apply(params, state, normal(0, 4, 2))


@pytest.mark.parametrize("layout", MAKERS)
def test_to_dense_has_second_derivatives(layout):
    f = torch2jax(lambda matrix, x: (matrix.to_dense() @ x).tanh())
    reference = lambda v, x: jnp.tanh(DENSE[layout](v) @ x)
    compare("hessian", jax.jit, lambda v, x: f(MAKERS[layout](v), x), reference)
