"""Makes do with the Python that is there, and says at once what it lacks. It imports no torch."""

import configparser
import importlib
import importlib.util
import os
import shlex
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = "cloudpickle", "tqdm", "wrapt"


class CannotRun(Exception):
    """Says why, and the remedy."""


def is_missing(package):
    return importlib.util.find_spec(package) is None


def provide(wheels, folder):
    """Unpack the wheels of missing packages into `folder`, for this process and its children."""
    folder.mkdir()
    for wheel in sorted(wheels.glob("*.whl")):
        if is_missing(wheel.name.partition("-")[0]):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    # A checkout that is not installed has no entry point for backend="remote".
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    (record := folder / "remotedev-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: remotedev\nVersion: 0\n")
    backends = setup["options.entry_points"]["torch_dynamo_backends"]
    (record / "entry_points.txt").write_text(f"[torch_dynamo_backends]{backends}\n")
    sys.path.append(str(folder))
    paths = str(ROOT), str(folder), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    importlib.invalidate_caches()

    problems = []
    if is_missing("torch"):
        problems.append(
            f"{sys.executable} has no torch. Name a Python with a CUDA build of 2.11 or later:\n"
            "    make test-gpu PYTHON=/path/to/python"
        )
    if names := " ".join(filter(is_missing, PACKAGES)):
        problems.append(
            f"remotedev needs these packages: {names}. Install them:\n"
            f"    {shlex.quote(sys.executable)} -m pip install {names}\n"
            "Or, with no network here, download them on another machine:\n"
            f"    pip download --no-deps --only-binary=:all: --dest wheels {names}\n"
            f"Copy that folder to {wheels}, or name it with --wheels. Nothing is installed."
        )
    if problems:
        raise CannotRun("\n".join(problems))
