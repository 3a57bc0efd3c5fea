"""Hands this process's link to the kept worker of some name, and starts that if there is none."""

import contextlib
import os
import time
from typing import Any, NoReturn

from ...wire.keeping import REFUSED
from . import sockets

_GOODBYE_SECONDS = 2.0  # The last client may have died a moment ago.


def attach(options: dict[str, Any]) -> sockets.Listener:
    """Returns only in a child, which is to become the daemon of a new worker."""
    name, started_at = options["name"], time.monotonic()
    path = sockets.path_for(name)
    request = {"verb": "attach", "version": options["daemon"]["version"], "options": options}
    while True:
        try:
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                listener = sockets.Listener(path)
                if os.fork() == 0:
                    return listener
                listener.disown()
            with contextlib.suppress(ConnectionError, FileNotFoundError):  # It is just ending.
                answer = sockets.ask(path, request, [0, 1, 2])
                if "last_log" in answer:  # The request holds these options, so the next is told.
                    options["last_log"] = answer["last_log"]
                if answer.get("wait"):
                    os._exit(0)
                may_pass = (
                    answer.get("may_pass") and time.monotonic() < started_at + _GOODBYE_SECONDS
                )
                if "refused" in answer and not may_pass:
                    _refuse(
                        f"{answer['refused']}, or choose another name. What it keeps is unharmed. "
                        f"`remotedev stop TARGET {name}` ends it."
                    )
        except OSError as error:
            _refuse(f"its socket {path} cannot be used ({error}). Choose another name.")
        time.sleep(0.1)


def _refuse(reason: str) -> NoReturn:
    os.write(1, f"{REFUSED}{reason}\n".encode())
    os._exit(1)
