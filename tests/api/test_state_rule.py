"""A record is never read, and a cache comes from weights and shapes. Anything else is state."""

import collections
import copy
import time
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, tensor
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from ways import Forward, X, assert_like_torch, assert_trains_like_torch, bridged, in_ways

from torch2jax import torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")


def by_operator(indices):
    return indices.flip(0)


def by_python(indices):
    return torch.tensor([int(index) for index in indices])


def by_list(indices):
    return torch.tensor(indices.tolist())


OWN_TOLIST = pytest.mark.cpu_only("the rehearsal's own tolist is hidden from function modes")


@in_ways("frozen", "apply")
@pytest.mark.parametrize(
    "derive", [by_operator, by_python, pytest.param(by_list, marks=OWN_TOLIST)]
)
def test_what_is_kept_from_the_first_integers_is_state(way, derive, jit):
    def forward(self, x, indices):
        if self.order is None:
            self.order = derive(indices)
        return x[self.order]

    f = jit(bridged(way, type("Ordered", (Forward,), {"forward": forward})(order=None)))
    with pytest.raises(RuntimeError, match="changes order"):
        f(X, jnp.arange(4))


READS = {
    "tensor": (lambda x: x.detach(), lambda old: old),
    "float": (lambda x: x.mean().item(), lambda old: old),
    "tuple": (lambda x: (x.detach(), 1), lambda old: old[0]),
    "object": (lambda x: types.SimpleNamespace(x=x.detach()), lambda old: old.x),
}


@in_ways("frozen", "apply")
@pytest.mark.parametrize("kind", READS)
@pytest.mark.parametrize("exists", [False, True])
def test_what_only_rare_data_reads_is_refused_when_it_does(way, kind, exists):
    keep, read = READS[kind]

    def forward(self, x):
        old, self.previous = getattr(self, "previous", None), keep(x)
        return x + read(old) if x.max() > 100 and old is not None else self.linear(x)

    net = Forward(forward, **({"previous": None} if exists else {}))
    f = jax.jit(bridged(way, net))
    assert_close([f(X), f(X)], [net.linear(tensor(X))] * 2)
    with pytest.raises(Exception, match="changes previous"):
        f(1000 * X).block_until_ready()


@in_ways("frozen", "apply")
def test_a_log_that_only_rare_data_reads_is_refused_even_if_the_error_is_caught(way):
    def forward(self, x):
        self.log.append(x.detach())
        try:
            return sum(self.log) if x.max() > 100 else x
        except Exception:
            return x

    f = jax.jit(bridged(way, Forward(forward, log=[])))
    assert_close(f(X), X)
    with pytest.raises(Exception, match=r"changes log when.*buffer"):
        f(1000 * X).block_until_ready()


