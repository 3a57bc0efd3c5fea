"""`dev.run`, `dev.create` and `RemoteObject`."""

import collections
import copy
import dataclasses
import os
import threading

import numpy
import pytest
import torch

from remotedev import RemoteError, RemoteObject

from ..support import assert_same, bad_lookup, counting

Point = collections.namedtuple("Point", "x y")


class Counter:
    def __init__(self, start):
        self.count = start

    def add(self, amount=1):
        self.count += amount
        return self

    def __call__(self, x):
        return x * self.count


def test_a_call_is_in_stream_order_and_one_round_trip(linked):
    x = torch.ones(3, device=linked)
    with counting(linked) as grown:
        x += 1
        y = linked.run(lambda t, *, by: t.mul_(by) + 1, x, by=3)
        x += 1
    assert grown["round_trips"] == 1
    assert y.device == linked
    assert x.tolist() == y.tolist() == [7, 7, 7]


def test_aliasing_is_kept(dev):
    x = torch.zeros(4, device=dev)
    same, tail, fresh, part = dev.run(lambda t: (t, t[2:], (n := t + 1), n[1:]), x)
    tail += 5
    part += 1
    assert same is x
    assert (x.tolist(), fresh.tolist()) == ([0, 0, 5, 5], [1, 2, 2, 2])


def test_changes_to_tensors_show(dev):
    remote, local = torch.zeros(2, 3, device=dev), torch.zeros(2)
    dev.run(lambda a, b: [a.resize_(4, 3).fill_(1).t_(), b.add_(2)] and None, remote, local)
    assert_same((remote, local), (torch.ones(3, 4), torch.full((2,), 2.0)))
    saved = torch.ones(2, device=dev, requires_grad=True).exp()
    dev.run(torch.Tensor.zero_, saved.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_data_and_containers_come_back_by_value(dev):
    values = [None, 2**70, -0.0, 1j, "\N{SNOWMAN}", b"\0", {1: (2, [3])}, {4}, range(2), torch.int8]
    values += [torch.Size([1]), Point(1, 2), collections.OrderedDict(a=1), numpy.float32(2)]
    values += [collections.defaultdict(list, a=[1]), numpy.eye(2), list(range(3_000_000))]
    assert repr(dev.run(copy.deepcopy, values)) == repr(values)
    assert dev.run(torch.max, torch.ones(2, device=dev), 0).indices.item() == 0


def test_anything_else_stays_on_the_worker(dev):
    def unusual():
        cycle = []
        cycle.append(cycle)
        return [threading.Lock(), cycle, collections.namedtuple("Unknown", "a")(1)]

    lock, cycle, unknown = dev.run(unusual)
    assert all(isinstance(each, RemoteObject) for each in (lock, cycle, unknown))
    assert (lock.locked(), len(cycle), unknown.a) == (False, 1, 1)


def test_the_same_code_is_sent_once_but_closures_stay_current(dev):
    namespace = {"scale": 1}
    exec(f"def long(): return len({'x' * 100_000!r}) * scale", namespace)
    assert dev.run(namespace["long"]) == 100_000
    namespace["scale"] = 2
    with counting(dev) as grown:
        assert dev.run(namespace["long"]) == 200_000
    assert grown["bytes_sent"] < 2000


def test_gradients_flow_through_a_call(dev):
    def program(run, device):
        remote, local = (
            torch.ones(2, device=device, requires_grad=True),
            torch.ones(2, requires_grad=True),
        )
        run(lambda a, b: (a.relu_() * a * b).sum(), remote * 2, local).backward()
        run(lambda a: (a * 5).sum().backward(), remote * 3)
        return remote.grad, local.grad

    assert_same(program(dev.run, dev), program(lambda f, *args: f(*args), "cpu"))


def test_a_gradient_is_never_lost_quietly(dev):
    @dataclasses.dataclass
    class Output:
        value: torch.Tensor

    x = torch.ones(1, device=dev, requires_grad=True)
    dev.run(lambda t: Output(t * 2), x).value.backward()
    assert x.grad.item() == 2
    hidden = dev.run(torch.nn.Linear, 1, 1)
    with pytest.raises(RuntimeError, match="only its worker has"):
        (hidden(torch.ones(1)) + x).backward()


def test_objects(linked):
    counter = linked.create(Counter, 1)
    with counting(linked) as grown:
        assert counter.add(2) is counter
    counter.label = "mine"
    assert grown["round_trips"] == 1
    assert (counter.count, counter.label, counter(2)) == (3, "mine", 6)
    assert linked.run(lambda c: c.count, counter) == copy.deepcopy(counter).count == 3
    assert not hasattr(counter, "missing")
    items = linked.create(list, "ab")
    items[0] = "c"
    items += ["d"]
    del items[1]
    assert (list(items), len(items), "d" in items, items == ["c", "d"]) == (
        ["c", "d"],
        2,
        True,
        True,
    )


def test_an_object_dies_with_its_proxy(dev):
    import weakref

    counter = dev.create(Counter, 0)
    reference = dev.create(weakref.ref, counter)
    assert dev.run(lambda r: r() is not None, reference)
    del counter
    assert reference() is None


def test_an_exception_keeps_its_type_and_shows_the_workers_traceback(linked):
    class Refusal(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code} {reason}")
            self.code = code

    def refuse():
        raise Refusal(7, "no")

    with pytest.raises(Refusal, match=r"(?s)7 no.*in refuse") as caught:
        linked.run(refuse)
    assert caught.value.code == 7
    with pytest.raises(KeyError) as caught:
        linked.run(lambda: {}["key"])
    assert caught.value.args == ("key",)
    assert "<lambda>" in str(caught.value.__cause__)
    with pytest.raises(FileNotFoundError):
        linked.run(open, "/nowhere/file")
    with pytest.raises(ValueError, match="Unknown: why"):
        linked.run(exec, "class Unknown(ValueError): pass\nraise Unknown('why')", {})
    with pytest.raises(RemoteError, match="SystemExit"):
        linked.run(__import__("sys").exit, 3)
    assert linked.run(os.getpid) != os.getpid()


def test_an_earlier_error_comes_first_and_the_call_does_not_run(dev):
    counter = dev.create(Counter, 0)
    failed = bad_lookup(dev)
    for call in (counter.add, lambda: counter.add(failed)):
        with pytest.raises(IndexError):
            call()
    assert counter.count == 0


def test_what_cannot_be_sent_is_named(dev, other):
    with pytest.raises(TypeError, match=r"cannot send an argument.*lock"):
        dev.run(print, threading.Lock())
    with pytest.raises(RemoteError, match="belongs to worker 'other'"):
        dev.run(print, other.create(list))


def test_an_unchanged_function_is_not_pickled_again_and_a_changed_one_is(dev, monkeypatch):
    from remotedev.proxies.pickling import Packer

    packed, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *args: packed.append(args[2]) or pack(*args))
    scale, items = 2, [1]

    def helper(x):
        return x * scale

    def call():
        return dev.run(lambda x, f: (helper(x), f is helper), 5, helper)

    assert call() == call() == (10, True)
    packed.clear()
    assert (call(), packed) == ((10, True), ["an argument"])
    scale = 3
    assert call() == (15, True)
    for total in (1, 2):
        assert dev.run(lambda: len(items)) == total
        items.append(1)
