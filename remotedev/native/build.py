"""Compiles the core against the installed torch, once for each version of either."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .. import internals
from ..protocol.internals import torch_version

SOURCES = Path(__file__).with_name("csrc")
_TORCH = Path(torch.__file__).parent


class NotBuilt(Exception):
    """Says why there is no library."""


def _c10() -> Path:
    """Torch's headers go with its libraries, which conda keeps outside the package."""
    return (_TORCH / "lib" / f"libc10.{'dylib' if sys.platform == 'darwin' else 'so'}").resolve()


def compile_flags() -> list[str]:
    standard = "c++20" if torch_version() >= (2, 12) else "c++17"
    flags = [f"-std={standard}", "-isystem", str(_c10().parents[1] / "include")]
    if torch.distributed.is_available():
        flags.append("-DREMOTEDEV_DISTRIBUTED")
    if sys.platform == "linux":
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return flags


def link_flags() -> list[str]:
    folder = _TORCH / "lib"
    libraries = "-ltorch_python", "-ltorch_cpu", "-lc10"
    return [
        "-shared",
        "-fPIC",
        f"-L{folder}",
        "-Xlinker",
        "-rpath",
        "-Xlinker",
        str(folder),
        *libraries,
        # Python's own functions are found in the process.
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
    ]


def _library_path() -> Path:
    build = internals.torch_commit, _c10().stat().st_size  # Conda's builds name no commit.
    key = hashlib.sha256(repr((build, compile_flags(), os.uname().machine)).encode())
    for source in sorted(SOURCES.iterdir()):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "remotedev" / f"core-{torch.__version__}-{key.hexdigest()[:16]}.so"


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    raise NotBuilt(
        f"there is no C++ compiler{f' named {chosen[0]}' if chosen else ''}. "
        "Install g++, or on a Mac run xcode-select --install"
    )


def library(*, retry: bool = False) -> Path:
    """A build that failed is tried again only with `retry`, or with another compiler."""
    try:
        path = _library_path()
        if not path.exists():
            compiler = _compiler()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be building it.
                if not path.exists():
                    _build(path, compiler, retry)
    except OSError as error:
        raise NotBuilt(f"its cache cannot be written ({error}). Set XDG_CACHE_HOME") from None
    return path


def _build(path: Path, compiler: list[str], retry: bool) -> None:
    log, heading = path.with_suffix(".log"), f"{shlex.join(compiler)} failed:\n".encode()
    failure = NotBuilt(f"its build failed: see {log}. `remotedev doctor` tries again")
    if not retry and log.exists() and log.read_bytes().startswith(heading):
        raise failure
    print(f"remotedev: compiling its core for torch {torch.__version__}, once.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        source = str(SOURCES / "core.cpp")
        command = [*compiler, "-O2", *compile_flags(), source, "-o", str(draft), *link_flags()]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            log.write_bytes(heading + done.stdout + done.stderr)
            print(f"remotedev: going on without its core, since {failure}.", file=sys.stderr)
            raise failure
        draft.rename(path)
