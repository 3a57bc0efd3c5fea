"""Starts the workers of `remotedev run`, so that they import torch while this process does."""

from typing import Any

from ..session.connection import Connection
from . import specs
from .options import options_for

_started: dict[str, Connection] = {}


def take(name: str) -> Connection | None:
    return _started.pop(name, None)


def start(plan: dict[str, Any]) -> None:
    for spec in [specs.parse(each) for text in plan["specs"] for each in specs.split(text)]:
        if not (spec.worker.startswith("rank:") or spec.worker in _started):
            name = specs.check_name(spec.worker)
            _started[name] = options_for(spec, plan["options"]).dial(name)
