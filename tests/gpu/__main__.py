"""Compares remotedev with native CUDA on this machine's GPU, times it, and writes a report.

The exit status is 0 if all ran and agreed, 1 if anything differed or failed, and 2 if something
was not run.
"""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path

from . import requirements

BUILD = requirements.ROOT / "build"


def parser():
    options = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    add = options.add_argument
    add("only", nargs="*", metavar="CHECK[:REGEX]", help="run only these checks, or these cases")
    add("--device", default="cuda:0", help="another GPU, or cpu (default: cuda:0)")
    add("--seconds", type=float, default=460, help="when to stop (default: 460)")
    add("--report", type=Path, default=BUILD / "gpu-report.md", help="default: build/gpu-report.md")
    add("--wheels", type=Path, default=BUILD / "wheels", help="default: build/wheels")
    add("--checks", default="tests.gpu.checks", help="the module that defines the checks")
    return options


def main():
    start, options = time.monotonic(), parser().parse_args()
    with tempfile.TemporaryDirectory(prefix="remotedev-gpu-") as folder:
        try:
            requirements.provide(options.wheels, Path(folder, "packages"))
            from . import registry, report, runner  # They import torch.

            importlib.import_module(options.checks)
            run = runner.Run(registry.select(options.only), options, Path(folder))
            run.until(start + options.seconds)
        except requirements.CannotRun as problem:
            print(f"Nothing was checked: {problem}", file=sys.stderr)
            return 2
    text = report.render(run, time.monotonic() - start)
    print(f"\n{text}")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text(text)
    print(f"This report is in {options.report}")
    return report.exit_status(run)


sys.exit(main())
