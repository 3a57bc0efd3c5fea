"""The same training on any number of workers, as in: data_parallel.py --workers 3"""

import devices
import torch
from torch import nn

import remotedev


def train(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 3)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for _ in range(20):
        inputs = torch.randn(50, 16)
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = nn.functional.cross_entropy(outputs, inputs[:, :3].argmax(1).to(outputs.device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


replicas = devices.chosen(devices.parser(__doc__, workers=2).parse_args())
losses = train(lambda model: remotedev.DataParallel(model, replicas))
print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} on {len(replicas)} devices")
print("matches the local result:", torch.allclose(losses, train(lambda model: model), atol=1e-4))
