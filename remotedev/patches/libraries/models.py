"""Tells a remote model from a local one."""

from typing import Any

import torch

from ...tensors.targets import TYPE


def device_of(model: Any) -> torch.device | None:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return next((p.device for p in parameters if p.device.type == TYPE.name), None)
