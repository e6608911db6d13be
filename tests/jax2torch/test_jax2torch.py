"""`jax2torch(f)` behaves as `f` written in torch does."""

import dataclasses
import functools
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from torch2jax import jax2torch, torch2jax


def layer(lib, x, w):
    return lib.tanh(x @ w) * lib.exp(w).sum() + lib.sin(x).sum()


IN_JAX, IN_TORCH = functools.partial(layer, jnp), functools.partial(layer, torch)


def leaves(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(use, in_jax=IN_JAX, in_torch=IN_TORCH, tol=2e-4):
    """`use(f, x, w)` gives the same for both functions, the first time and the second."""
    wrapped, expected = jax2torch(in_jax), use(in_torch, *leaves(3, (3, 2)))
    for _ in range(2):
        found = use(wrapped, *leaves(3, (3, 2)))
        assert_close(found, expected, tol)
        dtypes = [[leaf.dtype for leaf in jax.tree.leaves(tree)] for tree in (found, expected)]
        assert dtypes[0] == dtypes[1]


class Runs:
    """Counts how often the layer is traced, and how often it runs."""

    def __init__(self):
        self.traces = self.runs = 0

    def __call__(self, x, w):
        self.traces += 1
        jax.debug.callback(self._count)
        return IN_JAX(x, w)

    def _count(self):
        self.runs += 1


def loss_of(f):
    return lambda x, w: f(x, w).square().sum()


def rows(x, count=4):
    return torch.stack([x * (1 + row / 3) for row in range(count)])


def third_order(f, x, w):
    value, found = loss_of(f)(x, w), []
    for _ in range(3):
        found += torch.autograd.grad(value, (x, w), create_graph=True)
        value = value / 9 + (found[-1] / 50).sin().sum() + found[-2].sum() / 9
    return found


def dual(f, x, w):
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(x.detach(), x.detach().cos()), w.detach())
        return tuple(forward_ad.unpack_dual(y))


def dual_over_backward(f, x, w):
    with forward_ad.dual_level():
        slopes = torch.autograd.grad(loss_of(f)(forward_ad.make_dual(x, x.detach().cos()), w), w)
        return tuple(forward_ad.unpack_dual(slopes[0]))


def backward_over_dual(f, x, w):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w)).tangent
    return torch.autograd.grad(tangent.sum(), (x, w))


def retained(f, x, w):
    y = f(x, w)
    return [torch.autograd.grad(y[index], (x, w), retain_graph=True) for index in (0, 1, 0)]


def on_the_cpu(f, x, w):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        value = loss_of(f)(x, w)
    return torch.autograd.grad(value, (x, w))


def linearized(f, x, w):
    y, push = func.linearize(lambda x: f(x, w.detach()), rows(x.detach()))
    return y, push(torch.ones(4, 3)), push(rows(torch.arange(3.0)))


def then_backward(transformed):
    return lambda f, x, w: torch.autograd.grad(transformed(f, x, w).sin().sum(), (x, w))


def with_writes(f):
    def written(x, w):
        x = x.clone()
        x[1:].mul_(2)
        return f(x, w).add_(1)

    return written


