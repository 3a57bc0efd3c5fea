"""Sends values from this process to a worker, in chunks of bounded size."""

from torch import Tensor

from ..ops.dispatch import kernel_for
from ..ops.operators import Operator
from ..ops.planning import Planner
from ..protocol.tensors import (
    CHUNK_BYTES,
    is_dense,
    to_bytes,
)
from ..session import waits
from ..session.queue import INLINE_BYTES
from ..tensors.storage import owner_of
from . import progress, weight_cache
from .chunking import paired_chunks

_UPLOAD = Planner(Operator("upload", written=(0,), overwrites=True, predictor=lambda *_: ()))
_will_overwrite = kernel_for(
    Operator("will_overwrite", written=(0,), overwrites=True, predictor=lambda *_: ())
)


def upload(destination: Tensor, source: Tensor) -> None:
    """Returns once `source` may be changed or dropped."""
    if not destination.numel():
        return None
    owner_of(destination).session.refuse_in_capture("a copy from the CPU")
    dtype = source.dtype if source.itemsize < destination.itemsize else destination.dtype

    def send() -> None:
        start = 0
        for remote, local in paired_chunks(destination, source):
            data = to_bytes(local, dtype)
            if not weight_cache.upload(remote, local, dtype, data, source, start):
                plan, values = _UPLOAD.command(remote, dtype, bytearray)
                plan.session.submit(tuple(values), data)
            progress.advance(remote.nbytes)
            start += remote.numel()

    with waits.span("upload"):
        if destination.nbytes <= INLINE_BYTES:
            return send()
        if destination.nbytes > CHUNK_BYTES and is_dense(destination.shape, destination.stride()):
            _will_overwrite(destination)
        progress.transfer(lambda: destination.nbytes, send)
