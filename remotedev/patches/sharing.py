"""What `multiprocessing` does with a remote tensor. Each worker serves only one process."""

import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.queues import Queue
from typing import Any

import torch

from ..errors import RemoteError
from ..native.base import TYPE
from .patch import around

_REFUSAL = (
    "a remote tensor cannot be sent to another process: each worker serves one process. "
    "Send tensor.cpu(), and let the other process make a RemoteDevice of its own."
)


@around
def refuse_storage(original: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
    if storage.device.type == TYPE.name:
        raise RemoteError(_REFUSAL)
    return original(storage, *args, **kwargs)


def _raise(error: Exception) -> None:
    raise error


def _reduce(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
    if tensor.device.type != TYPE.name:
        return original(tensor)
    try:
        if not torch.utils.data.get_worker_info():
            raise RemoteError(_REFUSAL)
        return torch.Tensor.to, (tensor.cpu(), tensor.device)  # A batch need not share memory.
    except Exception as error:
        # A queue's own thread would print the error and drop the item, and the reader would hang.
        if Queue._on_queue_feeder_error in getattr(threading.current_thread(), "_args", ()):  # type: ignore[attr-defined]
            return _raise, (error,)
        raise


def reducers(original: dict[type, Any]) -> dict[type, Any]:
    kinds = torch.Tensor, torch.nn.Parameter
    return original | {kind: partial(_reduce, original[kind]) for kind in kinds}
