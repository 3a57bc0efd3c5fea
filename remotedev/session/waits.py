"""Shows where the client waits: `remotedev.waits()`, and spans in `torch.profiler`."""

import contextlib
import linecache
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ..protocol import internals
from ..protocol.internals import is_profiling

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)
_recording: list["Waits"] = []
_UNOBSERVED = contextlib.nullcontext()


class Waits:
    """The source lines that made the client wait, for replies or for room on the link. Print it."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], tuple[int, float]] = {}

    def _add(self, place: tuple[str, int], seconds: float) -> None:
        count, total = self._lines.get(place, (0, 0.0))
        self._lines[place] = count + 1, total + seconds

    def __repr__(self) -> str:
        if not self._lines:
            return "No waits."
        rows = [f"{'waits':>7} {'ms':>10}  line"]
        for (file, line), (count, total) in sorted(self._lines.items(), key=lambda r: -r[1][1]):
            source = linecache.getline(file, line).strip()
            rows.append(f"{count:7} {total * 1000:10.1f}  {file}:{line}  {source}")
        return "\n".join(rows)


@contextlib.contextmanager
def waits() -> Iterator[Waits]:
    """Record, from every thread, the source lines that wait for a worker.

    with remotedev.waits() as report:
        train_one_step()
    print(report)
    """
    report = Waits()
    _recording.append(report)
    try:
        yield report
    finally:
        _recording.remove(report)


def user_frame() -> FrameType:
    """The innermost frame that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def span(name: str) -> contextlib.AbstractContextManager[Any]:
    return _profiled(name) if is_profiling() else _UNOBSERVED


class _ThreadState(threading.local):
    spans = 0


_thread = _ThreadState()


@contextlib.contextmanager
def _profiled(name: str) -> Iterator[None]:
    """The CPU ops with which we move bytes are not the program's, so they are left out."""
    outer = _thread.spans
    try:
        _thread.spans = outer + 1
        internals.enable_recording(True)
        with torch.profiler.record_function(f"remotedev::{name}"):
            internals.enable_recording(False)
            yield
    finally:
        internals.enable_recording(not outer)
        _thread.spans = outer


def waiting(name: str = "wait") -> contextlib.AbstractContextManager[Any]:
    return _recorded(name) if _recording else span(name)


@contextlib.contextmanager
def _recorded(name: str) -> Iterator[None]:
    frame = user_frame()
    place, start = (frame.f_code.co_filename, frame.f_lineno), time.perf_counter()
    try:
        with span(name):
            yield
    finally:
        for report in _recording:
            report._add(place, time.perf_counter() - start)
