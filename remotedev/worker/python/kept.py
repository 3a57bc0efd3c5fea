"""What outlives a client: the values of `dev.kept`, and the jobs of `dev.submit`."""

import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

values: dict[str, Any] = {}
running: set["Job"] = set()
observers: list[Callable[[dict[str, Any]], None]] = []
_reporting = threading.Lock()


def report() -> None:
    with _reporting:
        for observer in observers:
            observer({"pid": os.getpid(), "jobs": len(running), "kept": list(values)})


def keep(name: str, value: Any) -> None:
    values[name] = value
    report()


def forget(name: str) -> None:
    del values[name]
    report()


def is_in_job(*objects: object) -> bool:
    return any(id(each) in job.inputs for job in list(running) for each in objects)


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """At its next line of Python. None takes back one that it has not raised yet."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(kind) if kind else None
    )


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
        running.add(self)
        report()
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            try:
                with self._lock:
                    if self._is_cancelled:
                        raise KeyboardInterrupt
                    self._thread = threading.get_ident()
                self._value = function()
            finally:
                with self._lock:
                    self._thread = None
                    _raise_in(threading.get_ident(), None)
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
            self.inputs = {}
            running.remove(self)
            self.ended.set_result(None)
            report()

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._thread:
                _raise_in(self._thread, KeyboardInterrupt)
                self._thread = None  # A second one could land in the lines that record the first.

    def outcome(self) -> tuple[bool, Any]:
        """Whether it was cancelled, and its value."""
        if self._error is None:
            return False, self._value
        if self._is_cancelled and not isinstance(self._error, Exception):
            return True, None
        raise self._error.with_traceback(self._trace)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "keep": keep,
    "forget": forget,
    "kept_value": values.__getitem__,
    "kept_names": lambda: list(values),
}
