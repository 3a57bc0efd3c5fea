"""No function of torch's may read a handle as a pointer."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("call_everything.py")


@pytest.mark.timeout(1500)
@pytest.mark.slow
def test_every_function_works_or_raises(request, tmp_path):
    step = 1 if request.config.getoption("--full") else 3
    first, called, crashed = 0, 0, []
    while True:
        command = [sys.executable, SCRIPT, str(first), str(step)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        lines = [line.split() for line in done.stdout.splitlines() if line[:1].isdigit()]
        called += len(lines)
        if done.returncode >= 0:
            break
        crashed.append(f"{lines[-1][1]}: signal {-done.returncode}")
        first = int(lines[-1][0]) + step
    assert (done.returncode, crashed) == (0, []), done.stderr[-2000:]
    assert called > 2000 // step
