"""`remotedev ps`, `logs`, `stop` and `setup`: commands that need no worker, and no torch there."""

import importlib.metadata
import importlib.util
import re
import sys
from typing import Any

from ..links import bootstrap, commands
from .options import WorkerOptions, target_from_words


def _run(target: list[str], options: dict[str, Any], line: bytes) -> None:
    given = WorkerOptions(target_from_words(target), **options)
    given.reconnect = given.keep = 0
    if isinstance(given.target, str):  # Nothing else would notice a silent link.
        given.ssh_options = [*given.ssh_options, "-o", "ServerAliveInterval=15"]
    commands.run(given.link(), line, given.timeout)


def command(target: list[str], options: dict[str, Any], *words: Any) -> None:
    """`words` are the name of a function of `worker.host.commands`, and its arguments."""
    _run(target, options, bootstrap.first_line({"command": words}, None))


def _pinned(package: str) -> tuple[str, str]:
    """Its name, and a requirement for this client's version unless it names another."""
    parts = re.fullmatch(r"([A-Za-z0-9][\w.-]*)(\[[\w,.-]+\])?([<>=!~][\w<>=!~.,*+]+)?", package)
    if not parts:
        raise ValueError(f"{package!r} is not a package. Write NAME or NAME==VERSION.")
    name = re.sub(r"[-_.]+", "-", parts[1]).lower()
    try:
        # Without a "+cpu", since the build has to suit that machine.
        pin = parts[3] or f"=={importlib.metadata.version(name).partition('+')[0]}"
    except importlib.metadata.PackageNotFoundError:
        pin = ""
    return name, f"{name}{parts[2] or ''}{pin}"


def set_up(target: list[str], options: dict[str, Any], packages: list[str]) -> None:
    basics = ["torch", "numpy"] if importlib.util.find_spec("numpy") else ["torch"]
    wanted = dict(map(_pinned, [*basics, *packages]))
    _run(target, options, bootstrap.setup_line("{}.{}".format(*sys.version_info), wanted))
