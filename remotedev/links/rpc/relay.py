"""Runs inside an RPC peer: starts a worker as a child, and relays its frames.

This travels to the peer, which may never have imported remotedev. Pieces of a copy go from
relay to relay, so they never touch the client.
"""

import contextlib
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc

from ...wire.frames import GREETING, BadFrame, Buffer, Frame, FrameReader, Kind, encode, unwritten
from ...wire.messages import Fatal
from ..process import ProcessLink

_PROBE_AFTER_SECONDS = 4.0
relays: dict[str, "Relay"] = {}


def as_payload(buffers: list[Buffer]) -> Any:
    """RPC moves a tensor several times faster than long bytes, but short bytes faster still."""
    if sum(map(len, buffers)) <= 1 << 15:
        return b"".join(buffers)
    return torch.frombuffer(bytearray().join(buffers), dtype=torch.uint8)


def from_payload(payload: Any) -> Buffer:
    if not isinstance(payload, torch.Tensor):
        return memoryview(payload)
    data = bytearray(len(payload))
    torch.frombuffer(data, dtype=torch.uint8).copy_(payload)
    return data


class Relay:
    def __init__(self, key: str, client: str, arguments: list[str]) -> None:
        self.routes: dict[int, Callable[[Frame], None]] = {}
        self.ended: str | None = None
        self._key = key
        self._client = client
        self._lock = threading.Lock()
        self._early: dict[int, tuple[Any, Any]] = {}
        self._next_number = 0
        self._inbound: queue.SimpleQueue[list[Buffer] | None] = queue.SimpleQueue()
        self._backlog = 0  # What `_inbound` holds, and what is being written from it.
        self._outbound: list[Buffer] = []
        self._errors = b""
        self._status: int | None = None
        self._calls: deque[Any] = deque()
        self._last_call = time.monotonic()
        self._link = ProcessLink([sys.executable, *arguments], "relay")
        self._link.start(self._on_errors)
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._feed, self._drain)]
        for thread in self._threads:
            thread.start()

    def exchange(self, number: int, payload: Any) -> Any:
        future: Any = torch.futures.Future()
        self._last_call = time.monotonic()
        with self._lock:  # RPC runs calls out of order.
            self._early[number] = from_payload(payload), future
            while self._next_number in self._early:
                data, call = self._early.pop(self._next_number)
                self._next_number += 1
                self._calls.append(call)
                if len(data):
                    self._write([data])
        self._answer()
        return future

    def inject(self, notice: Buffer, blob: Buffer) -> None:
        buffers = encode(Kind.NOTICE, notice, blob)
        with self._lock:
            self._write(buffers)

    def _write(self, buffers: list[Buffer]) -> None:
        """Call it with the lock. What the pipe has no room for is left to a thread."""
        with contextlib.suppress(OSError):
            if not self._backlog:
                buffers = unwritten(buffers, self._link.write(buffers))
            if buffers:
                self._backlog += 1
                self._inbound.put(buffers)

    def close(self) -> None:
        self.ended = self.ended or "it was closed"
        self._inbound.put(None)
        self._link.close(5.0)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2.0)
        self._answer()

    def _on_errors(self, data: bytes) -> None:
        with self._lock:
            self._errors = (self._errors + data)[-(1 << 20) :]
        self._answer()

    def _answer(self) -> None:
        """Answer the calls in order. The newest is kept until there is news."""
        answers = []
        with self._lock:
            over = self._status is not None
            if over and self._key not in relays:  # The calls before these will not come.
                self._calls.extend(call for _, call in self._early.values())
                self._early.clear()
            while len(self._calls) > (0 if self._outbound or self._errors or over else 1):
                news = as_payload(self._outbound), self._errors, self._status
                answers.append((self._calls.popleft(), news))
                self._outbound, self._errors = [], b""
        for call, news in answers:
            call.set_result(news)

    def _feed(self) -> None:
        with contextlib.suppress(OSError):
            for buffers in iter(self._inbound.get, None):
                while buffers := unwritten(buffers, self._link.write(buffers)):
                    self._link.wait_writable(0.1)
                with self._lock:
                    self._backlog -= 1

    def _drain(self) -> None:
        reader, greeted, probe = FrameReader(greeted=False), False, None
        try:
            while True:
                if self._link.wait_readable(1.0):
                    frames = reader.advance(self._link.read_into(reader.space()))
                    with self._lock:
                        if reader.greeted and not greeted:
                            self._outbound.append(GREETING)
                            greeted = True
                    self._pass_on(frames)
                probe = self._check_client(probe)
        except BadFrame as error:
            self._pass_on([Frame(Kind.EVENT, 0, Fatal(str(error)).as_json(), b"")])
        except (EOFError, OSError):
            pass
        self.ended = self.ended or "its worker ended"
        self._inbound.put(None)
        self._link.close(5.0)
        self._status = self._link.exit_status() or 0
        self._answer()

    def _pass_on(self, frames: list[Frame]) -> None:
        for frame in frames:
            if frame.route in self.routes:
                self.routes[frame.route](frame)
            else:
                with self._lock:
                    self._outbound += encode(frame.kind, frame.meta, frame.blob, frame.route)
        self._answer()

    def _check_client(self, probe: Any) -> Any:
        """A dead client fails a call. One that is only stopped never answers, and may come back."""
        try:
            if probe is not None and probe.done():
                probe.wait()
                self._last_call = time.monotonic()
            elif probe is not None:
                return probe
            elif time.monotonic() - self._last_call > _PROBE_AFTER_SECONDS:
                return rpc.rpc_async(self._client, int, timeout=0)
        except RuntimeError:
            relays.pop(self._key, None)
            raise EOFError from None
        return None


# What the client and other relays call. `key` names a relay.


def start(key: str, client: str, arguments: list[str]) -> list[str]:
    relays[key] = Relay(key, client, arguments)
    return [entry or "." for entry in sys.path]


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def exchange(key: str, number: int, payload: Any) -> Any:
    if relay := relays.get(key):
        return relay.exchange(number, payload)
    ended: Any = torch.futures.Future()
    ended.set_result((b"", b"", 0))
    return ended


def close(key: str) -> None:
    if relay := relays.pop(key, None):
        relay.close()


def inject(key: str, notice: bytes, payload: Any) -> None:
    if relay := relays.get(key):
        relay.inject(notice, from_payload(payload))


def add_route(key: str, route: int, peer: str, peer_key: str) -> None:
    def forward(frame: Frame) -> None:
        arguments = peer_key, bytes(frame.meta), as_payload([frame.blob])
        with contextlib.suppress(RuntimeError):  # The client tells the worker of a lost peer.
            rpc.rpc_async(peer, inject, arguments, timeout=0)

    relays[key].routes[route] = forward
