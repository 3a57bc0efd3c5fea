"""PEFT, which reads an adapter onto the process's accelerator, wherever the model is."""

from typing import Any

from ...tensors.targets import TYPE
from ..patch import around


@around
def infer_device(original: Any) -> Any:
    return "cpu" if (device := original()) == TYPE.name else device
