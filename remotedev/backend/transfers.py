"""Moves values between this process and a worker, in chunks of bounded size."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..protocol.frames import BadFrame
from ..protocol.tensors import CHUNK_BYTES, chunks, from_bytes, is_dense, memory_order, to_bytes
from ..session import waits
from ..session.connection import Ticket
from . import planning, progress
from .dispatch import kernel_for
from .operators import Operator
from .signatures import describe
from .storage import owner_of

_INLINE_BYTES = 1 << 16
_CHUNKS_IN_FLIGHT = 12

_UPLOAD = Operator("upload", written=(0,), overwrites=True, predictor=lambda *_: ())
_DOWNLOAD = Operator("download", always_waits=True)
_will_overwrite = kernel_for(
    Operator("will_overwrite", written=(0,), overwrites=True, predictor=lambda *_: ())
)


def _command(operator: Operator, tensor: Tensor, *more: Any) -> tuple[Any, list[Any]]:
    """The plan, which must outlive the queueing of its command, and the command's start."""
    key: list[Any] = [operator]
    values: list[Any] = [0]
    describe((tensor,), (), key, values)
    signature = (*key, *more)
    plan = planning.plans.get(signature) or planning.plan_for(signature, (tensor, *more), {})
    values[0] = plan.handle
    return plan, values


def _paired_chunks(remote: Tensor, local: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    order = memory_order(remote.stride())
    limit = CHUNK_BYTES // remote.itemsize
    both = (chunks(tensor.detach().permute(order), limit) for tensor in (remote, local))
    return zip(*both, strict=True)


def upload(destination: Tensor, source: Tensor) -> None:
    """Returns once `source` may be changed or dropped."""
    if destination.nbytes <= _INLINE_BYTES:
        plan, values = _command(_UPLOAD, destination, bytearray)
        data = to_bytes(source, destination.dtype)
        plan.session.push((*values, data), len(data))
        return progress.advance(len(data))
    session = owner_of(destination).session
    with waits.span("upload"), progress.transfer(lambda: destination.nbytes):
        if destination.nbytes > CHUNK_BYTES and is_dense(destination.shape, destination.stride()):
            _will_overwrite(destination)
        for remote, local in _paired_chunks(destination, source):
            plan, values = _command(_UPLOAD, remote, bytearray)
            session.push_bulk(tuple(values), to_bytes(local, remote.dtype))
            progress.advance(remote.nbytes)
    if session.blocking:
        session.synchronize()


def download(destination: Tensor, source: Tensor) -> None:
    session = owner_of(source).session
    due: deque[tuple[Ticket, Tensor]] = deque()
    first = True

    def request(remote: Tensor, local: Tensor) -> None:
        plan, values = _command(_DOWNLOAD, remote)
        ticket = plan.session.ticket()
        session.queue.append((*values, ticket.handle))
        due.append((ticket, local))

    def receive() -> None:
        nonlocal first
        ticket, local = due.popleft()
        session.wait(ticket, counted=first)
        first = False
        session.decoding(_check_length, ticket, local.numel() * source.itemsize)
        local.copy_(from_bytes(ticket.blob, source.dtype, local.shape))
        progress.advance(len(ticket.blob))

    if source.nbytes <= CHUNK_BYTES:
        request(source, destination.detach() if destination.requires_grad else destination)
        return receive()
    with waits.span("download"), progress.transfer(lambda: source.nbytes), torch.no_grad():
        for pair in _paired_chunks(source, destination):
            request(*pair)
            if len(due) == _CHUNKS_IN_FLIGHT:
                receive()
        while due:
            receive()


def _check_length(ticket: Ticket, expected: int) -> None:
    if len(ticket.blob) != expected:
        raise BadFrame(f"a reply holds {len(ticket.blob)} bytes of a tensor, not {expected}")
