"""What remotedev keeps on this machine's disk: who is using it, its size, and clearing it."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ...protocol.listings import cache_folder

MIRRORS, VIEWS = "data", "views"
SOURCE = "source"  # The file that says what a mirror is a copy of.
_IN_USE = "in-use"
_WEIGHT = re.compile(r"[0-9a-f]{64}(\..*)?")
_claims: dict[Path, IO[str]] = {}


def lock(file: IO[str], kind: int) -> bool:
    """False if another process has it. Some network disks have no locks, and then nobody does."""
    try:
        fcntl.flock(file, kind)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def claim(kind: str, name: str) -> Path:
    """A private folder, which `clear` spares for as long as this worker lives."""
    folder = cache_folder() / kind / name
    if folder not in _claims or not folder.exists():
        for each in folder.parent.parent, folder.parent, folder:
            each.mkdir(0o700, parents=True, exist_ok=True)
        _claims[folder] = open(folder / _IN_USE, "a+")
        lock(_claims[folder], fcntl.LOCK_SH)
    return folder


def _is_in_use(folder: Path) -> bool:
    with contextlib.suppress(OSError), open(folder / _IN_USE, "r+") as file:
        return not lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return False


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _stored(weights: str) -> Iterator[tuple[str, Path, list[Path]]]:
    """What each thing is, where, and its parts. The files at the top belong to a client here."""
    for folder in filter(Path.is_dir, _children(cache_folder())):
        if folder.name == MIRRORS:
            for mirror in _children(folder):
                source = (mirror / SOURCE).read_bytes() if (mirror / SOURCE).exists() else b"?"
                yield f"mirror of {source.decode(errors='replace')}", mirror, [mirror]
        else:
            yield (
                "links to mirrors" if folder.name == VIEWS else folder.name,
                folder,
                _children(folder),
            )
    if weights:  # The user's own folder, which may hold other things.
        folder = Path(weights).expanduser()
        yield "weights", folder, [p for p in _children(folder) if _WEIGHT.fullmatch(p.name)]


def _size(path: Path) -> int:
    files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    total = 0
    for file in files if path.is_dir() else [str(path)]:
        with contextlib.suppress(FileNotFoundError):  # A running worker may be evicting.
            total += os.lstat(file).st_size
    return total


def survey(weights: str, clears: bool) -> list[tuple[str, str, int, bool]]:
    """What is stored, where, its bytes, and whether a running worker uses it."""
    found = []
    for what, folder, parts in _stored(weights):
        unused = [part for part in parts if not _is_in_use(part)]
        if parts:
            found.append((what, str(folder), sum(map(_size, parts)), unused != parts))
        for part in unused if clears else ():
            remove(part)
    return found


def remove(path: Path) -> None:
    """It follows no link."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
