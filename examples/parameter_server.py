"""A sparse embedding table on one worker, and the dense model on another.

Only the rows that a batch uses, and their gradients, travel between the two.
"""

import devices
import torch
from torch import nn


def train(server, trainer):
    torch.manual_seed(0)
    table = nn.Embedding(100_000, 16, sparse=True).to(server)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)).to(trainer)
    optimizer = torch.optim.SGD([*table.parameters(), *model.parameters()], lr=0.1)
    items, ratings = torch.randint(100_000, (32, 4)).to(server), torch.rand(32, 1).to(trainer)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(table(items).to(trainer)), ratings)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


roles = devices.chosen(devices.parser(__doc__, workers=2).parse_args())
losses = train(roles[0], roles[-1])
print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
print("matches the local result:", torch.allclose(losses, train("cpu", "cpu"), atol=1e-4))
