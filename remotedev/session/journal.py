"""Remembers how to undo each transaction on the client, until the worker has surely run it."""

import itertools
import math
import weakref
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

from ..wire.messages import Damage

# Gets the storages that have no value, and whether nothing of the transaction ran.
Undo = Callable[[Set[int], bool], None]


@dataclass
class Entry:
    number: int
    # By the object that each restores. Once that is dropped, so is all that its undo holds.
    undos: weakref.WeakKeyDictionary[Any, Undo]
    end: float = math.inf  # Its position in the queue.


class Journal:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._numbers = itertools.count()
        self._acknowledged_at = self._settled_at = 0
        self._doomed: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, undos: dict[Any, Undo], failing_at: int) -> Entry:
        """`failing_at` is the last position at which the worker had an error pending."""
        if failing_at > self._acknowledged_at:
            # This will be skipped, as will all that follow. Only the first undo matters.
            undos = {owner: undo for owner, undo in undos.items() if owner not in self._doomed}
            self._doomed.update(undos)
        entry = Entry(next(self._numbers), weakref.WeakKeyDictionary(undos))
        if undos:
            self.entries[entry.number] = entry
        return entry

    def settle(self, position: int) -> None:
        """No error was pending at this position."""
        if position <= self._settled_at:
            return
        self._settled_at = position
        for entry in list(self.entries.values()):
            if entry.end <= position:
                self.entries.pop(entry.number, None)

    def roll_back(self, damage: Damage, position: int) -> None:
        """`position` is where the errors are acknowledged."""
        failed, skipped = set(damage["failed"]), set(damage["skipped"])
        for number in sorted(skipped.union(damage["broken"]), reverse=True):
            if entry := self.entries.pop(number, None):
                for undo in list(entry.undos.values()):
                    undo(failed, number in skipped)
        self._acknowledged_at = position
        self._doomed.clear()
