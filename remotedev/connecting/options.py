"""How to start a worker: the arguments of `spawn` and `connect`, checked, and their link."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..launching import BORROWED_FOLDER
from ..links import bootstrap, dialling, ssh
from ..links.base import Link
from ..links.process import ProcessLink
from ..links.resuming import ResumingLink
from ..session import handshake
from ..session.connection import Connection
from ..wire.sequencing import GOODBYE
from .specs import Spec

TIMEOUT = 60.0
_HEARTBEAT = 30.0
_RECONNECT = 900.0


@dataclass
class WorkerOptions:
    """Its fields are plain data, so that a child process can start a worker like this one."""

    target: str | Sequence[str] | None = None  # None: a process here, or an RPC peer's.
    python: str | None = None  # None: that of `remotedev setup`, or else python3.
    threads: int | None = None
    timeout: float = TIMEOUT
    heartbeat: Any = None
    ssh_options: Sequence[str] = ()
    env: Any = None
    reconnect: Any = None
    cache: bool | str = True
    keep: float = 0
    is_rpc: bool = False

    def __post_init__(self) -> None:
        self.python, self.env = os.fspath(self.python or "") or None, _variables(self.env)
        self._check_numbers()
        if not isinstance(self.cache, (bool, str, os.PathLike)) or self.cache == "":
            raise ValueError(f"cache is True, False or a folder on the worker, not {self.cache!r}")
        self.cache = self.cache if isinstance(self.cache, bool) else os.fspath(self.cache)
        if isinstance(self.ssh_options, str):
            raise TypeError(
                'ssh_options is a list of arguments, such as ["-i", "key"], not a string'
            )
        self.ssh_options = list(map(str, self.ssh_options))
        if isinstance(self.target, str):
            self._read_url(self.target.strip())
        elif self.ssh_options:
            raise ValueError("ssh_options needs an ssh:// target. Put them in the launcher's list.")
        elif self.target is None:
            self.cache = False
        else:
            self.target = list(map(os.fspath, self.target))

    def _check_numbers(self) -> None:
        if self.reconnect is None:
            resumes = isinstance(self.target, str) and self.heartbeat is None
            self.reconnect = _RECONNECT if resumes else 0
        self.heartbeat = _HEARTBEAT if self.heartbeat is None else self.heartbeat
        threads = self.threads
        if not (self.timeout > 0 and self.heartbeat > 0):
            raise ValueError("timeout and heartbeat are seconds, and must be above zero")
        for name, wait in {"reconnect": self.reconnect, "keep": self.keep}.items():
            if isinstance(wait, bool) or not isinstance(wait, (int, float)) or not wait >= 0:
                raise ValueError(f"{name} is a number of seconds, or 0 for none, not {wait!r}")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive whole number, not {threads!r}")

    def _read_url(self, url: str) -> None:
        if not url.lower().startswith("ssh://"):
            raise ValueError(
                f'{self.target!r} is not a target. Pass a URL like "ssh://{url or "host"}", '
                'or a launcher as a list, like ["srun", "--gres=gpu:1"].'
            )
        address = ssh.parse(url)
        self.target, self.python = f"ssh://{address.name}", address.python or self.python
        self.env = _variables(self.env | address.env)
        self.keep = address.keep or self.keep

    def is_served_by(self, running: "WorkerOptions") -> bool:
        """Whether a worker that was started with `running` will do."""
        ours, theirs = ((each.target, each.python, each.is_rpc) for each in (self, running))
        is_kept_enough = bool(running.keep or not self.keep)
        return ours == theirs and self.env.items() <= running.env.items() and is_kept_enough

    def dial(self, name: str, link: Link | None = None) -> Connection:
        return handshake.dial(name, link or self.link(), self.threads, self.timeout, self.heartbeat)

    def link(self) -> Link:
        if self.target is None:
            given = filter(None, self.env.get("PYTHONPATH", "").split(os.pathsep))
            ours = (x for x in sys.path if isinstance(x, str) and BORROWED_FOLDER not in x)
            path = list(map(os.path.abspath, (*given, *ours)))
            command = [sys.executable, *bootstrap.PYTHON_ARGUMENTS]
            variables = dialling.inherited_variables() | self.env
            return ProcessLink(command, "spawned", path=path, environment=variables)
        last = self.env, GOODBYE if self.reconnect or self.keep else None
        if isinstance(self.target, str):
            address = ssh.parse(self.target)
            first = address, self.python, self.ssh_options, self.timeout
            dial = dialling.ssh_dialler(*first, *last)
        else:
            dial = dialling.launcher_dialler(list(self.target), self.python, *last)
        if not (self.reconnect or self.keep):
            return dial(0)
        return ResumingLink(dial, self.reconnect, self.timeout, self.heartbeat, self._keeping())

    def _keeping(self) -> dict[str, Any]:
        if not self.keep:
            return {}
        from importlib import metadata  # It is slow to import, and rarely needed.

        release = next((each.version for each in metadata.distributions(name="remotedev")), "")
        program = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
        return {
            "keep": self.keep,
            "version": f"{release} (build {bootstrap.fingerprint()})",
            "client": f"{program}, pid {os.getpid()} on {socket.gethostname()}",
            "python": self.python,
            "env": self.env,
        }


def options_for(spec: Spec, flags: dict[str, Any]) -> WorkerOptions:
    """For a spec of CUDA mode, with the flags of `remotedev run`."""
    if spec.address:
        flags = flags | {"target": spec.url}
    elif flags.keys() - {"threads", "env"}:  # An empty launcher starts Python here.
        flags = {"python": sys.executable} | flags | {"target": []}
    return WorkerOptions(**flags)


def target_from_words(words: list[str]) -> str | list[str]:
    """A command's TARGET: a URL, a host, or a launcher."""
    if len(words) != 1:
        return words
    return words[0] if "://" in words[0] else f"ssh://{words[0]}"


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
