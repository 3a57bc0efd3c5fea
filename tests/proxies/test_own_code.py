"""The worker runs the code that the client has, even if it has a copy of its own."""

import importlib
import itertools
import os
import sys

import pytest

from remotedev import RemoteError

_numbers = itertools.count()


@pytest.fixture
def install(dev, tmp_path, monkeypatch):
    """Gives each end an editable package, in which `scale()` returns the given number."""
    name = f"project{next(_numbers)}"

    def install(ours, theirs, compiled=False):
        for folder, scale in (tmp_path / "here", ours), (tmp_path / "there", theirs):
            (folder / name).mkdir(parents=True)
            (folder / f"{name}-1.dist-info").mkdir()
            (folder / f"{name}-1.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
            source = folder / name / "__init__.py"
            source.write_text(f"def scale(): return {scale}\ndef home(): return __file__")
            os.utime(source, (1e9, 1e9))
            if compiled:
                (folder / name / "kernels.so").touch()
        monkeypatch.syspath_prepend(tmp_path / "here")
        dev.run(lambda folder: sys.path.append(folder), str(tmp_path / "there"))
        exec(f"def inside():\n import {name}\n return {name}.scale()", scope := {})
        return importlib.import_module(name), scope["inside"]

    yield install
    del sys.modules[name]


def test_a_stale_copy_is_not_used(dev, install):
    project, inside = install(2, 1)
    assert dev.run(project.scale) == dev.run(lambda: project.scale()) == dev.run(inside) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_an_equal_copy_is_used(dev, install, compiled):
    project, inside = install(2, 2, compiled)
    assert "there" in dev.run(project.home)
    assert dev.run(inside) == 2


def test_a_reload_counts(dev, install):
    project, inside = install(2, 2)
    assert dev.run(project.scale) == dev.run(inside) == 2
    with open(project.__file__, "w") as file:
        file.write("def scale(): return 30")
    importlib.reload(project)
    assert dev.run(project.scale) == dev.run(inside) == 30


def test_a_stale_copy_with_compiled_parts_is_an_error(dev, install):
    project, inside = install(2, 1, compiled=True)
    for function in project.scale, inside:
        with pytest.raises(RemoteError, match="Update the worker's copy"):
            dev.run(function)
