"""Graphs that the worker compiles whole. Inductor calls ATen for each op here, to save time."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from remotedev.compiler import halves

from ..support import assert_agrees, counting

QUICK = {"fallback_by_default": True, "fallback_random": True}


@pytest.fixture(autouse=True)
def splits(monkeypatch):
    torch.compiler.reset()
    calls, split = [], halves.split
    monkeypatch.setattr(halves, "split", lambda *args: calls.append(args) or split(*args))
    return calls


def compiled(function, device, **options):
    return function if device.type == "cpu" else torch.compile(function, options=QUICK, **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ignored):
        return x * ignored

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def everything(x, weight, idle, counter):
    counter.add_(1)
    with torch.no_grad():
        scale = x.abs().max()
    with torch.autocast(x.device.type, enabled=False):
        hidden = checkpoint(lambda x: F.dropout(x @ weight, 0.5), x, use_reentrant=False)
    hidden = Reversed.apply(hidden, idle) + torch.arange(4, device=str(x.device))
    return hidden[..., 1:].to(str(x.device)).t().sin(), scale, x.shape[0] * 2


def test_a_batch_norm_in_training_is_compiled_whole_and_once(dev, splits):
    def compilations():
        return sum(torch._dynamo.utils.counters["stats"].values())

    counts = []

    def program(device):
        norm, x = torch.nn.BatchNorm1d(4).to(device), torch.randn(3, 4).to(device)
        function = compiled(norm, device)
        for _ in range(3):
            function(x).sin().sum().backward()
            counts.append(device is dev and dev.run(compilations))
        return norm.weight.grad, list(norm.buffers())

    assert_agrees(program, dev)
    assert not splits
    assert counts[-3] == counts[-1]


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_backward_sees_data_that_was_assigned_since_forward(dev, splits, is_frozen, is_split):
    def program(device):
        x, weight = (torch.nn.Parameter(torch.randn(3).to(device)) for _ in range(2))
        real = weight.requires_grad_(not is_frozen).data
        weight.data = real.sign()
        function = compiled(lambda x, weight: x * weight, device)
        if is_split and device is dev:
            function = torch.compile(lambda x, weight: x * weight, backend="remote")
        out = function(x, weight)
        weight.data = real
        out.sum().backward()
        return out, x.grad, weight.grad, weight

    assert_agrees(program, dev)
    assert bool(splits) == is_split


def test_values_gradients_and_writes_agree_as_shapes_change(dev, splits):
    def program(device):
        weight, idle = (torch.randn(4, 4).to(device).requires_grad_() for _ in range(2))
        idle, counter = idle[0].detach().requires_grad_(), torch.zeros(()).to(device)
        function, results = compiled(everything, device), []
        for rows in (3, 5, 6):
            x = torch.arange(rows * 4.0).view(rows, 4).cos().to(device).requires_grad_()
            torch.manual_seed(rows)
            out, scale, size = function(x, weight, idle, counter)
            out.sum().backward()
            results += out, x.grad, scale, scale.requires_grad, size
        return results, weight.grad, idle.grad, counter, counter._version

    assert_agrees(program, dev)
    assert not splits


def test_a_step_takes_no_wait_and_checks_only_what_it_saved(dev, splits):
    weight = torch.ones(4, 4, device=dev, requires_grad=True)
    function = compiled(lambda x, bias: x @ weight + bias, dev)
    for _ in range(2):
        x, bias = weight * 1, weight * 2
        with counting(dev) as grown:
            out = function(x, bias)
    assert (grown["ops"], grown["round_trips"]) == (1, 0)
    bias.add_(1)
    (gradient,) = torch.autograd.grad(out, weight, weight, create_graph=True)
    assert gradient.unique().item() == 10
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()
    x.data.add_(0)
    out.sum().backward(retain_graph=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()
    assert not splits


@pytest.mark.parametrize(
    "function",
    [lambda x, y: (x.add_(y) + 1,), lambda x, y: ((z := x * y), z[1:])],
    ids=["a write with a gradient", "outputs that share memory"],
)
def test_what_needs_more_of_autograd_is_split_here(dev, splits, function):
    def program(device):
        leaf = torch.randn(3).to(device).requires_grad_()
        outputs = compiled(function, device)(x := leaf * 2, leaf)
        outputs[-1].mul_(3)
        (outputs[0].sum() + x.sum()).backward()
        return outputs, x, leaf.grad

    assert_agrees(program, dev)
    assert splits


def test_a_split_graph_notices_an_edit_of_a_view_that_it_saved(dev):
    x = torch.ones(2, 2, device=dev, requires_grad=True) * 1
    out = torch.compile(lambda x: x.t() @ x.t(), backend="remote")(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_floats_that_vary_and_expanded_outputs(dev, splits):
    def program(device):
        x = torch.randn(3).to(device).requires_grad_()
        function = compiled(lambda x, scale: (x * scale).sin().expand(2, 3), device)
        outputs = [function(x, scale) for scale in (0.1, 0.2, 0.3)]
        gradients = [torch.autograd.grad(out[1].sum(), x) for out in outputs]
        outputs[0].detach()[0].zero_()
        return outputs, gradients

    assert_agrees(program, dev)
    assert not splits


def test_hooks_for_saved_tensors_that_come_after_compiling(dev):
    def program(device):
        x = torch.randn(3).to(device).requires_grad_()
        (function := compiled(lambda x: x.sin(), device))(x)
        with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda x: x):
            return torch.autograd.grad(function(x).sum(), x)

    assert_agrees(program, dev)
