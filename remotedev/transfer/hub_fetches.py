"""Has a worker fetch a chunk from the Hugging Face Hub, in place of an upload."""

import os
import time
from urllib.parse import urlsplit

from ..session.session import Session
from ..wire.frames import Buffer
from ..wire.messages import FetchChunk, FindHubFile
from . import hub_files
from .hub_files import Clue, HubFile

_RETRY_SECONDS = 60.0  # A large model should not cross the link for one bad moment.


def _endpoint() -> str:
    """Without the password that it may hold."""
    parts = urlsplit(os.environ.get("HF_ENDPOINT") or "https://huggingface.co")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class HubFetches:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._numbers: dict[HubFile, int] = {}
        self._found: set[HubFile] = set()
        self._failed_at: dict[HubFile, float] = {}
        self._files: dict[str, HubFile] = {}  # By the key of each chunk that was started.

    def start(self, key: str, data: Buffer, clue: Clue) -> bool:
        """Whether the worker is now fetching exactly these bytes."""
        spans, size = hub_files.candidates(clue), clue.dtype.itemsize
        if spans and data[size:] == data[:-size]:  # Zeros or ones are no sign of where it is from.
            return False
        for span in spans:
            file = span.file
            if self._may_try(file) and span.read(clue.dtype) == data and self._is_found(file):
                self._files[key] = file
                place = self._numbers[file], span.offset, span.nbytes
                self._session.notify(FetchChunk(key, *place, str(span.stored), str(clue.dtype)))
                return True
        return False

    def _may_try(self, file: HubFile) -> bool:
        return time.monotonic() > self._failed_at.get(file, -_RETRY_SECONDS) + _RETRY_SECONDS

    def _is_found(self, file: HubFile) -> bool:
        if file not in self._found:
            number = self._numbers.setdefault(file, len(self._numbers))
            request = FindHubFile(number, _endpoint(), file.repo, file.commit, file.name)
            if self._session.ask(request):
                self._found.add(file)
            else:
                self._failed_at[file] = time.monotonic()
        return file in self._found

    def note_missing(self, key: str) -> None:
        """The worker asks for each such chunk in turn, which is slower than a plain upload."""
        if file := self._files.get(key):
            self._found.discard(file)
            self._failed_at[file] = time.monotonic()
