"""A signal at every point of planning, dispatch, copying and an optimizer step."""

import faulthandler
import io
import itertools
import signal
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from remotedev import RemoteDevice
from remotedev.ops.dispatch import generic
from remotedev.tensors import targets

from ..support import assert_same

_lengths = itertools.count(30_000)
OURS = targets.__file__.rpartition("tensors")[0]


def new_shape(dev, _):
    x = torch.ones(next(_lengths), device=dev)
    return lambda: (x * 2).cumprod(0).flip(0)


def known_op(dev, weights):
    return lambda: generic("aten::add.Tensor")(weights, 1)  # The core's own path cannot be cut.


def copies(dev, weights):
    big = torch.ones(20_000)
    return lambda: big.to(dev).to(RemoteDevice("other")).cpu()


def mixed_precision(dev, _):
    x = torch.ones(1, next(_lengths), device=dev)  # A known shape would stay in the core.
    return lambda: F.linear(x, x.detach().requires_grad_()).softmax(0)


def recurrent(dev, _):
    layer, x = nn.RNN(1, 1).to(dev), torch.ones(1, 1, 1, device=dev)
    arguments = x, x, layer._flat_weights, True, 1, 0.0, False, False, False
    return lambda: torch.rnn_tanh(*arguments)


def optimizer_step(dev, _):
    weight = nn.Parameter(torch.ones(2, device=dev))
    weight.grad = torch.ones_like(weight)
    return torch.optim.SGD([weight], momentum=0.9).step


ACTIONS = [new_shape, known_op, copies, mixed_precision, recurrent, optimizer_step]


@pytest.fixture
def moments(request):
    return itertools.count(0, 1 if request.config.getoption("--full") else 3)


def thread_state():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_all_disabled(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.remote.current_device(),
        targets.thread.meta_target,
    )


def signal_at(moment, action, number):
    """Returns whether the action lasted that long. Torch's own Python is torch's to get right."""
    events = itertools.count()

    def profile(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(OURS)
        if is_ours and event in ("call", "c_return") and next(events) == moment:
            signal.raise_signal(number)

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(events) > moment


@pytest.mark.parametrize("make", ACTIONS)
def test_ctrl_c_leaves_no_state_behind(dev, make, moments):
    weights = torch.arange(8.0, device=dev)
    with torch.autocast(dev.type, torch.bfloat16, enabled=make is mixed_precision):
        before = thread_state()
        for moment in moments:
            if not signal_at(moment, make(dev, weights), signal.SIGINT):
                break
            assert thread_state() == before, moment
            assert (weights * 2).tolist() == list(range(0, 16, 2)), moment
    assert moment > 10
    count = torch.zeros(1, device=dev) + 1
    weights[torch.tensor([9])]
    count += 1
    with pytest.raises(IndexError):
        dev.synchronize()
    assert count.item() == 1


@pytest.mark.parametrize("make", ACTIONS)
def test_a_handler_saves_a_true_checkpoint(dev, make, moments):
    weights, files = torch.arange(8.0, device=dev) + 100, []

    def save(*_):
        torch.save(weights, file := io.BytesIO())
        files.append(io.BytesIO(file.getvalue()))

    earlier = signal.signal(signal.SIGUSR1, save)
    try:
        for moment in moments:
            if not signal_at(moment, make(dev, weights), signal.SIGUSR1):
                break
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert len(files) > 3
    for file in files:
        assert_same(torch.load(file, map_location="cpu"), torch.arange(8.0) + 100)


def test_a_wait_keeps_a_handler_that_was_set_from_c(dev, tmp_path):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        try:
            torch.ones(1, device=dev).item()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, earlier)
    assert "most recent call first" in (tmp_path / "stacks").read_text()
