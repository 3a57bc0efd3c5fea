"""Triton and Inductor compile for a null GPU with their own ptxas, and their launches are seen."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention.flex_attention import flex_attention

from remotedev import RemoteDevice

from .observing import count, metadata, recording, there, work


def doubling(device):
    x = torch.empty(200, device=device)
    with recording(device) as lines:
        out = there(device, "triton_kernels:double", x)
    assert out.device == x.device
    return metadata(out), work(lines)


@pytest.mark.parametrize("index", [0, 1])
def test_a_triton_kernel_runs_inside_dev_run(gpu, index):
    """Triton refuses a pointer of any GPU but the current one."""
    results, launches = doubling(RemoteDevice(f"null/cuda:{index}"))
    assert (results, launches) == there(gpu, "test_compiling:doubling", "cuda:0")
    assert launches == {"kernel double_kernel 4x1x1": 1}


def compiled_step(device):
    weight = torch.empty(32, 32, device=device, requires_grad=True)
    x = torch.empty(8, 32, device=device)
    compiled = torch.compile(lambda x, weight: F.gelu(x @ weight).sin() * 2)
    for _ in range(2):
        with recording(device) as lines:
            out = compiled(x, weight)
            gradient = torch.autograd.grad(out, weight, x)
    # Names hold the ops that were fused, and grids an autotuner's choice, so neither is compared.
    launches = {kind: count(lines, kind) for kind in ("kernel", "kernel triton_", "sync", "copy")}
    return metadata([out, gradient]), launches, work(lines, "library")


def test_inductor_fuses_as_it_does_natively(gpu):
    results, launches, library_calls = compiled_step(gpu)
    native = there(gpu, "test_compiling:compiled_step", "cuda:0")
    assert (results, launches, library_calls) == native
    assert launches["kernel"] == launches["kernel triton_"] == 2  # Forward's and backward's.


def language_model_step(device, name):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(name, intermediate_size=128, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    compiled, tokens = torch.compile(model), torch.ones(8, 256, dtype=torch.long).to(device)
    ask = getattr(device, "run", lambda function: function())
    for _ in range(2):
        model.zero_grad()
        before = ask(lambda: torch.cuda.reset_peak_memory_stats() or torch.cuda.memory_allocated())
        with recording(device) as lines:
            compiled(tokens, labels=tokens).loss.backward()
    names = Counter(line.split()[1] for line in lines if line.startswith(("kernel", "library")))
    return dict(names), ask(lambda: torch.cuda.max_memory_allocated()) - before


@pytest.mark.sliced
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_language_model_takes_the_native_kernels_and_memory(gpu, name):
    launches, memory = language_model_step(gpu, name)
    native = there(gpu, "test_compiling:language_model_step", "cuda:0", name)
    assert (launches, memory) == (native[0], pytest.approx(native[1], rel=0.01))


MB = 1 << 20


def extra_memory(gpu, step):
    step(), step()
    before = gpu.run(lambda: torch.cuda.reset_peak_memory_stats() or torch.cuda.memory_allocated())
    step()
    return gpu.run(lambda: torch.cuda.max_memory_allocated()) - before


def test_a_write_to_a_cache_does_not_copy_it(gpu):
    cache, row = torch.zeros(4096, 1024, device=gpu), torch.ones(1, 1024, device=gpu)
    place = torch.tensor([3]).to(gpu)
    decode = torch.compile(lambda: cache.index_copy_(0, place, row)[:16].sum(0))
    assert extra_memory(gpu, decode) < MB


def test_cheap_activations_are_recomputed(gpu):
    weight, x = torch.ones(1024, device=gpu, requires_grad=True), torch.ones(4096, 1024, device=gpu)
    loss = torch.compile(lambda: F.silu(F.silu(x * weight).sin()).sin().sum())
    assert extra_memory(gpu, lambda: loss().backward()) < 2 * x.nbytes


def test_reduce_overhead_replays_without_copying_weights(gpu):
    layer, x = torch.nn.Linear(2048, 2048, device=gpu), torch.ones(1, 2048, device=gpu)
    compiled = torch.compile(layer, mode="reduce-overhead")
    before = gpu.run(lambda: torch.cuda.empty_cache() or torch.cuda.memory_reserved())
    for _ in range(3):
        with torch.no_grad(), recording(gpu) as lines:
            compiled(x)
    assert count(lines, "graph") == 1
    assert gpu.run(lambda: torch.cuda.memory_reserved()) - before < layer.weight.nbytes


def test_reduce_overhead_trains_attention_with_dropout(gpu):
    q = torch.ones(2, 2, 16, 8, device=gpu, requires_grad=True)
    attend = torch.compile(F.scaled_dot_product_attention, mode="reduce-overhead")
    for _ in range(4):
        with recording(gpu) as lines:
            (gradient,) = torch.autograd.grad(attend(q, q, q, dropout_p=0.1).sum(), q)
    assert (gradient.cpu().shape, count(lines, "graph")) == (q.shape, 2)


def test_flex_attention_is_fused_both_ways(gpu):
    q = torch.ones(1, 2, 2048, 16, device=gpu, dtype=torch.half, requires_grad=True)
    bias = torch.ones(2, device=gpu)
    attend = torch.compile(lambda q: flex_attention(q, q, q, lambda s, b, h, *_: s + bias[h]))
    assert extra_memory(gpu, lambda: attend(q).sum().backward()) < 4 * MB


def test_an_optimizer_is_fused(gpu):
    layer = torch.nn.Linear(16, 16, device=gpu)
    layer(layer.weight).sum().backward()
    optimizer = torch.optim.AdamW(layer.parameters())
    step = torch.compile(lambda: optimizer.step())
    for _ in range(3):
        with recording(gpu) as lines:
            step()
    assert count(lines, "kernel") == count(lines, "kernel triton_") <= 2
