"""The local folders that have a copy on each worker's machine."""

import os
import threading
import weakref
from collections.abc import Iterable

from ...protocol.listings import Listing
from ...protocol.loaders import is_within
from ...session.session import Session
from . import asking
from .pushing import Mirror


class Folders:
    """Those of one worker, by their real paths. None is inside another."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.proxy(session)
        self._mirrors: dict[str, Mirror] = {}
        self._views: dict[object, str] = {}
        self._lock = threading.RLock()
        self.copies: dict[str, str] = {}

    def push(self, folder: "str | os.PathLike[str]") -> str:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"push takes the path of a local folder, not {folder!r:.80}")
        path = os.path.realpath(given := os.path.expanduser(folder))
        if not (given and os.path.isdir(path)) or path == os.sep:
            kind = NotADirectoryError if os.path.exists(given) else FileNotFoundError
            raise kind(f"cannot push {given!r}. Name the folder here that holds the data.")
        with self._lock:
            outer = next((each for each in self._mirrors if is_within(path, each)), path)
            mirror = self._mirrors.get(outer) or Mirror(outer)
            mirror.push(self._session)
            self._add(outer, mirror.there)
            self._mirrors[outer] = mirror
        return mirror.there + path[len(outer) :]

    def adopt(self, folder: str, there: str) -> None:
        """Take a folder that is on the worker's machine as the copy."""
        with self._lock:
            self._add(folder, asking.ask(self._session, "mirrors:find", there))

    def _add(self, folder: str, there: str) -> None:
        for other in [o for o in self.copies if is_within(o, folder) or is_within(folder, o)]:
            del self.copies[other]
            self._mirrors.pop(other, None)
        self.copies[folder] = there

    def refresh(self, folders: Iterable[str]) -> set[int]:
        """The program may have written to them, as `Dataset.map` does. Returns their versions."""
        with self._lock:
            mirrors = list(filter(None, map(self._mirrors.get, folders)))
            for mirror in mirrors:
                mirror.push(self._session, trusts_worker=True)
            return {mirror.version for mirror in mirrors}

    def listings(self) -> dict[str, Listing]:
        """What each mirror holds now."""
        return {folder: mirror.listing for folder, mirror in self._mirrors.items()}

    def view(self, links: dict[str, str]) -> str:
        """The folder there under which our own absolute paths lead to the copies."""
        key = (working := os.getcwd()), *self.copies.items(), *links.items()
        if key not in self._views:
            self._views[key] = asking.ask(
                self._session, "mirrors:view", self.copies, links, working
            )
        return self._views[key]


_folders: weakref.WeakKeyDictionary[Session, Folders] = weakref.WeakKeyDictionary()


def folders_of(session: Session) -> Folders:
    return _folders.get(session) or _folders.setdefault(session, Folders(session))
