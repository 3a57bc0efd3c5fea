"""Fetches torch's tests, runs them on a CPU worker, and counts the outcomes."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from .known import GROUPS, group_of

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/torch-tests"
# The last of conda-forge's builds that holds torch's test folder.
PACKAGE = "conda-forge/linux-64::pytorch=2.8.0=cpu_generic_py311_h63106fc_0"
FILES = """test_view_ops.py test_indexing.py test_type_promotion.py test_autograd.py
    test_autocast.py test_nn.py test_optim.py test_cuda.py test_cuda_multigpu.py
    test_cuda_nvml_based_avail.py test_cuda_primary_ctx.py test_cuda_sanitizer.py
    test_cuda_trace.py""".split()
GOAL = 0.97


def fetch():
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("MAMBA", "micromamba"), "create", "-qy", "--no-deps"]
        subprocess.run([*command, "-p", f"{folder}/env", "-c", "conda-forge", PACKAGE], check=True)
        (record,) = Path(folder, "env/conda-meta").glob("pytorch-*.json")
        package = Path(json.loads(record.read_text())["extracted_package_dir"])
    partial = shutil.copytree(package / "info/test/test", f"{FOLDER}.part", dirs_exist_ok=True)
    os.rename(partial, FOLDER)


def run(options, more):
    """Returns the outcome of each test, and what went wrong. Xdist carries on after a crash."""
    outcomes = FOLDER.with_suffix(".jsonl")
    outcomes.write_text("")
    command = [sys.executable, "-m", "remotedev", "run", "--threads", "1", "a/cpu,b/cpu"]
    command += ["-m", "pytest", "-c", os.devnull, "--rootdir=.", "--noconftest", "-q", "--tb=short"]
    command += ["--no-summary", "-p", "no:cacheprovider", "-p", "tests.upstream.plugin"]
    command += [f"--outcomes={outcomes}", f"--one-in={options.one_in}", "--timeout=300"]
    command += ["-n", "2", "--max-worker-restart=100", *["--with-known"] * options.with_known]
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "cuda", "PYTHONPATH": paths}
    ignored = "CI", "PYTEST_ADDOPTS"  # Torch's harness would take the first for its own CI.
    environment = {k: v for k, v in os.environ.items() if k not in ignored} | variables
    done = subprocess.run([*command, *more, *(options.file or FILES)], cwd=FOLDER, env=environment)
    if done.returncode not in (0, 1):
        sys.exit(f"pytest ended with status {done.returncode}")
    lines = map(json.loads, outcomes.read_text().splitlines())
    failures_last = sorted(lines, key=lambda line: line[1] == "failed")
    return {name: (outcome, text) for name, outcome, text in failures_last}


def report(outcomes):
    """Returns whether all is as `known.toml` says."""
    counts, reasons = Counter(), Counter()
    for name, (outcome, text) in sorted(outcomes.items()):
        if (group := group_of(name)) and outcome != "passed":
            counts[group.kind] += 1
            reasons[group.reason] += 1
            continue
        counts[outcome] += 1
        if outcome == "failed":
            print(f"\nFAILED {name}\n{text}")
        elif group:
            print(f"{name} passes, although known.toml lists it.")
    for group in GROUPS:
        if reasons[group.reason]:
            print(f"{reasons[group.reason]:5}  {group.kind}: {group.reason}")
    print(f"{counts['skipped']:5}  skipped by torch")
    possible = counts["passed"] + counts["failed"] + counts["limit"]
    share = counts["passed"] / max(possible, 1)
    print(f"{counts['passed']} passed, of {possible} that could with a CPU worker: {share:.1%}")
    return not counts["failed"] and share >= GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--file", action="append", help="run only this file of torch's")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="run a fixed slice")
    parser.add_argument("--with-known", action="store_true", help="run those of known.toml too")
    options, more = parser.parse_known_args()
    if not FOLDER.exists():
        fetch()
    sys.exit(not report(run(options, more)))


if __name__ == "__main__":
    main()
