"""Files on a worker's machine: `dev.push`, checkpoints and `remotedev cache`."""

# ruff: noqa: F811

import os
import sys
from pathlib import Path

import pytest
import torch

import remotedev
from remotedev import RemoteDevice, cli
from remotedev.proxies.data import pushing, scanning

from ..storing import storing  # noqa: F401
from ..support import assert_same, counting, host

pytestmark = pytest.mark.remote_mode
ODD_NAMES = ["a b", "$(touch x);'\"*", "-rf", "new\nline", "é", "..x"]


def contents(folder):
    found = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in found}


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "my data").mkdir()
    return path


def test_only_changes_are_sent(storing, folder):
    def sent():
        with counting(storing) as grown:
            there = storing.push(folder)
        assert contents(there) == contents(folder)
        assert not Path(there).is_relative_to(folder)
        return round(grown["bytes_sent"] / 100_000)

    (folder / "empty").mkdir()
    (folder / "sub").mkdir()
    (folder / "sub/nothing").touch()
    for name in ODD_NAMES:
        (folder / name).write_bytes(os.urandom(100_000))
    assert (sent(), sent()) == (6, 0)
    (folder / "é").write_bytes((folder / "é").read_bytes())
    assert sent() == 0
    before = (folder / "-rf").stat()
    (folder / "-rf").write_bytes(os.urandom(100_000))
    os.utime(folder / "-rf", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sent() == 1
    (folder / "a b").unlink()
    (folder / "a b").mkdir()
    (folder / "sub/nothing").rename(folder / "a b/nothing")
    (folder / "sub").rmdir()
    (folder / "..x").rename(folder / "sub")
    assert sent() == 1


def test_many_settled_files_cost_little_to_check(storing, folder, monkeypatch):
    monkeypatch.setattr(scanning, "_TICK_NANOSECONDS", -1)
    for number in range(2000):
        (folder / str(number)).write_text(str(number))
    with counting(storing) as first:
        storing.push(folder)
    (folder / "7").write_text("edited")
    with counting(storing) as second:
        there = storing.push(folder)
    assert contents(there) == contents(folder)
    assert first["messages"] < 40
    assert second["bytes_sent"] + second["bytes_received"] < 10_000


def test_an_interrupted_push_resumes_and_shows_no_half_file(storing, folder, monkeypatch):
    def interrupt(nbytes):
        if nbytes == scanning.PIECE_BYTES:
            raise KeyboardInterrupt

    (folder / "large").write_bytes(b"old")
    there = storing.push(folder)
    (folder / "large").write_bytes(os.urandom(12 * scanning.PIECE_BYTES))
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(pushing.progress, "advance", interrupt)
        storing.push(folder)
    storing.synchronize()
    assert contents(there) == {"large": b"old"}
    with counting(storing) as grown:
        storing.push(folder)
    assert contents(there) == contents(folder)
    assert grown["bytes_sent"] < 5 * scanning.PIECE_BYTES


def test_a_terminal_shows_progress(storing, folder, monkeypatch, capsys):
    monkeypatch.setattr(pushing.progress, "_DELAY_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    (folder / "file").write_bytes(bytes(2 * 10**6))
    storing.push(folder)
    assert "/2.00M" in capsys.readouterr().err


def test_a_checkpoint_can_stay_on_the_worker(dev, tmp_path):
    model, path = torch.nn.Linear(500, 500).to(dev), str(tmp_path / "model.pt")
    saved = host(model.state_dict())
    with counting(dev) as grown:
        dev.run(torch.save, model.state_dict(), path)
        torch.nn.init.zeros_(model.weight)
        model.load_state_dict(dev.run(torch.load, path))
        dev.synchronize()
    assert grown["bytes_sent"] + grown["bytes_received"] < 20_000
    assert_same(model.state_dict(), saved)


def test_a_damaged_mirror_is_mended_and_its_links_are_not_followed(storing, folder, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    (folder / "sub").mkdir()
    (folder / "sub/file").write_text("one")
    (folder / "linked").symlink_to(outside / "kept")
    there = Path(storing.push(folder))
    assert not (there / "linked").is_symlink()
    (there / "linked").write_text("changed")
    (there / "sub").rename(there / "extra")
    (there / "sub").symlink_to(outside)
    storing.push(folder)
    assert contents(there) == contents(folder)
    assert contents(outside) == {"kept": b"kept"}
    assert storing.push(folder / "sub") == str(there / "sub")


def test_what_cannot_be_pushed(storing, folder):
    with pytest.raises(FileNotFoundError, match="Name the folder"):
        storing.push(folder / "missing")
    (folder / "loop").symlink_to(folder)
    with pytest.raises(ValueError, match="links to a folder that holds it"):
        storing.push(folder)
    (folder / "loop").unlink()
    for number in range(64):  # They are holes, and take no room here.
        with open(folder / str(number), "wb") as file:
            file.truncate(1 << 40)
    with pytest.raises(
        OSError, match=r"no room for .*my data: it needs 70,3.* GB .*XDG_CACHE_HOME"
    ):
        storing.push(folder)


@pytest.mark.slow
def test_the_cache_command_spares_what_is_in_use_or_not_ours(folder, tmp_path, capsys):
    home, weights = tmp_path / "cache", tmp_path / "weights"
    (home / "remotedev/weights").mkdir(parents=True)
    (home / "remotedev/data/old").mkdir(parents=True)
    weights.mkdir()
    for path in home / "remotedev/weights", home / "remotedev/data/old", weights:
        (path / ("a" * 64)).write_bytes(bytes(2000))
    (weights / "notes").write_text("mine")
    (folder / "file").write_bytes(bytes(3 * 10**6))
    flags = ["--python", sys.executable, "--env", f"XDG_CACHE_HOME={home}", "--cache", str(weights)]

    def shown(*more):
        assert cli.main(["cache", *flags, *more, "--", "env", "A=1"]) == 0
        return capsys.readouterr().out

    with remotedev.spawn("pusher", env={"XDG_CACHE_HOME": home}):
        there = RemoteDevice("pusher").push(folder)
        listed, cleared = shown(), shown("--clear")
    assert f"3.0 MB  mirror of {folder}" in listed
    assert listed.count("2.0 kB  weights") == 2
    assert "kept, as it is in use" in cleared
    assert "6.0 kB  cleared" in cleared
    assert contents(there) == contents(folder)
    assert (contents(weights), contents(home / "remotedev/weights")) == ({"notes": b"mine"}, {})
    assert not (home / "remotedev/data/old").exists()
