"""Offers `torch.distributed` the backend "remote", which is also what "nccl" means for "cuda"."""

import importlib
import inspect
from typing import Any

import torch

from .. import internals
from ..native.base import TYPE
from .replacements import around

NAME = "remote"


def _create(*arguments: Any) -> Any:
    return importlib.import_module("remotedev.distributed.process_group").RemoteGroup(*arguments)


def offer_backend() -> None:
    if torch.distributed.is_available():
        torch.distributed.Backend.register_backend(NAME, _create, devices=["cpu"])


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
