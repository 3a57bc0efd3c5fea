"""An edit to a `RemoteModule` takes effect as it would locally, or raises."""

import copy
import functools
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from remotedev import RemoteError, RemoteModule

from ..support import assert_agrees, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


def wrap(module, device):
    return module if device.type == "cpu" else RemoteModule(module, device)


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def trained(model, device):
    x, optimizer = torch.arange(12.0).view(3, 4).sin(), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return dict(model.state_dict()), model(x.to(device))


@pytest.mark.parametrize(
    "is_linear",
    [
        lambda m: isinstance(m, nn.Linear),
        lambda m: type(m) == nn.Linear,  # noqa: E721
        lambda m: type(m) in {nn.Linear},
        lambda m: type(m).__name__ == m.__class__.__name__ == "Linear",
    ],
)
def test_layers_are_found_by_their_type(dev, is_linear):
    def program(device):
        model = wrap(net(), device)
        model.apply(lambda m: nn.init.eye_(m.weight) if is_linear(m) else m.eval())
        return trained(model, device)

    assert_agrees(program, dev)


def pruned_for_good(layer):
    prune.remove(prune.l1_unstructured(layer, "weight", 3), "weight")


REPARAMETRIZE = [
    lambda layer: prune.l1_unstructured(layer, "weight", 3),
    nn.utils.weight_norm,
    lambda layer: nn.utils.spectral_norm(layer, n_power_iterations=200),
]


@pytest.mark.parametrize("edit", [*REPARAMETRIZE, pruned_for_good, parametrizations.weight_norm])
def test_a_reparametrized_module_trains(dev, edit):
    def program(device):
        edit(model := wrap(nn.Linear(4, 2), device))
        state, output = trained(model, device)
        return {name: each.abs() for name, each in state.items()}, output  # Signs are drawn.

    assert_agrees(program, dev)


def test_a_deep_copy_keeps_the_hooks(dev):
    def program(device):
        model = wrap(net(), device)
        model.register_forward_hook(lambda _, args, output: output * 2)
        return trained(copy.deepcopy(model), device)

    assert_agrees(program, dev)


@pytest.mark.parametrize("removed", [False, True])
def test_a_child_takes_a_parametrization(dev, removed):
    def program(device):
        model = wrap(net(), device)
        parametrizations.weight_norm(model[0])
        parametrize.register_parametrization(model[0], "bias", nn.Tanh())
        if removed:
            parametrize.remove_parametrizations(model[0], "weight")
            parametrize.remove_parametrizations(model[0], "bias")
        return trained(model, device)

    assert_agrees(program, dev)


@pytest.mark.parametrize("when", ["before", "on the worker"])
@pytest.mark.parametrize("edit", [*REPARAMETRIZE[:2], parametrizations.weight_norm])
def test_a_child_is_reparametrized_as_the_error_advises(dev, edit, when):
    def program(device):
        model = net()
        if when == "before" or device.type == "cpu":
            edit(model[2])
            return trained(wrap(model, device), device)
        model = wrap(model, device)
        dev.run(lambda m: edit(m[2]) and None, model)
        return trained(model, device)

    assert_agrees(program, dev)


@pytest.mark.parametrize(
    "edit",
    [
        *REPARAMETRIZE,
        lambda layer: setattr(layer, "forward", torch.relu),
    ],
)
def test_an_edit_to_a_child_that_would_be_skipped_raises(dev, edit):
    model = RemoteModule(net(), dev)
    with pytest.raises(RemoteError, match="before wrapping"):
        edit(model[0])
        model(torch.ones(3, 4))


def test_other_code_that_would_be_skipped_raises(dev):
    model, x = RemoteModule(net(), dev), torch.ones(3, 4, device=dev)
    with model.register_forward_hook(print), pytest.raises(RuntimeError, match="never run"):
        dev.run(lambda: model(x))
    with model[0].bias.register_hook(print), pytest.raises(RuntimeError, match="never run"):
        dev.run(lambda: model(x).sum().backward())
    with nn.modules.module.register_module_forward_hook(print):
        with pytest.raises(RemoteError, match="never run"):
            model(x)
    model._modules["1"] = nn.ReLU()
    with pytest.raises(RemoteError, match="add_module"):
        model(x)


