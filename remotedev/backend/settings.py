"""Notices when the program changes one of torch's switches, and tells every worker."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..protocol import settings
from ..protocol.settings import get_determinism, get_warn_only
from ..session.session import Session
from . import targets

on_new_default_dtype: list[Callable[[], None]] = []

_lock = threading.RLock()
_sent: list[Any] = []
_seen: dict[tuple[str, ...], list[Any]] = {}


class _State:
    basic: tuple[Any, ...] = ()


class _ThreadState(threading.local):
    cuda_autocasts = 0


state, thread = _State(), _ThreadState()


def basic() -> tuple[Any, ...]:
    return torch.get_default_dtype(), get_determinism(), get_warn_only()


@cache
def _getters(groups: tuple[str, ...]) -> list[Callable[[], Any]]:
    return [getter for group in groups for getter, _ in settings.GROUPS[group].values()]


def check(groups: tuple[str, ...]) -> None:
    values = [getter() for getter in _getters(groups)]
    if values != _seen.get(groups):
        follow()
        _seen[groups] = values
    if thread.cuda_autocasts and not torch.is_autocast_enabled(targets.TYPE):
        _warn_of_cuda_autocast()


def follow() -> None:
    """Send the settings, if any has changed."""
    with _lock:
        values = settings.read()
        if values != _sent:
            for session in targets.open_sessions():
                session.note("settings", values)
            if values[:1] != _sent[:1]:
                for action in on_new_default_dtype:
                    action()
            _seen.clear()
            _sent[:] = values
        state.basic = basic()


def introduce(session: Session) -> None:
    with _lock:
        follow()
        session.note("settings", list(_sent))


@cache
def _warn_of_cuda_autocast() -> None:
    warnings.warn(
        'torch.autocast("cuda") does not apply to remote tensors, so they keep their precision. '
        'Use torch.autocast(dev.type), which is torch.autocast("remote").',
        stacklevel=5,
    )
