"""The jobs of `dev.submit`. They run one at a time, since they would share one random state."""

import contextlib
import ctypes
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

# The first is running.
unfinished: deque["Job"] = deque()
observers: list[Callable[[], None]] = []
_order = threading.RLock()


def in_turn(action: Callable[[], object]) -> None:
    """Now, or else when the jobs so far have ended."""
    with _order:
        if unfinished:
            unfinished[-1].afterwards.append(action)
        else:
            action()


def is_in_job(*objects: object) -> bool:
    return any(id(each) in job.inputs for job in list(unfinished) for each in objects)


def _announce() -> None:
    for observer in observers:
        observer()


def _interrupt(thread: int) -> None:
    """At its next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
    )


def _take_interrupt() -> None:
    """A call raises one that is due. After withdrawing it, Python 3.11 would hang once traced."""


class Job:
    """A function on a thread of its own, so that the executor stays free for clients."""

    def __init__(self, function: Callable[[], Any], inputs: Iterable[object]) -> None:
        self.inputs = {id(each): each for each in inputs}
        self.ended: Future[None] = Future()
        self._value: Any = None
        self._error: BaseException | None = None
        self._trace: Any = None
        self._lock = threading.Lock()
        self._thread: int | None = None  # While it may be interrupted.
        self._is_cancelled = False
        self.afterwards: list[Callable[[], object]] = []
        self._function = function
        with _order:
            unfinished.append(self)
            _announce()
            if unfinished[0] is self:
                self._start()

    def _start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            try:
                with self._lock:
                    if self._is_cancelled:
                        raise KeyboardInterrupt
                    self._thread = threading.get_ident()
                self._value = self._function()
            finally:
                with self._lock:
                    self._thread = None
                _take_interrupt()
        except BaseException as error:
            self._error, self._trace = error, error.__traceback__
            print(
                f"remotedev: a job ended with:\n{traceback.format_exc()}", end="", file=sys.stderr
            )
            traceback.clear_frames(self._trace)  # They would hold its activations.
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            with _order:
                for action in self.afterwards:
                    with contextlib.suppress(RuntimeError):  # A bad state must not stop the rest.
                        action()
                unfinished.popleft()
                if unfinished:
                    unfinished[0]._start()
            self._end()

    def _end(self) -> None:
        self.inputs, self.afterwards = {}, []
        del self._function
        _announce()
        self.ended.set_result(None)

    def cancel(self) -> None:
        with _order:
            if self in unfinished and (place := unfinished.index(self)):  # It has not started.
                unfinished[place - 1].afterwards += self.afterwards
                del unfinished[place]
                self._is_cancelled, self._error = True, KeyboardInterrupt()
                return self._end()
        with self._lock:
            self._is_cancelled = True
            if self._thread:
                _interrupt(self._thread)
                self._thread = None  # A second one could land in the lines that record the first.

    def outcome(self) -> tuple[bool, Any]:
        """Whether it was cancelled, and its value."""
        if self._error is None:
            return False, self._value
        if self._is_cancelled and not isinstance(self._error, Exception):
            return True, None
        raise self._error.with_traceback(self._trace)
