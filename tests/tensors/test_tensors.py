"""Remote tensors behave as local ones do."""

import collections
import copy
import gc
import io
import itertools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import remotedev

from ..support import assert_agrees, assert_same, counting, run_command


def test_views_cost_no_message_and_share_memory(dev):
    base = torch.arange(24.0).to(dev)
    with counting(dev) as grown:
        column = base.view(4, 6).t()[1].unsqueeze(0).expand(1, 4)
    column.neg_()
    assert grown["ops"] == 0
    assert base.view(4, 6)[:, 1].tolist() == [-1, -7, -13, -19]


def test_frees_reach_the_worker_when_the_last_view_dies(dev):
    gc.collect()
    before = torch.remote.memory_allocated(dev)
    row = torch.zeros(10, 1000, device=dev)[3]
    assert torch.remote.memory_allocated(dev) == before + 40_000
    del row
    assert torch.remote.memory_allocated(dev) == before


PROGRAMS = {
    "equal scalars of other types": lambda x: [x.long() + n for n in (1, 1.0, True)],
    "signed zeros": lambda x: [1 / (x.abs() * zero) for zero in (0.0, -0.0)],
    "ranges": lambda x: [torch.arange(0, end, device=x.device) for end in (3, 3.0, 4.5, 5.5)],
    "aliased arguments": lambda x: [x * x, x.add_(x), torch.mul(x, x, out=x)],
    "cpu scalars": lambda x: [x * torch.tensor(2.0, dtype=torch.float64), torch.tensor(3) - x],
    "lazy conjugates": lambda x: [
        (z := torch.fft.fft(x)).conj() @ z.T,
        z.conj().imag,
        z.mH.clone(),
    ],
    "data-dependent shapes": lambda x: [x.nonzero(), x[x > 0], x.round().unique(), x[x.cpu() > 0]],
    "growing": lambda x: [(flat := x.view(-1))[:2], x.resize_(5, 4)[:3], flat.add_(1), x[:3]],
    "resized out": lambda x: torch.max(x, 1, out=(x.new_empty(0), x.new_empty(0).long())),
    "empty view as out": lambda x: [torch.neg(x[0], out=x.view(-1)[8:8]), x],
    "other dtypes of one storage": lambda x: [x.view(torch.int32).bitwise_xor_(1 << 22), x],
    "legacy constructors": lambda x: [x.new([1]) + x, x.new_tensor(2) + x, x.new(), x.new(x) + x],
    "no elements": lambda x: [x[:0] + 1, x[3:].sum(), torch.cat([x[:0], x]), x.new_empty(0, 2).t()],
    "broadcast upload": lambda x: [x.copy_(torch.arange(4)).clone(), x.copy_(torch.tensor(2.5))],
    "storages": lambda x: torch.tensor(x.untyped_storage().clone().tolist()),
    "torch.func": lambda x: [torch.func.jacrev(torch.sin)(x), torch.func.hessian(torch.prod)(x[0])],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_agrees(dev, name):
    assert_agrees(lambda device: PROGRAMS[name](torch.randn(3, 4).to(device)), dev)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint16", "complex128", "bfloat16", "bool"])
def test_large_strided_transfers(dev, dtype):
    source = (torch.rand(3, 1100, 900) * 2).to(getattr(torch, dtype)).permute(2, 0, 1)[::2]
    back = torch.empty_like(source, memory_format=torch.contiguous_format)
    back.copy_(source.to(dev)[:, :, :])
    assert torch.equal(back.view(torch.uint8), source.contiguous().view(torch.uint8))


def test_module_to_keeps_parameters_and_ties(dev):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LazyLinear(3))
    model[1].weight = weight = model[0].weight
    model.to(dev)(torch.ones(1, 2, device=dev))
    assert model[1].weight is weight
    assert weight.device == model[2].weight.device == dev
    assert model.cpu()[0].weight is weight
    assert weight.is_cpu


