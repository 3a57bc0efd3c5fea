"""Python imports this as it starts, in a script of `remotedev run` and in all its children.

Any Python 3 may be such a child, so this needs only the standard library.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import sys
from types import ModuleType

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_STARTED = "_remotedev_startup"  # A name in `sys.modules`, which `_remotedev_autoload` looks for.
_this = sys.modules[__name__]


def _take_devices() -> None:
    importlib.import_module("remotedev.cuda").follow_plan()


def _take_devices_or_say_so() -> None:
    if importlib.util.find_spec("remotedev"):
        return _take_devices()
    print(
        f'remotedev: "cuda" does not mean the remote devices in {sys.executable}, because that '
        "Python has no remotedev. Install it there, or start this child with sys.executable.",
        file=sys.stderr,
    )


class _AfterTorch:
    """An import hook, so that a child that never imports torch pays nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "torch":
                    _take_devices_or_say_so()

            spec.loader.exec_module = exec_module
        return spec


def start() -> None:
    plan = json.loads(os.environ.get("REMOTEDEV_CUDA") or "{}")
    if not plan or _STARTED in sys.modules:
        return
    sys.modules[_STARTED] = _this
    is_script = "specs" in plan
    # Another Python must not get this one's packages.
    is_same_python = is_script or plan["prefix"] == os.path.realpath(sys.prefix)
    if is_same_python and not importlib.util.find_spec("remotedev"):
        sys.path.append(os.path.dirname(os.path.dirname(_FOLDER)))
    if is_same_python:
        sys.path[:0] = plan.get("borrowed", [])
    if is_script:
        _start_script(plan)
    elif "torch" in sys.modules:
        _take_devices_or_say_so()
    else:
        last = importlib.import_module("importlib.machinery").PathFinder
        sys.meta_path.insert(sys.meta_path.index(last), _AfterTorch())


def _start_script(plan: dict[str, Any]) -> None:
    """Python would print an error from here and go on, to run the script with no device."""
    try:
        freeze = gc.freeze  # Our patch of it would search for tensors, and there are none yet.
        gc.disable()  # Collections find nothing among what these imports make, and take a tenth.
        importlib.import_module("remotedev.connecting.head_start").start(plan)
        _take_devices()
        freeze()
        gc.enable()
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        print(f"remotedev run failed: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    del sys.modules[__name__]
    try:
        # The one that this hides goes first. Homebrew's sets the prefix, and the path to torch.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, _this)
        start()
