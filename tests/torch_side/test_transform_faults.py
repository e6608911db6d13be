"""What `torch.vmap` and `torch.func` get wrong without an error, and plain torch gets right."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, normal, tensor
from torch.autograd.functional import hessian, jacobian

from torch2jax import FallbackWarning, check, torch2jax
from torch2jax._torch import remedies

pytestmark = pytest.mark.usefixtures("x64")


def each_row(plain):
    def rows(f, *args):
        return torch.stack([plain(f, *row) for row in zip(*args, strict=True)])

    return rows


def by_first(derivative):
    return lambda f, x, *rest: derivative(lambda x: f(x, *rest), x)


def squares(f):
    return lambda *args: (f(*args) ** 2).sum()


# Each is a pair: in JAX, and in plain torch. Derivatives are by the first argument.
HESSIAN = jax.hessian, by_first(hessian)
VMAP_OF_HESSIAN = lambda f: jax.vmap(jax.hessian(f)), each_row(by_first(hessian))
VMAP_OF_JACREV = lambda f: jax.vmap(jax.jacrev(f)), each_row(by_first(jacobian))
GRAD_OF_VMAP = (
    lambda f: jax.grad(squares(jax.vmap(f))),
    each_row(lambda f, *args: by_first(jacobian)(squares(f), *args)),
)
GRAD_OF_VMAP_OVER_SECOND = (
    lambda f: jax.grad(squares(jax.vmap(f, (None, 0)))),
    lambda f, x, rows: sum(by_first(jacobian)(squares(f), x, row) for row in rows),
)


class Fault(NamedTuple):
    operator: str
    transformation: tuple[Callable, Callable]
    function: Callable
    arguments: Callable

    def sides(self):
        (transformed, plain), args = self.transformation, self.arguments()
        compiled = jax.jit(transformed(torch2jax(self.function)))
        return lambda: compiled(*args), plain(self.function, *map(tensor, args))

    def first_row(self):
        shared = {HESSIAN: 1, GRAD_OF_VMAP_OVER_SECOND: 1}.get(self.transformation, 0)
        args = self.arguments()
        return [*args[:shared], *(rows[0] for rows in args[shared:])]


def neo_hookean(deformation):
    volume = torch.det(deformation)
    return (deformation.square().sum() - 3) / 2 - volume.log() + (volume - 1).square()


def rotation(size):
    return jnp.asarray(np.linalg.qr(normal(0, size, size))[0])


def matrices():
    return normal(0, 2, 4, 4) + 3 * jnp.eye(4)


def tables():
    return normal(0, 3, 5, 2), jnp.array([[0, 1, 1, 4], [1, 2, 4, 4], [1, 1, 1, 3]])


def ties():
    return [jnp.array([[1.0, 3, 3, 1], [2, 2, 2, 5]])]


FAULTS = {
    "det at the identity": Fault("linalg_det", HESSIAN, torch.linalg.det, lambda: [jnp.eye(3)]),
    "det at a rotation": Fault("linalg_det", HESSIAN, torch.linalg.det, lambda: [rotation(6)]),
    "neo-Hookean energy": Fault("det", HESSIAN, neo_hookean, lambda: [rotation(3)]),
    "inverse by solve": Fault(
        "linalg_lu_solve",
        VMAP_OF_JACREV,
        lambda b, a: torch.linalg.solve(a, b),
        lambda: [normal(1, 2, 4), matrices()],
    ),
    "slogdet": Fault(
        "linalg_lu_solve", VMAP_OF_HESSIAN, lambda a: a.slogdet()[1], lambda: [matrices()]
    ),
    "solve": Fault(
        "linalg_lu_solve",
        VMAP_OF_HESSIAN,
        squares(torch.linalg.solve),
        lambda: [matrices(), normal(1, 2, 4)],
    ),
    "padding_idx": Fault(
        "embedding", GRAD_OF_VMAP, lambda w, i: F.embedding(i, w, padding_idx=1), tables
    ),
    "scale_grad_by_freq": Fault(
        "embedding",
        GRAD_OF_VMAP_OVER_SECOND,
        lambda w, i: F.embedding(i, w, scale_grad_by_freq=True),
        lambda: [tables()[0][0], tables()[1]],
    ),
    "select_scatter": Fault(
        "select_scatter",
        GRAD_OF_VMAP,
        lambda source, x: torch.select_scatter(x, source, -1, -2),
        lambda: [normal(0, 2, 3), normal(1, 2, 3, 4)],
    ),
    "index_fill": Fault(
        "index_fill.int_Tensor",
        GRAD_OF_VMAP_OVER_SECOND,
        lambda value, index: torch.ones(4).double().index_fill(0, index, value),
        lambda: [normal(1), jnp.array([[0, 2], [1, 3]])],
    ),
    "max of ties": Fault("max", GRAD_OF_VMAP, torch.max, ties),
    "min of ties": Fault("min", GRAD_OF_VMAP, torch.min, ties),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_result_is_plain_torchs(name):
    found, expected = FAULTS[name].sides()
    for _ in range(3):
        assert_close(found(), expected, 1e-9)


# Torch 2.16 has mended `det` at invertible matrices. The row stays for the singular ones.
UNMENDED = [
    name
    for name, fault in FAULTS.items()
    if torch.__version__ < "2.15" or fault.operator not in ("det", "linalg_det")
]


@pytest.mark.parametrize("name", UNMENDED)
def test_torch_still_needs_the_row(name):
    """Once this fails on the oldest supported torch, delete the row."""
    with remedies.without(FAULTS[name].operator):
        found, expected = FAULTS[name].sides()
        # The audit of a second backward may notice the NaN. Its FallbackWarning is an error here.
        with pytest.raises((AssertionError, jax.errors.JaxRuntimeError)):
            assert_close(found(), expected, 1e-6)


@pytest.mark.parametrize("name", UNMENDED)
def test_check_catches_the_fault(name):
    fault = FAULTS[name]
    assert (report := check(torch2jax(fault.function), *fault.first_row())), report
    with remedies.without(fault.operator):
        assert not (report := check(torch2jax(fault.function), *fault.first_row())), report


def laplace(a):
    """The determinant by expansion in minors, of a matrix of anything."""
    if len(a) == 1:
        return a[0, 0]
    return sum((-1) ** j * a[0, j] * laplace(np.delete(a[1:], j, 1)) for j in range(len(a)))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_three_derivatives_of_det_at_every_rank(size, dtype):
    def matrix(seed):
        return np.asarray(normal(seed, size, size) + (dtype is complex and 1j * rotation(size)))

    direction, det = matrix(2), torch2jax(torch.linalg.det)

    def along(f):
        return lambda a: jax.jvp(f, [a], [direction])[1]

    found = jax.jit(lambda a: [along(det)(a), along(along(det))(a), along(along(along(det)))(a)])
    for rank in range(size + 1):
        point = matrix(0)[:, :rank] @ matrix(1)[:rank]
        line = np.vectorize(lambda *both: np.polynomial.Polynomial(both), [object])(
            point, direction
        )
        assert_close(found(point), [laplace(line).deriv(n)(0.0) for n in (1, 2, 3)], 1e-8)


def test_torch_still_needs_the_row_for_a_singular_det():
    with (
        remedies.without("linalg_det"),
        pytest.raises((AssertionError, jax.errors.JaxRuntimeError)),
    ):
        test_three_derivatives_of_det_at_every_rank(3, float)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks the function")
def test_a_function_of_torchs_that_asks_which_inputs_need_gradients():
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)
    loss = lambda x, w: F.linear_cross_entropy(x, w, torch.tensor([1, 0, 2]), options=options)
    xs, w = normal(0, 2, 3, 4), normal(1, 5, 4)
    leaves = [tensor(xs).requires_grad_(), tensor(w).requires_grad_()]
    expected = torch.autograd.grad(sum(loss(x, leaves[1]) for x in leaves[0]), leaves)
    batched = jax.vmap(torch2jax(loss), (0, None))
    gradient = jax.jit(jax.grad(lambda *args: batched(*args).sum(), (0, 1)))
    with pytest.warns(FallbackWarning):
        assert_close([gradient(xs, w) for _ in range(3)], [expected] * 3, 1e-6)


@pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
def test_a_running_variance_is_updated_when_only_the_mean_has_rows():
    def variance_after(x, mean):
        variance = torch.ones_like(x[0])
        F.batch_norm(x, mean.clone(), variance, training=True)
        return variance

    x, means = normal(0, 5, 3), normal(1, 2, 3)
    expected = torch.stack([variance_after(tensor(x), mean) for mean in tensor(means)])
    batch = lambda: jax.vmap(torch2jax(variance_after), (None, 0))(x, means)
    assert_close([batch() for _ in range(3)], [expected] * 3, 1e-9)
    with remedies.without("batch_norm"), pytest.raises(AssertionError):  # Torch still needs it.
        assert_close(batch(), expected, 1e-6)
