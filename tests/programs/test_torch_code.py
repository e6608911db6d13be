"""Torch code as people write it gives plain torch's derivatives, or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Counted, assert_close, normal, tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from torch_code import NewSine, through_numpy, with_backward

from torch2jax import torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch2jax.FallbackWarning",
    "ignore:.*torch.jit.script",
)


def forces(x):
    x.requires_grad_()
    return -torch.autograd.grad((x.sin() * x.sum()).sum(), x, create_graph=True)[0]


def forces_expecting_grad(x):
    return -torch.autograd.grad((x.sin() * x.sum()).sum(), x, create_graph=True)[0]


@torch.library.custom_op("torch2jax_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return through_numpy(x) ** 3


cube.register_autograd(
    lambda ctx, cotangent: 3 * ctx.saved_tensors[0] ** 2 * cotangent,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def to_script(x):
    return torch.tanh(x * 2 + 1) * x + x.sum()


def with_no_grad_block(x):
    with torch.no_grad():
        scale = x.exp()
    with torch.inference_mode():
        shift = x.cos()
    return scale * x.sin() + shift


def switches_grad_mode(x):
    y = x.sin()
    torch.set_grad_enabled(False)
    scale = x.exp()
    with torch.enable_grad():
        return y * scale


def attention(x):
    q = torch.stack([x, x.sin(), x * x]).repeat(1, 2)[None, None]
    return F.scaled_dot_product_attention(q, q, q).flatten()


CODE = {
    "forces": lambda: forces,
    "forces expecting grad": lambda: forces_expecting_grad,
    "checkpoint": lambda: lambda x: checkpoint(lambda x: x.sin() * x, x * x, use_reentrant=False),
    "new-style": lambda: lambda x: NewSine.apply(x) * x,
    "attention": lambda: attention,
    "custom_op": lambda: lambda x: cube(x) + x * x,
    "no_grad": lambda: with_no_grad_block,
    "grad mode": lambda: switches_grad_mode,
    "detach": lambda: lambda x: x * x.detach(),
    "compile": lambda: torch.compile(to_script, backend="aot_eager"),
    "zero backward": lambda: (
        lambda x: x * with_backward(torch.round, lambda x, _: 0 * x.detach())(x)
    ),
}
if hasattr(torch.jit, "script"):  # Torch 2.16 has no TorchScript.
    CODE["script"] = lambda: torch.jit.script(to_script)


@pytest.mark.parametrize("name", CODE)
def test_both_modes_match_plain_torch_also_under_vmap(name):
    code, xs = CODE[name](), normal(0, 3, 4)
    rows = []
    for x in xs:
        with torch.enable_grad():
            rows.append(torch.autograd.functional.jacobian(lambda x: grad_on(code, x), tensor(x)))
    expected, f = torch.stack(rows), torch2jax(code)
    for _ in range(2):
        for jacobian in (jax.jacrev, jax.jacfwd):
            assert_close(jacobian(f)(xs[0]), expected[0], 1e-4)
            assert_close(jax.jit(jax.vmap(jacobian(f)))(xs), expected, 1e-4)
        assert_close(jax.grad(lambda xs: jax.vmap(f)(xs).sum())(xs), expected.sum(1), 1e-4)
    assert torch.is_grad_enabled()


def grad_on(code, x):
    with torch.enable_grad():
        return code(x)


def test_second_derivative_of_attention():
    x = normal(0, 4)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.autograd.functional.hessian(lambda x: attention(x).sum(), tensor(x))
    assert_close(jax.hessian(torch2jax(lambda x: attention(x).sum()))(x), expected, 1e-4)


@pytest.mark.parametrize("declared", [None, jax.ShapeDtypeStruct((), "float32")])
@pytest.mark.filterwarnings("error::torch2jax.FallbackWarning")
def test_compiled_code_stays_compiled(declared):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    runs = []

    def compiler(label):
        return lambda graph, _: make_boxed_func(lambda *args: runs.append(label) or graph(*args))

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    inner = torch.compile(lambda x: x.sin() * x, backend=backend)
    f, x = torch2jax(lambda x: inner(x).sum(), output_shapes=declared), normal(0, 3)
    g = lambda x: (jnp.sin(x) * x).sum()
    for transform in (jax.grad, jax.hessian, jax.vmap, jax.jacfwd):
        assert_close(transform(f)(x), transform(g)(x))
        runs.clear()
        f(x).block_until_ready()
        jax.block_until_ready(jax.value_and_grad(f)(x))
        assert runs == ["forward", "forward", "backward"]


@pytest.mark.parametrize("wrt", [0, 1])
def test_reentrant_checkpoint_names_the_other_kind(wrt):
    f = torch2jax(lambda x, w: checkpoint(lambda x: x * w, x, use_reentrant=True).sum())
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        jax.grad(f, wrt)(jnp.ones(2), jnp.ones(2))


class OnceCube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    setup_context = NewSine.setup_context

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


OPAQUE_CUBES = {
    "OnceCube": OnceCube.apply,
    "Custom cotangent": with_backward(lambda x: x**3, lambda x, c: 3 * x**2 * through_numpy(c)),
    "Custom result": with_backward(lambda x: x**3, lambda x, c: through_numpy(3 * x**2 * c)),
    "Custom part": with_backward(lambda x: x**3, lambda x, c: x**2 * (c + 2 * through_numpy(c))),
}


@pytest.mark.parametrize("name", OPAQUE_CUBES)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(jax.grad(f)),
        jax.hessian,
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.grad(jax.jacfwd(f)),
        lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,)),
    ],
)
def test_a_derivative_that_torch_cannot_give_is_an_error(name, transform):
    f, x = torch2jax(lambda x: OPAQUE_CUBES[name](x) + x * x), jnp.float32(2)
    assert jax.grad(f)(x) == 16
    with pytest.raises(RuntimeError, match=f"backward of {name.split()[0]}.* cannot itself be"):
        transform(f)(x)


@pytest.mark.parametrize("name", OPAQUE_CUBES)
def test_forward_mode_works_wherever_the_gradient_does(name, jit):
    def everything(f):
        def run(xs):
            by_rows = jax.jvp(jax.vmap(f), (xs,), (xs,))
            return jax.jvp(f, (xs[0],), (xs[1],)), jax.vmap(jax.jacfwd(f))(xs), by_rows

        return run

    ours = jit(everything(torch2jax(lambda x: OPAQUE_CUBES[name](x) * x.sum())))
    for seed in range(3):
        xs = normal(seed, 2, 3)
        assert_close(ours(xs), everything(lambda x: x**3 * x.sum())(xs), 1e-4)


def test_forward_mode_by_pulls_with_complex_numbers(x64):
    opaque = with_backward(torch.sin, lambda z, c: through_numpy((c * z.cos().conj()).clone()))
    z, t = (normal(seed, 3) + 1j * normal(seed + 1, 3) for seed in (0, 2))
    found = jax.jvp(torch2jax(lambda z: (opaque(z) * z.conj(), opaque(z).abs())), (z,), (t,))
    assert_close(found, jax.jvp(lambda z: (jnp.sin(z) * z.conj(), abs(jnp.sin(z))), (z,), (t,)))


def test_forward_mode_by_too_many_pulls_names_the_cost():
    x = jnp.ones(5000)
    with pytest.raises(RuntimeError, match=r"5,000 passes, and the most is 4,096"):
        jax.block_until_ready(jax.jvp(torch2jax(OnceCube.apply), (x,), (x,)))


def test_a_slope_that_is_zero_by_coincidence_hides_nothing():
    square = with_backward(lambda x: x * x, lambda x, c: through_numpy(2 * x * c))
    with pytest.raises(RuntimeError, match="cannot itself be differentiated"):
        jax.grad(jax.grad(torch2jax(square)))(jnp.float32(0))


def test_an_operator_without_a_derivative_is_named():
    with pytest.raises(RuntimeError, match="zeta"):
        jax.grad(torch2jax(lambda x: torch.special.zeta(x, 2.0) + x))(jnp.float32(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: torch.nn.BatchNorm1d(4),
        lambda: torch.nn.LayerNorm(4),
        lambda: torch.nn.InstanceNorm1d(4, affine=True),
        lambda: torch.nn.GroupNorm(2, 4),
    ],
)
def test_jacrev_of_a_norm_layer_under_autocast(norm, dtype):
    net, x = torch.nn.Sequential(torch.nn.Linear(4, 4), norm()), normal(0, 2, 4, 4)
    apply, params, state = wrap_module(net, autocast=dtype)
    jacobian = jax.jit(jax.jacrev(lambda p: apply(p, state, x)[0].ravel()))(params)
    with torch.autocast(net[0].weight.device.type, dtype):
        y = net(tensor(x)).flatten()
    for name, weight in net.named_parameters():
        rows = [torch.autograd.grad(entry, weight, retain_graph=True)[0] for entry in y]
        assert jacobian[name].dtype == "float32"
        assert_close(jacobian[name], torch.stack(rows), 2 * torch.finfo(dtype).eps)


def test_a_stride_0_gradient_accumulates_and_clips():
    optax = pytest.importorskip("optax")

    def steps(f):
        optimizer = optax.MultiSteps(optax.clip_by_global_norm(1.0), 2)
        p = normal(0, 3, 4)
        state = optimizer.init(p)
        for scale in (1.0, 3.0):
            updates, state = optimizer.update(jax.grad(lambda p, s=scale: s * f(p))(p), state)
        return updates

    assert_close(steps(torch2jax(lambda p: p.sum())), np.full((3, 4), 12**-0.5))


def test_jvp_of_grad_through_lenet():
    nn = torch.nn
    net = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84)),
        *(nn.ReLU(), nn.Linear(84, 10)),
    )
    _, params, _ = wrap_module(net)
    image, tangent, labels = normal(0, 2, 1, 28, 28), normal(1, 2, 1, 28, 28), jnp.array([3, 7])
    loss = lambda p, x, y: F.cross_entropy(torch.func.functional_call(net, p, x), y)
    grad = lambda x: jax.grad(torch2jax(loss))(params, x, labels)
    found = jax.jit(lambda x, t: jax.jvp(grad, (x,), (t,))[1])(image, tangent)

    x, weights = tensor(image, True), dict(net.named_parameters())
    (slope,) = torch.autograd.grad(loss(weights, x, tensor(labels)), x, create_graph=True)
    expected = torch.autograd.grad(slope, list(weights.values()), tensor(tangent))
    assert_close(found, dict(zip(weights, expected, strict=True)))


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
@pytest.mark.parametrize("anomaly", [False, True])
def test_jacobians_along_a_rollout_take_one_call(anomaly):
    net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    step = Counted(lambda x: x + 0.1 * net(x))
    f = torch2jax(step)
    states = jax.lax.scan(lambda x, _: (f(x), x), normal(0, 3), length=20)[1]
    expected = torch.stack([torch.autograd.functional.jacobian(step, tensor(x)) for x in states])
    with torch.autograd.set_detect_anomaly(anomaly):
        assert step.calls_in(lambda: jax.vmap(jax.jacrev(f))(states)) == 1
        assert_close(jax.vmap(jax.jacrev(f))(states), expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode_names_the_operation_that_made_a_nan():
    f = jax.vmap(jax.jacrev(torch2jax(lambda x: x.sqrt())))
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="SqrtBackward"):
        f(-jnp.ones((2, 3)))


def test_a_hook_that_leaves_autograd_loses_nothing_in_forward_mode():
    def hooked(x):
        y = x**3
        if y.requires_grad and x[0] > 1:
            y.register_hook(through_numpy)
        return y + x * x

    f = jax.jacfwd(torch2jax(hooked))
    for x in (jnp.ones(2), jnp.ones(2), jnp.full(2, 2.0)):
        assert_close(f(x), jnp.diag(3 * x**2 + 2 * x))


def test_a_lost_part_is_found_also_when_the_first_call_hides_it():
    backward = lambda x, c: c + 3 * x * x * through_numpy(c)
    f = jax.jacfwd(torch2jax(with_backward(lambda x: x + x**3, backward)))
    assert f(jnp.float32(0)) == 1
    assert f(jnp.float32(2)) == 13


@pytest.mark.parametrize("custom", [False, True])
def test_a_gradient_that_cancels_to_rounding_is_no_lost_part(custom):
    backward = lambda x, c: x.softmax(0) * (c - (c * x.softmax(0)).sum())
    softmax = lambda x: x.softmax(0)
    for seed, size in enumerate([2, 3, 50, 400]):
        f, x = (
            torch2jax(with_backward(softmax, backward) if custom else softmax),
            normal(seed, size),
        )
        assert_close(jax.jacfwd(f)(x), jax.jacfwd(jax.nn.softmax)(x))


def standardize(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5)


NORMS = {
    "layer": (lambda x, w: F.layer_norm(x, (3,), w, w), lambda x, w: standardize(x, 2) * w + w),
    "batch": (
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        lambda x, w: standardize(x, (0, 2)) * w[:, None],
    ),
    "batch, eval": (
        lambda x, w: F.batch_norm(x, *torch.ones(2, 3, dtype=x.dtype), w),
        lambda x, w: (x - 1) / (1 + 1e-5) ** 0.5 * w[:, None],
    ),
    "instance": (
        lambda x, w: F.instance_norm(x, weight=w),
        lambda x, w: standardize(x, 2) * w[:, None],
    ),
    "group": (lambda x, w: F.group_norm(x, 1, w), lambda x, w: standardize(x, (1, 2)) * w[:, None]),
    "weight": (
        lambda x, w: torch._weight_norm(x[0], w[:, None]),
        lambda x, w: x[0] * w[:, None] / jnp.linalg.norm(x[0], axis=1, keepdims=True),
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_higher_derivatives_of_norm_layers_match_native_jax(name, x64):
    def everything(norm, v):
        f = lambda v: jnp.sin(norm(v[:18].reshape(2, 3, 3), v[18:]) + 0.3).sum()
        along = lambda v: jax.jvp(f, (v,), (jnp.cos(v),))[1]
        rows = lambda v: (jax.vmap(jax.grad(f))(jnp.stack([v, v * v])) ** 2).sum()
        return (
            jax.hessian(f)(v),
            jax.grad(along)(v),
            jax.jacfwd(jax.grad(along))(v),
            jax.grad(rows)(v),
        )

    run, (ours, theirs) = jax.jit(everything, static_argnums=0), NORMS[name]
    expected = run(theirs, normal(0, 21))
    for use_torch_vjp in (True, False):
        f = torch2jax(ours, use_torch_vjp=use_torch_vjp)
        assert_close(run(f, normal(0, 21)), expected, 1e-7)


def test_a_batch_of_functions_that_take_their_own_gradient_of_a_norm_layer(x64):
    ours, theirs = NORMS["layer"]
    f = torch2jax(torch.func.grad(lambda x, w: ours(x, w).sin().sum(), 1))
    g = jax.grad(lambda x, w: jnp.sin(theirs(x, w)).sum(), 1)
    run = lambda f: jax.grad(lambda *args: (jax.vmap(f, (0, None))(*args) ** 2).sum(), (0, 1))
    args = normal(0, 2, 2, 3, 3), normal(1, 3)
    assert_close(run(f)(*args), run(g)(*args), 1e-8)
