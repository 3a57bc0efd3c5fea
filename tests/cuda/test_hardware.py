"""What depends on the GPU itself: memory that the host cannot touch, and an H100's kernels."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

from remotedev import RemoteDevice, WorkerLost

from .conftest import null_worker
from .observing import count, metadata, recording, there, work


def read_on_the_host(x):
    return ctypes.c_float.from_address(x.data_ptr()).value


def test_the_host_cannot_read_through_a_device_pointer():
    with null_worker("guarded"):
        gpu = RemoteDevice("guarded/cuda:0")
        x = torch.tensor([3.0]).to(gpu)
        assert x.item() == 3
        with pytest.raises(WorkerLost, match="SIGSEGV"):
            there(gpu, "test_hardware:read_on_the_host", x)


def attention(device):
    """For each kind of call, what a warm forward and backward give and ask."""
    found = {}
    mask = torch.ones(128, 128, dtype=torch.bool, device=device)
    for name, dtype, options in [
        ("causal", torch.bfloat16, {"is_causal": True}),
        ("dropout", torch.float16, {"dropout_p": 0.1}),
        ("masked", torch.bfloat16, {"attn_mask": mask}),
        ("float32", torch.float32, {}),
    ]:
        q = torch.empty(2, 128, 4, 64, dtype=dtype, device=device).transpose(1, 2).requires_grad_()
        for _ in range(2):
            with recording(device) as lines:
                out = F.scaled_dot_product_attention(q, q, q, **options)
                gradient = torch.autograd.grad(out, q, out)
        found[name] = metadata([out, gradient]), work(lines), count(lines, "sync")
    return found


def test_attention_takes_the_kernels_that_an_h100_prefers(gpu):
    with null_worker("hopper", NULLCUDA_GPU="H100"):
        h100 = RemoteDevice("hopper/cuda:0")
        assert torch.remote.get_device_capability(h100) == (9, 0)
        found = {"H100": attention(h100), "A100": attention(gpu)}
        assert found["H100"] == there(h100, "test_hardware:attention", "cuda:0")
    assert found["A100"] == there(gpu, "test_hardware:attention", "cuda:0")
    on_cudnn = {
        model: [name for name, (_, asked, _) in calls.items() if count(asked, "library cudnn")]
        for model, calls in found.items()
    }
    assert on_cudnn == {"H100": ["causal", "masked"], "A100": []}
