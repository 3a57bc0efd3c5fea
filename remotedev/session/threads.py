"""What a session keeps for each thread of the program, since a late error belongs to its thread."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

MAIN = threading.main_thread().ident
_next_number = itertools.count(1).__next__


class ThreadState:
    def __init__(self, number: int) -> None:
        self.number = number
        self.journal: deque[Any] = deque()  # The entries of `recovery.journal`, oldest first.
        self.journal_size = 0
        self.unfinished: list[Any] = []  # Entries whose calls have yet to return.
        self.owes_error = False  # Whether it should raise its error without being made to wait.
        self.is_capturing = False
        self.sent_ops = self.confirmed_ops = 0

    def settle(self, position: int) -> None:
        """Nothing that it queued before this position has failed."""
        journal = self.journal
        while journal and journal[0].end <= position:
            self.journal_size -= journal.popleft().size


class _Lifetime:
    """It dies with its thread's local data."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end, self._ident = on_end, threading.get_ident()

    def __del__(self, get_ident: Callable[[], int] = threading.get_ident) -> None:
        if get_ident() == self._ident:  # Otherwise this is a fork, or the interpreter's end.
            self._on_end()


class Threads:
    def __init__(self, on_end: Callable[[], None], raise_owed: Callable[[], None]) -> None:
        """`on_end` runs on each thread but the main one, as that ends."""
        self.raise_owed = raise_owed
        self.main = ThreadState(0)
        self.all = {0: self.main}
        self.has_others = False
        self._local = threading.local()
        self._on_end = on_end

    def current(self) -> ThreadState:
        if threading.get_ident() == MAIN:
            return self.main
        own = vars(self._local)
        if "state" not in own:
            state = own["state"] = ThreadState(_next_number())
            self.has_others = True
            self.all[state.number], own["lifetime"] = state, _Lifetime(lambda: self._end(state))
        return own["state"]  # type: ignore[no-any-return]

    def _end(self, state: ThreadState) -> None:
        self._local.state = state  # Python has dropped it by now.
        try:
            self._on_end()
        finally:
            del self._local.state, self.all[state.number]
