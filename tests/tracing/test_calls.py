import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import ShapeDtypeStruct
from modes import MODES, PAIRWISE, in_modes
from support import Counted, address, assert_close, normal, tensor
from torch_code import DTYPES, VIEWS

from torch2jax import torch2jax


def test_one_wrapper_serves_any_shapes_and_dtypes(jit):
    f = jit(torch2jax(lambda x, y: x @ y.T))
    for shape, dtype in [((2, 3), "float32"), ((200, 300), "float32"), ((2, 3), "complex64")]:
        x = normal(0, *shape).astype(dtype)
        assert f(x, x).dtype == dtype
        assert_close(f(x, x), x @ x.T, 1e-4)


def test_decorator_with_and_without_options():
    @torch2jax
    def bare(x):
        """Doubles."""
        return 2 * x

    @torch2jax(chunk_size=2)
    def configured(x):
        return 3 * x

    assert (bare.__name__, bare.__doc__) == ("bare", "Doubles.")
    assert_close([bare(jnp.ones(2)), configured(jnp.ones(2))], [np.full(2, 2), np.full(2, 3)])


def test_decorates_a_method():
    class Scaler:
        factor = 3

        @torch2jax
        def scale(self, x):
            return self.factor * x

    assert_close(Scaler().scale(jnp.ones(2)), np.full(2, 3))


def test_wrapping_inside_jit():
    x = normal(0, 3)
    assert_close(jax.jit(jax.grad(lambda x: torch2jax(torch.sin, x)(x).sum()))(x), jnp.cos(x))


def test_jaxpr_and_hlo_show_the_name_and_the_native_call():
    def chamfer(x):
        return x.sum()

    f, x = torch2jax(chamfer), jnp.ones(3)
    assert "chamfer" in str(jax.make_jaxpr(f)(x))
    hlo = jax.jit(lambda x: f(x)).lower(x).compile().as_text()
    assert "torch2jax_call" in hlo and "chamfer" in hlo and "callback" not in hlo


def test_arguments_are_ordinary_python(jit):
    def f(pair, table, *, k, mode, nothing):
        assert (k, mode, nothing) == (2, "mean", None)
        return getattr(torch, mode)((pair[0] + pair[1] * table["w"]).topk(k).values)

    x, w = normal(0, 5), np.arange(5.0)
    call = lambda x: torch2jax(f)((x, x), table={"w": w}, k=2, mode="mean", nothing=None)
    assert_close(jit(call)(x), jnp.sort(x + x * w)[-2:].mean())


def test_static_values_that_compare_equal_stay_apart():
    f = torch2jax(lambda x, c: torch.tensor(c) * torch.ones(1, dtype=torch.bool))
    assert [f(jnp.ones(1), c).dtype for c in (1, 1.0, True)] == ["int32", "float32", "bool"]
    assert [bool(jnp.signbit(f(jnp.ones(1), c))[0]) for c in (0.0, -0.0)] == [False, True]


def test_unhashable_static_values():
    f = torch2jax(lambda x, where, skip: x[where] * len(skip))
    assert_close(f(jnp.arange(4.0), slice(1, 3), {7, 8}), np.array([2.0, 4.0]))


def test_dataclasses_and_mappings_carry_arrays(jit):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: jax.Array
        power: int

    def f(batch, extra):
        assert isinstance(batch, Batch) and isinstance(extra, collections.UserDict)
        return Batch(batch.x**batch.power + extra["shift"], None)

    wrapped, x = torch2jax(f), normal(0, 3)
    call = lambda x: wrapped(Batch(x, 3), collections.UserDict(shift=x)).x.sum()
    assert_close(jit(jax.grad(call))(x), 3 * x**2 + 1)


def test_results_keep_their_structure(jit):
    Pair = collections.namedtuple("Pair", "first second")
    x = normal(0, 3, 4)
    out = jit(torch2jax(lambda x: {"max": x.max(0), "rest": [None, Pair(x, x.sum())]}))(x)
    assert_close([out["max"].values, out["max"].indices], [x.max(0), x.argmax(0)])
    assert out["rest"][0] is None and isinstance(out["rest"][1], Pair)