BOTH = (0, 1)
USES = {
    "call": lambda f, x, w: f(x.detach(), w.detach()),
    "no_grad": lambda f, x, w: torch.no_grad()(f)(x, w),
    "inference_mode": lambda f, x, w: torch.inference_mode()(f)(x, w),
    "backward": lambda f, x, w: torch.autograd.grad(f(x, w).sum(), (x, w)),
    "one of two": lambda f, x, w: torch.autograd.grad(f(x.detach(), w).sum(), w),
    "retain_graph": retained,
    "third order": third_order,
    "hooks that copy": on_the_cpu,
    "dual": dual,
    "dual over backward": dual_over_backward,
    "backward over dual": backward_over_dual,
    "functional.hessian": lambda f, *a: functional.hessian(loss_of(f), a),
    "functional.jvp": lambda f, *a: functional.jvp(f, a, a),
    "vectorized jacobian": lambda f, *a: functional.jacobian(f, a, vectorize=True),
    "vectorized forward jacobian": lambda f, x, w: functional.jacobian(
        f, (rows(x), w), vectorize=True, strategy="forward-mode"
    ),
    "vectorized hessian": lambda f, *a: functional.hessian(loss_of(f), a, vectorize=True),
    "vectorized twice": lambda f, x, w: functional.jacobian(
        lambda w: functional.jacobian(f, (x, w), create_graph=True, vectorize=True),
        w,
        vectorize=True,
    ),
    "is_grads_batched": lambda f, *a: torch.autograd.grad(
        f(*a), a, rows(torch.arange(2.0)), is_grads_batched=True
    ),
    "functionalize": lambda f, *a: func.functionalize(with_writes(f))(*a),
    "functionalize of grad": lambda f, *a: func.functionalize(func.grad(loss_of(f), BOTH))(*a),
    "grad of functionalize": lambda f, *a: func.grad(loss_of(func.functionalize(f)), BOTH)(*a),
    "vmap of functionalize": lambda f, x, w: func.vmap(func.functionalize(f), (0, None))(
        rows(x), w
    ),
    "backward of functionalize": then_backward(lambda f, *a: func.functionalize(f)(*a)),
    "graph of functionalize": lambda f, x, w: make_fx(func.functionalize(with_writes(f)))(
        x.detach(), w.detach()
    )(x.detach() / 2, w.detach()),
    "grad": lambda f, *a: func.grad_and_value(loss_of(f), BOTH)(*a),
    "vjp": lambda f, *a: func.vjp(f, *a)[1](torch.ones(2)),
    "jvp": lambda f, *a: func.jvp(f, a, a),
    "jacrev": lambda f, *a: func.jacrev(f, BOTH)(*a),
    "jacrev in chunks": lambda f, *a: func.jacrev(f, chunk_size=1)(*a),
    "jacfwd": lambda f, *a: func.jacfwd(f, BOTH)(*a),
    "hessian": lambda f, *a: func.hessian(loss_of(f), BOTH)(*a),
    "jacrev twice": lambda f, *a: func.jacrev(func.jacrev(f), 1)(*a),
    "jacfwd twice": lambda f, *a: func.jacfwd(func.jacfwd(f), BOTH)(*a),
    "jacrev of jacfwd": lambda f, *a: func.jacrev(func.jacfwd(f), BOTH)(*a),
    "jacfwd of hessian": lambda f, *a: func.jacfwd(func.hessian(f))(*a),
    "linearize": linearized,
    "vmap": lambda f, x, w: func.vmap(f, (0, None))(rows(x), w),
    "vmap, other axes": lambda f, x, w: func.vmap(f, (1, 2), 1)(rows(x).T, rows(w).movedim(0, 2)),
    "vmap twice": lambda f, x, w: func.vmap(func.vmap(f, (0, None)), (None, 0))(rows(x), rows(w)),
    "vmap of grad": lambda f, x, w: func.vmap(func.grad(loss_of(f), BOTH), (0, None))(rows(x), w),
    "vmap of jacrev": lambda f, x, w: func.vmap(func.jacrev(f, BOTH), (1, None))(rows(x).T, w),
    "vmap of hessian": lambda f, x, w: func.vmap(func.hessian(f), (0, None))(rows(x), w),
    "vmap twice of grad": lambda f, x, w: func.vmap(
        func.vmap(func.grad(loss_of(f), BOTH), (0, None)), (None, 0)
    )(rows(x), rows(w)),
    "vmap of grad of vmap": lambda f, x, w: func.vmap(
        func.grad(loss_of(func.vmap(f, (0, None))), BOTH), (None, 0)
    )(rows(x), rows(w, 2)),
    "backward of vmap": then_backward(lambda f, x, w: func.vmap(f, (0, None))(rows(x), w)),
    "backward of grad": then_backward(lambda f, x, w: func.grad(lambda x: f(x, w)[0])(x)),
    "backward of vmap of grad": then_backward(
        lambda f, x, w: sum(
            each.sum() for each in func.vmap(func.grad_and_value(lambda x: f(x, w)[0]))(rows(x))
        )
    ),
    "checkpoint": then_backward(functools.partial(checkpoint, use_reentrant=False)),
    "reentrant checkpoint": lambda f, x, w: (
        checkpoint(f, x, w, use_reentrant=True).sum().backward(),
        x.grad,
        w.grad,
    ),
    "checkpoint to third order": lambda f, x, w: third_order(
        functools.partial(checkpoint, f, use_reentrant=False), x, w
    ),
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", USES)
def test_every_way_to_call_and_differentiate(name):
    assert_same(USES[name], tol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(x64, dtype):
    f = jax2torch(lambda x, w, r: (IN_JAX(x, w.conj()) * r, jnp.abs(x), r * 1j, jnp.argmax(r)))
    inputs = *leaves(3, (3, 2), dtype=dtype), *leaves(2, dtype=torch.float64)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(
        f, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, **options)


def test_functionalize_is_left_as_it_was_for_other_functions():
    class Other(torch.autograd.Function):
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda *_: None)

    assert func.functionalize(jax2torch(jnp.cos))(torch.zeros(())) == 1
    with pytest.raises(RuntimeError, match="Functionalize rule"):
        func.functionalize(Other.apply)(torch.zeros(()))


@pytest.mark.parametrize("inside", ["forward", "backward", "grad"])
def test_inside_torch_compile(inside):
    def use(f, x, w):
        def step(x, w):
            if inside == "grad":
                return func.grad(loss_of(f))(x.detach(), w.detach())
            value = f(x.cos(), w).sin().sum()
            return torch.autograd.grad(value, w) if inside == "backward" else value

        found = torch.compile(step, backend="aot_eager")(x, w)
        return torch.autograd.grad(found, (x, w)) if inside == "forward" else found

    assert_same(use)


# What is compiled, run and kept.


def test_one_trace_for_each_signature():
    counted = Runs()
    f = jax2torch(counted)
    for _ in range(2):
        for name in ("call", "backward", "one of two", "jvp", "vmap of grad", "hessian"):
            USES[name](f, *leaves(3, (3, 2)))
    assert counted.traces == 1
    f(*leaves(4, (4, 2)))
    assert counted.traces == 2


@pytest.mark.parametrize(
    "name",
    ["backward", "retain_graph", "grad", "jacrev", "vmap", "vmap of grad", "backward of vmap"],
)
def test_the_forward_runs_once(name):
    counted = Runs()
    USES[name](jax2torch(counted), *leaves(3, (3, 2)))
    jax.effects_barrier()
    assert counted.runs == 1


def kept_elements():
    return sum(array.size for array in jax.live_arrays() if array.shape[-1:] == (1237,))


def test_residuals_go_when_torch_frees_the_graph():
    f, (x,) = jax2torch(lambda x: jnp.sin(x * jnp.arange(1237)).sum()), leaves(())
    f(x).backward()
    gc.disable()
    try:
        y = f(x)
        y.backward(retain_graph=True)
        assert kept_elements()
        y.backward()
        assert not kept_elements()
        with pytest.raises(RuntimeError, match="second time"):
            y.backward()
        y = f(x)
        del y
        assert not kept_elements()
        results = torch.no_grad()(f)(x), f(x.detach()), checkpoint(f, x, use_reentrant=False)
        assert not kept_elements()
        assert [y.requires_grad for y in results] == [False, False, True]
    finally:
        gc.enable()


def test_a_residual_without_rows_is_not_copied_for_each():
    f = jax2torch(lambda x, w: (x * jnp.exp(w)).sum())
    w, kept = torch.ones(1237), []

    def loss(x):
        y = f(x, w)
        kept.append(kept_elements())
        return y

    assert_close(func.vmap(func.grad(loss))(torch.ones(5)), w.exp().sum().expand(5))
    assert kept == [1237]


def test_a_wrapper_does_not_keep_its_function_alive():
    counted = functools.partial(IN_JAX)
    USES["backward"](jax2torch(counted), *leaves(3, (3, 2)))
    reference = weakref.ref(counted)
    del counted
    gc.collect(), gc.collect()
    assert reference() is None


# Derivatives that JAX has not.


def on_the_host(x):
    return jax.pure_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


def test_only_what_requires_grad_is_differentiated():
    in_jax, in_torch = lambda x, w: x @ on_the_host(w), lambda x, w: x @ w.cos()
    assert_same(lambda f, x, w: torch.autograd.grad(f(x, w.detach()).sum(), x), in_jax, in_torch)
    assert_same(lambda f, x, w: func.jacrev(lambda x: f(x, w))(x), in_jax, in_torch)


def test_an_unused_result_adds_no_nan():
    def use(f, x, w):
        return torch.autograd.grad(f(x)[0], x)

    assert_same(use, lambda x: (x.sum(), jnp.sqrt(0 * x)), lambda x: (x.sum(), (0 * x).sqrt()))


@pytest.mark.parametrize("transform", [lambda f: f, func.vmap])
@pytest.mark.parametrize("head", [0, 1])
def test_an_optimizer_leaves_alone_what_the_loss_does_not_use(transform, head):
    def heads(trunk, first, second, spare):
        return trunk * first, trunk + second

    def trained(f):
        weights = leaves(3, 3, 3, 3)
        optimizer = torch.optim.AdamW(weights, lr=0.1, weight_decay=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            transform(f)(*weights)[head].sum().backward()
            optimizer.step()
        return weights, [weight.grad is None for weight in weights]

    found, expected = trained(jax2torch(jax.jit(heads))), trained(heads)
    assert_close(found[0], expected[0])
    assert found[1] == expected[1]


@pytest.mark.parametrize("size", [64, 2**16])
def test_each_gradient_has_memory_of_its_own(jit, size):
    """JAX has one array for both, and it is the cotangent, or a constant that it captures."""
    constant = jnp.full(size, 3.0)
    fixed = jax.custom_vjp(lambda x, y: x + y)
    fixed.defvjp(lambda x, y: (x + y, None), lambda _, g: (constant, constant))
    for fn, slope in (jnp.add, 1), (fixed, 3):
        wrapped, inputs, cotangent = jax2torch(fn), leaves(size, size), torch.ones(size)
        for _ in range(3):
            with jax.disable_jit(jit is not jax.jit):
                first, second = torch.autograd.grad(wrapped(*inputs), inputs, cotangent)
            assert (first == slope).all()
            first.zero_()
            assert (second == slope).all() and cotangent.all() and constant.all()


def test_an_argument_that_only_a_custom_rule_uses_gets_its_gradient():
    @jax.custom_vjp
    def with_probe(x, probe):
        return x

    @jax.custom_jvp
    def with_slope(x, slope):
        return x

    with_probe.defvjp(lambda x, probe: (x, None), lambda _, g: (g, 2 * g))
    with_slope.defjvp(lambda primals, tangents: (primals[0], tangents[0] + 2 * tangents[1]))
    for fn in with_probe, with_slope:
        x, probe = leaves(3, 3)
        jax2torch(fn)(x, probe).sum().backward()
        assert probe.grad.tolist() == [2, 2, 2]


def doubled_until_large(x):
    return jax.lax.while_loop(lambda x: jnp.abs(x).sum() < 9, lambda x: 2 * x, x)


@pytest.mark.parametrize("fn", [on_the_host, doubled_until_large])
def test_a_missing_gradient_is_an_error_of_the_backward(fn):
    (x,) = leaves(3)
    y = jax2torch(fn)(x)
    assert_close(y, fn(jnp.array(x.tolist())))
    with pytest.raises(ValueError, match=fn.__name__):
        y.sum().backward()


def test_a_function_with_only_a_forward_rule_has_forward_mode():
    x = torch.ones(3)
    assert_close(func.jacfwd(jax2torch(doubled_until_large))(x), 4 * torch.eye(3))


def test_a_reverse_rule_is_followed_and_forward_mode_refused():
    in_jax = lambda x, w: straight_through(x @ w)
    in_torch = lambda x, w: x @ w + ((x @ w).round() - x @ w).detach()
    for name in ("backward", "jacrev", "backward of vmap"):
        assert_same(USES[name], in_jax, in_torch)
    f, (x, w) = jax2torch(in_jax), leaves(3, (3, 2))
    for use in (
        lambda: func.jvp(lambda x: f(x, w), (x,), (x,)),
        lambda: func.jacfwd(func.vmap(lambda x: f(x, w)))(rows(x)),
        lambda: backward_over_dual(f, x, w),
    ):
        with pytest.raises(TypeError, match="forward-mode"):
            use()


@pytest.mark.clients
@pytest.mark.parametrize("name", ["backward", "vmap of grad"])
def test_a_diffrax_solve_has_its_gradient(name):
    diffrax = pytest.importorskip("diffrax")

    def solve(x, w):
        term = diffrax.ODETerm(lambda t, y, w: -(w**2).sum(1) * y)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 0.5, 0.002, x, w).ys[0]

    assert_same(USES[name], solve, lambda x, w: x * torch.exp(-0.5 * (w**2).sum(1)), 1e-3)


# Arguments and results.


def test_pytrees_keywords_and_static_values():
    def fn(lib, batch, mode, *, self, scale=1):
        y = getattr(lib, mode)(batch["x"][0]) * scale @ self
        return {"y": [y, None], "mode": mode, "count": len(batch["x"])}

    x, w = leaves(3, (3, 2))
    f = jax2torch(functools.partial(fn, jnp))
    for mode, scale in [("sin", 2), ("cos", 2), ("sin", 3.5)]:
        found, expected = (
            each({"x": (x, None)}, mode, self=w, scale=scale)
            for each in (f, functools.partial(fn, torch))
        )
        assert (found["mode"], found["count"], found["y"][1]) == (mode, 2, None)
        assert_close(*(torch.autograd.grad(y["y"][0].sum(), (x, w)) for y in (found, expected)))


def test_static_values_that_python_holds_equal_are_told_apart():
    f = jax2torch(lambda x, value: (x, repr(value)))
    values = [1, 1.0, True, 0.0, -0.0]
    assert [f(torch.ones(1), value)[1] for value in values] == [*map(repr, values)]


def test_keys_and_arrays_are_arguments_that_compile_nothing():
    traces = []

    def noisy(x, key, shift):
        traces.append(key.dtype)
        key, used = jax.random.split(key)
        return x * jax.random.normal(used, x.shape) + shift, key

    f, (x,) = jax2torch(noisy), leaves(3)
    for seed in range(3):
        key, shift = jax.random.key(seed), np.full(3, seed)
        y, next_key = f(x, key, shift)
        noise = jax.random.normal(jax.random.split(key)[1], (3,))
        assert_close(
            (y, torch.autograd.grad(y.sum(), x)), (noise * np.array(x.tolist()) + seed, noise)
        )
    assert traces == [key.dtype]
    expected = noisy(jnp.ones(3), jax.random.split(key)[0], 0)[0]
    assert_close(f(torch.ones(3), next_key, 0)[0], expected)


VIEWS = {
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::2, 1::3],
    "offset": lambda x: x.flatten()[1:],
    "expanded": lambda x: x[0].expand(5, 6),
    "overlapping": lambda x: x.flatten().unfold(0, 3, 1),
    "scalar": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
    "conjugate": lambda x: torch.complex(x, x.cos()).conj(),
    "negative": lambda x: torch.complex(x, x.cos()).conj().imag,
    "bfloat16": lambda x: x.bfloat16().T,
    "float16": lambda x: x.half(),
}


