"""Moves values between this process and a worker, in chunks of bounded size."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..ops.dispatch import kernel_for
from ..ops.operators import Operator
from ..ops.planning import Planner
from ..ops.signatures import describe
from ..protocol.tensors import CHUNK_BYTES, chunks, from_bytes, is_dense, memory_order, to_bytes
from ..session import waits
from ..session.connection import Ticket
from ..session.queue import INLINE_BYTES
from ..tensors.storage import owner_of
from ..wire.frames import BadFrame
from . import progress

_CHUNKS_IN_FLIGHT = 12

_UPLOAD = Planner(Operator("upload", written=(0,), overwrites=True, predictor=lambda *_: ()))
_DOWNLOAD = Planner(Operator("download", always_waits=True))
_will_overwrite = kernel_for(
    Operator("will_overwrite", written=(0,), overwrites=True, predictor=lambda *_: ())
)


def _command(planner: Planner, tensor: Tensor, *more: Any) -> tuple[Any, list[Any]]:
    """The plan, which must outlive the queueing of its command, and the command's start."""
    key: list[Any] = [None]
    values: list[Any] = [0]
    describe((tensor,), (), key, values)
    signature = (*key, *more)
    plan = planner.plans.get(signature) or planner.plan_for(signature, (tensor, *more), {})
    values[0] = plan.handle
    return plan, values


def _paired_chunks(remote: Tensor, local: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """In the order of the worker's memory, so that its copies need no kernel."""
    pair = [tensor.detach() if tensor.requires_grad else tensor for tensor in (remote, local)]
    if not remote.is_contiguous():
        order = memory_order(remote.shape, remote.stride())
        pair = [tensor.permute(order) for tensor in pair]
    limit = CHUNK_BYTES // remote.itemsize
    return zip(chunks(pair[0], limit), chunks(pair[1], limit), strict=True)


def upload(destination: Tensor, source: Tensor) -> None:
    """Returns once `source` may be changed or dropped."""
    dtype = source.dtype if source.itemsize < destination.itemsize else destination.dtype

    def send() -> None:
        for remote, local in _paired_chunks(destination, source):
            plan, values = _command(_UPLOAD, remote, dtype, bytearray)
            plan.session.submit(tuple(values), to_bytes(local, dtype))
            progress.advance(remote.nbytes)

    with waits.span("upload"):
        if destination.nbytes <= INLINE_BYTES:
            return send()
        if destination.nbytes > CHUNK_BYTES and is_dense(destination.shape, destination.stride()):
            _will_overwrite(destination)
        progress.transfer(lambda: destination.nbytes, send)


def download(destination: Tensor, source: Tensor) -> None:
    session = owner_of(source).session
    due: deque[tuple[Ticket, Tensor]] = deque()
    first = True

    def receive() -> None:
        nonlocal first
        ticket, local = due.popleft()
        session.wait(ticket, counted=first)
        first = False
        session.decoding(_check_length, ticket, local.numel() * source.itemsize)
        local.copy_(from_bytes(ticket.blob, source.dtype, local.shape))
        progress.advance(len(ticket.blob))

    def fetch() -> None:
        for remote, local in _paired_chunks(source, destination):
            _plan, values = _command(_DOWNLOAD, remote)
            due.append((session.request(tuple(values)), local))
            if len(due) == _CHUNKS_IN_FLIGHT:
                receive()
        while due:
            receive()

    with waits.span("download"):
        if source.nbytes <= CHUNK_BYTES:
            return fetch()
        progress.transfer(lambda: source.nbytes, fetch)


def _check_length(ticket: Ticket, expected: int) -> None:
    if len(ticket.blob) != expected:
        raise BadFrame(f"a reply holds {len(ticket.blob)} bytes of a tensor, not {expected}")
