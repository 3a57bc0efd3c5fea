"""Small training programs, each a function of the device."""

import torch
import torch.nn.functional as F
from torch import nn


def conv_net():
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )
    return net, torch.randn(6, 3, 12, 12), torch.randint(4, (6,))


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    net = nn.Sequential(
        nn.Embedding(20, 16), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(80, 4)
    )
    return net, torch.randint(20, (6, 5)), torch.randint(4, (6,))


def stepper(make, device):
    """A function that takes one training step and returns the loss."""
    net, x, y = make()
    net.to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3, eps=1e-4)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def losses(make, device, steps=20):
    step = stepper(make, device)
    return torch.stack([step() for _ in range(steps)])
