"""After a late error is caught, training is where it would be after catching it locally."""

import contextlib
import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

from remotedev.recovery import journal
from remotedev.tensors import targets

from ..support import assert_agrees, assert_same, bad_lookup, counting, host

pytestmark = pytest.mark.filterwarnings("ignore:in-place writes")
LATE = IndexError, RuntimeError


class Rebinding(optim.Optimizer):
    """Writes nothing in place, as research code often does not."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for p in group["params"]:
                self.state[p]["mean"] = self.state[p].get("mean", 0) / self.calls + p.grad
                p.data = p.data - group["lr"] / group["steps"] * self.state[p]["mean"]


def all_optimizers():
    for name, kind in vars(optim).items():
        if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name != "Optimizer":
            accepted = kind.__init__.__code__.co_varnames
            options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
            options |= {"max_iter": 3, "lr": 0.1} if name == "LBFGS" else {}
            ways = [{"foreach": True}, {"foreach": False}] if "foreach" in accepted else [{}]
            for way in ways + [{"fused": True}] * ("fused" in accepted):
                yield pytest.param(kind, options | way, id=f"{name}{way or ''}")
    yield pytest.param(Rebinding, {}, id="Rebinding")


def train(device, kind, options, scaled, seed):
    """Each block of steps has one handler and one wait, so several steps may follow a failure."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    table = nn.Embedding(5, 3, sparse=kind is optim.SparseAdam).to(device)
    optimizer = kind(table.parameters(), **options)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(device.type, 4.0, growth_interval=2, enabled=scaled)
    uses_closure = kind is optim.LBFGS or (not scaled and kind is not Rebinding and seed % 2)

    def loss_of(fault):
        optimizer.zero_grad()
        rows = torch.tensor([0, 9 if fault == "forward" else 3], device=device)
        loss = F.cross_entropy(table(rows), torch.tensor([1, 2], device=device))
        scaler.scale(loss).backward()
        if fault == "metric":  # The gradients do not depend on this one.
            bad_lookup(device)
        return loss

    history = []
    for block in range(6):
        faults = chance.choices([None, "forward", "metric"], [4, 1, 1], k=chance.randint(1, 3))
        faults[0] = "forward" if block == 0 and seed < 2 else faults[0]
        try:
            for fault in faults:
                if uses_closure:
                    optimizer.step(lambda: loss_of(fault))  # noqa: B023
                else:
                    loss_of(fault)
                    scaler.step(optimizer)
                    scaler.update()
                scheduler.step()
            table.weight.sum().item()
            raised = False
        except LATE:
            raised = True
        state = [optimizer.state_dict(), scheduler.state_dict(), scaler.state_dict()]
        leaves = torch.utils._pytree.tree_flatten_with_path(host([raised, table.weight, state]))[0]
        history.append({str(path): x for path, x in leaves if not isinstance(x, (str, type(None)))})
    return history


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("kind", "options"), list(all_optimizers()))
def test_training_with_failures_at_random_steps(request, dev, kind, options, scaled):
    scaled &= kind is not optim.LBFGS  # Torch's scaler takes no closure.
    for seed in range(20) if request.config.getoption("--full") else [1 + scaled]:
        given = kind, options, scaled, seed
        assert_same(train(dev, *given), train(torch.device("cpu"), *given), rtol=1e-4, atol=1e-5)


def stepped(dev, kind=optim.Adam, size=3):
    weight = nn.Parameter(torch.ones(size, device=dev))
    weight.grad = torch.ones_like(weight)
    optimizer = kind([weight])
    optimizer.step()
    return weight, optimizer


def test_any_number_of_steps_may_follow_a_failure(dev):
    weight, optimizer = stepped(dev, lambda p: optim.SGD(p, momentum=0.9))
    scheduler, before = lr_scheduler.StepLR(optimizer, 100), weight.tolist()
    bad_lookup(dev)
    for _ in range(4200):
        optimizer.step()
        scheduler.step()
    with pytest.raises(IndexError):
        dev.synchronize()
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1e-3)
    assert weight.tolist() == before