@pytest.mark.parametrize("rows", [4, 2**14])
@pytest.mark.parametrize("name", VIEWS)
def test_any_strides_and_dtypes_cross(name, rows):
    def use(f, *_):
        (x,) = leaves((rows, 6))
        y = f(VIEWS[name](x))
        return y, f(VIEWS[name](x.detach())), torch.autograd.grad(y.sum().real, x)

    assert_same(use, lambda x: x * x, lambda x: x * x, 1e-2 if "16" in name else 1e-5)


def test_a_cotangent_without_memory():
    assert_same(lambda f, x, w: torch.autograd.grad(f(x, w).sgn().sum(), x))


@pytest.mark.parametrize("wide", [False, True])
def test_integers_come_back_as_torchs_and_index(wide):
    def use(f, x, w):
        order, mask, taken = f(x, torch.tensor([2, 0]))
        assert not order.requires_grad and not mask.requires_grad
        value = x.gather(0, order)[0] + x[order][1] + x[mask].sum() + taken.sum()
        return order, mask, torch.autograd.grad(value, x)

    with jax.enable_x64(wide):
        fn = lambda x, index: (x.argsort(), x > 0, x[index])
        assert_same(use, fn, fn)


def test_a_backward_outside_the_block_that_enabled_x64_is_still_wide():
    (x,) = leaves(3, dtype=torch.float64)
    with jax.enable_x64(True):
        y = jax2torch(jnp.sin)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close((slope, torch.autograd.grad(slope.sum(), x)), (x.cos(), -x.sin()), 1e-14)


