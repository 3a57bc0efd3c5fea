"""Runs `python -m tests.gpu` for a test, and reads its report."""

import subprocess
import sys

from .requirements import ROOT

# With the operator samples and the timings, these reach every function of checks.py that a CPU can.
QUICK = [
    *("copies", "common_operators", "training", "seeds", "out_of_memory", "graphs", "tf32"),
    *("amp_training:mlp float16|transformer bfloat16", "compiling:remote", "step_times:mlp"),
    "samples:^(add|i0|empty|native_batch_norm|nn.functional.dropout)$",
    "distributed:storage|collectives|ddp",
    *("samples_under_autocast:^mm$", "strided_samples:^sum$"),
]


def run(folder, *arguments, env=None):
    """The exit status, the report, and the two cells of each row of its first table."""
    path = folder / "report.md"
    command = [sys.executable, "-m", "tests.gpu", "--report", path, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert path.exists(), done.stdout + done.stderr
    report = path.read_text()
    assert report in done.stdout
    table = next(part for part in report.split("\n\n") if part.startswith("| Check"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return done.returncode, report, {name: cells for name, *cells in rows}