def test_no_arguments_and_no_results(jit):
    assert_close(jit(torch2jax(lambda: torch.arange(3.0)))(), np.arange(3.0))
    assert jit(torch2jax(lambda x: None))(jnp.ones(2)) is None


@in_modes(PAIRWISE)
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_crosses(view, mode):
    z = normal(0, 2, 3) + 1j * normal(1, 2, 3)
    mode.assert_matches(mode.wrap(VIEWS[view]), lambda z: VIEWS[view](tensor(z)), z, tol=0)


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_a_wide_array_crosses(view):
    z = normal(0, 2, 30_000) + 1j * normal(1, 2, 30_000)
    f = torch2jax(VIEWS[view])
    for _ in range(2):
        assert_close(f(z), VIEWS[view](tensor(z)), 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_crosses(dtype, x64, jit):
    seen = []
    x = np.array([[1, 2], [4, 1]]).astype(jnp.dtype(dtype))
    out = jit(torch2jax(lambda x: seen.append(x.dtype) or (x, x.T)))(x)
    assert set(seen) == {getattr(torch, dtype)}
    for found, expected in zip(out, (x, x.T), strict=True):
        assert found.dtype == x.dtype and np.asarray(found).tobytes() == expected.tobytes()


def test_int32_arrives_as_int64_and_wide_results_narrow(jit):
    logits, labels = normal(0, 4, 3), jnp.array([0, 2, 1, 1])
    f = lambda x, y: (torch.nn.functional.cross_entropy(x, y).double(), y + 1)
    loss, shifted = jit(torch2jax(f))(logits, labels)
    assert (loss.dtype, shifted.dtype) == ("float32", "int32")
    assert_close((loss, shifted), f(tensor(logits), tensor(labels)))


@pytest.mark.parametrize(
    ("example", "given", "expected"),
    [
        (torch.zeros(2, dtype=torch.int32), "int32", torch.int32),
        (ShapeDtypeStruct((2,), "int32"), "int32", torch.int32),
        (np.zeros(2, "float64"), "float32", torch.float64),
        (torch.zeros(2, dtype=torch.float16), "float32", torch.float32),
        (torch.zeros(2), "bfloat16", torch.bfloat16),
    ],
)
def test_an_example_widens_or_keeps_but_never_narrows(example, given, expected):
    seen = set()
    torch2jax(lambda x: seen.add(x.dtype) or x, example)(x=jnp.ones(5, given))
    assert seen == {expected}


def test_example_values_find_the_shapes():
    def f(sizes):
        assert sizes.tolist() == [1, 2]
        return torch.ones(sum(sizes.tolist()))

    assert jax.jit(torch2jax(f, np.array([1, 2])))(jnp.array([1, 2])).shape == (3,)
    with pytest.raises(RuntimeError, match=r"example arguments or output_shapes"):
        jax.jit(torch2jax(f))(jnp.array([1, 2]))


def test_cholesky_needs_no_examples():
    matrix = jnp.eye(8) + 0.1
    assert_close(jax.jit(torch2jax(torch.linalg.cholesky))(matrix), jnp.linalg.cholesky(matrix))


def test_with_output_shapes_it_runs_exactly_once_per_call(jit):
    counted = Counted(lambda x: (x.sum(), x.max(0)))
    scalar, index = ShapeDtypeStruct((), "float32"), np.zeros((), "int64")
    f = jit(torch2jax(counted, output_shapes=[scalar, [torch.zeros(()), index]]))
    assert_close(f(jnp.arange(3.0)), [3.0, 2.0, 2])
    assert_close(f(jnp.arange(30_000.0) % 2), [15_000.0, 1.0, 1])
    assert counted.calls == 2


def test_output_shapes_as_a_function():
    shapes = lambda x, times: ShapeDtypeStruct((times * x.shape[0],), x.dtype)
    f = torch2jax(lambda x, times: x.repeat(times), output_shapes=shapes)
    assert [f(jnp.ones(n), times=3).shape for n in (1, 2)] == [(3,), (6,)]


def test_large_inputs_are_shared_from_the_second_call(jit):
    pointers = []
    f = jit(torch2jax(lambda x: pointers.append(address(x)) or x.sum()))
    x = jnp.ones(1 << 18)
    for _ in range(2):
        f(x).block_until_ready()
    assert pointers[-1] == x.unsafe_buffer_pointer() != pointers[0]


def test_works_with_jit_disabled_and_static_argnames():
    f = torch2jax(lambda x, k: x * k)
    assert_close(jax.jit(f, static_argnames="k")(jnp.ones(2), k=3), np.full(2, 3))
    with jax.disable_jit():
        assert_close(jax.grad(lambda x: f(x, 3))(1.0 * jnp.ones(())), 3)


AT_A_NUMBER = {
    "grad": lambda f, x: jax.grad(lambda y: f(y).real)(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,)),
    "vjp": lambda f, x: jax.vjp(f, x)[1](x),
    "linearize": lambda f, x: jax.linearize(f, x)[1](x),
    "jvp of jvp": lambda f, x: jax.jvp(lambda y: jax.jvp(f, (y,), (y,))[1], (x,), (x,)),
    "hessian": lambda f, x: jax.hessian(f, holomorphic=isinstance(x, complex))(x),
}


