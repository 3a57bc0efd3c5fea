"""The CRC-32 of a tensor's bytes. A compiled core gives the same number as zlib, but sooner."""

import ctypes
import zlib
from collections.abc import Callable

_BLOCK, _WORTH_FOLDING = 64, 1 << 14
_fold: Callable[..., None] | None = None


def use(library: ctypes.CDLL) -> None:
    """See `native/csrc/checksum.h`."""
    global _fold
    if hasattr(library, "fold_for_crc32"):
        library.can_fold_for_crc32.restype = ctypes.c_bool
        library.fold_for_crc32.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        _fold = library.fold_for_crc32 if library.can_fold_for_crc32() else None


def crc32(data: bytes | bytearray | memoryview) -> int:
    if len(data) < _WORTH_FOLDING or not _fold or (view := memoryview(data)).readonly:
        return zlib.crc32(data)
    blocks, folded = len(view) // _BLOCK, ctypes.create_string_buffer(_BLOCK)
    _fold(ctypes.byref(ctypes.c_char.from_buffer(view)), blocks, folded)
    return zlib.crc32(view[blocks * _BLOCK :], zlib.crc32(folded, 0xFFFFFFFF))
