"""In IPython, shows a queued op's error under the cell that caused it."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..session.session import Session

_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(open_sessions: Callable[[], list[Session]]) -> None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None or shell in _watched:
        return

    def finish_cell(result: Any) -> None:
        if result is None or isinstance(result.error_in_exec, KeyboardInterrupt):
            return
        for session in open_sessions():
            try:
                if session.has_unconfirmed_work:
                    session.synchronize()
            except KeyboardInterrupt:
                return
            except Exception as error:
                result.error_in_exec = result.error_in_exec or error
                shell.showtraceback((type(error), error, None), exception_only=True)

    _watched.add(shell)
    shell.events.register("post_run_cell", finish_cell)
