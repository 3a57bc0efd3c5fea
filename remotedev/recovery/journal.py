"""What each thread has changed in Python, until the worker has confirmed the ops before it."""

import weakref
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, TypeVar

from torch import Tensor

from ..session.session import Session
from . import partial_writes
from .undo import ABSENT, WHOLE, Undo, saved

T = TypeVar("T")
Change = tuple[Any, Any, Any, Any]  # A container, a key, the old value and the new one.
_MOST_CHANGES = 1_000_000
_PLAIN = frozenset({bool, int, float, str, tuple, type(None)})


class Entry:
    __slots__ = ("end",)
    end: int  # How many commands had been queued when it was made.
    size = 1


class Notice(Entry):
    """For state that cannot be put back. If a failure came before it, `tell` ends the undo."""

    __slots__ = ("tell",)

    def __init__(self, tell: Callable[[Undo], object]) -> None:
        self.tell = tell


def add(session: Session, entry: Entry) -> None:
    thread = session.thread()
    entry.end = session.position()
    session.settle(thread)
    thread.journal.append(entry)
    thread.journal_size += entry.size
    if thread.journal_size > _MOST_CHANGES and not thread.is_capturing:
        session.synchronize()  # Either it confirms them, or it raises what they are waiting for.


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def reachable(roots: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """The dicts and lists in these, at any depth, and the CPU scalars in those."""
    containers, scalars = {id(root): root for root in roots}, []
    while roots:
        values = [x for root in roots for x in _values(root) if type(x) not in _PLAIN]
        scalars += [x for x in values if type(x) is Tensor and x.is_cpu and x.numel() == 1]
        inner = {
            id(x): x for x in values if isinstance(x, (dict, list)) and id(x) not in containers
        }
        containers |= inner
        roots = list(inner.values())
    return list(containers.values()), scalars


class Snapshot:
    def __init__(self, roots: list[Any]) -> None:
        self._containers, self._scalars = reachable(roots)
        self._copies = [dict(x) if isinstance(x, dict) else list(x) for x in self._containers]
        self._numbers = [scalar.item() for scalar in self._scalars]

    def changes(self, session: Session) -> list[Change]:
        pairs = zip(self._scalars, self._numbers, strict=True)
        changes: list[Change] = [(scalar, WHOLE, old, scalar.item()) for scalar, old in pairs]
        for now, copy in zip(self._containers, self._copies, strict=True):
            if len(now) == len(copy) and all(map(is_, _values(now), _values(copy))):
                continue
            if not isinstance(copy, dict):
                old, new = ([saved(x, session) for x in side] for side in (copy, now))
                changes.append((now, WHOLE, old, new))
                continue
            for key in copy.keys() | now.keys():
                if (old := copy.get(key, ABSENT)) is not (new := now.get(key, ABSENT)):
                    changes.append((now, key, saved(old, session), saved(new, session)))
        return changes


class Step(Entry):
    """A call that changes its owner's dicts and lists, such as an optimizer's step."""

    def __init__(self, session: Session, owner: Any, roots: list[Any]) -> None:
        self.session = session
        self.changes: list[Change] = []
        # Once the owner is dropped, nothing here may keep its memory alive.
        self.owner = weakref.ref(owner, lambda _, changes=self.changes: changes.clear())  # type: ignore[misc]
        self._roots = roots
        self.begin()

    def begin(self) -> None:
        self.start, self._snapshot = self.session.position(), Snapshot(self._roots)

    def take_changes(self) -> None:
        self.changes[:] = self._snapshot.changes(self.session)
        self.end, self.size = self.session.position(), len(self.changes)

    def split(self) -> None:
        """Journal the changes so far as a step of their own, and begin again."""
        earlier = type(self)(self.session, self.owner(), [])
        earlier.start, earlier._snapshot = self.start, self._snapshot
        earlier.finish()
        self.begin()

    def finish(self) -> None:
        self.take_changes()
        del self._roots, self._snapshot
        if self.changes:
            add(self.session, self)

    def to_revert(self, undo: Undo) -> list[Change]:
        """It is asked only if the failure came before its end."""
        return self.changes


def run(steps: list[Step], action: Callable[[], T]) -> T:
    """Call `action`, and journal what it changed. There is a step for each worker concerned."""
    try:
        for step in steps:
            step.session.thread().unfinished.append(step)
        return action()
    finally:
        partial_writes.sites.clear()  # What a step made is state, which the next one updates.
        for step in steps:
            if step in (unfinished := step.session.thread().unfinished):
                unfinished.remove(step)
        for step in steps:
            step.finish()
