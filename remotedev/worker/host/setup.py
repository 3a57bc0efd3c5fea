"""The far half of `remotedev setup`. It is sent alone, and has to run on Python 3.7.

Each environment is built in a folder of its own, and a link is turned to it once it works.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_RECORD = "remotedev.json"
_CHECK = """
import platform, sys, torch
gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(f"It has Python {platform.python_version()}, torch {torch.__version__} and {gpus} GPUs.")
sys.exit(sys.argv[1] == "True" and not gpus)
"""


def _say(text: str) -> None:
    print(text, flush=True)


def _succeeds(*command: object, is_quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if is_quiet else 1
    try:
        words = list(map(str, command))
        return not subprocess.call(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    except OSError:
        return False


def _find_uv(folder: Path) -> str:
    """An older one cannot choose a build of torch."""
    places = shutil.which("uv"), os.path.expanduser("~/.local/bin/uv"), folder / "uv/bin/uv"
    for uv in filter(None, places):
        if _succeeds(uv, "pip", "install", "--torch-backend=auto", "--help", is_quiet=True):
            return str(uv)
    _say("Downloading uv, the installer, with pip (about 25 MB).")
    with tempfile.TemporaryDirectory(dir=folder, prefix="environment-") as scratch:
        python = sys.executable
        if not _succeeds(python, "-m", "pip", "--version", is_quiet=True):
            _succeeds(python, "-m", "venv", scratch, is_quiet=True)
            python = f"{scratch}/bin/python"
        flags = "--ignore-requires-python", "--only-binary=uv", f"--target={scratch}/uv"
        if not _succeeds(python, "-m", "pip", "install", *flags, "uv"):
            sys.exit("that machine has no uv, and pip could not fetch it. Install uv there.")
        shutil.rmtree(folder / "uv", ignore_errors=True)
        os.rename(f"{scratch}/uv", folder / "uv")
    return str(places[-1])


def _build(uv: str, place: Path, python: str, requirements: list[str]) -> None:
    make = uv, "venv", "--no-project", "--allow-existing", place, "--python"
    if not _succeeds(*make, python):
        _say(f"Python {python} cannot be had. With another, your code will travel as source.")
        if not _succeeds(*make, ">=3.10"):
            sys.exit("uv found no Python 3.10 or newer, and could not download one. Install one.")
    install = uv, "pip", "install", "--python", place / "bin/python"
    backend = f"--torch-backend={os.environ.get('UV_TORCH_BACKEND', 'auto')}"
    if not _succeeds(*install, backend, *requirements):
        _say("Trying the package index's own build of torch instead.")
        os.environ.pop("UV_TORCH_BACKEND", None)
        if not _succeeds(*install, *requirements):
            sys.exit("uv could not install the packages, and says why above. Nothing was changed.")
    has_gpu = _succeeds("nvidia-smi", "-L", is_quiet=True)
    if not _succeeds(place / "bin/python", "-c", _CHECK, has_gpu):
        sys.exit(
            "that torch does not work there, or finds no GPU. Update the driver, or name a build, "
            "as with --env UV_TORCH_BACKEND=cu126. Nothing was changed."
        )


def _remove_unused(link: Path) -> None:
    """A running worker may yet import from an earlier environment."""
    running = subprocess.getoutput("cat /proc/[0-9]*/cmdline 2>/dev/null | tr -cd ' -~'; ps xww")
    for place in link.parent.glob(f"{link.name}-*"):
        if place.resolve() != link.resolve() and f"{place.name}/bin/python" not in running:
            shutil.rmtree(place, ignore_errors=True)


def _end_with_link() -> None:
    """Ctrl-C on the client, or a lost link, ends uv too."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        os.killpg(0, signal.SIGTERM)

    with contextlib.suppress(PermissionError):  # It leads a session already.
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was interrupted. Nothing was changed."))
    threading.Thread(target=watch, daemon=True).start()


def main(path: str, python: str, wanted: dict[str, str]) -> None:
    """`wanted` has a requirement for each package's name. Those of earlier runs stay."""
    link = Path(path).expanduser()
    link.parent.mkdir(parents=True, exist_ok=True)
    os.chdir(link.parent)
    try:
        fcntl.flock(os.open(".lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("another `remotedev setup` is running there. Wait for it.")
    earlier = json.loads((link / _RECORD).read_text()) if (link / "bin/python").exists() else {}
    record = {"python": python, "packages": {**earlier.get("packages", {}), **wanted}}
    requirements = list(record["packages"].values())  # type: ignore[attr-defined]
    summary = f"Python {python} with {', '.join(requirements)}"
    if record == earlier:
        return _say(f"{link} already has {summary}.")
    _say(f"Making {link}: {summary}.")
    _say("That machine downloads what it lacks. A CUDA build of torch is about 3 GB.")
    _end_with_link()
    try:
        uv = _find_uv(link.parent)
        place = Path(tempfile.mkdtemp(dir=link.parent, prefix=f"{link.name}-"))
        _build(uv, place, python, requirements)
        (place / _RECORD).write_text(json.dumps(record))
        (place / "link").symlink_to(place.name)
        os.replace(place / "link", link)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _remove_unused(link)
    _say("Done. Connections that name no Python now use it.")
