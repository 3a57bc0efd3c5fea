"""A byte stream that outlives its connections: no byte is lost, and none arrives twice.

    segment = mark, payload size, how many bytes this end has ever received, payload

Each connection starts with an empty segment from both ends, which says where to go on from. The
far side's last byte is its exit status, in a segment with a mark of its own.
"""

import struct
from collections import deque

from .frames import BadFrame, Buffer, unwritten

# A client's last bytes. Only they tell its death from its link's.
GOODBYE = b"<remotedev goodbye>"
# From the far side, in place of the greeting, if no worker is waiting there.
GONE = b"<remotedev gone>"

_HEADER = struct.Struct("<2sIQ")
_DATA, _END = b"\xf5d", b"\xf5e"
_CONFIRM_EVERY = 1 << 18


class Strainer:
    """Removes a mark that another process writes, whole, between any two bytes of a stream."""

    def __init__(self, mark: bytes) -> None:
        """No message ends with the mark's first byte, and the rest of the mark lacks it."""
        self._mark, self._held = mark, b""

    def strain(self, data: bytes) -> bytes:
        data = (self._held + data).replace(self._mark, b"")
        cut = data.rfind(self._mark[:1], -len(self._mark))
        may_begin = cut >= 0 and self._mark.startswith(data[cut:])
        data, self._held = (data[:cut], data[cut:]) if may_begin else (data, b"")
        return data


class _Status(bytes):
    """A stream's last byte."""


class Stream:
    """One end. It does no I/O: write `outgoing()` and tell `wrote`, and `feed` it what arrives."""

    def __init__(self) -> None:
        self.unconfirmed_bytes = 0
        self.status: int | None = None  # What the other end finished with.
        self._unconfirmed: deque[Buffer] = deque()
        self._confirmed = self._received = 0
        self._is_finished = False
        self.restart()

    def restart(self) -> None:
        """The connection is a new one."""
        self._unsent: deque[Buffer] | None = None  # Unknown until the other end has spoken.
        self._header = b""
        self._payload_left = 0
        self._is_last = False
        self._writing: list[Buffer] = [self._segment(_DATA, 0)]

    def _segment(self, mark: bytes, size: int) -> bytes:
        self._told = self._received
        return _HEADER.pack(mark, size, self._received)

    @property
    def has_ended(self) -> bool:
        return self.status is not None

    @property
    def is_backlogged(self) -> bool:
        return bool(self._writing or self._unsent)

    def send(self, data: Buffer) -> None:
        """`data` must not be changed afterwards."""
        self._unconfirmed.append(data)
        self.unconfirmed_bytes += len(data)
        if self._unsent is not None:
            self._unsent.append(data)

    def finish(self, status: int) -> None:
        if not self._is_finished:
            self._is_finished = True
            self.send(_Status([status]))

    def beat(self) -> None:
        """Have something to write, even if there is nothing to say."""
        self._writing = self._writing or [self._segment(_DATA, 0)]

    def outgoing(self) -> list[Buffer]:
        if self._writing or self._unsent is None:
            return self._writing
        if self._unsent:
            data = self._unsent.popleft()
            mark = _END if isinstance(data, _Status) else _DATA
            self._writing = [self._segment(mark, len(data)), data]
        elif self._received - self._told >= (1 if self.has_ended else _CONFIRM_EVERY):
            self.beat()
        return self._writing

    def wrote(self, count: int) -> None:
        self._writing = unwritten(self._writing, count)

    def feed(self, data: memoryview) -> list[memoryview]:
        """Returns the parts of `data` that are new bytes of the stream."""
        payloads = []
        while data:
            if self._payload_left:
                payload, data = data[: self._payload_left], data[self._payload_left :]
                self._payload_left -= len(payload)
                self._received += len(payload)
                if self._is_last:
                    self.status = payload[0]
                else:
                    payloads.append(payload)
            else:
                wanted = _HEADER.size - len(self._header)
                self._header, data = self._header + data[:wanted], data[wanted:]
                if len(self._header) == _HEADER.size:
                    self._read_header()
        return payloads

    def _read_header(self) -> None:
        header, self._header = self._header, b""
        mark, self._payload_left, confirmed = _HEADER.unpack(header)
        news = confirmed - self._confirmed
        if mark not in (_DATA, _END) or not 0 <= news <= self.unconfirmed_bytes:
            raise BadFrame(f"a segment is garbled: it starts with {header!r}")
        self._is_last = mark == _END
        self._confirmed = confirmed
        self.unconfirmed_bytes -= news
        while news:
            oldest = self._unconfirmed.popleft()
            if len(oldest) > news:
                self._unconfirmed.appendleft(memoryview(oldest)[news:])
            news -= min(news, len(oldest))
        if self._unsent is None:
            self._unsent = self._unconfirmed.copy()
