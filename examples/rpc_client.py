"""Uses a torch.distributed.rpc peer as a device.

export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
python examples/rpc_peer.py & python examples/rpc_client.py
"""

import torch
from torch.distributed import rpc

from remotedev import RemoteDevice

rpc.init_rpc("worker0", rank=0, world_size=2)
dev = RemoteDevice("worker1/cpu")  # Or "worker1/cuda:0".

model, inputs = torch.nn.Linear(4, 2), torch.randn(3, 4)
expected = model(inputs)
outputs = model.to(dev)(inputs.to(dev))
print("matches the local result:", torch.allclose(outputs.to("cpu"), expected, atol=1e-6))

outputs.sum().backward()  # Queued work and live tensors do not hold up the shutdown.
rpc.shutdown()
