"""`torch.remote`, `torch.accelerator`, and the parts of torch that need a whole device."""

import importlib
import inspect
import pkgutil
import sys
import time

import pytest
import torch
from torch import nn

from remotedev.protocol.internals import torch_version

from ..support import assert_agrees, counting, eventually


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", sorted(set(torch.cuda.__all__)))
def test_each_name_of_torch_cuda_is_provided_or_refused_with_a_reason(dev, name):
    theirs = getattr(torch.cuda, name)
    if not hasattr(torch.remote, name):
        with pytest.raises(AttributeError, match=r"has no \w+: \w|needs torch"):
            getattr(torch.remote, name)
    elif inspect.isfunction(theirs):  # Each way to call CUDA's function must suit ours.
        ours, parameters = inspect.signature(getattr(torch.remote, name)), signature_of(theirs)
        assert ours.bind(*parameters) is not None
        assert ours.bind(**dict.fromkeys(parameters)) is not None
    else:
        ours = getattr(torch.remote, name)
        assert (type(ours) is type(theirs)) or (inspect.isclass(ours) and inspect.isclass(theirs))


TWINS = dict.fromkeys(["current_device_idx", "current_device_index"], "current_device")


def accelerator_functions():
    inner = [m.name for m in pkgutil.iter_modules(torch.accelerator.__path__) if m.name[0] != "_"]
    for module in ["torch.accelerator", *(f"torch.accelerator.{name}" for name in inner)]:
        yield from ((module, name) for name in importlib.import_module(module).__all__)


@pytest.mark.parametrize(("module", "name"), list(accelerator_functions()))
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_function_of_torch_accelerator_works(dev, module, name):
    function = getattr(importlib.import_module(module), name)
    if name == "Graph":
        with pytest.raises(RuntimeError, match="Graph is not supported"):
            function()
    elif not inspect.ismodule(function):
        takes_index = name in ("set_device_idx", "set_device_index", "device_index")
        given = [torch.Stream(dev)] if name == "set_stream" else [dev.index] * takes_index
        with torch.remote.stream(torch.remote.default_stream(dev)):
            answer, twin = function(*given), getattr(torch.remote, TWINS.get(name, name), None)
            if name.startswith(("set_", "reset_", "empty_", "synchronize")):
                assert answer is None
                assert torch.remote.current_device() == dev.index
            elif name == "current_accelerator":
                assert answer.type == dev.type
            elif name == "get_device_capability":
                assert torch.bfloat16 in answer["supported_dtypes"]
            elif name == "get_memory_info":
                assert answer[1] == torch.remote.mem_get_info()[1]
            elif name == "device_index":
                with torch.remote.device(0), answer:
                    assert torch.remote.current_device() == dev.index
            elif name.startswith("max_"):  # The worker's process may grow meanwhile.
                assert 0 < answer <= twin()
            elif name == "memory_stats":
                assert answer["allocated_bytes.all.current"] == torch.remote.memory_allocated()
            else:
                assert answer == twin()


def test_memory(dev):
    before = torch.accelerator.memory_stats(dev)["allocated_bytes.all.current"]
    x = torch.ones(1024, device=dev)
    assert torch.accelerator.memory_allocated(dev) == before + x.nbytes
    assert torch.remote.get_device_properties(dev).total_memory == torch.remote.mem_get_info(dev)[1]
    assert f"{before + x.nbytes:,}" in torch.remote.memory_summary(dev)


@pytest.fixture
def held_up(dev, tmp_path):
    """An op that keeps the worker busy until a file exists, and then for 0.2 s."""

    def define(path):
        def body(x):
            while not path.exists():
                time.sleep(0.01)
            time.sleep(0.2)
            return x + 1

        op = torch.library.custom_op(
            "held::up", body, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        op.register_fake(torch.empty_like)
        torch.held_up = op

    define(tmp_path / "go")
    dev.run(lambda: define(tmp_path / "go"))
    (tmp_path / "go").touch()
    torch.held_up(torch.ones(1, device=dev)).item()
    (tmp_path / "go").unlink()
    yield lambda: torch.held_up(torch.ones(1, device=dev)), (tmp_path / "go").touch
    (tmp_path / "go").touch()


@pytest.mark.parametrize("generic", [False, True])
def test_events_follow_and_time_the_workers_work(dev, held_up, generic):
    work, release = held_up
    with torch.remote.device(dev), counting(dev) as grown:
        start, end = (
            torch.Event(dev, enable_timing=True) if generic else torch.remote.Event(True)
            for _ in "ab"
        )
        start.record()
        work()
        end.record()
        eventually(start.query)
        assert not end.query()
        assert not torch.remote.current_stream().query()
    assert grown["round_trips"] == 0
    release()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) >= 200
    eventually(torch.remote.current_stream(dev).query)