def test_gradients_cross_devices(dev, other):
    x = torch.ones(3, requires_grad=True)
    ((x.to(dev) * 2).to(other) * 3).cpu().sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


@pytest.mark.parametrize("error", [ValueError("from a hook"), KeyboardInterrupt()])
def test_an_error_in_a_backward_hook_keeps_its_type(dev, error):
    def hook(_):
        raise error

    y = torch.ones(2, device=dev, requires_grad=True) * 2
    y.register_hook(hook)
    with pytest.raises(type(error)) as caught:
        y.sum().backward()
    assert caught.value is error


@pytest.mark.parametrize("shape", [(), (5,), (2000,), (7, 300), (8, 2, 100), (40, 40, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.complex64])
def test_printing_fetches_only_what_it_shows(dev, shape, dtype):
    local = (torch.randn(shape) * 100).to(dtype)
    x = local.to(dev)
    with counting(dev) as grown:
        shown = repr(x)
    assert re.sub(rf",\s+device='{dev.type}:\d+'", "", shown) == repr(local)
    assert grown["round_trips"] == 1
    assert grown["bytes_received"] < 5000


def shared_views(device):
    base = torch.arange(6.0).to(device)
    return {"base": base, "tail": base[2:], "parameter": nn.Parameter(base * 2)}


def through_a_file(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_copies_keep_aliasing(dev, duplicate):
    original = shared_views(dev)
    twin = duplicate(original)
    twin["tail"].zero_()
    assert twin["base"].device == dev
    assert twin["base"].tolist() == [0, 1, 0, 0, 0, 0]
    assert_same(original, shared_views("cpu"))
    assert_same(pickle.loads(pickle.dumps(original)), original)


@pytest.mark.slow
def test_a_checkpoint_opens_without_remotedev(dev, tmp_path):
    import sys

    torch.save(shared_views(dev) | {"device": dev}, tmp_path / "saved.pt")
    check = (
        "import sys, torch; saved = torch.load(sys.argv[1], map_location='cpu');"
        "saved['tail'].zero_(); print(saved['base'].tolist(), 'remotedev' in sys.modules)"
    )
    done = run_command([sys.executable, "-c", check, tmp_path / "saved.pt"])
    assert done.stdout.strip() == "[0.0, 1.0, 0.0, 0.0, 0.0, 0.0] False"


def test_safetensors(dev, tmp_path):
    from safetensors.torch import load_file, save_file

    tensors = {"a": torch.randn(3, 2), "b": torch.arange(4)}
    save_file({name: x.to(dev) for name, x in tensors.items()}, tmp_path / "saved")
    assert_same(load_file(tmp_path / "saved"), tensors)


def test_data_loader_with_forked_workers_and_pinning(dev):
    data, total = torch.arange(12.0), torch.zeros((), device=dev)
    for batch in DataLoader(data, 4, num_workers=2, pin_memory=True, timeout=60):
        total += batch.to(dev, non_blocking=True).sum()
    torch.accelerator.synchronize()
    assert total.item() == 66


def test_default_device(dev):
    with torch.device(dev):
        y = nn.Linear(2, 2)(torch.ones(1, 2))
        y.sum().backward()
        assert y.cpu().is_cpu
    with dev:
        assert torch.ones(1).device == dev
    assert y.device == dev
    assert torch.ones(1).is_cpu


def sparse_program(device):
    dense = torch.randn(4, 4).relu()
    coo, x = dense.to_sparse().to(device), torch.randn(4, 2).to(device).requires_grad_()
    csr = dense.to(device).to_sparse_csr()
    (torch.sparse.mm(coo, x).square().sum() + (csr @ x).sum()).backward()
    coo.values().mul_(2)
    coo += coo.t()
    copies = [copy.deepcopy(coo), through_a_file(coo), through_a_file(csr), csr.to(torch.float64)]
    return x.grad, coo.coalesce().indices(), [each.cpu().to_dense() for each in copies]


def sparse_gradients(device):
    table = nn.Embedding(10, 3, sparse=True).to(device)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    for tokens in ([1, 4, 4], [4, 7]):
        table(torch.tensor(tokens).to(device)).square().sum().backward()
        optimizer.step()
    return table.weight, table.weight.grad.to_dense()


@pytest.mark.parametrize("program", [sparse_program, sparse_gradients])
def test_sparse(dev, program):
    assert_agrees(program, dev)


def test_bad_sparse_indices_do_not_kill_the_worker(dev):
    indices, values = torch.tensor([[10**9], [0]]).to(dev), torch.ones(1, device=dev)
    bad = torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=False)
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        bad.to_dense().cpu()
    assert values.item() == 1


def test_transformer_encoder_fast_path(dev):
    def program(device):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).to(device).eval()
        padding = torch.tensor([[False] * 4, [False, False, True, True]])
        with torch.no_grad():
            return encoder(torch.randn(2, 4, 8).to(device), src_key_padding_mask=padding.to(device))

    assert_agrees(program, dev)


