"""The work that is timed, each written once for every contender that can do it."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import CALLBACK, OURS, PEER, TORCH, WRAP_MODULE, Work
from torch import nn

from torch2jax import torch2jax, tree_j2t, tree_t2j, wrap_module

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def bridges(fn: Callable[..., Any], *args: Any, callback: bool = False) -> dict[str, Any]:
    """`fn` through each bridge. Ours gets default options; the others need the output shapes."""
    wrapped = {OURS: torch2jax(fn)}
    shapes = jax.eval_shape(wrapped[OURS], *args)
    if importlib.util.find_spec("wrap_torch2jax"):
        import wrap_torch2jax

        wrapped[PEER] = wrap_torch2jax.torch2jax(fn, *tree_j2t(args), output_shapes=shapes)
    if callback:

        def on_host(*arrays: Any) -> Any:
            tensors = jax.tree.map(lambda x: torch.from_numpy(np.array(x)).to(DEVICE), arrays)
            return jax.tree.map(lambda tensor: tensor.numpy(force=True), fn(*tensors))

        wrapped[CALLBACK] = functools.partial(jax.pure_callback, on_host, shapes)
    return wrapped


def jitted(functions: dict[str, Any], transform: Any, *args: Any) -> dict[str, Any]:
    return {name: functools.partial(jax.jit(transform(f)), *args) for name, f in functions.items()}


def _in_a_loop(fn: Callable[..., Any], args: list[jax.Array], steps: int) -> Work:
    """Each step's result is the next one's first argument."""

    def looped(f: Any) -> Any:
        return lambda x, *rest: jax.lax.fori_loop(0, steps, lambda _, x: f(x, *rest), x)

    first, *rest = tree_j2t(args)

    def plain() -> Any:
        x = first
        for _ in range(steps):
            x = fn(x, *rest)
        return x

    return Work({**jitted(bridges(fn, *args, callback=True), looped, *args), TORCH: plain}, steps)


def sine_in_a_loop(size: int = 16, steps: int = 1000) -> Work:
    return _in_a_loop(torch.sin, [normal(size)], steps)


def many_arrays(count: int = 100) -> Work:
    return _in_a_loop(lambda *xs: xs[0] + xs[-1], [normal(16, seed=n) for n in range(count)], 50)


def sine_per_call(jit: bool) -> Work:
    x = normal(16)
    functions = bridges(torch.sin, x, callback=True)
    if jit:
        functions = {name: jax.jit(f) for name, f in functions.items()}
    else:
        del functions[CALLBACK]
    # Waiting for each result keeps a contender from hiding its cost in a queue.
    contenders = {name: lambda f=f: f(x).block_until_ready() for name, f in functions.items()}
    return Work({**contenders, TORCH: functools.partial(torch.sin, tree_j2t(x))})


def mlp() -> tuple[nn.Module, jax.Array]:
    layers = nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 10)
    return nn.Sequential(*layers).to(DEVICE), normal(512, 256)


def encoder() -> tuple[nn.Module, jax.Array]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2).to(DEVICE), normal(16, 64, 128)


class Hidden(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state


def minilm() -> tuple[nn.Module, jax.Array]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    tokens = np.random.default_rng(0).integers(1000, 30000, (16, 64))
    return Hidden(model).eval().to(DEVICE), jnp.asarray(tokens)


def loss(y: Any) -> Any:
    """Written so that it runs on both sides. With a bridge it runs in JAX."""
    return ((y - 1) ** 2).mean()


def torch_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    weights, tensor = dict(net.named_parameters()), tree_j2t(x)

    def step() -> Any:
        value = loss(net(tensor))
        return value, dict(
            zip(weights, torch.autograd.grad(value, [*weights.values()]), strict=True)
        )

    return step


def our_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    apply, params, state = wrap_module(net)
    step = jax.jit(jax.value_and_grad(lambda params, x: loss(apply(params, state, x)[0])))
    return functools.partial(step, params, x)


def peer_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    import wrap_torch2jax

    weights, tensor = {name: w.detach() for name, w in net.named_parameters()}, tree_j2t(x)
    forward = functools.partial(torch.func.functional_call, net)
    wrapped = wrap_torch2jax.torch2jax(forward, weights, tensor)
    step = jax.jit(jax.value_and_grad(lambda params, x: loss(wrapped(params, x))))
    return functools.partial(step, tree_t2j(weights), x)


def training_step(make: Callable[[], tuple[nn.Module, jax.Array]]) -> Work:
    net, x = make()
    ours = our_step(net, x)
    others = bridges(lambda params, x: torch.func.functional_call(net, params, x), *ours.args)
    del others[OURS]
    others = jitted(others, lambda f: jax.value_and_grad(lambda *args: loss(f(*args))), *ours.args)
    return Work({OURS: ours, **others, TORCH: torch_step(net, x)})


def compiled_step() -> Work:
    """Inductor's kernels ask for writable pointers to the weights, which they only read."""
    net, x = encoder()
    compiled = torch.compile(net)
    return Work({OURS: our_step(compiled, x), TORCH: torch_step(compiled, x)})


