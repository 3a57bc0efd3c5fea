"""A progress bar for transfers that turn out to be long. It never appears in a log."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_DELAY_SECONDS = 1.0


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


class _Transfer:
    def __init__(self, total: Callable[[], int | None]) -> None:
        self._total = total
        self._done = 0
        self._show_at = time.monotonic() + _DELAY_SECONDS
        self._bar: Any = None

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._bar is not None:
            self._bar.update(nbytes)
        elif time.monotonic() > self._show_at:
            self._show_at = float("inf")
            if in_notebook() or (sys.stderr and sys.stderr.isatty()):
                from tqdm import tqdm  # Not at the top: it is slow to import, and rarely needed.

                units: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False}
                self._bar = tqdm(desc="remotedev", total=self._total(), initial=self._done, **units)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _ThreadState(threading.local):
    transfer: _Transfer | None = None


_thread = _ThreadState()


def transfer(total: Callable[[], int | None], action: Callable[[], T]) -> T:
    """Count everything that `action` moves on one bar. An enclosing transfer takes precedence."""
    if _thread.transfer:
        return action()
    current = _Transfer(total)
    try:
        _thread.transfer = current
        return action()
    finally:
        _thread.transfer = None
        current.close()


def advance(nbytes: int) -> None:
    if _thread.transfer:
        _thread.transfer.advance(nbytes)
