"""Modules and plain-torch references that the tests of both layers use."""

import torch
from support import normal, tensor
from torch import nn

X = normal(0, 6, 3)


def block():
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())


def partly_frozen():
    net = nn.Sequential(nn.Linear(3, 3), Scaled(), nn.Linear(3, 3))
    net[0].requires_grad_(False)
    return net


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(3) + 1)
        self.register_buffer("phase", torch.tensor(0.6 + 0.8j))
        self.turn = nn.Parameter(torch.tensor([1j, 2, 3]), requires_grad=False)

    def forward(self, x):
        return x * self.scale * (self.phase * self.turn).real


class SometimesNoisy(nn.Module):
    """Draws only on data that is unlike the stand-ins with which it is traced."""

    def forward(self, x):
        return x * torch.rand_like(x) if x.max() > 100 else x


def loss(y):
    return ((y - 1) ** 2).mean()


def train_in_torch(net, steps=3):
    """As `optax.adamw(0.01, weight_decay=0.5)` would."""
    trainable = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 0.01, weight_decay=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net(tensor(X))).backward()
        optimizer.step()
    return dict(net.state_dict())


def mixed_modes(root_trains):
    """A pretrained part in eval mode beside a new one, as in fine-tuning."""
    net = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)).train(root_trains)
    net[0].eval(), net[1].train()
    return net


def batches_counted(net):
    net(tensor(X))
    return [int(part.num_batches_tracked) for part in net]
