"""The client's half of the worker's cache of weights.

An entry may have been damaged or evicted, and the hub may fail, so a chunk's bytes stay here until
the worker has read them.
"""

import threading
from collections import ChainMap, deque
from collections.abc import Callable

from ..session.connection import Ticket
from ..session.session import Session
from ..wire.frames import Buffer
from ..wire.messages import LISTED_DIGITS, Echo, ListCache
from .hub_fetches import HubFetches
from .hub_files import Clue

_GROUP_BYTES = 64 << 20
_MOST_GROUPS = 4


class PendingChunks:
    def __init__(self, session: Session, folder: str) -> None:
        self._session, self._folder = session, folder
        self._hub = HubFetches(session)
        self._known: set[str] | None = None
        self._open: dict[str, Buffer] = {}
        self._open_bytes = 0
        self._closed: deque[tuple[Ticket, dict[str, Buffer]]] = deque()
        self._lock = threading.RLock()

    def offer(self, key: str, data: Buffer, clue: Clue, use: Callable[[], None]) -> bool:
        """If the worker has or can fetch these bytes, `use` queues the command that reads them."""
        with self._lock:
            if self._known is None:
                listed = self._session.ask(ListCache(self._folder)).hex()
                starts = range(0, len(listed), LISTED_DIGITS)
                self._known = {listed[start : start + LISTED_DIGITS] for start in starts}
            if key[:LISTED_DIGITS] not in self._known and not self._hub.start(key, data, clue):
                return False
            self._open[key] = data
            self._open_bytes += len(data)
            use()
            if self._open_bytes >= _GROUP_BYTES:
                self.close_group()
            while len(self._closed) > _MOST_GROUPS:
                self._session.wait(self._closed[0][0])
                self._closed.popleft()
            return True

    def note_kept(self, key: str) -> None:
        if self._known is not None:
            self._known.add(key[:LISTED_DIGITS])

    def close_group(self) -> None:
        with self._lock:
            if group := self._open:
                ticket = self._session.request(Echo(b""))
                ticket.on_arrival = group.clear
                self._closed.append((ticket, group))
                self._open, self._open_bytes = {}, 0
            while self._closed and self._closed[0][0].arrived:
                self._closed.popleft()

    def find(self, key: str) -> Buffer:
        """On the thread that reads the link, which must not wait for the lock."""
        self._hub.note_missing(key)
        groups = self._open, *(group for _, group in self._closed.copy())
        return ChainMap(*groups)[key]
