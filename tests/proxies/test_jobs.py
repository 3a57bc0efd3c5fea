"""`dev.submit` with its client there. `tests/connecting/test_kept.py` has it without."""

import functools
import random
import sys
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


def test_a_job_keeps_its_classes_and_its_random_numbers(dev):
    class Config:
        seed = 0

    def draw(event):
        torch.manual_seed(Config.seed)
        event.wait()
        return torch.rand(1).item(), random.random()

    gate, jobs, expected = dev.create(threading.Event), [], []
    (opened := threading.Event()).set()
    try:
        for Config.seed in 1, 2, 3:
            random.seed(Config.seed)
            expected.append(draw(opened))
            random.seed(Config.seed)
            jobs.append(dev.submit(draw, gate))
        assert jobs.pop(1).cancel()
        torch.manual_seed(9)
        with pytest.raises(RuntimeError, match="random numbers of a running job"):
            torch.rand(1, device=dev).item()
        with pytest.raises(RuntimeError, match="random numbers of a running job"):
            dev.run(lambda: torch.manual_seed(0))
    finally:
        gate.set()
    assert [job.result() for job in jobs] == expected[::2]


def test_a_job_and_its_client_keep_their_own_settings(dev):
    def job(started, event):
        torch.set_default_dtype(torch.float64)
        started.set()
        event.wait()
        return torch.backends.mkldnn.enabled

    started, gate = dev.create(threading.Event), dev.create(threading.Event)
    future = dev.submit(job, started, gate)
    try:
        started.wait()
        assert_same(torch.ones(2, device=dev), torch.ones(2))
        with pytest.raises(RuntimeError, match="depends on the default dtype"):
            (torch.arange(3, device=dev) / 3).cpu()
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            with pytest.raises(RuntimeError, match="setting of: mkldnn"):
                torch.ones(2, 2, device=dev).mm(torch.ones(2, 2, device=dev)).cpu()
    finally:
        gate.set()
    assert future.result()
    assert dev.run(torch.get_default_dtype) == torch.float32


def test_sending_a_class_again_spares_its_instances(dev):
    class Net(nn.Module):
        def forward(self, x):
            return x * scale

    scale = 1
    first = RemoteModule(Net(), dev)
    assert dev.run(lambda model: type(model) is Net, first)
    scale = 5
    assert (RemoteModule(Net(), dev)(1), first(1)) == (5, 1)
    assert dev.run(lambda model: (isinstance(model, Net), Net()(1)), first) == (True, 5)


def test_a_cached_function_is_sent(dev):
    @functools.lru_cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert dev.run(fibonacci, 10) == 55


def test_a_hook_on_the_client_is_refused(dev):
    model = RemoteModule(nn.Linear(2, 2), dev)
    model.register_forward_hook(print)
    with pytest.raises(RuntimeError, match="a job cannot run a hook"):
        dev.submit(id, model)


def test_code_can_be_traced_after_a_job(dev):
    def traced():
        earlier = sys.gettrace()
        sys.settrace(lambda *_: None)
        try:
            return (lambda: 2)()
        finally:
            sys.settrace(earlier)

    assert dev.submit(int, "1").result() + dev.run(traced) == 3
