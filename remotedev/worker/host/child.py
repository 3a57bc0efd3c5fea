"""Starts the worker in a fresh Python. A Mac's Metal does not survive a bare fork."""

import contextlib
import json
import subprocess
import sys
import sysconfig
from typing import Any

from .output import Output

# It imports nothing until `sys.path` is the supervisor's, which lacks the working directory.
_PROGRAM = "import sys;exec(sys.stdin.read())"
_MAIN = """
sys.path[:] = {path!a}
import json
message = json.loads({message!a})
exec(message["installer"], {{"sources": message["sources"]}})
from {package}.worker.start import work
work(message["options"], *{descriptors})
"""


def start(message: dict[str, Any], source: int, output: Output) -> "subprocess.Popen[bytes]":
    """`message` is the one that started this process."""
    flags = sys.orig_argv[1 : sys.orig_argv.index("-c")]
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        flags += "-X", "gil=1"
    descriptors = source, *output
    worker = subprocess.Popen(
        [sys.executable, *flags, "-c", _PROGRAM, "remotedev", "worker"],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        start_new_session=True,
    )
    program = _MAIN.format(
        path=sys.path,
        message=json.dumps(message),
        package=__name__.partition(".")[0],
        descriptors=descriptors,
    )
    assert worker.stdin
    with contextlib.suppress(BrokenPipeError), worker.stdin:  # Its exit status will say why.
        worker.stdin.write(program.encode())
    return worker
