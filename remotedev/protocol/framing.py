"""`wire.frames`, with a quick checksum for large blobs."""

from functools import partial

import torch

from ..wire import frames
from ..wire.frames import Buffer

_ROW = 509  # Words. It is prime, so that whole pages do not move by whole rows.
_SPAN = 64 * _ROW  # Short enough that torch wakes no threads for it.


def _sums_of_words(blob: Buffer) -> bytearray:
    """Sums along rows and along columns, which between them see any two words change places.

    A CRC of the whole blob would cost as much as the pipe does.
    """
    view = memoryview(bytearray(blob) if memoryview(blob).readonly else blob)
    count = len(view) // 8 // _SPAN
    sums = bytearray(count * (64 + _ROW) * 8)
    if count:
        with torch.inference_mode():
            spans = torch.frombuffer(view, dtype=torch.int64, count=count * _SPAN).view(
                -1, 64, _ROW
            )
            results = torch.frombuffer(sums, dtype=torch.int64).view(count, -1)
            for span, rows, columns in zip(spans, results[:, :64], results[:, 64:], strict=True):
                torch.sum(span, 1, out=rows)
                torch.sum(span, 0, out=columns)
    return sums + view[count * _SPAN * 8 :]


encode = partial(frames.encode, digest=_sums_of_words)
new_reader = partial(frames.FrameReader, digest=_sums_of_words)
