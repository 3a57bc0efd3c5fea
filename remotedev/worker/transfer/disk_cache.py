"""Keeps uploaded weights on disk, by their hashes. Any fault of the disk only costs an upload."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from ...protocol.tensors import to_bytes
from ...wire.frames import Buffer
from ...wire.messages import LISTED_DIGITS, ListCache
from .uploads import upload

_DEFAULT_MB = 20_000
_SPARED_BYTES = 1 << 30  # Of the disk, for everything else.
_OURS = re.compile(r"[0-9a-f]{64}(\.\d+\.part)?")  # Nothing else in the folder is ever touched.


class DiskCache:
    def __init__(self, ask_client: Callable[[str], Buffer]) -> None:
        self._ask_client = ask_client
        self._size = 0

    def open(self, request: ListCache) -> bytes:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self._folder = Path(os.path.expanduser(request.folder or f"{home}/remotedev/weights"))
        limit = os.environ.get("REMOTEDEV_CACHE_MB") or str(_DEFAULT_MB)
        if not limit.isdecimal():
            raise ValueError(f"REMOTEDEV_CACHE_MB is a whole number of megabytes, not {limit!r}")
        self._limit = int(limit) * 10**6
        return bytes.fromhex("".join(name[:LISTED_DIGITS] for name in self._evict(self._limit)))

    def _evict(self, limit: int) -> list[str]:
        """Drop the entries that were used longest ago. Returns those that remain."""
        entries = []
        with contextlib.suppress(OSError):
            for entry in os.scandir(self._folder):
                with contextlib.suppress(OSError):  # Another worker may be evicting too.
                    if _OURS.fullmatch(entry.name):
                        entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        entries.sort(reverse=True)
        self._size = sum(size for _, size, _ in entries)
        while self._size > limit:
            _, size, name = entries.pop()
            self._size -= size
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
        return [name for _, _, name in entries if "." not in name]

    def upload_and_keep(
        self, target: torch.Tensor, dtype: torch.dtype, key: str, data: Buffer
    ) -> None:
        upload(target, dtype, data)
        self._keep(key, data)

    def keep_on_disk(self, source: torch.Tensor, dtype: torch.dtype, key: str) -> None:
        if hashlib.sha256(data := to_bytes(source, dtype)).hexdigest() == key:
            self._keep(key, data)

    def _keep(self, key: str, data: Buffer) -> None:
        if self._size + len(data) > self._limit:
            self._evict(max(0, self._limit * 9 // 10 - len(data)))
        draft = self._folder / f"{key}.{os.getpid()}.part"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if len(data) <= min(self._limit, shutil.disk_usage(self._folder).free - _SPARED_BYTES):
                with open(
                    draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
                ) as file:
                    file.write(data)
                draft.replace(self._folder / key)
                self._size += len(data)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def upload_from_disk(self, target: torch.Tensor, dtype: torch.dtype, key: str) -> None:
        data = bytearray(target.numel() * dtype.itemsize)
        with contextlib.suppress(OSError), open(self._folder / key, "rb") as file:
            file.readinto(data)
            os.utime(self._folder / key)
        if hashlib.sha256(data).hexdigest() == key:
            upload(target, dtype, data)
        else:
            self.upload_and_keep(target, dtype, key, self._ask_client(key))