@in_modes([mode for mode in MODES if not mode.jitted])
@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("number", [0.7, 0.7 + 0.2j])
@pytest.mark.parametrize("name", AT_A_NUMBER)
def test_derivatives_at_a_python_number(name, number, x64, mode):
    with jax.enable_x64(x64):
        f = mode.wrap(torch.sin, ShapeDtypeStruct((), jnp.result_type(number)))
        for _ in range(3):
            assert_close(AT_A_NUMBER[name](f, number), AT_A_NUMBER[name](jnp.sin, number))


def test_a_python_integer_beside_the_differentiated_number():
    f = torch2jax(lambda x, n: x**n)
    for _ in range(3):
        assert_close(jax.grad(f, (0, 1), allow_int=True)(2.0, 3)[0], 12.0)


def test_debug_nans_reports_the_call():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        torch2jax(functools.partial(torch.log))(-jnp.ones(2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chunk_size": 0}, ValueError, "positive integer"),
        ({"vmap_method": "fast"}, ValueError, "must be one of"),
        ({"autocast": torch.float64}, ValueError, "torch.bfloat16"),
        ({"lock": "yes"}, TypeError, "or a lock"),
        ({"chunksize": 2}, TypeError, "unknown option 'chunksize'"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        torch2jax(torch.sin, **options)


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        (jnp.ones(2, "int4"), TypeError, r"argument x .* has dtype int4"),
        (jax.random.key(0), TypeError, "rng="),
        (np.array([2**40]), OverflowError, "jax_enable_x64"),
    ],
)
def test_bad_arguments_are_refused(argument, error, message):
    with pytest.raises(error, match=message):
        torch2jax(lambda x: x)(argument)


def test_a_result_that_is_no_tensor_is_named():
    f = torch2jax(lambda x: {"loss": x, "info": types.SimpleNamespace(x=x)})
    with pytest.raises(RuntimeError, match=r"output\['info'\] is of type SimpleNamespace"):
        f(jnp.ones(2))


def test_wrapping_in_a_traced_loop_sees_each_turns_variables():
    def scaled(x):
        for factor in (1, 2, 3):
            x = torch2jax(lambda x: x * factor)(x)  # noqa: B023
        return x

    assert_close(jax.jit(jax.value_and_grad(scaled))(jnp.ones(())), (6, 6))


def test_a_mutated_configuration_is_read_as_it_was_at_the_call(jit):
    f, settings = torch2jax(lambda x, settings: x * settings.scale), types.SimpleNamespace()

    def both(x):
        settings.scale = 2
        first = f(x, settings)
        settings.scale = 3
        return first + f(x, settings)

    assert jit(both)(jnp.ones(())) == 5


def test_stand_ins_do_not_poison_the_functions_cache():
    eye = functools.cache(torch.eye)
    f = torch2jax(lambda matrix: torch.linalg.cholesky(matrix) + eye(len(matrix)))
    assert_close(jax.jit(f)(jnp.eye(8)), 2 * np.eye(8))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="its batch sizes stay on the CPU")
def test_a_packed_sequence_crosses():
    f = torch2jax(lambda x: torch.nn.utils.rnn.pack_sequence([x, x[:1]]))
    assert_close(f(jnp.arange(2.0)).data, np.array([0, 0, 1]))
