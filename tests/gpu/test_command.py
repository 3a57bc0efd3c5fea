"""`python -m tests.gpu` on a CPU worker, where values are compared."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import pytest

from . import checks, command, registry
from .requirements import ROOT

pytestmark = pytest.mark.slow
FAULTY = "--device", "cpu", "--checks", "tests.gpu.faulty"


def test_every_check_agrees_with_no_optional_package(tmp_path):
    absent = "expecttest", "pytest", "hypothesis", "scipy", "torchvision", "transformers"
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    status, report, rows = command.run(tmp_path, "--device", "cpu", *command.QUICK, env=env)
    assert status == 0, report
    assert rows.keys() == registry.CHECKS.keys() - {"triton_kernels"}
    assert rows["training"][0].startswith(f"{len(checks.MODELS)} passed")
    assert rows["seeds"] == ["1 passed (1 exactly)"] * 2
    assert re.search(r"\| mlp +\| [\d.]+ ms +(\| [\d.]+ ms \([\d.]+x\) +){2}\|", report)
    assert "Values were compared on a CPU" in report


def test_a_wrong_value_a_crash_and_a_hang_fail_and_lose_no_other_check(tmp_path):
    names = "wrong_value", "crash_or_hang", "needy", "sound"
    status, report, rows = command.run(tmp_path, *FAULTY, *names)
    assert status == 1
    assert rows == {
        "wrong_value": ["1 FAILED"] * 2,
        "crash_or_hang": ["1 FAILED"] * 2,
        "needy": ["1 not run"] * 2,
        "sound": ["1 passed (1 exactly)"] * 2,
    }
    assert "x, in run 1: result 0 is off by 0.0017 of its norm" in report
    assert "with RemoteDevice: its process ended with status -9" in report
    assert "with remotedev run: it gave no answer in time" in report
    assert "it needs no_such_package" in report


def test_what_the_deadline_cuts_off_is_not_run(tmp_path):
    status, report, rows = command.run(tmp_path, *FAULTY, "--seconds", "10", "endless", "sound")
    assert status == 2
    assert rows == {"endless": ["1 not run"] * 2, "sound": ["1 not run"] * 2}
    assert "Incomplete" in report


def test_missing_packages_are_named_and_carried_wheels_are_used(tmp_path):
    def complaint():
        bare = [sys.executable, "-S", "-E", "-m", "tests.gpu", "--wheels", tmp_path]
        done = subprocess.run(bare, capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == 2
        return done.stderr

    assert "--dest wheels cloudpickle tqdm wrapt\n" in complaint()
    with zipfile.ZipFile(tmp_path / "cloudpickle-3.0-py3-none-any.whl", "w") as wheel:
        for path in Path(cloudpickle.__file__).parent.glob("*.py"):
            wheel.write(path, f"cloudpickle/{path.name}")
    assert "--dest wheels tqdm wrapt\n" in complaint()