def test_an_interrupted_step_is_closed(dev):
    class Interrupted(optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stepped(dev, Interrupted)
    count = torch.zeros(1, device=dev)
    count += 1
    bad_lookup(dev)
    with pytest.raises(IndexError):
        dev.synchronize()
    assert (count.item(), targets.resolve(dev).session.thread().unfinished) == (1, [])


def test_a_step_that_fails_keeps_what_it_had_changed_and_loses_no_weight(dev):
    class Failing(optim.SGD):
        @torch.no_grad()
        def step(self):
            first, second, third = self.param_groups[0]["params"]
            first.add_(1)
            self.state[second]["made"] = bad_lookup(dev)
            second.data = second.data + 1
            third.add_(1)

    weights = [nn.Parameter(torch.zeros(1, device=dev)) for _ in range(3)]
    (optimizer := Failing(weights)).step()
    with pytest.raises(IndexError):
        dev.synchronize()
    assert ([weight.item() for weight in weights], optimizer.state) == ([1, 0, 0], {})


def test_state_that_was_loaded_after_the_failure_is_kept(dev):
    _, optimizer = stepped(dev)
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    bad_lookup(dev)
    optimizer.step()
    optimizer.load_state_dict(saved)
    with pytest.raises(IndexError):
        dev.synchronize()
    assert_same(optimizer.state_dict()["state"], saved["state"])


def test_steps_keep_no_memory_alive(dev):
    before = torch.remote.memory_allocated(dev)
    weight, optimizer = stepped(dev, Rebinding, 2**20)
    with counting(dev) as grown:
        for _ in range(20):
            optimizer.step()
    assert grown["round_trips"] == 0
    assert torch.remote.memory_allocated(dev) - before == 3 * weight.nbytes
    weight, optimizer = stepped(dev, size=2**20)
    optimizer.step()
    del weight, optimizer
    assert torch.remote.memory_allocated(dev) == before


@pytest.mark.parametrize("failing", [0, 1])
def test_every_worker_skips_its_part_of_a_step(dev, other, failing):
    weights = [nn.Parameter(torch.zeros(1, device=device)) for device in (dev, other)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    bad_lookup(weights[failing].device)
    (optimizer := optim.Adam(weights, lr=1)).step()
    with pytest.raises(IndexError):
        dev.synchronize()
    assert [round(weight.item()) for weight in weights] == [0, 0]
    assert not optimizer.state


@pytest.mark.parametrize("call", ["one_hot", "backward"])
def test_a_failed_calls_own_result_does_not_read(dev, call):
    index, x = torch.tensor([0, 1], device=dev), torch.ones(3, device=dev, requires_grad=True)
    picked = x[index]
    index.data += 4
    result = F.one_hot(index, 3) if call == "one_hot" else torch.autograd.grad(picked.sum(), x)[0]
    for use in dev.synchronize, result.tolist:
        with pytest.raises(LATE, match="out of bounds"):
            use()


def test_a_tensor_that_the_program_made_survives_a_failed_write(dev):
    index, ones = torch.tensor([9], device=dev), torch.ones(1, device=dev)
    x = torch.zeros(3, device=dev)
    x.index_add_(0, index, ones)
    with pytest.raises(LATE):
        dev.synchronize()
    assert x.tolist() == [0, 0, 0]


def test_a_model_can_be_rescued_and_keeps_its_earlier_gradients(dev):
    model = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)]).to(dev)
    model[0].bias.sum().backward()
    x = bad_lookup(dev)
    (model[0](x) * model[1](x)).sum().backward()
    with pytest.raises(IndexError):
        dev.synchronize()
    assert all(p.is_cpu for p in model.cpu().parameters())
    assert [p.grad and p.grad.item() for p in model.parameters()] == [None, 1, None, None]


def test_the_programs_own_changes_to_an_optimizer_are_kept(dev):
    _, optimizer = stepped(dev)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    bad_lookup(dev)
    optimizer.step()
    scheduler.step()
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.add_param_group({"params": [torch.ones(1, device=dev)], "lr": 0.5})
    with pytest.raises(IndexError):
        dev.synchronize()
    assert ([group["lr"] for group in optimizer.param_groups], scheduler.last_epoch) == (
        [0.25, 0.5],
        0,
    )


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_conversion_after_a_failure_loses_nothing(dev, has_stepped):
    model = nn.BatchNorm1d(4).to(dev)
    expected = host(dict(model.state_dict()))
    x = bad_lookup(dev)
    if has_stepped:
        model(x.expand(2, 4)).sum().backward()
        optim.SGD(model.parameters()).step()
    model.half()
    with pytest.raises(IndexError):
        dev.synchronize()
    assert (
        model.weight.dtype
        == model.running_var.dtype
        == (torch.float if has_stepped else torch.half)
    )
    assert_same(dict(model.float().state_dict()), expected)


