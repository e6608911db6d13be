"""`mutable=` carries attributes, and parameters that a forward writes to, from call to call."""

import ast
import collections
import copy
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from holders import WrapModule, in_every_holder, train_in_torch
from support import assert_close, normal, tensor
from torch import nn
from ways import Forward, X

from torch2jax import load_into, torch2jax, wrap_module

ROWS = normal(0, 5, 3)
TOKENS = jnp.asarray(np.random.default_rng(0).integers(0, 6, (5, 4)))
NAMES = ("total", "rate", "cell.steps", "cell.is_odd")


class Cell(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.steps, self.is_odd = 0, False

    def forward(self, x):
        self.steps += 1
        self.is_odd = not self.is_odd
        return super().forward(x) / self.steps * (-1 if self.is_odd else 1)


class Accumulator(nn.Module):
    """Keeps a tensor, a float, an int and a bool, none of them in a buffer."""

    def __init__(self):
        super().__init__()
        self.cell, self.total, self.rate = Cell(), torch.zeros(3), 1.0

    def forward(self, x):
        self.rate *= 0.5
        self.total = torch.tanh(self.total + self.rate * self.cell(x))
        return self.total


def attributes(net):
    return [net.total, net.rate, net.cell.steps, net.cell.is_odd]


def suggested(error):
    """The option that an error spells out."""
    return ast.literal_eval(re.search(r"mutable=(\(.*?\))", str(error.value))[1])


@in_every_holder
def test_attributes_are_carried_through_calls_and_a_scan_and_come_back(hold):
    net = Accumulator()
    twin, held = copy.deepcopy(net), hold(net, mutable=NAMES)

    for row in ROWS:
        assert_close(held(row), twin(tensor(row)))
    assert_close(held.scan(ROWS), torch.stack([twin(row) for row in tensor(ROWS)]))

    assert_close(attributes(net), attributes(Accumulator()), 0)
    found = attributes(held.to_torch())
    assert_close(found, attributes(twin))
    assert list(map(type, found)) == [torch.Tensor, float, int, bool]


def test_the_state_has_each_under_its_name(mode):
    net = Accumulator()
    apply, params, state = mode.wrap_module(net, jnp.zeros(3), mutable=NAMES)
    step = mode.jit(apply)
    for row in ROWS:
        _, state = step(params, state, row)
        net(tensor(row))
        assert_close(state, dict(zip(NAMES, attributes(net), strict=True)))


def test_a_gradient_flows_through_a_carried_tensor_as_in_torch():
    net = Accumulator()
    apply, params, state = wrap_module(net, mutable=NAMES)

    def loss(params):
        return jax.lax.scan(lambda state, x: apply(params, state, x)[::-1], state, ROWS)[1].sum()

    sum(net(row).sum() for row in tensor(ROWS)).backward()
    gradient = jax.jit(jax.grad(loss))
    for _ in range(3):
        assert_close(gradient(params), {name: p.grad for name, p in net.named_parameters()})


def test_each_row_of_a_vmap_has_a_state_of_its_own():
    net = Accumulator()
    apply, params, state = wrap_module(net, mutable=NAMES, vmap_method="sequential")
    states = jax.tree.map(lambda x: jnp.stack([x] * 5), state) | {"cell.steps": jnp.arange(5)}
    step = jax.jit(jax.vmap(apply, (None, 0, 0)))
    for _ in range(2):
        _, states = step(params, states, ROWS)
    for index, row in enumerate(tensor(ROWS)):
        twin = copy.deepcopy(net)
        twin.cell.steps = index
        twin(row), twin(row)
        assert_close([states[name][index] for name in NAMES], attributes(twin))


def test_a_pickle_still_carries_them():
    net = Accumulator()
    apply, params, state = pickle.loads(pickle.dumps(wrap_module(net, mutable=NAMES)))
    for row in ROWS[:2]:
        y, state = apply(params, state, row)
        assert_close(y, net(tensor(row)))


class InContainers(nn.Module):
    def __init__(self):
        super().__init__()
        self.sums, self.counts = {"x": torch.zeros(3)}, [7, 0]

    def forward(self, x):
        self.sums["x"] += x
        self.counts[1] += 1
        return self.sums["x"] / self.counts[1]


@in_every_holder
@pytest.mark.parametrize("build", [Accumulator, InContainers])
def test_the_error_about_lost_state_spells_out_an_option_that_works(hold, build):
    net = build()
    with pytest.raises(RuntimeError, match="mutable=") as error:
        hold(net)(ROWS[0])
    held = hold(net, mutable=suggested(error))
    assert_close(held.scan(ROWS), torch.stack([net(row).clone() for row in tensor(ROWS)]))


class Outliers(nn.Module):
    """Its total stays at zero on the stand-ins with which it is traced."""

    def __init__(self):
        super().__init__()
        self.count = torch.zeros(())

    def forward(self, x):
        self.count = self.count + (x > 100).sum()
        return x + self.count


@pytest.mark.parametrize("wrap", [WrapModule, lambda net: jax.jit(torch2jax(net))])
def test_a_total_that_only_later_data_moves_is_not_taken_for_a_cache(wrap):
    with pytest.raises(RuntimeError, match=r"mutable=\('count',\)"):
        wrap(Outliers())(ROWS[0])


def test_the_error_keeps_the_names_that_were_given():
    with pytest.raises(RuntimeError, match="mutable=") as error:
        WrapModule(Accumulator(), mutable=("total",))(ROWS[0])
    assert sorted(suggested(error)) == sorted(NAMES)


def test_a_frozen_module_with_state_is_sent_to_wrap_module():
    with pytest.raises(RuntimeError, match=r"wrap_module\(module, mutable=") as error:
        torch2jax(Accumulator())(ROWS[0])
    assert sorted(suggested(error)) == sorted(NAMES)


def embedding():
    return nn.Sequential(nn.Embedding(6, 3, max_norm=0.5), nn.Linear(3, 1))


class Codebook(nn.Module):
    """Moves each code towards its points, in place or by assigning `.data`."""

    def __init__(self, trains, assigns=False):
        super().__init__()
        self.encoder, self.assigns = nn.Linear(3, 2), assigns
        self.codes = nn.Parameter(torch.randn(4, 2), requires_grad=trains)

    def forward(self, x):
        points = self.encoder(x)
        with torch.no_grad():
            nearest = torch.cdist(points, self.codes).argmin(1)
            moved = self.codes.index_add(0, nearest, points - self.codes[nearest], alpha=0.1)
            if self.assigns:
                self.codes.data = moved
            else:
                self.codes.copy_(moved)
        return points + self.codes[nearest]


POINTS = normal(1, 5, 8, 3)
WRITERS = {
    "max_norm": (embedding, "0.weight", TOKENS),
    "trained codebook": (lambda: Codebook(True), "codes", POINTS),
    "assigned codebook": (lambda: Codebook(True, assigns=True), "codes", POINTS),
    "frozen codebook": (lambda: Codebook(False), "codes", POINTS),
}


@in_every_holder
@pytest.mark.parametrize("writer", WRITERS)
def test_a_parameter_that_the_forward_writes_to_trains_as_in_torch(hold, writer):
    build, name, batches = WRITERS[writer]
    net = build()
    twin, before = copy.deepcopy(net), net.get_parameter(name).clone()
    held = hold(net, mutable=(name,), use_torch_vjp=writer != "assigned codebook")
    assert_close(held.train(batches), train_in_torch(twin, batches))
    assert torch.equal(net.get_parameter(name), before)
    assert_close(dict(held.to_torch().state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize("writer", ["max_norm", "trained codebook", "assigned codebook"])
def test_an_unnamed_write_to_a_parameter_spells_out_the_option(writer, jit):
    build, name, batches = WRITERS[writer]
    apply, params, state = wrap_module(build())
    with pytest.raises(RuntimeError, match="mutable=") as error:
        jax.block_until_ready(jit(apply)(params, state, batches[0]))
    assert suggested(error) == (name,)


def test_one_error_names_every_parameter_that_is_written_to():
    apply, params, state = wrap_module(nn.ModuleList([embedding(), embedding()]), method=both)
    with pytest.raises(RuntimeError, match="mutable=") as error:
        apply(params, state, TOKENS[0])
    assert suggested(error) == ("0.0.weight", "1.0.weight")


def both(nets, x):
    return nets[0](x) + nets[1](x)


@pytest.mark.clients
def test_the_option_for_a_metrics_running_value_leaves_out_its_cache():
    metric = pytest.importorskip("torchmetrics").MeanMetric()
    running = lambda metric, x: (metric(x), metric.compute())[1]
    with pytest.raises(RuntimeError, match="mutable=") as error:
        WrapModule(metric, method=running).scan(ROWS)
    found = WrapModule(metric, method=running, mutable=suggested(error)).scan(ROWS)
    assert_close(found, torch.stack([running(metric, row) for row in tensor(ROWS)]))


@pytest.mark.parametrize(
    ("mutable", "error", "message"),
    [
        (("totl",), ValueError, "mutable names 'totl', but Accumulator has no such attribute"),
        (("cell.no.steps",), ValueError, "mutable names 'cell.no.steps'"),
        (("cell",), TypeError, "'cell', which is of type Cell"),
        ((0,), TypeError, "mutable takes the dotted names"),
    ],
)
def test_a_bad_name_is_refused_at_wrapping(mutable, error, message):
    with pytest.raises(error, match=message):
        wrap_module(Accumulator(), mutable=mutable)


def test_an_int_that_becomes_a_float_is_refused_and_not_cut_short():
    net = Accumulator()
    net.rate = 1
    with pytest.raises(RuntimeError, match=r"gives rate a value of dtype .* 0\.0 in place of 0"):
        WrapModule(net, mutable=NAMES)(ROWS[0])


def test_load_into_names_an_attribute_that_the_module_lacks():
    _, params, state = wrap_module(Accumulator(), mutable=NAMES)
    with pytest.raises(ValueError, match=r"state\['count'\] is unexpected"):
        load_into(Accumulator(), params, state | {"count": jnp.zeros(())})


@pytest.mark.clients
@in_every_holder
@pytest.mark.parametrize("method", [None, "update"])
@pytest.mark.parametrize("kind", ["MeanSquaredError", "Accuracy"])
def test_a_metric_accumulates_in_a_scan(hold, kind, method):
    torchmetrics = pytest.importorskip("torchmetrics")
    if kind == "Accuracy":
        metric, batches = torchmetrics.Accuracy("multiclass", num_classes=6), (normal(0, 5, 4, 6),)
        batches += (TOKENS,)
    else:
        metric, batches = torchmetrics.MeanSquaredError(), (ROWS, normal(1, 5, 3))
    twin = metric.clone()
    with pytest.raises(RuntimeError, match="mutable=") as error:
        hold(metric, method=method).scan(*batches)

    held = hold(metric, method=method, mutable=suggested(error))
    for _ in range(2):
        held.scan(*batches)
        for batch in zip(*map(tensor, batches), strict=True):
            twin.update(*batch)

    assert metric.update_count == 0
    filled = held.to_torch()
    assert filled.update_count == 10
    assert_close(filled.compute(), twin.compute())
    filled.reset()
    assert not any(total.any() for total in filled.metric_state.values())


Pair = collections.namedtuple("Pair", "h c")


class Stateful(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.cells, self.pack = nn.ModuleList(nn.LSTMCell(3, 3) for _ in range(2)), pack
        zeros = torch.zeros(4, 3)
        self.hidden = pack([pack([zeros, zeros]) for _ in self.cells])

    def forward(self, x):
        states = []
        for cell, state in zip(self.cells, self.hidden, strict=True):
            states.append(self.pack(cell(x, tuple(state))))
            x = states[-1][0]
        self.hidden = self.pack(states)
        return x


@pytest.mark.parametrize("pack", [tuple, list, Pair._make])
@pytest.mark.parametrize("spelt_out", [False, True])
def test_the_entries_of_a_tuple_or_a_list_are_carried(pack, spelt_out):
    net, xs = Stateful(pack), normal(0, 5, 4, 3)
    twin, names = copy.deepcopy(net), ("hidden.0.0", "hidden.0.1", "hidden.1.0", "hidden.1.1")
    apply, params, state = wrap_module(net)
    with pytest.raises(RuntimeError, match=re.escape(f"mutable={names}")):
        apply(params, state, xs[0])
    apply, params, state = wrap_module(net, mutable=names if spelt_out else "hidden")

    def loss(params, state):
        state, ys = jax.lax.scan(lambda s, x: apply(params, s, x)[::-1], state, xs)
        return (ys**2).sum(), state

    step = jax.jit(jax.grad(loss, has_aux=True))
    for _ in range(3):
        grads, state = step(params, state)
        twin.zero_grad()
        sum(twin(x).square().sum() for x in tensor(xs)).backward()
        twin.hidden = jax.tree.map(torch.detach, twin.hidden)
        assert_close(grads, {name: weight.grad for name, weight in twin.named_parameters()})
    assert not any(entry.any() for entry in jax.tree.leaves(net.hidden))
    load_into(net, params, state)
    assert jax.tree.structure(net.hidden) == jax.tree.structure(twin.hidden)
    assert_close(net.hidden, twin.hidden)


def test_a_carried_tuple_that_the_forward_drops_is_refused():
    def forward(self, x):
        y, self.pair = x if self.pair is None else x + self.pair[0], None
        return y

    apply, params, state = wrap_module(Forward(forward, pair=(1.0, 2.0)), mutable="pair")
    with pytest.raises(RuntimeError, match="changes pair"):
        apply(params, state, X)


@pytest.mark.parametrize("name", ["totals.sum", "totals"])
def test_an_entry_of_a_dict_that_the_forward_replaces_is_carried(name):
    def forward(self, x):
        self.totals = {"sum": self.totals["sum"] + x.sum(), "scale": 2.0}
        return self.totals["sum"]

    net = Forward(forward, totals={"sum": torch.zeros(()), "scale": 2.0})
    apply, params, state = wrap_module(net, mutable=name)
    for _ in range(3):
        y, state = jax.jit(apply)(params, state, X)
        assert_close(y, net(tensor(X)))
