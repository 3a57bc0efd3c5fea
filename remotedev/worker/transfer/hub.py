"""Fetches chunks of weights from the Hugging Face Hub. Any fault only costs an upload.

It asks for byte ranges with no credentials, and trusts nothing but the client's hashes.
"""

import contextlib
import hashlib
import os
import threading
import time
from collections import deque
from concurrent import futures
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import quote

from ...protocol import hub
from ...protocol.tensors import DTYPES
from ...wire.frames import Buffer
from ...wire.messages import FetchChunk, FindHubFile
from .byte_ranges import RangeReader

_CONNECTIONS = 16
_TRIES = 3
_SILENT_SECONDS = 4.0  # After which a connection is given up, and another is tried.
_FIND_SECONDS, _CHUNK_SECONDS = 5.0, 10.0  # The longest that the worker's commands wait.
_FIRST_REST_SECONDS = 60.0
_FAULTS = OSError, HTTPException, ValueError
_reader = RangeReader()


def _verified(chunk: FetchChunk, stored: Buffer) -> Buffer | None:
    data = hub.converted(stored, DTYPES[chunk.stored], DTYPES[chunk.dtype])
    return data if hashlib.sha256(data).hexdigest() == chunk.key else None


def _is_offline() -> bool:
    switches = (os.environ.get(name, "") for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    return any(value.upper() in ("1", "ON", "YES", "TRUE") for value in switches)


class _File:
    def __init__(self, request: FindHubFile) -> None:
        repo, commit, name = request.repo, request.commit, request.name
        snapshots = hub.cache_folder() / f"models--{repo.replace('/', '--')}" / "snapshots"
        endpoint = (os.environ.get("HF_ENDPOINT") or request.endpoint).rstrip("/")
        self.path = snapshots / commit / name
        self.is_here = os.access(self.path, os.R_OK)
        self.url = self._redirected = endpoint + quote(f"/{repo}/resolve/{commit}/{name}")

    def download(self, offset: int, nbytes: int) -> bytearray:
        # The hub limits the rate of its redirects, so we keep the address until it stops working.
        try:
            data, self._redirected = _reader.read(self._redirected, offset, nbytes, _SILENT_SECONDS)
        except Exception:
            self._redirected = self.url
            raise
        return data


class Hub:
    def __init__(self) -> None:
        self._files: dict[int, _File] = {}
        self._due: deque[tuple[FetchChunk, futures.Future[Buffer | None] | None]] = deque()
        self._lock = threading.Lock()  # Notices are read on any thread.
        self._pool = futures.ThreadPoolExecutor(_CONNECTIONS, "remotedev-hub")
        self._rest_until, self._rest_seconds = 0.0, _FIRST_REST_SECONDS

    def _is_resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def _rest(self) -> None:
        """The hub is out of reach. Finding that out again should take ever less of the time."""
        if (now := time.monotonic()) >= self._rest_until:
            self._rest_until, self._rest_seconds = now + self._rest_seconds, 2 * self._rest_seconds

    def find(self, request: FindHubFile) -> bool:
        file = self._files[request.number] = _File(request)
        if file.is_here:
            return True
        if not (_is_offline() or self._is_resting()):
            try:
                # A thread, since no timeout covers the look-up of a host's name.
                self._pool.submit(file.download, 0, 1).result(_FIND_SECONDS)
                return True
            except HTTPError:  # A refusal is quick, and is about this file alone.
                pass
            except (*_FAULTS, futures.TimeoutError):
                self._rest()
        return False

    def start(self, chunk: FetchChunk) -> None:
        file, due = self._files[chunk.file], None
        if not file.is_here:
            due = self._pool.submit(self._fetch, file, chunk)
        with self._lock:
            self._due.append((chunk, due))

    def _fetch(self, file: _File, chunk: FetchChunk) -> Buffer | None:
        for _ in range(_TRIES):
            if not self._is_resting():
                with contextlib.suppress(*_FAULTS):
                    return _verified(chunk, file.download(chunk.offset, chunk.nbytes))
        return None

    def take(self, key: str) -> Buffer | None:
        """The chunk, if it was started and has arrived intact."""
        with self._lock:
            if all(chunk.key != key for chunk, _ in self._due):
                return None
            # Chunks are used in order, so those before it belong to uploads that were skipped.
            while self._due[0][0].key != key:
                self._due.popleft()
            chunk, due = self._due.popleft()
        try:
            if due:
                return due.result(0 if self._is_resting() else _CHUNK_SECONDS)
            path = self._files[chunk.file].path
            return _verified(chunk, hub.read_range(path, chunk.offset, chunk.nbytes))
        except futures.TimeoutError:
            self._rest()
        except OSError:
            pass
        return None
