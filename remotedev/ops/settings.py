"""Notices when the program changes one of torch's switches, and tells every worker."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from ..native.choice import compiled
from ..protocol import settings
from ..session.session import Session
from ..tensors import targets
from ..wire.messages import FollowSettings

_lock = threading.RLock()
_seen: dict[tuple[str, ...], list[Any]] = {}


class _State:
    basic: tuple[Any, ...] = ()  # That group's values, which every op compares.
    sent: dict[str, Any] | None = None
    version = ""  # Equal for equal settings, and hashable.


state = _State()


@cache
def _getters(groups: tuple[str, ...]) -> list[Callable[[], Any]]:
    return [setting.get for group in groups for setting in settings.GROUPS[group].values()]


def check(groups: tuple[str, ...]) -> None:
    values = [getter() for getter in _getters(groups)]
    if values != _seen.get(groups):
        follow()
        _seen[groups] = values


def follow() -> None:
    """Send the settings, if any has changed."""
    if targets.thread.meta_target:  # Its thread does not flush denormals as the caller's may.
        return
    with _lock:
        if (changed := settings.changed()) != state.sent:
            for session in targets.open_sessions():
                session.submit(FollowSettings(changed))
            _seen.clear()
            look_again()
            state.sent, state.version = changed, repr(changed)
        state.basic = tuple(getter() for getter in _getters(("basic",)))


def follow_all() -> None:
    """Before Python runs on a worker. The compiled core sees at a glance that nothing changed."""
    if not (native := compiled()) or native.notice_settings():
        try:
            follow()
        except BaseException:
            look_again()
            raise


def look_again() -> None:
    """Have the compiled core call `follow_for_core` before its next op."""
    if native := compiled():
        native.forget_settings()


def follow_for_core(has_groups: bool) -> None:
    follow()
    if has_groups:
        check(("matmul",))


def introduce(session: Session) -> None:
    """A session follows from its first device on."""
    with _lock:
        follow()
        session.submit(FollowSettings(settings.changed()))
