"""Stand-ins that exist, since libraries import them, and say why they cannot be called."""

from typing import Any

from ..errors import RemoteError

_THERE = "Use torch.cuda inside dev.run()."
HANDLES = f"it deals in handles of the worker's driver. {_THERE}"
POINTERS = f"it deals in pointers to the worker's memory. {_THERE}"
KERNELS = f"it would compile or launch a kernel on this machine. {_THERE}"
FILES = f"it would read or write files of this machine from the GPU. {_THERE}"
COLLECTIVES = 'it is for GPUs of this process. Use torch.distributed with the backend "nccl".'


def refusing(name: str, reason: str, *, as_class: bool = False) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise RemoteError(f"{name} does not work on a remote GPU: {reason}")

    refuse.__name__ = refuse.__qualname__ = short = name.rpartition(".")[2]
    return type(short, (), {"__init__": refuse}) if as_class else refuse
