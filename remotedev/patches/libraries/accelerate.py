"""Accelerate, whose older releases have a list of device types where newer ones ask torch."""

import importlib
from typing import Any

import torch

from ...tensors import targets
from ...tensors.targets import TYPE
from ..patch import around
from . import random_state


def default_device(original: property) -> property:
    def device(state: Any) -> Any:
        return torch.device(TYPE.name) if targets.open_sessions() else original.__get__(state)

    return property(device, doc=original.__doc__)


def _remote_state() -> Any:
    state = importlib.import_module("accelerate").PartialState()
    return state if state.device.type == TYPE.name else None


@around
def save_state(original: Any, output_dir: str, *args: Any, **kwargs: Any) -> Any:
    result = original(output_dir, *args, **kwargs)
    if state := _remote_state():
        random_state.save(output_dir, state.device, state.process_index)
    return result


@around
def load_state(original: Any, input_dir: str, *args: Any, **kwargs: Any) -> Any:
    result = original(input_dir, *args, **kwargs)
    if state := _remote_state():
        random_state.load(input_dir, state.device, state.process_index)
    return result
