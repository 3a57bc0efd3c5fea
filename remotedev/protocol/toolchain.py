"""Compiles C++ on this machine and keeps the result, for the cores of both ends."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from . import internals
from .internals import torch_version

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


def is_turned_off() -> bool:
    return os.environ.get("REMOTEDEV_NATIVE", "").lower() in ("0", "false")


def _c10() -> Path:
    """Torch's headers go with its libraries, which conda keeps outside the package."""
    return (_TORCH / "lib" / f"libc10.{'dylib' if sys.platform == 'darwin' else 'so'}").resolve()


def _standard() -> str:
    return "-std=c++20" if torch_version() >= (2, 12) else "-std=c++17"


def include_folder() -> Path:
    return _c10().parents[1] / "include"


def compile_flags() -> list[str]:
    flags = [_standard(), "-isystem", str(include_folder())]
    if torch.distributed.is_available():
        flags.append("-DREMOTEDEV_DISTRIBUTED")
    if sys.platform == "linux":
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return flags


def shared_flags() -> list[str]:
    # Python's own functions are found in the process.
    lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return ["-shared", "-fPIC", *lookup]


def link_flags() -> list[str]:
    folder = _TORCH / "lib"
    libraries = "-ltorch_python", "-ltorch_cpu", "-lc10"
    rpath = "-Xlinker", "-rpath", "-Xlinker", str(folder)
    return [*shared_flags(), f"-L{folder}", *rpath, *libraries]


def against_torch(name: str, files: dict[str, bytes], folder: Path) -> "Build":
    flags = [OPTIMIZATION, *compile_flags()]
    torch_build = internals.torch_commit, _c10().stat().st_size  # Conda's builds name no commit.
    inputs = torch_build, flags
    return Build(f"{name}-{torch.__version__}", files, flags + link_flags(), folder, inputs)


class Build:
    """A library made from `files`, one of which ends in .cpp. `inputs` also tell builds apart."""

    def __init__(
        self, name: str, files: dict[str, bytes], flags: list[str], folder: Path, inputs: object
    ) -> None:
        self._files, self._flags = files, flags
        key = hashlib.sha256(repr((inputs, os.uname().machine)).encode() + b"".join(files.values()))
        self.path = folder / f"{name}-{key.hexdigest()[:16]}.so"

    def run(self, what: str = "", *, retry: bool = False) -> Path:
        """It announces a build of `what`. With none, it is silent and yields to other work."""
        path = self.path
        try:
            if not path.exists():
                compiler = _compiler()
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with path.with_suffix(".lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be building it.
                    if not path.exists():
                        self._compile(compiler, what, retry)
        except OSError as error:
            raise NotBuilt(f"its cache cannot be written ({error}). Set XDG_CACHE_HOME") from None
        return path

    def _compile(self, compiler: list[str], what: str, retry: bool) -> None:
        log, heading = self.path.with_suffix(".log"), _identity(compiler) + b" failed:\n"
        failure = NotBuilt(f"its build failed: see {log}. `remotedev doctor` tries again")
        if not retry and log.exists() and log.read_bytes().startswith(heading):
            raise failure
        folder = self.path.with_suffix(".draft")  # The next build clears what a killed one left.
        try:
            folder.mkdir(exist_ok=True)
            for name, text in self._files.items():
                (folder / name).write_bytes(text)
            [source] = folder.glob("*.cpp")
            draft = folder / self.path.name
            _require_working(compiler, draft)
            if what:
                print(f"remotedev: compiling {what}, once.", file=sys.stderr)
            command = [*compiler, str(source), *self._flags, "-o", str(draft)]
            done = _run(command if what else ["nice", *command], folder)
            if done.returncode:
                will_recur = done.returncode > 0 and not _PASSING_TROUBLE.search(done.stdout)
                log.write_bytes(heading * will_recur + done.stdout)
                if what:
                    print(f"remotedev: going on without {what}, since {failure}.", file=sys.stderr)
                raise failure
            draft.rename(self.path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _run(command: list[str], scratch: Path | None = None) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": str(scratch)} if scratch else None,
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
    (empty := draft.with_name("empty.cc")).write_text("#include <version>\n")
    flags = _standard(), *shared_flags(), str(empty), "-o", str(draft)
    done = _run([*compiler, *flags], draft.parent)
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
