"""Opens workers, finds them by name, and ends them with the program."""

import atexit
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from ..errors import ConnectError, RemoteError
from ..links.rpc import link as rpc
from ..ops import settings
from ..protocol.internals import torch_version, torch_version_problem
from ..recovery import raising
from ..registration import register
from ..session.session import Session
from ..tensors import targets
from ..transfer.pending_chunks import PendingChunks
from ..triton import presence
from . import children, head_start, notebooks, specs
from .options import TIMEOUT, WorkerOptions

_CHECKED_TOGETHER = {(2, 13), (2, 14), (2, 16)}  # Each pair, both ways, by `make test-mixed`.
_KEPT_PATIENCE = 60.0  # Work that is still queued may be writing to what a worker keeps.

_workers: dict[str, "Worker"] = {}
_postponed: dict[str, "Worker"] = {}
_opening: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)


class Worker:
    """A worker process, made by `spawn` or `connect`. Leaving a `with` block closes it."""

    def __init__(self, session: Session, options: WorkerOptions) -> None:
        self._session, self._options = session, options

    @property
    def name(self) -> str:
        return self._session.name

    @property
    def pid(self) -> int:
        """The id of the process that runs torch, on its own machine."""
        return self._session.facts.pid

    @property
    def devices(self) -> list[str]:
        """Its own names for its devices, such as `["cpu", "cuda:0"]`."""
        return list(self._session.facts.devices)

    def close(self) -> None:
        """End the worker, and with it its tensors. Closing again does nothing.

        A worker with `keep` is only left, and goes on with what it keeps.
        It raises a late error that no thread has raised.
        """
        if error := self._end():
            raise error

    def _end(self) -> Exception | None:
        session = self._session
        kept, session.kept = session.kept, None
        if self._options.keep:
            patience = 0 if session.link.is_down else _KEPT_PATIENCE
            try:
                unsaved = kept.leave() if kept and patience and not session.ended else None
            finally:
                late = session.close(
                    f"worker {self.name!r} was closed, and has only what is in dev.kept. Connect "
                    "again with keep= to get that.",
                    patience,
                )
            return unsaved or late
        return session.close(
            f"worker {self.name!r} was closed, and its tensors are gone. Copy results to the CPU "
            "before closing a worker, and start it again to make new ones."
        )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        elif error := self._end():  # It must not hide the block's own.
            raising.report_unraised(error, fails_program=False)

    def __repr__(self) -> str:
        state = ", ended" if self._session.ended else ""
        where = self._session.link.description
        return f"<Worker {self.name!r} ({where}), pid {self.pid}, {self.devices}{state}>"


class _PostponedWorker(Worker):
    """It starts at its first use, which in a DataLoader's process never comes."""

    def __init__(self, name: str, options: WorkerOptions) -> None:
        self._name, self._options = name, options

    @property
    def name(self) -> str:
        return self._name

    @property
    def _session(self) -> Session:  # type: ignore[override]
        return (_workers.get(self._name) or start(self._name, self._options))._session

    def _end(self) -> Exception | None:
        _postponed.pop(self._name, None)
        return super()._end() if self._name in _workers else None

    def __repr__(self) -> str:
        return super().__repr__() if self._name in _workers else f"<Worker {self._name!r}, unused>"


def spawn(name: str, *, threads: int | None = None, env: Mapping[str, str] | None = None) -> Worker:
    """Start a private worker on this machine, or return the one that this already started."""
    return _start_or_postpone(name, WorkerOptions(threads=threads, env=env))


def connect(
    name: str,
    target: str | Sequence[str],
    *,
    python: str | None = None,
    threads: int | None = None,
    timeout: float = TIMEOUT,
    heartbeat: float | None = None,
    ssh_options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    reconnect: float | None = None,
    cache: bool | str = True,
    keep: float = 0,
) -> Worker:
    """Start a worker through an `ssh://` URL, or through a launcher's argument list.

    In seconds: `timeout` bounds the start, `heartbeat` (30) the time to notice a frozen worker, and
    `reconnect` the wait for a dropped link. `env` holds variables for the worker. `cache` says
    whether it keeps uploaded weights on its disk, or where. With `keep`, it outlives this program
    by that many idle seconds, and this call attaches to one of the same name that is still there.
    """
    if target is None:
        raise TypeError("connect needs a target. To start a worker on this machine, use spawn.")
    given = target, python, threads, timeout, heartbeat, ssh_options, env, reconnect, cache, keep
    return _start_or_postpone(name, WorkerOptions(*given))


def _start_or_postpone(name: str, options: WorkerOptions) -> Worker:
    name = specs.check_name(name)
    if name in _workers or not children.is_rerunning_script():
        return start(name, options)
    return _postponed.setdefault(name, _PostponedWorker(name, options))


