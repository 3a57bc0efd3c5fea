"""Where the supervisor starts, and where its child, the worker, does. Only that imports torch."""

import contextlib
import gc
import os
import sys
import traceback
from functools import partial
from typing import Any, NoReturn

from ..wire.frames import GREETING
from ..wire.messages import CannotStart
from .host import child, commands
from .host.attaching import attach
from .host.daemon import become_daemon
from .host.output import Output
from .host.supervisor import supervise


def main(message: dict[str, Any]) -> NoReturn:
    _name_process()
    options = message["options"]
    if command := options.get("command"):
        os.write(1, GREETING)
        getattr(commands, command[0])(*command[1:])
        sys.exit()
    if daemon := options["daemon"]:
        become_daemon(options, attach(options) if daemon["keep"] else None)
    supervise(partial(child.start, message), options["beat_seconds"])


def work(options: dict[str, Any], source: int, *output: int) -> NoReturn:
    status = 1
    try:
        _name_process()
        for descriptor in source, *output:
            os.set_inheritable(descriptor, False)
        _serve(options, source, Output(*output))
        status = 0
    except BrokenPipeError:
        status = 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(status)


def _name_process() -> None:
    del sys.argv[1:]  # They are for `ps`, and the user's code may parse them.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:  # For Linux's `top`.
        name.write("remotedev")


def _serve(options: dict[str, Any], source: int, output: Output) -> None:
    gc.disable()  # Until `serve` has frozen what the imports make.
    try:
        import torch  # noqa: F401

        from .serve import serve
    except Exception as error:
        version = str(getattr(sys.modules.get("torch"), "__version__", ""))
        output.announce(CannotStart(sys.executable, version, f"{type(error).__name__}: {error}"))
    else:
        serve(source, output, options)
