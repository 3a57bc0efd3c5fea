"""Trains a small model on another process's device.

python examples/quickstart.py                         # a worker on this machine
python examples/quickstart.py ssh://gpubox/cuda:0     # a GPU elsewhere
"""

import sys

import torch
from torch import nn

import remotedev
from remotedev import RemoteDevice

if len(sys.argv) > 1:
    dev = RemoteDevice(sys.argv[1])
else:
    worker = remotedev.spawn("worker1")
    dev = RemoteDevice(f"worker1/{worker.devices[-1]}")  # Its GPU, if it has one.

torch.manual_seed(0)
inputs = torch.randn(256, 8)
labels = (inputs.sum(1) > 0).long()

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2)).to(dev)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(101):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs.to(dev)), labels.to(dev))
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")

outputs = model(inputs.to(dev)).to("cpu")
print(f"accuracy {(outputs.argmax(1) == labels).float().mean():.0%} on {dev!r}")
print(dev.stats())
