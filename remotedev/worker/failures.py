"""Late errors: which ops to skip, and which tensors are good again afterwards.

An op that fails, or that uses a failed tensor, fails what it would have made or written. Once
the client has raised the error, tensors older than the failure are good again. Newer ones stay
failed until they are wholly overwritten.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..protocol.tensors import Layout
from .store import Store

_MAX_PENDING = 16


@dataclass(eq=False)
class Failure:
    error: dict[str, Any]
    renewed: "Failure | None" = None  # The pending failure that reuse of its tensors has caused.


class Effects(NamedTuple):
    """What one command does, by storage handle."""

    reads: list[int]
    writes: list[int]
    replaces: list[int]  # Written storages whose old values do not matter.
    creates: list[tuple[int, Layout]]
    device: torch.device
    is_upload: bool = False


@dataclass
class _Step:
    """An optimizer step in progress."""

    cause: Failure | None
    skipped_whole: bool
    created: set[int] = field(default_factory=set)


class Failures:
    def __init__(self, store: Store, route: int) -> None:
        self.pending: list[Failure] = []
        self.failed: dict[int, Failure] = {}
        self._store = store
        self._route = route
        self._numbers = itertools.count()
        self._newer: set[int] = set()
        self._recoverable: set[int] = set()
        self._step: _Step | None = None

    def record(self, error: dict[str, Any]) -> Failure:
        """Queue an error for the client's next wait. One from another worker keeps its id."""
        for failure in self.pending:
            if failure.error["id"] == error.get("id"):
                return failure
        if len(self.pending) == _MAX_PENDING:
            return self.pending[-1]
        self.pending.append(Failure({"id": f"{self._route}.{next(self._numbers)}", **error}))
        return self.pending[-1]

    def blame(self, handles: list[int]) -> Failure | None:
        """The pending failure that bars the use of these storages, if any does."""
        failure = next(filter(None, map(self.failed.get, handles)), None)
        if failure is None or failure in self.pending:
            return failure
        if failure.renewed not in self.pending:
            error = {key: value for key, value in failure.error.items() if key != "id"}
            failure.renewed = self.record({**error, "stale": True})
        return failure.renewed

    def admit(self, effects: Effects) -> bool:
        """Whether the command may run. If not, this has dealt with it."""
        cause = self.blame(effects.reads)
        step = self._step
        if step:
            step.created.update(handle for handle, _ in effects.creates)
            initialises = step.created.intersection(effects.replaces).issuperset(effects.writes)
            if not (initialises or effects.is_upload):
                cause = cause or step.cause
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
        if self._step:
            self._step.cause = self._step.cause or cause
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

    def forget(self, handle: int) -> None:
        self.failed.pop(handle, None)
        self._newer.discard(handle)
        self._recoverable.discard(handle)

    def report(self) -> dict[str, Any]:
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
            self._step = None

    def begin_step(self, gradients: list[int]) -> None:
        cause = self.blame(gradients)
        self._step = _Step(cause, skipped_whole=cause is not None)

    def end_step(self, new_state: list[int]) -> bool:
        """Keep the state that the step made. Returns whether the whole step was skipped."""
        step, self._step = self._step, None
        for handle in new_state if step and step.cause else ():
            # State that was never computed, such as a first momentum, starts from zeros.
            self._newer.discard(handle)
            if handle in self.failed:
                self._recoverable.add(handle)
        return bool(step and step.skipped_whole)
