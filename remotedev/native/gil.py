"""Turns the GIL back on in a free-threaded Python: it is the lock of the core and of the queue."""

import importlib.util
import sys
import warnings

from ..errors import RemoteError
from ..protocol.toolchain import NotBuilt
from . import build

# Python has no function for this, but does it for an extension that does not say it is thread-safe.
_NAME = "remotedev_gil"
_SOURCE = f"""
#include <Python.h>
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{_NAME}"}};
PyMODINIT_FUNC PyInit_{_NAME}() {{ return PyModuleDef_Init(&definition); }}
"""


def _is_on() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def keep_on() -> None:
    if _is_on():
        return
    reason = "PYTHON_GIL=0 or -X gil=0 keeps it off"
    try:
        spec = importlib.util.spec_from_file_location(_NAME, build.extension(_NAME, _SOURCE))
        assert spec
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The global interpreter lock", RuntimeWarning)
            importlib.util.module_from_spec(spec)
    except (NotBuilt, ImportError) as error:
        reason = str(error)
    if not _is_on():
        raise RemoteError(
            "remotedev needs the GIL, so start this free-threaded Python with PYTHON_GIL=1. "
            f"It could not turn the GIL on by itself, since {reason}."
        )
