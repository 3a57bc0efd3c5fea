"""`dev.iterate`: the items of an iterable that lives on a worker, asked for ahead of their use."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ..protocol.trees import tensors_among
from ..session.interrupts import uninterrupted
from ..tensors.targets import Target
from ..wire.calls import CallAhead
from . import calls
from .modules import PROXIES
from .pickling import Packer

MOST_AHEAD = 16
_MOST_BYTES_AHEAD = 256 << 20


def _packer(target: Target) -> Packer:
    packer = Packer(PROXIES, target, lambda _: None)
    packer.follows_streams = False  # Draws that are made ahead have no place in the client's order.
    return packer


class RemoteIterable:
    """Loops over it go as they would over the iterable itself. `next` works on it too."""

    def __init__(self, target: Target, factory: Any, args: Any, kwargs: Any) -> None:
        if not callable(factory):
            raise TypeError(
                "iterate takes a function or class that builds the iterable, or a DataLoader, "
                f"not {factory!r:.80}"
            )
        self._target = target
        packer = _packer(target)
        self._source, self._is_iterator, restarts, prefetches = calls.call(
            packer, "hold", (factory, *args), kwargs, watch=False
        )
        # Items that are made ahead would miss the loop's changes to what both can reach.
        kinds = {each[0] for i, each in enumerate(packer.attachments) if i not in packer.originals}
        is_separate = kinds <= {"code", "device"}
        self._reads_ahead = prefetches or (is_separate and (self._is_iterator or restarts))
        self._begun: Pass | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __next__(self) -> Any:
        return next(self._current())

    def __iter__(self) -> Iterator[Any]:
        items = self._current()
        if not self._is_iterator:
            self._begun = None
        return items

    def _current(self) -> "Pass":
        if self._begun is None:
            self._begun = Pass(self._target, self._source.begin(), self._reads_ahead)
        return self._begun


class Pass:
    """Not a generator, which an error or Ctrl-C would end."""

    def __init__(self, target: Target, cursor: Any, reads_ahead: bool) -> None:
        self._target, self._cursor = target, cursor
        self._due: deque[calls.Started] = deque()
        self._ready: list[Any] = []
        self.received = 0  # Errors count too.
        self._most = MOST_AHEAD if reads_ahead else 1
        self._ahead = min(2, self._most)  # It grows, so the first step waits for few loads.

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        session = self._target.session
        while not self._ready:
            self._fill()
            ticket = self._due[0].ticket
            session.succeeds(ticket, counted=not session.has_replied(ticket))
            if not uninterrupted(self._receive):
                raise StopIteration
        return self._ready.pop()

    def _fill(self) -> None:
        while len(self._due) < self._ahead and self._may_ask():
            uninterrupted(self._ask)

    def _may_ask(self) -> bool:
        return True

    def _ask(self) -> None:
        packer, arguments = _packer(self._target), (self._cursor, "advance", self._target.local)
        self._due.append(calls.start(packer, "method", arguments, {}, watch=False, kind=CallAhead))

    def _receive(self) -> bool:
        """Take the oldest reply, which has arrived. False at the end of the items."""
        started = self._due.popleft()
        error = started.ticket.error
        if error and error["classes"][0] == ["builtins", "KeyboardInterrupt"]:
            return True  # The program has had that Ctrl-C already.
        self.received += 1
        self._ready = calls.finish(started, counted=False)
        nbytes = sum(x.numel() * x.itemsize for x in tensors_among(self._ready))
        room = max(2, _MOST_BYTES_AHEAD // max(nbytes, 1))
        self._ahead = min(2 * self._ahead, self._most, room) if self._ready else 1
        return bool(self._ready)