def test_a_function_of_no_tensors_and_one_of_no_results():
    assert jax2torch(jnp.arange)(3).tolist() == [0, 1, 2]
    assert jax2torch(lambda x: None)(*leaves(3)) is None


@pytest.mark.parametrize("fn", [lambda x: x**3, lambda x: x * jnp.exp(x)])
@pytest.mark.parametrize("size", [3, 2**16])
def test_a_write_before_the_backward_changes_no_gradient(fn, size):
    (leaf,), f = leaves(size), jax2torch(lambda x, scale: fn(x) * scale)

    def slopes(disturb):
        x, scale = leaf.clone(), torch.full((size,), 2.0)
        y = f(x, scale)
        if disturb:
            x.mul_(5), scale.data.zero_(), y.detach().zero_()
        (first,) = torch.autograd.grad(y.sum(), leaf, create_graph=True)
        return first, torch.autograd.grad(first.sum(), leaf)

    assert_close(slopes(disturb=True), slopes(disturb=False), 0)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("size", [64, 2**16])
def test_a_result_shares_memory_with_nothing(requires_grad, jit, size):
    constant, x = jnp.ones(size), torch.ones(size, requires_grad=requires_grad)
    with jax.disable_jit(not jit):
        results = jax2torch(lambda x: (x, x, constant, *[jnp.exp(x - 1)] * 2))(x)
    for index, y in enumerate(results):
        y.mul_(index + 2)
    assert [y[0].item() for y in results] == [2, 3, 4, 5, 6]
    assert x[0] == 1 and constant[0] == 1
    if requires_grad:
        assert torch.autograd.grad(results[3].sum(), x)[0][0] == 5


