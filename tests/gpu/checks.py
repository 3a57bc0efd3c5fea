"""The checks, most important first. `registry.check` says what one is.

Each runs natively and in both device modes, so it must do the same on all three. Make its inputs on
the CPU, and keep its results small enough to pickle.
"""

import os
import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from . import operators
from .models import MODELS, Trainer, mlp, transformer
from .registry import check

STEPS = 6  # Remotedev takes its fastest path from the fifth call of a kind.
# Atomic adds sum in any order, so a GPU does not repeat its last bit, and training spreads that.
FLOAT32_TRAINING, HALF = 2e-3, 5e-2


def generator_state(side):
    """CUDA keeps its seed and offset on the host. As text, they are compared on a null GPU too."""
    state = side.module.get_rng_state().tolist() if side.hardware == "cuda" else None
    return {"generator's state": str(state)}


@check(tolerance=0)
def copies(side):
    large = torch.randint(256, (24 << 20,), dtype=torch.uint8)
    sources = {
        "large": large,
        "transposed": torch.randn(700, 1000).t(),
        "channels last": torch.randn(2, 8, 8, 3).permute(0, 3, 1, 2),
        "with gaps": torch.randn(40, 40)[::3, 1::2],
        "bfloat16": torch.randn(100).bfloat16(),
        "bool": torch.randn(100) > 0,
        "empty": torch.randn(0, 3),
    }
    found = {name: x.to(side.device, copy=True) for name, x in sources.items()}
    found["cast"] = large[:1000].to(side.device, torch.float32)
    # The worker stages uploads in pinned memory, which it must not reuse while a copy is queued.
    busy, parts = torch.ones(2048 if side.hardware == "cuda" else 8, 2048, device=side.device), []
    for part in large.chunk(24):
        busy @ busy.T
        parts.append(part.to(side.device, non_blocking=True)[::4099].clone())
    return found | {"behind other work": parts}


@check(runs=STEPS)
def common_operators(side):
    x, weight = (torch.randn(64, 64).to(side.device).requires_grad_() for _ in range(2))
    index = torch.randperm(64).to(side.device)
    found = {
        "pointwise": (x * 2 + weight).tanh() / 3,
        "matmul": x @ weight.T,
        "reduction": x.logsumexp(0) + x.var(1),
        "softmax": x.softmax(1),
        "indexing": x[index, 1:9],
        "sort": x.sort(1).values,
        "joining": torch.cat([x, weight.T]).cumsum(0),
    }
    if not side.is_null:  # Its shape depends on values.
        found["mask"] = x[x > 0]
    loss = sum(each.square().mean() for each in found.values())
    return found | {"gradients": torch.autograd.grad(loss, [x, weight]), "item": loss.item()}


@check(cases=MODELS, tolerance=FLOAT32_TRAINING)
def training(side, model):
    trainer = Trainer(side, *MODELS[model]())
    return trainer.results([trainer.step() for _ in range(STEPS)]) | generator_state(side)


def amp_cases(side):
    if side.hardware == "cpu":  # Many CPUs have no recurrent kernels in half precision.
        return ["convnet bfloat16", "transformer bfloat16", "mlp float16"]
    dtypes = ["float16", "bfloat16"][: 1 + torch.cuda.is_bf16_supported(including_emulation=False)]
    return [f"{model} {dtype}" for dtype in dtypes for model in MODELS]


@check(cases=amp_cases, tolerance=HALF)
def amp_training(side, case):
    model, dtype = case.split()
    trainer = Trainer(side, *MODELS[model](), getattr(torch, dtype), fused=model != "convnet")
    losses = [trainer.step() for _ in range(STEPS)]
    if dtype == "float16":  # The scaler must skip this step, and halve its scale.
        trainer.backward(trainer.inputs, trainer.labels)
        next(trainer.model.parameters()).grad.fill_(torch.inf)
        trainer.update()
    return trainer.results([*losses, trainer.step()]) | generator_state(side)


