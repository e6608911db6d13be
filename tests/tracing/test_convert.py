import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close
from torch_code import DTYPES, VIEWS

from torch2jax import dtype_t2j, j2t, t2j, tree_j2t, tree_t2j


@pytest.mark.parametrize("via", ["dlpack", "host"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip_keeps_the_bits(dtype, via, x64):
    original = np.array([[1, 2, 4]]).astype(jnp.dtype(dtype))
    there = j2t(jnp.asarray(original), via)
    assert there.dtype == getattr(torch, dtype) and dtype_t2j(there.dtype) == original.dtype
    assert np.asarray(t2j(there, via)).tobytes() == original.tobytes()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_and_alignment(view, copy):
    tensors = VIEWS[view](torch.randn(3, 5, dtype=torch.complex64))
    arrays = tree_t2j(tensors, copy=copy)
    assert_close(arrays, tensors, 0)
    assert_close(tree_j2t(arrays, copy=copy), tensors, 0)


def test_neither_side_changes_the_other():
    source = torch.zeros(1 << 16)
    array = t2j(source)
    source += 1
    j2t(array).add_(1)
    assert not array.any()


def test_copy_false_shares():
    source = torch.zeros(1 << 16)
    array = t2j(source, copy=False)
    assert array.unsafe_buffer_pointer() == source.data_ptr() == j2t(array, copy=False).data_ptr()


def test_wide_values_narrow_or_are_refused():
    assert t2j(torch.ones(2, dtype=torch.float64)).dtype == "float32"
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        t2j(torch.tensor([2**40]))


def test_a_sharded_array_is_gathered():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    array = jax.device_put(jnp.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
    assert j2t(array).tolist() == list(range(8))


@pytest.mark.parametrize("convert", [j2t, tree_j2t, t2j, tree_t2j])
def test_a_tracer_is_refused(convert):
    with pytest.raises(RuntimeError, match="tracer"):
        jax.jit(convert)(jnp.ones(2))


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (torch.nn.ReLU(), r"wrap_module\(module\)"),
        (torch.sin, r"torch2jax\(fn\)"),
        ([], "tree_t2j"),
    ],
)
def test_t2j_of_anything_else_names_what_takes_it(value, remedy):
    with pytest.raises(TypeError, match=remedy):
        t2j(value)


TORCH_TRANSFORMS = [torch.func.grad, torch.vmap, torch.func.functionalize]


@pytest.mark.parametrize("transform", TORCH_TRANSFORMS)
@pytest.mark.parametrize(
    "convert",
    [
        lambda c: j2t(c.tolist() * np.ones(3, np.float32)),
        lambda c: j2t(t2j(c), "host"),
        lambda c: j2t(t2j(c, copy=False)),
    ],
    ids=["numpy", "host", "shared"],
)
def test_a_constant_is_converted_inside_a_transform_of_torch(transform, convert):
    constant, x = torch.tensor([11.0, 13.0, 17.0]), torch.arange(1.0, 4.0)
    found = transform(lambda x: (x * convert(constant)).sum())(x)
    assert torch.equal(found, transform(lambda x: (x * constant).sum())(x))


@pytest.mark.parametrize("transform", TORCH_TRANSFORMS)
def test_a_tensor_that_a_transform_holds_is_refused(transform):
    with pytest.raises(RuntimeError, match="jax2torch"):
        transform(t2j)(torch.ones(3))


def test_a_tensor_that_outlived_its_transform_is_converted():
    kept = []
    torch.func.grad(lambda x: kept.append(x * 2) or x.sum())(torch.ones(3))
    assert t2j(kept[0]).tolist() == [2, 2, 2]