def test_jax_cannot_write_to_a_tensor_that_it_is_told_to_reuse():
    x = torch.ones(2**16)
    y = jax2torch(jax.jit(lambda x: x + 1, donate_argnums=0))(x)
    assert (x == 1).all() and (y == 2).all()


def test_threads_share_a_wrapper():
    f, start = jax2torch(IN_JAX), threading.Barrier(4)
    x, w = leaves(3, (3, 2))

    def slopes(f, scale):
        return [torch.autograd.grad(f(x * scale, w).sum(), w) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda scale: (start.wait(), slopes(f, scale))[1], range(4)))
    assert_close(found, [slopes(IN_TORCH, scale) for scale in range(4)], 1e-4)


@jax2torch
def decorated(x):
    """Twice x."""
    return 2 * x


class Scaler:
    factor = 3

    @jax2torch
    def scale(self, x):
        return self.factor * x


def test_a_wrapper_has_its_functions_name_pickles_and_binds():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Twice x.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_same(USES["call"], in_torch=pickle.loads(pickle.dumps(jax2torch(Runs()))))
    assert Scaler().scale(torch.ones(())) == 3


# Errors.


class Diverged(Exception):
    def __init__(self, step):
        super().__init__(f"at step {step}")
        self.step = step


def test_an_error_keeps_its_class_and_gains_the_functions_name():
    def simulate(x, error):
        raise error

    with pytest.raises(Diverged) as caught:
        jax2torch(simulate)(*leaves(3), Diverged(7))
    assert (str(caught.value), caught.value.step) == ("simulate: at step 7", 7)
    with pytest.raises(KeyError, match="simulate") as caught:
        jax2torch(simulate)(*leaves(3), KeyError("mass"))
    assert caught.value.args == ("mass",)
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"^<lambda>: "):
        jax2torch(lambda x: x if x else -x)(torch.ones(()))


