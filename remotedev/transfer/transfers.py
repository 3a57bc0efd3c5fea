"""Moves values between this process and a worker, in chunks of bounded size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from ..ops.dispatch import kernel_for
from ..ops.operators import Operator
from ..ops.planning import Planner
from ..protocol.tensors import (
    CHUNK_BYTES,
    chunks,
    dense_parts,
    from_bytes,
    is_dense,
    memory_order,
    to_bytes,
)
from ..session import waits
from ..session.connection import Ticket
from ..session.queue import INLINE_BYTES
from ..tensors.storage import owner_of, session_of
from ..wire.frames import BadFrame
from . import prefetch, progress, weight_cache

T = TypeVar("T")

_CHUNKS_IN_FLIGHT = 12
_UPLOAD = Planner(Operator("upload", written=(0,), overwrites=True, predictor=lambda *_: ()))
_DOWNLOAD = Planner(Operator("download", always_waits=True))
_will_overwrite = kernel_for(
    Operator("will_overwrite", written=(0,), overwrites=True, predictor=lambda *_: ())
)


def _paired_chunks(remote: Tensor, local: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """In the order of the worker's memory, so that its copies need no kernel."""
    pair = [tensor.detach() if tensor.requires_grad else tensor for tensor in (remote, local)]
    if not remote.is_contiguous():
        order = memory_order(remote.shape, remote.stride())
        pair = [tensor.permute(order) for tensor in pair]
    limit = CHUNK_BYTES // remote.itemsize
    return zip(chunks(pair[0], limit), chunks(pair[1], limit), strict=True)


def moving_module(module: Any, action: Callable[[], T]) -> T:
    def own_tensors(node: Any) -> Iterator[Tensor | None]:
        """In the order in which torch moves them."""
        for child in node.children():
            yield from own_tensors(child)
        for parameter in node.parameters(recurse=False):
            yield from (parameter, parameter.grad) if parameter.is_leaf else (parameter,)
        yield from node.buffers(recurse=False)

    def total() -> int:
        return sum(t.numel() * t.itemsize for t in (*module.parameters(), *module.buffers()))

    load = weight_cache.ModuleLoad(module)
    return expecting(own_tensors(module), lambda: weight_cache.during(load, action, total))


def expecting(tensors: Iterable[Any], action: Callable[[], T]) -> T:
    """`action` may be about to download these, one at a time and in about this order."""

    def remote_chunks() -> Iterator[Tensor]:
        for tensor in tensors:
            if type(tensor) in (Tensor, Parameter) and session_of(tensor):
                for part in dense_parts(tensor):
                    yield from (chunk for chunk, _ in _paired_chunks(part, part))

    return prefetch.during(remote_chunks(), _request, action)


def _request(chunk: Tensor) -> Ticket:
    plan, values = _DOWNLOAD.command(chunk)
    ticket: Ticket = plan.session.request(tuple(values))
    return ticket


def upload(destination: Tensor, source: Tensor) -> None:
    """Returns once `source` may be changed or dropped."""
    if not destination.numel():
        return None
    owner_of(destination).session.refuse_in_capture("a copy from the CPU")
    dtype = source.dtype if source.itemsize < destination.itemsize else destination.dtype

    def send() -> None:
        pair = destination, source
        if (
            destination.nbytes > CHUNK_BYTES
            and destination.is_contiguous()
            and source.is_contiguous()
        ):
            pair = destination.detach().view(-1), source.detach().view(-1)  # As a storage is cut.
        for remote, local in _paired_chunks(*pair):
            data = to_bytes(local, dtype)
            if not weight_cache.upload(remote, source, dtype, data):
                plan, values = _UPLOAD.command(remote, dtype, bytearray)
                plan.session.submit(tuple(values), data)
            progress.advance(remote.nbytes)

    with waits.span("upload"):
        if destination.nbytes <= INLINE_BYTES:
            return send()
        if destination.nbytes > CHUNK_BYTES and is_dense(destination.shape, destination.stride()):
            _will_overwrite(destination)
        progress.transfer(lambda: destination.nbytes, send)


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
        for remote, local in _paired_chunks(source, destination):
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
            (_request(remote), local) for remote, local in _paired_chunks(source, destination)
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
