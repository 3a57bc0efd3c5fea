"""The worker's half of the rule for late errors.

From a failure until its thread raises it, that thread writes no storage that is older than the
failure. What it would have made from a failed or unwritten storage has no value. `recovery/` is
the client's half.
"""

import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..protocol.tensors import TensorMeta
from ..wire.messages import Acknowledge, ErrorEffects, ErrorReport, Event, Restore, Unraised, Warned
from .store import Store

_MAX_PENDING = 16


@dataclass(eq=False)
class Failure:
    error: ErrorReport
    was_raised: bool = False


class Effects(NamedTuple):
    """What one command does, by storage handle."""

    reads: list[int]
    writes: list[int]
    replaces: list[int]  # Written storages whose old values do not matter.
    creates: list[tuple[int, TensorMeta]]
    device: torch.device


@dataclass
class _Window:
    """One thread's time between a failure and its raising."""

    position: int  # Of the command that failed.
    older: set[int]
    failures: list[Failure] = field(default_factory=list)
    made: set[int] = field(default_factory=set)
    unwritten: dict[int, int] = field(default_factory=dict)  # With the first skipped position.
    freed: dict[int, Any] = field(default_factory=dict)  # Older entries, which may be wanted back.
    independent_writes: int = 0


class Failures:
    def __init__(
        self, store: Store, position: Callable[[], int], announce: Callable[[Event], None]
    ) -> None:
        self.thread = 0  # The client's thread whose commands are running.
        self.windows: dict[int, _Window] = {}  # By thread.
        self.failed: dict[int, Failure] = {}  # The storages that have no value.
        self.blank: set[int] = set()  # Those that grew from nothing, and are not yet written.
        self._store, self._position, self._announce = store, position, announce
        self._origin = secrets.token_hex(6)  # Errors spread to the workers of other clients too.
        self._numbers = itertools.count()
        self._of_ended_threads: list[Failure] = []

    @property
    def pending(self) -> Failure | None:
        """The first failure that this thread has yet to raise."""
        window = self.windows.get(self.thread)
        return window.failures[0] if window else None

    def came_after(self, position: int | None, writes: list[int]) -> bool:
        """Whether this thread has failed since then, and left values in those storages."""
        window = self.windows.get(self.thread)
        is_later = window and position is not None and window.position >= position
        return bool(is_later) and self.failed.keys().isdisjoint(writes)

    def record(self, error: ErrorReport) -> Failure:
        """Keep an error for this thread's next wait. One from another worker keeps its id."""
        return self._add(Failure({"id": f"{self._origin}.{next(self._numbers)}", **error}))

    def _add(self, failure: Failure) -> Failure:
        if self.thread not in self.windows:
            self.windows[self.thread] = _Window(self._position(), self._store.storages())
        failures = self.windows[self.thread].failures
        for earlier in failures:
            if earlier.error["id"] == failure.error["id"]:
                return earlier
        if len(failures) < _MAX_PENDING:
            failures.append(failure)
            self._tell_client()
        return failures[-1]

    def blame(self, handles: list[int]) -> Failure | None:
        """The failure that bars this thread from reading these storages, if any does."""
        if failure := next(filter(None, map(self.failed.get, handles)), None):
            return self._add(failure)
        window = self.windows.get(self.thread)
        return self.pending if window and not window.unwritten.keys().isdisjoint(handles) else None

    def bar(self, effects: Effects) -> Failure | None:
        """The failure that bars this thread from running a command, if any does."""
        window = self.windows.get(self.thread)
        writes_older = window and not window.older.isdisjoint(effects.writes)
        return self.blame(effects.reads) or (self.pending if writes_older else None)

    def admit(self, effects: Effects) -> bool:
        """Whether the command may run. If not, this has dealt with it."""
        if cause := self.bar(effects):
            if effects.writes and self.failed.keys().isdisjoint(effects.reads):
                self.windows[self.thread].independent_writes += 1
            self.skip(effects, cause)
        return cause is None

    def succeeded(self, effects: Effects) -> None:
        self.note_made([handle for handle, _ in effects.creates])
        self.blank.difference_update(effects.writes)
        for handle in effects.replaces:
            self.failed.pop(handle, None)

    def note_made(self, handles: list[int]) -> None:
        if window := self.windows.get(self.thread):
            window.made.update(handles)

    def skip(self, effects: Effects, cause: Failure) -> None:
        window = self.windows[self.thread]
        for handle, meta in effects.creates:
            self._store.table.pop(handle, None)
            self._store.reserved[handle] = meta, effects.device
            self.failed[handle] = cause
            window.made.add(handle)
        for handle in effects.writes:
            if handle in window.older and handle not in self.blank:
                is_news = not window.unwritten
                window.unwritten.setdefault(handle, self._position())
                if is_news:
                    self._tell_client()
            else:
                self.failed.setdefault(handle, cause)

    def invalidate(self, handle: int, *, is_new: bool = True) -> None:
        """If this storage's write was skipped, its earlier value is not one to go back to."""
        window = self.windows.get(self.thread)
        if window and window.unwritten.pop(handle, None) is not None:
            self.failed[handle] = window.failures[0]
            if is_new:
                window.made.add(handle)

    def free(self, handle: int, entry: Any) -> None:
        self.failed.pop(handle, None)
        self.blank.discard(handle)
        for window in self.windows.values():
            window.made.discard(handle)
            if entry is not None and handle in window.older:
                window.freed[handle] = entry

    def report(self) -> ErrorReport:
        failures = self.windows[self.thread].failures
        return {
            **failures[0].error,
            "stale": failures[0].was_raised,
            "late": [failure.error["id"] for failure in failures],
            "later": [failure.error for failure in failures[1:]],
        }

    def _is_ended_by(self, window: _Window, ids: list[str] | None) -> bool:
        return ids is None or all(failure.error["id"] in ids for failure in window.failures)

    def assess(self, ids: list[str] | None, in_full: bool) -> ErrorEffects | None:
        window = self.windows.get(self.thread)
        if not (window and self._is_ended_by(window, ids)):
            return None
        older = window.older - self.failed.keys() if in_full else set()
        sizes = ((handle, self._store.nbytes(handle, window.freed)) for handle in older)
        return {
            "position": window.position,
            "independent_writes": window.independent_writes,
            "older": [(handle, size) for handle, size in sizes if size >= 0],
            "unwritten": list(window.unwritten.items()) if in_full else [],
            "made": list(window.made) if in_full else [],
            "failed": list(self.failed) if in_full else [],
        }

    def restore(self, command: Restore) -> None:
        table, freed = self._store.table, self.windows[self.thread].freed
        table[command.handle] = freed.get(command.earlier) or self._store.entry(command.earlier)

    def acknowledge(self, command: Acknowledge) -> None:
        def without_raised(failures: list[Failure]) -> list[Failure]:
            for failure in failures:
                failure.was_raised |= failure.error["id"] in command.ids
            return [failure for failure in failures if failure.error["id"] not in command.ids]

        for thread, window in list(self.windows.items()):
            rest = without_raised(window.failures)
            # Another thread that has lost no work by it need not raise it again.
            if thread == self.thread or not (window.unwritten or thread in command.journalling):
                window.failures = rest
                if not rest:
                    del self.windows[thread]
        self._of_ended_threads = without_raised(self._of_ended_threads)
        self._tell_client()

    def end_thread(self) -> None:
        if window := self.windows.pop(self.thread, None):
            self._of_ended_threads = (self._of_ended_threads + window.failures)[:_MAX_PENDING]
            error = window.failures[0].error
            message = (
                f"a thread ended without raising its {error['classes'][0][1]}: {error['message']}"
            )
            self._announce(Warned([["builtins", "RuntimeWarning"]], message, "thread", self.thread))
            self._tell_client()

    def _tell_client(self) -> None:
        """At once, since it may close the worker before the rest of its queue has run."""
        waiting = (failure for window in self.windows.values() for failure in window.failures)
        errors = [failure.error for failure in (*self._of_ended_threads, *waiting)]
        costly = self._of_ended_threads or any(each.unwritten for each in self.windows.values())
        behind = [thread for thread, each in self.windows.items() if each.failures[0].was_raised]
        self._announce(Unraised(list(self.windows), errors[:_MAX_PENDING], behind, bool(costly)))
