"""The tests of this folder again, with releases that are about a year old."""

import os
import sys

import pytest

from ..programs import older
from ..support import ROOT, run_command

# Before it asked torch for the accelerator, Accelerate refused float16 on a device it did not know.
CHOSEN = "(accelerate and not fp16) or trainer or peft or fabric or precision or trains"


@pytest.mark.timeout(900)
def test_older_releases_use_the_device_too():
    environment = os.environ | older.variables()
    # The newer releases are still installed, and so are their plugins for pytest.
    environment |= {"PYTEST_ADDOPTS": "-p pytest_timeout", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    code = "import importlib.metadata as m; print(m.version('accelerate'))"
    version = run_command([sys.executable, "-c", code], env=environment).stdout.strip()
    assert f"accelerate=={version}\n" in older.RELEASES.read_text()
    files = [f"tests/libraries/test_{name}.py" for name in ("hugging_face", "lightning")]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *files, "-k", CHOSEN]
    run_command(command, timeout=800, env=environment, cwd=ROOT)
