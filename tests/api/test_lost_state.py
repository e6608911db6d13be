"""What a forward changes is carried, or refused with a remedy. Records and caches just work."""

import ast
import collections
import copy
import re
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, tensor
from torch import nn
from ways import (
    TRAINABLE,
    Forward,
    X,
    assert_like_torch,
    assert_trains_like_torch,
    bridged,
    in_ways,
)

from torch2jax import torch2jax, wrap_module

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def refusal(way, net, *calls, transform=jax.jit):
    """The message with which one of the calls is refused."""
    with pytest.raises(Exception, match=r"torch before wrapping|mutable=") as caught:
        f = transform(bridged(way, net))
        for x in calls or [X]:
            jax.block_until_ready(f(x))
    return str(caught.value)


def mutable_in(message):
    return ast.literal_eval(re.search(r"mutable=(\(.*?\))", message)[1])


def assert_carried(net, *calls, **options):
    apply, params, state = wrap_module(net, **options)
    step = jax.jit(apply)
    for x in calls or (X, 2 * X, -X, X):
        y, state = step(params, state, x)
        params = {name: state.get(name, value) for name, value in params.items()}
        assert_close(y, net(tensor(x)))


# Modules that initialize themselves.


def act_norm():
    def forward(self, x):
        if not self.ready:
            self.scale.data = 1 / x.detach().std(0)
            self.ready.fill_(1)
        return self.linear(x * self.scale)

    return Forward(forward, {"ready": torch.tensor(0)}, scale=nn.Parameter(torch.ones(3)))


def act_norm_with_a_plain_flag():
    def forward(self, x):
        if not self.ready:
            with torch.no_grad():
                self.scale.copy_(1 / x.std(0))
            self.ready = True
        return self.linear(x * self.scale)

    return Forward(forward, ready=False, scale=nn.Parameter(torch.ones(3)))


def centred_by_buffers():
    def forward(self, x):
        if not self.ready:
            self.mean.copy_(x.detach().mean(0)), self.ready.fill_(True)
        return self.linear(x - self.mean)

    return Forward(forward, {"ready": torch.tensor(False), "mean": torch.zeros(3)})


def test_buffers_that_a_first_call_sets_are_carried_and_cannot_be_frozen():
    net = centred_by_buffers()
    assert "once in torch" in refusal("frozen", net)
    assert_carried(net)
    assert_like_torch(torch2jax(net), net)


def set_once(make, register=False, empty=None):
    def forward(self, x):
        if self.first is None or not self.first.numel():
            self.first = make(x.detach())
        return self.linear(x) * self.first

    return Forward(forward, {"first": empty}) if register else Forward(forward, first=empty)


def resized_buffer():
    def forward(self, x):
        if not self.mean.numel():
            self.mean.resize_(3).copy_(x.detach().mean(0))
        return self.linear(x - self.mean)

    return Forward(forward, {"mean": torch.empty(0)})


def new_layer():
    def forward(self, x):
        if not hasattr(self, "head"):
            self.head = nn.Linear(3, 3)
        return self.head(self.linear(x))

    return Forward(forward)


INITIALIZING = {
    "scale": act_norm,
    "scale|ready": act_norm_with_a_plain_flag,
    "first": lambda: set_once(lambda x: x.mean(0)),
    "first|None": lambda: set_once(lambda x: x.mean(0), register=True),
    "first|empty": lambda: set_once(lambda x: x.mean(0), register=True, empty=torch.empty(0)),
    "first|drawn": lambda: set_once(lambda x: torch.randn(3)),
    "first|numpy": lambda: set_once(lambda x: torch.tensor(np.random.rand(3)).float()),
    "mean": resized_buffer,
    "head": new_layer,
}


@in_ways("frozen", "apply", "equinox")
@pytest.mark.parametrize("name", INITIALIZING)
def test_a_module_that_initializes_itself_needs_one_call_in_torch(name, way):
    net = INITIALIZING[name]()
    message = refusal(way, net)
    assert re.search(name, message) and "once in torch before wrapping" in message
    net(tensor(X))
    f = bridged(way, net)
    assert_close([f(2 * X), f(-X)], [net(tensor(2 * X)), net(tensor(-X))])


