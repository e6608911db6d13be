"""The remedies and the draws on tensors that are not on the CPU.

The rehearsal's tensors are all on the CPU, so it cannot see one that is made on the wrong device.
"""

import contextlib
import functools
import inspect
import textwrap

import pytest
import test_second_derivatives
import torch
import torch.nn.functional as F
from other_device import META, OtherDevice, WrongDevice
from support import assert_close, tensor
from test_recurrent import CASES as RECURRENT
from test_recurrent import Loss
from test_remedy_table import NORMS
from test_row_draws import OPERATORS
from test_second_derivatives import CASES, point
from test_transform_faults import FAULTS

from torch2jax._torch import randomness, remedies, row_draws, thread_state, torch_private
from torch2jax._torch.remedies import segments
from torch2jax._torch.user_generators import KnownGenerators

pytestmark = [
    pytest.mark.cpu_only("it simulates a second device"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]


@pytest.fixture
def other(monkeypatch):
    def with_values(make, data, device=None, **options):
        """`torch.tensor` drops the values of a tensor that it makes on the meta device."""
        source = data.device if isinstance(data, torch.Tensor) else None
        made = make(data, device=source or "cpu", **options)
        return made.to(device or source or torch.get_default_device())

    for name in ("tensor", "as_tensor"):
        monkeypatch.setattr(torch, name, functools.partial(with_values, getattr(torch, name)))
    # Autocast refuses to be asked about the meta device.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    with OtherDevice() as mode:
        yield mode


def remedied(action, *, batched, higher_order):
    remedies.switch_on(batched=batched, differentiated=True, higher_order=higher_order)
    try:
        return action()
    finally:
        remedies.switch_off()


def three_orders(function, x):
    x = x.clone().requires_grad_()
    results = [function(x)]
    for _ in range(3):
        total = results[-1].sin().sum() + x.sum() ** 4
        results += torch.autograd.grad(total, x, create_graph=True)
    return results


def attention(x):
    mask = torch.ones(3, 3, dtype=torch.bool, device=x.device)
    return F.scaled_dot_product_attention(x, x, x, mask, is_causal=True)


HIGHER_ORDER = {name: case[1:] for name, case in CASES.items() if "sparse" not in name}
del HIGHER_ORDER["ctc"]  # Under any dispatch mode, torch itself divides by lengths on the CPU.
HIGHER_ORDER |= {name: ((2, 3, 4), function) for name, function in NORMS.items()}
HIGHER_ORDER |= {"attention": ((1, 2, 3, 4), attention), "det": ((4, 4), torch.det)}


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_three_orders_equal_the_cpus(name, other, monkeypatch):
    def on(device):
        constant = lambda *args, **options: torch.tensor(*args, **options, device=device)
        monkeypatch.setattr(test_second_derivatives, "T", constant)
        action = lambda: three_orders(function, point(shape).to(device))
        return remedied(action, batched=False, higher_order=True)

    shape, function = HIGHER_ORDER[name]
    assert_close(on(META), on("cpu"), 1e-6)


@pytest.mark.parametrize("name", FAULTS)
def test_a_batched_gradient_equals_the_cpus(name, other, x64):
    def on(device):
        rows = [torch.stack([tensor(x)] * 2).to(device) for x in FAULTS[name].first_row()]
        step = torch.vmap(torch.func.grad(lambda *args: function(*args).sin().sum()))
        return remedied(lambda: step(*rows), batched=True, higher_order=True)

    function = FAULTS[name].function
    if name == "index_fill":
        function = lambda value, index: value.new_ones(4).index_fill(0, index, value)
    assert_close(on(META), on("cpu"), 1e-6)


@pytest.mark.parametrize("name", RECURRENT)
def test_per_example_gradients_of_a_recurrent_layer_equal_the_cpus(name, other):
    def on(device):
        weights = {name: weight.detach().to(device) for name, weight in net.named_parameters()}
        loss = lambda weights, x: torch.func.functional_call(net, weights, (x, []))[0]
        step, xs = torch.vmap(torch.func.grad(loss), (None, 0)), point((2, *shape)).to(device)
        return remedied(lambda: step(weights, xs), batched=True, higher_order=False)

    make, shape, _ = RECURRENT[name]
    net = Loss(make())
    assert_close(on(META), on("cpu"), 1e-6)


def keyed(device, action):
    def body(undo):
        draws = randomness.Draws(device, KnownGenerators(), seeded=True)
        undo.append(lambda: randomness._kernels.switch(False))
        draws.install(undo)
        with META:
            return action(draws)

    return thread_state.protected((), body)


DRAWS = {name: f for name, f in OPERATORS.items() if name not in ("fork_rng", "manual_seed")}
DRAWS |= {
    "a draw on the CPU": lambda x: x * torch.rand(6, device="cpu").to(x.device) + torch.rand(6),
    "a scalar on the CPU": lambda x: torch.normal(x, torch.ones((), device="cpu")),
}
# These need the patch of `Dirichlet.rsample`, which is no part of `Draws`.
del DRAWS["Beta"], DRAWS["Dirichlet"]
# These call `Tensor.new`, which vmap has for the CPU and for CUDA only.
del DRAWS["Multinomial"], DRAWS["Exponential, Cauchy"], DRAWS["Uniform, Laplace"]


@pytest.mark.parametrize("name", DRAWS)
def test_each_row_has_the_draw_of_a_call_of_its_own(name, other):
    if name == "attention" and torch.__version__ < "2.13":
        pytest.skip("torch 2.10 asserts when a kernel inside attention enters a dispatch mode")
    function, device, layouts = DRAWS[name], other.device, {}
    xs, keys = point((3, 4, 6)).float().to(META), torch.arange(6).view(3, 2).to(META)

    def alone(draws, x, key):
        draws.seed(key.tolist())
        return row_draws.noting_layouts(lambda: function(x), layouts)

    def row(x, key):
        return row_draws.RowDraws(device, key, (), layouts, False).run(lambda: function(x))

    def batch(draws):
        draws.enter_vmap()
        draws.seed([])
        return torch.vmap(row)(xs, keys)

    rows = [keyed(device, lambda draws, n=n: alone(draws, xs[n], keys[n])) for n in range(3)]
    found = keyed(device, batch)
    assert found.is_meta and device.generator.get_state() == (0, 0)
    assert_close(found, torch.stack(rows))


MISTAKES = {
    "a remedy's constant": (
        (segments._segments, ", device=starts.device", ""),
        lambda *fixtures: test_three_orders_equal_the_cpus("embedding_bag sum plain", *fixtures),
    ),
    "the rows' buffer": (
        (
            row_draws.RowDraws._blank,
            "strides, dtype=like.dtype, device=like.device",
            "strides, dtype=like.dtype",
        ),
        lambda other, _: test_each_row_has_the_draw_of_a_call_of_its_own("like", other),
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_tensor_on_the_wrong_device_fails(name, other, monkeypatch):
    (function, old, new), test = MISTAKES[name]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, made := {})
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    with pytest.raises(WrongDevice):
        test(other, monkeypatch)


def test_a_scalar_on_the_cpu_would_bring_the_cpus_generator(other, monkeypatch):
    monkeypatch.setattr(torch_private, "_OTHER_DEVICES", ())
    with pytest.raises(WrongDevice, match="generator"):
        test_each_row_has_the_draw_of_a_call_of_its_own("a scalar on the CPU", other)
