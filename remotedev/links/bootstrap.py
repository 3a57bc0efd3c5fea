"""Starts a worker on a machine that has only Python and torch, by sending its source."""

import base64
import functools
import hashlib
import inspect
import json
import zlib
from pathlib import Path
from typing import Any

import cloudpickle

from ..wire import importer
from ..wire.frames import GREETING
from ..wire.importer import Sources
from ..wire.sequencing import GONE

# The last is only for `ps` to show.
PYTHON_ARGUMENTS = ["-c", "import sys;exec(sys.stdin.readline())", "remotedev"]
# An interactive Python also runs the first line that it reads, and this needs no quoting.
SHELL_PROOF_ARGUMENTS = ["-iq"]
RESTARTED = b"<remotedev restarted>"
OLD_PYTHON = "remotedev needs Python 3.10 or newer"

# What `remotedev setup` makes. Not in the cache, which may be cleared at any time.
ENVIRONMENT = "~/.local/share/remotedev/environment"

# An installed remotedev of another version may be there too, so ours goes by another name.
WORKER_PACKAGE = "_remotedev_worker"
SHARED_PARTS = "doorbell.py", "interfaces.py", "pipes.py", "wire", "protocol"
_ROOT = Path(__file__).parent.parent

# Any Python must be able to parse this, to say that it is too old.
_MAIN = f"""
import sys
if sys.version_info < (3, 10):
    sys.exit("{OLD_PYTHON}, and %s is %s" % (sys.executable, sys.version.split()[0]))
import json
message = json.loads(message)
sys.path[:] = message["path"] or sys.path
exec(message["installer"], {{"sources": message["sources"]}})
from {WORKER_PACKAGE}.worker.start import main
main(message)
"""


def installer() -> str:
    """A program that makes its global `sources` importable."""
    return f"{inspect.getsource(importer)}\nSourceImporter().add(sources)\n"


def _source(module: str, text: str, is_package: bool) -> Sources:
    return {module: (f"<{module}>.py", text, is_package)}


@functools.cache
def package_sources(name: str, *parts: str) -> Sources:
    """Some of remotedev's files and folders, as a package of another name."""
    found = _source(name, "", True)
    for part in map(_ROOT.joinpath, parts):
        for path in part.rglob("*.py") if part.is_dir() else [part]:
            module = ".".join((name, *path.relative_to(_ROOT).with_suffix("").parts))
            text = path.read_text(encoding="utf-8")
            found |= _source(module.removesuffix(".__init__"), text, path.stem == "__init__")
    return found


def restart_line(arguments: list[str], env: dict[str, str], prefers_setup: bool) -> bytes | None:
    """Makes a Python that has `arguments` start again, with `env`, and wait for the first line.

    Some variables count only at a process's start. Sent this way, no shell or `ps` sees them.
    With `prefers_setup`, the Python of `ENVIRONMENT` takes its place, if it is there.
    """
    if arguments == PYTHON_ARGUMENTS and not (env or prefers_setup):
        return None
    again = ["-c", f"import os;os.write(1,{RESTARTED!r}+b'\\n');{PYTHON_ARGUMENTS[1]}"]
    again += PYTHON_ARGUMENTS[2:]
    flags = f"getattr(sys,'orig_argv',[])[1:-{len(arguments)}]"
    made = f"os.path.realpath(os.path.expanduser({ENVIRONMENT!r}))+'/bin/python'"
    choice = f"p={made};sys.executable=p if os.path.exists(p) else sys.executable;"
    return (
        f"import os,sys;os.environ.update({env!a});{choice * prefers_setup}"
        f"os.execv(sys.executable,[sys.executable]+{flags}+{again!a})\n"
    ).encode()


def rejoining_line(path: str, secret: str) -> bytes:
    """Makes a Python that waits for its first line hand its streams to `worker.host.daemon`."""
    request = json.dumps({"verb": "resume", "secret": secret}).encode() + b"\n"
    program = f"""
import os, socket
try:
    if os.stat({path!r}).st_uid != os.geteuid():
        raise PermissionError
    daemon = socket.socket(socket.AF_UNIX)
    daemon.connect({path!r})
    socket.send_fds(daemon, [{request!r}], [0, 1, 2])
    if b"wait" not in daemon.recv(256):
        raise PermissionError
except OSError:
    os.write(1, {GONE!r} + bytes([10]))
else:
    daemon.recv(1)
"""
    return f"sys.path[:] = [entry for entry in sys.path if entry];exec({program!r})\n".encode()


@functools.cache
def _worker_sources() -> Sources:
    sources = dict(package_sources(WORKER_PACKAGE, *SHARED_PARTS, "worker"))
    for module in cloudpickle, cloudpickle.cloudpickle:
        sources |= _source(module.__name__, inspect.getsource(module), module is cloudpickle)
    for name in importer.WORKER_CORE_FILES:
        sources |= _source(name, (_ROOT / name).read_text(encoding="utf-8"), False)
    return sources


def fingerprint() -> str:
    """Two clients can share a worker only if they would send it the same source."""
    return hashlib.sha256(json.dumps(_worker_sources(), sort_keys=True).encode()).hexdigest()[:12]


def first_line(options: dict[str, Any], path: list[str] | None) -> bytes:
    """What `PYTHON_ARGUMENTS` makes the far side read and run. `path` replaces its `sys.path`."""
    sources = _worker_sources()
    message = {"installer": installer(), "sources": sources, "options": options, "path": path}
    return _line_for(f"message = {json.dumps(message)!r}\n{_MAIN}")


def setup_line(*arguments: Any) -> bytes:
    """Runs `worker.host.setup`, which an older Python can do too."""
    _, text, _ = _worker_sources()[f"{WORKER_PACKAGE}.worker.host.setup"]
    return _line_for(f"{text}\nos.write(1, {GREETING!r})\nmain({ENVIRONMENT!r}, *{arguments!a})")


def _line_for(program: str) -> bytes:
    packed = base64.b64encode(zlib.compress(program.encode(), 3)).decode()
    # A stray random.py in the working directory must not shadow the standard library.
    return (
        "sys.path[:] = [entry for entry in sys.path if entry];import base64,zlib;"
        f"exec(zlib.decompress(base64.b64decode('{packed}')), {{'__name__': 'remotedev-boot'}})\n"
    ).encode()
