"""Holds signal handlers back for the microseconds in which a half-done change must not be seen."""

import _signal  # type: ignore[import-not-found]  # The public wrappers cost five times as much.
import ctypes
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Ctrl-C, and the signals with which timers and job schedulers ask for a checkpoint.
_NAMES = "INT", "TERM", "HUP", "ALRM", "USR1", "USR2"
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES]
_get = _signal.getsignal
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # Room for any system's `struct sigaction`.


def _set(number: int, handler: Any) -> None:
    """Change only Python's handler. `signal` also resets the system's, which C may have set."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


class _Holder:
    """Stands in for handlers. If an interrupt leaves it in their place, it passes signals on."""

    __slots__ = ("caught", "handlers", "holding")

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.caught: list[tuple[int, Any]] = []
        self.holding = True

    def __call__(self, number: int, frame: Any) -> None:
        if self.holding:
            self.caught.append((number, frame))
        else:
            self.handlers[number](number, frame)


_newest = _Holder()
_newest.holding = False


def uninterrupted(action: Callable[..., T], *arguments: Any) -> T:
    global _newest
    if _newest.holding or threading.get_ident() != threading.main_thread().ident:
        return action(*arguments)
    holder = _Holder()
    handlers = holder.handlers
    try:
        for number in _SIGNALS:
            if callable(handler := _get(number)):
                handlers[number] = handler
                _set(number, holder)
        _newest = holder
        return action(*arguments)
    finally:
        holder.holding = False
        for number in handlers:
            if _get(number) is holder:
                _set(number, handlers[number])
        for number, frame in holder.caught:
            holder(number, frame)
