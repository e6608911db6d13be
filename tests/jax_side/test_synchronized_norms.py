"""A `SyncBatchNorm` never takes its statistics from one device's shard."""

import copy

import jax
import numpy as np
import pytest
import torch
from jax import NamedSharding, P
from jax.sharding import AxisType
from support import assert_close, normal, tensor
from ways import bridged, in_ways

XS = np.asarray(normal(1, 8, 3))


@pytest.fixture
def mesh():
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.SyncBatchNorm(3))


def on_shards(f, mesh, **options):
    return jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **options)


def sharded(mesh):
    return jax.device_put(XS, NamedSharding(mesh, P("x")))


@in_ways()
@pytest.mark.parametrize("check_vma", [True, False])
def test_it_is_refused_under_shard_map_in_train_mode(way, mesh, jit, check_vma):
    f = on_shards(bridged(way, network()), mesh, check_vma=check_vma)
    with pytest.raises(RuntimeError, match=r"SyncBatchNorm in train mode.*outside shard_map"):
        jit(f)(sharded(mesh))


def test_it_is_refused_under_pmap_and_with_out_specs(mesh):
    with pytest.raises(RuntimeError, match="SyncBatchNorm in train mode"):
        jax.pmap(bridged("apply", network()), devices=jax.devices("cpu"))(XS.reshape(4, 2, 3))
    with pytest.raises(RuntimeError, match="SyncBatchNorm in train mode"):
        jax.jit(bridged("frozen", network(), out_specs=P("x")))(sharded(mesh))


@in_ways("frozen", "apply")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_is_right_in_eval_mode_and_on_the_whole_batch(way, mesh):
    net = network()
    expected = copy.deepcopy(net)(tensor(XS))
    assert_close(jax.jit(bridged(way, net))(sharded(mesh)), expected, 1e-4)
    f = on_shards(bridged(way, net.eval()), mesh)
    assert_close(jax.jit(f)(sharded(mesh)), net(tensor(XS)))
