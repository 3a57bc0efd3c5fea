"""Runs inside an RPC peer: starts a worker as a child, and relays its frames.

This travels to the peer, which may never have imported remotedev. Pieces of a copy go from
relay to relay, so they never touch the client.
"""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc

from ..protocol.frames import (
    GREETING,
    BadFrame,
    Buffer,
    Frame,
    FrameReader,
    Kind,
    encode,
    to_json,
    unwritten,
)
from .process import ProcessLink

_PROBE_AFTER_SECONDS = 4.0
relays: dict[str, "Relay"] = {}


def as_payload(buffers: list[Buffer]) -> Any:
    """RPC moves a tensor several times faster than long bytes, but short bytes faster still."""
    data = bytearray().join(buffers)
    return torch.frombuffer(data, dtype=torch.uint8) if len(data) > 1 << 15 else data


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
        self._early: dict[int, Any] = {}
        self._next_number = 0
        self._inbound: queue.SimpleQueue[list[Buffer] | None] = queue.SimpleQueue()
        self._outbound: list[Buffer] = []
        self._errors = b""
        self._status: int | None = None
        self._poll: Any = None
        self._last_poll = time.monotonic()
        self._link = ProcessLink([sys.executable, *arguments], "relay")
        self._link.start(self._on_errors)
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._feed, self._drain)]
        for thread in self._threads:
            thread.start()

    def write(self, number: int, payload: Any) -> None:
        with self._lock:  # RPC runs calls out of order.
            self._early[number] = payload
            while self._next_number in self._early:
                self._inbound.put([from_payload(self._early.pop(self._next_number))])
                self._next_number += 1

    def inject(self, kind: int, meta: Buffer, blob: Buffer = b"", _route: int = 0) -> None:
        self._inbound.put(encode(kind, meta, blob))

    def poll(self) -> Any:
        future = self._poll = torch.futures.Future()
        self._last_poll = time.monotonic()
        self._answer()
        return future

    def close(self) -> None:
        self.ended = self.ended or "it was closed"
        self._inbound.put(None)
        self._link.close(5.0)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2.0)

    def _on_errors(self, data: bytes) -> None:
        with self._lock:
            self._errors = (self._errors + data)[-(1 << 20) :]
        self._answer()

    def _answer(self) -> None:
        with self._lock:
            over = self._status is not None
            if self._poll is None or not (self._outbound or self._errors or over):
                return
            future, answer = self._poll, (as_payload(self._outbound), self._errors, self._status)
            self._poll, self._outbound, self._errors = None, [], b""
        future.set_result(answer)

    def _feed(self) -> None:
        with contextlib.suppress(OSError):
            for buffers in iter(self._inbound.get, None):
                while buffers := unwritten(buffers, self._link.write(buffers)):
                    self._link.wait_writable(0.1)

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
            self._pass_on([Frame(Kind.EVENT, 0, to_json(["fatal", str(error)]), b"")])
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
                self._last_poll = time.monotonic()
            elif probe is not None:
                return probe
            elif time.monotonic() - self._last_poll > _PROBE_AFTER_SECONDS:
                return rpc.rpc_async(self._client, int, timeout=0)
        except RuntimeError:
            relays.pop(self._key, None)
            raise EOFError from None
        return None


# What the client and other relays call. `key` names a relay.


def start(key: str, client: str, arguments: list[str]) -> list[str]:
    relays[key] = Relay(key, client, arguments)
    return [entry or "." for entry in sys.path]


def write(key: str, number: int, payload: Any) -> None:
    if relay := relays.get(key):
        relay.write(number, payload)


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def poll(key: str) -> Any:
    return relays[key].poll()


def close(key: str) -> None:
    if relay := relays.get(key):
        relay.close()
        relays.pop(key, None)


def inject(key: str, kind: int, meta: bytes, payload: Any) -> None:
    if relay := relays.get(key):
        relay.inject(kind, meta, from_payload(payload))


def add_route(key: str, route: int, peer: str, peer_key: str) -> None:
    def forward(frame: Frame) -> None:
        arguments = peer_key, frame.kind, bytes(frame.meta), as_payload([frame.blob])
        with contextlib.suppress(RuntimeError):  # The client tells the worker of a lost peer.
            rpc.rpc_async(peer, inject, arguments, timeout=0)

    relays[key].routes[route] = forward