def test_streams_share_one_queue(dev):
    side, x = torch.remote.Stream(dev), torch.ones(2, device=dev, requires_grad=True)
    side.wait_stream(torch.remote.current_stream(dev))
    with torch.remote.stream(side):
        assert torch.remote.current_stream() == side != torch.remote.default_stream()
        y = x * 2
    y.record_stream(side)
    torch.remote.current_stream(dev).wait_event(side.record_event())
    y.sum().backward()
    assert torch.remote.current_stream(dev) == torch.remote.default_stream(dev)
    assert x.grad.tolist() == [2, 2]


def test_the_profiler_gives_the_workers_time_and_counts_each_op_once(dev, held_up, capfd):
    work, release = held_up
    release()

    def counts(device):
        layer = nn.Linear(3, 17).to(device)
        with torch.profiler.profile() as run:
            layer(torch.ones(20_000, 3).to(device)).tanh().cpu().clone()
            with torch.profiler.record_function("work"):
                work()
        return {event.key: event for event in run.key_averages()}

    ours, local = counts(dev), counts("cpu")
    for name in ("aten::addmm", "aten::tanh", "aten::linear", "aten::clone"):
        assert ours[name].count == local[name].count
    assert "aten::sum" not in ours
    assert ours["work"].device_time_total >= 200_000
    assert ours["aten::t"].device_time_total == 0 < ours["aten::addmm"].device_time_total
    assert "frame #" not in capfd.readouterr().err


@pytest.mark.skipif(torch_version() >= (2, 16), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_tracing(dev):
    def program(device):
        layers = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Softmax(1), nn.GRU(3, 2)
        model, x = nn.Sequential(*layers).eval().to(device), torch.randn(2, 2, 5).to(device)
        with torch.no_grad():
            traced = torch.jit.trace(model, x)
            frozen = torch.jit.freeze(traced)
            return [[each(x + n) for each in (traced, frozen)] for n in range(3)]

    assert_agrees(program, dev)


@pytest.mark.filterwarnings("ignore")
def test_flex_attention(dev):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def program(device):
        q = torch.randn(1, 2, 8, 16).to(device).requires_grad_()
        if device.type == "cpu":  # Torch's own has no backward there.
            out = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        else:
            mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device)
            out = flex_attention(q, q, q, block_mask=mask)
        return out, torch.autograd.grad(out.square().sum(), q)

    assert_agrees(program, dev, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_distributed_checkpoint(dev, tmp_path):
    import torch.distributed.checkpoint as dcp

    def program(device):
        saved, loaded = (nn.Linear(2, 2).to(device).state_dict() for _ in range(2))
        dcp.save(saved, checkpoint_id=tmp_path / device.type, no_dist=True)
        dcp.load(loaded, checkpoint_id=tmp_path / device.type, no_dist=True)
        return loaded

    assert_agrees(program, dev)


def test_a_generator_in_compiled_code(dev):
    def program(device):
        generator = torch.Generator(device).manual_seed(7)
        backend = "aot_eager" if device.type == "cpu" else "remote"
        noisy = torch.compile(
            lambda x: x + torch.rand(3, device=x.device, generator=generator), backend=backend
        )
        return [noisy(torch.ones(3, device=device)) for _ in range(2)]

    assert_agrees(program, dev)


def test_the_worker_imports_the_library_of_an_op(dev, tmp_path, monkeypatch):
    (tmp_path / "unrelated_name.py").write_text(
        "import os, torch\n"
        "library = torch.library.Library('whose', 'DEF')\n"
        "library.define('pid(Tensor x) -> Tensor')\n"
        "library.impl('pid', lambda x: torch.full_like(x, os.getpid()), 'CPU')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("unrelated_name")
    pid = dev.run(
        lambda folder: (sys.path.append(folder), __import__("os").getpid()), str(tmp_path)
    )[1]
    assert torch.ops.whose.pid(torch.ones(1, device=dev).long()).item() == pid


def test_an_event_can_be_subclassed(dev):
    class Lap(torch.remote.Event):
        title = "lap"

    start, end = Lap(enable_timing=True), torch.remote.Event(enable_timing=True)
    with torch.remote.device(dev):
        start.record()
        end.record()
    assert (start.title, isinstance(start, Lap), isinstance(end, Lap)) == ("lap", True, False)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


def test_emptying_the_cache_does_not_wait(dev):
    with torch.remote.device(dev), counting(dev) as counts:
        torch.remote.empty_cache()
    assert counts["round_trips"] == 0
