"""Warns when any library takes a model off its remote device.

Many choose a device from a list of types, find none but the CPU, and move the model there.
"""

import os
import sys
import warnings
from types import FrameType
from typing import Any

import torch

from ..patch import around
from .models import device_of

_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"
_GO_BETWEENS = {"remotedev", "torch", *sys.stdlib_module_names}


@around
def announce(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (source := device_of(module)):
        return original(module, *args, **kwargs)
    result = original(module, *args, **kwargs)
    destination = device_of(module) or next(module.parameters()).device
    if destination != source and destination.type != "meta":
        callers, depth = _library_callers()
        names = [frame.f_code.co_name for frame in callers]
        # The user asked for it, by a library's own `to` or by turning on offloading.
        if names and names[-1] != "to" and not any("offload" in name for name in names):
            warnings.warn(
                f"{_package(callers[-1])} is moving the model from {source} to {destination}, so "
                "it will run there. To keep it where it was, give the library that device, or "
                "start the script with `remotedev run`, where libraries find a CUDA device.",
                stacklevel=depth,
            )
    return result


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _library_callers() -> tuple[list[FrameType], int]:
    """The libraries' frames from the innermost to the user's call, and that call's stack level."""
    frame, callers, depth = sys._getframe(1), [], 1
    while frame.f_back:
        if _package(frame) not in _GO_BETWEENS:
            if not any(folder in frame.f_code.co_filename for folder in _INSTALLED):
                break
            callers.append(frame)
        frame, depth = frame.f_back, depth + 1
    return callers, depth
