"""Makes `import triton` succeed or fail as it should for the worker, whatever is installed here."""

import importlib.util
import sys
from typing import Any


class _Absent:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "triton":
            raise ModuleNotFoundError(
                "No module named 'triton', because the worker cannot run it. Install Triton there. "
                "A CPU worker also needs --env TRITON_INTERPRET=1, for Triton's slow interpreter.",
                name=name,
            )


_ABSENT = _Absent()


def offer(version: str) -> None:
    """A worker can run this version, if it is not empty."""
    if version and "triton" not in sys.modules and not importlib.util.find_spec("triton"):
        if _ABSENT not in sys.meta_path:
            from .stand_in import importing

            importing.offer(version)


def hide() -> None:
    """Libraries then take their plain path."""
    if "triton" not in sys.modules:
        sys.meta_path.insert(0, _ABSENT)


def find_spec(original: Any, name: str, package: str | None = None) -> Any:
    return None if name == "triton" and _ABSENT in sys.meta_path else original(name, package)
