"""Torch's own test data for operators, modules and optimizers, compared with the CPU.

By default a slice runs. `--full` runs all of it.
"""

import copy
import itertools
import zlib
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from remotedev import WorkerLost

from .support import assert_same

# Importing these would freeze torch.backends' flags for every other test.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

pytestmark = pytest.mark.filterwarnings("ignore")

CPU = torch.device("cpu")
DTYPES = [
    torch.float32,
    torch.int64,
    torch.bfloat16,
    torch.complex64,
    torch.bool,
    torch.float16,
    torch.float64,
]
FORMS = ["plain", "strided", "in place", "out", "inference", "twice", "conjugate"]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def pytest_generate_tests(metafunc):
    if metafunc.function is test_operator:
        cases = {
            f"{op.full_name}-{str(dtype)[6:]}-{form}": (op, dtype, form)
            for op, dtype, form in itertools.product(op_db, DTYPES, FORMS)
            if applies(op, dtype, form)
        }
        share = 1 if metafunc.config.getoption("--full") else 12
        chosen = [name for name in cases if zlib.crc32(name.encode()) % share == 0]
        metafunc.parametrize("case", [cases[name] for name in chosen], ids=chosen)


def applies(op, dtype, form):
    if dtype not in op.supported_dtypes("cpu") or op.name.startswith("jiterator"):
        return False
    return {
        "plain": True,
        "strided": dtype == torch.float32
        and "as_strided" not in op.name
        and "resize" not in op.name,
        "in place": dtype in DTYPES[:2] and op.inplace_variant is not None,
        "out": dtype in DTYPES[:2] and op.supports_out,
        "inference": dtype == torch.float32,
        "twice": dtype == torch.float64 and op.supports_autograd and op.supports_gradgrad,
        "conjugate": dtype.is_complex and op.test_conjugated_samples and "resize" not in op.name,
    }[form]


@pytest.fixture
def samples(request):
    return lambda inputs: list(
        itertools.islice(inputs, None if request.config.getoption("--full") else 3)
    )


def moved(value, device, form="plain"):
    if isinstance(value, (str, torch.device)) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().to(device, copy=True)
    if form == "strided" and tensor.layout is torch.strided:
        tensor = torch.stack([tensor, tensor], -1)[..., 1]
    if form == "conjugate" and tensor.layout is torch.strided:
        tensor = tensor.conj().clone().conj()
    return tensor.requires_grad_(value.requires_grad)


def gradients_of(outputs, leaves, **options):
    tracked = [out for out in outputs if getattr(out, "requires_grad", False)]
    losses = [(out * out).abs().sum() for out in tracked if out.layout is torch.strided]
    leaves = [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]
    return (
        torch.autograd.grad(losses, leaves, allow_unused=True, **options)
        if losses and leaves
        else ()
    )


def outcome(op, sample, device, form):
    given = sample.input, sample.args, sample.kwargs
    first, args, kwargs = inputs = tree_map(lambda value: moved(value, device, form), given)
    args = sample.args if op.name == "tensor_split" else args  # Its indices stay on the CPU.
    if form == "out":
        shapes = op(first, *args, **kwargs)
        kwargs = kwargs | {"out": tree_map(torch.ones_like, shapes)}
    torch.manual_seed(0)
    with torch.inference_mode(form == "inference"):
        outputs = tree_leaves(
            (op.inplace_variant if form == "in place" else op)(first, *args, **kwargs)
        )
    if "empty" in op.name:
        return [out.shape for out in outputs]
    found = (
        ()
        if form == "inference"
        else gradients_of(outputs, tree_leaves(inputs), create_graph=form == "twice")
    )
    second = gradients_of(found, tree_leaves(inputs)) if form == "twice" else ()
    results = outputs, found, second, first, tree_leaves(kwargs.get("out"))
    return tree_map(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, results)


def compare(program, inputs, dev):
    """What the CPU refuses, the device must refuse too. Returns how many gave values."""
    compared = 0
    for sample in inputs:
        try:
            expected = program(sample, CPU)
        except Exception:
            with pytest.raises(Exception) as refusal:
                program(sample, dev)
                dev.synchronize()
            assert not isinstance(refusal.value, WorkerLost)
        else:
            assert_same(program(sample, dev), expected, **CLOSE)
            compared += 1
    return compared


def test_operator(dev, samples, case, record_property):
    op, dtype, form = case
    with_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    with_grad &= (dtype.is_floating_point or dtype.is_complex) and form not in ("in place", "out")
    torch.manual_seed(0)
    inputs = samples(op.sample_inputs("cpu", dtype, requires_grad=with_grad))
    assert inputs
    compared = compare(lambda sample, device: outcome(op, sample, device, form), inputs, dev)
    record_property("compared", compared)
    record_property("refused", len(inputs) - compared)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_module(dev, samples, info, training):
    def program(sample, device):
        made, called = sample.constructor_input, sample.forward_input
        torch.manual_seed(0)
        args, kwargs = copy.deepcopy((made.args, made.kwargs))
        kwargs = tree_map(lambda x: x.float() if torch.is_tensor(x) else x, kwargs)
        module = info.module_cls(*args, **kwargs).to(device).train(training)
        args, kwargs = tree_map(lambda value: moved(value, device), (called.args, called.kwargs))
        torch.manual_seed(0)
        outputs = tree_leaves(module(*args, **kwargs))
        leaves = [*tree_leaves((args, kwargs)), *module.parameters()]
        return outputs, gradients_of(outputs, leaves), dict(module.state_dict())

    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": training}
    inputs = [each for each in info.module_inputs_func(info, **options) if each.forward_input]
    assert compare(program, samples(inputs), dev)


@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_optimizer(dev, samples, info):
    def program(options, device):
        torch.manual_seed(0)
        weight, x = torch.randn(3, 4).to(device).requires_grad_(), torch.randn(4).to(device)
        optimizer = info.optim_cls([weight], **copy.deepcopy(options))

        def closure():
            optimizer.zero_grad()
            loss = (weight @ x).square().sum()
            loss.backward()
            weight.grad = (
                weight.grad.to_sparse() if info.only_supports_sparse_grads else weight.grad
            )
            return loss

        return [optimizer.step(closure) for _ in range(3)], weight

    kinds = [{}, *({name: True} for name in info.supported_impls if name != "differentiable")]
    inputs = [
        each.kwargs | kind for each in samples(info.optim_inputs_func("cpu")) for kind in kinds
    ]
    assert compare(program, inputs, dev)
