"""Collectives between two workers' GPUs go through NCCL, as they do between native ranks."""

import json
import os
import sys
from contextlib import ExitStack, suppress

import pytest
import torch

import remotedev

from ..support import ROOT, running
from .conftest import null_worker
from .null.build import built
from .observing import count, recording


def test_collectives_make_nccls_own_calls(tmp_path):
    built()  # Once, and not by each rank.
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with ExitStack() as stack:
        commands = ([sys.executable, "-m", "tests.cuda.ranks", n, tmp_path] for n in "01")
        ranks = [stack.enter_context(running(command, **options)) for command in commands]
        outputs = [rank.communicate(timeout=240) for rank in ranks]
    assert not any(rank.returncode for rank in ranks), "\n".join(errors for _, errors in outputs)
    for (output, _), swapped in zip(outputs, ([0, 1, 10, 11], [2, 3, 12, 13]), strict=True):
        native, ours = json.loads(output)
        assert ours.pop("peak") == pytest.approx(native.pop("peak"), rel=0.05)
        assert ours == native
        assert [len(ours[name]) for name in ("calls", "pairs", "step", "aborted")] == [5, 2, 11, 0]
        gathered = [0, 1, 2, 3, 10, 11, 12, 13]
        assert ours["values"] == [gathered[4:], gathered, swapped, gathered[:4]]


def test_a_shrunk_storage_gives_its_memory_back(gpu):
    x = torch.empty(1 << 20, device=gpu)
    before = torch.remote.memory_allocated(gpu)
    x.untyped_storage().resize_(0)
    assert torch.remote.memory_allocated(gpu) == before - (4 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        x.untyped_storage().resize_(1 << 39)
        gpu.synchronize()
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(4 << 20)
    assert x[:2].copy_(torch.ones(2)).tolist() == [1, 1]


def test_a_shared_gpu_uses_gloo_and_a_death_while_nccl_starts_is_raised(gpu):
    def step(*devices):
        model = remotedev.DataParallel(torch.nn.Linear(8, 8), devices, direct=True)
        model(torch.ones(4, 8)).sum().backward()
        return model.module.weight.grad.cpu()

    null_worker("doomed")
    same, other = (remotedev.RemoteDevice(f"doomed/cuda:{index}") for index in (0, 1))
    with recording(gpu) as lines:
        step(gpu, same)
    assert not count(lines, "collective")

    other.run(
        lambda: setattr(torch.distributed.ProcessGroupNCCL, "broadcast", lambda *_: os._exit(1))
    )
    with pytest.raises(remotedev.WorkerLost):
        step(gpu, other)
    with suppress(remotedev.WorkerLost):  # The step may have heard it from the dead one first.
        gpu.synchronize()
    assert torch.ones(1).to(gpu).tolist() == [1]
