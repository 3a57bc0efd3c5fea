"""Remembers where on this machine uploaded weights came from, so that they need not come back.

Both ends check the hash, so any change to either copy only costs the download.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..protocol.tensors import extent, has_parts, is_wrapper, meta_of, to_bytes
from ..wire.frames import Buffer
from . import hub_files
from .hub_files import Clue


class Origin(NamedTuple):
    key: str
    clue: Clue
    source: Tensor | None  # Holding it costs memory, so only weights that are offloaded have it.

    def may_be_here(self) -> bool:
        return self.source is not None or bool(hub_files.candidates(self.clue))

    def read(self) -> Buffer | None:
        intact = (data for data in self._copies() if hashlib.sha256(data).hexdigest() == self.key)
        return next(intact, None)

    def _copies(self) -> Iterator[Buffer]:
        if (source := self.source) is not None:
            end = int(source.storage_offset()) * source.itemsize + extent(meta_of(source))
            if end <= source.untyped_storage().nbytes():  # The program may have shrunk it.
                yield to_bytes(source, self.clue.dtype)
        for span in hub_files.candidates(self.clue):
            yield span.read(self.clue.dtype)


def _place(chunk: Tensor) -> tuple[int, int] | None:
    is_plain = chunk.is_contiguous() and not (chunk.is_conj() or chunk.is_neg())
    return (int(chunk.storage_offset()) * chunk.itemsize, chunk.nbytes) if is_plain else None


def note(chunk: Tensor, origin: Origin) -> None:
    if (place := _place(chunk)) and chunk.dtype is origin.clue.dtype:
        vars(chunk.untyped_storage()).setdefault("origins", {})[place] = origin


def of(chunk: Tensor) -> Origin | None:
    known = vars(chunk.untyped_storage()).get("origins")
    return known.get(_place(chunk)) if known else None


def forget(chunk: Tensor) -> None:
    vars(chunk.untyped_storage()).get("origins", {}).pop(_place(chunk), None)


def mark_offloaded(tensor: Tensor, *, unchanged: bool = False) -> None:
    """This weight has left a device, or will. `unchanged` says that it came back as it went."""
    if tensor.is_cpu and not (has_parts(tensor) or is_wrapper(tensor)):
        vars(tensor.untyped_storage()).setdefault("offloaded", unchanged)


def is_offloaded(source: Tensor) -> bool:
    return "offloaded" in vars(source.untyped_storage())


def came_back_unchanged(source: Tensor) -> bool:
    return bool(vars(source.untyped_storage()).get("offloaded"))
