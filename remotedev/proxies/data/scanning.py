"""Lists and reads a local folder, for a push."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from typing import Any

from ...protocol.listings import FOLDER, Entry, Listing, Piece, cache_folder

PIECE_BYTES = 1 << 19
_TICK_NANOSECONDS = 2 * 10**9  # Of the coarsest file system's clock.
_USUAL_TICK_SECONDS = 0.02


class Changed(Exception):
    """A file changed while it was being read."""


def stamp_of(status: os.stat_result) -> str:
    """Unlike the size and time alone, it also changes when one file takes another's place."""
    facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def lasting_stamp(status: os.stat_result) -> str:
    """Empty for a file so new that another write could leave its stamp as it is."""
    return stamp_of(status) * (abs(time.time_ns() - status.st_ctime_ns) > _TICK_NANOSECONDS)


def let_settle(status: os.stat_result) -> None:
    """Wait until another write would change its stamp, by which a pass notices that write."""
    if 0 <= (age := time.time() - status.st_ctime) < _USUAL_TICK_SECONDS:
        time.sleep(_USUAL_TICK_SECONDS - age)


def scan(folder: str) -> Listing:
    """Links are followed. Broken ones, sockets and pipes are left out."""
    found: Listing = {}
    ours = os.path.realpath(cache_folder())  # A worker on this machine has the mirror there.
    waiting: list[tuple[str, tuple[Any, ...]]] = [("", ())]
    for prefix, above in waiting:
        path = os.path.join(folder, prefix)
        status = os.stat(path)
        if (identity := (status.st_dev, status.st_ino)) in above:
            raise ValueError(f"{path[:-1]} links to a folder that holds it. Remove that link.")
        for entry in list(os.scandir(path)):
            try:
                status = entry.stat()
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                found[prefix + entry.name] = Entry(status.st_size, stamp_of(status))
            elif stat.S_ISDIR(status.st_mode) and entry.path != ours:
                found[prefix + entry.name] = FOLDER
                waiting.append((f"{prefix}{entry.name}/", (*above, identity)))
    return found


def pieces(folder: str, name: str, begun: Entry | None) -> Iterator[Piece]:
    """`begun` is how much the worker has, and of which version."""
    with open(os.path.join(folder, name), "rb") as file:
        let_settle(status := os.fstat(file.fileno()))
        size, version, stamp = status.st_size, stamp_of(status), lasting_stamp(status)
        offset = file.seek(min(begun.size, size) if begun and begun.stamp == version else 0)
        while True:
            data = file.read(min(PIECE_BYTES, size - offset))
            is_last = offset + len(data) == size
            if stamp_of(os.fstat(file.fileno())) != version or not (data or is_last):
                raise Changed(name)
            yield name, version, offset, data, stamp if is_last else None
            if is_last:
                return
            offset += len(data)
