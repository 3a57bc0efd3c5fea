"""Calls a compiled function on a worker, by its name."""

from typing import Any

import torch

from ..protocol.internals import tree_leaves, tree_map
from ..proxies import calls
from ..proxies.modules import PROXIES
from ..proxies.pickling import Packer
from ..tensors import targets
from ..tensors.targets import Target


def tensors_among(*values: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(values)))


def target_among(tensors: list[torch.Tensor]) -> Target | None:
    return next((targets.resolve(each.device.index) for each in tensors if each.is_cuda), None)


def on_worker(target: Target, function: str, /, *args: Any, **kwargs: Any) -> Any:
    """One of the worker's own functions."""
    return calls.call(Packer(PROXIES, target, lambda _: None), function, args, kwargs)


def call(name: str, args: Any, kwargs: Any, otherwise: Target | None = None) -> Any:
    """`name` is "module:function". It runs where its tensors are, with their writes and history."""
    tensors = tensors_among(args, kwargs)
    holder = target_among(tensors)
    target = holder or otherwise or targets.resolve()
    result = on_worker(target, "named", name, *args, **kwargs)
    if holder or not tensors or target.device.type != "cpu":
        return result
    # A CPU that stands in for CUDA cannot tell that these were meant for the CPU.
    return tree_map(lambda value: value.cpu() if torch.is_tensor(value) else value, result)
