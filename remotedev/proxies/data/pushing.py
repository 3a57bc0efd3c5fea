"""Brings a worker's mirror of a folder up to date.

It travels on the session's own link, since rsync cannot use a launcher or an RPC peer.
"""

import contextlib
import hashlib
import json
import os
import socket
import uuid
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from ...errors import RemoteError
from ...protocol import listings
from ...protocol.listings import FOLDER, Entry, Listing
from ...session.connection import Ticket
from ...session.session import Session
from ...transfer import progress
from . import asking, scanning
from .scanning import PIECE_BYTES

_FILES_PER_BUCKET = 32
_FILES_PER_CALL = 1000
_CALLS_AHEAD = 8
_ATTEMPTS = 3


def _client_name() -> str:
    """Two laptops may share an account and a path. A Mac's host name changes with the network."""
    path = listings.cache_folder() / "client-name"
    with contextlib.suppress(OSError):
        if not path.is_symlink():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.symlink_to(uuid.uuid4().hex)  # Unlike a file, a link is never seen half written.
    return os.readlink(path) if path.is_symlink() else socket.gethostname()


class Mirror:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.there = ""
        self.listing: Listing = {}
        self.version = 0  # It differs whenever the files do.
        self._key = hashlib.sha256(os.fsencode(f"{_client_name()}\0{folder}")).hexdigest()[:16]
        self._pushed: list[int] | None = None  # The digests of what the worker is known to have.

    def push(self, session: Session, *, trusts_worker: bool = False) -> None:
        """With `trusts_worker`, it is not asked unless the folder has changed since the last."""
        for _ in range(_ATTEMPTS):
            listing = scanning.scan(self.folder)
            digests = listings.bucket_digests(listing, 1 + len(listing) // _FILES_PER_BUCKET)
            if trusts_worker and digests == self._pushed:
                return
            self._pushed, push = None, _Push(session, self._key, self.folder, listing)
            try:
                self.there = push.run(digests)
            except scanning.Changed as error:
                name = error.args[0]
            else:
                self.version, self.listing = hash(tuple(digests)), listing
                self._pushed = digests if push.has_lasting_stamps else None
                return
        raise RemoteError(
            f"{os.path.join(self.folder, name)} kept changing while it was pushed. Wait for "
            "whatever writes or pushes it, or move it out of the folder."
        )


class _Push:
    def __init__(self, session: Session, key: str, folder: str, listing: Listing) -> None:
        self._session, self._key, self._folder, self._listing = session, key, folder, listing
        self.has_lasting_stamps = True

    def run(self, digests: list[int]) -> str:
        there, buckets, packed = self._ask("compare", digests)
        if not buckets:
            return str(there)
        held = {name: Entry(*each) for name, each in json.loads(zlib.decompress(packed)).items()}
        differing, ours = set(buckets), self._listing
        gone = [n for n in held if n not in ours or (ours[n] == FOLDER) != (held[n] == FOLDER)]
        stale = [
            name
            for name, entry in ours.items()
            if listings.bucket_of(name, len(digests)) in differing and held.get(name) != entry
        ]
        folders, files = ([n for n in stale if (ours[n] == FOLDER) == k] for k in (True, False))
        alike = {name for name in files if name in held and held[name].size == ours[name].size}
        names = [name for name in files if name not in alike] + self._compare_contents(alike)

        total = sum(ours[name].size for name in names)
        replaced = [max(held[name].size, 0) for name in names if name in held]
        growth = total - sum(replaced) + max(replaced, default=0), len(names) - len(replaced)
        large = {name: ours[name].stamp for name in names if ours[name].size > PIECE_BYTES}
        sizes = self._ask("prepare", gone, folders, large, growth)
        begun = {name: Entry(size, large[name]) for name, size in sizes.items()}
        progress.transfer(lambda: total - sum(sizes.values()), partial(self._send, names, begun))
        return str(there)

    def _ask(self, function: str, *args: Any) -> Any:
        return next(self._ask_each(function, [args]))[1]

    def _ask_each(self, function: str, calls: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Each call's arguments and result. Several are under way at once, to fill the link."""
        session, name = self._session, f"mirrors:{function}"
        due: deque[tuple[Any, Ticket]] = deque()

        def oldest() -> tuple[Any, Any]:
            args, ticket = due.popleft()
            return args, asking.finish(session, ticket)

        for args in calls:
            due.append((args, asking.start(session, name, self._key, self._folder, *args)))
            if len(due) >= _CALLS_AHEAD:
                yield oldest()
        while due:
            yield oldest()

    def _compare_contents(self, names: set[str]) -> list[str]:
        """The names of those that differ. A file that was only touched is not sent again."""

        def described(name: str) -> tuple[tuple[str, str, str], int]:
            path = os.path.join(self._folder, name)
            stamp = scanning.lasting_stamp(status := os.stat(path))
            scanning.let_settle(status)
            self.has_lasting_stamps &= bool(stamp)
            progress.advance(status.st_size)
            return (name, listings.content_digest(path), stamp), status.st_size // 64

        def differing() -> list[str]:
            replies = self._ask_each("recognize", _grouped(map(described, sorted(names))))
            # Only our own names, so that a worker cannot ask for other files.
            return [name for _, found in replies for name in found if name in names]

        return progress.transfer(lambda: sum(self._listing[n].size for n in names), differing)

    def _send(self, names: list[str], begun: Listing) -> None:
        pieces = (p for n in names for p in scanning.pieces(self._folder, n, begun.get(n)))
        for [sent], broken in self._ask_each("write", _grouped((p, len(p[3])) for p in pieces)):
            if broken:
                raise scanning.Changed(broken)
            self.has_lasting_stamps &= all(stamp != "" for *_, stamp in sent)
            progress.advance(sum(len(data) for *_, data, _ in sent))


def _grouped(weighed: Iterable[tuple[Any, int]]) -> Iterator[tuple[list[Any]]]:
    """The arguments of calls that each take about one piece's weight of items."""
    group, total = [], 0
    for item, weight in weighed:
        group.append(item)
        total += weight
        if total >= PIECE_BYTES or len(group) >= _FILES_PER_CALL:
            yield (group,)
            group, total = [], 0
    if group:
        yield (group,)
