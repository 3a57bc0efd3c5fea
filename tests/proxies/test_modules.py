"""`RemoteModule` behaves as the module that it stands for."""

import copy
import os

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from remotedev import RemoteError, RemoteModule

from ..support import assert_same, counting, tied_net, train


def test_trains_to_the_local_losses_and_weights(linked):
    assert_same(train(RemoteModule(tied_net(), linked), linked), train(tied_net(), "cpu"))


def test_as_the_child_of_a_local_module(dev):
    def parent(child):
        return nn.Sequential(nn.Linear(6, 6), child)

    local = parent(tied_net())
    mixed = parent(RemoteModule(tied_net(), dev))
    mixed.load_state_dict(local.state_dict())
    assert_same(
        train(mixed.eval(), "cpu", forward=lambda x: mixed(x).cpu()), train(local.eval(), "cpu")
    )


def test_forward_and_backward_are_one_command_each(dev):
    module, x = RemoteModule(tied_net(), dev), torch.randn(3, 6).to(dev).requires_grad_()
    with counting(dev) as forward:
        out = module(x)
    with counting(dev) as backward:
        torch.autograd.grad(out, [x, *module.parameters()], x)
    assert (forward["ops"], forward["round_trips"]) == (1, 1)
    assert (backward["ops"], backward["round_trips"]) == (1, 0)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 2, sparse=True)
        self.used, self.spare = nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_buffer("last", torch.zeros(2))
        self.scale = 1

    def forward(self, x, how="plain"):
        if how == "sparse":
            x = x * self.table(torch.tensor([1, 1, 3]))
        hidden = (
            checkpoint(self.used, x, use_reentrant=True)
            if how == "checkpoint"
            else self.used(x.relu_())
        )
        self.last = hidden.detach()[0]
        return {"main": hidden.tanh() * self.scale, "spare": self.spare(hidden), "count": len(x)}

    def train(self, mode=True):
        super().train(mode)
        self.spare.training = False
        return self

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


@pytest.mark.parametrize("how", ["plain", "sparse", "checkpoint", "twice"])
def test_gradients_and_state_match(dev, how):
    def program(module):
        leaf = torch.linspace(-1, 1, 6).view(3, 2).requires_grad_()
        x = leaf * 1
        loss = module(x, how)["main"].square().sum().cpu() + x.sum()
        if how == "twice":
            loss = torch.autograd.grad(loss, leaf, create_graph=True)[0].square().sum()
        loss.backward()
        return x, leaf.grad, [p.grad for p in module.parameters()], module.last

    assert_same(program(RemoteModule(Unusual(), dev)), program(Unusual()))


def test_it_follows_modes(dev):
    module, x = RemoteModule(tied_net(), dev).eval(), torch.randn(3, 6)
    assert_same(module(x), tied_net().eval()(x))
    with torch.no_grad():
        assert not module(x).requires_grad
    with torch.inference_mode():
        assert_same(module(x), tied_net().eval()(x))
    with torch.autocast(dev.type, torch.bfloat16):
        assert module(x).dtype == torch.bfloat16
    assert not module.requires_grad_(False)(x).requires_grad
    assert module.double()(x.double()).dtype == torch.float64


def test_overridden_train_and_extra_state(dev):
    module = RemoteModule(Unusual(), dev).eval().train()
    assert (module.used.training, module.spare.training) == (True, False)
    module.scale = 3
    state = module.state_dict()
    assert (list(state), state["_extra_state"]) == (list(Unusual().state_dict()), 3)
    module.load_state_dict(Unusual().state_dict())
    assert module.scale == 1
    with pytest.raises(RuntimeError, match="Missing key"):
        module.load_state_dict({})


def test_cpu_moves_the_weights_and_frees_the_worker(dev):
    module, x = RemoteModule(tied_net(), dev), torch.randn(3, 6)
    held = torch.remote.memory_allocated(dev)
    assert all(p.is_cpu for p in module.cpu().parameters())
    assert torch.remote.memory_allocated(dev) < held
    assert_same(train(module, "cpu", forward=lambda x: module(x).cpu()), train(tied_net(), "cpu"))
    assert_same(copy.deepcopy(module.to(dev).eval())(x), module(x))


