"""Builds a `DataLoader` that gives another's batches, from the indices of the other's sampler."""

import os
import traceback
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from .generators import set_state

# What loading took for granted on the worker, for the client to check. A kind, subject and value:
#   "file", path        It is as it was pushed, or absent if it has no copy.
#   "no link", path     It is not a symbolic link.
#   "folder", path      It has the names with this digest.
#   "variable", name    It has the value with this digest.
#   "hash", text        It has this hash.
#   "refused", reason   Loading did what only the client can do.
Note = tuple[str, str, int]


class Layout(NamedTuple):
    """Where a worker finds the client's files."""

    copies: dict[str, str]
    links: dict[str, str]  # The client's own, into those folders.
    view: str
    working: str
    home: str
    has_own_files: bool  # Whether a path that the client lacks may name a file of the worker's.


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def digest_of(texts: Iterable[str | None]) -> int:
    return zlib.crc32(ascii(sorted(texts, key=str)).encode())


def rebuilt(arguments: dict[str, Any], indices: Iterable[Any], seed: bytes) -> DataLoader[Any]:
    """`seed` is the state of the generator from which the original drew its processes' seed."""
    if not isinstance(arguments["dataset"], IterableDataset):
        role = "sampler" if arguments["batch_size"] is None else "batch_sampler"
        arguments = arguments | {role: indices, "drop_last": False}
    set_state(generator := torch.Generator(), seed)
    return DataLoader(generator=generator, **arguments)


def next_batch(batches: Iterator[Any], has_processes: bool) -> Any:
    """Torch's error would hold them in a cycle, and collecting that takes 5 s for each process."""
    try:
        return next(batches)
    except Exception as error:
        if has_processes:
            traceback.clear_frames(error.__traceback__)
        del batches
        raise
