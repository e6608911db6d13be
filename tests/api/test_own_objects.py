"""A module behaves as the user's own object does, whatever it holds and whoever holds it."""

import collections
import copy
import functools
import gc
import pickle
import re
import sys
import threading
import tracemalloc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import Counted, assert_close, normal, run_script, tensor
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

from torch2jax import check, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def test_a_forward_may_move_its_own_module():
    run_script("""
        import warnings
        from ways import *
        warnings.simplefilter("ignore", FallbackWarning)

        def assign(self, x):
            self.linear.bias.data = self.linear.bias.data.to(x.device)

        moves = [lambda self, x: self.to(x.device), lambda self, x: self.to(x).float(), assign]
        for move, way in zip(moves, ("frozen", "closure", "apply")):
            def forward(self, x):
                move(self, x)
                return self.linear(x).sin() * self.scale

            net = Forward(forward, {"scale": torch.rand(3)})
            assert_like_torch(bridged(way, net), net)
            assert_trains_like_torch(net)
    """)


def refuse(self, *args):
    raise NotImplementedError("Nothing may ask this.")


QUESTIONS = (
    *("len", "iter", "getitem", "contains", "eq", "hash", "bool", "repr"),
    *("reduce_ex", "deepcopy", "copy", "getattr"),
)


def touchy(base):
    return type("Touchy", (base,), {f"__{name}__": refuse for name in QUESTIONS})


def awkward_objects():
    dead, cycle, chain = weakref.proxy(Forward()), [], []
    cycle.append(cycle)
    for _ in range(2 * sys.getrecursionlimit()):
        chain = [chain]
    proxy = type("Proxy", (), {"__getattribute__": refuse})()
    return {
        "touchy": [touchy(tuple)((1, 2)), touchy(list)([1]), touchy(dict)(a=1), touchy(object)()],
        "touchy values": [touchy(int)(1), touchy(str)("a"), touchy(float)(1), touchy(set)()],
        "handles": [threading.Lock(), (i for i in range(3)), sys.stderr, np, memoryview(b"a")],
        "proxies": [dead, proxy],
        "deep": [cycle, chain],
        "tensors": [
            torch.empty(2, device="meta"),
            torch.eye(2).to_sparse(),
            torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
            torch.ones(2, dtype=torch.complex64).conj(),
            torch.ones(1).expand(3),
            torch.ones(2, requires_grad=True) * 2,
            torch.empty(0),
        ],
        "arrays": [
            np.array([None, "a"]),
            np.array(["a"]),
            np.ma.masked_array([1.0], [True]),
            np.zeros(2, "datetime64[s]"),
            np.zeros(2, [("a", "f4")]),
            np.array(1.0),
            np.zeros((0, 2)),
        ],
        "lazy": nn.LazyLinear(2),
    }


@in_ways()
def test_looking_at_an_object_never_fails(way):
    net = Forward(**awkward_objects())
    assert_like_torch(bridged(way, net), net)
    assert isinstance(net.lazy.weight, nn.UninitializedParameter)


@pytest.mark.parametrize("name", awkward_objects())
def test_any_object_can_be_a_static_argument(name, jit):
    holder = type("Holder", (), {})()
    holder.value, holder.scale = awkward_objects()[name], 2.0
    f = torch2jax(lambda x, holder: x * holder.scale)
    assert_close(jit(lambda x: f(x, holder))(X), 2 * X)


class Saver:
    def hook(self, module, args, output):
        self.features = output

    __call__ = hook


FEATURES = {}


def into_global(module, args, output):
    FEATURES["first"] = output


def saved_by_method(net):
    saver = Saver()
    net[0].register_forward_hook(saver.hook)
    return lambda net, x: net(x) + saver.features


def saved_by_held_object(net):
    net.saver = Saver()
    net[0].register_forward_hook(net.saver)
    return lambda net, x: net(x) + net.saver.features


