"""How two ends find the files in which their copies of a folder differ, without a full list."""

import hashlib
import os
import zlib
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    size: int
    stamp: str  # Changes whenever the client's file does. If empty, the content must be compared.


FOLDER = Entry(-1, "")
Listing = dict[str, Entry]  # By the path within the folder.
# Some of a file: its name, its version, an offset, the bytes, and in the last piece its stamp.
Piece = tuple[str, str, int, bytes, str | None]


def bucket_of(name: str, buckets: int) -> int:
    return zlib.crc32(os.fsencode(name)) % buckets


def bucket_digests(listing: Listing, buckets: int) -> list[int]:
    digests = [0] * buckets
    for name, (size, stamp) in listing.items():
        digest = hashlib.blake2b(os.fsencode(f"{name}\0{size}\0{stamp}"), digest_size=8)
        digests[bucket_of(name, buckets)] ^= int.from_bytes(digest.digest(), "big")
    return digests


def content_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()[:32]


def cache_folder() -> Path:
    """Of the machine that this runs on."""
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.abspath(home), "remotedev")
