"""Calls a compiled function on a worker, by its name."""

from typing import Any

import torch

from ..errors import RemoteError, WorkerLost
from ..protocol.internals import tree_map
from ..protocol.trees import tensors_among
from ..proxies import calls
from ..proxies.modules import PROXIES
from ..proxies.pickling import Packer
from ..tensors import targets
from ..tensors.storage import owner_of
from ..tensors.targets import Target


def target_among(tensors: list[torch.Tensor]) -> Target | None:
    return next((targets.resolve(each.device.index) for each in tensors if each.is_cuda), None)


def on_worker(target: Target, function: str, /, *args: Any, **kwargs: Any) -> Any:
    """One of the worker's own functions."""
    return calls.call(Packer(PROXIES, target, lambda _: None), function, args, kwargs)


def call(name: str, args: Any, kwargs: Any, otherwise: Target | None = None) -> Any:
    """`name` is "module:function". It runs where its tensors are, with their writes and history."""
    tensors = tensors_among(args, kwargs)
    holder = target_among(tensors)
    # The worker has only a copy of these, or of their place in autograd's graph.
    lent = [x.is_cpu or (x.requires_grad and torch.is_grad_enabled()) for x in tensors]
    try:
        target = holder or otherwise or targets.resolve()
        result = on_worker(target, "named", name, lent, *args, **kwargs)
    except WorkerLost as error:
        if not torch.utils.data.get_worker_info():
            raise
        raise RemoteError(
            f"{name.replace(':', '.')} runs on the worker, which a DataLoader's forked process "
            'cannot reach. Pass num_workers=0, or multiprocessing_context="spawn".'
        ) from error
    if holder and target.device.type == "cpu":  # It stands in for CUDA.
        return result

    def placed(value: Any) -> Any:
        is_on_cpu = (
            torch.is_tensor(value) and value.is_cuda and owner_of(value).device.type == "cpu"
        )
        return value.cpu() if is_on_cpu else value

    return tree_map(placed, result)
