"""Makes another machine's GPU a PyTorch device."""

from . import _platform  # noqa: F401
from .connecting.cuda_devices import as_cuda
from .connecting.workers import Worker, connect, spawn
from .device import RemoteDevice
from .errors import ConnectError, RemoteError, WorkerLost
from .parallel.data_parallel import DataParallel
from .patches.distributed import offer_backend as _offer_backend
from .proxies.modules import RemoteModule
from .proxies.objects import RemoteObject
from .proxies.rrefs import from_rref, to_rref
from .session.waits import waits
from .transfer.fetching import fetch

_offer_backend()  # `init_process_group` may come before the first device.

__all__ = [
    "ConnectError",
    "DataParallel",
    "RemoteDevice",
    "RemoteError",
    "RemoteModule",
    "RemoteObject",
    "Worker",
    "WorkerLost",
    "as_cuda",
    "connect",
    "fetch",
    "from_rref",
    "spawn",
    "to_rref",
    "waits",
]
