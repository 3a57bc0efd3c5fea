"""Triton and Inductor compile for a null GPU with their own ptxas, and their launches are seen."""

import pytest
import torch
import torch.nn.functional as F

from remotedev import RemoteDevice

from .observing import count, metadata, recording, there, work


def doubling(device):
    x = torch.empty(200, device=device)
    with recording(device) as lines:
        out = there(device, "triton_kernels:double", x)
    assert out.device == x.device
    return metadata(out), work(lines)


@pytest.mark.parametrize("index", [0, 1])
def test_a_triton_kernel_runs_inside_dev_run(gpu, index):
    """Triton refuses a pointer of any GPU but the current one."""
    results, launches = doubling(RemoteDevice(f"null/cuda:{index}"))
    assert (results, launches) == there(gpu, "test_compiling:doubling", "cuda:0")
    assert launches == {"kernel double_kernel 4x1x1": 1}


def compiled_step(device):
    weight = torch.empty(32, 32, device=device, requires_grad=True)
    x = torch.empty(8, 32, device=device)
    compiled = torch.compile(lambda x, weight: F.gelu(x @ weight).sin() * 2)
    for _ in range(2):
        with recording(device) as lines:
            out = compiled(x, weight)
            gradient = torch.autograd.grad(out, weight, x)
    # Names hold the ops that were fused, and grids an autotuner's choice, so neither is compared.
    launches = {kind: count(lines, kind) for kind in ("kernel", "kernel triton_", "sync", "copy")}
    return metadata([out, gradient]), launches, work(lines, "library")


def test_inductor_fuses_as_it_does_natively(gpu):
    results, launches, library_calls = compiled_step(gpu)
    native = there(gpu, "test_compiling:compiled_step", "cuda:0")
    assert (results, launches, library_calls) == native
    assert launches["kernel"] == launches["kernel triton_"] == 2  # Forward's and backward's.
