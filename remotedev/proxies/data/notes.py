"""Checks that what loading found on the worker is what it would have found here."""

import os
import stat
from collections.abc import Iterable

from ...protocol.listings import FOLDER, Entry, Listing
from ...protocol.loaders import Note, digest_of, is_within
from .packing import CannotMove
from .scanning import stamp_of


class Checker:
    def __init__(self, copies: dict[str, str], listings: dict[str, Listing]) -> None:
        """A copy with no listing is the user's own, which is never compared."""
        self._copies, self._listings = copies, listings

    def check(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if reason := self._fault(*note):
                raise CannotMove(reason)

    def _fault(self, kind: str, subject: str, value: int) -> str | None:
        match kind:
            case "file" | "folder":
                return self._file_fault(kind, subject, value)
            case "no link" if os.path.islink(subject):
                return f"it asks where the link {subject!r} leads"
            case "variable" if digest_of([os.environ.get(subject)]) != value:
                return f"its code reads ${subject}. Read that when the data set is made"
            case "hash" if hash(subject) != value:
                return "it calls hash() on a string, which differs in each process. Use zlib.crc32"
            case "refused":
                return subject
        return None

    def _file_fault(self, kind: str, path: str, value: int) -> str | None:
        folder = next((each for each in self._copies if is_within(path, each)), None)
        if folder is None:
            return _OUTSIDE.format(path) if os.path.exists(path) else None
        if folder not in self._listings:
            return None
        pushed = FOLDER if path == folder else self._listings[folder].get(path[len(folder) + 1 :])
        is_same = _entry(path) == pushed
        if is_same and kind == "folder":
            is_same = pushed == FOLDER and digest_of(os.listdir(path)) == value
        return None if is_same else f"{path!r} changed during a pass"


_OUTSIDE = (
    "it looks for {!r}, which has no copy on the worker. Give that folder to --data or dev.push too"
)


def _entry(path: str) -> Entry | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return FOLDER if stat.S_ISDIR(status.st_mode) else Entry(status.st_size, stamp_of(status))
