"""`torch.compile` with the "remote" backend."""

import pytest
import torch
import torch.nn.functional as F

from remotedev import RemoteModule
from remotedev.compiler import halves

from .. import models
from ..support import assert_agrees, assert_same, counting, run_script, tied_net, train


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, device, **options):
    return (
        function if device.type == "cpu" else torch.compile(function, backend="remote", **options)
    )


def test_trains_to_the_local_losses_and_weights(linked):
    model = tied_net().to(linked)
    assert_same(train(model, linked, forward=compiled(model, linked)), train(tied_net(), "cpu"))


@pytest.mark.parametrize(
    "options", [{"backend": "remote", "options": {"compiler": "inductor"}}, {}]
)
@pytest.mark.slow
@pytest.mark.sliced
def test_the_worker_compiles_with_inductor(dev, options):
    model = tied_net().to(dev)
    result = train(model, dev, forward=torch.compile(model, **options))
    local = tied_net()  # Compiled too, since Inductor's dropout draws numbers of its own.
    assert_same(result, train(local, "cpu", forward=torch.compile(local)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("make", [models.conv_net, models.transformer])
def test_a_graph_is_one_command_each_way(dev, make):
    def program(device):
        net, x, _ = make()
        if x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        forward, x = compiled(net.to(device).eval(), device, fullgraph=True), x.to(device)
        forward(x).sum().backward()
        seed = torch.ones(6, 4, device=device)
        with counting(dev) as grown:
            gradients = torch.autograd.grad(out := forward(x), list(net.parameters()), seed)
        assert device != dev or (grown["ops"], grown["round_trips"]) == (2, 0)
        assert grown["bytes_sent"] < 10_000
        return out, gradients

    assert_agrees(program, dev, rtol=1e-4, atol=1e-4)


FUNCTIONS = {
    "views of inputs": lambda x: (x.t()[1:], x[0]),
    "views of results": lambda x: ((y := x + 1)[1:], y.t(), y[:, ::2]),
    "mutation": lambda x: x.add_(1) * 2,
    "graph break": lambda x: x * 2 if x.sum().item() > 0 else x * 3,
    "data-dependent shape": lambda x: x[x > 0] + 1,
    "constants and factories": lambda x: (
        x * torch.tensor([2.0], device=x.device) + torch.arange(4, device=x.device)
    ),
    "cpu work": lambda x: x.cpu().sin().to(x.device) + 1,
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_agrees_as_shapes_change(dev, name):
    def program(device):
        function, results = compiled(FUNCTIONS[name], device), []
        for rows in (3, 5, 6):
            x = torch.randn(rows + 1, 4).to(device)[1:]
            out = function(x)
            (out[0] if isinstance(out, tuple) else out).mul_(2)
            results += x, out
        return results

    assert_agrees(program, dev)


def test_autocast_inside_a_graph(dev):
    def function(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return x @ x

    assert_agrees(lambda device: compiled(function, device)(torch.randn(3, 3).to(device)), dev)


def test_a_bad_option_is_named(dev):
    with pytest.raises(Exception, match="takes one option"):
        compiled(torch.sin, dev, options={"compiler": "gcc"})(torch.ones(1, device=dev))


def test_a_remote_module_inside_compiled_code(dev):
    model = RemoteModule(tied_net(), dev)
    forward = compiled(lambda x: model(x * 1) * 1, dev)
    assert_same(train(model, dev, forward=forward), train(tied_net(), "cpu"))


def worker_compiles(dev):
    return dev.run(
        lambda: __import__("torch._dynamo")._dynamo.utils.counters["stats"]["unique_graphs"]
    )


@pytest.mark.slow
def test_dynamic_shapes_compile_once_on_the_worker(dev):
    weight = torch.randn(4, 7).to(dev).requires_grad_()
    function, before = (
        torch.compile(lambda x: (x @ weight).sin().flatten(), dynamic=True),
        worker_compiles(dev),
    )
    for rows in (3, 5, 6, 11):
        x = torch.randn(rows, 4).to(dev)
        results = function(x), (x @ weight).sin().flatten()
        assert_same(*[(out, torch.autograd.grad(out.sum(), weight)) for out in results])
    assert worker_compiles(dev) - before == 1


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"mode": "max-autotune-no-cudagraphs"}, "max_autotune"),
        ({"backend": "remote", "mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"options": {"shape_padding": True}}, "shape_padding"),
        ({"backend": "remote", "options": {"compiler": "inductor", "debug": True}}, "debug"),
    ],
)
def test_modes_and_options_reach_the_workers_compiler(dev, options, setting):
    def listen():
        def note(inductor, graph, inputs):
            torch.heard, kind.__call__ = inductor.config, original
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        kind = torch._TorchCompileInductorWrapper
        original, kind.__call__ = kind.__call__, note

    dev.run(listen)
    with torch._inductor.config.patch(coordinate_descent_tuning=True):
        assert torch.compile(lambda x: x + 1, **options)(torch.ones(1, device=dev)).item() == 2
    heard = dev.run(lambda: torch.heard)
    assert heard[setting] is heard["coordinate_descent_tuning"] is True


@pytest.mark.slow
def test_the_first_compile_of_a_process():
    run_script("""
        remotedev.spawn("w")
        x = torch.ones(1).to(RemoteDevice("w"))
        assert torch.compile(torch.neg, backend="remote")(x) == -1
    """)


def test_compiling_under_autocast(dev):
    """`cat` has an autocast rule only for the CPU, and `sum` only for CUDA."""
    x = torch.ones(4, 8, device=dev, requires_grad=True)
    compiled = torch.compile(lambda x: (torch.cat([x, x]) @ x.T).sum(), backend="remote")
    with torch.autocast(dev.type, torch.bfloat16):
        loss = compiled(x)
    loss.backward()
    dtype = torch.float32 if dev.type == "cuda" else torch.bfloat16
    assert (loss.dtype, loss.item(), x.grad.unique().item()) == (dtype, 256, 16)


@pytest.mark.slow
def test_inductor_writes_buffers_caches_and_optimizers_state_in_place(dev):
    def program(device):
        wrap = (lambda function: function) if device.type == "cpu" else torch.compile
        net = torch.nn.Sequential(torch.nn.Linear(4, 4, False), torch.nn.BatchNorm1d(4)).to(device)
        optimizer, cache = torch.optim.AdamW(net.parameters()), torch.zeros(6, 4).to(device)
        loss, step = wrap(lambda x: net(x).sin().sum()), wrap(lambda: optimizer.step())
        write = wrap(lambda part, x: part.add_(x).sum())
        for start in range(3):
            loss(x := torch.randn(3, 4).to(device)).backward()
            step()
            write(cache[start : start + 3], x)
        return net.state_dict(), cache, cache._version

    assert_agrees(program, dev, rtol=1e-4, atol=1e-4)


def test_a_graph_that_runs_op_by_op_says_why_once(dev, monkeypatch):
    monkeypatch.setattr(halves, "_reasons_given", set())
    x = torch.ones(2, device=dev)
    with pytest.warns(UserWarning, match="op by op.*more than one device") as caught:
        results = compiled(lambda x: x.cpu() + 1, dev)(x), compiled(lambda x: x.cpu() * 2, dev)(x)
    assert (len(caught), [each.tolist() for each in results]) == (1, [[2, 2]] * 2)
