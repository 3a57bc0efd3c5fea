"""Streams are labels: one real stream is a legal schedule for any program. Events are real."""

from typing import Any

import torch

from ... import internals
from ...errors import RemoteError
from ...native.choice import core, require_compiled_core
from ...tensors import targets

__all__ = """Event Stream StreamContext current_stream default_stream set_stream stream""".split()


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> "Stream":
        require_compiled_core("torch.remote.Stream")
        options: Any = identity or {"device": targets.resolve(device).local, "priority": priority}
        return super().__new__(cls, **options)

    priority = 0  # All work runs in order, so there is only the one.

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    @property
    def cuda_stream(self) -> int:
        raise RemoteError(
            "cuda_stream is a handle of the worker's driver, which native code here cannot use. "
            "Call the library that wants it inside dev.run()."
        )


class _AnyEvent(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Event) and value.device.type == targets.TYPE.name


class Event(metaclass=_AnyEvent):
    """Makes a plain `torch.Event`, since some of its methods refuse a subclass."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        require_compiled_core("torch.remote.Event")
        if interprocess:
            raise NotImplementedError("a remote event cannot be shared between processes")
        return torch.Event(targets.resolve().local, enable_timing=enable_timing)


def _stream(number: int, device: Any) -> Stream:
    kind = internals.device_type_code(targets.TYPE.key)
    return Stream(stream_id=number, device_index=targets.index_of(device), device_type=kind)


def default_stream(device: Any = None) -> Stream:
    return _stream(0, device)


def current_stream(device: Any = None) -> Stream:
    index = targets.index_of(device)
    return _stream(torch.accelerator.current_stream(index).stream_id, index)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self._earlier = core().current_device(), current_stream(self.stream.device)
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            set_stream(self._earlier[1])
            core().visit_device(self._earlier[0])


stream = StreamContext
