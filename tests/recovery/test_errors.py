"""A late error is never silent, and costs no weights."""

import copy
import os
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import remotedev
from remotedev import ConnectError, RemoteError, WorkerLost
from remotedev.ops.dispatch import kernel_for
from remotedev.ops.operators import Operator
from remotedev.tensors import targets

from ..support import assert_same, bad_lookup, counting, host, run_script

pytestmark = pytest.mark.filterwarnings("ignore:in-place writes")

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
    "indexed shape": lambda new: new(4, 3).__setitem__(new(2).long(), new(5)),
    "indexed dtype": lambda new: new(4, 3).__setitem__(new(2).long(), new(2, 3).double()),
    "indexed apart": lambda new: new(2, 3, 4).__setitem__(([0], slice(None), [1]), new(3, 2)),
    "masked shape": lambda new: new(4, 3).__setitem__(new(4).bool(), new(4, 2)),
    "mask shape": lambda new: new(4, 3).index_put_([new(3).bool()], new(3)),
    "indices": lambda new: new(4, 3).index_put_([new(2).long(), new(3).long()], new(1)),
    "index_add": lambda new: new(4, 3).index_add_(0, new(2).long(), new(2, 4)),
    "index_add dtype": lambda new: new(4).index_add_(0, new(2).long(), new(2).double()),
    "index_copy": lambda new: new(4, 3).index_copy_(0, new(2).long(), new(3, 3)),
    "index_copy dtype": lambda new: new(4).index_copy_(0, new(2).long(), new(2).double()),
    "index_fill": lambda new: new(4).index_fill_(0, new(2), 1),
    "index_reduce": lambda new: new(4).index_reduce_(0, new(2).long(), new(3), "amax"),
    "scatter": lambda new: new(4).scatter_(0, new(2).long(), new(2).double()),
    "scatter_add": lambda new: new(4).scatter_add_(0, new(3).long(), new(2)),
    "masked_scatter": lambda new: new(4).masked_scatter_(new(4).bool(), new(4).double()),
    "masked_scatter mask": lambda new: new(4).masked_scatter_(new(3).bool(), new(4)),
    "masked_fill_": lambda new: new(4).masked_fill_(new(3).bool(), 1),
    "put": lambda new: new(4).put_(new(2).long(), new(3)),
    "put dtype": lambda new: new(4).put_(new(2).long(), new(2).double()),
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
    independent = independent + 1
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


def test_a_write_that_did_not_depend_on_it_is_skipped_with_a_warning(dev):
    average = torch.ones(2, device=dev)
    bad_lookup(dev)
    average.mul_(0.9)
    fresh = torch.zeros(2, device=dev).add_(3)
    with pytest.warns(RuntimeWarning, match="were skipped"), pytest.raises(IndexError):
        dev.synchronize()
    assert (average.tolist(), fresh.tolist()) == ([1, 1], [3, 3])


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


def test_the_kinds_of_error(dev):
    assert ConnectError.__base__ is WorkerLost.__base__ is RemoteError
    assert RemoteError.__base__ is RuntimeError
    with pytest.raises(RemoteError, match="OnlyThere: why"):
        dev.run(exec, "class OnlyThere(Exception): pass\nraise OnlyThere('why')", {})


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


def test_closing_raises_it_unless_that_would_hide_another(capsys):
    with pytest.raises(KeyError), remotedev.spawn("closing") as worker:
        bad_lookup(remotedev.RemoteDevice("closing"))
        raise KeyError
    assert "never raised: IndexError" in capsys.readouterr().err
    worker.close()


def test_a_command_that_the_worker_cannot_read_fails_alone(dev):
    class OnlyHere(int):
        def __reduce__(self):
            return getattr, (int, "only_here")

    kept, session = torch.ones(2, device=dev), targets.resolve(dev).session
    with pytest.raises(NotImplementedError, match="cannot read a command"):
        torch.remote.set_per_process_memory_fraction(OnlyHere(), dev)
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        torch.remote.set_per_process_memory_fraction(lambda: 1, dev)
    unreadable = kernel_for(Operator("aten::clone", predictor=lambda args, _: args[0]))
    failed = unreadable(kept, (OnlyHere(),))
    for use in session.synchronize, failed.cpu:
        with pytest.raises(NotImplementedError, match="cannot read a command"):
            use()
    assert kept.tolist() == [1, 1]


def test_constants_do_not_depend_on_what_has_imported_torch(dev, monkeypatch):
    (impostor := types.ModuleType("impostor")).torch = torch
    monkeypatch.setitem(sys.modules, "__mp_main__", impostor)
    for name in [name for name in sys.modules if name != "__mp_main__"]:
        sys.modules[name] = sys.modules.pop(name)  # Pickle takes the first that has the name.
    x = torch.arange(77.0, device=dev).view(7, 11)
    assert_same(x.t().contiguous(), x.cpu().t())
    assert dev.run(str, torch.channels_last) == "torch.channels_last"


def test_reading_a_mispredicted_workspace_result_raises(dev, other):
    weight = torch.ones(4, device=dev)
    for read in torch.Tensor.cpu, lambda mean: mean.to(other).cpu():
        x = torch.ones(2, 4, device=dev, dtype=torch.bfloat16)
        with pytest.raises(NotImplementedError, match="workspace"):
            read(torch.native_layer_norm(x, [4], weight, weight, 1e-5)[1])
    assert weight.tolist() == [1] * 4


def test_a_checkpointed_layer_may_be_freed_after_a_failure(dev):
    x = torch.ones(4, device=dev, requires_grad=True)
    kept = checkpoint(torch.sin, x, use_reentrant=False)
    bad_lookup(dev)
    del kept  # Its random state, which is on the worker, goes with it.
    with pytest.raises(IndexError):
        dev.synchronize()
    assert x.sum().item() == 4


def test_a_cpu_worker_runs_out_of_memory_as_a_gpu_does(dev):
    with pytest.raises(torch.OutOfMemoryError):
        torch.repeat_interleave(torch.tensor([1 << 50]).to(dev))
