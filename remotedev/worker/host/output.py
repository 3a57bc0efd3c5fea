"""The link's outgoing half, which the worker and its supervisor share."""

import os
import select
from typing import NamedTuple

from ...pipes import is_ready
from ...wire.frames import Buffer, Kind, encode, unwritten
from ...wire.messages import Event


class Output(NamedTuple):
    """A token in a pipe lets one thread of one process write."""

    descriptor: int
    take: int
    give: int

    @classmethod
    def on(cls, descriptor: int) -> "Output":
        take, give = os.pipe()
        os.write(give, b".")
        return cls(descriptor, take, give)

    def write(self, buffers: list[Buffer]) -> None:
        token = os.read(self.take, 1)
        try:
            while buffers:
                try:
                    buffers = unwritten(buffers, os.writev(self.descriptor, buffers[:512]))
                except BlockingIOError:
                    is_ready(self.descriptor, select.POLLOUT, None)
        finally:
            os.write(self.give, token)

    def announce(self, event: Event) -> None:
        self.write(encode(Kind.EVENT, event.as_json()))
