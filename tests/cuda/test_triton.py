"""Triton's kernels on remote tensors. Its interpreter gives values, and a null GPU launches."""

import copy
import sys
import types
from functools import partial
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError
from triton.language import softmax
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

import remotedev
from remotedev import RemoteDevice, RemoteError

from ..conftest import settled
from ..support import assert_same, counting
from .observing import count, recording
from .triton_kernels import double, tuned_double

SCALE = tl.constexpr(3.0)
helpers = types.ModuleType("helpers_that_no_worker_has")


@pytest.fixture
def interpreter(other):
    remotedev.spawn("interpreter", threads=1, env={"TRITON_INTERPRET": "1"})
    yield from settled(RemoteDevice("interpreter/cpu"))


@triton.jit
def scaled(x):
    return x * SCALE


@triton.jit
def negated(x):
    return -x


helpers.function = scaled


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr = 64, THEN: tl.constexpr = None, AS: tl.constexpr = None):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + i, i < n) + tl.load(y + i, i < n)
    if THEN is not None:
        total = THEN(total)
    if AS is not None:
        total = total.to(AS)
    tl.store(out + i, total, i < n)


def added(x, y, **options):
    out = torch.empty_like(x)
    add[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, y, out, len(x), **options)
    return out


@triton.jit
def apply_helper(x):
    i = tl.arange(0, 4)
    tl.store(x + i, helpers.function(tl.load(x + i)))


class Pair(NamedTuple):
    data: object
    factor: object


@triton.jit
def scale_pair(pair, out):
    i = tl.arange(0, 4)
    tl.store(out + i, softmax(tl.load(pair.data + i) * pair.factor))


@triton.jit
def double_tile(tiles):
    tiles.store([0, 16], 2 * tiles.load([0, 16]))


