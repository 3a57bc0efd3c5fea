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
from ..wire.frames import BadFrame
from . import prefetch, progress
from .chunking import paired_chunks

T = TypeVar("T")

_CHUNKS_IN_FLIGHT = 12
_DOWNLOAD = Planner(Operator("download", always_waits=True))


def expecting(tensors: Iterable[Any], action: Callable[[], T]) -> T:
    """`action` may be about to download these, one at a time and in about this order."""

    def remote_chunks() -> Iterator[Tensor]:
        for tensor in tensors:
            if type(tensor) in (Tensor, Parameter) and session_of(tensor):
                for part in dense_parts(tensor):
                    yield from (chunk for chunk, _ in paired_chunks(part, part))

    return prefetch.during(remote_chunks(), _request, action)


def _request(chunk: Tensor) -> Ticket:
    plan, values = _DOWNLOAD.command(chunk)
    ticket: Ticket = plan.session.request(tuple(values))
    return ticket


def download(destination: Tensor, source: Tensor) -> None:
    session, ahead = owner_of(source).session, prefetch.thread.current
    due: deque[tuple[Ticket, Tensor]] = deque()
    first = True

    def receive() -> None:
        nonlocal first
        ticket, local = due.popleft()
        session.wait(ticket, counted=first and not (ahead and ahead.has_waited))
        first = False
        if ahead:
            ahead.has_waited = True
        session.decoding(_fill, local, ticket, source.dtype)
        progress.advance(len(ticket.blob))

    def fetch() -> None:
        for remote, local in paired_chunks(source, destination):
            due.append((ahead.take(remote) if ahead else _request(remote), local))
            if len(due) == _CHUNKS_IN_FLIGHT:
                receive()
        while due:
            receive()

    with waits.span("download"):
        if source.nbytes <= CHUNK_BYTES:
            return fetch()
        progress.transfer(lambda: source.nbytes, fetch)


def start_download(destination: Tensor, source: Tensor) -> Callable[[], Tensor]:
    """Returns the rest of the work, for another thread."""
    session, dtype = owner_of(source).session, source.dtype
    with torch.inference_mode(False):
        due = deque(
            (_request(remote), local) for remote, local in paired_chunks(source, destination)
        )
    session.throttle()

    def finish() -> Tensor:
        while due:
            ticket, local = due.popleft()
            session.wait_aside(ticket)
            session.decoding(_fill, local, ticket, dtype)
        return destination

    return finish


def _fill(local: Tensor, ticket: Ticket, dtype: torch.dtype) -> None:
    if len(ticket.blob) != (expected := local.numel() * dtype.itemsize):
        raise BadFrame(f"a reply holds {len(ticket.blob)} bytes of a tensor, not {expected}")
    local.copy_(from_bytes(ticket.blob, dtype, local.shape))
