"""The far half of `remotedev ps`, `logs` and `stop`. It asks this user's daemons."""

import contextlib
import os
import re
import select
import sys
from pathlib import Path
from typing import Any

from ... import pipes
from . import machine, sockets


def _workers() -> list[dict[str, Any]]:
    found = {}
    for path in sockets.own_paths():
        with contextlib.suppress(OSError):
            worker = sockets.ask(path, {"verb": "describe"})
            # A client's own socket goes with that client, and the name's stays.
            is_new = worker["daemon"] not in found or path == sockets.path_for(worker["name"])
            if worker["home"] == sockets.home() and is_new:
                found[worker["daemon"]] = worker | {"path": path}
    return sorted(found.values(), key=lambda worker: -worker["age"])


def _path_of(name: str) -> str:
    workers = _workers()
    found = [each for each in workers if name in (each["name"], str(each["pid"]))]
    if len(found) == 1:
        return str(found[0]["path"])
    listed = ", ".join(f"{each['name']} (pid {each['pid']})" for each in found or workers)
    if found:
        sys.exit(
            f"several workers are named {name!r}: {listed}. Give the pid in place of the name."
        )
    sys.exit(f"no worker of yours there is named {name!r}. Known: {listed or 'none'}.")


def _gibibytes(mebibytes: str) -> str:
    return f"{int(mebibytes) / 1024:.1f} GiB" if mebibytes.isdecimal() else "?"


def _memory(pid: int) -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return _gibibytes(str(int(found[1]) // 1024))
    return "?"


def _print_table(rows: list[tuple[object, ...]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, map(str, row), widths)).rstrip())


def ps() -> None:
    gpus = machine.ask_driver("gpu", "index,memory.free,memory.total,name")
    rows: list[tuple[object, ...]] = [
        (index, name, _gibibytes(free), _gibibytes(total)) for index, free, total, name in gpus
    ]
    _print_table([("GPU", "MODEL", "FREE", "TOTAL"), *rows] if rows else [("No NVIDIA GPU.",)])
    print()
    users, rows = machine.ask_driver("compute-apps", "pid,used_memory"), []
    for each in _workers():
        used = [int(size) for pid, size in users if pid == str(each["pid"]) and size.isdecimal()]
        hours, minutes = divmod(int(each["age"]) // 60, 60)
        memory = _memory(each["pid"]), _gibibytes(str(sum(used))) if used else "-"
        facts = each["name"], each["pid"] or "-", each["state"], each["jobs"]
        names = (name if name.isprintable() else repr(name) for name in each["kept"])
        rows.append((*facts, f"{hours}h{minutes:02}m", *memory, ", ".join(names)))
    titles = "NAME", "PID", "STATE", "JOBS", "AGE", "MEMORY", "GPU MEMORY", "KEPT"
    _print_table([titles, *rows] if rows else [("You have no workers there.",)])


def logs(name: str, follows: bool) -> None:
    path, start = _path_of(name), 0
    with contextlib.suppress(ConnectionError, FileNotFoundError):  # It has ended.
        while True:
            answer = sockets.ask(path, {"verb": "log", "start": start})
            sys.stdout.buffer.write(answer["text"].encode("latin-1"))
            sys.stdout.buffer.flush()
            start = answer["end"]
            if not follows or (pipes.is_ready(0, select.POLLIN, 0.25) and not os.read(0, 1024)):
                return


def stop(name: str) -> None:
    sockets.ask(_path_of(name), {"verb": "stop"})
    print(f"Stopped {name}.")