def test_children(dev):
    module, local, x = RemoteModule(tied_net(), dev).eval(), tied_net().eval(), torch.randn(3, 6)
    assert module[0].weight is module[4].weight
    assert (len(module), module[0].in_features) == (5, 6)
    assert_same(module[0](x), local[0](x))
    module[4] = local[4] = nn.Linear(6, 2)
    assert_same(module(x), local(x))
    assert_same(module.state_dict(), local.state_dict())


def test_hooks(dev):
    module, seen = RemoteModule(tied_net(), dev), []
    module.register_forward_hook(lambda _, args, out: seen.append(out.shape))
    module(torch.randn(3, 6))
    assert seen == [(3, 6)]
    module[0].register_forward_hook(print)
    with pytest.raises(RemoteError, match="would never run"):
        module(torch.randn(3, 6))


@pytest.mark.parametrize("edited", ["weight", "input", "output"])
def test_an_edit_before_backward_is_an_error(dev, edited):
    module, x = (
        RemoteModule(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), dev),
        torch.ones(2, device=dev),
    )
    out = module(x)
    with torch.no_grad():
        {"weight": module[0].weight, "input": x, "output": out}[edited].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
        dev.synchronize()


@pytest.mark.parametrize("backward_on", ["client", "worker"])
def test_an_optimizer_on_the_worker(dev, backward_on):
    def descend(module, optimizer, run):
        for _ in range(3):
            optimizer.zero_grad()
            run(lambda m: m(torch.ones(2)).square().sum().backward(), module)
            optimizer.step()
        return module.state_dict()

    local = nn.Linear(2, 2)
    module = RemoteModule(local, dev)
    optimizer = dev.create(torch.optim.SGD, list(module.parameters()), lr=0.1)
    run = dev.run if backward_on == "worker" else lambda f, m: f(m)
    expected = descend(local, torch.optim.SGD(local.parameters(), lr=0.1), lambda f, m: f(m))
    assert_same(descend(module, optimizer, run), expected)


@pytest.mark.slow
def test_hugging_face_outputs_and_caches(dev):
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    local = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)).eval()
    module, ids = RemoteModule(local, dev), torch.tensor([[1, 2, 3]])
    out, expected = module(ids, labels=ids), local(ids, labels=ids)
    assert type(out) is type(expected)
    assert_same(*(m(ids, output_hidden_states=True).hidden_states for m in (module, local)))
    assert (module.device, module.config.n_embd) == (dev, 8)
    later = [
        m(ids, past_key_values=o.past_key_values).logits
        for m, o in ((module, out), (local, expected))
    ]
    assert_same(*later)
    assert out.past_key_values.get_seq_length() == 6
    caches = DynamicCache(), DynamicCache()
    for _ in range(2):
        assert_same(
            module(ids, past_key_values=caches[0]).logits,
            local(ids, past_key_values=caches[1]).logits,
        )
    assert caches[0].get_seq_length() == 6


@pytest.mark.slow
def test_worker_memory_is_flat_over_many_calls(dev):
    module = RemoteModule(nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1)), dev)
    worker, x = psutil.Process(dev.run(os.getpid)), torch.ones(64, 64, device=dev)

    def resident_after(calls):
        for call in range(calls):
            out = module(x)
            if call % 2:
                out.sum().backward()
        dev.synchronize()
        return worker.memory_info().rss

    before = resident_after(200)
    assert resident_after(2000) - before < 10e6


class Shifty(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.seen, self.width = how, 0, [], 1

    def forward(self, x):
        return getattr(self, self.how)(x) * 1

    def by_mask(self, x):
        return x[x > 0]

    def by_branch(self, x):
        return x[:1] if x.sum() > 4 else x

    def by_list(self, x):
        return x[: int(sum(x.tolist()))]

    def by_count(self, x):
        self.calls += 1
        return x[: self.calls // 4]

    def by_history(self, x):
        self.seen.append(1)
        return x[: len(self.seen) // 4]

    def by_attribute(self, x):
        return x[: self.width]


@pytest.mark.parametrize("how", [name for name in vars(Shifty) if name.startswith("by_")])
def test_a_forward_may_choose_its_shapes_in_any_way(dev, how):
    local, remote = Shifty(how), RemoteModule(Shifty(how), dev)
    for step in range(9):
        x = (torch.arange(8) < max(step, 4)).float()
        if step == 6:
            local.width = remote.width = 3
        assert_same(remote(x.to(dev)), local(x))
