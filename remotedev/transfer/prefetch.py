"""Asks for the tensors that are about to be downloaded one by one, so that one wait serves all."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from ..protocol.tensors import meta_of
from ..session.connection import Ticket
from ..session.session import Session
from ..tensors.storage import address_of, owner_of

T = TypeVar("T")

_MOST_BYTES = 64 << 20
_MOST_TICKETS = 2048


def _key(chunk: Tensor) -> Any:
    return address_of(chunk), meta_of(chunk)


class _Prefetch:
    def __init__(self, chunks: Iterator[Tensor], request: Callable[[Tensor], Ticket]) -> None:
        self.has_waited = False
        self._chunks, self._request = chunks, request
        self._due: dict[Any, tuple[Ticket, Tensor]] = {}
        self._bytes = 0
        self._ops: dict[Session, int] = {}

    def take(self, wanted: Tensor) -> Ticket:
        try:
            thread.current = None  # A signal handler's downloads keep out of this.
            return self._take(wanted)
        finally:
            thread.current = self

    def _take(self, wanted: Tensor) -> Ticket:
        if any(session.stats()["ops"] != ops for session, ops in self._ops.items()):
            self._chunks, self._due = iter(()), {}  # Another op may have changed them since.
        while self._bytes < _MOST_BYTES and len(self._due) < _MOST_TICKETS:
            if (chunk := next(self._chunks, None)) is None:
                break
            if _key(chunk) not in self._due:
                self._due[_key(chunk)] = self._request(chunk), chunk
                self._bytes += chunk.nbytes
                self._ops[owner_of(chunk).session] = 0
        if found := self._due.pop(_key(wanted), None):
            self._bytes -= wanted.nbytes
        ticket = found[0] if found else self._request(wanted)
        self.has_waited &= bool(found)
        self._ops = {session: session.stats()["ops"] for session in self._ops}
        return ticket


class _ThreadState(threading.local):
    current: _Prefetch | None = None


thread = _ThreadState()


def during(
    chunks: Iterator[Tensor], request: Callable[[Tensor], Ticket], action: Callable[[], T]
) -> T:
    """Nothing is asked for until `action` first downloads. An enclosing call takes precedence."""
    if thread.current:
        return action()
    try:
        thread.current = _Prefetch(chunks, request)
        return action()
    finally:
        thread.current = None
