"""Describes a batch as plain data, with its tensors on the device. A node is `[tag, *fields]`."""

import contextlib
import enum
import sys
import types
from pathlib import PurePath
from typing import Any

import torch

from ...protocol.values import Encoder, NotPlain, class_name
from ..python.iterables import placed


class Describer:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def describe(self, value: Any) -> list[Any]:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is str:
            return ["plain", value]
        if kind is list or kind is tuple:
            return [kind.__name__, *map(self.describe, value)]
        if kind is dict:
            return ["dict", *map(self.describe, value.items())]
        if kind is torch.Tensor and not vars(value):
            return ["plain", placed(self._device, value, is_fresh=True)]
        if isinstance(value, PurePath):
            return ["path", self.describe(str(value))]
        if numpy and kind in (numpy.ndarray, numpy.str_) and value.dtype.kind == "U":
            return ["strings", self.describe(value.tolist())]
        if isinstance(value, enum.Enum):
            return ["member", class_name(kind), value.name]
        with contextlib.suppress(NotPlain):
            Encoder().encode(value)
            return ["plain", value]
        if isinstance(value, (type, types.FunctionType, types.ModuleType)):
            raise TypeError(f"a batch holds {value!r:.80}, which cannot come back from a worker")
        return self._object(value)

    def _object(self, value: Any) -> list[Any]:
        """The client decides whether it may rebuild this class."""
        slots = [
            name
            for kind in type(value).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
        ]
        state = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        state |= getattr(value, "__dict__", {})
        content: Any = None
        if isinstance(value, torch.Tensor):
            content = value.as_subclass(torch.Tensor).detach()
        elif isinstance(value, (tuple, list, dict)):
            content = dict(value.items()) if isinstance(value, dict) else list(value)
        return ["object", class_name(type(value)), self.describe(content), self.describe(state)]
