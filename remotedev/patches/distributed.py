"""Makes process groups on our backend, which is also what "nccl" means in CUDA mode."""

import inspect
from typing import Any

import torch

from .. import internals
from ..distributed.backend import NAME
from ..native.base import TYPE
from .patch import around


@around
def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    asked = str(call.arguments["backend"])
    aliases = (NAME, "nccl", "undefined") if TYPE.is_cuda else (NAME,)
    if not any(part.rpartition(":")[2] in aliases for part in asked.split(",")):
        return original(*args, **kwargs)
    device = call.arguments.pop("device_id", None)
    call.arguments["backend"] = torch.distributed.Backend(NAME)
    group, store = original(*call.args, **call.kwargs)
    if store is not None:  # This rank is in it.
        internals.rename_group_backend(group, "nccl" if TYPE.is_cuda and asked != NAME else NAME)
        group.settle_on(device)
    return group, store