# Parameters that the forward writes to.


def codebook():
    def forward(self, x):
        self.codes.data.lerp_(x.detach().mean(0), 0.1)
        return self.linear(x) - self.codes

    return Forward(forward, codes=nn.Parameter(torch.randn(3)))


def clamped():
    def forward(self, x):
        with torch.no_grad():
            self.linear.weight.clamp_(-0.2, 0.2)
        return self.linear(x)

    return Forward(forward)


def renormed():
    def forward(self, x):
        self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 0.3)
        return self.linear(x)

    return Forward(forward)


def max_norm():
    table = nn.Embedding(4, 3, max_norm=0.5)
    return Forward(lambda self, x: x * self.table(torch.arange(4)), table=table)


@pytest.mark.parametrize("make", [codebook, clamped, renormed, max_norm])
def test_a_write_to_a_parameter_is_refused_until_it_is_named(make):
    net = make()
    names = mutable_in(refusal("apply", net))
    assert mutable_in(refusal("equinox", net)) == names
    assert_trains_like_torch(net, mutable=names)


@pytest.mark.parametrize("make", [codebook, renormed, act_norm])
def test_a_flax_layer_keeps_a_write_to_a_parameter(make):
    net = make()
    nnx, layers = pytest.importorskip("flax.nnx"), pytest.importorskip("torch2jax.nnx")
    layer, call = layers.TorchModule(net, rngs=nnx.Rngs(0)), nnx.jit(lambda layer, x: layer(x))
    for x in (X, 2 * X, -X):
        assert_close(call(layer, x), net(tensor(x)))
    assert_close(dict(layer.to_torch().state_dict()), dict(net.state_dict()))


@pytest.mark.parametrize("grad", [False, True])
def test_a_clamp_that_first_bites_later_is_not_lost(grad):
    net = clamped()
    net(tensor(X))
    apply, params, state = wrap_module(net)
    loss = lambda params: apply(params, state, X)[0].sum()
    step = jax.jit(jax.grad(loss) if grad else loss)
    with pytest.raises(Exception, match=r"mutable=\('linear.weight',\)"):
        jax.block_until_ready([step(params), step(params)])
        jax.block_until_ready(step({name: 2 * value for name, value in params.items()}))


# State in plain attributes.


def schedule():
    def forward(self, x):
        self.steps += 1
        return self.linear(x) * min(1, self.steps / 3)

    return Forward(forward, steps=0)


def late_schedule():
    def forward(self, x):
        self.steps += 1
        return self.linear(x) * (1 if self.steps < 10_000 else 2)

    return Forward(forward, steps=0)


def slow_decay():
    def forward(self, x):
        self.temperature *= 0.999999
        return self.linear(x) / self.temperature

    return Forward(forward, temperature=1.0)


def totals():
    def forward(self, x):
        self.total += x.detach().sum()
        self.count = self.count + x.numel()
        return self.linear(x) - self.total / self.count

    return Forward(forward, total=torch.tensor(0.0), count=torch.tensor(0))


def in_helpers():
    def forward(self, x):
        self.helper.steps += 1
        self.table["mean"] = 0.9 * self.table["mean"] + 0.1 * x.detach().mean()
        return self.linear(x) * self.helper.steps + self.table["mean"]

    return Forward(
        forward, helper=types.SimpleNamespace(steps=0), table={"mean": torch.tensor(0.0)}
    )


def toggle():
    def forward(self, x):
        self.odd = not self.odd
        return self.linear(x) * (2 if self.odd else 1)

    return Forward(forward, odd=False)


def running_maximum():
    def forward(self, x):
        self.most = max(self.most, float(x.detach().abs().max()))
        return self.linear(x) / self.most

    return Forward(forward, most=0.0)


