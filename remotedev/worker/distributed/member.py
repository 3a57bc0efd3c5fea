"""One worker's place in a group: Gloo for every vote and for CPUs, and NCCL between GPUs."""

import concurrent.futures
import contextlib
import datetime
import json
import os
import re
import socket
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import interfaces
from ...protocol import internals
from ...protocol.tensors import from_bytes, to_bytes
from ...wire.messages import ErrorReport, JoinGroup
from .mesh import Mesh, describe_host

_LOOK_SECONDS = 0.2
_NCCL_GRACE_SECONDS = 5.0
_OF_THE_NETWORK = re.compile(r"transport|onnection|imed? ?out|closure")
_NOTE_BYTES = 1 << 13
_MOST_UNSENT_BYTES = 256 << 20
_dist: Any = torch.distributed
_abandoned: list[Any] = []  # Dropping an engine would wait for its stuck work.


class Refused(Exception):
    """Nothing was exchanged, for a reason that every rank concerned has learned."""

    def __init__(self, error: Any) -> None:
        self.error = error


def _note(value: Any) -> Tensor:
    data = bytearray(json.dumps(value).encode().ljust(_NOTE_BYTES))
    return from_bytes(data, torch.uint8, (_NOTE_BYTES,))


def _read_note(note: Tensor) -> Any:
    return json.loads(to_bytes(note))


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def describe(name: str, device: str) -> dict[str, Any]:
    if not torch.distributed.is_available():
        raise RuntimeError("the worker's torch was built without torch.distributed")
    has_nccl = device.startswith("cuda") and torch.distributed.is_nccl_available()
    return describe_host() | {"name": name, "has_nccl": has_nccl}


