"""Makes `import triton` succeed or fail as it should for the worker, whatever is installed here."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from ..session.session import Session
from .stand_in import importing


class _Absent:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "triton":
            raise ModuleNotFoundError(
                "No module named 'triton', because the worker cannot run it. Install Triton there. "
                "A CPU worker also needs --env TRITON_INTERPRET=1, for Triton's slow interpreter.",
                name=name,
            )


_ABSENT = _Absent()
is_offered = False


def offer(version: str, sessions: Callable[[], list[Session]]) -> None:
    """A worker can run this version, if it is not empty."""
    global is_offered
    is_decided = "triton" in sys.modules or _ABSENT in sys.meta_path
    if version and not is_decided and not importlib.util.find_spec("triton"):
        is_offered, importing.Finder.version = True, version
        importing.Finder.sessions = sessions
        sys.meta_path.append(importing.Finder())


def hide() -> None:
    """Libraries then take their plain path."""
    if "triton" not in sys.modules:
        sys.meta_path.insert(0, _ABSENT)


def find_spec(original: Any, name: str, package: str | None = None) -> Any:
    return None if name == "triton" and _ABSENT in sys.meta_path else original(name, package)