@pytest.mark.parametrize(
    "make", [schedule, late_schedule, slow_decay, totals, in_helpers, toggle, running_maximum]
)
def test_state_in_an_attribute_is_refused_until_it_is_named(make):
    net = make()
    names = mutable_in(refusal("apply", net))
    assert mutable_in(refusal("frozen", net, transform=lambda f: f)) == names
    assert_carried(net, mutable=names)


@in_ways("frozen", *TRAINABLE)
@pytest.mark.parametrize("transform", [jax.vmap, jax.jacrev], ids=["vmap", "grad"])
def test_a_hidden_state_that_starts_as_none_is_refused(way, transform):
    def forward(self, x):
        self.hidden = self.linear(x if self.hidden is None else x + self.hidden.detach())
        return self.hidden

    net = Forward(forward, hidden=None)
    assert mutable_in(refusal(way, net, transform=transform)) == ("hidden",)
    assert net.hidden is None
    if way == "apply":
        net(tensor(X))
        assert_carried(net, mutable=("hidden",))


def test_state_is_refused_also_with_declared_shapes():
    f = jax.jit(bridged("apply", schedule(), output_shapes=X))
    with pytest.raises(Exception, match=r"mutable=\('steps',\)"):
        f(X).block_until_ready()


def history(make):
    def forward(self, x):
        self.past.append(x.detach().mean())
        return self.linear(x) - sum(self.past) / len(self.past)

    return Forward(forward, past=make())


def full_window():
    def forward(self, x):
        self.past.append(x.detach())
        return x + (self.past[0] if len(self.past) == 50 else 0)

    return Forward(forward, past=collections.deque(maxlen=50))


def test_a_delay_line_is_state_although_no_early_result_shows_it():
    def forward(self, x):
        self.past.append(x.detach())
        return x + self.past.pop(0)

    assert "past" in refusal("apply", Forward(forward, past=list(torch.zeros(5, 4, 3).clone())))


def numpy_counter():
    def forward(self, x):
        self.count += 1
        return self.linear(x) * float(self.count[0])

    return Forward(forward, count=np.zeros(1))


@in_ways("frozen", "apply")
@pytest.mark.parametrize(
    "make",
    [
        lambda: history(list),
        lambda: history(lambda: collections.deque(maxlen=3)),
        full_window,
        numpy_counter,
    ],
)
def test_state_that_jax_cannot_carry_is_refused_with_a_remedy_for_it(way, make):
    message = refusal(way, make())
    assert re.search("past|count", message) and "buffer" in message and "mutable=" not in message


@in_ways("frozen", "apply")
@pytest.mark.parametrize("kind", ["number", "tensor", "numpy", "large numpy", "numpy in torch"])
def test_state_that_first_changes_in_a_later_call_is_refused(way, kind):
    def forward(self, x):
        if x.max() > 100 and kind == "numpy in torch":
            torch.from_numpy(self.overflows).add_(1)
        elif x.max() > 100:
            self.overflows += 1
        return self.linear(x) * (1 + float(np.ravel(np.asarray(self.overflows).tolist())[0]))

    first = {"number": 0, "tensor": torch.zeros(1), "large numpy": np.zeros(2**15)}
    net = Forward(forward, overflows=first.get(kind, np.zeros(1)))
    assert "overflows" in refusal(way, net, X, X, X, 1000 * X)
    assert not np.any(np.asarray(net.overflows))


class Median(nn.Module):
    def __init__(self):
        super().__init__()
        self.updates, self.values = 0, []

    def forward(self, x):
        self.updates += 1
        self.values.append(x.detach())
        return x.median()

    def compute(self):
        return torch.cat(self.values).median()


@pytest.mark.parametrize("mutable", [(), ("updates",)])
def test_a_list_that_another_method_reads_is_not_dropped_from_the_state(mutable):
    apply, params, state = wrap_module(Median(), mutable=mutable)
    with pytest.raises(RuntimeError, match=r"changes values when.*no list.*buffer"):
        apply(params, state, X)


# What is no state.


def record():
    def forward(self, x):
        self.last_attention = y = self.linear(x).softmax(-1)
        self.last_shape, self.stats["mean"] = x.shape, y.detach().mean()
        self.log.append(y.detach())
        return y

    return Forward(forward, stats={}, log=[])


