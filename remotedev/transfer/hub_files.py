"""Finds a chunk of weights in the files that this machine has from the Hugging Face Hub.

It goes by content, so it serves any library, and a model that was loaded before any device was.
"""

import contextlib
import functools
import json
import os
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..protocol import hub
from ..wire.frames import Buffer

LEAST_BYTES = 1 << 13  # A smaller chunk is not worth a request.
_HEAD_ELEMENTS = 64
_LONGEST_HEADER = 100 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}

# What narrows the search: the shape of a row, so that a resized embedding is still found, or
# the size in bytes where a file gives no shapes.
Group = tuple[int, ...] | int


class HubFile(NamedTuple):
    path: Path
    repo: str
    commit: str
    name: str


class Span(NamedTuple):
    file: HubFile
    offset: int
    nbytes: int
    stored: torch.dtype | None  # None where no cast is looked for.

    def part(self, start: int, count: int, dtype: torch.dtype) -> "Span | None":
        """Some of its elements, if it has them and they may have been cast to `dtype`."""
        stored = self.stored or dtype
        size = stored.itemsize
        can_cast = self.stored is None or dtype in _DTYPES.values()
        if (start + count) * size > self.nbytes or not can_cast:
            return None
        return Span(self.file, self.offset + start * size, count * size, stored)

    def read(self, dtype: torch.dtype) -> Buffer:
        """Empty if the file has gone."""
        try:
            data = hub.read_range(self.file.path, self.offset, self.nbytes)
        except OSError:
            return b""
        return hub.converted(data, self.stored or dtype, dtype)


class Clue(NamedTuple):
    """Enough of a chunk to look for it later."""

    groups: tuple[Group, ...]  # Of its tensor.
    start: int  # In elements, as is the next.
    length: int
    dtype: torch.dtype
    head: bytes

    @classmethod
    def of(cls, whole: torch.Tensor, start: int, dtype: torch.dtype, data: Buffer) -> "Clue":
        groups = tuple(whole.shape[1:]), whole.numel() * dtype.itemsize
        head = bytes(data[: _HEAD_ELEMENTS * dtype.itemsize])
        return cls(groups, start, len(data) // dtype.itemsize, dtype, head)


def _safetensors(file: HubFile) -> Iterator[tuple[Group, Span]]:
    (length,) = struct.unpack("<Q", hub.read_range(file.path, 0, 8))
    header = json.loads(hub.read_range(file.path, 8, min(length, _LONGEST_HEADER)))
    header.pop("__metadata__", None)
    for entry in header.values():
        start, end = map(int, entry["data_offsets"])
        span = Span(file, 8 + length + start, end - start, _DTYPES.get(entry["dtype"]))
        yield tuple(entry["shape"][1:]), span


def _archive(file: HubFile) -> Iterator[tuple[Group, Span]]:
    """From `torch.save`. Its shapes are in a pickle, which we have no business loading."""
    with zipfile.ZipFile(file.path) as archive:
        for entry in archive.infolist():
            lengths = struct.unpack("<HH", hub.read_range(file.path, entry.header_offset + 26, 4))
            offset = entry.header_offset + 30 + sum(lengths)
            yield entry.file_size, Span(file, offset, entry.file_size, None)


_READERS = {".safetensors": _safetensors} | dict.fromkeys(
    (".bin", ".ckpt", ".pt", ".pth"), _archive
)


class _Index:
    def __init__(self, folders: list[Path]) -> None:
        self._spans: dict[Group, list[Span]] = defaultdict(list)
        self.by_head = functools.cache(self._by_head)
        for folder in folders:
            for snapshot in sorted(folder.glob("models--*/snapshots/*")):
                self._add(snapshot)

    def _add(self, snapshot: Path) -> None:
        repo = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        for path in sorted(snapshot.rglob("*")):
            if reader := _READERS.get(path.suffix):
                file = HubFile(path, repo, snapshot.name, path.relative_to(snapshot).as_posix())
                with contextlib.suppress(Exception):  # It may be anything, and is not ours.
                    for group, span in reader(file):
                        self._spans[group].append(span)

    def _by_head(self, group: Group, start: int, dtype: torch.dtype) -> dict[bytes, list[Span]]:
        found = defaultdict(list)
        for span in self._spans.get(group, ()):
            if head := span.part(start, _HEAD_ELEMENTS, dtype):
                found[bytes(head.read(dtype))].append(span)
        return found


_other_folders: set[Path] = set()


def note_opened(file: Any) -> None:
    """It may lie in a `cache_dir` of the program's own."""
    for folder in Path(os.path.abspath(os.fsdecode(file))).parents:
        if folder.name.startswith("models--"):
            _other_folders.add(folder.parent)


@functools.lru_cache(maxsize=1)
def _index(folders: tuple[Path, ...], _state: object) -> _Index:
    return _Index(list(folders))


def _current_index() -> _Index:
    folders, state = tuple(sorted({hub.cache_folder(), *_other_folders})), []
    for folder in folders:
        for repo in folder.glob("models--*"):
            for changed_by_downloads in "blobs", "snapshots":
                with contextlib.suppress(OSError):
                    state.append((repo, os.stat(f"{repo}/{changed_by_downloads}").st_mtime_ns))
    return _index(folders, tuple(state))


def candidates(clue: Clue) -> list[Span]:
    """The places that begin as the chunk does. The rest of it may differ."""
    if clue.length * clue.dtype.itemsize < LEAST_BYTES:
        return []
    try:
        index = _current_index()
    except OSError:  # A folder that we may not read.
        return []
    tables = (index.by_head(group, clue.start, clue.dtype) for group in clue.groups)
    spans = (span for table in tables for span in table.get(clue.head, ()))
    return [part for span in spans if (part := span.part(clue.start, clue.length, clue.dtype))]
