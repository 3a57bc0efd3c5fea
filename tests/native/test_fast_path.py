"""Calls that the compiled core serves by itself behave as those that Python serves."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import remotedev
from remotedev import RemoteDevice, WorkerLost
from remotedev.native.choice import compiled, is_compiled
from remotedev.ops import dispatch
from remotedev.protocol import settings
from remotedev.session.handles import live

from ..support import assert_agrees, bad_lookup

pytestmark = pytest.mark.skipif(not is_compiled(), reason="the fallback has no fast path")
WARM = 3


def kernels_in_python(action):
    calls = []
    for _ in range(WARM):
        action()
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return [code for code in calls if code.co_name == "kernel"]


def test_known_calls_never_reach_a_python_kernel(dev):
    x, weight = torch.ones(4, 4, device=dev), torch.ones(4, 4, device=dev, requires_grad=True)

    def action():
        torch._foreach_add_([torch.zeros(2, device=dev), x.t().half()], [1, 2.5])
        torch.cat([x, x * 2]).max(0)
        with torch.autocast(dev.type):
            F.linear(x, weight)

    assert kernels_in_python(lambda: dispatch.generic("aten::neg")(x))
    assert not kernels_in_python(action)


def test_calls_that_differ_only_slightly_get_their_own_plans(dev):
    def program(device):
        x, results = torch.arange(6).view(2, 3).to(device), []
        for _ in range(WARM + 1):
            for number in (1, 2, True, 1.0, 2.5):
                results += x * number, x.add(x, alpha=int(number)), torch.full((1,), number).to(x)
                results += (
                    torch.arange(0, 5, float(number), device=device),
                    x.float().add(1, alpha=+number),
                )
                results += torch._foreach_mul([x, x], [number, 3])
            results += x.sum(0), x.sum(1), x.t().sum(0), x[1:] + 1, x[:1] + 1, x.sum(0, True)
            z = x * 1j
            results += z.conj() + z, z + z, x.div(2, rounding_mode="floor"), x.div(2)
        return results

    assert_agrees(program, dev)


def other_value(value):
    if isinstance(value, (list, tuple)):
        return value[::-1] if isinstance(value, list) else (False, False)
    choices = {
        "highest": "high",
        "none": "ieee",
        "tf32": "ieee",
        "ieee": "tf32",
        torch.float32: torch.float64,
    }
    return not value if isinstance(value, bool) else choices[value]


@pytest.mark.parametrize("group", ["basic", "matmul", "convolution", "attention"])
def test_a_changed_setting_reaches_the_worker_before_a_known_op(dev, group, monkeypatch):
    x, session, sent = torch.ones(2, 2, device=dev), live_session(dev), []
    submit = session.submit
    monkeypatch.setattr(session, "submit", lambda c, *more: (sent.append(c), submit(c, *more)))
    for name, setting in settings.GROUPS[group].items():
        for _ in range(WARM):
            x @ x
        earlier = setting.get()
        try:
            setting.set(other_value(earlier))
            sent.clear()
            x @ x
            assert name in sent[0].changed
        finally:
            setting.set(earlier)


def live_session(dev):
    return remotedev.tensors.targets.resolve(dev).session


def test_its_tensors_are_freed_and_can_come_back_from_a_call(dev):
    x = torch.ones(1000, device=dev)
    gc.collect()
    before = torch.remote.memory_allocated(dev)
    made = [x + 1 for _ in range(10)]
    view = dev.run(lambda tensor: tensor[1:], made[-1])
    assert view.untyped_storage() is made[-1].untyped_storage()
    handle = made[-1].data_ptr()
    del made, view
    assert torch.remote.memory_allocated(dev) == before
    assert handle not in live


def test_it_counts_writes_and_keeps_late_errors(dev):
    x = torch.ones(2, device=dev)
    for number in range(WARM + 2):
        torch._foreach_add_([x], 1)
        assert x._version == number + 1
        failed = bad_lookup(dev) + 1
        with pytest.raises(IndexError):
            failed.cpu()


def test_a_closed_workers_tensors_never_reach_its_successor():
    with remotedev.spawn("brief", threads=1):
        dev = RemoteDevice("brief")
        old = [torch.ones(1, device=dev) + 1 for _ in range(WARM + 1)][-1]
    with pytest.raises(WorkerLost):
        old + 1
    with remotedev.spawn("brief", threads=1):
        assert [(torch.ones(1, device=dev) + 1).item() for _ in range(WARM + 1)][-1] == 2
        with pytest.raises(WorkerLost):
            old + 1


def test_known_choices_never_reach_python(dev):
    q, k, v = torch.ones(3, 1, 2, 4, 8, device=dev)
    norm = torch.nn.BatchNorm2d(2).to(dev)

    def action():
        out = norm(F.dropout(F.scaled_dot_product_attention(q, k, v), 0.0)).softmax(-1)
        with torch.autocast(dev.type):
            torch.cat([out, out.bfloat16()])

    assert not kernels_in_python(action)


def test_a_choice_follows_its_arguments_gradients_and_switches(dev):
    def program(device):
        torch.manual_seed(0)
        q, k, v = (torch.randn(1, 2, 4, 8).to(device) for _ in range(3))
        tracked, bias = q.clone().requires_grad_(), torch.randn(4, 4).to(device)
        attend, results = F.scaled_dot_product_attention, []
        for _ in range(WARM + 1):
            results += attend(q, q, q), attend(q, k, v), attend(k, v, q), attend(q, k, v, bias)
            results += attend(q, k, v, scale=2.0), attend(q, k, v, scale=3.0)
            results += attend(q, k, v, bias > 0), attend(q, k, v, is_causal=True)
            results += (
                "Flash" in attend(tracked, k, v).grad_fn.name(),
                F.dropout(q, 1.0),
                F.dropout(q, 0.0),
            )
            with sdpa_kernel(SDPBackend.MATH):
                results.append("Flash" in attend(tracked, k, v).grad_fn.name())
            with torch.no_grad():
                results.append(attend(tracked, k, v).requires_grad)
            with forward_ad.dual_level():
                results += forward_ad.unpack_dual(forward_ad.make_dual(q, k).softmax(-1))
            results += q.softmax(-1), torch.func.vmap(lambda row: row.softmax(0))(q)
            with torch.autocast(torch.device(device).type):
                results += torch.cat([q.bfloat16(), k]), torch.cat([q.bfloat16(), k.bfloat16()])
        return results

    assert_agrees(program, dev)


def test_a_cpp_exception_in_the_core_is_raised_and_aborts_nothing(dev):
    with pytest.raises(RuntimeError, match="no_such_op"):
        compiled().register_redirect_fast_path("no_such_op", for_autograd=False)
    assert torch.ones(1, device=dev).item() == 1


def test_masked_attention_and_dropout_never_reach_python(dev):
    x, mask = torch.ones(1, 2, 4, 8, device=dev), torch.ones(4, 4, device=dev).bool()
    assert not kernels_in_python(lambda: F.dropout(F.scaled_dot_product_attention(x, x, x, mask)))


def test_a_repeated_choice_tells_its_arguments_apart(dev):
    def program(device):
        a, b, c = torch.randn(3, 1, 2, 4, 8).to(device).requires_grad_()
        results = []
        for parts in [(a, a, a)] * WARM + [(a, b, c), (a, b, b), (c, c, a)] * WARM:
            mask = (torch.rand(4, 4) < 0.5).fill_diagonal_(True).to(device)
            for scale in None, 0.5:
                results.append(F.scaled_dot_product_attention(*parts, mask, scale=scale))
            results += torch.autograd.grad(results[-1].square().sum(), parts[0])
        return results

    assert_agrees(program, dev)


def test_shapes_that_grow_with_each_token(dev):
    def program(device):
        keys, results = torch.randn(2, 3, 1, 8).to(device), []
        for step in range(8):
            new = torch.randn(2, 1, 3, 8).to(device).transpose(1, 2)
            keys = torch.cat([keys, new], -2)
            mask = torch.randn(2, 1, 1, step + 2).to(device)
            results += keys, F.scaled_dot_product_attention(new, keys, keys, mask)
            last = keys.contiguous(memory_format=torch.channels_last)
            pairs = (last, last), (last, keys), (keys, last), (keys, keys.double())
            results += [torch.tensor(torch.cat(pair, step % 4).stride()) for pair in pairs]
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(new, keys, keys, mask[..., 1:]).cpu()
        with pytest.raises(RuntimeError):
            torch.cat([keys, new], 1).cpu()
        return results

    assert_agrees(program, dev)
