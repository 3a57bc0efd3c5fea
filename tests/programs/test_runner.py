"""The runner notices what it is there to notice. These tests need none of the libraries."""

import math
import subprocess
import sys

import pytest
import torch

from ..support import ROOT
from . import running, table
from .catalog import PROGRAMS

VALUES = {"losses": [torch.tensor([1.0, 2.0])], "tokens": torch.tensor([70000, 3])}
STEP = {"ops": 5, "round_trips": 1, "bytes_sent": 20, "bytes_received": 30}


@pytest.mark.parametrize(
    "change",
    [
        {"losses": [torch.tensor([1.0, 2.001])]},
        {"losses": [torch.tensor([1.0, math.nan])]},
        {"losses": [torch.tensor([1.0, 2.0]).half()]},
        {"losses": []},
        {"tokens": torch.tensor([70001, 3])},
    ],
)
def test_a_wrong_result_is_found(change):
    assert not list(running.differences(VALUES, VALUES, 1e-4))
    assert len(list(running.differences(VALUES | change, VALUES, 1e-4))) == 1


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_equal_results_that_show_nothing_do_not_pass(value):
    values = {"loss": torch.tensor(value)}
    assert list(running.differences(values, values, 1e-4))


@pytest.mark.parametrize(
    ("devices", "steps"), [(["cpu"], [STEP]), (["cuda"], []), (["cuda"], [STEP, STEP | {"ops": 0}])]
)
def test_a_run_that_left_the_worker_idle_fails(devices, steps):
    local = {"values": VALUES, "devices": ["cpu"], "steps": []}
    good = {"values": VALUES, "devices": ["cuda"], "steps": [STEP]}
    assert running.judge(PROGRAMS[0], local, good) == (1, 20, 30)
    with pytest.raises(running.Failure):
        running.judge(PROGRAMS[0], local, good | {"devices": devices, "steps": steps})


def test_a_row_is_stale_after_a_new_wait_but_not_after_a_few_bytes():
    row = ["Library", "1.0", "Trains", "A batch", "2", "40", "0.1"]
    assert table.agree(row, [*row[:5], "43", "0.9"])
    for column, value in (1, "1.1"), (4, "3"), (5, "80"):
        assert not table.agree(row, [*row[:column], value, *row[column + 1 :]])


def test_only_a_new_wait_fails_the_slice():
    row = ["Library", "1.0", "Trains", "A batch", "2", "40", "0.1"]
    assert table.waits_no_more(row, [*row[:4], "1", "400", "90"])
    assert not table.waits_no_more(row, [*row[:4], "3", *row[5:]])


@pytest.mark.parametrize(
    ("event", "status"),
    [
        ("'socket.getaddrinfo', 'telemetry.invalid', 443", 1),
        ("'socket.connect', None, ('192.0.2.1', 443)", 1),
        (f"'os.mkdir', {str(ROOT / 'weights')!r}", 1),
        (f"'open', {str(ROOT / 'model.pt')!r}, 'w', os.O_WRONLY", 1),
        ("'socket.connect', None, ('127.0.0.1', 443)", 0),
        ("'open', 'model.pt', 'w', os.O_WRONLY", 0),
    ],
    ids=["lookup", "connection", "folder", "file", "loopback", "own file"],
)
def test_a_script_that_strays_fails_even_if_it_hides_the_error(tmp_path, event, status):
    """The script only announces each call, so nothing is sent or written."""
    code = f"import contextlib, os, sys\nwith contextlib.suppress(OSError): sys.audit({event})"
    (tmp_path / "script.py").write_text(code)
    command = [sys.executable, running.CONFINED, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "It tried" in done.stderr) == (status, bool(status))


def test_each_script_is_in_the_catalog_and_the_table():
    scripts = {path.stem for path in (running.HERE / "scripts").glob("with_*.py")}
    assert scripts == {f"with_{program.name}" for program in PROGRAMS}
    assert list(table.read()) == [program.library for program in PROGRAMS]
