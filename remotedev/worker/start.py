"""Where a worker starts. Torch is imported only after the supervisor has forked."""

import gc
import sys
from functools import partial
from typing import Any, NoReturn

from ..wire.messages import CannotStart
from .host.daemon import become_daemon
from .host.output import Output
from .host.supervisor import supervise


def main(options: dict[str, Any]) -> NoReturn:
    if options["daemon"]:
        become_daemon(options["daemon"], options["beat_seconds"])
    supervise(partial(_work, options), options["beat_seconds"])


def _work(options: dict[str, Any], source: int, output: Output) -> None:
    gc.disable()  # Until `serve` has frozen what the imports make.
    try:
        import torch  # noqa: F401

        from .serve import serve
    except Exception as error:
        version = str(getattr(sys.modules.get("torch"), "__version__", ""))
        output.announce(CannotStart(sys.executable, version, f"{type(error).__name__}: {error}"))
    else:
        serve(source, output, options)