def saved_by_object_that_both_hold(net):
    net.saver = saver = Saver()
    net[0].register_forward_hook(saver.hook)
    return lambda net, x: net(x) + saver.features * net.saver.features


def saved_by_object_that_holds_the_module(net):
    saver = Saver()
    saver.net = net
    net[0].register_forward_hook(saver.hook)
    return lambda net, x: net(x) + saver.features


def saved_in_global(net):
    net.features = FEATURES
    net[0].register_forward_hook(into_global)
    return lambda net, x: net(x) + net.features["first"]


def saved_by_partial(net):
    found = []
    net[0].register_forward_hook(functools.partial(lambda found, m, a, y: found.append(y), found))
    return lambda net, x: net(x) + found.pop()


@in_ways("apply", "nnx")
@pytest.mark.parametrize(
    "attach",
    [
        saved_by_method,
        saved_by_held_object,
        saved_by_object_that_both_hold,
        saved_by_object_that_holds_the_module,
        saved_in_global,
        saved_by_partial,
    ],
)
def test_features_that_a_hook_saves_are_the_calls_own(attach, way):
    net = mlp()
    method = attach(net)
    method(net, torch.zeros(4, 3))  # Leaves stale features.
    if way == "apply":
        assert_trains_like_torch(net, method)
    else:
        assert_like_torch(bridged(way, net, method), functools.partial(method, net))


class Recorder:
    def __init__(self, net):
        self.layer, self.outputs = net[0], {}
        self.layer.register_forward_hook(self.hook)

    def hook(self, module, args, output):
        self.outputs[module] = {nn.Linear: 2}[type(module)] * output


def named_by_a_table(net):
    names, found = {part: name for name, part in net.named_modules()}, {}
    net[0].register_forward_hook(lambda m, args, y: found.update({names.get(m): y}))
    return lambda net, x: net(x) + found["0"]


def scaled_by_a_weak_table(net):
    scales = weakref.WeakKeyDictionary({net[0]: 3.0})
    net.own = collections.OrderedDict({net[0]: 0.5})
    net[0].register_forward_hook(lambda m, args, y: y * scales.get(m, 1))
    return lambda net, x: net(x) * net.own[net[0]]


def filed_under_the_module(net):
    recorder = Recorder(net)
    return lambda net, x: net(x) + recorder.outputs[recorder.layer]


@pytest.mark.parametrize(
    "attach", [named_by_a_table, scaled_by_a_weak_table, filed_under_the_module]
)
def test_a_hook_finds_its_module_in_a_table(attach):
    net = mlp()
    assert_trains_like_torch(net, attach(net))


def test_a_frozen_modules_hook_files_its_output_under_the_users_own_submodule():
    net = mlp()
    recorder, f = Recorder(net), torch2jax(net)
    for x in (X, 2 * X):
        f(x).block_until_ready()
        assert len(recorder.outputs) == 1
        expected = 2 * nn.functional.linear(tensor(x), *net[0].parameters())
        assert_close(recorder.outputs[net[0]], expected)


@pytest.mark.slow
def test_check_agrees_on_features_that_a_hook_saves():
    net = mlp()
    assert check(*wrap_module(net, method=saved_by_method(net)), X)


def test_features_that_a_hook_saved_under_vmap_do_not_stop_a_later_trace():
    net = mlp()
    method = saved_by_method(net)
    apply, params, state = wrap_module(net, method=method)
    f = lambda x: apply(params, state, x)[0]
    jax.vmap(f)(jnp.stack([X, X]))
    assert_close(jax.jit(f)(X), method(net, tensor(X)))


def test_a_frozen_modules_hook_fills_the_users_own_object():
    net, saver = mlp(), Saver()
    net[0].register_forward_hook(saver.hook)
    f = torch2jax(net)
    for x in (X, 2 * X, 3 * X):
        f(x).block_until_ready()
        assert_close(saver.features, nn.functional.linear(tensor(x), *net[0].parameters()))


