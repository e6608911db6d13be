"""The transformations under test: each in JAX, and as a loop over rows of the reference.

`f(x, fixed)` takes two dicts of arrays and returns a vector. Jacobians are taken along `ROWS`
random directions and not along a whole basis, which is the same nest of `vmap`, `jvp` and `vjp`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from conformance.cases import ROWS

# An argument's mask says which of the vmaps map it. Arrays are named "<mask> <anything>".
OUTER, INNER = 1, 2
EACH = range(ROWS)


class Column(NamedTuple):
    name: str
    depth: int  # How many vmaps map the arguments.
    order: int  # Of the derivative.
    by_argument: bool  # Whether the answer is shaped like `x`, and not like the result.
    cotangents: object  # Which of the reference's directions it gets, as an index.
    tangents: object
    transformed: Callable  # (f, x, fixed, cotangents, tangents) -> answer
    expected: Callable  # From a function that gives the reference's row (i, j).
    sums_rows: bool = False  # Whether an argument without rows gets the sum of theirs.
    audited: bool = False  # Whether finite differences are asked even if the two sides agree.
    alone: bool = False  # Whether one task also goes through the bridge with nothing around it.


def _value(f, x, fixed, c, t):
    return f(x, fixed)


def _grad(f, x, fixed, c, t):
    return jax.vjp(lambda x: f(x, fixed), x)[1](c)[0]


def _jvp(f, x, fixed, c, t):
    return jax.jvp(lambda x: f(x, fixed), [x], [t])[1]


def _jvp_of_grad(f, x, fixed, c, t):
    return jax.jvp(lambda x: _grad(f, x, fixed, c, t), [x], [t])[1]


def _grad_of_jvp(f, x, fixed, c, t):
    return jax.vjp(lambda x: _jvp(f, x, fixed, c, t), x)[1](c)[0]


def _grad_of_grad(f, x, fixed, c, t):
    return jax.vjp(lambda x: _grad(f, x, fixed, c, t), x)[1](t)[0]


def _jacrev(f, x, fixed, c, t):
    return jax.vmap(jax.vjp(lambda x: f(x, fixed), x)[1])(c)[0]


def _jacfwd(f, x, fixed, c, t):
    return jax.vmap(lambda t: _jvp(f, x, fixed, c, t))(t)


def _jacfwd_of_jacfwd(f, x, fixed, c, t):
    return _jacfwd(lambda x, fixed: _jacfwd(f, x, fixed, c, t), x, fixed, c, t)


def _hessian(f, x, fixed, c, t):
    return _jacfwd(lambda x, fixed: _jacrev(f, x, fixed, c, t), x, fixed, c, t)


def _vmap(transformed, level=OUTER, cotangents=None):
    def mapped(f, x, fixed, c, t):
        axes = [{name: 0 if int(name[0]) & level else None for name in d} for d in (x, fixed)]
        each = lambda x, fixed, c: transformed(f, x, fixed, c, t)
        return jax.vmap(each, (*axes, cotangents))(x, fixed, c)

    return mapped


def _grad_of_vmap(f, x, fixed, c, t):
    return _grad(lambda x, fixed: _vmap(_value)(f, x, fixed, c, t), x, fixed, c, t)


_FEW, _GRID = slice(ROWS), np.arange(ROWS * ROWS).reshape(ROWS, ROWS)
_product = lambda row: row().hessian_product(0, 0)
_gradients = lambda row: [row(i).pull(i) for i in EACH]

# fmt: off
COLUMNS = [
    Column("value", 0, 0, False, None, None, _value, lambda row: row().value()),
    Column("grad", 0, 1, True, 0, None, _grad, lambda row: row().pull(0)),
    Column("jvp", 0, 1, False, None, 0, _jvp, lambda row: row().push(0), audited=True),
    Column("jacrev", 0, 1, True, _FEW, None, _jacrev, lambda row: [row().pull(c) for c in EACH]),
    Column("vmap", 1, 0, False, None, None, _vmap(_value),
           lambda row: [row(i).value() for i in EACH]),
    Column("vmap(vmap)", 2, 0, False, None, None, _vmap(_vmap(_value, INNER)),
           lambda row: [[row(i, j).value() for j in EACH] for i in EACH]),
    Column("vmap(grad)", 1, 1, True, _FEW, None, _vmap(_grad, cotangents=0), _gradients),
    Column("grad(vmap)", 1, 1, True, _FEW, None, _grad_of_vmap, _gradients, sums_rows=True,
           alone=True),
    Column("vmap(vmap(grad))", 2, 1, True, _GRID, None, _vmap(_vmap(_grad, INNER, 0), OUTER, 0),
           lambda row: [[row(i, j).pull(ROWS * i + j) for j in EACH] for i in EACH]),
    Column("vmap(jacrev)", 1, 1, True, _FEW, None, _vmap(_jacrev),
           lambda row: [[row(i).pull(c) for c in EACH] for i in EACH]),
    Column("vmap(jacfwd)", 1, 1, False, None, _FEW, _vmap(_jacfwd),
           lambda row: [[row(i).push(t) for t in EACH] for i in EACH]),
    Column("jvp(grad)", 0, 2, True, 0, 0, _jvp_of_grad, _product, audited=True, alone=True),
    Column("grad(jvp)", 0, 2, True, 0, 0, _grad_of_jvp, _product),
    Column("grad(grad)", 0, 2, True, 0, 0, _grad_of_grad, _product),
    Column("jacfwd(jacfwd)", 0, 2, False, None, _FEW, _jacfwd_of_jacfwd,
           lambda row: [[row().push_twice(t, u) for t in EACH] for u in EACH]),
    Column("vmap(hessian)", 1, 2, True, _FEW, _FEW, _vmap(_hessian),
           lambda row: [[[row(i).hessian_product(c, t) for c in EACH] for t in EACH]
                        for i in EACH]),
]
# fmt: on