def nnx_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    """With what `nnx.jit` spends in Python on every call, as it does for Flax's own layers."""
    from flax import nnx

    from torch2jax.nnx import TorchModule

    step = nnx.jit(nnx.value_and_grad(lambda layer, x: loss(layer(x))))
    return functools.partial(step, TorchModule(net, rngs=nnx.Rngs(0)), x)


def flax_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    """Under the same `jax.jit` as `our_step`, with the layer split once."""
    from flax import nnx

    from torch2jax.nnx import TorchModule

    graph, params, rest = nnx.split(TorchModule(net, rngs=nnx.Rngs(0)), nnx.Param, ...)

    def objective(params: nnx.State, rest: nnx.State, x: jax.Array) -> jax.Array:
        return loss(nnx.merge(graph, params, rest, copy=True)(x))

    return functools.partial(jax.jit(jax.value_and_grad(objective)), params, rest, x)


def filtered_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    """With what `eqx.filter_jit` spends in Python on every call, and its wait for the result."""
    import equinox as eqx

    from torch2jax.equinox import TorchModule

    step = eqx.filter_jit(eqx.filter_value_and_grad(lambda layer, x: loss(layer(x))))
    return functools.partial(step, TorchModule(net), x)


def equinox_step(net: nn.Module, x: jax.Array) -> Callable[[], Any]:
    """Under the same `jax.jit` as `our_step`, with the layer split once."""
    import equinox as eqx

    from torch2jax.equinox import TorchModule

    params, rest = eqx.partition(TorchModule(net), eqx.is_inexact_array)
    step = jax.jit(jax.value_and_grad(lambda params, x: loss(eqx.combine(params, rest)(x))))
    return functools.partial(step, params, x)


def layer_step(step: Callable[[nn.Module, jax.Array], Callable[[], Any]]) -> Work:
    net, x = mlp()
    return Work({OURS: step(net, x), WRAP_MODULE: our_step(net, x), TORCH: torch_step(net, x)})


def keops_loss() -> Work:
    from pykeops.torch import LazyTensor

    def rbf(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        distances = ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)
        return (-distances).exp().sum(1).sum()

    x, y = normal(2000, 3), normal(2000, 3, seed=1)
    leaf, fixed = tree_j2t(x).requires_grad_(), tree_j2t(y)

    def plain() -> Any:
        value = rbf(leaf, fixed)
        return value, torch.autograd.grad(value, leaf)

    return Work({**jitted(bridges(rbf, x, y), jax.value_and_grad, x, y), TORCH: plain})


