"""Brings values from a worker to this process, in chunks of bounded size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from ..ops.operators import Operator
from ..ops.planning import Planner
from ..protocol.tensors import (
    CHUNK_BYTES,
    dense_parts,
    from_bytes,
)
from ..session import waits
from ..session.connection import Ticket
from ..tensors.storage import owner_of, session_of
from ..wire.frames import BadFrame, Buffer
from . import origins, prefetch, progress, weight_cache
from .chunking import paired_chunks

T = TypeVar("T")

_CHUNKS_IN_FLIGHT = 12
_DOWNLOAD, _DOWNLOAD_IF_CHANGED, _DOWNLOAD_LATER = (
    Planner(Operator(name, always_waits=True))
    for name in ("download", "download_if_changed", "download_later")
)


def expecting(tensors: Iterable[Any], action: Callable[[], T]) -> T:
    """`action` may be about to download these, one at a time and in about this order."""

    def remote_chunks() -> Iterator[Tensor]:
        for tensor in tensors:
            if type(tensor) in (Tensor, Parameter) and session_of(tensor):
                for part in dense_parts(tensor):
                    yield from (chunk for chunk, _ in paired_chunks(part, part))

    return prefetch.during(remote_chunks(), _request, action)


def _ask(planner: Planner, chunk: Tensor, *keys: str) -> Ticket:
    plan, values = planner.command(chunk, *map(type, keys))
    ticket: Ticket = plan.session.request((*values, *keys))
    return ticket


def _request(chunk: Tensor) -> Ticket:
    if (origin := origins.of(chunk)) and origin.may_be_here():
        ticket = _ask(_DOWNLOAD_IF_CHANGED, chunk, origin.key)
        ticket.if_unchanged = origin.read
        return ticket
    return _ask(_DOWNLOAD, chunk)


def download(destination: Tensor, source: Tensor) -> None:
    session, ahead = owner_of(source).session, prefetch.thread.current
    due: deque[tuple[Ticket, Tensor, Tensor]] = deque()
    first = unchanged = True

    def receive() -> None:
        nonlocal first, unchanged
        ticket, remote, local = due.popleft()
        session.wait(ticket, counted=first and not (ahead and ahead.has_waited))
        first = False
        if ahead:
            ahead.has_waited = True
        data = ticket.if_unchanged() if ticket.if_unchanged and not ticket.blob else None
        if data is None:
            unchanged = False
            if ticket.if_unchanged:
                origins.forget(remote)
                if not ticket.blob:  # It is our own copy that has changed.
                    ticket = session.wait(_ask(_DOWNLOAD, remote))
            data = ticket.blob
        session.decoding(_fill, local, data, source.dtype)
        progress.advance(len(data))

    def fetch() -> None:
        for remote, local in paired_chunks(source, destination):
            due.append((ahead.take(remote) if ahead else _request(remote), remote, local))
            if len(due) == _CHUNKS_IN_FLIGHT:
                receive()
        while due:
            receive()
        weight_cache.note_download(destination, unchanged=unchanged)

    with waits.span("download"):
        if source.nbytes <= CHUNK_BYTES:
            return fetch()
        progress.transfer(lambda: source.nbytes, fetch)


def start_download(destination: Tensor, source: Tensor) -> Callable[[], Tensor]:
    """Returns the rest of the work, for another thread."""
    session, dtype = owner_of(source).session, source.dtype
    with torch.inference_mode(False):
        due = deque(
            (_ask(_DOWNLOAD_LATER, remote), local)
            for remote, local in paired_chunks(source, destination)
        )
    session.throttle()

    def finish() -> Tensor:
        while due:
            ticket, local = due.popleft()
            session.wait_aside(ticket)
            session.decoding(_fill, local, ticket.blob, dtype)
        return destination

    return finish


class Arriving:
    """A small tensor's values as they are now, which the program's own thread will collect."""

    def __init__(self, source: Tensor) -> None:
        self._session, self._like = owner_of(source).session, (source.shape, source.dtype)
        self._ticket = _ask(_DOWNLOAD_LATER, source)

    def has_arrived(self) -> bool:
        return self._ticket.arrived or self._session.has_replied(self._ticket)

    def result(self, *, counted: bool = True) -> Tensor:
        data, (shape, dtype) = self._session.wait(self._ticket, counted=counted).blob, self._like
        local = torch.empty(shape, dtype=dtype, device="cpu")
        self._session.decoding(_fill, local, data, dtype)
        return local


def _fill(local: Tensor, data: Buffer, dtype: torch.dtype) -> None:
    if len(data) != (expected := local.numel() * dtype.itemsize):
        raise BadFrame(f"a reply holds {len(data)} bytes of a tensor, not {expected}")
    local.copy_(from_bytes(data, dtype, local.shape))
