"""Opens workers, finds them by name, and ends them with the program."""

import atexit
import os
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..errors import ConnectError, RemoteError
from ..links import bootstrap, dialling, ssh
from ..links.base import Link
from ..links.process import ProcessLink
from ..links.resuming import ResumingLink
from ..links.rpc import link as rpc
from ..ops import settings
from ..protocol.internals import torch_version, torch_version_problem
from ..recovery import raising
from ..registration import register
from ..session.session import Session
from ..tensors import targets
from ..wire.sequencing import GOODBYE
from . import notebooks, specs

_TIMEOUT = 60.0
_HEARTBEAT = 30.0
_RECONNECT = 900.0
_CHECKED_TOGETHER = {(2, 13), (2, 14), (2, 16)}  # Each pair, both ways, by `make test-mixed`.

_workers: dict[str, "Worker"] = {}
_opening: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)


class Worker:
    """A worker process, made by `spawn` or `connect`. Leaving a `with` block closes it."""

    def __init__(self, session: Session, origin: tuple[Any, ...], env: dict[str, str]) -> None:
        self._session = session
        self._origin = origin
        self._env = env
        self._recipe: dict[str, Any] = {}  # The arguments that would start one like it.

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

        It raises a late error that no thread has raised.
        """
        if error := self._end():
            raise error

    def _end(self) -> Exception | None:
        return self._session.close(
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


def spawn(name: str, *, threads: int | None = None, env: Mapping[str, str] | None = None) -> Worker:
    """Start a private worker on this machine, or return the one that this already started."""
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    command = [sys.executable, *bootstrap.PYTHON_ARGUMENTS]
    env = _variables(env)
    link = ProcessLink(
        command, "spawned", path=path, environment=dialling.inherited_variables() | env
    )
    worker = _open(specs.check_name(name), ("spawn",), env, lambda: link, threads)
    worker._recipe = worker._recipe or {"threads": threads, "env": env}
    return worker


def connect(
    name: str,
    target: str | Sequence[str],
    *,
    python: str = "python3",
    threads: int | None = None,
    timeout: float = _TIMEOUT,
    heartbeat: float | None = None,
    ssh_options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    reconnect: float | None = None,
    cache: bool | str = True,
) -> Worker:
    """Start a worker through an `ssh://` URL, or through a launcher's argument list.

    In seconds: `timeout` bounds the start, `heartbeat` (30) the time to notice a frozen worker, and
    `reconnect` the wait for a dropped link. `env` holds variables for the worker. `cache` says
    whether it keeps uploaded weights on its disk, or where.
    """
    name, python, env = specs.check_name(name), os.fspath(python), _variables(env)
    if reconnect is None:
        reconnect = _RECONNECT if isinstance(target, str) and heartbeat is None else 0
    heartbeat = _HEARTBEAT if heartbeat is None else heartbeat
    if not (timeout > 0 and heartbeat > 0):
        raise ValueError("timeout and heartbeat are seconds, and must be above zero")
    if isinstance(reconnect, bool) or not isinstance(reconnect, (int, float)) or not reconnect >= 0:
        raise ValueError(f"reconnect is a number of seconds, or 0 for none, not {reconnect!r}")
    if not isinstance(cache, (bool, str, os.PathLike)) or cache == "":
        raise ValueError(f"cache is True, False or a folder on the worker, not {cache!r}")
    cache = cache if isinstance(cache, bool) else os.fspath(cache)
    goodbye = GOODBYE if reconnect else None
    if isinstance(target, str):
        if not target.strip().lower().startswith("ssh://"):
            raise ValueError(
                f'{target!r} is not a target. Pass a URL like "ssh://{target.strip() or "host"}", '
                'or a launcher as a list, like ["srun", "--gres=gpu:1"].'
            )
        address = ssh.parse(target.strip())
        python = address.python or python
        env = _variables(env | address.env)
        dial = partial(dialling.ssh_link, address, python, ssh_options, timeout, env, goodbye)
        origin: tuple[Any, ...] = "ssh", address.name, python
    else:
        if ssh_options:
            raise ValueError("ssh_options needs an ssh:// target. Put them in the launcher's list.")
        target = list(map(os.fspath, target))
        dial = partial(dialling.launcher_link, target, python, env, goodbye)
        origin = "launcher", *target, python
    link = ResumingLink(dial, reconnect, timeout, heartbeat) if reconnect else dial(0)
    folder = None if cache is False else "" if cache is True else cache
    worker = _open(name, origin, env, lambda: link, threads, timeout, heartbeat, folder)
    worker._recipe = worker._recipe or {
        "target": target,
        "python": python,
        "threads": threads,
        "timeout": timeout,
        "heartbeat": heartbeat,
        "ssh_options": list(map(str, ssh_options)),
        "env": env,
        "reconnect": reconnect,
        "cache": cache,
    }
    return worker


def _variables(env: Mapping[str, Any] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f'env is a mapping, such as {{"CUDA_VISIBLE_DEVICES": "1"}}, not {env!r}')
    variables = {}
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot name a variable. Use a word with no '=' in it.")
        if not isinstance(value, (str, int, os.PathLike)) or "\0" in str(value):
            raise ValueError(f"the value of {name} in env must be text, not {value!r}")
        variables[name] = str(value)
    return variables


def _open(
    name: str,
    origin: tuple[Any, ...],
    env: dict[str, str],
    make_link: Callable[[], Link],
    threads: int | None = None,
    timeout: float = _TIMEOUT,
    heartbeat: float = _HEARTBEAT,
    cache: str | None = None,
) -> Worker:
    if problem := torch_version_problem():
        raise RemoteError(problem)
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ValueError(f"threads must be a positive whole number, not {threads!r}")
    with _opening[name]:
        if (earlier := _workers.get(name)) and earlier._session.is_alive():
            if earlier._origin == origin and env.items() <= earlier._env.items():
                return earlier
            raise ConnectError(
                f"the name {name!r} is taken by {earlier!r}, which has another target, Python or "
                "env. Close that, or choose another name."
            )
        session = Session(
            name,
            make_link(),
            threads=threads,
            timeout=timeout,
            heartbeat=heartbeat,
            cache=cache,
            on_end=targets.announce_devices,
            recover=raising.recover,
        )
        _warn_of_versions(session)
        _take_over_devices(session)
        notebooks.watch(open_sessions)
        _workers[name] = worker = Worker(session, origin, env)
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


def recipe_of(name: str) -> dict[str, Any] | None:
    """None if no worker has that name, and empty for an RPC peer's."""
    return _workers[name]._recipe if name in _workers else None