def test_a_conversion_that_runs_out_of_memory_loses_no_weight(dev):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).to(dev)
    model[0].register_buffer("huge", torch.ones(1, device=dev).expand(2**36))
    expected = host(list(model.parameters()))
    model.double()
    with pytest.raises(RuntimeError, match="allocate"):
        dev.synchronize()
    assert [each.dtype for each in model.parameters()] == [torch.double] * 2 + [torch.float] * 2
    assert_same(
        ([each.float() for each in model.parameters()], model[0].huge[0].item()), (expected, 1.0)
    )


def test_a_model_that_is_newer_than_the_failure_trains_on(dev):
    bad_lookup(dev)
    weight, optimizer = stepped(dev, lambda p: optim.Adam(p, lr=1))
    with pytest.raises(IndexError):
        dev.synchronize()
    assert (weight.round().tolist(), optimizer.state[weight]["step"]) == ([0] * 3, 1)
    assert weight.grad.tolist() == [1] * 3


def test_a_step_that_runs_out_of_memory_does_not_count_for_what_it_missed(dev):
    class Faulty(optim.Optimizer):
        def step(self, failing=None):
            for number, p in enumerate(self.param_groups[0]["params"]):
                state = self.state[p] = self.state[p] or {"steps": 0, "sum": torch.zeros_like(p)}
                state["steps"] += 1
                state["sum"].add_(1)
                number == failing and bad_lookup(dev)

    optimizer = Faulty([torch.ones(1, device=dev) for _ in range(3)], {})
    optimizer.step()
    optimizer.step(failing=1)
    with pytest.raises(IndexError):
        dev.synchronize()
    states = optimizer.state.values()
    assert [(each["steps"], each["sum"].item()) for each in states] == [(2, 2), (2, 2), (1, 1)]


def test_frozen_objects_are_recovered_and_tracked_ones_can_be_swapped(dev):
    moved, made = nn.Linear(4, 1).to(dev), nn.Linear(4, 1, device=dev)
    gc.freeze()
    (moved(x := bad_lookup(dev)) * made(x)).sum().backward()
    with pytest.raises(IndexError):
        dev.synchronize()
    assert moved.weight.grad is made.weight.grad is None
    torch.utils.swap_tensors(moved.bias, nn.Parameter(torch.zeros(1, device=dev)))
    assert moved.bias.item() == 0


def test_a_program_that_never_waits_gets_the_error_once_the_journal_is_full(dev, monkeypatch):
    monkeypatch.setattr(journal, "_MOST_CHANGES", 50)
    weight, optimizer = stepped(dev)
    for _ in range(99):
        optimizer.step()
    bad_lookup(dev)
    with pytest.raises(IndexError):
        for _ in range(60):
            optimizer.step()
    assert optimizer.state[weight]["step"] == 100


@pytest.mark.parametrize("labels", [(9, 0, 1), (0, 9, 1)])
def test_an_averaged_model_counts_only_the_updates_that_ran(dev, labels):
    def program(device):
        model = nn.Linear(2, 2).to(device)
        average, optimizer = optim.swa_utils.AveragedModel(model), optim.SGD(model.parameters(), 1)
        for label in labels:
            with contextlib.suppress(IndexError):
                loss = F.cross_entropy(
                    model(torch.ones(1, 2).to(device)), torch.tensor([label]).to(device)
                )
                loss.backward()
                optimizer.step()
                average.update_parameters(model)
                loss.item()
        return dict(average.state_dict())

    assert_agrees(program, dev)


def test_undoing_a_good_assignment_gives_the_warning_too(dev):
    weight, backup = torch.zeros(1, device=dev), torch.ones(1, device=dev)
    bad_lookup(dev)
    weight.data = backup
    with pytest.warns(RuntimeWarning, match="were skipped"), pytest.raises(IndexError):
        dev.synchronize()
    assert weight.item() == 0
