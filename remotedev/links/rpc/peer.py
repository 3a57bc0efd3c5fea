"""`remotedev worker`: an RPC peer that does nothing but serve."""

import os
import signal
import socket
import sys

from ... import interfaces
from ...errors import ConnectError

_LONGEST_TIMEOUT = 20 * 24 * 3600  # RPC counts milliseconds in 32 bits.


def _interface_towards(host: str, port: int) -> str | None:
    """Left alone, RPC advertises the host name's address, which is often a loopback one."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, port))  # This only picks a route: nothing is sent.
        except OSError as error:
            raise ConnectError(
                f"cannot reach the master {host!r} ({error}). Check --master."
            ) from None
        ours = probe.getsockname()[0]
    return next((name for name, address in interfaces.addresses().items() if address == ours), None)


def serve(name: str | None, rank: int | None, world_size: int | None, master: str | None) -> None:
    from torch.distributed import rpc

    master = master or f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"
    host, _, port = master.strip().rpartition(":")
    if rank is None or world_size is None or not host or not port.isdecimal():
        raise ValueError(
            "pass --rank N --world-size N --master HOST:PORT, or start it with torchrun"
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"--rank must be from 0 to {world_size - 1}, one less than --world-size")
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
    if sys.platform == "linux" and (interface := _interface_towards(host, int(port))):
        os.environ.setdefault("TP_SOCKET_IFNAME", interface)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    name = name or f"worker{rank}"
    print(
        f"{name}: joining {host}:{port} as rank {rank} of {world_size}.\n"
        "RPC has no authentication: anyone who can reach this machine can run code as you. "
        "Use it on a trusted network only, and ssh:// elsewhere.",
        file=sys.stderr,
        flush=True,
    )
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # RPC's waits ignore Python's handler.
    # The default transports keep a core busy while idle.
    options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], rpc_timeout=_LONGEST_TIMEOUT)
    try:
        rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
        print(f"{name}: ready.", file=sys.stderr, flush=True)
        rpc.shutdown()
    except RuntimeError as error:
        raise ConnectError(f"the RPC world at {host}:{port} failed: {error}") from None
