"""Runs one program locally and in CUDA mode, and compares the two."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

HERE = Path(__file__).parent
OUTPUT = HERE.parent.parent / "build" / "programs"
CONFINED = HERE / "scripts" / "confined.py"
LAUNCHERS = {"cpu": [], "cuda": ["-m", "remotedev", "run", "local/cpu"]}
SECONDS = 900
ROUGH = 0.05  # For the result named "rough", which has half precision only on a GPU.
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
    "KERAS_BACKEND": "torch",
    "MPLBACKEND": "agg",
    "MPLCONFIGDIR": str(OUTPUT / "matplotlib"),
    "OMP_NUM_THREADS": "1",  # The order of a sum depends on the number of threads.
    "PYTHONHASHSEED": "0",
}


class Failure(Exception):
    pass


class Cost(NamedTuple):
    """Of a program's median step."""

    waits: int
    sent: int
    received: int


def run(program, device, variables):
    folder = OUTPUT / program.name / device
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    script, log = HERE / "scripts" / f"with_{program.name}.py", folder / "log.txt"
    settings = dict.fromkeys(("HF_HOME", "KERAS_HOME", "YOLO_CONFIG_DIR"), str(folder))
    environment = os.environ | ENVIRONMENT | settings | variables
    environment["PROGRAM_REPORT"] = str(folder / "report")
    with log.open("w") as output:
        try:
            status = subprocess.call(
                [sys.executable, *LAUNCHERS[device], CONFINED, script],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            status = f"no end after {SECONDS} s"
    if status:
        raise Failure(f"the run on {device} failed ({status}):\n{log.read_text()[-4000:]}")
    return torch.load(folder / "report")


def leaves(value, path=""):
    if isinstance(value, torch.Tensor):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, each in items for k, v in leaves(each, f"{path}/{key}").items()}


def differences(actual, expected, tolerance):
    actual, expected = leaves(actual), leaves(expected)
    if actual.keys() != expected.keys():
        yield f"only one run has {sorted(actual.keys() ^ expected.keys())}"
        return
    if not any(value.count_nonzero() for value in expected.values()):
        yield "there are no numbers to compare"
    for path, value in expected.items():
        if not value.isfinite().all():
            yield f"{path}: the local values are not finite"
            continue
        is_rounded = value.is_floating_point() and value.numel()
        share = ROUGH if path.startswith("/rough") else tolerance
        allowed = share * value.abs().max().item() + 1e-6 if is_rounded else 0
        try:
            torch.testing.assert_close(actual[path], value, rtol=0, atol=allowed)
        except AssertionError as error:
            yield f"{path}: {' '.join(str(error).split())}"


def judge(program, local, remote):
    """Its cost, if it has used the device and agreed with the local run."""
    if (local["devices"], remote["devices"]) != (["cpu"], ["cuda"]):
        raise Failure(f"it ran on {local['devices']} locally, and then on {remote['devices']}")
    if found := list(differences(remote["values"], local["values"], program.tolerance)):
        raise Failure("\n".join([f"{len(found)} of its results differ:", *found[:10]]))
    steps = remote["steps"]
    if not steps or not all(step["ops"] for step in steps):
        raise Failure(f"the worker should run ops in every step: {steps}")
    counters = "round_trips", "bytes_sent", "bytes_received"
    return Cost(*(statistics.median_low(step[name] for step in steps) for name in counters))


def check(program, variables):
    return judge(program, run(program, "cpu", variables), run(program, "cuda", variables))
