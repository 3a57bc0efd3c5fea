"""Keeps uploaded weights on disk, by their hashes. Any fault of the disk only costs an upload.

An entry's time of modification is its rank, and the lowest is evicted first. A later worker's
entries rank higher, and each worker's rank lower the later it used them. A rerun needs them in the
same order, so a model that is larger than the cache keeps its first part there.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ...protocol.listings import cache_folder
from ...protocol.tensors import to_bytes
from ...wire.frames import Buffer
from ...wire.messages import LISTED_DIGITS, FetchChunk, ListCache
from .hub import Hub
from .uploads import upload

_DEFAULT_MB = 20_000
_SPARED_BYTES = 1 << 30  # Of the disk, for everything else.
_OURS = re.compile(r"[0-9a-f]{64}(\.\d+\.part)?")  # Nothing else in the folder is ever touched.


class DiskCache:
    def __init__(self, ask_client: Callable[[str], Buffer], hub: Hub) -> None:
        self._ask_client, self._hub = ask_client, hub
        self._size = 0
        self._is_full = False  # Of entries that outrank any new one.
        self._next_rank = itertools.count(time.time_ns(), -1000).__next__
        self._ranks: dict[str, int] = {}

    def open(self, request: ListCache) -> bytes:
        self._folder = Path(os.path.expanduser(request.folder or cache_folder() / "weights"))
        limit = os.environ.get("REMOTEDEV_CACHE_MB") or str(_DEFAULT_MB)
        if not limit.isdecimal():
            raise ValueError(f"REMOTEDEV_CACHE_MB is a whole number of megabytes, not {limit!r}")
        self._limit = int(limit) * 10**6
        return bytes.fromhex("".join(name[:LISTED_DIGITS] for name in self._evict(self._limit)))

    def _evict(self, limit: int, below: float = float("inf")) -> list[str]:
        """Drop the lowest entries, but only those below a rank. Returns those that remain."""
        entries = []
        with contextlib.suppress(OSError):
            for entry in os.scandir(self._folder):
                with contextlib.suppress(OSError):  # Another worker may be evicting too.
                    if _OURS.fullmatch(entry.name):
                        # A file system may round the time.
                        rank = self._ranks.get(entry.name) or entry.stat().st_mtime_ns
                        entries.append((rank, entry.stat().st_size, entry.name))
        entries.sort(reverse=True)
        self._size = sum(size for _, size, _ in entries)
        while self._size > limit and entries[-1][0] < below:
            _, size, name = entries.pop()
            self._size -= size
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
        return [name for _, _, name in entries if "." not in name]

    def _note_use(self, key: str) -> None:
        rank = self._ranks.setdefault(key, self._next_rank())
        os.utime(self._folder / key, ns=(rank, rank))

    def upload_and_keep(
        self, target: torch.Tensor, dtype: torch.dtype, key: str, data: Buffer
    ) -> None:
        upload(target, dtype, data)
        self._keep(key, data)

    def keep_on_disk(self, source: torch.Tensor, dtype: torch.dtype, key: str) -> None:
        if hashlib.sha256(data := to_bytes(source, dtype)).hexdigest() == key:
            self._keep(key, data)

    def _has_room(self, nbytes: int) -> bool:
        if self._size + nbytes > self._limit >= nbytes and not self._is_full:
            self._evict(max(0, self._limit * 9 // 10 - nbytes), below=self._next_rank())
            self._is_full = self._size + nbytes > self._limit
        free = shutil.disk_usage(self._folder).free - _SPARED_BYTES
        return nbytes <= min(self._limit - self._size, free)

    def _keep(self, key: str, data: Buffer) -> None:
        draft = self._folder / f"{key}.{os.getpid()}.part"
        try:
            if not self._folder.exists():
                self._size, self._is_full = 0, False
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._has_room(len(data)):
                with open(
                    draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
                ) as file:
                    file.write(data)
                draft.replace(self._folder / key)
                self._size += len(data)
                self._note_use(key)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def fetch_ahead(self, chunk: FetchChunk) -> None:
        if not os.path.exists(self._folder / chunk.key):
            self._hub.start(chunk)

    def upload_from_disk(self, target: torch.Tensor, dtype: torch.dtype, key: str) -> None:
        if fetched := self._hub.take(key):
            return self.upload_and_keep(target, dtype, key, fetched)
        data = bytearray(target.numel() * dtype.itemsize)
        with contextlib.suppress(OSError), open(self._folder / key, "rb") as file:
            file.readinto(data)
            self._note_use(key)
        if hashlib.sha256(data).hexdigest() == key:
            upload(target, dtype, data)
        else:
            self._is_full = False  # The folder may have been cleared.
            self.upload_and_keep(target, dtype, key, self._ask_client(key))