def _row_loss(w: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(w @ x).sum()


def _per_row(f: Any) -> Any:
    return jax.vmap(jax.grad(f), (None, 0))


def gradient_per_row(rows: int = 1024, peer: bool = True) -> Work:
    w, xs = normal(64, 64) / 8, normal(rows, 64)
    functions = bridges(_row_loss, w, xs[0]) if peer else {OURS: torch2jax(_row_loss)}
    plain = functools.partial(torch.vmap(torch.func.grad(_row_loss), (None, 0)), *tree_j2t((w, xs)))
    return Work({**jitted(functions, _per_row, w, xs), TORCH: plain})


def gradient_per_row_looped() -> Work:
    """What a function that `torch.vmap` refuses pays, beside the same work batched in torch."""
    work = gradient_per_row(peer=False)
    looped = {OURS: torch2jax(_row_loss, vmap_method="sequential", use_torch_vjp=False)}
    return Work({**work.contenders, **jitted(looped, _per_row, *work.contenders[OURS].args)})


def mlp_with_dropout() -> tuple[nn.Module, jax.Array]:
    hidden = [layer for n in (64, 128) for layer in (nn.Linear(n, 128), nn.Tanh(), nn.Dropout(0.1))]
    return nn.Sequential(*hidden, nn.Linear(128, 10)).to(DEVICE), normal(256, 64)


def layer_with_dropout() -> tuple[nn.Module, jax.Array]:
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
    return layer.to(DEVICE), normal(256, 1, 16, 64)


def gradient_per_example(make: Callable[[], tuple[nn.Module, jax.Array]]) -> Work:
    """Each row has a key of its own. Plain torch draws other masks, so results are not compared."""
    net, xs = make()
    apply, params, state = wrap_module(net)
    keys = jax.random.split(jax.random.key(0), len(xs))
    gradient = jax.grad(lambda params, x, key: loss(apply(params, state, x, rng=key)[0]))
    ours = jax.jit(jax.vmap(gradient, (None, 0, 0)))
    first = jax.tree.map(lambda rows: rows[0], ours(params, xs, keys))
    for name, alone in gradient(params, xs[0], keys[0]).items():
        np.testing.assert_allclose(first[name], alone, atol=1e-4)

    plain = torch.func.grad(lambda weights, x: loss(torch.func.functional_call(net, weights, x)))
    batched = torch.vmap(plain, (None, 0), randomness="different")
    return Work(
        {
            OURS: functools.partial(ours, params, xs, keys),
            TORCH: functools.partial(batched, *tree_j2t((params, xs))),
        },
        compared=False,
    )


def lstm_per_example(width: int, steps: int) -> Work:
    """`torch.vmap` cannot batch an LSTM, so plain torch loops over its fused kernel."""
    net, xs = nn.LSTM(width, width).to(DEVICE), normal(64, steps, width)
    apply, params, state = wrap_module(net)
    gradient = jax.grad(lambda params, x: loss(apply(params, state, x)[0][0]))
    ours = jax.jit(jax.vmap(gradient, (None, 0)))
    weights, rows = dict(net.named_parameters()), tree_j2t(xs)

    def loop() -> dict[str, torch.Tensor]:
        found = [torch.autograd.grad(loss(net(x)[0]), [*weights.values()]) for x in rows]
        return dict(zip(weights, map(torch.stack, zip(*found, strict=True)), strict=True))

    return Work({OURS: functools.partial(ours, params, xs), TORCH: loop})


class _WithLoss(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return loss(super().forward(x))


def hessian_product(loss_in_torch: bool) -> Work:
    net, x = mlp()
    apply, params, state = wrap_module(_WithLoss(*net) if loss_in_torch else net)
    direction = {name: normal(*value.shape) for name, value in params.items()}

    @jax.jit
    def ours(params: Any, direction: Any, x: jax.Array) -> Any:
        finish = (lambda y: y) if loss_in_torch else loss
        grad = jax.grad(lambda params: finish(apply(params, state, x)[0]))
        return jax.jvp(grad, (params,), (direction,))[1]

    weights, tangents, tensor = tree_j2t((params, direction, x))

    def objective(weights: Any) -> torch.Tensor:
        return loss(torch.func.functional_call(net, weights, tensor))

    def reverse_over_reverse() -> Any:
        leaves = [net.get_parameter(name) for name in weights]
        slopes = torch.autograd.grad(loss(net(tensor)), leaves, create_graph=True)
        return torch.autograd.grad(slopes, leaves, list(tangents.values()))

    def forward_over_reverse() -> Any:
        return torch.func.jvp(torch.func.grad(objective), (weights,), (tangents,))[1]

    return Work(
        {
            OURS: functools.partial(ours, params, direction, x),
            TORCH: reverse_over_reverse,
            f"{TORCH}, forward over reverse": forward_over_reverse,
        }
    )
