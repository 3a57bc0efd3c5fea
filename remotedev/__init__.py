"""Makes another machine's GPU a PyTorch device."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from . import _platform  # noqa: F401
from .errors import ConnectError, RemoteError, WorkerLost

if TYPE_CHECKING:
    from .connecting.workers import Worker, connect, spawn
    from .cuda import as_cuda
    from .device import RemoteDevice
    from .parallel.data_parallel import DataParallel
    from .proxies.modules import RemoteModule
    from .proxies.objects import RemoteObject
    from .proxies.rrefs import from_rref, to_rref
    from .session.waits import waits
    from .transfer.fetching import fetch

# Each is imported at its first use, so that `remotedev run` starts its script without torch.
_HOMES = {
    "DataParallel": "parallel.data_parallel",
    "RemoteDevice": "device",
    "RemoteModule": "proxies.modules",
    "RemoteObject": "proxies.objects",
    "Worker": "connecting.workers",
    "as_cuda": "cuda",
    "connect": "connecting.workers",
    "fetch": "transfer.fetching",
    "from_rref": "proxies.rrefs",
    "spawn": "connecting.workers",
    "to_rref": "proxies.rrefs",
    "waits": "session.waits",
}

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


def _public(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _offer_backend(_: object) -> None:
    """`init_process_group` may come before the first device."""
    importlib.import_module(".distributed.backend", __name__).offer()


class _BeforeTorch:
    """An import hook. Importing wrapt any sooner would slow each start of `remotedev run`."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        importlib.import_module("wrapt").register_post_import_hook(_offer_backend, name)
        return importlib.util.find_spec(name)


if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = _public
if "torch" in sys.modules:
    _offer_backend(None)
else:
    sys.meta_path.insert(0, _BeforeTorch())
