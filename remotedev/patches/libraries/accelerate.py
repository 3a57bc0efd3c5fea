"""Accelerate, whose older releases have a list of device types where newer ones ask torch."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...tensors import targets
from ...tensors.targets import TYPE
from ..patch import Replace, around
from . import random_state


def default_device(original: property) -> property:
    def device(state: Any) -> Any:
        return torch.device(TYPE.name) if targets.open_sessions() else original.__get__(state)

    return property(device, doc=original.__doc__)


def _followed_by(action: Callable[..., None], parameter: str) -> Replace:
    """`parameter` is the function's first, which names the checkpoint's folder."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        state = importlib.import_module("accelerate").PartialState()
        if state.device.type == TYPE.name:
            action(args[0] if args else kwargs[parameter], state.device, state.process_index)
        return result

    return around(call)


save_state = _followed_by(random_state.save, "output_dir")
load_state = _followed_by(random_state.load, "input_dir")