@check(tolerance=0)
def seeds(side):
    def draws(**options):
        options["device"] = side.device
        return [torch.randn(1000, **options), torch.randint(99, (7, 9), **options)]

    ones = torch.ones(64, 64, device=side.device)
    torch.manual_seed(7)
    found = {"manual_seed": draws(), "randperm": torch.randperm(500, device=side.device)}
    found["dropout"] = F.dropout(ones, 0.3), F.dropout(ones.to(side.half), 0.3)
    found["in place"] = ones.clone().uniform_(), ones.clone().exponential_()
    found["multinomial"] = torch.multinomial(ones, 3)
    rng = torch if side.type == "cpu" else side.module
    state, found["after get_rng_state"] = rng.get_rng_state(), draws()
    rng.set_rng_state(state)
    found["after set_rng_state"] = draws()
    generator = torch.Generator(side.device).manual_seed(3)
    found["own generator"] = draws(generator=generator), draws(), draws(generator=generator)
    x = ones.clone().requires_grad_()
    y = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)
    found["checkpoint"] = y, torch.autograd.grad(y, x, ones), draws()
    return found | generator_state(side)


@check(cases=["in forward", "before the optimizer"], tolerance=FLOAT32_TRAINING)
def out_of_memory(side, moment):
    """It asks for 768 GiB at once, so it never takes the memory that another side needs."""
    trainer, rows, raised = Trainer(side, *mlp()), 1 << 29, None
    trainer.model.eval()  # Ops that remotedev has queued behind the failure would draw masks.
    losses = [trainer.step() for _ in range(3)]
    try:
        if moment == "in forward":
            trainer.backward(trainer.inputs[:1].expand(rows, -1), trainer.labels[:1].expand(rows))
        else:
            trainer.backward(trainer.inputs, trainer.labels)
            torch.ones(rows, 384, device=side.device)
        trainer.update()
        side.module.synchronize()
    except RuntimeError as error:
        raised = type(error).__name__
    assert raised == ("RuntimeError" if side.type == "cpu" else "OutOfMemoryError"), raised
    return trainer.results(losses + [trainer.step() for _ in range(3)])


def graphed(side, step):
    """Warm `step` up, and give a function that replays it. A native CPU just runs it again."""
    if side.type == "cpu":
        for _ in range(3):
            step()
        return step
    module, stream = side.module, side.module.Stream()
    stream.wait_stream(module.current_stream())
    with module.stream(stream):  # CUDA's rule, so that nothing ties the step to the default stream.
        for _ in range(3):
            step()
    module.current_stream().wait_stream(stream)
    graph = module.CUDAGraph() if side.type == "cuda" else module.Graph()
    with module.graph(graph):
        result = step()

    def replay():
        graph.replay()
        return result

    return replay


def capturable(side, model):
    # Torch's CPU has no capturable Adam, but its fused one does the same sums.
    return Trainer(side, *model, fused=True, capturable=side.type != "cpu")


@check(cases=["mlp", "convnet", "transformer"], tolerance=FLOAT32_TRAINING)
def graphs(side, model):
    trainer = capturable(side, MODELS[model]())
    replay, losses = graphed(side, trainer.step), []
    for _ in range(3):
        trainer.labels.copy_(trainer.labels.roll(1))  # A replay must read its inputs anew.
        losses.append(replay().clone())
    return trainer.results(losses) | generator_state(side)


@check(tolerance=1e-5)
def tf32(side):
    """On a GPU that has TF32, the two precisions are about 3e-4 apart."""
    x, found = torch.randn(512, 512).to(side.device), {}
    for precision in "high", "highest":
        torch.set_float32_matmul_precision(precision)
        found[precision] = x @ x
    return found


def compilers(side):
    return ["remote", "inductor", *["reduce-overhead"] * (side.hardware == "cuda")]


@check(cases=compilers, tolerance=FLOAT32_TRAINING, seconds=150)
def compiling(side, compiler):
    options = {
        "remote": {"backend": "aot_eager" if side.is_native else "remote"},
        "inductor": {},
        "reduce-overhead": {"mode": "reduce-overhead"},
    }[compiler]
    trainer = Trainer(side, *transformer())
    trainer.forward = torch.compile(trainer.model, fullgraph=True, **options)
    return trainer.results([trainer.step() for _ in range(STEPS)])


