"""Puts the releases of `older.txt` in front of those that the environment has."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .running import HERE, OUTPUT

RELEASES = HERE / "older.txt"


def variables():
    """For a child process. The first call installs the releases."""
    digest = hashlib.sha256(RELEASES.read_bytes() + sys.version.encode()).hexdigest()[:12]
    folder = OUTPUT / f"older-{digest}" / "site-packages"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "partial")  # An install that is cut short must not count.
            options = ["--quiet", "--no-deps", "--target", partial, "--requirement", RELEASES]
            subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
            partial.rename(folder)
    entries = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(entries)}
