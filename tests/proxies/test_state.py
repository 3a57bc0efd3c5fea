"""What a call changes in objects that went by value shows on the client, or is an error."""

import collections
import functools
import http
import io
import itertools
import logging
import random
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

from remotedev import RemoteError, RemoteModule
from remotedev.proxies.changes import Edits
from remotedev.wire.frames import BadFrame

from ..support import assert_same, counting

# Torch's scheduler marks the optimizer's `step`, and the mark is not pickled.
pytestmark = pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")


def locally(function, *args):
    return function(*args)


class Trainer:
    def __init__(self, device):
        torch.manual_seed(0)
        self.model, self.x = nn.Linear(4, 1).to(device), torch.randn(8, 4).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=device == "cpu")
        self.losses, self.average = [], torch.zeros((), device=device)
        self.optimizer.register_step_post_hook(lambda *_: self.losses.append(-1.0))

    def __call__(self):
        self.optimizer.zero_grad()
        self.scaler.scale(loss := self.model(self.x).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.losses.append(loss.item())
        self.average = 0.9 * self.average + loss.detach()


@pytest.mark.parametrize("where", ["remote", "cpu"])
@pytest.mark.parametrize(
    "wrap",
    [lambda t: t, lambda t: t.__call__, lambda t: lambda: t(), functools.partial],
    ids=["callable", "method", "closure", "partial"],
)
def test_a_step_keeps_its_state_and_training_goes_on_locally(dev, wrap, where):
    def program(run, device):
        trainer = Trainer(device)
        for each in run, run, run, locally, run:
            each(wrap(trainer))
        state = trainer.optimizer.state[trainer.model.weight]
        assert state["exp_avg"].device == trainer.average.device == trainer.x.device
        rate, scale = trainer.scheduler.get_last_lr(), trainer.scaler.get_scale()
        return trainer.model.weight, state, trainer.losses, trainer.average, rate, scale

    actual, expected = (
        program(dev.run, dev if where == "remote" else "cpu"),
        program(locally, "cpu"),
    )
    assert_same(actual[:-1], expected[:-1])
    assert actual[-1] == (expected[-1] if where == "cpu" else 1)


def test_new_state_on_the_workers_cpu_comes_to_the_clients(accelerator):
    state = {}
    accelerator.run(lambda d: state.update(a=torch.ones(1), b=torch.ones(1, device=d)), accelerator)
    assert (state["a"].device.type, state["b"].device) == ("cpu", accelerator)


def test_variables_and_class_attributes(dev, monkeypatch):
    def program(run):
        module = sys.modules["counting"] = types.ModuleType("counting")
        module.__file__ = "/nowhere/counting.py"
        exec("n = 0\ndef bump():\n global n, made\n n += 1; made = n", vars(module))
        count = 0

        class Tally:
            total = 0
            __slots__ = ("last",)

        def helper():
            nonlocal count
            count += 1

        def step(tally, seen=[]):  # noqa: B006
            helper()
            module.bump()
            Tally.total += count
            tally.last = count
            seen.append(count)
            return count, module.n, len(seen)

        tally = Tally()
        return [run(step, tally) for _ in range(3)], count, module.made, Tally.total, tally.last

    monkeypatch.setitem(sys.modules, "counting", None)
    assert program(dev.run) == program(locally)


def test_like_closures_keep_their_own_variables(dev):
    def counter():
        count = 0

        def bump(*, by=1, times=2):
            nonlocal count
            count += by * times + by
            return count

        return bump

    first, second = counter(), counter()
    assert [dev.run(each) for each in (first, second, second, first)] == [3, 3, 6, 6]


def test_containers_keep_their_identities(dev):
    def change(state):
        state["list"][1:] = [shared := [state["set"]], shared]
        state["set"] ^= {1, 5}
        state["deque"].append(len(state["list"]))
        state["ordered"].move_to_end("a")
        state["counts"]["x"] += 1
        state.setdefault("new", collections.defaultdict(list))["k"].append(1)
        state["array"][1:] += 2
        state["out"].write(state["in"].read(1))
        state["space"].value = state.pop("gone", None)

    def program(run):
        state = {"list": [1, 2, 3], "set": {1, 2}, "deque": collections.deque([0], 2), "gone": 1}
        state |= {"ordered": collections.OrderedDict(a=1, b=2), "counts": collections.Counter()}
        state |= {"array": numpy.zeros(3), "space": types.SimpleNamespace()}
        state |= {"in": io.BytesIO(b"abc"), "out": io.BytesIO()}
        run(change, state), run(change, state)
        assert (state.pop("in").read(), state.pop("out").getvalue()) == (b"c", b"ab")
        assert state["list"][1] is state["list"][2]
        assert state["list"][1][0] is state["set"]
        return repr(state | {"set": sorted(state["set"]), "list": None})

    assert program(dev.run) == program(locally)


def test_generators_and_iterators_advance(dev):
    def program(run):
        random.seed(0), numpy.random.seed(0)
        own, new, old = random.Random(1), numpy.random.default_rng(2), numpy.random.RandomState(3)
        generator, items = torch.Generator().manual_seed(4), zip(range(9), "abcdefghi", strict=True)
        uniform, normal = random.uniform, numpy.random.randn
        draws = [
            lambda: (own.random(), new.random(), old.randn(), next(items)),
            lambda: torch.rand((), generator=generator).item(),
            lambda: (random.random(), numpy.random.rand()),
            lambda: uniform(0, 1),
            lambda: normal(),
            random.random,
        ]
        return [each(draw) for each in (run, run, locally, run) for draw in draws]

    assert program(dev.run) == program(locally)


def test_what_lives_on_the_worker_draws_as_it_would_locally(dev):
    class Noisy(nn.Module):
        def __init__(self, source):
            super().__init__()
            self.offset = source.random()

        def forward(self):
            return self.offset + numpy.random.rand()

    def program(create):
        source = random.Random(0)
        modules = create(Noisy, source), create(Noisy, source)
        numpy.random.seed(0)
        return [each() for each in modules * 2]

    assert program(dev.create) == program(locally)
    assert RemoteModule(Noisy(random.Random(0)), dev)() != program(locally)[0]


def test_threads_do_not_draw_alike(dev, other):
    uniform = random.uniform
    with ThreadPoolExecutor(4) as pool:
        drawn = pool.map(lambda each: each.run(lambda: uniform(0, 1)), [dev, other] * 4)
        assert len(set(drawn)) == 8


def test_changes_made_before_an_exception_show(dev):
    log, x = [], torch.zeros(1)

    def fail():
        log.append(x.add_(1).item())
        raise KeyError("late")

    with pytest.raises(KeyError, match="late"):
        dev.run(fail)
    assert (log, x.item()) == ([1], 1)


def test_gradients_flow_through_what_a_call_stored(dev):
    x, losses = torch.ones(2, device=dev, requires_grad=True), []
    dev.run(lambda: losses.append((x * 3).sum()))
    losses[0].backward()
    assert x.grad.tolist() == [3, 3]


def test_cpu_tensors_come_back_together(dev):
    steps = [torch.zeros(()) for _ in range(20)]
    with counting(dev) as grown:
        dev.run(lambda: [step.add_(1) for step in steps] and None)
    assert (sum(steps), grown["round_trips"]) == (20, 2)


def test_state_that_a_class_pickles_in_its_own_way(dev):
    class Nesting:  # As a Pydantic model does.
        def __getstate__(self):
            return {"fields": vars(self)}

        def __setstate__(self, state):
            self.__dict__ = state["fields"]

    def program(run):
        weight, counter = nn.Parameter(torch.ones(2)), Nesting()
        optimizer, counter.calls = torch.optim.LBFGS([weight], max_iter=2), 0

        def closure():
            counter.calls += 1
            optimizer.zero_grad()
            (loss := weight.pow(4).sum()).backward()
            return loss

        for each in run, run, locally:
            each(optimizer.step, closure)
        return weight, counter.calls

    assert_same(program(dev.run), program(locally))


class Copying:
    def __init__(self):
        self.rows = []

    def __getstate__(self):
        return {"rows": list(self.rows)}


@pytest.mark.parametrize(
    ("given", "change"),
    [
        (itertools.count, next),
        (Copying, lambda each: each.rows.append(1)),
        (lambda: nn.LazyLinear(1), lambda each: each(torch.ones(1, 2))),
        (nn.Sequential, lambda each: each.append(nn.ReLU())),
        (nn.ReLU, lambda each: each.register_forward_hook(print) and None),
        (lambda: [[]], lambda each: each.append(iter(each[0]))),
    ],
)
def test_a_change_that_cannot_come_back_is_an_error(dev, given, change):
    with pytest.raises(RemoteError, match=r"cannot be brought back.*dev.create"):
        dev.run(change, given())


def test_caches_are_harmless(dev):
    class Reader:
        log, lock = logging.getLogger("reader"), None

        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "lock"}

        @functools.cached_property
        def pattern(self):
            return re.compile("a+")

        def read(self, text):
            self.log.debug("reading")
            return self.pattern.findall(text)

        def guard(self):
            self.lock = threading.Lock()

    reader = Reader()
    dev.run(reader.guard)
    assert reader.lock is None
    assert (
        dev.run(reader.read, "aab") == dev.run(reader.read, "aab") == reader.read("aab") == ["aa"]
    )


