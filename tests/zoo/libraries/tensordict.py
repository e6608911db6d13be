"""Modules that read and write the entries of a `TensorDict`."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

from zoo.entry import Entry, inputs


def observations():
    sensors = TensorDict({"position": torch.randn(5, 3)}, [5])
    return inputs(TensorDict({"sensors": sensors, "goal": torch.randn(5, 3)}, [5]))


def actor_and_critic():
    return TensorDictSequential(
        TensorDictModule(torch.nn.Bilinear(3, 3, 8), [("sensors", "position"), "goal"], ["hidden"]),
        TensorDictModule(torch.nn.BatchNorm1d(8), ["hidden"], ["hidden"]),
        TensorDictModule(torch.nn.Linear(8, 2), ["hidden"], ["action"]),
        TensorDictModule(torch.nn.Linear(8, 1), ["hidden"], [("critic", "value")]),
    )


ENTRIES = {"actor_and_critic": Entry(actor_and_critic, observations)}
