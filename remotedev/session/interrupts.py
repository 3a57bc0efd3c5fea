"""Holds Ctrl-C back for the microseconds in which bytes are between a syscall and a buffer."""

import _signal  # type: ignore[import-not-found]  # The public wrappers cost five times as much.
import threading
from typing import Any


class HeldInterrupts:
    __slots__ = ("_caught", "_handler")

    def __enter__(self) -> None:
        self._handler = self._caught = None
        if threading.get_ident() == threading.main_thread().ident:
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._catch)

    def _catch(self, *arguments: Any) -> None:
        self._caught = arguments  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught)
