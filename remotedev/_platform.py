"""Imported first, so that Windows gets one clear error."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "remotedev does not run on Windows itself. Use it inside WSL: run `wsl --install`, "
        "and install Python, torch and remotedev there."
    )
