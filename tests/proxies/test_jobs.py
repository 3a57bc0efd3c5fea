"""`dev.submit` with its client there. `tests/connecting/test_kept.py` has it without."""

import random
import threading

import pytest
import torch
from torch import nn

from remotedev import RemoteModule

from ..support import assert_same


def test_a_job_has_its_module_to_itself_and_hands_back_what_it_did(dev):
    def train(model, gate):
        model(torch.ones(2, device=model.weight.device)).sum().backward()
        gate.wait()
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.double().eval().bias = nn.Parameter(model.bias.detach() * 2)
        return model.weight.sum()

    local, gate = nn.Linear(2, 2), dev.create(threading.Event)
    model = RemoteModule(local, dev)
    job = dev.submit(train, model, gate)
    with pytest.raises(RuntimeError, match="a job is using this module"):
        model(torch.ones(2))
    assert_same(dev.run(torch.sum, model.weight), local.weight.sum())
    gate.set()
    (opened := threading.Event()).set()
    assert_same(job.result(), train(local, opened))
    assert_same(model.state_dict(), local.state_dict())
    assert not model.training
    assert not job.cancel()


def test_jobs_follow_the_seed_and_repeat_no_draw(dev):
    def draws():
        random.seed(1)
        return [dev.submit(lambda: random.random()).result() for _ in range(2)]

    first = draws()
    assert first == draws()
    assert first[0] != first[1]


def test_a_changed_setting_is_announced_while_a_job_runs(dev):
    gate = dev.create(threading.Event)
    job = dev.submit(lambda event: event.wait(), gate)
    with pytest.warns(RuntimeWarning, match="setting of: mkldnn"):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            gate.set()
    assert job.result()


def test_a_hook_on_the_client_is_refused(dev):
    model = RemoteModule(nn.Linear(2, 2), dev)
    model.register_forward_hook(print)
    with pytest.raises(RuntimeError, match="a job cannot run a hook"):
        dev.submit(id, model)
