"""Random programs of views, in-place ops, frees and reads, compared with the CPU."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ..support import run_script

STEPS = {
    "slice": lambda x, y, n: x[n % 3 :: 1 + n % 2],
    "select": lambda x, y, n: x[..., n % 2],
    "transpose": lambda x, y, n: x.transpose(0, -1),
    "reshape": lambda x, y, n: x.reshape(-1, 2),
    "unfold": lambda x, y, n: x.unfold(0, 2, 2),
    "diagonal": lambda x, y, n: x.diagonal(),
    "bytes": lambda x, y, n: x.view(torch.int32)[..., ::2].add_(n).long(),
    "detach": lambda x, y, n: x.detach(),
    "deepcopy": lambda x, y, n: copy.deepcopy(x),
    "add": lambda x, y, n: x + y,
    "scale": lambda x, y, n: x * n,
    "cat": lambda x, y, n: torch.cat([x, y]),
    "mask": lambda x, y, n: x[x % 3 == n % 3],
    "add_": lambda x, y, n: x.add_(y.sum()),
    "fill_": lambda x, y, n: x.fill_(n),
    "copy_": lambda x, y, n: x.copy_(y.clone()),
    "upload": lambda x, y, n: x.copy_(y.cpu().clone() + n),
    "out": lambda x, y, n: torch.neg(x.clone(), out=x),
    "unsqueeze_": lambda x, y, n: x.unsqueeze_(0),
    "set_": lambda x, y, n: x.set_(y),
    "grow": lambda x, y, n: x.resize_(x.numel() + n).fill_(n),
}
steps = st.tuples(st.sampled_from([*STEPS, "free", "read"]), *[st.integers(0, 9)] * 3)


def run(program, device):
    pool = [torch.arange(16).view(4, 4).to(device), torch.arange(4).to(device)]
    seen = []
    for name, first, second, number in program:
        x, y = pool[-1 - first % len(pool)], pool[second % len(pool)]
        if name == "free":
            del pool[first % len(pool) : -1 : 100]
        elif name == "read":
            seen.append(x.tolist())
        else:
            try:
                pool.append(STEPS[name](x, y, number))
            except (RuntimeError, IndexError) as error:
                seen.append(type(error))
    return seen, [(x.tolist(), x.shape, x.is_contiguous()) for x in pool]


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(steps, min_size=5, max_size=30))
def test_a_program_agrees_with_the_cpu(dev, program):
    assert run(program, dev) == run(program, "cpu")


@pytest.mark.slow
def test_ordinary_models_do_not_import_the_compiler():
    run_script("""
        from torch import nn
        dev = RemoteDevice(remotedev.spawn("w", threads=1).name)
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2),
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten(),
        ).to(dev)
        outputs = model(torch.ones(2, 3, 6, 6, device=dev))
        nn.functional.cross_entropy(outputs, torch.tensor([0, 1]).to(dev)).backward()
        dev.synchronize()
        assert "torch._dynamo" not in sys.modules
    """)
