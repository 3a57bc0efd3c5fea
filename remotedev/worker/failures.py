"""Late errors: which ops to skip, and which tensors are good again afterwards.

An op that fails, or that uses a failed tensor, fails what it would have made or written. Once
the client has raised the error, tensors older than the failure are good again. Newer ones stay
failed until they are wholly overwritten. In a transaction, any pending error skips every op.
"""

import itertools
import secrets
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..protocol.tensors import Layout
from ..wire.messages import Damage, ErrorReport
from .store import Store

_MAX_PENDING = 16


@dataclass(eq=False)
class Failure:
    error: ErrorReport
    renewed: "Failure | None" = None  # The pending failure that reuse of its tensors has caused.


class Effects(NamedTuple):
    """What one command does, by storage handle."""

    reads: list[int]
    writes: list[int]
    replaces: list[int]  # Written storages whose old values do not matter.
    creates: list[tuple[int, Layout]]
    device: torch.device


class Failures:
    def __init__(self, store: Store) -> None:
        self.pending: list[Failure] = []
        self.failed: dict[int, Failure] = {}
        self._store = store
        self._origin = secrets.token_hex(6)  # Errors spread to the workers of other clients too.
        self._numbers = itertools.count()
        self._newer: set[int] = set()
        self._recoverable: set[int] = set()
        self._open: set[int] = set()  # Transactions, as are the next two.
        self._skipped: list[int] = []
        self._broken: list[int] = []

    def record(self, error: ErrorReport) -> Failure:
        """Queue an error for the client's next wait. One from another worker keeps its id."""
        for failure in self.pending:
            if failure.error["id"] == error.get("id"):
                return failure
        if not self.pending:
            self._broken = list(self._open)
        if len(self.pending) == _MAX_PENDING:
            return self.pending[-1]
        self.pending.append(Failure({"id": f"{self._origin}.{next(self._numbers)}", **error}))
        return self.pending[-1]

    def blame(self, handles: list[int]) -> Failure | None:
        """The pending failure that bars the use of these storages, if any does."""
        failure = next(filter(None, map(self.failed.get, handles)), None)
        if failure is None or failure in self.pending:
            return failure
        if failure.renewed not in self.pending:
            error = failure.error | {"stale": True}
            del error["id"]
            failure.renewed = self.record(error)
        return failure.renewed

    def admit(self, effects: Effects) -> bool:
        """Whether the command may run. If not, this has dealt with it."""
        cause = self.blame(effects.reads)
        if self._open and self.pending:
            cause = self.pending[0]
        if cause:
            self.skip(effects, cause)
        elif self.pending:
            self._newer.update(handle for handle, _ in effects.creates)
        return cause is None

    def succeeded(self, effects: Effects) -> None:
        for handle in effects.replaces:
            self.failed.pop(handle, None)
            self._recoverable.discard(handle)

    def skip(self, effects: Effects, cause: Failure) -> None:
        for handle, layout in effects.creates:
            self._store.table.pop(handle, None)
            self._store.reserved[handle] = layout, effects.device
            self.failed[handle] = cause
        for handle in effects.writes:
            if handle not in self.failed:
                self.failed[handle] = cause
                if handle not in self._newer:
                    self._recoverable.add(handle)

    def ruin(self, handle: int) -> None:
        """Keep a failed storage failed, however old it is."""
        self._recoverable.discard(handle)

    def leave_unfinished(self, handle: int) -> None:
        if not self._open:  # The client undoes what a transaction made.
            self.ruin(handle)

    def forget(self, handle: int) -> None:
        self.failed.pop(handle, None)
        self._newer.discard(handle)
        self._recoverable.discard(handle)

    def report(self) -> ErrorReport:
        first, *later = (failure.error for failure in self.pending)
        return {**first, "late": [first["id"], *(error["id"] for error in later)], "later": later}

    def acknowledge(self, ids: list[str]) -> None:
        """The client has raised these errors."""
        before = len(self.pending)
        self.pending[:] = [failure for failure in self.pending if failure.error["id"] not in ids]
        if before and not self.pending:
            for handle in self._recoverable:
                del self.failed[handle]
            self._recoverable.clear()
            self._newer.clear()
            self._skipped, self._broken = [], []

    def begin(self, number: int) -> None:
        self._open.add(number)
        if self.pending:
            self._skipped.append(number)

    def end(self, number: int) -> None:
        self._open.discard(number)

    def assess(self) -> Damage:
        failed = list(self.failed.keys() - self._recoverable)
        return {"skipped": self._skipped, "broken": self._broken, "failed": failed}
