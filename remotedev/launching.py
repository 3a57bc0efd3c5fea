"""Tells each new Python, through its environment, what "cuda" means. It imports no torch."""

import json
import os
import sys
from typing import Any

CUDA_PLAN = "REMOTEDEV_CUDA"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")


def export_plan(plan: dict[str, Any]) -> None:
    os.environ[CUDA_PLAN] = json.dumps(plan | {"prefix": sys.prefix})
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [entry for entry in entries if entry and entry != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])


def inherited() -> dict[str, Any]:
    return dict(json.loads(os.environ[CUDA_PLAN]))


def become_python(specs: list[str], options: dict[str, Any], arguments: list[str]) -> None:
    """The script runs in a real `python`, so that nothing about its start or its end differs."""
    for word in arguments:
        if word in ("-c", "-m") or not word.startswith("-"):
            break
        if not word.startswith(("--", "-W", "-X", "-c", "-m")) and set(word) & set("EIS"):
            raise ValueError(f"with {word}, Python would start without remotedev. Leave it out.")
    export_plan({"specs": specs, "options": options})
    os.execv(sys.executable, [sys.executable, *arguments])