def is_postponed(name: str) -> bool:
    return name in _postponed


def start(name: str, options: WorkerOptions) -> Worker:
    """Or return the live worker of this name, if it will do."""
    name = specs.check_name(name)
    if problem := torch_version_problem():
        raise RemoteError(problem)
    with _opening[name]:
        if (earlier := _workers.get(name)) and earlier._session.is_alive():
            if options.is_served_by(earlier._options):
                return earlier
            raise ConnectError(
                f"the name {name!r} is taken by {earlier!r}, which has another target, Python or "
                "env, or no keep. Close that, or choose another name."
            )
        connection = head_start.take(name) or options.dial(
            name, rpc.RpcLink(name, TIMEOUT, _close_rpc_workers) if options.is_rpc else None
        )
        session = Session(connection, on_end=targets.announce_devices, recover=raising.recover)
        if folder := options.cache:
            session.pending_chunks = PendingChunks(session, "" if folder is True else folder)
        _warn_of_versions(session)
        presence.offer(session.facts.triton, open_sessions)
        _take_over_devices(session)
        notebooks.watch(open_sessions)
        _workers[name] = worker = Worker(session, options)
        _postponed.pop(name, None)
        return worker


def _take_over_devices(session: Session) -> None:
    """The devices of an earlier worker of this name now mean this one's."""
    for target in targets.known():
        if target.session.name == session.name and str(target.device) in session.facts.devices:
            targets.target_for(session, target.device)
            settings.introduce(session)


def _warn_of_versions(session: Session) -> None:
    theirs = session.facts.torch
    versions = {torch_version(theirs), torch_version()}
    if len(versions) == 1:
        return
    if versions <= _CHECKED_TOGETHER:
        verdict = "That pair has been checked. An op that only one of them has will raise an error."
    else:
        verdict = (
            "That pair has not been checked, and an op that changed between them could give wrong "
            "values. Install the same version at both ends, or run `remotedev doctor --verify`."
        )
    warnings.warn(
        f"worker {session.name!r} has torch {theirs}, and this program has torch "
        f"{torch.__version__}. {verdict}",
        stacklevel=4,
    )


def options_of(name: str) -> WorkerOptions | None:
    worker = _workers.get(name) or _postponed.get(name)
    return worker._options if worker else None


def session_with(name: str, options: WorkerOptions) -> Session:
    return start(name, options)._session


def open_sessions() -> list[Session]:
    sessions = (worker._session for worker in list(_workers.values()))
    return [session for session in sessions if not session.ended]


def session_for(spec: specs.Spec) -> Session:
    """A worker that this process opened, else a peer of its RPC world."""
    name, worker = spec.worker, _workers.get(spec.worker) or _postponed.get(spec.worker)
    if spec.address:
        python = spec.address.python
        if worker and worker._options.target == f"ssh://{name}" and worker._session.is_alive():
            python = python or worker._options.python
        options = WorkerOptions(
            f"ssh://{name}", python, env=spec.address.env, keep=spec.address.keep
        )
        return session_with(name, options)
    if worker and worker._session.is_alive():
        return worker._session
    peers = rpc.peers()
    name = next((peer for peer, rank in peers.items() if f"rank:{rank}" == name), name)
    if name in peers:
        register()  # One of its patches ends these workers in time for RPC's shutdown.
        return session_with(name, WorkerOptions(is_rpc=True))
    if worker:
        worker._session.check()
    known = {session.name: session.link.description for session in open_sessions()}
    known |= {peer: f"RPC rank {rank}" for peer, rank in sorted(peers.items())}
    listed = ", ".join(f"{each} ({where})" for each, where in known.items()) or "none"
    remedy = (
        f'Name the worker too, as in "ssh://host/{name}", or call remotedev.as_cuda first.'
        if name.partition(":")[0] == "cuda"
        else f'Start one with remotedev.spawn("{name}") or remotedev.connect("{name}", '
        '"ssh://host"), or join its RPC world with torch.distributed.rpc.init_rpc first.'
    )
    raise ConnectError(f"no worker is named {name!r}. Known: {listed}.\n{remedy}")


def _close_rpc_workers() -> None:
    _close_for_good([worker for worker in _workers.values() if worker._options.is_rpc])


@atexit.register
def _close_all() -> None:
    _close_for_good(list(_workers.values()))


def _close_for_good(workers: list[Worker]) -> None:
    """Where no line of the program's could catch an error."""
    for worker in workers:
        if error := worker._end():
            raising.report_unraised(error, fails_program=worker._session.has_lost_work)


def _after_fork() -> None:
    for worker in _workers.values():
        worker._session.disown()
    _workers.clear()
    _opening.clear()


os.register_at_fork(after_in_child=_after_fork)
