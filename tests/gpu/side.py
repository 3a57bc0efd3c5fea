"""The program of one side: `python -m tests.gpu.side NAME DEVICE CHECKS FD`.

It answers each request on that descriptor with a pickle of its result, or of its error.
"""

import faulthandler
import importlib
import pickle
import platform
import random
import socket
import sys
import traceback
import warnings

import torch

from ..cuda import null
from .comparing import recorded
from .registry import CHECKS, Side


def require_working(device):
    """A late error, a ruined context or a lost worker raises here, and not in the next case."""
    torch.ones(1, device=device).cpu()


def open_side(name, device):
    hardware = torch.device(device).type
    if name == "native":
        if hardware == "cuda":
            torch.cuda.set_device(device)
    elif name == "RemoteDevice":
        import remotedev

        remotedev.spawn("local")
        device = remotedev.RemoteDevice(f"local/{device}")
    else:
        device = "cuda"
    require_working(device)
    return Side(device, hardware, name == "native", hardware == "cuda" and null.is_loaded())


def describe(side):
    is_gpu = side.hardware == "cuda"
    return {
        "device": side.module.get_device_name(side.device) if is_gpu else "CPU",
        "is_null": side.is_null,
        "versions": f"torch {torch.__version__} and Python {platform.python_version()}",
    }


def cases_of(side, name):
    cases = CHECKS[name].cases
    return list(cases(side) if callable(cases) else cases)


def run(side, name, case):
    check, found = CHECKS[name], []
    # TF32 would magnify the last-bit noise of atomic adds a thousand times.
    torch.backends.cudnn.allow_tf32 = check.is_timing
    torch.backends.cudnn.deterministic = not check.is_timing
    for _ in range(1 if check.is_timing else check.runs):
        torch.manual_seed(0)
        random.seed(0)
        results = check.function(side, case) if case else check.function(side)
        found.append(results if check.is_timing else recorded(results, side))
        require_working(side.device)
    return found


def main(name, device, checks, descriptor):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    importlib.import_module(checks)
    side, stream = open_side(name, device), socket.socket(fileno=int(descriptor)).makefile("rwb")
    requests = {"describe": describe, "cases": cases_of, "run": run}
    while True:
        try:
            request, *arguments = pickle.load(stream)
        except EOFError:
            return
        try:
            reply = requests[request](side, *arguments), None
        except Exception as error:
            frames = traceback.format_tb(error.__traceback__)[1:]
            place = "".join(frames if len(frames) < 7 else [*frames[:4], "  ...\n", *frames[-2:]])
            reply = None, f"{type(error).__name__}: {str(error)[:1500]}\n{place}"
        pickle.dump(reply, stream)
        stream.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
