"""`remotedev run --data`: a loader that names one of the folders runs beside the current device."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ...connecting import workers
from ...patches.patch import Patch, apply, around
from ...session.session import Session
from ...tensors import targets
from . import loaders
from .folders import folders_of

_ready: weakref.WeakSet[Session] = weakref.WeakSet()


def follow_plan(folders: dict[str, str | None], is_script: bool) -> None:
    """The script pushes at once, so that its children, such as ranks, find nothing left to send."""
    for session in workers.open_sessions() if is_script else ():
        _provide(folders, session)
    iterate = around(partial(_iterate, folders))
    apply([Patch("torch.utils.data:DataLoader.__iter__", "it may run on the worker", iterate)])


def _provide(folders: dict[str, str | None], session: Session) -> None:
    if session not in _ready:
        theirs = folders_of(session)
        for folder, there in folders.items():
            theirs.push(folder) if there is None else theirs.adopt(folder, there)
        _ready.add(session)


def _iterate(folders: dict[str, str | None], original: Any, loader: DataLoader[Any]) -> Any:
    batches: Iterator[Any] | None = None
    # A loader's own process has no device, and another forked child cannot use its parent's.
    if not get_worker_info() and targets.count() and (target := targets.resolve()).is_open:
        _provide(folders, target.session)
        batches = loaders.begin(loader, target, is_asked_for=False)
    return original(loader) if batches is None else batches
