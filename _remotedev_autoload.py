"""Torch calls this in every program that imports it, so it is outside the package, and small.

It reaches the children of `remotedev run` that `sitecustomize` cannot: those with -I or -E, and
those for which a shell replaces PYTHONPATH.
"""

import importlib.util
import os
import sys


def follow_plan() -> None:
    if os.environ.get("REMOTEDEV_CUDA") and "_remotedev_startup" not in sys.modules:
        # The rest of torch's import, which would take CUDA mode for a CUDA build.
        if importlib.util.find_spec("torch._native"):
            importlib.import_module("torch._native")
        importlib.import_module("remotedev._startup.sitecustomize").start()
