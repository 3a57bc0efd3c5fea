"""A link that redials when its connection drops, and goes on from the very byte."""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ..doorbell import Doorbell
from ..wire.frames import GREETING, Buffer
from ..wire.sequencing import GONE, Stream
from . import bootstrap, diagnosis
from .base import Link

_TICK_SECONDS = 0.2
_SLACK_SECONDS = 5.0
_END_SECONDS = 0.4
_LONGEST_PAUSE = 5.0
_SEGMENT_BYTES = 1 << 18
# Sites ban an address after about five. It takes two to try with and without a shared connection.
_MOST_REFUSALS = 2


class _Gone(Exception):
    """The far side has no worker for us."""


class ResumingLink(Link):
    def __init__(
        self,
        dial: Callable[[int], Link],
        seconds: float,
        timeout: float,
        heartbeat: float,
        keeping: Mapping[str, Any] | None = None,
    ) -> None:
        """`dial(n)` makes the link for the nth redial, or for 0 the first connection.

        `keeping` has the daemon's options for a worker that outlives its client.
        """
        self._link = first = dial(0)
        self.description, self.restart_line = first.description, first.restart_line
        self.worker_spin = first.worker_spin
        self.is_far = first.is_far
        path = f"/tmp/remotedev-{secrets.token_hex(8)}/socket"
        self.daemon = {"socket": path, "secret": secrets.token_hex(32), "seconds": seconds}
        self._dial, self._seconds, self._timeout = dial, seconds, timeout
        self._longest_silence = min(10.0, heartbeat / 2)
        # The daemon's count starts a little after ours, so that it is there for our last try.
        self.daemon |= {"silence": self._longest_silence + _SLACK_SECONDS, "keep": 0}
        self.daemon |= {"beat": f"<{secrets.token_hex(12)}>\n", **(keeping or {})}
        self._stream = Stream()
        self._lock = threading.RLock()
        self._scratch = memoryview(bytearray(_SEGMENT_BYTES))
        self._arrived: deque[memoryview] = deque()
        self._noise: bytes | None = b""  # The end of what came before the greeting.
        self._was_heard = self._is_closed = False
        self._work, self._news = Doorbell(), Doorbell()
        self._tender = threading.Thread(target=self._tend, daemon=True, name="remotedev-link")

    def start(self, on_output: Callable[[bytes], None]) -> None:
        self._on_output = on_output
        self._link.start(on_output)
        self._tender.start()

    # What the session sees

    def write(self, buffers: list[Buffer]) -> int:
        if self._noise is not None:
            return self._link.write(buffers)
        with self._lock:
            if self.failure:
                raise BrokenPipeError
            self._pump()
            if self.is_down or self._stream.is_backlogged:
                return 0
            segment = memoryview(buffers[0])[:_SEGMENT_BYTES]
            self._stream.send(segment)
            self._pump()
            return len(segment)

    def _pump(self) -> None:
        try:
            while not self.is_down and (buffers := self._stream.outgoing()):
                if not (count := self._link.write(buffers)):
                    return self._work.ring()
                self._stream.wrote(count)
        except OSError:
            self._drop()

    def wait_writable(self, timeout: float) -> None:
        if self.is_down:
            time.sleep(timeout)
        else:
            self._link.wait_writable(timeout)

    def wait_readable(self, timeout: float, spin: float = 0) -> bool:
        if self._arrived or self.failure or self._stream.has_ended:
            return True
        if self.is_down:
            self._news.wait(timeout)
            return bool(self.failure)
        return self._link.wait_readable(timeout, spin)

    def read_into(self, buffer: memoryview) -> int:
        with self._lock:
            if not self._arrived:
                self._receive()
            filled = 0
            while self._arrived and filled < len(buffer):
                chunk = self._arrived.popleft()
                count = min(len(chunk), len(buffer) - filled)
                buffer[filled : filled + count] = chunk[:count]
                filled += count
                if count < len(chunk):
                    self._arrived.appendleft(chunk[count:])
            return filled

    def _receive(self) -> None:
        if self.failure or self._stream.has_ended:
            raise EOFError
        try:
            data = self._scratch[: 0 if self.is_down else self._link.read_into(self._scratch)]
        except (EOFError, OSError):
            if self._noise is not None or self._is_closed:
                raise
            return self._drop()
        self._was_heard |= bool(data)
        if self._noise is not None:
            seen = self._noise + data
            _, greeting, rest = seen.partition(GREETING)
            self._noise = None if greeting else seen[-len(GREETING) :]
            if greeting:
                self._start_beats()
            self._arrived.append(data[: len(data) - len(rest)])
            data = data[len(data) - len(rest) :]
        if data:
            self._arrived += self._stream.feed(data)
            self._pump()

    def _start_beats(self) -> None:
        self._link.start_beats(self.daemon["beat"], self.daemon["silence"] / 6)

    def exit_status(self) -> int | None:
        deadline = time.monotonic() + _END_SECONDS
        # The daemon ends once it knows that we have its last byte.
        with self._lock, contextlib.suppress(EOFError, OSError):
            while self._noise is None and time.monotonic() < deadline:
                if self._arrived or self.is_down or self._stream.has_ended:
                    break
                if self._link.wait_readable(_TICK_SECONDS):
                    self._receive()
        status = None if self.is_down else self._link.exit_status()
        return self._stream.status if self._stream.has_ended else status

    def close(self, patience: float) -> None:
        self._is_closed = True
        self._work.ring()
        if self._tender.is_alive():
            self._tender.join(2.0)
        if not self.is_down:
            self._link.close(patience)

    def disown(self) -> None:
        self._link.disown()

    # Redialling

    def _drop(self) -> None:
        self.is_down = True
        self._work.ring()

    def _tend(self) -> None:
        silence, clock = 0.0, _Clock()
        while not (self._is_closed or self.failure or self._stream.has_ended):
            if self.is_down:
                self._redial()
                silence, clock = 0.0, _Clock()
            elif self._noise is not None:
                self._work.wait(_TICK_SECONDS)
                clock.tick()
            else:
                with self._lock:
                    self._pump()
                    is_writing = bool(self._stream.outgoing())
                    was_heard, self._was_heard = self._was_heard, False
                (self._link.wait_writable if is_writing else self._work.wait)(_TICK_SECONDS)
                passed = clock.tick()
                silence = 0 if was_heard or self._link.wait_readable(0) else silence + passed
                if silence > self._longest_silence:
                    self._drop()

    def _redial(self) -> None:
        with self._lock:
            self._link.abort()
        if not self._seconds:
            self.failure = "the link is cut"
            return self._news.ring()
        self._on_output(
            f"remotedev: the link to {self.description} dropped. Reconnecting for up to "
            f"{self._seconds:g} s, while its worker keeps your tensors.\n".encode()
        )
        clock, attempts, refusals, output = _Clock(), 0, 0, bytearray()
        try:
            while clock.total < self._seconds and not self._is_closed:
                attempts += 1
                output.clear()
                if self._attempt(self._dial(attempts), clock, output):
                    return
                refusals += diagnosis.is_refusal(output.decode(errors="replace"))
                if refusals == _MOST_REFUSALS:
                    break
                until = clock.total + min(_LONGEST_PAUSE, 0.1 * 2 ** min(attempts, 10))
                while clock.total < min(until, self._seconds) and not self._is_closed:
                    self._work.wait(_TICK_SECONDS / 2)
                    clock.tick()
            said = output.decode(errors="replace").strip()[-500:]
            outcome = f"{self._seconds:g} s of redialling failed"
            if refusals == _MOST_REFUSALS:
                outcome = "ssh could not log in again. Check that your key or agent still works"
            self.failure = f"the link is cut, and {outcome}" + (f" ({said})" if said else "")
        except _Gone:
            self.failure = (
                "its link dropped, and it was gone when we got back. It may have ended after "
                f"reconnect={self._seconds:g} s or by `remotedev stop`, another client may have "
                "attached, or the host name may lead to another machine"
            )
        finally:
            self._news.ring()

    def _attempt(self, link: Link, clock: "_Clock", output: bytearray) -> bool:
        deadline, heard = min(clock.total + self._timeout, self._seconds), b""
        line = bootstrap.rejoining_line(self.daemon["socket"], self.daemon["secret"])
        unsent = [line, *filter(None, [link.restart_line])]
        space = memoryview(bytearray(1))  # What follows the greeting is the session's to read.
        try:
            link.start(
                lambda data: (self._on_output if link is self._link else output.extend)(data)
            )
        except OSError as error:
            output += str(error).encode()
            return False
        try:
            while clock.total < deadline and not self._is_closed and not heard.endswith(GREETING):
                if unsent and (unsent[1:] or not link.restart_line or bootstrap.RESTARTED in heard):
                    link.write([unsent.pop()])  # It is short enough for any pipe.
                if link.wait_readable(_TICK_SECONDS) and link.read_into(space):
                    heard = heard[-256:] + space
                if heard.endswith(GONE):
                    raise _Gone
                # The host would count each prompt that we end as a failed login.
                if link.is_prompting():
                    deadline = min(clock.total + self._timeout, self._seconds)
                clock.tick()
        except (EOFError, OSError):
            link.exit_status()  # Lets its last output arrive.
        finally:
            if not (is_back := heard.endswith(GREETING)):
                link.abort()
        if is_back:
            with self._lock:
                self._stream.restart()
                self._link, self.is_down = link, False
                self._start_beats()
        return is_back


class _Clock:
    """Counts only the time that its thread saw pass: the machine may have been asleep."""

    def __init__(self) -> None:
        self.total, self._last = 0.0, time.monotonic()

    def tick(self) -> float:
        passed, self._last = min(time.monotonic() - self._last, 1.0), time.monotonic()
        self.total += passed
        return passed
