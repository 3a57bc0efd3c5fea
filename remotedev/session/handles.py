"""Handles. Each lasts as long as some client object, whose death queues the worker's free."""

import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

from ..errors import RemoteError
from ..protocol.tensors import HANDLE_STEP

# Above every real pointer, so that an address alone tells a remote tensor from a local one.
_HANDLES = range(1 << 57, 1 << 63, HANDLE_STEP)


class HandleRef(weakref.ref[Any]):
    """Its callback is `queue.append`: C code, so it takes no lock and cannot swallow Ctrl-C."""

    __slots__ = ("handle", "owner")
    is_op = False
    handle: int
    owner: Any


class NativeHandleRef:
    """Stands for the references that the compiled core keeps, and ends, by itself."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        self.owner = owner


live: dict[int, HandleRef | NativeHandleRef] = {}


def _require_room(_: None) -> int:
    """Runs before each lap of the handles."""
    deadline = time.monotonic() + 1
    while len(live) > len(_HANDLES) - 1000:
        if time.monotonic() > deadline:  # By now the frees that were queued have been sent.
            raise RemoteError(
                f"{len(live):,} remote tensors are alive. Drop some, or join small ones."
            )
        time.sleep(0.05)
    raise StopIteration


# Round and round, so that a freed handle rests for millions of allocations before its next use.
# Unlike a generator, these iterators go on after an exception.
_laps = itertools.cycle([map(_require_room, itertools.repeat(None)), _HANDLES])
next_handle: Callable[[], int] = itertools.filterfalse(
    live.__contains__, itertools.chain.from_iterable(_laps)
).__next__


def bind_handle(holder: object, handle: int, owner: Any, release: Callable[[Any], None]) -> int:
    entry = live[handle] = HandleRef(holder, release)
    entry.handle, entry.owner = handle, owner
    return handle
