"""Starts a worker on a machine that has only Python and torch, by sending its source."""

import base64
import functools
import inspect
import json
import zlib
from pathlib import Path
from typing import Any

import cloudpickle

_CLOUDPICKLE = cloudpickle, cloudpickle.cloudpickle

PYTHON_ARGUMENTS = ["-c", "import sys;exec(sys.stdin.readline())"]
OLD_PYTHON = "remotedev needs Python 3.10 or newer"

# An installed remotedev of another version may be there too, so ours goes by another name.
WORKER_PACKAGE = "_remotedev_worker"

# Defines install(sources). Any Python must be able to parse it, to say that it is too old.
INSTALLER = """
def install(sources):
    import importlib.util, linecache, sys

    class Shipped:
        def find_spec(self, name, path=None, target=None):
            if name in sources:
                return importlib.util.spec_from_loader(name, self, is_package=sources[name][0])

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            path, text = "<%s>.py" % module.__name__, sources[module.__name__][1]
            module.__file__ = path
            linecache.cache[path] = (len(text), None, text.splitlines(True), path)
            exec(compile(text, path, "exec"), vars(module))

    sys.meta_path.insert(0, Shipped())
"""

_MAIN = f"""
import sys
if sys.version_info < (3, 10):
    sys.exit("{OLD_PYTHON}, and %s is %s" % (sys.executable, sys.version.split()[0]))
import json
message = json.loads(message)
sys.path[:] = message["path"] or sys.path
install(message["sources"])
from {WORKER_PACKAGE}.worker.supervisor import main
main(message["options"])
"""


@functools.cache
def package_sources(name: str, *parts: str) -> dict[str, tuple[bool, str]]:
    """Some of remotedev's subpackages, renamed: module name to (is a package, text)."""
    root = Path(__file__).parent.parent
    found = {name: (True, "")}
    for part in parts:
        for path in (root / part).glob("*.py"):
            module = f"{name}.{part}.{path.stem}".removesuffix(".__init__")
            found[module] = path.stem == "__init__", path.read_text(encoding="utf-8")
    return found


def first_line(options: dict[str, Any], path: list[str] | None) -> bytes:
    """What `PYTHON_ARGUMENTS` makes the far side read and run. `path` replaces its `sys.path`."""
    sources = package_sources(WORKER_PACKAGE, "protocol", "worker")
    sources = sources | {m.__name__: (m is cloudpickle, inspect.getsource(m)) for m in _CLOUDPICKLE}
    message = json.dumps({"sources": sources, "options": options, "path": path})
    program = f"message = {message!r}\n{INSTALLER}{_MAIN}"
    packed = base64.b64encode(zlib.compress(program.encode(), 3)).decode()
    # A stray random.py in the working directory must not shadow the standard library.
    return (
        "sys.path[:] = [entry for entry in sys.path if entry];import base64,zlib;"
        f"exec(zlib.decompress(base64.b64decode('{packed}')), {{'__name__': 'remotedev-boot'}})\n"
    ).encode()