@in_ways()
def test_an_fx_module_keeps_its_hooks(way):
    net = torch.fx.symbolic_trace(mlp())
    net.register_forward_hook(lambda module, args, y: 3 * y)
    net.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    assert_like_torch(bridged(way, net), net)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.update = nn.Linear(3, 3), nn.Parameter(torch.randn(3, 3))
        self.act, self.merged, self.options = nn.Tanh(), [], {"scales": [1.0]}
        self.table, self.shift = np.ones(3, np.float32), torch.zeros(3)

    def forward(self, x):
        y = self.base(x) + (0 if self.merged else x @ self.update.T)
        return self.act(y) * self.options["scales"][0] * torch.tensor(self.table) + self.shift

    def merge(self):
        self.base.weight.data += self.update.data
        self.merged.append("default")


CHANGES = [
    Adapted.merge,
    lambda net: net.base.register_forward_hook(lambda module, args, y: y + 1),
    lambda net: net.options["scales"].__setitem__(0, 2.0),
    lambda net: setattr(net, "act", nn.Sigmoid()),
    lambda net: setattr(net, "base", nn.Linear(3, 3)),
    lambda net: setattr(net.base, "bias", None),
    lambda net: setattr(net.base.weight, "data", torch.randn(3, 3)),
    lambda net: net.table.__imul__(2),
    lambda net: net.shift.add_(1),
    lambda net: nn.utils.parametrizations.weight_norm(net.base),
    lambda net: setattr(net.act, "forward", torch.cos),
    lambda net: delattr(net.act, "forward"),
    lambda net: setattr(net.act, "__class__", nn.Softsign),
]


@pytest.mark.parametrize("transform", ["eager", "grad", "trace", "compiled"])
def test_a_frozen_module_is_followed_in_everything(transform):
    net = Adapted()
    f = torch2jax(net)
    compiled = jax.jit(f)
    for change in (lambda net: None, *CHANGES):
        change(net)
        x = tensor(X, requires_grad=True)
        if transform == "grad":
            assert_close(jax.grad(lambda x: f(x).sum())(X), torch.autograd.grad(net(x).sum(), x))
        else:
            g = {"eager": f, "trace": jax.jit(lambda x: f(x)), "compiled": compiled}[transform]
            assert_close(g(X), net(x))


def test_a_frozen_module_may_change_its_results_shape(jit):
    net = mlp()
    f = torch2jax(net)
    for width in (3, 5, 2):
        net[2] = nn.Linear(3, width)
        assert_close(jit(lambda x: f(x))(X), net(tensor(X)))


def test_two_calls_in_one_trace_see_the_module_as_each_found_it(jit):
    net = Adapted()
    f = torch2jax(net)

    def with_and_without(call, x):
        net.merged.append("off")
        without = call(x)
        net.merged.clear()
        return (call(x) * without).sum()

    x = tensor(X, requires_grad=True)
    y = with_and_without(net, x)
    step = jit(jax.value_and_grad(functools.partial(with_and_without, f)))
    for _ in range(2):
        assert_close(step(X), (y, torch.autograd.grad(y, x, retain_graph=True)))


class Gained(nn.Parameter):
    def gained(self):
        return 3 * self


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not nn.functional.linear:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return 2 * func(*args, **(kwargs or {}))


def special_weights():
    def forward(self, x):
        assert isinstance(self.gained, Gained) and isinstance(self.linear.bias, nn.Parameter)
        return self.doubling(self.linear(x) * self.linear.weight.gain) * self.gained.gained()

    net = Forward(forward, gained=Gained(torch.rand(3)), doubling=nn.Linear(3, 3))
    net.linear.weight.gain = 0.5
    net.doubling.weight = nn.Parameter(net.doubling.weight.detach().as_subclass(Doubling))
    return net


