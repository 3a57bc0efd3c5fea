"""Runs a short program on a target, with no worker and no torch, and shows what it prints."""

import codecs
import contextlib
import sys
import time

from ..errors import ConnectError, RemoteError
from ..wire.frames import GREETING, unwritten
from . import bootstrap, diagnosis
from .base import Link


def run(link: Link, line: bytes, timeout: float) -> None:
    """`line` is for a Python that awaits its first. It greets, and ends when its input does."""
    errors, noise = bytearray(), bytearray()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    space, deadline = memoryview(bytearray(1 << 16)), time.monotonic() + timeout
    unsent, is_greeted = unwritten([link.restart_line or line], 0), False
    later = line if link.restart_line else b""
    link.start(errors.extend)
    try:
        with contextlib.suppress(EOFError):
            while is_greeted or time.monotonic() < deadline:
                if later and bootstrap.RESTARTED in noise:
                    unsent, later = [later], b""
                with contextlib.suppress(OSError):  # The reading finds out why.
                    unsent = unsent and unwritten(unsent, link.write(unsent))
                if link.wait_readable(0.005 if unsent else 0.1):
                    data = bytes(space[: link.read_into(space)])
                    if not is_greeted:
                        noise += data
                        _, greeting, data = bytes(noise).partition(GREETING)
                        is_greeted, from_login = bool(greeting), len(errors)
                    print(decoder.decode(data), end="", flush=True)
    finally:
        link.close(10.0 if is_greeted else 0.5)
    status, said = link.exit_status(), errors.decode(errors="replace")
    if not is_greeted:
        said = noise.replace(bootstrap.RESTARTED, b"").decode(errors="replace") + said
        cause = diagnosis.cause(said, None) or f"Python did not answer within {timeout:g} s."
        raise ConnectError(f"{link.description}: {cause}\n{diagnosis.shown(said)}".strip())
    if status:  # All of it, since the reason may have overtaken the greeting.
        raise RemoteError(said.strip() or f"the link closed with status {status}")
    sys.stderr.write(errors[from_login:].decode(errors="replace"))
