import bitsandbytes as bnb
import record
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
frozen = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4")
model = nn.Sequential(nn.Linear(8, 64), frozen, nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

losses = []
for x in torch.randn(5, 4, 8):
    record.step(model)
    loss = (model(x.to(device)) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach())
record.results(losses=losses, weights=model[0].state_dict())
