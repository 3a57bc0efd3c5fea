"""A late error is never silent, and costs no weights."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotedev
from remotedev import ConnectError, RemoteError, WorkerLost

from ..support import assert_same, bad_lookup, counting, host, run_script

MISTAKES = {
    "broadcast": lambda new: new(2, 3) + new(4),
    "matmul shape": lambda new: new(2, 3) @ new(2, 3),
    "matmul dtype": lambda new: new(2, 3) @ new(3, 2).double(),
    "batched dtype": lambda new: torch.bmm(new(1, 2, 3).half(), new(1, 3, 2)),
    "linear dtype": lambda new: F.linear(new(2, 3).double(), new(4, 3), new(4)),
    "conv channels": lambda new: F.conv2d(new(1, 2, 5, 5), new(4, 3, 3, 3)),
    "conv dtype": lambda new: F.conv2d(new(1, 3, 5, 5).double(), new(4, 3, 3, 3)),
    "conv bias": lambda new: F.conv2d(new(1, 3, 5, 5), new(4, 3, 3, 3), new(5)),
    "class dtype": lambda new: F.cross_entropy(new(2, 3), new(2).int()),
    "class count": lambda new: F.cross_entropy(new(2, 3), new(5).long()),
    "loss dtype": lambda new: F.binary_cross_entropy(new(2), new(2).long()),
    "cat": lambda new: torch.cat([new(2, 3), new(2, 4)]),
    "in place": lambda new: new(2).long().add_(0.5),
    "copy": lambda new: new(2).copy_(new(3)),
    "upload": lambda new: new(2).copy_(torch.ones(3)),
    "layer norm": lambda new: F.layer_norm(new(2, 3), [4]),
    "batch norm": lambda new: F.batch_norm(new(2, 3), new(4), new(4)),
    "masked fill": lambda new: new(2, 3).masked_fill(new(4).bool(), 0),
    "foreach": lambda new: torch._foreach_add_([new(2)], [new(3)]),
    "attention": lambda new: F.scaled_dot_product_attention(*[new(1, 1, 2, 4)] * 3, new(3, 3)),
    "cholesky": lambda new: torch.linalg.cholesky(-new(2, 2)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_at_its_own_line(dev, name):
    with pytest.raises(Exception) as local:
        MISTAKES[name](lambda *shape: torch.ones(shape))
    with pytest.raises(local.type):
        MISTAKES[name](lambda *shape: torch.ones(shape, device=dev))


def test_a_late_error_keeps_its_type_and_names_op_and_worker(linked):
    independent = torch.ones(2, device=linked)
    failed = bad_lookup(linked) + 1
    independent += 1
    with pytest.raises(IndexError, match=f"(?s)index out of range.*embedding.*'{linked.worker}'"):
        independent.cpu()
    assert independent.tolist() == [2, 2]
    for _ in range(2):
        with pytest.raises(IndexError, match="has had no value"):
            (failed * 2).cpu()
    assert failed.fill_(3).tolist() == [[3] * 4]


def test_an_older_tensor_keeps_its_value_from_before_the_skipped_write(dev):
    total = torch.ones(4, device=dev)
    total += bad_lookup(dev)[0]
    total += 10
    newer = torch.zeros(4, device=dev).add_(total)
    with pytest.raises(IndexError):
        dev.synchronize()
    assert total.tolist() == [1] * 4
    newer[:2] = 5
    with pytest.raises(IndexError):
        newer.cpu()


def test_later_errors_are_mentioned(dev):
    bad_lookup(dev)
    torch.ones(1, dtype=torch.int64, device=dev) // 0
    with pytest.raises(IndexError, match=r"Also failed.*ZeroDivision"):
        dev.synchronize()


@pytest.mark.parametrize("width", [4, 2000])
def test_loading_weights_after_an_unseen_error_is_not_dropped(dev, width):
    model, saved = nn.Linear(width, width).to(dev), nn.Linear(width, width).state_dict()
    with torch.no_grad():
        model.weight += bad_lookup(dev).sum()
    model.load_state_dict(saved)
    with pytest.raises(IndexError):
        dev.synchronize()
    assert_same(model.state_dict(), saved)


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.5),
    "AdamW, one by one": lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.5, foreach=False),
    "AdamW, fused": lambda p: torch.optim.AdamW(p, lr=0.1, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.5),
    "Rprop": lambda p: torch.optim.Rprop(p),
}


@pytest.mark.parametrize("use_closure", [False, True])
@pytest.mark.parametrize("good_steps_before", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_out_of_memory_costs_no_weights(dev, name, good_steps_before, use_closure):
    def step(model, optimizer, batch):
        def closure():
            optimizer.zero_grad()
            x = torch.ones(1, 4, device=model.weight.device).expand(batch, 4)
            loss = model(x).square().mean()
            loss.backward()
            return loss

        if use_closure:
            return optimizer.step(closure)
        closure()
        optimizer.step()

    local = nn.Linear(4, 4)
    remote = copy.deepcopy(local).to(dev)
    pairs = [(model, OPTIMIZERS[name](model.parameters())) for model in (local, remote)]
    for pair in pairs * good_steps_before:
        step(*pair, 2)
    weights = host(remote.state_dict())
    for _ in range(2):
        step(*pairs[1], 2**35)
    with pytest.raises(RuntimeError, match="allocate"):
        dev.synchronize()
    assert_same(remote.state_dict(), weights, rtol=0, atol=0)
    for pair in pairs * 3:
        step(*pair, 2)
    assert_same(remote.state_dict(), local.state_dict())


def test_tensors_of_two_devices(dev, other):
    x = torch.ones(2, device=dev)
    for foreign in (torch.ones(2), torch.ones(2, device=other)):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            x + foreign
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        torch.tensor(1.0).add_(x[0])


def test_blocking_mode_raises_at_the_line():
    script = """
        remotedev.spawn("w")
        dev = RemoteDevice("w")
        index, table = torch.tensor([7]).to(dev), torch.ones(3).to(dev)
        try:
            table[index]
        except IndexError:
            print("at once")
    """
    assert run_script(script, env=os.environ | {"REMOTEDEV_BLOCKING": "1"}).stdout == "at once\n"


def test_an_error_that_no_wait_raised_is_printed_at_exit():
    done = run_script("""
        remotedev.spawn("w")
        dev = RemoteDevice("w")
        torch.ones(3).to(dev)[torch.tensor([7]).to(dev)]
    """)
    assert "never raised: IndexError" in done.stderr


def test_the_kinds_of_error(dev):
    assert ConnectError.__base__ is WorkerLost.__base__ is RemoteError
    assert RemoteError.__base__ is RuntimeError
    with pytest.raises(RemoteError, match="OnlyThere: why"):
        dev.run(exec, "class OnlyThere(Exception): pass\nraise OnlyThere('why')", {})


@pytest.mark.parametrize("wait", ["read", "synchronize", "run"])
def test_any_wait_on_any_thread_raises_it_once(dev, wait):
    x = torch.ones(1, device=dev)
    action = {"read": x.item, "synchronize": dev.synchronize, "run": lambda: dev.run(int)}[wait]
    bad_lookup(dev)
    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(action).exception(), IndexError)
    action()


def test_learning_a_layout_raises_no_error(dev):
    bad_lookup(dev)
    with counting(dev) as grown:
        x = torch.ones(2, 1, 3, 1, 2, 2, device=dev).flip(5)
    assert grown["round_trips"] == 1
    with pytest.raises(IndexError):
        dev.synchronize()
    assert x.sum().item() == 24


@pytest.mark.parametrize("overwrite", ["copy_", "fill_", "zero_"])
def test_overwriting_mends_a_failed_tensor(dev, overwrite):
    failed = bad_lookup(dev)
    with pytest.raises(IndexError):
        dev.synchronize()
    arguments = {"copy_": [torch.zeros(1, 4)], "fill_": [0], "zero_": []}[overwrite]
    assert getattr(failed, overwrite)(*arguments).tolist() == [[0] * 4]


def test_closing_prints_an_error_that_no_wait_raised(capsys):
    with remotedev.spawn("closing"):
        bad_lookup(remotedev.RemoteDevice("closing"))
    assert "never raised: IndexError" in capsys.readouterr().err
