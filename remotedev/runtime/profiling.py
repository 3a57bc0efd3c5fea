"""The workers' time for `torch.profiler`, which asks for a mark before and after each op."""

import threading

import torch

from ..session.session import Session
from ..tensors import targets
from ..wire.messages import ProfilerMark, ReadMarks
from .events import token_for


class _Series:
    """One worker's marks, up to the first time that one of them is read."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._count = 0
        self._ops = -1
        self.seconds: list[float] | None = None

    def mark(self) -> int:
        if (ops := self._session.stats()["ops"]) != self._ops:  # Otherwise the last one will do.
            devices = [str(t.device) for t in targets.known() if t.session is self._session]
            self._session.submit(ProfilerMark(devices))
            self._count, self._ops = self._count + 1, ops
        return self._count - 1

    def between(self, start: int, end: int) -> float:
        if self.seconds is None:
            lost = [0.0] * self._count
            self.seconds = (
                lost
                if self._session.ended
                else self._session.answer(self._session.request(ReadMarks()))
            )
        return self.seconds[end] - self.seconds[start]


_lock = threading.RLock()
_series: dict[Session, _Series] = {}


def mark() -> torch.Tensor:
    with _lock:
        current = {}
        for session in targets.open_sessions():
            series = _series.get(session)
            current[session] = series if series and series.seconds is None else _Series(session)
        _series.clear()
        _series.update(current)
        return token_for({series: series.mark() for series in current.values()})


def microseconds_between(start: torch.Tensor, end: torch.Tensor) -> float:
    first, last = vars(start)["value"], vars(end)["value"]
    with _lock:
        shared = [series for series in first.keys() & last.keys() if first[series] != last[series]]
        return float(1e6 * sum(series.between(first[series], last[series]) for series in shared))