def triton_cases(side):
    return ["launches", "compiled"] if side.hardware == "cuda" else []


@check(cases=triton_cases, needs=["triton"], seconds=120)
def triton_kernels(side, case):
    from ..cuda import triton_kernels as kernels

    def program(x):
        return kernels.tuned_double(kernels.double(x + 1).sin()) * 2

    x = torch.randn(1000).to(side.device)
    return {
        "values": (torch.compile(program, fullgraph=True) if case == "compiled" else program)(x)
    }


def shrunk_storage(side):
    x = torch.arange(1 << 20).float().to(side.device)
    view, kept, storage = x[5:9], x.cpu().clone(), x.untyped_storage()
    held = side.module.memory_allocated if side.hardware == "cuda" else storage.nbytes
    before = held()
    storage.resize_(0)
    assert before - held() >= kept.nbytes
    storage.resize_(kept.nbytes)
    x.copy_(kept)
    return {"view": view}


def collectives(side):
    """Each follows other work, and has more behind it, so a missing wait of a stream shows."""
    x, found = torch.randn(1024, 1024).to(side.device), {}
    total, gathered, part = x @ x, torch.empty_like(x), torch.empty_like(x)
    works = [
        dist.all_reduce(total, async_op=True),
        dist.all_gather_into_tensor(gathered, x @ x.T, async_op=True),
        dist.reduce_scatter_tensor(part, x.T @ x, async_op=True),
    ]
    found["beside them"] = x @ x
    for work in works:
        work.wait()
    return found | {"results": [total + 1, gathered + 1, part + 1]}


def parallel_training(side, wrap):
    trainer = Trainer(side, *mlp())
    trainer.forward = wrap(trainer.model)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
    return {"losses": [trainer.step() for _ in range(STEPS)]}


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(
        model, mesh=dist.init_device_mesh(next(model.parameters()).device.type, (1,))
    )


ONE_RANK = {
    "storage": shrunk_storage,
    "collectives": collectives,
    "ddp": partial(parallel_training, wrap=torch.nn.parallel.DistributedDataParallel),
    "fsdp2": partial(parallel_training, wrap=fully_sharded),
}


@check(cases=ONE_RANK, tolerance=FLOAT32_TRAINING)
def distributed(side, case):
    """A group of one rank, which on a GPU is NCCL's."""
    backend = {"cpu": "gloo", "cuda": "nccl", "remote": "remote"}[side.type]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        return ONE_RANK[case](side)
    finally:
        dist.destroy_process_group()


@check(cases=partial(operators.names, dtype=torch.float32), needs=["numpy"])
def samples(side, operator):
    return operators.results(side, operator, torch.float32)


@check(cases=partial(operators.names, dtype=torch.float32), needs=["numpy"], tolerance=HALF)
def samples_under_autocast(side, operator):
    return operators.results(side, operator, torch.float32, autocast=True, count=1)


@check(cases=partial(operators.names, dtype=torch.float32, form="strided"), needs=["numpy"])
def strided_samples(side, operator):
    return operators.results(side, operator, torch.float32, "strided", count=1)


@check(cases=[*MODELS, "mlp as a graph"], is_timing=True)
def step_times(side, case):
    """The models train under autocast on a GPU. The MLP does not, and shows the host's cost."""
    is_gpu = side.hardware == "cuda"
    model = MODELS[case.split()[0]](is_large=is_gpu and not side.is_null)
    if case == "mlp as a graph":
        step = graphed(side, capturable(side, model).step)
    else:
        dtype = torch.float16 if is_gpu and case != "mlp" else torch.float32
        step = Trainer(side, *model, dtype, fused=True).step
    rounds = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        side.module.synchronize()
        rounds.append((time.perf_counter() - start) / STEPS)
    return statistics.median(rounds[1:])  # The first one warms up.
