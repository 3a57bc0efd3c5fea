"""The peer of rpc_client.py. Start both with the same MASTER_ADDR and MASTER_PORT."""

from torch.distributed import rpc

rpc.init_rpc("worker1", rank=1, world_size=2)
rpc.shutdown()