class Member:
    def __init__(self, is_local: bool, heartbeat: float, give_up: Callable[[str], object]) -> None:
        self.mesh = Mesh(is_local, heartbeat)
        self.nccl: Any = None
        self._give_up = give_up
        self._store_socket: socket.socket | None = None
        self._broken: ErrorReport | None = None
        self._in_flight: list[Any] = []  # NCCL's latest work.
        self._unsent: deque[tuple[Any, int]] = deque()
        self._helpers: dict[Any, concurrent.futures.ThreadPoolExecutor] = {}
        weakref.finalize(self, self.mesh.close, in_good_order=True)

    def host_store(self, address: str) -> int:
        self._store_socket = socket.create_server((address, 0))
        return int(self._store_socket.getsockname()[1])

    def join(self, request: JoinGroup) -> None:
        self.rank, self.names = request.rank, request.names
        self.size, self.device = len(request.names), torch.device(request.device)
        timeout = datetime.timedelta(seconds=request.timeout)
        hosting = {"master_listen_fd": self._store_socket.detach()} if self._store_socket else {}
        options: Any = {"timeout": datetime.timedelta(seconds=40), "wait_for_workers": False}
        self._store = _dist.TCPStore(*request.store, self.size, bool(hosting), **options | hosting)
        place = self.rank, self.size
        self.gloo = internals.gloo_group(
            self._prefixed("gloo"), *place, request.address, options["timeout"], timeout
        )
        self._store.set_timeout(timeout)
        if request.uses_nccl:
            names = {address: name for name, address in interfaces.addresses().items()}
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={names[request.address]}")
            self.nccl = internals.nccl_group(self._prefixed("nccl"), *place, timeout)
        in_flight, give_up = self._in_flight, self._give_up

        def on_loss() -> None:
            time.sleep(_NCCL_GRACE_SECONDS * bool(in_flight))
            if not all(
                work.is_completed() for work in in_flight[:]
            ):  # The GPU would wait for ever.
                give_up("another worker of its group was lost in the middle of a collective")
                os._exit(1)

        self.mesh.watch(on_loss)

    def _prefixed(self, name: str) -> Any:
        return _dist.PrefixStore(name, self._store)

    def _report(self, error: ErrorReport | None) -> Any:
        """An error as the other ranks see it, short enough for a note."""
        if error is None:
            return None
        origin = error.get("on", "")
        brief = {key: value for key, value in error.items() if key in ("id", "op")}
        return brief | {
            "classes": error["classes"][:6],
            "message": error["message"][:600],
            "on": origin if " (rank " in origin else f"{self.names[self.rank]} (rank {self.rank})",
        }

    def vote(self, error: ErrorReport | None, description: str) -> None:
        """Every rank takes part. Raises Refused on all, unless all are ready for the same call."""
        mark = zlib.crc32(description.encode())
        ballot = torch.tensor([error is not None, mark, -mark], dtype=torch.int64)
        options = internals.collective_options("all_reduce", "MAX")
        self.finish(lambda: self.gloo.allreduce([ballot], options))
        if ballot.tolist() == [0, mark, -mark]:
            return
        notes, own = [_note(None) for _ in self.names], _note([self._report(error), description])
        self.finish(lambda: self.gloo.allgather([notes], [own]))
        errors, calls = zip(*map(_read_note, notes), strict=True)
        listed = "; ".join(f"rank {rank}: {call}" for rank, call in enumerate(calls))
        mismatch = (
            f"the ranks called different collectives ({listed}). Make the same calls on each."
        )
        unequal = {"classes": [["builtins", "RuntimeError"]], "message": mismatch}
        raise Refused(error or next(filter(None, errors), unequal))

    def finish(self, start: Callable[[], Any]) -> None:
        """Start one of Gloo's collectives, and wait for it for as long as the peers live."""
        self._require_peers(range(self.size))
        work = start()

        def is_done() -> bool:
            with contextlib.suppress(
                RuntimeError
            ):  # For its timeout, or an error that comes again.
                work.wait(datetime.timedelta(seconds=_LOOK_SECONDS))
            return bool(work.is_completed() and work.wait())

        self._await(is_done, range(self.size))

    def finish_on_gpu(self, start: Callable[[], Any]) -> None:
        torch.cuda.set_device(self.device)
        self._in_flight[:] = [start()]
        self._in_flight[0].wait()  # It is the stream that waits.

    def _await(self, is_done: Callable[[], bool], peers: Any) -> None:
        try:
            while not is_done():
                self._require_peers(peers)
        except RuntimeError as error:
            time.sleep(_LOOK_SECONDS)  # The mesh may be about to say who it was.
            self._require_peers(peers)
            if not _OF_THE_NETWORK.search(str(error)):  # Such as a dtype, which every rank refuses.
                raise
            raise self._break(f"a worker of the group left, or never came: {error}") from None

    def _require_peers(self, peers: Any) -> None:
        if self._broken:
            raise Refused(self._broken)
        for rank, reason in self.mesh.lost.copy().items():
            if rank in peers:
                raise self._break(f"worker {self.names[rank]!r} (rank {rank}) was lost: {reason}")

    def _break(self, reason: str) -> Refused:
        message = f"{reason}. This process group cannot be used again."
        self._broken = {"classes": [["remotedev", "WorkerLost"]], "message": message}
        _abandoned.append(self.gloo)
        self.mesh.close(in_good_order=False)
        return Refused(self._broken)

    # Between two ranks. Gloo cannot be waited for in parts here, so threads do the waiting.

    def _aside(self, lane: Any, job: Callable[[], Any]) -> "concurrent.futures.Future[Any]":
        if lane not in self._helpers:
            self._helpers[lane] = concurrent.futures.ThreadPoolExecutor(1)
        return self._helpers[lane].submit(job)

    def _result(self, future: "concurrent.futures.Future[Any]", peers: Any) -> Any:
        def is_done() -> bool:
            for each in concurrent.futures.wait([future], _LOOK_SECONDS).done:
                each.result()  # It may raise.
                return True
            return False

        self._await(is_done, peers)
        return future.result()

    def send(self, data: Tensor | None, error: ErrorReport | None, peer: int, tag: int) -> None:
        """It does not wait for the receiver, so two ranks may send to each other first."""
        self._require_peers([peer])
        parts = [] if data is None or error else [as_bytes(data.to("cpu", copy=True))]
        nbytes = sum(map(len, parts))
        parts = [_note([self._report(error), nbytes]), *parts[: bool(nbytes)]]
        works = [self.gloo.send([part], peer, tag) for part in parts]
        self._unsent.append((self._aside(peer, lambda: [work.wait() for work in works]), nbytes))
        self.flush(_MOST_UNSENT_BYTES)

    def flush(self, allowed_bytes: int = -1) -> None:
        unsent = self._unsent
        while unsent and (
            unsent[0][0].done() or sum(n for _, n in list(unsent)[:-1]) > allowed_bytes
        ):
            self._result(unsent.popleft()[0], range(self.size))

    def receive(self, peer: int, tag: int) -> Tensor:
        def job() -> Any:
            self.gloo.recv([note := _note(None)], peer, tag).wait()
            error, nbytes = _read_note(note)
            data = torch.empty(nbytes, dtype=torch.uint8)
            if nbytes:
                self.gloo.recv([data], peer, tag).wait()
            return error, data

        self._require_peers([peer])
        error, data = self._result(self._aside("receiving", job), [peer])
        if error:
            raise Refused(error)
        return data  # type: ignore[no-any-return]
