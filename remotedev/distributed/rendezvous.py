"""The ranks' clients tell each other things through torch's store, and Ctrl-C ends the wait."""

import itertools
import json
import time
from typing import Any

from ..errors import ConnectError


class Rendezvous:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._rounds = itertools.count()

    def exchange(self, said: dict[int, Any]) -> dict[int, Any]:
        number, store = next(self._rounds), self._store
        keys = [f"remotedev/{number}/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], json.dumps(said[self._rank]))
        deadline = time.monotonic() + self._timeout
        while not store.check(keys):
            if time.monotonic() > deadline:
                absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
                raise ConnectError(
                    f"ranks {absent} did not join their process group in {self._timeout:g} s. "
                    "Every rank must take part in a group's first call."
                )
            time.sleep(0.005)
        heard = {rank: json.loads(store.get(key)) for rank, key in enumerate(keys)}
        self._linger(number)
        return heard

    def _linger(self, name: int) -> None:
        """Rank 0 may hold the store, so it must not fail before the others have read why."""
        key, deadline = f"remotedev/{name}/read", time.monotonic() + 5
        self._store.add(key, 1)
        while (
            not self._rank and self._store.add(key, 0) < self._size and time.monotonic() < deadline
        ):
            time.sleep(0.005)

    def note_sends(self, lane: tuple[int, int], count: int) -> None:
        """`lane` is the peer and the tag."""
        self._store.add(f"remotedev/sent/{self._rank}/{lane[0]}/{lane[1]}", count)

    def sends_from(self, peer: int, tag: int) -> int:
        return int(self._store.add(f"remotedev/sent/{peer}/{self._rank}/{tag}", 0))

    def decline(self) -> None:
        reason = "it left without taking part in the group's first call, as every rank must"
        self._store.set(f"remotedev/{next(self._rounds)}/{self._rank}", json.dumps([None, reason]))
