"""Runs predictions on a thread of their own.

They switch on fake tensors and placeholders, which are state of a thread. Here no signal handler
can see that state or leave it behind, and the caller's modes, profiler and tracer have no part.
"""

import atexit
import gc
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from ... import internals
from ...native.choice import compiled
from ...session.interrupts import uninterrupted

T = TypeVar("T")


class _MetaThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], list[Any], Any]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True, name="remotedev-predict")
        self._starting = threading.Lock()

    def _start(self) -> None:
        if self._starting.acquire(blocking=False):
            self._thread.start()

    def run(self, job: Callable[[], T]) -> T:
        if self._thread.ident is None:
            uninterrupted(self._start)
        elif self._thread.ident == threading.get_ident():
            return job()
        outcome: list[Any] = []
        done = threading.Lock()
        done.acquire()
        self._jobs.put((job, outcome, done))
        while not done.acquire(timeout=0.1):  # A signal that another thread took wakes nobody.
            pass
        if len(outcome) > 1:
            raise outcome.pop()
        return outcome[0]  # type: ignore[no-any-return]

    def _work(self) -> None:
        if native := compiled():
            native.start_predicting()
        with torch.no_grad(), internals.NoTorchFunction():
            while True:
                self._do_next()

    def _do_next(self) -> None:
        job, outcome, done = self._jobs.get()
        try:
            outcome.append(_without_collections(job))
        except BaseException as error:
            outcome += None, error
        del job, outcome  # They hold the caller's tensors.
        done.release()

    def finish(self) -> None:
        """A daemon thread that is inside torch when the interpreter exits aborts the process."""
        if self._thread.is_alive():
            self.run(bool)


_thread = _MetaThread()
run = _thread.run
atexit.register(_thread.finish)
os.register_at_fork(after_in_child=_thread.__init__)  # type: ignore[misc]


def run_brief(job: Callable[[], T]) -> T:
    """For a job that Ctrl-C can wait for. The compiled core spares it the change of thread."""
    native = compiled()
    return (
        uninterrupted(_without_collections, native.call_with_blank_state, job)
        if native
        else run(job)
    )


def _without_collections(job: Callable[..., T], *arguments: Any) -> T:
    """A collection would run the program's finalizers in the middle of the job."""
    collects = gc.isenabled()
    try:
        gc.disable()
        return job(*arguments)
    finally:
        if collects:
            gc.enable()
