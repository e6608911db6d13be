"""Losses that hold their weights in a `TensorDict`, and cache detached views of them."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ValueOperator
from torchrl.objectives import DDPGLoss

from zoo.entry import Calling, Entry, inputs


class Critic(torch.nn.Linear):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1)).tanh()


def ddpg_loss():
    actor = TensorDictModule(torch.nn.Linear(3, 2), ["observation"], ["action"])
    return DDPGLoss(actor, ValueOperator(Critic(5, 1), ["observation", "action"]))


def total(loss, x):
    done = torch.zeros(len(x), 1, dtype=torch.bool)
    following = {"observation": x.cos(), "reward": x[:, :1], "done": done, "terminated": done}
    terms = loss(TensorDict({"observation": x, "action": x[:, 1:], "next": following}, [len(x)]))
    return terms["loss_actor"] + terms["loss_value"]


def entry(**fields):
    return Entry(lambda: Calling(ddpg_loss(), total), lambda: inputs(torch.randn(4, 3)), **fields)


ENTRIES = {"ddpg": entry(), "ddpg_called_once": entry(called_once=True)}