def positions(register):
    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(len(x))[:, None].sin()
        return self.linear(x) + self.table[: len(x)]

    net = Forward(forward)
    net.register_buffer("table", None, persistent=False) if register else vars(net).update(
        table=None
    )
    return net


def masks_by_length():
    def forward(self, x):
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.ones(len(x), len(x)).tril()
        return self.masks[len(x)] @ self.linear(x)

    return Forward(forward, masks={})


def scratch():
    def forward(self, x):
        self.work[:] = np.arange(3)
        return self.linear(x) * torch.tensor(self.work)

    return Forward(forward, work=np.zeros(3, np.float32))


def pruned():
    from torch.nn.utils import prune

    net = Forward()
    prune.l1_unstructured(net.linear, "weight", 0.5)
    return net


@in_ways("frozen", "apply")
@pytest.mark.parametrize(
    "make",
    [record, lambda: positions(False), lambda: positions(True), masks_by_length, scratch, pruned],
)
def test_records_and_caches_work_without_a_warning(way, make):
    net = make()
    f = bridged(way, net)
    assert_like_torch(f, net)
    assert_close(f(jnp.tile(X, (2, 1))), net(tensor(X).repeat(2, 1)))


# Buffers.

SHARED = {}


def by_closure(net):
    scale = net.scale
    return lambda self, x: x * scale


def by_closure_over_the_module(net):
    return lambda self, x: x * net.scale


def by_default_argument(net):
    return lambda self, x, scale=net.scale: x * scale


def by_proxy(net):
    vars(net)["parent"] = weakref.proxy(net)
    return lambda self, x: x * self.parent.scale


def by_global(net):
    SHARED["scale"] = net.scale
    return lambda self, x: x * SHARED["scale"]


def by_view(net):
    column = net.scale[None]
    return lambda self, x: x * column


@pytest.mark.parametrize(
    "route",
    [by_closure, by_closure_over_the_module, by_default_argument, by_proxy, by_global, by_view],
)
def test_a_buffer_reached_around_the_module_is_the_one_in_state_or_is_refused(route, jit):
    net = Forward(None, {"scale": torch.ones(3)})
    net.compute = route(net)
    apply, params, _ = wrap_module(net)
    call = jit(lambda x: apply(params, {"scale": jnp.full(3, 5.0)}, x)[0])
    if route in (by_global, by_view):
        with pytest.raises(Exception, match=r"instead of state\['scale'\].*from `self`"):
            call(X).block_until_ready()
    else:
        assert_close([call(X), call(2 * X)], [5 * X, 10 * X])


@pytest.mark.parametrize("grad", [False, True])
def test_a_fused_observer_whose_zero_point_first_changes_later(grad):
    from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

    net = nn.Sequential(FusedMovingAvgObsFakeQuantize(averaging_constant=0.5), nn.Linear(3, 3))
    net(tensor(abs(X)))
    apply, params, state = wrap_module(net)

    def loss(params, state, x):
        y, state = apply(params, state, x)
        return y.sum(), state

    step = jax.jit(jax.value_and_grad(loss, has_aux=True) if grad else lambda *a: (loss(*a), 0))
    for x in (abs(X), abs(X), X, -abs(X)):
        (value, state), _ = step(params, state, x)
        assert_close(value, net(tensor(x)).sum())
        assert_close(state, dict(net.named_buffers()))
    assert state["0.zero_point"] != 0


def test_a_buffer_that_first_changes_in_a_later_compiled_call_names_a_remedy_that_works():
    def forward(self, x):
        if x.max() > 100:
            self.overflows.add_(1)
        return self.linear(x) * (1 + self.overflows)

    net = Forward(forward, {"overflows": torch.zeros(())})
    names = mutable_in(refusal("apply", copy.deepcopy(net), X, X, 1000 * X))
    assert_carried(net, X, X, 200 * X, X, mutable=names)


