"""Ops that the worker runs from C++ behave as those that it runs from Python."""

import shlex
import sys

import pytest
import torch
import torch.nn.functional as F

import remotedev
from remotedev import RemoteDevice, cli
from remotedev.protocol.toolchain import is_turned_off
from remotedev.worker import core

from ..support import assert_agrees, eventually

pytestmark = pytest.mark.skipif(is_turned_off(), reason="needs the compiled cores")
WARM = 3


def ops_in_python(dev, action):
    def watch():
        def note(frame, event, _):
            name = frame.f_code.co_filename
            if frame.f_code.co_name == "run" and ("runner" in name or "unrolling" in name):
                note.count += event == "call"

        note.count = 0
        sys.setprofile(note)

    def stop():
        count = sys.getprofile().count
        sys.setprofile(None)
        return count

    for _ in range(WARM):
        action()
    dev.run(watch)
    action()
    return dev.run(stop)


def test_known_ops_never_reach_python(dev):
    x, index = torch.ones(4, 4, device=dev), torch.tensor([1, 2]).to(dev)

    def action():
        torch._foreach_add_([x[0], x.t()[1]], [1, 2.5])
        torch.cat([x, x * 2]).max(0)
        F.layer_norm(x[:, index], [2]).sum(dtype=torch.float64)

    assert ops_in_python(dev, action) == 0
    assert ops_in_python(dev, lambda: x.view(torch.int32) + 1) == 1


def test_values_that_it_cannot_take_are_left_to_python(dev):
    def program(device):
        x, results = torch.arange(4.0).to(device), []
        for number in 1, 2, 3, 4, 2**63, -(2**63), 5:
            results += x + number, x.clamp(min=number), x[1:].view(torch.int32).neg()
        return results + [(x * 1j).conj() * 2j for _ in range(WARM + 1)]

    assert_agrees(program, dev)


def test_an_error_is_the_same_as_from_python(dev):
    table, total, errors = torch.ones(3, 4).to(dev), torch.zeros(1, 4).to(dev), []
    for index in 7, 0, 1, 2, 7:
        try:
            total += F.embedding(torch.tensor([index]).to(dev), table)
            dev.synchronize()
        except IndexError as error:
            errors.append(str(error))
    assert errors == [errors[0]] * 2
    assert total.tolist() == [[3] * 4]


def test_a_view_of_memory_that_is_gone_is_refused(dev):
    whole = torch.ones(8, device=dev)
    part = whole[4:]
    for _ in range(WARM):
        part + 1
    whole.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="out of bounds"):
        (part + 1).cpu()


def test_a_write_through_a_view_counts_for_its_storage(dev):
    x = torch.ones(8, device=dev)
    held = dev.create(lambda tensor: [tensor], x)
    for _ in range(WARM):
        x[4:] += 1
    before = dev.run(lambda tensors: tensors[0]._version, held)
    x[4:].add_(1)
    assert dev.run(lambda tensors: tensors[0]._version, held) == before + 1


def compiler_that(folder, script):
    path = folder / "compiler"
    others = 'case "$*" in *worker.cpp*) ;; *) exit 0;; esac'
    output = 'while [ "$1" != -o ]; do shift; done'
    path.write_text(f'#!/bin/sh\n{others}\n{output}\ncd "{folder}"\ntouch begun\n{script}\n')
    path.chmod(0o755)
    return {"CXX": path, "XDG_CACHE_HOME": folder}


def count_to(x, count):
    for _ in range(count):
        x = x + 1
    return x


@pytest.mark.slow
def test_a_busy_worker_builds_it_and_never_waits(other, tmp_path):
    built = shlex.quote(str(core.build().path))
    script = f'until [ -e go ]; do sleep 0.1; done; cp {built} "$2"'
    with remotedev.spawn("fresh", threads=1, env=compiler_that(tmp_path, script)):
        x = torch.zeros((), device=(dev := RemoteDevice("fresh")))
        assert count_to(x, 100).item() == 100
        assert not (tmp_path / "begun").exists()
        assert count_to(x, 15_000).item() == 15_000
        eventually((tmp_path / "begun").exists, 120)
        assert ops_in_python(dev, lambda: x + 1) == 1
        (tmp_path / "go").touch()
        eventually(lambda: ops_in_python(dev, lambda: x + 1) == 0, 120)
        assert count_to(x, 100).item() == 100


@pytest.mark.slow
def test_the_doctor_says_why_a_worker_has_none(other, tmp_path, capsys):
    variables = compiler_that(tmp_path, 'echo junk > "$2"')
    assert cli.main(["doctor", *(f"--env={k}={v}" for k, v in variables.items())]) == 0
    assert "its core    Python, since the compiled one does not load" in capsys.readouterr().out
