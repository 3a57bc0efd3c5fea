"""The link's outgoing half, which the worker and its supervisor share."""

import os
import select

from ...pipes import is_ready
from ...wire.frames import Buffer, Kind, encode, unwritten
from ...wire.messages import Event


class Output:
    """A token in a pipe lets one thread of one process write."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._take, self._give = os.pipe()
        os.write(self._give, b".")

    def write(self, buffers: list[Buffer]) -> None:
        token = os.read(self._take, 1)
        try:
            while buffers:
                try:
                    buffers = unwritten(buffers, os.writev(self.descriptor, buffers[:512]))
                except BlockingIOError:
                    is_ready(self.descriptor, select.POLLOUT, None)
        finally:
            os.write(self._give, token)

    def announce(self, event: Event) -> None:
        self.write(encode(Kind.EVENT, event.as_json()))
