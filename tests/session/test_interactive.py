"""Notebooks, progress bars, and seeing where the time goes."""

import fcntl
import os
import pty
import struct
import subprocess
import termios
import textwrap
import time

import pytest
import torch
from jupyter_client.manager import start_new_kernel

import remotedev

from ..support import PRELUDE, python_command, run_command


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel()


def run_cell(kernel, code, on_output=lambda: None):
    """Its status, and all that it showed."""
    shown = []

    def collect(message):
        content = message["content"]
        shown.append(
            content.get("text")
            or content.get("ename")
            or content.get("data", {}).get("text/plain", "")
        )
        if content.get("text"):
            on_output()

    reply = kernel[1].execute_interactive(
        code, output_hook=collect, timeout=120, stop_on_error=False
    )
    return reply["content"]["status"], "".join(shown)


CONNECT = PRELUDE + 'worker = remotedev.spawn("w"); dev = RemoteDevice("w")'


@pytest.mark.slow
def test_a_notebook_session(kernel):
    assert run_cell(kernel, CONNECT + "; x = torch.ones(2, device=dev)")[0] == "ok"
    assert run_cell(kernel, CONNECT + "; x.tolist()") == ("ok", "[1.0, 1.0]")
    assert run_cell(kernel, "y = x[torch.tensor([9])]") == ("error", "IndexError")
    assert run_cell(kernel, "dev.run(print, 'there')") == ("ok", "there\n")
    sleep = "dev.run(lambda: [print('sleeping'), time.sleep(600)])"
    assert run_cell(kernel, sleep, kernel[0].interrupt_kernel) == (
        "error",
        "sleeping\nKeyboardInterrupt",
    )
    assert run_cell(kernel, "x.tolist()") == ("ok", "[1.0, 1.0]")
    assert run_cell(kernel, "dev.run(os._exit, 1)") == ("error", "WorkerLost")
    assert run_cell(kernel, CONNECT + "; torch.zeros(1, device=dev).item()") == ("ok", "0.0")
    assert run_cell(kernel, "x.tolist()") == ("error", "WorkerLost")


SLOW_MOVE = """
    from remotedev.transfer import progress
    progress._DELAY_SECONDS = 0
    remotedev.spawn("w")
    layers = [torch.nn.Linear(500, 500, bias=False) for _ in range(8)]
    torch.nn.Sequential(*layers).to(RemoteDevice("w"))
"""


@pytest.mark.slow
def test_one_progress_bar_for_a_model_in_a_terminal_and_none_in_a_log(kernel):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run(python_command(SLOW_MOVE), stderr=terminal, check=True, timeout=120)
    assert b"/8.00M" in os.read(screen, 10_000)
    assert "/8.00M" in run_cell(kernel, PRELUDE + textwrap.dedent(SLOW_MOVE))[1]
    assert run_command(python_command(SLOW_MOVE)).stderr == ""


def test_waits_lists_the_lines_that_waited(dev):
    x = torch.ones(2, device=dev)
    with remotedev.waits() as report:
        for _ in range(3):
            x.sum().item()
        y = x + 1
        dev.run(time.sleep, 0.2)
    _, slowest, second = (row.split() for row in str(report).splitlines())
    assert (slowest[0], slowest[3], second[0], second[3]) == (
        "1",
        "dev.run(time.sleep,",
        "3",
        "x.sum().item()",
    )
    assert float(slowest[1]) >= 200
    assert second[2].startswith(__file__)
    assert y.tolist() == [2, 2]


def test_waits_and_transfers_are_profiler_spans(dev):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(10**6).to(dev).cpu()
    names = {event.name for event in profile.events()}
    assert names >= {"remotedev::upload", "remotedev::download", "remotedev::wait"}
