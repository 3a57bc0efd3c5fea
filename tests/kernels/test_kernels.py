"""The worker's own kernels, autocast, and the settings that change results."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ..support import assert_agrees, assert_same, counting, run_script


def gradients(outputs, leaves, **options):
    return torch.autograd.grad(sum(out.square().sum() for out in outputs), leaves, **options)


@pytest.mark.parametrize(
    "form", ["plain", "causal", "boolean", "additive", "grouped", "dropout", "3d"]
)
def test_attention(dev, form):
    def program(device):
        q, k, v = leaves = [torch.randn(2, 4, 5, 8).to(device).requires_grad_() for _ in range(3)]
        masks = {"boolean": torch.rand(5, 5) < 0.8, "additive": torch.randn(2, 1, 5, 5)}
        k, v = (k[:, :2], v[:, :2]) if form == "grouped" else (k, v)
        q, k, v = (q[0], k[0], v[0]) if form == "3d" else (q, k, v)
        torch.manual_seed(1)
        out = F.scaled_dot_product_attention(
            q,
            k,
            v,
            masks[form].to(device) if form in masks else None,
            0.5 * (form == "dropout"),
            form == "causal",
            enable_gqa=form == "grouped",
        )
        return out, out.stride(), gradients([out], leaves)

    assert_agrees(program, dev, rtol=0, atol=0)


def test_attention_memory_is_linear_in_training(dev):
    def held(length):
        q = torch.randn(1, 2, length, 8, device=dev, requires_grad=True)
        before = torch.remote.memory_allocated(dev)
        out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return torch.remote.memory_allocated(dev) - before, out

    assert held(2048)[0] == 4 * held(512)[0]
    with sdpa_kernel(SDPBackend.MATH):
        assert held(2048)[0] > 10 * held(512)[0]


def test_attention_does_not_wait_for_each_new_length(dev):
    q, cache = torch.ones(1, 2, 1, 8, device=dev), torch.ones(1, 2, 60, 8, device=dev)
    with counting(dev) as grown:
        for length in range(2, 60):
            F.scaled_dot_product_attention(q, cache[:, :, :length], cache[:, :, :length])
    assert grown["round_trips"] <= 1


def recurrent(kind, device, **options):
    layer = kind(3, 5, num_layers=2, bidirectional=True, batch_first=True, **options).to(device)
    return layer, torch.randn(2, 4, 3).to(device).requires_grad_()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("form", ["plain", "packed", "checkpoint", "offload", "twice", "autocast"])
def test_recurrent_layers(dev, kind, form, monkeypatch):
    # oneDNN has no bfloat16 LSTM on some CPUs.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", form != "autocast")

    def program(device):
        layer, x = recurrent(kind, device, dropout=0.5)
        torch.manual_seed(1)
        contexts = {
            "offload": torch.autograd.graph.save_on_cpu(),
            "autocast": torch.autocast(device.type, torch.bfloat16),
        }
        with contexts.get(form, contextlib.nullcontext()):
            if form == "packed":
                out = layer(nn.utils.rnn.pack_padded_sequence(x, [4, 2], batch_first=True))[0].data
            else:
                out = (
                    checkpoint(layer, x, use_reentrant=False) if form == "checkpoint" else layer(x)
                )[0]
        first = gradients([out], [x, *layer.parameters()], create_graph=form == "twice")
        return out, first, gradients(first[:1], list(layer.parameters())) if form == "twice" else ()

    assert_agrees(program, dev)


def test_a_recurrent_layer_is_one_op_each_way(dev):
    layer, x = recurrent(nn.LSTM, dev)
    state = (torch.zeros(4, 2, 5, device=dev),) * 2
    seed = torch.ones_like(layer(x, state)[0])
    with counting(dev) as grown:
        torch.autograd.grad(layer(x, state)[0], x, seed)
    assert (grown["ops"], grown["round_trips"]) == (2, 0)


def test_an_edit_before_backward_is_an_error(dev):
    layer, x = recurrent(nn.GRU, dev)
    out = layer(x)[0]
    with torch.no_grad():
        layer.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {}])
def test_an_optimizers_op_count_does_not_grow_with_parameters(dev, options):
    def ops(count):
        parameters = [torch.ones(3, device=dev, requires_grad=True) for _ in range(count)]
        optimizer = torch.optim.AdamW(parameters, **options)
        sum(parameters).sum().backward()
        optimizer.step()
        with counting(dev) as grown:
            optimizer.step()
        return grown["ops"]

    assert ops(2) == ops(20)


@pytest.mark.remote_mode
def test_autocast_follows_the_cpu_policy_on_a_cpu_worker(dev):
    def program(device):
        layer, x = nn.Linear(4, 4).to(device), torch.randn(3, 4).to(device)
        with torch.remote.device(dev), torch.autocast(device.type):
            low = layer(layer(x))
            results = [low, low.softmax(1), F.mse_loss(low, x), torch.cat([low, x]), low.prod()]
            with torch.autocast(device.type, enabled=False):
                results.append(layer(x))
        return results, gradients(results, layer.weight)

    assert_agrees(program, dev, rtol=0, atol=0)


def test_grad_scaler(dev):
    def program(device):
        layer, history = nn.Linear(4, 2).to(device), []
        optimizer, scaler = (
            torch.optim.SGD(layer.parameters(), 0.1),
            torch.amp.GradScaler(device.type),
        )
        for factor in (1.0, float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(layer(torch.ones(4).to(device)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            history += scaler.get_scale(), layer.weight.clone()
        return history

    assert_agrees(program, dev)


@pytest.mark.slow
def test_cuda_autocast_warns_once():
    done = run_script("""
        import warnings
        warnings.simplefilter("always")
        remotedev.spawn("w")
        x = torch.ones(2, 2, device=RemoteDevice("w"))
        for _ in range(3):
            with torch.autocast("cuda"):
                assert (x @ x).dtype == torch.float32
    """)
    assert done.stderr.count("Use torch.autocast(dev.type)") == 1


@contextlib.contextmanager
def changed(setter, value, original):
    setter(value)
    try:
        yield
    finally:
        setter(original)


def test_the_default_dtype_follows(dev):
    ints = torch.arange(1, 4).to(dev)
    assert (ints / 3).cpu().dtype == torch.float32
    with changed(torch.set_default_dtype, torch.float64, torch.float32):
        assert (ints / 3).tolist() == [1 / 3, 2 / 3, 1]


def test_determinism_follows(dev):
    x, index = torch.zeros(2, device=dev), torch.zeros(1, dtype=torch.int64, device=dev)
    with changed(torch.use_deterministic_algorithms, True, False):
        x.put_(index, x[:1].clone())
        with pytest.raises(RuntimeError, match="deterministic"):
            dev.synchronize()
    assert x.put_(index, x[:1] + 1).tolist() == [1, 0]


def test_backend_switches_follow(dev):
    def seen():
        backends = torch.backends
        return (
            torch.get_float32_matmul_precision(),
            backends.cudnn.benchmark,
            backends.cudnn.allow_tf32,
        )

    before = dev.run(seen)
    with warnings.catch_warnings(), changed(torch.set_float32_matmul_precision, "high", "highest"):
        warnings.simplefilter("ignore")
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            assert dev.run(seen) == ("high", True, False)
    assert dev.run(seen) == before == seen()


def test_a_setting_that_the_program_never_changed_is_the_workers_own(dev):
    order, set_order = torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order
    usual, tuned = order(), [3, 1, 2, 0, 4]
    with changed(
        lambda value: dev.run(lambda: torch._C._set_sdp_priority_order(value)), tuned, usual
    ):
        with torch.backends.cudnn.flags(benchmark=True):
            assert dev.run(lambda: torch._C._get_sdp_priority_order()) == tuned
        with changed(set_order, usual[::-1], usual):
            assert dev.run(lambda: torch._C._get_sdp_priority_order()) == usual[::-1]
        assert dev.run(lambda: torch._C._get_sdp_priority_order()) == tuned


@pytest.mark.slow
def test_our_idea_of_torchs_defaults_is_right():
    run_script("assert remotedev.protocol.settings.changed() == {}")


def test_flushing_denormals_follows(dev):
    x = torch.tensor([1e-37]).to(dev)
    with changed(torch.set_flush_denormal, True, False):
        flushed = x / 1000
    assert flushed.item() == 0 < (x / 1000).item()


@pytest.mark.parametrize("clears", [False, True])
def test_the_autocast_cache(dev, clears):
    def program(device):
        layer, losses = nn.Linear(2, 2).to(device), []
        with torch.autocast(device.type, torch.bfloat16):
            for _ in range(2):
                losses.append(layer(torch.ones(2, device=device)))
                layer.weight.data += 1
                if clears:
                    torch.clear_autocast_cache()
        return losses

    assert_agrees(program, dev, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_backward_after_a_step_is_refused_where_torch_refuses_it(dev, options):
    def program(device):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
        loss = model(torch.ones(1, 2, device=device)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), 0.5, **options).step()
        with contextlib.suppress(RuntimeError):
            return loss.backward()
        return 1

    assert_agrees(program, dev)


def test_an_op_that_resizes_its_arguments(dev):
    def program(device):
        options = {"observer": torch.ao.quantization.MovingAveragePerChannelMinMaxObserver}
        fake_quantize = torch.ao.quantization.FusedMovingAvgObsFakeQuantize(**options).to(device)
        outputs = [fake_quantize(torch.randn(3, 2).to(device)) for _ in range(3)]
        return outputs, dict(fake_quantize.state_dict())

    assert_agrees(program, dev)


def test_an_out_tensor_whose_kernel_prefers_another_layout(dev):
    def program(device):
        out = torch.zeros(2, 3, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
        pad = torch.ops.aten.replication_pad2d
        return [
            pad(torch.randn(2, 3, 4, 4).to(device), [1] * 4, out=out).cpu().clone()
            for _ in range(5)
        ]

    assert_agrees(program, dev)


@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
def test_a_product_of_halves_can_be_float32(dev, name):
    shape = (2, 8, 8) if name.startswith("b") else (8, 8)
    halves = [torch.randn(shape).half() for _ in range(3 if "add" in name else 2)]
    product = getattr(torch, name)
    ours = product(*(x.to(dev) for x in halves), out_dtype=torch.float32)
    assert_same(ours, product(*(x.float() for x in halves)))


def test_a_histogram_of_integers_as_on_a_gpu(dev):
    counts = torch.histc(torch.tensor([0, 1, 1, 3], dtype=torch.int32).to(dev), 4, 0, 3)
    assert_same(counts, torch.tensor([1, 2, 0, 1], dtype=torch.int32))


def test_a_common_mistake_raises_at_its_own_line(dev):
    with pytest.raises(NotImplementedError, match="not implemented for 'Long'"):
        F.interpolate(torch.ones(1, 1, 2, 2, dtype=torch.long, device=dev), scale_factor=2)
    with pytest.raises(RuntimeError, match="more than one element"):
        F.hardswish(torch.ones(1, 3, device=dev).expand(3, 3), inplace=True)
    assert torch.ones(1, device=dev).expand(3).fill_(2).tolist() == [2, 2, 2]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_fused_optimizer_takes_a_rate_of_one_element_on_the_cpu(dev, kind):
    def program(device):
        weight = torch.ones(3, device=device, requires_grad=True)
        weight.sum().backward()
        kind([weight], lr=torch.tensor([0.5]), fused=True).step()
        return weight

    assert_agrees(program, dev)
