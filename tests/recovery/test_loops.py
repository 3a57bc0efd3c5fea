"""Random training loops fail at random points, and end each block as the same loop does locally."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_flatten_with_path

from ..support import assert_same, bad_lookup, host

pytestmark = pytest.mark.filterwarnings("ignore")

OPTIMIZERS = [
    lambda groups: optim.SGD(groups, 0.1, momentum=0.9, weight_decay=0.1),
    lambda groups: optim.AdamW(groups, 0.05, eps=1e-3),
    lambda groups: optim.Adam(groups, 0.05, eps=1e-3, foreach=False),
    lambda groups: optim.AdamW(groups, 0.05, eps=1e-3, fused=True),
    lambda groups: optim.NAdam(groups, 0.05, eps=1e-3),
]
SCHEDULERS = [
    lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 500),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2, 0.8)], [3]
    ),
]
FAULTS = "input", "label", "memory", "backward", "metric"


class Loop:
    def __init__(self, model, device, seed):
        self.chance = chance = random.Random(seed)
        self.device, self.model = device, copy.deepcopy(model).to(device)
        self.parameters = list(self.model.parameters())
        self.average = [each.detach().clone() for each in self.parameters]
        self.total = torch.zeros((), device=device)
        groups = [{"params": self.parameters[:2]}, {"params": self.parameters[2:]}]
        self.optimizer = chance.choice(OPTIMIZERS)(groups)
        self.scheduler = chance.choice(SCHEDULERS)(self.optimizer)
        is_scaled = chance.random() < 0.3
        self.scaler = torch.amp.GradScaler(device.type, 4.0, growth_interval=2, enabled=is_scaled)
        updates = [self.step, self.step, self.update_in_place, self.update_by_rebinding]
        self.update = self.step if is_scaled else chance.choice(updates)

    def micro_batch(self, ids, fault):
        ids = torch.tensor([*ids, 99 if fault == "input" else 0], device=self.device)
        labels = torch.tensor([0, 1, 2, 99 if fault == "label" else 0], device=self.device)
        hidden = self.model[:2](ids)
        if fault == "memory":
            hidden[0].expand(2**40, -1).contiguous()
        if fault == "backward":
            hidden.register_hook(lambda gradient: gradient + bad_lookup(self.device))
        loss = F.cross_entropy(self.model[2:](hidden), labels)
        self.scaler.scale(loss).backward()
        if fault == "metric":
            bad_lookup(self.device)
        self.total += loss.detach()

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    @torch.no_grad()
    def update_in_place(self):
        for each in self.parameters:
            each.mul_(0.99).sub_(each.grad, alpha=0.1)

    def update_by_rebinding(self):
        for each in self.parameters:
            each.data = each.data * 0.99
            each.data = each.data - 0.1 * each.grad

    def clear(self, how):
        if how in ("optimizer", "model", "in place"):
            (self.model if how == "model" else self.optimizer).zero_grad(how != "in place")
        for each in self.parameters if how in ("assign", "delete") else ():
            delattr(each, "grad") if how == "delete" else setattr(each, "grad", None)

    def keep_average(self, how):
        weights = [each.detach() for each in self.parameters]
        if how == "foreach":
            return torch._foreach_lerp_(self.average, weights, 0.1)
        for average, weight in zip(self.average, weights, strict=True):
            if how == "data":
                average.data = average * 0.9
            (average if how == "data" else average.mul_(0.9)).add_(weight, alpha=0.1)

    def iteration(self):
        """Its statements, chosen before any of them can fail."""
        chance = self.chance
        fault = chance.choice(FAULTS) if chance.random() < 0.2 else None
        statements = [(self.micro_batch, chance.sample(range(1, 8), 3), fault)]
        if chance.random() < 0.6:  # Otherwise the gradients accumulate.
            if chance.random() < 0.3:
                statements.append((nn.utils.clip_grad_norm_, self.parameters, 1.0))
            after = [
                (self.scheduler.step,),
                (self.keep_average, chance.choice(["foreach", "data", "in place"])),
                (self.clear, chance.choice(["optimizer", "model", "in place", "assign", "delete"])),
            ]
            statements += (self.update,), *chance.sample(after, chance.randint(2, 3))
        if chance.random() < 0.1:
            statements.insert(chance.randrange(len(statements) + 1), (bad_lookup, self.device))
        return statements

    def block(self):
        """One handler and one wait, with any number of steps between a failure and that wait."""
        statements = [each for _ in range(self.chance.randint(1, 4)) for each in self.iteration()]
        lr, error = self.chance.choice([None, None, 0.03]), None
        try:
            for action, *arguments in statements:
                action(*arguments)
        except (IndexError, RuntimeError) as raised:
            error = raised
        if lr:  # The program's own change, which locally comes after the handler.
            self.optimizer.param_groups[0]["lr"] = lr
        try:
            self.total.item()
        except (IndexError, RuntimeError) as raised:
            error = raised
        state = {
            "failed": error is not None,
            "gradients": [0 if each.grad is None else each.grad for each in self.parameters],
            "sums": [self.total, self.average],
            "states": [x.state_dict() for x in (self.model, self.optimizer, self.scheduler)],
            "scaler": self.scaler.state_dict(),
        }
        leaves = tree_flatten_with_path(host(state))[0]
        return {str(path): x for path, x in leaves if isinstance(x, (torch.Tensor, int, float))}


def new_model(seed):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(4, momentum=None if seed % 4 == 0 else 0.1)
    return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4, False), norm, nn.Linear(4, 3)).double()


def history(model, device, seed):
    loop = Loop(model, device, seed)
    return [loop.block() for _ in range(6)]


def seeds(request, count):
    return range(20 * count if request.config.getoption("--full") else count)


def test_a_loop_ends_each_block_as_it_does_locally(request, dev):
    failures = 0
    for seed in seeds(request, 16):
        ours, theirs = (history(new_model(seed), x, seed) for x in (dev, torch.device("cpu")))
        assert_same(ours, theirs, msg=lambda text: f"seed {seed}: {text}")  # noqa: B023
        failures += sum(bool(next(iter(block.values()))) for block in theirs)
    assert failures > 20


def test_so_do_loops_on_two_threads_at_once(request, dev):
    chosen = [1000 + seed for seed in seeds(request, 8)]
    models = list(map(new_model, chosen))
    with ThreadPoolExecutor(2) as pool:
        ours = list(pool.map(history, models, [dev] * len(chosen), chosen))
    assert_same(ours, list(map(history, models, [torch.device("cpu")] * len(chosen), chosen)))
