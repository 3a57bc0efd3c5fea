"""What must come before the rest of the package."""

import importlib
import json
import os
import sys

if sys.platform == "win32":
    raise ImportError(
        "remotedev does not run on Windows itself. Use it inside WSL: run `wsl --install`, "
        "and install Python, torch and remotedev there."
    )

# In a child of `remotedev run`, importing torch imports our modules. None may be half imported.
if (_plan := os.environ.get("REMOTEDEV_CUDA")) and "specs" not in json.loads(_plan):
    importlib.import_module("torch")
