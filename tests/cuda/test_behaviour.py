"""What only a CUDA worker can get wrong."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from remotedev import RemoteDevice, RemoteModule, WorkerLost, cli
from remotedev.protocol import trials

from ..support import ROOT, assert_same, counting, run_script
from .conftest import null_worker
from .observing import count, metadata, recording, there, work


def warm(action, device):
    action()
    with recording(device) as lines:
        results = action()
    return metadata(results), work(lines), count(lines, ("sync", "copy down"))


def autocast(device, dtype=torch.float16):
    return torch.autocast(torch.device(device).type, dtype)


def loss_under_autocast(device):
    logits, labels = torch.zeros(8, 5, device=device).half(), torch.zeros(8).long().to(device)
    with autocast(device):
        return F.cross_entropy(logits, labels, weight=torch.ones(5, device=device))


def weights_are_cast_once(device):
    layer, x = nn.Linear(8, 8, device=device), torch.ones(4, 8, device=device).half()
    with torch.no_grad(), autocast(device):
        return [layer(x) for _ in range(10)]


def weights_under_inference_mode(device):
    layer, x = nn.Linear(8, 8, device=device), torch.ones(4, 8, device=device).half()
    with torch.inference_mode(), autocast(device):
        return [layer(x) for _ in range(3)]


def view_after_batch_norm(device):
    x = torch.ones(4, 10, 6, device=device).transpose(1, 2)
    return nn.BatchNorm1d(6, device=device)(x).view(4, 60)


def assigning_numbers(device):
    x = torch.ones(10, 10, device=device)
    x[x > 0], x[:, 2], x[1, 1] = 0, 1.5, 2
    return x, torch.scalar_tensor(1, device=device) + 1, torch.where(x > 1, x, 0.0)


def half_precision_fft(device):
    x = torch.ones(4, 16, device=device, dtype=torch.half, requires_grad=True)
    y = torch.fft.irfft(torch.fft.rfft(x))
    return y, torch.fft.fft2(x), torch.autograd.grad(y, x, y)


def masked_attention(device):
    results = []
    for dtype, length in (torch.float16, 37), (torch.float32, 64):
        q = torch.ones(2, 4, length, 20, device=device, dtype=dtype, requires_grad=True)
        for mask in (None, q[0, 0, :, :1].expand(-1, length).detach() > 0):
            for allowed in SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION:
                with sdpa_kernel([allowed, SDPBackend.MATH]):
                    out = F.scaled_dot_product_attention(q, q, q, mask, dropout_p=0.1)
                results += out, torch.autograd.grad(out, q, out)
    return results


def group_norm_in_channels_last(device):
    x = torch.ones(2, 8, 8, 4, device=device).permute(0, 3, 1, 2).requires_grad_()
    y = (norm := nn.GroupNorm(2, 4, device=device))(x)
    return y, torch.autograd.grad(y, [x, *norm.parameters()], x)


def uploads(device):
    images = torch.zeros(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    big = torch.zeros(3000, 1000, dtype=torch.uint8)
    return images.to(device), big.t().to(device), big.to(device, torch.float32)


PROGRAMS = [
    loss_under_autocast,
    weights_are_cast_once,
    weights_under_inference_mode,
    view_after_batch_norm,
    assigning_numbers,
    half_precision_fft,
    masked_attention,
    group_norm_in_channels_last,
    uploads,
]


def natively(name):
    return warm(lambda: globals()[name]("cuda:0"), "cuda:0")


@pytest.mark.parametrize("program", PROGRAMS)
def test_as_natively_and_with_no_sync(gpu, program):
    results, kernels, _ = there(gpu, "test_behaviour:natively", program.__name__)
    assert warm(lambda: program(gpu), gpu) == (results, kernels, 0)


def test_the_first_draw_follows_the_seed():
    with null_worker("fresh"):
        torch.manual_seed(5)
        gpu = RemoteDevice("fresh/cuda:1")
        torch.randn(4, device=gpu)
        first = torch.remote.get_rng_state(gpu)
        torch.manual_seed(5)
        assert not torch.equal(torch.remote.get_rng_state(gpu), first)
        torch.randn(4, device=gpu)
        assert torch.equal(torch.remote.get_rng_state(gpu), first)


def test_a_generator_has_cudas_state(gpu):
    generator = torch.Generator(gpu).manual_seed(3)
    torch.randn(4, device=gpu, generator=generator)
    twin = torch.Generator(gpu).set_state(generator.get_state())
    assert (twin.initial_seed(), twin.get_offset()) == (3, 4)


def test_compiled_attention_keeps_its_seeds_on_the_host(gpu):
    attend = torch.compile(
        lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.1), backend="remote"
    )
    q = torch.ones(2, 2, 16, 8, device=gpu, requires_grad=True)
    attend(q).sum().backward()
    with recording(gpu) as lines:
        attend(q).sum().backward()
    assert count(lines, ("copy up", "copy down")) == 0 < count(lines, "kernel")


def test_new_lengths_do_not_wait(gpu):
    layer = nn.TransformerEncoderLayer(32, 4, batch_first=True, device=gpu)
    norm = nn.RMSNorm(32, device=gpu)

    def step(length):
        norm(layer(torch.ones(2, length, 32, device=gpu))).sum().backward()

    step(20)
    step(21)
    with counting(gpu) as grown:
        for length in range(22, 30):
            step(length)
    assert grown["round_trips"] == 0


def test_uploaded_values_arrive(gpu):
    for source in (
        torch.randn(5),
        torch.randn(700, 1000).t(),
        torch.randn(2, 3, 4).permute(2, 0, 1),
    ):
        assert_same(source.to(gpu), source)
    assert_same(torch.arange(9).byte().to(gpu, torch.float32), torch.arange(9.0))


def test_uploads_are_read_straight_into_pinned_memory(gpu):
    def count_copies():
        staging = sys.modules["_remotedev_worker.worker.transfer.uploads"].staging
        staging.copies, copy = [], staging.copy
        staging.copy = lambda *args: (staging.copies.append(1), copy(*args))

    def stop():
        staging = sys.modules["_remotedev_worker.worker.transfer.uploads"].staging
        del staging.copy
        return len(staging.copies)

    sources = [torch.randn(100_000 + 999 * n) for n in range(30)]
    sources[0].to(gpu)
    gpu.run(count_copies)
    for source in sources[:10]:
        assert_same(source.to(gpu), source)
    assert gpu.run(stop) == 0
    assert_same([source.to(gpu) for source in sources], sources)


def test_events_and_the_profiler_time_the_gpu(gpu):
    x = torch.ones(4, device=gpu).neg()
    start, end = (torch.Event(gpu, enable_timing=True) for _ in range(2))
    there(gpu, "null:set_kernel_seconds", 0.5)
    with torch.remote.device(gpu), torch.profiler.profile() as run:
        start.record()
        x.neg()
        end.record()
        assert not end.query()
    there(gpu, "null:set_kernel_seconds", 0.0)
    assert start.elapsed_time(end) >= 500
    assert end.query()
    assert {e.key: e.device_time_total for e in run.key_averages()}["aten::neg"] >= 500_000


def test_the_device_module_gives_the_gpus_answers(gpu):
    module, x = torch.remote, torch.ones(1000, device=gpu)
    properties = module.get_device_properties(gpu)
    assert (properties.name, properties.total_memory) == ("Null A100", 40 << 30)
    assert module.get_device_capability(gpu) == (properties.major, properties.minor) == (8, 0)
    assert module.memory_stats(gpu)["allocated_bytes.all.current"] == module.memory_allocated(gpu)
    assert torch.accelerator.max_memory_allocated(gpu) >= x.nbytes
    assert "PyTorch CUDA memory summary" in module.memory_summary(gpu)
    assert module.can_device_access_peer(gpu, RemoteDevice("null/cuda:1"))
    with module.device(gpu):
        assert module.memory_snapshot()[0]["total_size"] > 0
    assert torch.bfloat16 in torch.accelerator.get_device_capability(gpu)["supported_dtypes"]


def test_pinned_memory_is_bounded_behind_a_busy_gpu():
    with null_worker("busy"):
        gpu = RemoteDevice("busy/cuda:0")
        batch, x = torch.ones(2**23), torch.empty(2**23, device=gpu)
        there(gpu, "null:set_kernel_seconds", 4.0)
        x.neg_()
        for _ in range(20):
            x.copy_(batch)
        pinned = gpu.run(lambda: torch.cuda.host_memory_stats()["allocated_bytes.peak"])
    assert 32 << 20 < pinned < 320 << 20


def test_packing_recurrent_weights_again_does_not_wait(gpu):
    layer = nn.LSTM(4, 8, 2, bidirectional=True).to(gpu)
    with counting(gpu) as grown:
        layer.flatten_parameters()
    assert grown["ops"] == 0


def test_a_remote_modules_recurrent_weights_stay_packed(gpu):
    module, x = RemoteModule(nn.LSTM(4, 8).to(gpu), gpu), torch.ones(3, 2, 4, device=gpu)
    module(x)
    with recording(gpu) as lines:
        module(x)
    assert count(lines, "copy device") == 0


def test_running_out_of_memory_costs_no_weights():
    with null_worker("small", NULLCUDA_MEMORY_MB="256"):
        gpu = RemoteDevice("small/cuda:0")
        local = nn.Linear(64, 64)
        model = nn.Linear(64, 64).to(gpu)
        model.load_state_dict(local.state_dict())
        optimizer = torch.optim.AdamW(model.parameters())

        def step(batch):
            optimizer.zero_grad()
            model(torch.ones(1, 64, device=gpu).expand(batch, 64)).sum().backward()
            optimizer.step()
            gpu.synchronize()

        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            step(2**22)
        assert_same(model.state_dict(), local.state_dict())
        step(4)
        assert [state["step"] for state in optimizer.state.values()] == [1, 1]


@pytest.mark.parametrize("next_use", ["op", "read", "synchronize"])
def test_a_device_side_assert_loses_the_worker(next_use):
    with null_worker("doomed"):
        gpu = RemoteDevice("doomed/cuda:0")
        x = torch.ones(2, device=gpu)
        there(gpu, "null:trigger_device_side_assert")
        uses = {"op": lambda: (x + 1).cpu(), "read": x.cpu, "synchronize": gpu.synchronize}
        with pytest.raises(WorkerLost, match=r"ruined its device context.*device-side assert"):
            uses[next_use]()


def test_two_gpus_in_one_worker(gpu):
    second, values = RemoteDevice("null/cuda:1"), torch.randn(1000)
    x = values.to(gpu).requires_grad_()
    with counting(gpu) as grown, recording(gpu) as lines:
        y = x.to(second)
        torch.autograd.backward(y, y.detach())
    assert count(lines, ("copy up", "copy down", "sync")) == 0
    assert grown["bytes_sent"] < values.nbytes + 3000
    assert_same([y, x.grad], [values, values])
    made = y + 1, torch.ones(1, device=second), nn.BatchNorm1d(2, device=second)(y.view(-1, 2))
    assert second.run(lambda *all: {str(t.device) for t in all}, *made) == {"cuda:1"}
    with pytest.raises(RuntimeError, match="same device"):
        x + y


def test_the_doctor_does_not_vouch_for_a_gpu_that_computes_nothing(capsys):
    launcher = [sys.executable, "-m", "tests.cuda.null"]
    assert cli.main(["doctor", "--verify", "--python", sys.executable, "--", *launcher]) == 1
    assert "cuda:0 computed a wrong result" in capsys.readouterr().err


def trial_work(name, device):
    with recording(device) as lines:
        trials.run(name, device, "cuda")
    return {line for line in lines if line.startswith(("kernel", "library"))}


def test_the_doctors_trials_run_the_same_kernels_both_ways(gpu):
    for name in trials.TRIALS:
        assert trial_work(name, gpu) == there(gpu, "test_behaviour:trial_work", name, "cuda:0")


def test_a_replay_is_one_launch_of_a_real_graph(gpu):
    model, x = torch.nn.Linear(8, 8).to(gpu), torch.ones(4, 8, device=gpu)
    optimizer, graph = torch.optim.SGD(model.parameters(), 0.1), torch.remote.Graph()

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step()
    with torch.remote.device(gpu), torch.remote.graph(graph):
        step()
    with recording(gpu) as lines:
        graph.replay()
    assert (count(lines, "graph"), count(lines, "kernel"), count(lines, "library")) == (1, 0, 0)


def test_cudas_tools_reach_the_workers_gpu():
    code = """
        import pickle, torch, remotedev
        from tests.cuda.conftest import null_worker
        null_worker("null")
        remotedev.as_cuda("null/cuda:0")
        torch.cuda.memory._record_memory_history(stacks="python")
        x, gpu = torch.ones(1 << 20, device="cuda"), remotedev.RemoteDevice("cuda:0")
        (trace, *_) = torch.cuda.memory._snapshot()["device_traces"]
        assert x.nbytes in [event["size"] for event in trace if event["action"] == "alloc"]
        assert torch.cuda.nccl.version() == gpu.run(lambda: torch.cuda.nccl.version()) > (2,)
        with torch.backends.cudnn.flags(enabled=True, benchmark_limit=3):
            assert gpu.run(lambda: torch.backends.cudnn.benchmark_limit) == 3
        assert gpu.run(lambda: torch.backends.cudnn.benchmark_limit) == 10
        q = torch.ones(1, 2, 8, 16, device="cuda", dtype=torch.half)
        call = torch.backends.cuda.SDPAParams(q, q, q, None, 0.0, False, False)
        assert torch.backends.cuda.can_use_flash_attention(call)
        del x, q, call
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
    """
    run_script(code, cwd=ROOT)
