"""Building the core on first use, and doing without it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from remotedev import RemoteError
from remotedev.native import build, choice, fallback
from remotedev.native.compiled import CompiledCore
from remotedev.protocol.internals import torch_version
from remotedev.protocol.toolchain import NotBuilt, include_folder

from ..support import run_script, running

choose = choice.core.__wrapped__


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("REMOTEDEV_NATIVE", raising=False)
    return tmp_path / "cache"


def compiler(folder, script):
    """It runs `script` to build the core, and counts those runs in the file beside it."""
    path, others = folder / "my compiler", 'case "$*" in *core.cpp*) ;; *) exit 0;; esac'
    path.write_text(f'#!/bin/sh\n{others}\necho run >> "{folder}/runs"\n{script}\n')
    path.chmod(0o755)
    return f"'{path}'"


@pytest.mark.slow
def test_processes_that_start_together_build_it_once(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler(tmp_path, 'exec c++ "$@"'))
    command = [
        sys.executable,
        "-c",
        "from remotedev.native.choice import core; print(core().description)",
    ]
    with running(command) as one, running(command) as two:
        outputs = [process.communicate(timeout=240) for process in (one, two)]
    assert all(out.startswith(f"compiled, at {cache}") for out, _ in outputs)
    assert sorted(errors.count("\n") for _, errors in outputs) == [0, 1]
    monkeypatch.setenv("CXX", "no-longer-there")
    assert isinstance(choose(), CompiledCore)
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.slow
def test_with_no_compiler(cache, monkeypatch):
    monkeypatch.setenv("PATH", str(cache))
    monkeypatch.delenv("CXX", raising=False)
    done = run_script("""
        from remotedev import cli
        cli.main(["doctor"])
        remotedev.spawn("w")
        x = torch.ones(2, device=RemoteDevice("w"), requires_grad=True)
        (x * x).sum().backward()
        print(x.grad.tolist())
    """)
    assert "core        the fallback, since there is no C++ compiler" in done.stdout
    assert done.stdout.endswith("[2.0, 2.0]\n")


def test_a_failed_build_is_remembered_until_the_doctor_tries_again(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler(tmp_path, "echo no such header >&2; exit 1"))
    for _ in range(2):
        log = re.search(r"its build failed: see (\S+)\.", choose().description)[1]
    assert "no such header" in Path(log).read_text()
    with pytest.raises(NotBuilt):
        build.library(retry=True)
    assert (tmp_path / "runs").read_text() == "run\n" * 2


@pytest.mark.parametrize("remedy", ["a new compiler", "a search path", "more memory"])
def test_a_failed_build_is_tried_again_after_its_remedy(cache, tmp_path, monkeypatch, remedy):
    said = "Killed signal terminated program" if remedy == "more memory" else "no such header"
    monkeypatch.setenv("CXX", compiler(tmp_path, f"echo {said} >&2; exit 1"))
    assert "its build failed" in choose().description
    if remedy == "a new compiler":
        os.utime(tmp_path / "my compiler", (0, 0))
    elif remedy == "a search path":
        monkeypatch.setenv("CPATH", str(tmp_path))
    choose()
    assert (tmp_path / "runs").read_text() == "run\n" * 2


def test_a_compiler_that_builds_nothing_gets_its_remedy(cache, tmp_path, monkeypatch):
    """As a Mac's does until the developer tools are installed, which leaves the file as it is."""
    monkeypatch.setenv("CXX", compiler(tmp_path, "exit 1"))
    stub = tmp_path / "my compiler"
    lines = stub.read_text().splitlines()
    lines.insert(1, f'[ -e "{tmp_path}/tools" ] || {{ echo No developer tools >&2; exit 1; }}')
    stub.write_text("\n".join(lines))
    assert re.search("No developer tools.*xcode-select --install", choose().description)
    (tmp_path / "tools").touch()
    choose()
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_gil_that_stays_off_is_refused(cache, monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(RemoteError, match=r"with PYTHON_GIL=1.*gil=0 keeps it off"):
        choose()
    monkeypatch.setenv("CXX", "no-such-compiler")
    shutil.rmtree(cache)
    with pytest.raises(RemoteError, match=r"with PYTHON_GIL=1.*no C\+\+ compiler"):
        choose()


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("Even root cannot make a folder in a file.")
    assert "cannot be written" in choose().description


def test_a_library_that_does_not_load(cache, tmp_path, monkeypatch):
    junk = 'while [ "$1" != -o ]; do shift; done; echo junk > "$2"'
    monkeypatch.setenv("CXX", compiler(tmp_path, junk))
    assert re.search(f"does not load .* Delete {cache}", choose().description)


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("REMOTEDEV_NATIVE", "0")
    assert "REMOTEDEV_NATIVE" in choose().description


@pytest.mark.parametrize(
    ("pretence", "where"),
    [("platform.machine = lambda: 'arm64'", "arm64"), ("torch.__version__ = '2.99.0'", "2.99.0")],
)
@pytest.mark.slow
@pytest.mark.sliced
def test_the_fallback_writes_no_machine_code_where_it_was_not_tested(pretence, where):
    script = f"""
        import platform
        remotedev.spawn("w")
        {pretence}
        remotedev.native.fallback._CONSTANT_ANSWER = None
        x = torch.ones(2, device=RemoteDevice("w"), requires_grad=True)
        x.sum().backward()
        assert x.grad.tolist() == [1, 1]
    """
    warning = run_script(script, env=os.environ | {"REMOTEDEV_NATIVE": "0"}).stderr
    assert re.search(f"not safe .*{where}: Ctrl-C", warning)


def test_the_device_guard_has_the_methods_that_the_fallback_replaces():
    header = include_folder() / "c10/core/impl/DeviceGuardImplInterface.h"
    methods = re.findall(r"\n  virtual (\w+) (\w+)\(", header.read_text())[
        : fallback.REPLACED_METHODS
    ]
    assert {returned for returned, _ in methods} == {"DeviceType", "Device", "Stream", "void"}
    assert (methods[0][1], methods[-1][1]) == ("type", "exchangeStream")
    assert torch_version() in fallback.TESTED_TORCH or not os.environ.get("CI")


def test_windows_is_told_to_use_wsl():
    script = "import sys, wrapt; sys.platform = 'win32'; import remotedev"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: remotedev does not run on Windows")
    assert "WSL" in done.stderr
