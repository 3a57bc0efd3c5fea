"""The worker's half of `dev.push`.

A file gets its name only when it is whole. A journal holds the client's stamp for each, which
counts only while the file here is as it was written. So any step may be cut short, and two pushes
may overlap.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ...protocol import listings
from ...protocol.listings import FOLDER, Entry, Listing, Piece
from . import storage

_SPARED_BYTES = 100 << 20
_REMEDY = (
    "Make room, perhaps with `remotedev cache TARGET --clear`, or set XDG_CACHE_HOME in the "
    "worker's env to a folder on a larger disk."
)


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


class _Mirror:
    def __init__(self, home: Path, name: str, journal: IO[str]) -> None:
        self.home, self.journal = home, journal
        self.root, self.parts = os.path.join(home, "files", name), home / "parts"

    def path(self, name: str) -> str:
        if {"", ".", ".."} & set(name.split("/")):
            raise ValueError(f"{name!r} is not the name of a file inside a mirror")
        return os.path.join(self.root, name)

    def part(self, name: str, version: str) -> Path:
        return self.parts / hashlib.sha256(os.fsencode(f"{name}\0{version}")).hexdigest()[:32]

    def record(self, name: str, stamp: str, status: os.stat_result) -> None:
        self.journal.write("\n" + json.dumps([name, stamp, _identity(status)]))

    def listing(self) -> Listing:
        """It also drops the journal's outdated lines, once they are most of it."""
        recorded: dict[str, Any] = {}
        self.journal.seek(0)
        lines = self.journal.readlines()
        for line in lines:
            with contextlib.suppress(ValueError):  # It was cut short.
                name, stamp, identity = json.loads(line)
                recorded[name] = stamp, identity
        if is_compacting := len(lines) > 2 * len(recorded) + 1:
            self.journal.truncate(0)
        found, prefixes = {}, [""]
        for prefix in prefixes:
            for entry in list(os.scandir(os.path.join(self.root, prefix))):
                name, status = prefix + entry.name, entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    found[name] = FOLDER
                    prefixes.append(f"{name}/")
                elif not stat.S_ISREG(status.st_mode):  # A link could lead a write outside.
                    os.unlink(entry.path)
                else:
                    stamp, identity = recorded.get(name, ("", None))
                    found[name] = Entry(status.st_size, stamp * (identity == _identity(status)))
                    if is_compacting:
                        self.record(name, found[name].stamp, status)
        return found


@contextlib.contextmanager
def _opened(key: str, source: str) -> Iterator[_Mirror]:
    """The lock never outlasts a call, since a worker may outlive its client by a long time."""
    try:
        home = storage.claim(storage.MIRRORS, key)
        with open(home / "journal", "a+", errors="replace") as journal:
            storage.lock(journal, fcntl.LOCK_EX)
            yield _Mirror(home, os.path.basename(source), journal)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        problem = f"{listings.cache_folder()} on the worker has no room for {source}"
        raise OSError(error.errno, f"{problem}: {error.strerror}. {_REMEDY}") from None


def compare(key: str, source: str, digests: list[int]) -> tuple[str, list[int], bytes]:
    """The mirror's path, the buckets that differ, and what it has in those."""
    with _opened(key, source) as mirror:
        (mirror.home / storage.SOURCE).write_bytes(os.fsencode(source))
        os.makedirs(mirror.root, exist_ok=True)
        listing, count = mirror.listing(), len(digests)
    differing = {
        i for i, d in enumerate(listings.bucket_digests(listing, count)) if d != digests[i]
    }
    held = {n: e for n, e in listing.items() if listings.bucket_of(n, count) in differing}
    return mirror.root, list(differing), zlib.compress(json.dumps(held).encode())


def recognize(key: str, source: str, files: list[tuple[str, str, str]]) -> list[str]:
    """Give new stamps to the files that have these digests. Returns the names of the others."""
    differing = []
    with _opened(key, source) as mirror:
        for name, digest, stamp in files:
            path = mirror.path(name)
            if os.path.isfile(path) and listings.content_digest(path) == digest:
                mirror.record(name, stamp, os.stat(path))
            else:
                differing.append(name)
    return differing


def prepare(
    key: str,
    source: str,
    gone: list[str],
    folders: list[str],
    large: dict[str, str],
    growth: tuple[int, int],
) -> dict[str, int]:
    """Make room for `growth`, in bytes and files. Returns how much of each large file is here."""
    with _opened(key, source) as mirror:
        for name in gone:
            storage.remove(Path(mirror.path(name)))
        mirror.parts.mkdir(exist_ok=True)
        wanted = {mirror.part(name, version): name for name, version in large.items()}
        begun = {}
        for part in list(mirror.parts.iterdir()):
            if part in wanted:
                begun[wanted[part]] = part.stat().st_size
            else:
                part.unlink()
        needed = growth[0] + growth[1] * 2048 - sum(begun.values())  # Half a block for each file.
        free = shutil.disk_usage(mirror.home).free
        if needed > max(0, free - _SPARED_BYTES):
            sizes = f"it needs {needed / 1e9:,.2f} GB more, and {free / 1e9:,.2f} GB is free"
            raise OSError(errno.ENOSPC, sizes)
        for name in folders:
            os.makedirs(mirror.path(name), exist_ok=True)
    return begun


def write(key: str, source: str, pieces: list[Piece]) -> str | None:
    """Returns the name of a file whose start another push has taken away, if there is one."""
    with _opened(key, source) as mirror:
        for name, version, offset, data, stamp in pieces:
            part, path = mirror.part(name, version), mirror.path(name)
            with open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                if file.seek(0, os.SEEK_END) < offset:
                    return name
                file.seek(offset)
                file.write(data)
            if stamp is not None:
                os.replace(part, path)
                mirror.record(name, stamp, os.stat(path))
    return None


def find(there: str) -> str:
    """A copy that the user made."""
    if not os.path.isdir(path := os.path.abspath(os.path.expanduser(there))):
        raise FileNotFoundError(
            f"the worker has no folder {path}. Name the copy that is there, or leave out "
            f"'={there}' to have the folder pushed."
        )
    return path


def view(copies: dict[str, str], links: dict[str, str], working: str) -> str:
    """A folder that stands for the client's root, in which each of its folders leads to the copy.

    `links` are the client's own links into those folders.
    """
    name = hashlib.sha256(json.dumps(sorted(copies.items())).encode()).hexdigest()[:16]
    root = str(storage.claim(storage.VIEWS, name) / "root")
    for here, there in (copies | {start: root + end for start, end in links.items()}).items():
        os.makedirs(os.path.dirname(root + here), exist_ok=True)
        os.symlink(there, draft := f"{root}.{os.getpid()}")
        os.replace(draft, root + here)
    if not any(Path(working).is_relative_to(here) for here in copies):
        os.makedirs(root + working, exist_ok=True)
    return root
