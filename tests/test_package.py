"""The public names, the use of torch's private ones, and installing."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import remotedev
from remotedev.native import fallback as guard
from remotedev.protocol.internals import private

from .support import ROOT, run_command

SOURCES = {
    path.relative_to(ROOT / "remotedev").as_posix(): path.read_text()
    for path in (ROOT / "remotedev").rglob("*.py")
}
MAY_USE_PRIVATE_NAMES = {
    "protocol/internals.py",
    "backend/internals.py",
    "backend/patches.py",
    "links/rpc.py",
}
PRIVATE_NAMES = {
    name
    for text in SOURCES.values()
    for name in re.findall(r'(?:private|_wraps)\(\s*"(torch[\w.]+)"', text)
}
if not hasattr(torch.nn, "LinearCrossEntropyOptions"):  # Older torch has nothing to patch.
    PRIVATE_NAMES.remove("torch.nn.LinearCrossEntropyOptions._adjust")


def test_public_names():
    names = """RemoteDevice spawn connect Worker RemoteObject RemoteModule DataParallel to_rref
        from_rref waits RemoteError ConnectError WorkerLost"""
    assert sorted(remotedev.__all__) == sorted(names.split())


@pytest.mark.parametrize("name", sorted(PRIVATE_NAMES))
def test_torch_still_has(name):
    assert private(name) is not None


def test_a_missing_private_name_is_named():
    with pytest.raises(ImportError, match=r"uses torch._C._gone, which torch \S+ lacks"):
        private("torch._C._gone")


@pytest.mark.parametrize("file", sorted(SOURCES.keys() - MAY_USE_PRIVATE_NAMES))
def test_private_names_stay_in_their_files(file):
    nodes = ast.walk(ast.parse(SOURCES[file]))
    code = "\n".join(
        ast.unparse(n) for n in nodes if isinstance(n, (ast.Attribute, ast.Import, ast.ImportFrom))
    )
    assert not re.findall(r"\b(?:torch|aten)[\w.]*(?:\.| import )_[a-zA-Z]\w*", code)
    assert "private(" not in SOURCES[file]


def test_the_device_guard_has_the_methods_that_we_replace():
    header = "include/c10/core/impl/DeviceGuardImplInterface.h"
    folders = Path(torch.__file__).parent, Path(sys.base_prefix)
    text = next(folder / header for folder in folders if (folder / header).exists()).read_text()
    methods = re.findall(r"\n  virtual (\w+) (\w+)\(", text)[: guard.REPLACED_METHODS]
    assert {returned for returned, _ in methods} == {"DeviceType", "Device", "Stream", "void"}
    assert (methods[0][1], methods[-1][1]) == ("type", "exchangeStream")


def test_it_installs_from_a_git_url_and_runs_elsewhere(tmp_path):
    """Pip builds a wheel on the way, so this covers that too."""
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(
        ROOT / "remotedev", clone / "remotedev", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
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
    assert "round trip" in run_command([site / "bin/remotedev", "doctor"], **options).stdout
