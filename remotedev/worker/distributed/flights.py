"""Collectives that run beside later commands.

One is joined when the program waits for it, or when a command needs one of its storages. So the
values are those of running it in its turn, and its failure has a fixed place in the queue.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from ...wire.messages import Collective, ErrorReport
from ..failures import Effects, Failures
from .member import Refused

Fail = Callable[[Exception, str, Effects | None], ErrorReport]


class Flight:
    def __init__(
        self,
        command: Collective,
        effects: Effects,
        thread: int,
        deliver: Callable[[Any], None] | None,
    ) -> None:
        self.command, self.effects, self.thread, self.deliver = command, effects, thread, deliver
        self.writes, self.uses = set(effects.writes), {*effects.reads, *effects.writes}
        self.outcome: Future[Any] = Future()  # On NCCL, it is the event that ends the work.

    def run(self, job: Callable[[], Any]) -> None:
        """On this thread."""
        try:
            self.outcome.set_result(job())
        except Exception as error:
            self.outcome.set_exception(error)

    def has_succeeded(self) -> bool:
        if not self.outcome.done() or self.outcome.exception():
            return False
        return self.outcome.result() is None or bool(self.outcome.result().query())


class Flights:
    def __init__(self, failures: Failures, fail: Fail) -> None:
        self.flying: list[Flight] = []
        self._failures, self._fail = failures, fail

    def add(self, flight: Flight, *, is_asynchronous: bool) -> None:
        self._join(each for each in self.flying if each.has_succeeded())  # Nobody may ever wait.
        self.flying.append(flight)
        if not is_asynchronous:
            self._join([flight])

    def earlier(self) -> list["Future[Any]"]:
        """The outcomes that this thread has yet to learn."""
        return [each.outcome for each in self.flying if each.thread == self._failures.thread]

    def has_ended(self, number: int) -> bool:
        return all(
            each.has_succeeded() or (each.outcome.done() and each.outcome.exception())
            for each in self.flying
            if each.command.number == number
        )

    def join(self, numbers: list[int]) -> None:
        self._join(each for each in self.flying if each.command.number in numbers)

    def join_for(self, effects: Effects) -> None:
        self._join(
            each
            for each in self.flying
            if not (each.writes.isdisjoint(effects.reads) and each.uses.isdisjoint(effects.writes))
        )

    def join_all(self) -> None:
        """Another thread's failure is left for that thread."""
        thread = self._failures.thread
        self._join(e for e in self.flying if e.thread == thread or not e.outcome.exception())

    def release(self, handle: int) -> None:
        """Before a free, so that the memory does come back. Any thread may have queued that."""
        self._join(e for e in self.flying if handle in e.uses and not e.outcome.exception())
        for each in self.flying:
            if handle in each.writes:
                each.effects.writes[:] = [other for other in each.effects.writes if other != handle]

    def _join(self, flights: Iterable[Flight]) -> None:
        landed = [self._land(flight) for flight in list(flights)]
        if not all(landed):
            self.join_all()  # The same error may have stopped them, and should be raised once.

    def _land(self, flight: Flight) -> bool:
        failures, effects = self._failures, flight.effects
        self.flying.remove(flight)
        try:
            end = flight.outcome.result()
            if flight.deliver:
                flight.deliver(end)
                failures.succeeded(effects)
                return True
        except Refused as refusal:
            failures.record(refusal.error)
        except Exception as problem:
            self._fail(problem, flight.command.name, None)
        assert failures.pending
        failures.skip(effects, failures.pending)
        for handle in effects.replaces if flight.command.is_fresh else ():
            failures.invalidate(handle)
        return False