def start(name: str, recipe: dict[str, Any]) -> Session:
    return (connect if "target" in recipe else spawn)(name, **recipe)._session


def open_sessions() -> list[Session]:
    sessions = (worker._session for worker in list(_workers.values()))
    return [session for session in sessions if not session.ended]


def session_for(spec: specs.Spec) -> Session:
    """A worker that this process opened, else a peer of its RPC world."""
    name, worker = spec.worker, _workers.get(spec.worker)
    if spec.address:
        python = spec.address.python
        if worker and worker._origin[:2] == ("ssh", name) and worker._session.is_alive():
            python = python or worker._origin[2]
        return connect(
            name, f"ssh://{name}", python=python or "python3", env=spec.address.env
        )._session
    if worker and worker._session.is_alive():
        return worker._session
    peers = rpc.peers()
    name = next((peer for peer, rank in peers.items() if f"rank:{rank}" == name), name)
    if name in peers:
        register()  # One of its patches ends these workers in time for RPC's shutdown.
        return _open(
            name, ("rpc",), {}, lambda: rpc.RpcLink(name, _TIMEOUT, _close_rpc_workers)
        )._session
    if worker:
        worker._session.check()
    known = {session.name: session.link.description for session in open_sessions()}
    known |= {peer: f"RPC rank {rank}" for peer, rank in sorted(peers.items())}
    listed = ", ".join(f"{each} ({where})" for each, where in known.items()) or "none"
    raise ConnectError(
        f"no worker is named {name!r}. Known: {listed}.\n"
        f'Start one with remotedev.spawn("{name}") or remotedev.connect("{name}", "ssh://host"), '
        "or join its RPC world with torch.distributed.rpc.init_rpc first."
    )


def _close_rpc_workers() -> None:
    _close_for_good([worker for worker in _workers.values() if worker._origin == ("rpc",)])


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