@in_ways()
def test_a_weight_keeps_its_class_and_attributes(way):
    net = special_weights()
    assert_like_torch(bridged(way, net), net)


@pytest.mark.parametrize("frozen", ["", "doubling", "linear"])
def test_weights_with_classes_and_attributes_train(frozen):
    net = special_weights()
    if frozen:
        net.get_submodule(frozen).requires_grad_(False)
    assert_trains_like_torch(net)


@in_ways(*TRAINABLE)
@pytest.mark.parametrize("view", [torch.t, torch.Tensor.detach, lambda weight: weight[1]])
def test_two_weights_on_one_storage_are_both_named(way, view):
    net = Forward()
    net.other = nn.Parameter(view(net.linear.weight))
    with pytest.raises(ValueError, match=r"other and linear\.weight share memory.*clone"):
        bridged(way, net)
    net.other = nn.Parameter(net.other.clone())
    assert_close(bridged(way, net)(X), net(tensor(X)))


def test_weights_side_by_side_in_one_storage_and_tied_weights_train():
    net, flat = mlp().append(nn.Linear(3, 3)), torch.randn(3, 6)
    net[0].weight, net[2].weight = map(nn.Parameter, flat.chunk(2, dim=1))
    net[3].weight = net[0].weight
    assert_trains_like_torch(net)


