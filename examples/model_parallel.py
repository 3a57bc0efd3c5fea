"""A model split over two workers. The loop over micro-batches keeps both busy."""

import devices
import torch
from torch import nn


def train(first, second):
    torch.manual_seed(0)
    front = nn.Sequential(nn.Linear(32, 128), nn.ReLU()).to(first)
    back = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)).to(second)
    optimizer = torch.optim.SGD([*front.parameters(), *back.parameters()], lr=0.02)
    inputs = torch.randn(64, 32)
    targets = inputs[:, :1].to(second)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        # Nothing here waits, so the second worker starts on a part while the first does the next.
        outputs = [back(front(part.to(first)).to(second)) for part in inputs.chunk(4)]
        loss = nn.functional.mse_loss(torch.cat(outputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


stages = devices.chosen(devices.parser(__doc__, workers=2).parse_args())
losses = train(stages[0], stages[-1])
print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
print("matches the local result:", torch.allclose(losses, train("cpu", "cpu"), atol=1e-4))
