"""Cuts a transfer into chunks of bounded size."""

from collections.abc import Iterator

from torch import Tensor

from ..protocol.tensors import (
    CHUNK_BYTES,
    chunks,
    memory_order,
)


def paired_chunks(remote: Tensor, local: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """In the order of the worker's memory, so that its copies need no kernel."""
    pair = [tensor.detach() if tensor.requires_grad else tensor for tensor in (remote, local)]
    if not remote.is_contiguous():
        order = memory_order(remote.shape, remote.stride())
        pair = [tensor.permute(order) for tensor in pair]
    if remote.nbytes > CHUNK_BYTES and all(tensor.is_contiguous() for tensor in pair):
        # As its storage is cut, so that chunks are the same ones whatever the shape.
        pair = [tensor.view(-1) for tensor in pair]
    limit = CHUNK_BYTES // remote.itemsize
    return zip(chunks(pair[0], limit), chunks(pair[1], limit), strict=True)