@pytest.mark.slow
def test_a_hugging_face_model_and_tokenizer_go_by_value(dev):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="a")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)).eval()

    dev.run(GPT2LMHeadModel, model.config)  # Only __init__ tells Transformers what to record.

    @torch.no_grad()
    def infer():
        batch = tokenizer(["a b", "b"], padding=True, return_tensors="pt")
        hidden = model(**batch, output_hidden_states=True).hidden_states
        return hidden, model.generate(**batch, max_new_tokens=2, pad_token_id=0)

    assert_same([dev.run(infer), dev.run(infer)], [infer(), infer()])


@pytest.mark.parametrize("assigned", [["__class__", 1], ["callback", ["sent", 1]]])
def test_a_reply_cannot_plant_code(assigned):
    from remotedev.protocol.values import Decoder

    packer = types.SimpleNamespace(memo={0: (0, types.SimpleNamespace()), 1: (1, print)})
    changes = {"made": [], "lost": [], "edits": [[["sent", 0], "attributes", [assigned], []]]}
    with pytest.raises((ValueError, BadFrame), match="may not"):
        Edits(packer, Decoder(), changes)


def test_cpu_tensors_that_share_memory_do_so_in_the_call(dev):
    def bump(whole, part, bits):
        whole += 1
        part += 1
        return whole.sum().item(), bits[5].item()

    results = []
    for run in dev.run, lambda function, *args: function(*args):
        whole = torch.zeros(9)[3:]
        results.append((run(bump, whole, whole[1::2], whole.view(torch.int32)), whole.tolist()))
    assert results[0] == results[1]


def test_a_change_to_arrays_that_share_memory_is_refused(dev):
    whole = numpy.zeros(4)
    for other in whole[:2], torch.from_numpy(whole):
        with pytest.raises(RemoteError, match="shares memory"):
            dev.run(lambda a, b: a.fill(1), whole, other)
    dev.run(lambda a, b: a.fill(1), whole[:2], whole[2:])
    assert whole.tolist() == [1, 1, 0, 0]


def test_a_member_of_an_enumeration_keeps_its_identity(dev):
    state = {"now": http.HTTPStatus.OK}
    dev.run(lambda: state.update(now=http.HTTPStatus.CREATED))
    assert state["now"] is http.HTTPStatus.CREATED
