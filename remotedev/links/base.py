"""What a session needs from a link."""

from collections.abc import Callable
from typing import Protocol

from ..protocol.frames import Buffer


class Link(Protocol):
    """No method blocks for longer than its timeout, so every wait can end on Ctrl-C."""

    description: str
    path: list[str] | None  # The `sys.path` for the worker, if its machine's is known.
    batch_sizes: tuple[int, int]  # Commands in the first batch after a wait, and at most.
    worker_spin: float  # How long an idle worker keeps looking for a batch before it sleeps.

    def start(self, on_output: Callable[[bytes], None]) -> None:
        """Start the worker. `on_output` gets what it and its launcher write to stderr."""

    def write(self, buffers: list[Buffer]) -> int:
        """Take as much of one message as fits. Raises OSError once the far end is gone."""

    def wait_writable(self, timeout: float) -> None: ...

    def wait_readable(self, timeout: float, spin: float = 0) -> bool:
        """`spin` is how long it may keep a core busy, because an answer is expected soon."""

    def read_into(self, buffer: memoryview) -> int:
        """Returns 0 if nothing is there yet, and raises EOFError if nothing ever will be."""

    def exit_status(self) -> int | None:
        """After the stream has ended: the launcher's status, if it comes soon."""

    def close(self, patience: float) -> None:
        """End the worker, by force after `patience` seconds."""

    def disown(self) -> None:
        """In a forked child: let go, without disturbing the parent."""