class Decoder(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.memory = None

    def prefill(self, x):
        self.memory = super().forward(x).mean(0)
        return self.memory

    def decode(self, x):
        return x if self.memory is None else x + self.memory

    def forward(self, x):
        return self.prefill(x) if len(x) > 1 else self.decode(x)


def two_shapes(net):
    return (bridged("apply", net),) * 2


def two_shapes_frozen(net):
    return (torch2jax(net),) * 2


def two_methods(net):
    return bridged("apply", net, "prefill"), bridged("apply", net, "decode")


def two_frozen_methods(net):
    return torch2jax(net.prefill), torch2jax(net.decode)


def two_modes(net):
    apply, params, state = wrap_module(net)
    return lambda x: apply(params, state, x)[0], lambda x: apply.eval(params, state, x)[0]


@pytest.mark.parametrize(
    "wrap", [two_shapes, two_shapes_frozen, two_methods, two_frozen_methods, two_modes]
)
@pytest.mark.parametrize("decodes_first", [False, True])
def test_what_a_prefill_leaves_for_a_decode_is_state(wrap, decodes_first, jit):
    prefill, decode = map(jit, wrap(Decoder()))
    if decodes_first:
        assert_close(decode(X[:1]), X[:1])
    prefill(X)
    with pytest.raises(Exception, match=r"changes memory.*mutable=\('memory',\)"):
        decode(X[:1]).block_until_ready()


def test_a_prefill_in_torch_serves_a_later_decode():
    net = Decoder()
    frozen = torch2jax(net)
    frozen(X)
    with torch.no_grad():
        net(tensor(2 * X))
    for decode in (frozen, bridged("apply", net, "decode")):
        assert_close(decode(X[:1]), net(tensor(X[:1])))
    frozen(X)
    with pytest.raises(RuntimeError, match="changes memory"):
        frozen(X[:1])


@in_ways("frozen", "apply")
def test_a_size_that_one_call_leaves_for_another_is_state(way):
    def forward(self, x):
        if len(x) > 1:
            self.length = len(x)
        return x * self.length

    f = bridged(way, Forward(forward, length=1))
    f(X)
    with pytest.raises(RuntimeError, match="changes length"):
        f(X[:1])


@in_ways("frozen", "apply")
def test_an_array_that_only_the_first_call_fills_from_its_data_is_state(way):
    def forward(self, x):
        if not self.ready:
            self.mean.copy_(x.detach().mean(0))
            self.ready = True
        return x - self.mean

    with pytest.raises(RuntimeError, match="changes mean"):
        bridged(way, Forward(forward, mean=torch.zeros(3), ready=False))(X)


def test_a_flag_that_only_rare_data_raises_is_state():
    def forward(self, x):
        self.has_overflowed |= bool(x.max() > 100)
        return x / 2 if self.has_overflowed else x

    f = jax.jit(bridged("apply", Forward(forward, has_overflowed=False)))
    assert_close(f(X), X)
    with pytest.raises(Exception, match="changes has_overflowed"):
        f(1000 * X).block_until_ready()


def test_a_maximum_that_only_rare_data_raises_is_state():
    def forward(self, x):
        self.most = max(self.most, x.detach().max().item())
        return x

    f = jax.jit(bridged("apply", Forward(forward, most=100.0)))
    assert_close(f(X), X)
    with pytest.raises(Exception, match="changes most"):
        f(1000 * X).block_until_ready()


def collects(self, x):
    self.outputs.clear()
    self.outputs += [self.linear(x), x]
    return torch.stack(self.outputs).sum(0)


def collects_numbers(self, x):
    self.outputs.clear()
    self.outputs.append(x.detach().mean().item())
    return self.linear(x) + 0 * sum(self.outputs)


def logs(self, x):
    y = self.linear(x)
    self.outputs.append(y.detach().sum().item())
    self.outputs += [time.time()]
    self.table["train/loss"].append(self.outputs[-1])
    self.table[self.linear].append(y.detach())
    self.seconds = time.time()
    return y


def overwrites(self, x):
    self.work.copy_(x.detach())
    return self.linear(x) + 0 * self.work


class Notes:
    __slots__ = ("mean",)


def notes_in_a_slot(self, x):
    self.notes.mean = x.detach().mean().item()
    return self.linear(x)


def checks_and_caches(self, x):
    assert x.detach().abs().max().item() < 1e6
    if not hasattr(self, "scale"):
        self.scale = x.shape[-1] ** -0.5
    return self.linear(x) * self.scale


def knows_its_class(self, x):
    self.last = x.detach()
    return self.linear(x) * (2 if type(self) is Forward else 3)


@in_ways("frozen", "apply")
@pytest.mark.parametrize(
    "forward",
    [
        collects,
        collects_numbers,
        logs,
        overwrites,
        notes_in_a_slot,
        checks_and_caches,
        knows_its_class,
    ],
)
def test_records_and_caches_of_any_kind_work(way, forward):
    table = collections.defaultdict(list, {"train/loss": []})
    net = Forward(forward, outputs=[], table=table, notes=Notes(), work=torch.zeros(4, 3))
    assert_like_torch(bridged(way, net), copy.deepcopy(net))
    assert not (net.outputs or table["train/loss"] or net.work.any())


@in_ways("frozen", "apply")
def test_a_module_that_is_compiled_whole_may_keep_records(way):
    def forward(self, x):
        self.last = self.linear(x).sin()
        self.log.append(x.detach())
        return self.last

    net = Forward(forward, last=None, log=[])
    f = jax.jit(bridged(way, torch.compile(net, backend="eager", fullgraph=True)))
    assert_close([f(X) for _ in range(3)], [net(tensor(X))] * 3)


def test_a_frozen_module_may_fill_a_buffer_once_and_note_that():
    def forward(self, x):
        if not self.ready:
            self.table.copy_(torch.arange(3))
            self.ready = True
        return self.linear(x) * self.table

    net = Forward(forward, {"table": torch.zeros(3)}, ready=False)
    assert_like_torch(torch2jax(net), copy.deepcopy(net))


# What is made from the weights before wrapping.


class DropsInTrain(nn.Linear):
    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.cache is None:
            self.cache = self.weight.detach().exp()
        return super().forward(x) @ self.cache


class MakesInEval(DropsInTrain):
    def train(self, mode=True):
        self.cache = None if mode else self.weight.detach().exp()
        return nn.Linear.train(self, mode)


@pytest.mark.parametrize("kind", [DropsInTrain, MakesInEval])
def test_a_warm_cache_does_not_answer_in_place_of_params(kind, jit):
    net = kind(3, 3).eval()
    net(tensor(X))
    warm = net.cache
    apply, params, state = wrap_module(net)
    assert net.cache is warm and not net.training
    for _ in range(2):
        params = {name: value / 2 for name, value in params.items()}
        net.train().load_state_dict({name: tensor(value) for name, value in params.items()})
        assert_close(jit(apply.eval)(params, state, X)[0], net.eval()(tensor(X)))


def test_a_train_method_that_merges_weights_leaves_them_as_they_are():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1 if mode else -2
            return super().train(mode)

    net = Merging(3, 3).eval()
    before = net.weight.clone()
    assert_like_torch(bridged("apply", net), net)
    assert torch.equal(net.weight, before)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_kept_detach_of_a_weight_follows_training(is_warm):
    def forward(self, x):
        if not self.views:
            self.views["weight"] = self.linear.weight.detach()
        return self.linear(x) @ self.views["weight"]

    net = Forward(forward, views={})
    if is_warm:
        net(tensor(X))
    assert_trains_like_torch(net)


@pytest.mark.parametrize("names", [["weight_hh_l0"], ["weight_ih_l0", "weight_hh_l0"]])
@pytest.mark.parametrize("is_warm", [False, True])
def test_an_lstm_under_spectral_norm(names, is_warm):
    net = nn.LSTM(3, 2)
    for name in names:
        spectral_norm(net, name)
    if is_warm:
        net(tensor(X))
    first_buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
    found = jax.jit(torch2jax(net))(X)[0]
    assert_close(dict(net.named_buffers()), first_buffers, 0)
    apply, params, state = wrap_module(net)
    assert_close(found, apply(params, state, X)[0][0])
    assert_trains_like_torch(net, lambda net, x: net(x)[0])


STORE = {}


@pytest.mark.parametrize("mutable", [(), ("linear.bias",)])
@pytest.mark.parametrize("is_anothers", [False, True])
def test_a_parameter_that_is_taken_from_a_global_store_is_refused(mutable, is_anothers):
    def forward(self, x):
        self.linear.bias = globals()["STORE"].setdefault("bias", self.linear.bias)
        return self.linear(x)

    STORE.clear()
    STORE.update({"bias": nn.Parameter(torch.ones(3))} if is_anothers else {})
    apply, params, state = wrap_module(Forward(forward), mutable=mutable)
    with pytest.raises(Exception, match=r"replaces its parameter linear\.bias"):
        jax.block_until_ready(jax.jit(jax.grad(lambda p: apply(p, state, X)[0].sum()))(params))


def test_a_parameter_that_each_call_makes_anew_is_carried():
    def forward(self, x):
        self.codes = nn.Parameter(0.9 * self.codes.detach() + x.detach().mean(0))
        return x - self.codes

    net = Forward(forward, codes=nn.Parameter(torch.ones(3)))
    apply, params, state = wrap_module(net, mutable="codes")
    for _ in range(3):
        y, state = jax.jit(apply)(params, state, X)
        params["codes"] = state["codes"]
        assert_close(y, net(tensor(X)))
