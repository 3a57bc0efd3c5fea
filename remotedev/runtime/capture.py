"""`Graph` and `graph`, after `torch.cuda.CUDAGraph`: a captured step replays with one message."""

import contextlib
import itertools
from typing import Any

from ..errors import RemoteError
from ..ops import settings
from ..session.connection import Ticket
from ..tensors import targets
from ..tensors.targets import Target
from ..wire.messages import BeginCapture, EndCapture, Replay

__all__ = ["Graph", "graph", "graph_pool_handle", "is_current_stream_capturing"]

_next_pool = itertools.count(1).__next__


def graph_pool_handle() -> tuple[int, int]:
    """Graphs that are captured with the same one may share memory on a GPU."""
    return 0, _next_pool()


def is_current_stream_capturing() -> bool:
    return any(session.thread().is_capturing for session in targets.open_sessions())


class Graph:
    """Captured ops do not run until `replay`, which reads and writes the very same tensors."""

    def __init__(self, *_: Any, **__: Any) -> None:
        """It accepts `CUDAGraph`'s options, which only tune a local driver."""
        self._ticket: Ticket | None = None
        self._is_whole = False
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: Any = None, *_: Any, **__: Any) -> None:
        """It captures this thread's work on the current device's worker, and no other."""
        if self._ticket:
            raise RemoteError(
                "this graph has been captured already. Call reset(), or make another."
            )
        if is_current_stream_capturing():
            raise RemoteError("a capture is under way already. End it before you start another.")
        self._pool = pool or self._pool
        self._target: Target = targets.resolve()
        session, request = (
            self._target.session,
            BeginCapture(str(self._target.device), self._pool[1]),
        )
        session.synchronize()  # An earlier error is not the capture's.
        self._ticket = session.request(request)
        others = (other for other in targets.open_sessions() if other is not session)
        self._elsewhere = {other: other.ops(other.thread()) for other in others}
        session.thread().is_capturing = True

    def capture_end(self) -> None:
        if not self._ticket or self._is_whole:
            raise RemoteError("capture_end() needs an earlier capture_begin()")
        ticket, self._ticket = self._ticket, None
        session = self._target.session
        session.thread().is_capturing = False
        session.ask(EndCapture())
        for other, ops in self._elsewhere.items():
            if other.ops(other.thread()) != ops:
                raise RemoteError(
                    f"the capture was on {self._target}, so the ops on worker {other.name!r} ran "
                    "and were not captured. Make their device the current one first."
                )
        session.synchronize()
        self._ticket, self._is_whole = ticket, True

    def replay(self) -> None:
        if not (self._ticket and self._is_whole):
            raise RemoteError("this graph holds no finished capture. Capture one with graph().")
        session = self._target.session
        session.refuse_in_capture("replaying a graph")
        settings.follow_all()
        session.submit(Replay(self._ticket.handle))
        session.flush()
        session.throttle()

    def reset(self) -> None:
        self._ticket, self._is_whole = None, False

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        """The worker has done so at the end of the capture."""

    def register_generator_state(self, generator: Any) -> None:
        """The worker registers every generator that the capture used."""


class graph:
    """Captures its block into `cuda_graph`. `stream` only says on which device."""

    def __init__(
        self, cuda_graph: Graph, pool: Any = None, stream: Any = None, *_: Any, **__: Any
    ) -> None:
        self._graph, self._pool, self._stream = cuda_graph, pool, stream

    def __enter__(self) -> None:
        with targets.visiting(self._stream and self._stream.device):
            self._graph.capture_begin(self._pool)

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            return self._graph.capture_end()
        with contextlib.suppress(Exception):  # The block's own error says more.
            self._graph.capture_end()
        self._graph.reset()
