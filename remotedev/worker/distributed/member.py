"""One worker's place in a group: Gloo for every vote and for CPUs, and NCCL between GPUs."""

import concurrent.futures
import contextlib
import datetime
import json
import os
import re
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import interfaces
from ...protocol import internals
from ...protocol.tensors import from_bytes, to_bytes
from ...wire.messages import ErrorReport, JoinGroup
from .meeting import MeshStore
from .mesh import Mesh, describe_host
from .nccl import Nccl

_LOOK_SECONDS = 0.2
_NCCL_GRACE_SECONDS = 5.0
_OF_THE_NETWORK = re.compile(r"transport|onnection|imed? ?out|closure")
_NOTE_BYTES = 1 << 13
_TO_MEET = datetime.timedelta(seconds=40)
_dist: Any = torch.distributed
_abandoned: list[Any] = []  # Dropping an engine would wait for its stuck work.


class Refused(Exception):
    """Nothing was exchanged, for a reason that every rank concerned has learned."""

    def __init__(self, error: Any) -> None:
        self.error = error


def note(value: Any) -> Tensor:
    data = bytearray(json.dumps(value).encode().ljust(_NOTE_BYTES))
    return from_bytes(data, torch.uint8, (_NOTE_BYTES,))


def read_note(tensor: Tensor) -> Any:
    return json.loads(to_bytes(tensor))


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def submit(lane: concurrent.futures.Executor, job: Callable[[], Any]) -> Any:
    """The job's tensors are let go before its future is done, so their memory is free by then."""
    held = [job]
    return lane.submit(lambda: held.pop()())


def describe(name: str, device: str) -> dict[str, Any]:
    if not torch.distributed.is_available():
        raise RuntimeError("the worker's torch was built without torch.distributed")
    gpu = None  # What tells it from every other, if NCCL can use it.
    if device.startswith("cuda") and torch.distributed.is_nccl_available():
        properties: Any = torch.cuda.get_device_properties(device)
        gpu = f"{properties.uuid} {properties.pci_bus_id} {os.environ.get('NCCL_HOSTID')}"
    return describe_host() | {"name": name, "gpu": gpu}


def _retire(nccl: Nccl, mesh: Mesh) -> None:
    """For a group that was dropped. Its peers may drop theirs much later."""
    if not mesh.lost and nccl not in _abandoned:
        threading.Thread(target=nccl.shut_down, daemon=True).start()


