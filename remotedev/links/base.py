"""What a session needs from a link."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ..wire.frames import Buffer


class Link(ABC):
    """No method blocks for longer than its timeout, so every wait can end on Ctrl-C."""

    description: str
    batch_size = 768  # The most commands in a batch.
    batch_seconds = 0.00005, 0.004  # How long the first batch after a wait may fill, and any batch.
    sends_cheaply = True  # Whether a message takes microseconds.
    path: list[str] | None = None  # The `sys.path` for the worker, if its machine's is known.
    restart_line: bytes | None = None  # See `bootstrap.restart_line`.
    daemon: dict[str, Any] = {}  # noqa: RUF012 - The options of `worker.host.daemon`, if any.
    is_far = False  # Whether it is worth measuring.
    is_down = False  # Whether it is being redialled, so that silence says nothing of the worker.
    failure = ""  # Why it ended, if it knows.
    worker_spin = 0.0  # How long an idle worker keeps looking for a batch before it sleeps.

    @abstractmethod
    def start(self, on_output: Callable[[bytes], None]) -> None:
        """Start the worker. `on_output` gets what it and its launcher write to stderr."""

    @abstractmethod
    def write(self, buffers: list[Buffer]) -> int:
        """Take as much of one message as fits. Raises OSError once the far end is gone."""

    def wait_writable(self, timeout: float) -> None:  # noqa: B027
        """Only a link that takes less than it is given has anything to wait for."""

    @abstractmethod
    def wait_readable(self, timeout: float, spin: float = 0) -> bool:
        """`spin` is how long it may keep a core busy, because an answer is expected soon."""

    @abstractmethod
    def read_into(self, buffer: memoryview) -> int:
        """Returns 0 if nothing is there yet, and raises EOFError if nothing ever will be."""

    def add_route(self, route: int, other: "Link", check: Callable[[], None]) -> bool:
        """Send frames for `route` straight to the other link's worker, if there is a way."""
        return False

    def start_beats(self, mark: str, seconds: float) -> None:  # noqa: B027
        """Have `mark` written to it for as long as this process lives, even while it is stopped."""

    def is_prompting(self) -> bool:
        """Whether its launcher is waiting for the user to type a secret."""
        return False

    def exit_status(self) -> int | None:
        """After the stream has ended: the launcher's status, if it comes soon."""
        return None

    @abstractmethod
    def close(self, patience: float) -> None:
        """End the worker, by force after `patience` seconds."""

    def abort(self) -> None:
        """Drop the connection at once, as a network would."""
        self.close(0)

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go, without disturbing the parent."""
