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

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @property
    def cuda_stream(self) -> int:
        raise RemoteError(
            "cuda_stream is a handle of the worker's driver, which native code here cannot use. "
            "Call the library that wants it inside dev.run()."
        )


class _AnyEvent(type):
    def __instancecheck__(cls, value: object) -> bool:
        is_ours = isinstance(value, torch.Event) and value.device.type == targets.TYPE.name
        return is_ours and (cls is Event or super().__instancecheck__(value))


class Event(torch.Event, metaclass=_AnyEvent):
    """Torch's methods refuse a subclass. So this makes a plain event, and a subclass holds one."""

    _plain: torch.Event

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        require_compiled_core("torch.remote.Event")
        if interprocess:
            raise NotImplementedError("a remote event cannot be shared between processes")
        device = torch.device(targets.TYPE.name)
        plain = torch.Event(device, enable_timing=bool(enable_timing))
        if cls is Event:
            return plain
        self = super().__new__(cls, device)
        self._plain = plain
        return self

    def record(self, stream: torch.Stream | None = None) -> None:
        self._plain.record(stream or current_stream())

    def wait(self, stream: torch.Stream | None = None) -> None:
        self._plain.wait(stream or current_stream())

    def query(self) -> bool:
        return self._plain.query()

    def synchronize(self) -> None:
        self._plain.synchronize()

    def elapsed_time(self, end_event: torch.Event) -> float:
        return self._plain.elapsed_time(getattr(end_event, "_plain", end_event))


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


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