@in_ways("frozen", "apply")
def test_a_write_to_a_buffer_that_another_views_names_both(way):
    def forward(self, x):
        self.counts.add_(1)
        return x * self.first

    counts = torch.zeros(4)
    with pytest.raises(RuntimeError, match="writes to counts, which shares memory with first"):
        bridged(way, Forward(forward, {"counts": counts, "first": counts[:3]}))(X)
    net = Forward(lambda self, x: x * self.counts.add_(1)[:3], {"counts": counts})
    assert_carried(net)


def test_a_frozen_batch_norm_drops_its_updates():
    net = nn.BatchNorm1d(3)
    assert_like_torch(torch2jax(net), copy.deepcopy(net), tol=1e-4)
    assert net.num_batches_tracked == 0 and not net.running_mean.any()


# NumPy arrays on a parameter's memory.


@in_ways(*TRAINABLE)
def test_a_numpy_view_of_a_parameter_is_refused(way):
    net = Forward(lambda self, x: self.linear(x) * float(self.view.sum()))
    net.view = net.linear.weight.detach().numpy()[1:]
    with pytest.raises(ValueError, match=r"view, a NumPy view of linear\.weight.*\.copy\(\)"):
        bridged(way, net)
    net.view = net.view.copy()
    assert_like_torch(bridged(way, net), net)


FIRST_VALUES = np.ones(3, np.float32)


def test_a_parameter_may_be_made_from_an_array_that_the_forward_does_not_read():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = FIRST_VALUES
            self.scale = nn.Parameter(torch.from_numpy(FIRST_VALUES))

        def forward(self, x):
            return self.scale * x

    assert_trains_like_torch(Scale())


# What is kept on a tensor, or in the tables of hooks.


def counts_on_its_weight(self, x):
    weight = self.linear.weight
    weight.calls = getattr(weight, "calls", 0) + 1
    return self.linear(x) * (2 if weight.calls > 50 else 1)


@in_ways("frozen", *TRAINABLE)
@pytest.mark.parametrize("exists", [False, True])
def test_state_in_an_attribute_of_a_weight_is_refused(way, exists):
    net = Forward(counts_on_its_weight)
    vars(net.linear.weight).update({"calls": 0} if exists else {})
    assert "changes linear.weight.calls" in refusal(way, net)
    assert vars(net.linear.weight) == ({"calls": 0} if exists else {})


@in_ways("frozen", *TRAINABLE)
def test_a_record_in_an_attribute_of_a_weight_works(way):
    def forward(self, x):
        self.linear.weight.last_input = x.detach()
        return self.linear(x)

    assert_like_torch(bridged(way, net := Forward(forward)), net.linear)


def with_one_time_hook(action):
    net = nn.Linear(3, 3)

    def hook(module, args):
        handle.remove()
        return action(module, *args)

    handle = net.register_forward_pre_hook(hook)
    return net


def initialize(module, x):
    module.weight.data.fill_(0.5)


@in_ways("frozen", *TRAINABLE)
def test_a_hook_that_initializes_the_module_and_removes_itself_is_refused(way):
    net = with_one_time_hook(initialize)
    assert "once in torch" in refusal(way, net)
    net(tensor(X))
    assert (net.weight == 0.5).all()
    assert_like_torch(bridged(way, net), net)


@in_ways("frozen", "apply")
def test_any_other_hook_that_removes_itself_is_refused_before_it_has(way):
    net = with_one_time_hook(lambda _, x: 2 * x)
    assert "removes one of its hooks" in refusal(way, net)
    assert_close(net(tensor(X)), net(tensor(2 * X)))


@in_ways("frozen", *TRAINABLE)
def test_a_hook_that_each_call_installs_anew_is_no_state(way):
    def forward(self, x):
        if not self.has_hook:
            self.linear.register_forward_hook(lambda module, args, y: 2 * y)
            self.has_hook = True
        return self.linear(x)

    net = Forward(forward, has_hook=False)
    assert_like_torch(bridged(way, net), copy.deepcopy(net))


