"""Turns what a worker reports into this process's exceptions, warnings and output."""

import contextlib
import signal
import sys
import types
import warnings
import weakref
from typing import Any

from ..errors import RemoteError
from ..wire.messages import ErrorReport, Warned

# Classes that went to a worker by value, and so may have no name that can be looked up.
classes_sent: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


class WorkerTraceback(Exception):
    """The cause of an error whose own message has no room for the worker's traceback."""


def known_class(module: str, name: str) -> type | None:
    """A class that this process already has. Looking it up imports nothing and runs nothing."""
    found: Any = classes_sent.get((module, name))
    if found is None:
        found = sys.modules.get(module)
        for part in name.split("."):
            found = vars(found).get(part) if isinstance(found, (types.ModuleType, type)) else None
    return found if isinstance(found, type) else None


def _nearest(names: list[list[str]], base: type) -> Any:
    kinds = (known_class(*name) for name in names)
    return next((kind for kind in kinds if kind and issubclass(kind, base)), None)


def _context(error: ErrorReport) -> str:
    if "on" not in error:
        return ""
    where = f"{error['op']} on worker {error['on']!r}"
    if "traceback" in error:
        return f"\n\nOn worker {error['on']!r}:\n{error['traceback']}"
    if error.get("stale"):
        return f"\n[This uses a tensor that has had no value since {where} raised this error.]"
    if "late" not in error:
        return f"\n[Raised by {where}.]"
    others = "".join(
        f"\n[Also failed: {later.get('op', 'a copy')}: {later['message']:.200}]"
        for later in error["later"]
    )
    return (
        f"\n[Raised by {where}, which an earlier line queued. "
        f"Set REMOTEDEV_BLOCKING=1 to see which.]{others}"
    )


def rebuild_error(error: ErrorReport) -> Exception:
    from ..protocol.values import Decoder  # A connection may be opened before torch is imported.

    kind, message, context = (
        _nearest(error["classes"], Exception),
        error["message"],
        _context(error),
    )
    if kind is None or [kind.__module__, kind.__qualname__] != error["classes"][0]:
        if kind not in (RemoteError, *RemoteError.__subclasses__()):
            message = f"{error['classes'][0][1]}: {message}"
            error.pop("args", None)
            error.pop("attributes", None)
        kind = RemoteError if kind in (None, Exception) else kind
    args = Decoder().decode(error["args"]) if "args" in error else (message,)
    has_room = args == (message,) or not args
    try:
        if kind.__module__ == "builtins":
            made: Exception = kind(message + context) if has_room else kind(*args)
        else:  # Its own __init__ may want other arguments, and has already run on the worker.
            made = kind.__new__(kind)
            made.args = (message + context,) if has_room else args
        vars(made).update(Decoder().decode(error.get("attributes", ["dict"])))
        if context.strip() not in str(made):
            made.__cause__ = WorkerTraceback(context)
    except Exception:
        return RemoteError(f"{kind.__name__}: {message}{context}")
    return made


_warned: dict[Any, Any] = {}


def warn(worker: str, warned: Warned) -> None:
    if len(_warned) > 1000:
        _warned.clear()
    category = _nearest(warned.classes, Warning) or UserWarning
    place = f"{worker}:{warned.filename}", warned.line
    warnings.warn_explicit(warned.message, category, *place, "remotedev", _warned)


def show(stream: str, text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed by now.
        target = sys.stdout if stream == "stdout" else sys.stderr
        target.write(text)
        target.flush()


def exit_reason(code: int) -> str:
    if code >= 0:
        return f"it exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "unknown"
    hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
    return f"it was killed by signal {-code} ({name}, exit status {code}){hint}"