def test_an_error_while_it_runs_is_raised_by_the_call():
    def fail(x):
        raise OSError("no licence")

    def simulate(x):
        return jax.pure_callback(fail, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.raises(Exception, match=r"no licence(?s:.*)raised in simulate"):
        jax2torch(simulate)(torch.ones(3))


@dataclasses.dataclass
class Settings:
    steps: int = 3


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: torch.ones(2).double(), TypeError, r"kwargs\['y'\]\[0\].*jax_enable_x64"),
        (lambda: torch.ones(2).cdouble(), TypeError, "complex128.*jax_enable_x64"),
        (lambda: torch.tensor([2**40]), OverflowError, "jax_enable_x64"),
        (lambda: torch.eye(2).to_sparse(), TypeError, r"\['y'\]\[0\].*to_dense"),
        (lambda: torch.ones(2, device="meta"), ValueError, "and meta. Move them to one device"),
        (Settings, TypeError, r"\['y'\]\[0\] is not a tensor.*Settings cannot be hashed"),
    ],
)
def test_an_argument_that_cannot_cross_is_refused(make, kind, message):
    def energy(x, y):
        return x

    with pytest.raises(kind, match=f"^energy: .*{message}"):
        jax2torch(energy)(torch.ones(2), y=[make()])


def test_other_misuses_are_refused():
    with pytest.raises(TypeError, match=r"takes a function.*j2t"):
        jax2torch(jnp.ones(3))
    with pytest.raises(RuntimeError, match="on meta, a device that JAX does not have"):
        decorated(torch.ones(2, device="meta"))


# Nesting.


@pytest.mark.parametrize("name", ["call", "backward", "third order", "vmap of grad", "hessian"])
def test_the_jax_function_may_call_torch2jax(name):
    inner = torch2jax(IN_TORCH)
    in_jax, in_torch = lambda x, w: jnp.sin(inner(x, w / 2)), lambda x, w: IN_TORCH(x, w / 2).sin()
    assert_same(USES[name], in_jax, in_torch, 1e-2)


@pytest.mark.parametrize("options", [{}, {"output_shapes": jax.ShapeDtypeStruct((3,), "float32")}])
def test_inside_torch2jax_it_is_refused_by_name(jit, options):
    decorated(torch.ones(3))
    with pytest.raises(Exception, match=r"decorated: .*jax2torch cannot run inside.*Split"):
        jax.block_until_ready(jit(torch2jax(lambda x: decorated(x.sin()), **options))(jnp.ones(3)))
    assert decorated(torch.ones(3)).tolist() == [2, 2, 2]
