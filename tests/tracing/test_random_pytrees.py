import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_code import DTYPES

from torch2jax import torch2jax

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

arrays = st.tuples(
    st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=3), st.sampled_from(DTYPES)
).map(lambda spec: np.random.default_rng(0).integers(1, 100, spec[0]).astype(jnp.dtype(spec[1])))
trees = st.recursive(
    arrays | st.none(),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)
LAYOUTS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[..., ::2] if x.ndim else x,
    lambda x: x[1:] if x.ndim else x,
]


@pytest.mark.filterwarnings("ignore:The use of `x.T`", "ignore:Tensor.T is deprecated")
@hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
@hypothesis.given(trees, st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_random_pytrees_cross_bit_for_bit(tree, before, after):
    tree = jax.tree.map(before, tree)
    with jax.enable_x64(True):
        f = torch2jax(lambda tree: jax.tree.map(after, tree))
        results = [f(tree), jax.jit(f)(tree)]
    describe = lambda x: (x.shape, x.dtype, np.asarray(x).tobytes())
    for result in results:
        assert jax.tree.map(describe, result) == jax.tree.map(lambda x: describe(after(x)), tree)
