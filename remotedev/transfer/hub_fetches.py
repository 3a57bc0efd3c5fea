"""Has a worker fetch a chunk from the Hugging Face Hub, in place of an upload."""

import os
import time
from urllib.parse import urlsplit

from ..session.session import Session
from ..wire.frames import Buffer
from ..wire.messages import FetchChunk, FindHubFile
from . import hub_files
from .hub_files import Clue, HubFile, Span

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
        self._spans: dict[str, Span] = {}  # By the key of each chunk that was started.

    def start(self, key: str, data: Buffer, clue: Clue) -> bool:
        """Whether the worker is now fetching exactly these bytes."""
        span = self._spans.get(key)
        if not (span and span.file in self._found) and not (span := self._search(data, clue)):
            return False
        self._spans[key] = span
        place = self._numbers[span.file], span.offset, span.nbytes
        self._session.notify(FetchChunk(key, *place, str(span.stored), str(clue.dtype)))
        return True

    def _search(self, data: Buffer, clue: Clue) -> Span | None:
        spans, size = hub_files.candidates(clue), clue.dtype.itemsize
        if spans and data[size:] == data[:-size]:  # Zeros or ones are no sign of where it is from.
            return None
        for span in spans:
            is_same = self._may_try(span.file) and span.read(clue.dtype) == data
            if is_same and self._is_found(span.file):
                return span
        return None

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
        if span := self._spans.get(key):
            self._found.discard(span.file)
            self._failed_at[span.file] = time.monotonic()