@pytest.mark.parametrize(
    ("feature", "action"),
    [
        ("quantized", lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).cpu()),
        (
            "takes a UntypedStorage",
            lambda x: torch.ops.aten.set.source_Storage(x, x.untyped_storage()),
        ),
        ("mkldnn", lambda x: x.to_mkldnn().cpu()),
    ],
)
def test_what_cannot_work_is_named(dev, feature, action):
    with pytest.raises(NotImplementedError, match=feature):
        action(torch.ones(2, 2, device=dev))


def test_custom_ops(dev):
    def define():
        @torch.library.custom_op("remotedev_tests::pid", mutates_args=(), device_types="cpu")
        def pid(x: torch.Tensor) -> torch.Tensor:
            import os

            return torch.full_like(x, os.getpid())

        torch.remotedev_tests_pid = pid

    @torch.library.custom_op("remotedev_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    define()
    x = torch.ones(2, dtype=torch.int64, device=dev)
    assert twice(x).tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match="no operator remotedev_tests::pid"):
        torch.ops.remotedev_tests.pid(x).cpu()
    dev.run(define)
    assert torch.ops.remotedev_tests.pid(x)[0].item() == dev.run(__import__("os").getpid)


def test_an_ops_warning_reaches_the_client(dev):
    with pytest.warns(UserWarning, match="degrees of freedom"):
        torch.ones(1, device=dev).std().item()


def test_caches_are_bounded_with_ever_changing_shapes(dev):
    from remotedev.session import handles

    x = torch.ones(5000, device=dev)
    before = len(handles.live)
    for length in range(1, 5000):
        x[:length].neg()
    assert F.relu(x).sum().item() == 5000
    assert len(handles.live) - before <= 2 * 1024 + 10


def test_every_aten_schema_can_be_read(dev):
    from remotedev.ops import operators

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    assert len([operators.operator_named(name) for name in names]) > 3000


def test_dropping_tensors_helps_at_the_limit_of_live_ones(dev, monkeypatch):
    from remotedev.session import handles

    kept = [torch.ones(1, device=dev) for _ in range(2000)]
    monkeypatch.setattr(handles, "_HANDLES", range(len(handles.live)))
    with pytest.raises(remotedev.RemoteError, match="tensors are alive"):
        collections.deque(itertools.islice(iter(handles.next_handle, None), 9_000_000), 0)
    kept.clear()
    assert torch.ones(1, device=dev).item() == 1


@pytest.mark.parametrize("strides", [(5, 20), (0, 1), (1, 1)])
def test_empty_strided_keeps_its_strides(dev, strides):
    x = torch.empty_strided((3, 2), strides, device=dev)
    assert x.stride() == dev.run(torch.Tensor.stride, x) == strides
