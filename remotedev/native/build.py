"""Compiles the core against the installed torch, once for each version of either."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from .. import internals
from ..protocol.internals import torch_version

SOURCES = Path(__file__).with_name("csrc")
OPTIMIZATION = "-O2"
_TORCH = Path(torch.__file__).parent
_GET_A_COMPILER = (
    "On a Mac, run xcode-select --install. Elsewhere, install the package g++ (apt), "
    "gcc-c++ (dnf) or cxx-compiler (conda)"
)
_PASSING_TROUBLE = re.compile(
    rb"Killed|signal terminated|No space left|quota exceeded|memory exhausted"
)
_SEARCH_PATHS = "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "SDKROOT", "DEVELOPER_DIR"


class NotBuilt(Exception):
    """Says why there is no library."""


def _c10() -> Path:
    """Torch's headers go with its libraries, which conda keeps outside the package."""
    return (_TORCH / "lib" / f"libc10.{'dylib' if sys.platform == 'darwin' else 'so'}").resolve()


def _standard() -> str:
    return "-std=c++20" if torch_version() >= (2, 12) else "-std=c++17"


def compile_flags() -> list[str]:
    flags = [_standard(), "-isystem", str(_c10().parents[1] / "include")]
    if torch.distributed.is_available():
        flags.append("-DREMOTEDEV_DISTRIBUTED")
    if sys.platform == "linux":
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return flags


def _shared_flags() -> list[str]:
    # Python's own functions are found in the process.
    lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return ["-shared", "-fPIC", *lookup]


def link_flags() -> list[str]:
    folder = _TORCH / "lib"
    libraries = "-ltorch_python", "-ltorch_cpu", "-lc10"
    rpath = "-Xlinker", "-rpath", "-Xlinker", str(folder)
    return [*_shared_flags(), f"-L{folder}", *rpath, *libraries]


def library(*, retry: bool = False) -> Path:
    """A build that failed is tried again once the compiler has changed, or with `retry`."""
    build = internals.torch_commit, _c10().stat().st_size  # Conda's builds name no commit.
    sources = b"".join(source.read_bytes() for source in sorted(SOURCES.iterdir()))
    path = _cached(f"core-{torch.__version__}", sources, build, compile_flags())
    arguments = [OPTIMIZATION, *compile_flags(), str(SOURCES / "core.cpp"), *link_flags()]
    return _built(path, arguments, f"its core for torch {torch.__version__}", retry)


def extension(name: str, source: str) -> Path:
    """A module for this Python, from C++ that needs only Python's headers."""
    path = _cached(name, source.encode(), sysconfig.get_config_var("SOABI"))
    arguments = ["-isystem", sysconfig.get_path("include"), *_shared_flags(), "-x", "c++", "-"]
    return _built(path, arguments, f"the module {name}", retry=True, source=source)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "remotedev")


def _cached(name: str, source: bytes, *inputs: object) -> Path:
    key = hashlib.sha256(repr((*inputs, os.uname().machine)).encode() + source)
    return cache_folder() / f"{name}-{key.hexdigest()[:16]}.so"


def _built(path: Path, arguments: list[str], what: str, retry: bool, source: str = "") -> Path:
    try:
        if not path.exists():
            compiler = _compiler()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be building it.
                if not path.exists():
                    _build(path, compiler, arguments, what, retry, source)
    except OSError as error:
        raise NotBuilt(f"its cache cannot be written ({error}). Set XDG_CACHE_HOME") from None
    return path


def _run(command: list[str], source: str = "") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            command, input=source.encode(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 126, str(error).encode())


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if (path := shutil.which(command[0])) and not _is_apples_stub(path):
            return [path, *command[1:]]
    named = f" named {chosen[0]}" if chosen else ""
    raise NotBuilt(f"there is no C++ compiler{named}. {_GET_A_COMPILER}")


def _is_apples_stub(path: str) -> bool:
    """Without the developer tools, running it would open a dialog each time."""
    is_apples = sys.platform == "darwin" and path.startswith("/usr/bin/")
    return is_apples and _run(["/usr/bin/xcode-select", "-p"]).returncode == 2


def _require_working(compiler: list[str], draft: Path) -> None:
    """Its failure is not remembered, since the remedy may change no file that we know of."""
    flags = _standard(), *_shared_flags(), "-x", "c++", "-", "-o", str(draft)
    done = _run([*compiler, *flags], "#include <version>\n")
    if done.returncode:
        said = done.stdout.decode(errors="replace").strip().partition("\n")[0][:200]
        raise NotBuilt(
            f"{shlex.join(compiler)} cannot build even an empty library ({said or 'no message'}). "
            f"{_GET_A_COMPILER}"
        )


def _identity(compiler: list[str]) -> bytes:
    paths = [os.environ.get(name) for name in _SEARCH_PATHS]
    facts = _run([*compiler, "--version"]).stdout, os.stat(compiler[0]).st_mtime_ns, paths
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return os.fsencode(f"{shlex.join(compiler)} ({digest})")


def _build(
    path: Path, compiler: list[str], arguments: list[str], what: str, retry: bool, source: str
) -> None:
    log, heading = path.with_suffix(".log"), _identity(compiler) + b" failed:\n"
    failure = NotBuilt(f"its build failed: see {log}. `remotedev doctor` tries again")
    if not retry and log.exists() and log.read_bytes().startswith(heading):
        raise failure
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        _require_working(compiler, draft)
        print(f"remotedev: compiling {what}, once.", file=sys.stderr)
        done = _run([*compiler, *arguments, "-o", str(draft)], source)
        if done.returncode:
            will_recur = done.returncode > 0 and not _PASSING_TROUBLE.search(done.stdout)
            log.write_bytes(heading * will_recur + done.stdout)
            print(f"remotedev: going on without {what}, since {failure}.", file=sys.stderr)
            raise failure
        draft.rename(path)
