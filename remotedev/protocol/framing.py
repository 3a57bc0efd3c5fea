"""`wire.frames`, with a quick checksum for large blobs."""

import struct
from functools import partial

import torch

from ..wire import frames
from ..wire.frames import Buffer

_SPAN = 32760  # Short enough that torch wakes no threads for it.


def _sums_of_words(blob: Buffer) -> bytes:
    """A CRC of the whole blob would cost as much as the pipe does. This is six times cheaper."""
    view = memoryview(bytearray(blob) if memoryview(blob).readonly else blob)
    count = len(view) // 8
    words = torch.frombuffer(view, dtype=torch.int64, count=count)
    whole, rest = divmod(count, _SPAN)
    sums = [int(part.sum()) for part in words.split_with_sizes([_SPAN] * whole + [rest])]
    return struct.pack(f"<{len(sums)}q", *sums) + view[count * 8 :]


encode = partial(frames.encode, digest=_sums_of_words)
new_reader = partial(frames.FrameReader, digest=_sums_of_words)
