"""Leads the client's paths to their copies, and notes what loading takes for granted."""

import contextlib
import errno
import fcntl
import json
import os
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from ...protocol.loaders import Layout, Note, is_within

_DEVICES = "/proc", "/sys", "/dev/null", "/dev/urandom", "/dev/stdout", "/dev/stderr"
# What these do is the business of the machine that they run on.
_MACHINERY = "importlib._bootstrap", "_frozen_importlib", "linecache", "multiprocessing", "tempfile"
_LOADERS = "torch.utils.data._utils.", "torch.utils.data.dataloader", f"{__package__}.loaders"
_WORKER = __name__.rpartition("data.")[0]
_TRACED_CALLS = 50_000


class Watcher:
    """One loader's. Its processes share a file of notes, which also covers a batch that fails."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._journal, name = tempfile.mkstemp()
        os.unlink(name)
        weakref.finalize(self, os.close, self._journal)
        fcntl.fcntl(self._journal, fcntl.F_SETFL, os.O_APPEND)
        self._others = set(threading.enumerate()) - {threading.current_thread()}
        libraries = [p for p in sys.path if "/lib/python" in p or p.endswith("-packages")]
        self._own = [*_DEVICES, *libraries, *layout.copies.values()]
        self._scratch: set[str] = set()
        self._refusals: list[Note] = []
        self._calls, self._thread_lock = 0, threading.RLock()

    def note(self, kind: str, subject: str, value: int = 0) -> None:
        with self._locked():
            os.write(self._journal, json.dumps([kind, subject, value]).encode() + b"\n")

    def take(self) -> list[Note]:
        with self._locked():
            lines = os.pread(self._journal, os.fstat(self._journal).st_size, 0).splitlines()
            os.ftruncate(self._journal, 0)
        notes = [tuple(json.loads(line)) for line in dict.fromkeys(lines)]
        # The client may never look at this batch, and the processes have gone astray for good.
        self._refusals = self._refusals or [note for note in notes if note[0] == "refused"][:1]
        return self._refusals + notes

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock:  # The file's lock only keeps processes apart.
            fcntl.lockf(self._journal, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._journal, fcntl.LOCK_UN)

    def refuse(self, reason: str) -> NoReturn:
        self.note("refused", reason)
        raise PermissionError(errno.EPERM, reason)

    def caller(self) -> str:
        """The machinery that made this call, or "" if it was the loading code."""
        if threading.current_thread() in self._others:
            return "thread"
        frame: FrameType | None = sys._getframe(1)
        while frame and not (name := str(frame.f_globals.get("__name__"))).startswith(_LOADERS):
            is_worker = name.startswith(_WORKER) and not name.startswith(f"{_WORKER}data.")
            if is_worker or name.startswith(_MACHINERY):
                is_pool = name == "multiprocessing.pool"  # Its threads run the loading code.
                return "" if is_pool else name
            frame = frame.f_back
        # It asks about the machine when it starts processes, and when one fails.
        is_torch = frame and frame.f_code.co_name in ("__init__", "_try_get_data")
        return "torch" if is_torch and name == "torch.utils.data.dataloader" else ""

    def absolute(self, path: str) -> str:
        """As the client would have it, past its links into the folders."""
        whole = os.path.normpath(os.path.join(self.layout.working, path))
        for start, end in self.layout.links.items():
            if is_within(whole, start):
                return end + whole[len(start) :]
        return whole

    def locate(self, path: str, use: str) -> str:
        """Where the client's path is here. `use` is "read", "lstat", "list", "mkdir" or "write"."""
        if not path or (caller := self.caller()):
            if path and caller == "tempfile" and use in ("mkdir", "write"):
                self._scratch.add(path)
            return path
        whole, layout = self.absolute(path), self.layout
        if use == "lstat":
            self.note("no link", os.path.normpath(os.path.join(layout.working, path)))
        for folder, there in layout.copies.items():
            if is_within(whole, folder):
                found = there + whole[len(folder) :] + os.sep * path.endswith(os.sep)
                if use == "write" or (use == "mkdir" and not _exists(found, os.F_OK)):
                    self.refuse(f"it writes {whole!r}")
                self.note("file", whole)
                return found
        if any(is_within(whole, own) for own in self._own) or self._is_scratch(whole):
            return path
        known = *layout.copies, *layout.links, layout.working
        is_above = whole == os.sep or any(is_within(each, whole) for each in known)
        if use == "write" or (use == "mkdir" and not is_above):
            self.refuse(f"it writes {whole!r}")
        if use == "list" or not is_above:
            self.note("file", whole)
        is_own = layout.has_own_files and os.path.isabs(path) and not is_above
        return whole if is_own else layout.view + whole

    def _is_scratch(self, path: str) -> bool:
        while self._scratch and path not in self._scratch and path.strip(os.sep):
            path = os.path.dirname(path)
        return path in self._scratch

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Unknown compiled code misses an absolute path, and the loading code may hide that."""
        earlier, self._calls = sys.gettrace(), 0
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def adopt_process(self) -> None:
        """For a loader's process, in which every thread is the loader's."""
        self._others, self._calls, self._thread_lock = set(), 0, threading.RLock()
        sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call":
            frame.f_trace_lines = False
            # Imports make many calls, and come before the reading.
            self._calls = 0 if frame.f_code.co_name == "<module>" else self._calls + 1
            if self._calls > _TRACED_CALLS:  # Such code would have missed by now.
                sys.settrace(None)
        elif event == "exception" and isinstance(argument[1], (OSError, RuntimeError)):
            passed = (
                each.f_globals.get("__package__") for each, _ in traceback.walk_tb(argument[2])
            )
            if __package__ not in passed:
                self._check_error(argument[1])
        return self._trace

    def _check_error(self, error: BaseException) -> None:
        text, layout = str(error), self.layout
        if any(each + os.sep in text for each in (*layout.copies, *layout.links)):
            says_missing = any(w in text.lower() for w in ("no such file", "open", "system error"))
            if (says_missing or isinstance(error, FileNotFoundError)) and not self.caller():
                self.note("refused", f"compiled code misses an absolute path there ({text:.200})")


_exists = os.access  # Before it is replaced.