def tuned_sum(**options):
    @triton.autotune(
        [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256}, num_warps=2)],
        key=["n"],
        reset_to_zero=["total"],
        restore_value=["x"],
        **options,
    )
    @triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
    @triton.jit
    def triple_and_sum(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = scaled(tl.load(x + i) if EVEN else tl.load(x + i, i < n, 0.0))
        tl.store(x + i, values, i < n)
        tl.atomic_add(total, tl.sum(values))

    def run(x):
        total = x.new_zeros(())
        triple_and_sum[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
        return total

    return triple_and_sum, run


@pytest.mark.parametrize(
    ("options", "then"),
    [
        ({}, lambda x: x),
        ({"BLOCK": 256, "num_warps": 2}, lambda x: x),
        ({"THEN": scaled, "AS": tl.float16}, lambda x: (3 * x).half().float()),
        ({"THEN": negated}, torch.neg),
    ],
)
def test_values_are_right_and_only_the_first_launch_waits(interpreter, options, then):
    a, b = torch.randn(300), torch.randn(300)
    x, y = a.to(interpreter), b.to(interpreter)
    added(x, y)
    with counting(interpreter) as grown:
        results = [added(x[-n:], y[:n], **options) for n in (1, 17, 300)]
    assert grown["round_trips"] == 0
    assert_same(results, [then(a[-n:] + b[:n]) for n in (1, 17, 300)])


def test_a_name_that_is_rebound_is_never_stale(interpreter, monkeypatch):
    def result():
        apply_helper[(1,)](x := torch.ones(4, device=interpreter))
        return x[0].item()

    assert result() == 3
    monkeypatch.setattr(sys.modules[__name__], "SCALE", tl.constexpr(5.0))
    assert result() == 5
    monkeypatch.setattr(helpers, "function", negated)
    assert result() == -1


def test_closures_with_one_source_stay_apart(interpreter):
    def filling(value):
        constant = tl.constexpr(value)

        @triton.jit
        def fill(out):
            tl.store(out, constant)

        return fill

    out = torch.zeros(2, device=interpreter)
    for place, kernel in enumerate([filling(1.0), filling(2.0)]):
        kernel[(1,)](out[place:])
    assert out.tolist() == [1, 2]


def test_the_interpreter_gets_libdevice(interpreter):
    @triton.jit
    def smooth(x):
        values = tl.load(x + tl.arange(0, 4))
        tl.store(x + tl.arange(0, 4), libdevice.pow(libdevice.expm1(values), 2.0) + tanh(0.5))

    smooth[(1,)](x := torch.arange(4.0, device=interpreter))
    assert_same(x, torch.arange(4.0).expm1() ** 2 + torch.tensor(0.5).tanh())


def test_tensors_inside_other_arguments(interpreter):
    x, out = torch.arange(4.0, device=interpreter), torch.empty(4, device=interpreter)
    for factor in 2.0, 0.5:
        scale_pair[(1,)](Pair(x, factor), out)
        assert_same(out, (x * factor).softmax(0))
    matrix = torch.ones(16, 32, device=interpreter)
    double_tile[(1,)](TensorDescriptor.from_tensor(matrix, [16, 16]))
    assert matrix.sum(0).tolist() == [16] * 16 + [32] * 16


@pytest.mark.parametrize("options", [{}, {"cache_results": True}])
def test_autotuning_runs_its_hooks_and_then_never_waits(interpreter, options):
    (kernel, run), whole = tuned_sum(**options), torch.ones(320, device=interpreter)
    assert run(whole[8:308]).item() == 900
    with counting(interpreter) as grown:
        total = run(whole[8:308])
        assert kernel.best_config in kernel.configs
    assert (grown["round_trips"], total.item()) == (0, 2700)
    assert whole.tolist() == [1] * 8 + [9] * 300 + [1] * 12


def test_tritons_objects_as_arguments_and_in_copies(interpreter):
    x = torch.ones(4, device=interpreter)
    out = torch.empty(4, dtype=torch.int32, device=interpreter)
    add[(1,)](x, x, triton.reinterpret(out, tl.float32), 4, AS=copy.deepcopy(tl.float32))
    assert out.view(torch.float32).tolist() == [2] * 4
    assert (tl.int8.get_int_max_value(), triton.cdiv(9, tl.constexpr(4))) == (127, 3)
    assert (
        triton.testing.Benchmark(
            x_names=[], x_vals=[], line_arg="", line_vals=[], line_names=[], plot_name="a", args={}
        ).plot_name
        == "a"
    )


def test_a_captured_launch_replays(interpreter):
    x, graph = torch.ones(100, device=interpreter), torch.remote.Graph()
    with torch.remote.device(interpreter), torch.remote.graph(graph):
        out = added(x, x)
    x.fill_(4)
    graph.replay()
    assert out.tolist() == [8] * 100


@torch.library.triton_op("remotedev_tests::add", mutates_args=())
def add_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(add)[(triton.cdiv(len(x), 64),)](x, y, out, len(x), 64)
    return out


@pytest.mark.parametrize(
    "function", [partial(added, BLOCK=64), add_op], ids=["kernel", "triton_op"]
)
def test_under_torch_compile(interpreter, function):
    torch.compiler.reset()
    x = torch.arange(100.0, device=interpreter)
    assert_same(function(x, x), 2 * x)
    assert_same(torch.compile(lambda x: function(x + 1, x) * 2)(x), 4 * x + 2)


def test_a_scripts_kernels_go_into_dev_run(interpreter):
    x, (_, run) = torch.ones(64, device=interpreter), tuned_sum(do_bench=lambda *_, **__: [1] * 3)
    assert interpreter.run(lambda x: added(x, x, THEN=scaled), x).tolist() == [6] * 64
    assert interpreter.run(run, x).item() == 192


def test_a_launch_after_a_failure_is_skipped(interpreter):
    x = torch.ones(4, device=interpreter)
    added(x, x)
    out = added(x[torch.tensor([0, 1, 2, 9]).to(interpreter)], x)
    for _ in range(2):
        with pytest.raises(IndexError):
            out.tolist()
    assert added(x, x).tolist() == [2] * 4


def test_what_cannot_work_is_refused(interpreter, other):
    @triton.jit
    def follow(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    x = torch.ones(4, device=interpreter)
    with pytest.raises(RemoteError, match="makes pointers from numbers"):
        follow[(1,)](torch.tensor([x.data_ptr()]).to(interpreter))
    with pytest.raises(ValueError, match="cannot read a Tensor on cpu"):
        added(x, torch.ones(4))
    with pytest.raises(RuntimeError, match="two devices"):
        added(x, x.to(other))
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        added(x.to(other), x.to(other))


@pytest.mark.parametrize("index", [0, 1])
def test_a_gpu_gets_the_launches_that_it_would_natively(gpu, index):
    def program(x):
        matrix = x.new_empty(16, 32)
        added(x, x, BLOCK=256, THEN=scaled, AS=tl.float16)
        scale_pair[(1,)](Pair(x, 2.0), x)
        double_tile[(1,)](TensorDescriptor.from_tensor(matrix, [16, 16]))
        apply_helper[2, 3](x)

    def natively(x):
        with torch.cuda.device(x.device):
            program(x)

    device = RemoteDevice(f"null/cuda:{index}")
    x, launches = torch.empty(1000, device=device), []
    for action in program, lambda x: device.run(natively, x):
        action(x)
        with recording(device) as lines:
            action(x)
        launches.append([line for line in lines if line.startswith("kernel")])
    assert launches[0] == launches[1]
    assert (launches[0][0], len(launches[0])) == ("kernel add 4x1x1", 4)


def test_a_gpu_tunes_once_for_each_key(gpu):
    (kernel, run), x = tuned_sum(), torch.empty(1024, device=gpu)
    run(x)
    with recording(gpu) as lines, counting(gpu) as grown:
        run(x)
    assert (count(lines, "kernel triple_and_sum"), grown["round_trips"]) == (1, 0)
    assert len(kernel.configs_timings) == 2


def test_inductor_takes_in_a_kernel_and_its_autotuner(gpu):
    torch.compiler.reset()
    both = torch.compile(lambda x: tuned_double(double((x + 1).sin())).cos() * 2, fullgraph=True)
    for _ in range(2):
        with recording(gpu) as lines:
            both(torch.empty(100, device=gpu))
    assert [count(lines, f"kernel {name}") for name in ("double", "triton_", "")] == [2, 2, 4]


def test_a_compile_error_is_raised_by_the_launch_and_shows_the_kernels_line(gpu):
    @triton.jit
    def broken(x):
        tl.store(x + tl.arange(0, 3), 1.0)

    with pytest.raises(CompilationError, match=r"(?s)tl.arange\(0, 3\).*power of 2"):
        broken[(1,)](torch.empty(4, device=gpu))


def test_a_config_that_is_too_large_raises_or_is_dropped(gpu):
    @triton.jit
    def square(x, SIZE: tl.constexpr, INNER: tl.constexpr):
        places = tl.arange(0, SIZE)[:, None] * INNER + tl.arange(0, INNER)
        tile = tl.load(x + places)
        tl.store(x, tl.sum(tl.dot(tile, tl.trans(tl.load(x + places + 1)))))

    x = torch.empty(1 << 16, device=gpu)
    with pytest.raises(OutOfResources, match="shared memory"):
        square[(1,)](x, 32, 1024, num_warps=16)
    configs = [triton.Config({"INNER": inner}, num_warps=16) for inner in (1024, 16)]
    (tuned := triton.autotune(configs, key=[])(square))[(1,)](x, 32)
    assert tuned.best_config is configs[1]


def test_warmup_describes_the_compiled_kernel(gpu):
    x = torch.empty(64, device=gpu)
    with recording(gpu) as lines:
        compiled = add.warmup(x, x, x, 64, grid=(1,), num_warps=2)
    assert (count(lines, "kernel"), compiled.metadata.num_warps) == (0, 2)
    assert ".entry add" in compiled.asm["ptx"]
    assert isinstance(compiled.n_regs, int)
