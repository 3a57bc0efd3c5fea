"""Framing: a byte stream becomes checksummed messages.

    frame = header, blob, meta, newline

The blob holds tensor data and the meta holds everything else. The newline makes launchers
that buffer by line pass a frame on at once.
"""

import json
import struct
import zlib
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from . import checksums

Buffer = bytes | bytearray | memoryview
# Whatever a login script prints comes before this line, and frames come after it.
GREETING = b"\n<remotedev frames>\n"
MAX_SECTION = 16 << 20

_MAGIC = b"\xf5RDV"
_FIELDS = struct.Struct("<4sBIIII")  # magic, kind, route, meta size, blob size, body checksum
_HEADER = struct.Struct(_FIELDS.format + "I")  # And their own checksum.
_HEADER_SIZE = _HEADER.size
_ENDS_PARTS = 0x80
_SMALL = 1 << 16


class Kind(IntEnum):
    """The meta of a batch is a pickle, which only a worker loads. All others are JSON."""

    BATCH = 1
    NOTICE = 2
    EVENT = 3
    REPLY = 4
    PART = 5  # The leading bytes of a message too long for one frame.
    COMPRESSED = 6  # A batch. Its meta starts with two bytes that say if meta and blob are in zlib.


_PART = int(Kind.PART)  # Looking a member up takes as long as parsing a header.


class Frame(NamedTuple):
    kind: int
    route: int  # The session it is for, or 0 for the other end of this link.
    meta: Buffer
    blob: Buffer


class BadFrame(Exception):
    """The stream does not hold what a peer would have written."""


_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode_json = json.JSONDecoder().raw_decode


def to_json(value: object) -> bytes:
    return _encode_json(value).encode()


def from_json(meta: Buffer) -> Any:
    try:
        return _decode_json(str(meta, "ascii"))[0]
    except (ValueError, RecursionError) as error:
        raise BadFrame(f"a message is not JSON ({error})") from None


def _checksum(meta: Buffer, blob: Buffer) -> int:
    return zlib.crc32(meta, checksums.crc32(blob) if blob else 0)


def _one_frame(kind: int, route: int, meta: Buffer, blob: Buffer) -> list[Buffer]:
    checksum = _checksum(meta, blob)
    fields = _FIELDS.pack(_MAGIC, kind, route, len(meta), len(blob), checksum)
    header = fields + zlib.crc32(fields).to_bytes(4, "little")
    if len(blob) < _SMALL:
        return [b"".join((header, blob, meta, b"\n"))]
    return [header, blob, b"".join((meta, b"\n"))]


def encode(kind: int, meta: Buffer, blob: Buffer = b"", route: int = 0) -> list[Buffer]:
    """The buffers to write, in order and with nothing between them, for one message."""
    if len(meta) <= MAX_SECTION and len(blob) <= MAX_SECTION:
        return _one_frame(kind, route, meta, blob)
    meta, blob = memoryview(meta), memoryview(blob)
    buffers = []
    while len(meta) > MAX_SECTION or len(blob) > MAX_SECTION:
        buffers += _one_frame(Kind.PART, 0, meta[:MAX_SECTION], blob[:MAX_SECTION])
        meta, blob = meta[MAX_SECTION:], blob[MAX_SECTION:]
    return buffers + _one_frame(kind | _ENDS_PARTS, route, meta, blob)


def decompressed(frame: Frame) -> Frame:
    meta, blob = frame.meta[2:], frame.blob
    return Frame(
        Kind.BATCH,
        frame.route,
        zlib.decompress(meta) if frame.meta[0] else meta,
        bytearray(zlib.decompress(blob)) if frame.meta[1] else blob,
    )


def unwritten(buffers: list[Buffer], written: int) -> list[Buffer]:
    """What is left of `buffers` after a write of `written` bytes."""
    for index, buffer in enumerate(buffers):
        if written < len(buffer):
            return [memoryview(buffer)[written:], *buffers[index + 1 :]]
        written -= len(buffer)
    return []


class FrameReader:
    """Does no I/O: read into `space()`, then tell `advance` how many bytes came."""

    def __init__(self, *, greeted: bool, allocate: Callable[[int], Any] = bytearray) -> None:
        """`allocate` gives the memory for a blob that is too long to come in one read."""
        self.greeted = greeted
        self._allocate = allocate
        self.noise = b""
        self._scratch = memoryview(bytearray(_SMALL))
        self._unparsed = bytearray()
        self._fields: tuple[Any, ...] = ()
        self._body: list[memoryview] = []  # The blob and the rest, of a frame that is arriving.
        self._unfilled: list[Buffer] = []
        self._earlier_meta = bytearray()
        self._earlier_blob = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._body) or (self.greeted and bool(self._unparsed))

    def space(self) -> memoryview:
        return memoryview(self._unfilled[0]) if self._body else self._scratch

    def advance(self, count: int) -> list[Frame]:
        frames: list[Frame] = []
        if self._body:
            self._unfilled = unwritten(self._unfilled, count)
            if not self._unfilled:
                (blob, rest), self._body = self._body, []
                self._finish(blob, rest, frames)
            return frames
        data = self._unparsed
        data += self._scratch[:count]
        if not self.greeted and not self._skip_noise():
            return frames
        while len(data) >= _HEADER_SIZE:
            end = _HEADER_SIZE + self._read_header(data)
            body = memoryview(data[_HEADER_SIZE:end])
            blob, rest = body[: self._fields[4]], body[self._fields[4] :]
            if len(data) < end:
                self._await_rest(blob, rest)
            else:
                self._finish(blob, rest, frames)
            del data[:end]
        return frames

    def _await_rest(self, *arrived: memoryview) -> None:
        meta_size, blob_size = self._fields[3:5]
        self._body = [memoryview(self._allocate(blob_size)), memoryview(bytearray(meta_size + 1))]
        for whole, start in zip(self._body, arrived, strict=True):
            whole[: len(start)] = start
        self._unfilled = unwritten(list(self._body), sum(map(len, arrived)))

    def _skip_noise(self) -> bool:
        noise, greeting, rest = self._unparsed.partition(GREETING)
        self.noise = bytes(noise[-4096:])
        self.greeted = bool(greeting)
        self._unparsed[:] = rest if greeting else self.noise
        return self.greeted

    def _read_header(self, data: bytearray) -> int:
        self._fields = magic, _, _, meta_size, blob_size, _, check = _HEADER.unpack_from(data)
        if magic != _MAGIC or check != zlib.crc32(data[: _FIELDS.size]):
            raise BadFrame(f"a frame is garbled: it starts with {bytes(data[:40])!r}")
        if meta_size > MAX_SECTION or blob_size > MAX_SECTION:
            raise BadFrame(f"a frame is oversized: it claims {meta_size + blob_size} bytes")
        return int(meta_size + blob_size + 1)

    def _finish(self, blob: memoryview, rest: memoryview, frames: list[Frame]) -> None:
        _, kind, route, _, _, checksum, _ = self._fields
        meta = rest[:-1]
        if rest[-1] != 10 or checksum != _checksum(meta, blob):
            raise BadFrame("a frame is garbled: its checksum does not match")
        if kind != _PART and not kind & _ENDS_PARTS:
            frames.append(Frame(kind, route, meta, blob))
            return
        self._earlier_meta += meta
        self._earlier_blob += blob
        if kind != _PART:
            frames.append(Frame(kind ^ _ENDS_PARTS, route, self._earlier_meta, self._earlier_blob))
            self._earlier_meta, self._earlier_blob = bytearray(), bytearray()
