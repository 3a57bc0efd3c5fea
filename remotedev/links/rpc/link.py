"""A link through `torch.distributed.rpc`, to a relay that the peer runs for this client."""

import contextlib
import functools
import hashlib
import itertools
import json
import pkgutil
import sys
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ...errors import RemoteError
from ...protocol.internals import private
from ...wire.frames import Buffer
from ...wire.importer import Sources
from .. import bootstrap
from ..base import Link

_links: weakref.WeakSet["RpcLink"] = weakref.WeakSet()


def _rpc() -> Any:
    return sys.modules["torch.distributed.rpc"]


def in_world() -> bool:
    module = sys.modules.get("torch.distributed.rpc")
    available = module is not None and module.is_available()
    return available and bool(private("torch.distributed.rpc.api._is_current_rpc_agent_set")())


def peers() -> dict[str, int]:
    """The ranks in this program's RPC world, by name."""
    if not in_world():
        return {}
    agent = private("torch.distributed.rpc.api._get_current_rpc_agent")()
    return {info.name: info.id for info in agent.get_worker_infos()}


@functools.cache
def _relay_package() -> tuple[str, Sources]:
    # Named for its contents, so that clients of different versions can share a peer.
    parts = *bootstrap.SHARED_PARTS, "links"
    plain = json.dumps(bootstrap.package_sources("", *parts), sort_keys=True)
    name = f"_remotedev_relay_{hashlib.sha256(plain.encode()).hexdigest()[:12]}"
    return name, bootstrap.package_sources(name, *parts)


class OnPeer:
    """Pickles as a function of the relay package that the peer was sent."""

    def __init__(self, name: str, *, returns_future: bool = False) -> None:
        self._name = f"{_relay_package()[0]}.links.rpc.{name}"
        if returns_future:
            self._wrapped_async_rpc_function = None  # RPC looks only for its presence.

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)

    def __call__(self) -> None:
        raise NotImplementedError("this function exists only on the peer")


def _released_when_done(future: Any) -> Any:
    """The callback is C code. If it runs at once, torch would swallow a Ctrl-C raised in it."""
    (lock := threading.Lock()).acquire()
    future.add_done_callback(functools.partial(next, iter(lock.release, True)))
    return lock


def wait(future: Any, timeout: float, check: Callable[[], None] = lambda: None) -> Any:
    """`future.wait()`, except that Ctrl-C and `check` can end it."""
    done = _released_when_done(future)
    deadline = time.monotonic() + timeout
    while not future.done():
        check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"an RPC peer did not answer in {timeout:g} s")
        done.acquire(timeout=0.05)
    return future.wait()


class RpcLink(Link):
    """Each call carries bytes out, and its answer carries bytes back, so a read costs one call.

    The relay holds the newest call until it has something to say. An empty call is a poll.
    """

    # A call costs most of a millisecond.
    batch_size, batch_seconds, sends_cheaply = 768, (0.001, 0.008), False
    worker_spin = 0.0  # It would take a core from RPC's own threads.

    def __init__(self, peer: str, timeout: float, on_shutdown: Callable[[], None]) -> None:
        self.on_shutdown = on_shutdown
        _links.add(self)
        self.description = "an RPC peer"
        self.peer = peer
        self.key = uuid.uuid4().hex
        self._timeout = timeout
        self._numbers = itertools.count()
        self._function = OnPeer("relay:exchange", returns_future=True)
        self._unanswered: dict[int, Any] = {}
        self._next_answer = 0
        self._watched: Any = None, None  # A call, and the lock that its answer releases.
        self._chunks: deque[memoryview] = deque()
        self._status: int | None = None
        self._over = False
        self._closing = threading.Lock()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not in_world():
            raise RemoteError("RPC has been shut down")
        return _rpc().rpc_async(self.peer, function, arguments, timeout=0)

    def make_rref(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _rpc().remote(self.peer, function, arguments, timeout=0)

    def start(self, on_output: Callable[[bytes], None]) -> None:
        from . import relay

        self._codec = relay
        self._on_output = on_output
        name, sources = _relay_package()
        # Installing it again would replace the modules that hold the peer's other relays.
        program = f"if {name!r} not in __import__('sys').modules: exec(installer, globals())"
        given = {"installer": bootstrap.installer(), "sources": sources}
        wait(self.call(exec, program, given), self._timeout)
        arguments = self.key, _rpc().get_worker_info().name, bootstrap.PYTHON_ARGUMENTS
        self.path = wait(self.call(OnPeer("relay:start"), *arguments), self._timeout)

    def _exchange(self, payload: Any) -> None:
        number = next(self._numbers)
        try:
            self._unanswered[number] = self.call(self._function, self.key, number, payload)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._over = True
        self._on_output(f"the RPC peer is gone: {error}\n".encode())

    def write(self, buffers: list[Buffer]) -> int:
        """It takes everything. The session's window bounds what is in flight."""
        if self._over:
            raise BrokenPipeError
        self._exchange(self._codec.as_payload(buffers))
        return sum(map(len, buffers))

    def add_route(self, route: int, other: Link, check: Callable[[], None]) -> bool:
        if not isinstance(other, RpcLink):
            return False
        added = self.call(OnPeer("relay:add_route"), self.key, route, other.peer, other.key)
        wait(added, float("inf"), check)
        return True

    def wait_readable(self, timeout: float, spin: float = 0) -> bool:
        call = self._unanswered.get(self._next_answer)
        if call is None or self._chunks or self._over:
            return True  # `read_into` polls, because Ctrl-C here could lose a call's number.
        if timeout and not call.done():
            if call is not self._watched[0]:
                self._watched = call, _released_when_done(call)
            self._watched[1].acquire(timeout=timeout)
        return bool(call.done())

    def read_into(self, buffer: memoryview) -> int:
        if not (self._chunks or self._over or self._unanswered):
            self._exchange(b"")
            return 0
        self._take_answers()
        if not self._chunks:
            if self._over:
                raise EOFError
            return 0
        chunk = self._chunks.popleft()
        count = min(len(chunk), len(buffer))
        buffer[:count] = chunk[:count]
        if count < len(chunk):
            self._chunks.appendleft(chunk[count:])
        return count

    def _take_answers(self) -> None:
        while not (self._chunks or self._over):
            call = self._unanswered.get(self._next_answer)
            if call is None or not call.done():
                return
            del self._unanswered[self._next_answer]
            self._next_answer += 1
            try:
                payload, errors, self._status = call.wait()
            except Exception as error:
                return self._give_up(error)
            if len(payload):
                self._chunks.append(memoryview(self._codec.from_payload(payload)))
            if errors:
                self._on_output(errors)
            self._over |= self._status is not None

    def exit_status(self) -> int | None:
        return self._status

    def close(self, patience: float) -> None:
        if self._closing.acquire(blocking=False):
            with contextlib.suppress(Exception):  # The peer may be gone, and then so is its worker.
                wait(self.call(OnPeer("relay:close"), self.key), patience)
                for call in list(self._unanswered.values()):
                    wait(call, patience)
            self._over = True


def before_shutdown() -> None:
    for link in list(_links):
        link.on_shutdown()