def test_a_norm_layer_that_tracing_skipped_updates_its_statistics():
    net = Forward(lambda self, x: self.norm(x) if x.max() > 5 else x, norm=nn.BatchNorm1d(3))
    apply, params, state = wrap_module(net)
    step = jax.jit(apply)
    for x in (X, 20 * X, X, 30 * X):
        y, state = step(params, state, x)
        assert_close((y, state), (net(tensor(x)), dict(net.named_buffers())))


def test_the_option_names_all_that_another_method_reads():
    class Extremes(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.most, self.last = 0, torch.tensor(-torch.inf), None

        def forward(self, x):
            self.count, self.most, self.last = self.count + 1, self.most.max(x.max()), x
            return x

        def summary(self):
            return self.count, self.most

    assert mutable_in(refusal("apply", Extremes())) == ("count", "most")
    with pytest.raises(RuntimeError, match="changes most"):
        bridged("apply", Extremes(), mutable="count")(X)


def test_state_behind_a_gate_that_starts_at_zero_is_refused():
    def forward(self, x):
        y, self.previous = x if self.previous is None else x + self.gate * self.previous, x.detach()
        return y

    net = Forward(forward, previous=None, gate=nn.Parameter(torch.zeros(())))
    assert "changes previous" in refusal("apply", net)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_teacher_that_starts_equal_to_its_student_follows_it(in_place):
    def forward(self, x):
        for new, old in zip(self.linear.parameters(), self.teacher.parameters(), strict=True):
            step = (new.data - old.data) / 4
            old.data.add_(step) if in_place else setattr(old, "data", old.data + step)
        return self.linear(x) - self.teacher(2 * x)

    net = Forward(forward)
    net.teacher = copy.deepcopy(net.linear).requires_grad_(False)
    net.teacher.weight.mul_(2)
    assert_trains_like_torch(net)


def test_a_backward_that_writes_to_a_buffer_is_refused():
    def forward(self, x):
        y = self.linear(x) / self.scale.clone()
        if y.requires_grad:
            y.register_hook(lambda slope: self.scale.add_(slope.norm()) * 0 + slope)
        return y

    apply, params, state = wrap_module(Forward(forward, {"scale": torch.ones(())}))
    with pytest.raises(Exception, match=r"writes to state\['scale'\] in its backward"):
        jax.value_and_grad(lambda params: apply(params, state, X)[0].sum())(params)


def leaks(self, x):
    self.level = 0.5 * self.level + self.linear(x).sum().sin()
    return self.level


def leaks_in_place(self, x):
    return self.level.mul_(0.5).add_(self.linear(x).sum().sin()).clone()


@pytest.mark.parametrize(
    ("forward", "level"), [(leaks, "number"), (leaks, "buffer"), (leaks_in_place, "buffer")]
)
def test_a_gradient_flows_through_carried_state_as_in_torch(forward, level, jit):
    if level == "number":
        net, options = Forward(forward, level=0.0), {"mutable": "level"}
    else:
        net, options = Forward(forward, {"level": torch.zeros(())}), {}
    apply, params, state = wrap_module(net, **options)
    loss = lambda params: jax.lax.scan(lambda s, x: apply(params, s, x)[::-1], state, X)[1].sum()
    step = jit(jax.value_and_grad(loss))
    (expected := sum(map(net, tensor(X)))).backward()
    for _ in range(3):
        assert_close(step(params), (expected, {n: p.grad for n, p in net.named_parameters()}))


def test_a_gradient_through_a_buffer_that_tracing_did_not_see_is_refused():
    net = Forward(leaks, {"level": torch.zeros(())})
    apply, params, state = wrap_module(net, output_shapes=jnp.zeros(()))
    with pytest.raises(Exception, match="none would flow to the next call"):
        jax.grad(lambda params: apply(params, state, X)[0])(params)


def anchored():
    def forward(self, x):
        if self.anchor is None:
            self.anchor = self.linear.weight.detach().clone()
        return self.linear(x) + (self.linear.weight - self.anchor).square().sum()

    return Forward(forward, anchor=None)


def test_a_value_that_training_keeps_from_the_first_weights_is_refused_until_it_is_made():
    net = anchored()
    assert "anchor" in refusal("apply", net)
    net(tensor(X))
    assert_trains_like_torch(net)


def test_a_value_made_from_the_weights_in_eval_mode_is_a_cache():
    net = anchored().eval()
    assert_like_torch(bridged("apply", net), copy.deepcopy(net))


def test_a_dict_that_is_read_only_once_it_is_long_is_state():
    def forward(self, x):
        self.bank[len(self.bank)] = x.detach()
        return x + (sum(self.bank.values()) if len(self.bank) > 50 else 0)

    assert "bank" in refusal("apply", Forward(forward, bank={}))


def test_samples_that_the_first_call_draws_from_entropy_are_state():
    def forward(self, x):
        if self.samples is None:
            self.samples = torch.tensor(np.random.default_rng().random(3), dtype=x.dtype)
        return x * self.samples

    assert "samples" in refusal("apply", Forward(forward, samples=None))


def by_longest():
    def forward(self, x):
        self.longest = max(self.longest, len(x))
        return self.linear(x) / self.longest

    return Forward(forward, longest=2)


@pytest.mark.parametrize("way", ["frozen", "apply"])
@pytest.mark.parametrize("lengths", [(4, 3), (3, 4, 3), (2, 4, 2)])
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f])
def test_state_that_only_a_call_of_other_shapes_shows_is_refused(way, lengths, transform):
    calls = [X[:length] for length in lengths]
    names = mutable_in(refusal(way, by_longest(), *calls, transform=transform))
    assert_carried(by_longest(), *calls, mutable=names)