class Member:
    def __init__(self, is_local: bool, heartbeat: float, give_up: Callable[[str], object]) -> None:
        self.mesh = Mesh(is_local, heartbeat)
        self.nccl: Any = None
        self._give_up = give_up
        self._broken: ErrorReport | None = None
        self._helpers: dict[Any, concurrent.futures.ThreadPoolExecutor] = {}
        weakref.finalize(self, self.mesh.close, in_good_order=True)

    def join(self, request: JoinGroup) -> None:
        self.rank, self.names = request.rank, request.names
        self.size, self.device = len(request.names), torch.device(request.device)
        timeout = datetime.timedelta(seconds=request.timeout)
        nccl, give_up, store = None, self._give_up, MeshStore(self.mesh, timeout)
        self._store, place = store, (self.rank, self.size)  # Torch holds only its C++ half.
        if request.uses_nccl:
            names = {address: name for name, address in interfaces.addresses().items()}
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={names[request.address]}")
            self.nccl = nccl = Nccl(store, *place, self.device, timeout)
            weakref.finalize(self, _retire, nccl, self.mesh)

        def on_loss() -> None:
            if nccl and nccl.is_busy():
                time.sleep(_NCCL_GRACE_SECONDS)
                if nccl.is_busy():  # The GPU would wait for ever.
                    give_up("another worker of its group was lost in the middle of a collective")
                    os._exit(1)

        self.mesh.watch(on_loss)
        prefixed = _dist.PrefixStore("gloo", store)
        self.gloo = internals.gloo_group(prefixed, *place, request.address, _TO_MEET, timeout)

    def leave(self) -> None:
        if self.nccl and not (self._broken or self.mesh.lost):
            self.result(self.aside("nccl", self.nccl.shut_down), range(self.size))

    def report(self, error: ErrorReport | None) -> Any:
        """An error as the other ranks see it, short enough for a note."""
        if error is None:
            return None
        origin = error.get("on", "")
        brief = {key: value for key, value in error.items() if key == "id"}
        return (
            brief
            | {
                "op": error.get("op", "a collective"),  # A refusal names none.
                "classes": error["classes"][:6],
                "message": error["message"][:600],
                "on": origin
                if " (rank " in origin
                else f"{self.names[self.rank]} (rank {self.rank})",
            }
        )

    def vote(self, error: ErrorReport | None, description: str) -> None:
        """Every rank takes part. Raises Refused on all, unless all are ready for the same call."""
        mark = zlib.crc32(description.encode())
        ballot = torch.tensor([error is not None, mark, -mark], dtype=torch.int64)
        options = internals.collective_options("all_reduce", "MAX")
        self.finish(lambda: self.gloo.allreduce([ballot], options))
        if ballot.tolist() == [0, mark, -mark]:
            return
        notes, own = [note(None) for _ in self.names], note([self.report(error), description])
        self.finish(lambda: self.gloo.allgather([notes], [own]))
        errors, calls = zip(*map(read_note, notes), strict=True)
        listed = "; ".join(f"rank {rank}: {call}" for rank, call in enumerate(calls))
        mismatch = (
            f"the ranks called different collectives ({listed}). Make the same calls on each."
        )
        unequal = {"classes": [["builtins", "RuntimeError"]], "message": mismatch}
        raise Refused(error or next(filter(None, errors), unequal))

    def finish(self, start: Callable[[], Any]) -> None:
        """Start one of Gloo's collectives, and wait for it for as long as the peers live."""
        self.require_peers(range(self.size))
        work = start()

        def is_done() -> bool:
            with contextlib.suppress(
                RuntimeError
            ):  # For its timeout, or an error that comes again.
                work.wait(datetime.timedelta(seconds=_LOOK_SECONDS))
            return bool(work.is_completed() and work.wait())

        self._await(is_done, range(self.size))

    def launch(self, start: Callable[[Any], Any], after: Any) -> Any:
        """As `Nccl.launch`, for as long as the peers live."""
        job = self.aside("nccl", lambda: self.nccl.launch(start, after))
        return self.result(job, range(self.size))

    def _await(self, is_done: Callable[[], bool], peers: Any) -> None:
        try:
            while not is_done():
                self.require_peers(peers)
        except RuntimeError as error:
            time.sleep(_LOOK_SECONDS)  # The mesh may be about to say who it was.
            self.require_peers(peers)
            if not _OF_THE_NETWORK.search(str(error)):  # Such as a dtype, which every rank refuses.
                raise
            raise self.end(f"a worker of the group left, or never came: {error}") from None

    def require_peers(self, peers: Any) -> None:
        if self._broken:
            raise Refused(self._broken)
        for rank, reason in self.mesh.lost.copy().items():
            if rank in peers:
                raise self.end(f"worker {self.names[rank]!r} (rank {rank}) was lost: {reason}")

    def end(self, reason: str) -> Refused:
        """The other ranks then see this one as lost, and so stop waiting for it."""
        message = f"{reason}. This process group cannot be used again."
        self._broken = {"classes": [["remotedev", "WorkerLost"]], "message": message}
        _abandoned.extend([self.gloo, self.nccl, self._store])
        self.mesh.close(in_good_order=False)
        return Refused(self._broken)

    # Threads make the calls that cannot be waited for in parts.

    def aside(self, lane: Any, job: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            try:
                return job()
            except _dist.DistBackendError as error:  # NCCL's own, which only this rank may have.
                raise self.end(f"NCCL failed on rank {self.rank}: {error}") from None

        if lane not in self._helpers:
            self._helpers[lane] = concurrent.futures.ThreadPoolExecutor(1)
        return submit(self._helpers[lane], guarded)

    def result(self, future: "concurrent.futures.Future[Any]", peers: Any) -> Any:
        def is_done() -> bool:
            for each in concurrent.futures.wait([future], _LOOK_SECONDS).done:
                each.result()  # It may raise.
                return True
            return False

        self._await(is_done, peers)
        return future.result()
