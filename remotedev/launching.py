"""Tells each new Python, through its environment, what "cuda" means. It imports no torch."""

import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

CUDA_PLAN = "REMOTEDEV_CUDA"  # If it is empty, the process and its children are left alone.
DATA_PLAN = "data"  # The key, in that plan, of the folders that `--data` named.
FROM_WORKER = "from_worker"  # The packages that the script is to fetch.
BORROWED = "borrowed"  # The folders that hold them.
BORROWED_FOLDER = "worker-packages"  # By this name, `dev.run` takes them as installed.
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")


def export_plan(plan: dict[str, Any]) -> None:
    os.environ[CUDA_PLAN] = json.dumps(plan | {"prefix": os.path.realpath(sys.prefix)})
    os.environ["PYTHONPATH"] = path_with_startup(os.environ.get("PYTHONPATH", ""))


def path_with_startup(path: str) -> str:
    """An empty entry stays, since it means the working directory."""
    others = [entry for entry in path.split(os.pathsep) if path and entry != _STARTUP]
    return os.pathsep.join([_STARTUP, *others])


def with_plan(env: Mapping[Any, Any], plan: str) -> Mapping[Any, Any]:
    variables = {os.fsdecode(name): value for name, value in env.items()}
    if not variables.setdefault(CUDA_PLAN, plan):
        return env
    path = os.fsdecode(variables.get("PYTHONPATH", ""))
    return variables | {"PYTHONPATH": path_with_startup(path)}


def inherited() -> dict[str, Any]:
    return dict(json.loads(os.environ[CUDA_PLAN]))


def _isolating_flag(arguments: list[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if word in ("-", "--") or not word.startswith("-"):
            break
        if word.startswith("--"):
            flags, last, value = "", "X" * (word == "--check-hash-based-pycs"), ""
        else:  # Letters may be joined, up to the first that takes a value.
            flags, last, value = [*re.split("([cmWX])", word, maxsplit=1), "", ""][:3]
        if set(flags) & set("EIS"):
            return word
        if last in ("c", "m"):
            break
        if last and not value:
            next(words, None)
    return None


def data_folders(texts: list[str]) -> dict[str, str | None]:
    """For each FOLDER[=THERE], the folder's real path, and the copy if it names one."""
    found: dict[str, str | None] = {}
    for text in texts:
        # Either path may have a "=" in it, so the cut goes after a folder that exists.
        cuts = [len(text), *(match.start() for match in re.finditer("=", text))]
        cut = next((c for c in cuts if os.path.isdir(os.path.expanduser(text[:c]))), None)
        if cut is None or text[cut:] == "=":
            raise ValueError(
                f"--data takes FOLDER or FOLDER=THERE, with a folder here, not {text!r}"
            )
        folder = os.path.realpath(os.path.expanduser(text[:cut]))
        if any(os.path.commonpath([folder, other]) in (folder, other) for other in found):
            raise ValueError(
                f"--data {text!r} overlaps an earlier one. Name only the outer folder."
            )
        found[folder] = text[cut + 1 :] or None
    return found


def become_python(
    specs: list[str], options: dict[str, Any], wishes: dict[str, Any], arguments: list[str]
) -> None:
    """The script runs in a real `python`, so that nothing about its start or its end differs."""
    if flag := _isolating_flag(arguments):
        raise ValueError(f"with {flag}, Python would start without remotedev. Leave it out.")
    export_plan({"specs": specs, "options": options} | wishes)
    if sys.platform == "darwin":  # The script may fork, and this counts only at a process's start.
        os.environ.setdefault("OBJC_DISABLE_INITIALIZE_FORK_SAFETY", "YES")
    os.execv(sys.executable, [sys.executable, *arguments])