@pytest.mark.parametrize("when", ["before", "after"])
def test_gradient_hooks(dev, when):
    def program(device):
        model = net() if when == "before" else wrap(net(), device)
        model[2].weight.register_hook(lambda gradient: gradient * 3)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)
        removed = model[0].weight.register_hook(torch.zeros_like)
        model = wrap(model, device) if when == "before" else model
        removed.remove()
        return trained(model, device)

    assert_agrees(program, dev)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales, self.options, self.seen, self.shift = [2], {"add": {"on": 0}}, [], 0
        self.config = types.SimpleNamespace(power=1, terms=[])

    def forward(self, x):
        x = x * self.config.power + sum(self.config.terms)
        self.seen.append(len(x))
        extra = getattr(self, "extra", 0) + getattr(self, "more", 0)
        return x * sum(self.scales) + self.options["add"]["on"] + extra + self.shift


def test_attributes(dev):
    def program(device):
        model, x = wrap(Configured(), device), torch.ones(2, device=device)
        scales, results = model.scales, []
        for number in 1, 2:
            scales.append(number)
            model.options["add"]["on"] += number
            model.seen.clear()
            model.config.power += 1
            model.config.terms.append(number)
            results += [model(x), list(model.seen), list(model.scales)]
        model.register_buffer("extra", x * 5, persistent=False)
        model.register_parameter("more", nn.Parameter(x * 7))
        model.shift = (leaf := x.clone().requires_grad_()) * 3
        model(x).sum().backward()
        return results, dict(model.state_dict()), model.more.grad, leaf.grad

    assert_agrees(program, dev)


def test_an_edit_to_an_outdated_attribute_raises(dev):
    model, x = RemoteModule(Configured(), dev), torch.ones(2)
    seen = model.seen
    model(x)
    seen.append(0)
    with pytest.raises(RemoteError, match="Read it again"):
        model(x)
    assert model.seen == [2]


@pytest.mark.parametrize("wrapped", [False, True])
def test_weights_may_be_edited_through_data_before_backward(dev, wrapped):
    def program(device):
        model = wrap(nn.GRU(2, 2), device) if wrapped else nn.GRU(2, 2).to(device)
        loss = model(torch.ones(3, 1, 2, device=device))[0].sum()
        for _ in range(2):
            for parameter in model.parameters():
                parameter.data.clamp_(-9, 9)
            loss.backward(retain_graph=True)
        return [parameter.grad for parameter in model.parameters()]

    assert_agrees(program, dev)


def test_an_edit_to_an_offloaded_weight_is_still_an_error(dev):
    model = RemoteModule(net(), dev)
    with torch.autograd.graph.save_on_cpu():
        loss = model(torch.randn(3, 4)).sum()
    model[2].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_it_follows_the_fast_path_switch(dev):
    local = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1
    ).eval()
    model, x = RemoteModule(local, dev), torch.randn(2, 3, 4)
    mask = torch.tensor([[0, 0, 1], [0, 1, 1]]).bool()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            assert_same(model(x, None, mask), local(x, None, mask))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert dev.run(torch.backends.mha.get_fastpath_enabled)


def test_a_list_that_was_assigned_stays_the_modules_own(dev):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * sum(self.scales)

    module, scales = RemoteModule(Scaled(), dev), [1]
    module.scales = scales
    scales.append(2)
    assert module(torch.ones(1)).item() == 3


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("is_swapped_back", [False, True])
@pytest.mark.parametrize("way", ["module", "call", "op"])
def test_backward_sees_data_that_was_assigned_since_forward(dev, way, is_swapped_back, is_frozen):
    def program(device):
        model = (nn.LSTM(3, 3) if way == "op" else Scale()).to(device).requires_grad_(not is_frozen)
        forward, x = model, torch.randn(2, 3).to(device).requires_grad_()
        weight = next(model.parameters())
        if device is dev and way == "module":
            forward = RemoteModule(model, dev)
        elif device is dev and way == "call":
            forward = functools.partial(dev.run, torch.mul, weight)
        out, real = forward(x)[0], weight.data
        weight.data = real.sign()
        with torch.no_grad():
            teacher = forward(x)[0]
        if is_swapped_back:
            weight.data = real
        out.sum().backward()
        return out, teacher, x.grad, weight.grad, forward(x)[0]

    assert_agrees(program, dev)