@pytest.mark.parametrize("way", ["frozen", "apply"])
def test_a_table_that_grows_with_the_longest_call_is_a_cache(way):
    def forward(self, x):
        if len(x) > self.longest:
            self.longest, self.table = len(x), torch.arange(len(x), device=x.device)[:, None]
        return self.linear(x) + self.table[: len(x)]

    net = Forward(forward, longest=0, table=None)
    twin, f = copy.deepcopy(net), jax.jit(bridged(way, net))
    for length in (2, 4, 3, 2, 4):
        assert_close(f(X[:length]), twin(tensor(X[:length])))


@pytest.mark.parametrize("way", ["frozen", "apply"])
def test_a_decay_that_is_slower_than_rounding_is_state(way):
    def forward(self, x):
        self.tau = self.tau * 0.999999
        return x * self.tau

    assert mutable_in(refusal(way, Forward(forward, tau=torch.tensor(2.0)))) == ("tau",)


def calibrate(self, x):
    self.seen.append(x.detach().sum())
    if len(self.seen) == self.enough:
        self.scale = sum(self.seen)
    return x * self.scale


def every_seventh(self, x):
    self.seen.append(x.detach().sum())
    return x if len(self.seen) % 7 else 2 * x


@pytest.mark.parametrize("forward", [calibrate, every_seventh])
def test_a_list_whose_length_decides_is_state(forward):
    assert "changes seen" in refusal("apply", Forward(forward, seen=[], enough=8, scale=1.0))


def test_a_log_that_is_cut_by_its_length_is_sent_to_a_deque():
    def forward(self, x):
        self.seen.append(x.detach().sum())
        if isinstance(self.seen, list) and len(self.seen) > 100:
            self.seen.pop(0)
        return self.linear(x)

    assert "deque(maxlen=" in refusal("apply", Forward(forward, seen=[]))
    net = Forward(forward, seen=collections.deque(maxlen=100))
    assert_like_torch(bridged("apply", net), copy.deepcopy(net))


def test_state_in_an_object_on_a_weight_is_refused_without_naming_mutable():
    def forward(self, x):
        self.linear.weight.notes.steps += 1
        return x * self.linear.weight.notes.steps

    net = Forward(forward)
    net.linear.weight.notes = notes = types.SimpleNamespace(steps=0)
    assert "mutable" not in refusal("apply", net)
    with pytest.raises(ValueError, match="Keep it on the module"):
        wrap_module(net, mutable="linear.weight.notes.steps")
    assert notes.steps == 0
