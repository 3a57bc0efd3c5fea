"""Python imports this as it starts, in a script of `remotedev run` and in all its children."""

import contextlib
import importlib
import importlib.util
import json
import os
import sys

_FOLDER = os.path.dirname(__file__)


def _take_devices(_: object = None) -> None:
    importlib.import_module("remotedev.connecting.cuda_devices").follow_plan()


def _import_torch(_: object) -> None:
    importlib.import_module("torch")


def _start() -> None:
    plan = json.loads(os.environ.get("REMOTEDEV_CUDA", "{}"))
    if plan.get("prefix") != sys.prefix:  # Another Python may have another torch, or none.
        return
    if not importlib.util.find_spec("remotedev"):
        sys.path.append(os.path.dirname(os.path.dirname(_FOLDER)))
    if "specs" not in plan:
        import wrapt

        # A child that never imports torch pays nothing.
        wrapt.register_post_import_hook(_take_devices, "torch")
        # Torch must come before remotedev's modules, or the hook would find one half imported.
        wrapt.register_post_import_hook(_import_torch, "remotedev")
        return
    # Python would print an error from here and go on, to run the script with no device.
    try:
        _take_devices()
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        print(f"remotedev run failed: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    _start()
    _this = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)  # The one that this hides.
    sys.modules.setdefault(__name__, _this)