WRITES = {
    "in place": lambda value: value.add_(1),
    "data": lambda value: value.data.add_(1),
    "new data": lambda value: setattr(value, "data", value.data + 1),
    "numpy": lambda value: value.detach().numpy().__iadd__(1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("kind", "size"), [("buffer", 2**19), ("parameter", 3)])
def test_a_frozen_module_that_first_writes_in_a_later_call_is_unchanged(kind, size, write):
    def forward(self, x):
        if x.sum() > 100:
            with torch.no_grad():
                WRITES[write](self.table)
        return x * self.table[0]

    table = torch.ones(size)
    net = Forward(forward, {"table": table})
    if kind == "parameter":
        del net.table
        net.table = nn.Parameter(table)
    f = torch2jax(net)
    both = jax.jit(lambda x: (f(x), jax.grad(lambda x: f(x).sum())(x)))
    for value, factor in [(1, 1), (1, 1), (50, 2), (1, 1), (50, 2)]:
        assert_close(
            both(jnp.full(3, float(value))), (np.full(3, value * factor), np.full(3, factor))
        )
        assert (net.table == 1).all()


@in_ways("frozen", "closure", "apply")
def test_a_cache_that_was_warmed_in_torch_is_used(way):
    solve = Counted(lambda: torch.arange(3.0))

    def forward(self, x):
        if "factor" not in self.helper.cache:
            self.helper.cache["factor"] = solve()
        return self.linear(x) * self.helper.cache["factor"]

    net = Forward(forward, helper=Saver())
    net.helper.cache = {}
    net(tensor(X))
    assert_like_torch(bridged(way, net), net)
    assert solve.calls == 1


@in_ways("frozen", "apply")
def test_a_scan_does_not_copy_a_numpy_attribute_for_each_step(way):
    f = bridged(way, Forward(table=np.zeros(2**20)))
    step = jax.jit(jax.grad(lambda x: jax.lax.scan(lambda x, _: (f(x), 0), x, length=40)[0].sum()))
    step = step.lower(X).compile()
    gc.collect()
    tracemalloc.start()
    try:
        jax.block_until_ready([step(X), step(X)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 8 * 2**20


@pytest.mark.parametrize("hold", [float, np.array, torch.tensor, lambda scale: {"a": [scale]}])
def test_modules_that_differ_in_a_private_attribute_have_different_ids(hold):
    """An export finds its function by the id in the HLO, which a freed module leaves to others."""

    class Scaled(nn.Module):
        def forward(self, x):
            return x * float(self._scale["a"][0] if type(self._scale) is dict else self._scale)

    def lowered(scale):
        net = Scaled()
        net._scale = hold(scale)
        text = jax.jit(torch2jax(net)).lower(X).as_text()
        del net
        jax.clear_caches(), gc.collect()
        return re.search(r"\bid = (\d+)", text)[1]

    assert lowered(2.0) == lowered(2.0) != lowered(3.0)


def test_attention_on_another_thread_is_undisturbed():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    x, padding, seen = torch.randn(2, 3, 4), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(), []

    def plain():
        with torch.no_grad():
            seen.append(encoder(x, src_key_padding_mask=padding))

    def forward(self, x):
        (thread := threading.Thread(target=plain)).start()
        thread.join()
        return self.attention(x, x, x)[0]

    plain()
    f = torch2jax(Forward(forward, attention=nn.MultiheadAttention(3, 1)))
    jax.block_until_ready([f(X), jax.hessian(lambda x: f(x).sum())(X)])
    assert len(seen) > 2 and all(torch.equal(each, seen[0]) for each in seen)


@pytest.mark.slow
def test_check_compares_with_the_users_own_module():
    """The forward can tell a twin from the original, which no bridge could make right."""
    net = Forward(lambda self, x: self.linear(x) * (2 if id(self) == self.own else 3))
    net.own = id(net)
    assert not check(torch2jax(net), X)
    assert not check(*wrap_module(net), X)
    assert check(torch2jax(lambda x: net(x)), X)


@pytest.mark.parametrize("restore", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_gradient_hooks_survive_a_copy(restore):
    net = nn.Linear(3, 3)
    net.weight.register_hook(torch.neg)
    apply, params, state = wrap_module(net)
    net(tensor(X)).sum().backward()
    apply = restore(restore(apply))
    grads = jax.grad(lambda params: apply(params, state, X)[0].sum())(params)
    assert_close(grads, {name: weight.grad for name, weight in net.named_parameters()})


@in_ways(*TRAINABLE)
def test_a_hook_that_needs_the_grad_attribute_is_refused(way):
    net = Forward()
    handle = net.linear.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.zero_())
    with pytest.raises(ValueError, match=r"linear\.bias has a post-accumulate-grad hook.*Remove"):
        bridged(way, net)
    handle.remove()
    assert_close(bridged(way, net)(X), net(tensor(X)))


@in_ways("frozen", "closure", "apply")
def test_a_warm_call_runs_no_tracing_code(way):
    files = set()

    def forward(self, x):
        frame = sys._getframe()
        while frame := frame.f_back:
            files.add(frame.f_code.co_filename)
        return self.linear(x)

    f = bridged(way, Forward(forward))
    step = jax.jit(lambda x: (f(x), jax.grad(lambda x: jax.vmap(f)(x).sum())(x)))
    for x in (X, normal(0, 8000, 3)):
        jax.block_until_ready([step(x), step(x)])
        files.clear()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            jax.block_until_ready(step(x))
        finally:
            sys.setprofile(None)
        assert any("/torch2jax/_calling/" in name for name in files)
        assert not [name for name in files if "/torch2jax/_tracing/" in name]


def test_a_forward_that_changes_an_object_on_a_weight_leaves_the_users_own_tensors_in_it():
    """A quantized layer may repack its scales, which both it and its weight hold."""

    def forward(self, x):
        packing = self.linear.weight.packing
        if not packing.is_packed:
            packing.scale, packing.is_packed = packing.scale.half(), True
        return self.linear(x) * packing.scale + packing.offset

    scale, offset = torch.full((3,), 2.0), torch.ones(3)
    packing = types.SimpleNamespace(scale=scale, offset=offset, is_packed=False)
    net = Forward(forward, packing=packing)
    net.linear.weight.packing = packing
    f, expected = torch2jax(net), 2 * net.linear(tensor(X)) + 1
    for call in (f, f, jax.jit(f)):
        assert_close(call(X), expected)
        assert packing.scale is scale and packing.offset is offset and not packing.is_packed
