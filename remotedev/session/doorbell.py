"""Wakes a background thread. Unlike an Event, it takes no lock that Ctrl-C could leave held."""

import queue


class Doorbell:
    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, timeout: float) -> None:
        try:
            self._rings.get(timeout=timeout)
        except queue.Empty:
            return
