"""Wakes a waiting thread. Its source is also sent to the worker.

Ctrl-C can leave an Event's lock held. `SimpleQueue.get` can wait for ever if its timeout passes
before it starts to wait, as happens on a busy machine. A bare lock has neither fault.
"""

import threading


class Doorbell:
    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self, *_: object) -> None:
        try:
            self._silent.release()
        except RuntimeError:  # It has rung already.
            return

    def wait(self, timeout: float) -> None:
        self._silent.acquire(timeout=timeout)
