"""The public names, and installing."""

import os
import shutil
import sys

import pytest

import remotedev

from .support import ROOT, run_command


def test_public_names():
    names = """RemoteDevice spawn connect Worker RemoteObject RemoteModule DataParallel to_rref
        from_rref waits as_cuda fetch RemoteError ConnectError WorkerLost"""
    assert sorted(getattr(remotedev, name).__name__ for name in remotedev.__all__) == sorted(
        names.split()
    )


@pytest.mark.slow
def test_it_installs_from_a_git_url_and_runs_elsewhere(tmp_path):
    """Pip builds a wheel on the way, so this covers that too."""
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(
        ROOT / "remotedev", clone / "remotedev", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", "_remotedev_autoload.py"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ("init", "add .", "commit -m test"):
        run_command([*git, *words.split()])
    run_command(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--target",
            site,
            f"git+file://{clone}",
        ]
    )
    shutil.rmtree(clone)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = run_command(
        [sys.executable, "-c", "import remotedev; print(remotedev.__file__)"], **options
    )
    assert found.stdout.startswith(str(site))
    assert (site / "remotedev/py.typed").exists()
    report = run_command([site / "bin/remotedev", "doctor"], **options).stdout
    assert "core        compiled" in report
    assert "round trip" in report


@pytest.mark.slow
def test_the_worker_of_a_script_starts_before_the_script_imports_torch(tmp_path):
    """This stand-in for torch ends the script, once the worker is importing it too."""
    (tmp_path / "torch.py").write_text(
        "import os, sys, time\n"
        f"seen = {str(tmp_path / 'seen')!r}\n"
        "if os.environ['REMOTEDEV_CUDA']:\n"
        "    while not os.path.exists(seen): time.sleep(0.05)\n"
        "    os._exit(0)\n"
        "open(seen, 'w')\n"
    )
    command = [sys.executable, "-m", "remotedev", "run", "local/cpu", "-c", "exit(1)"]
    run_command(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (tmp_path / "seen").exists()


def test_the_command_line_starts_without_torch():
    script = "import sys, remotedev.cli; print('torch' in sys.modules, 'spawn' in dir(remotedev))"
    assert run_command([sys.executable, "-c", script]).stdout == "False True\n"
