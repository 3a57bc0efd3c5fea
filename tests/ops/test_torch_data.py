"""Torch's own test data for operators, modules and optimizers, compared with the CPU.

By default one case of every operator runs. `--full` runs them all.
"""

import copy
import itertools
import re
import zlib

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import remotedev
from remotedev import RemoteDevice, WorkerLost

from ..samples import (
    can_be_restrided,
    foreach_db,
    module_db,
    moved,
    op_db,
    optim_db,
    parametrize_with_slice,
    reordered,
    samples_of,
    tracked,
)
from ..support import assert_same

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
FORMS = ["plain", "strided", "channels last", "in place", "out", "inference", "twice", "conjugate"]
# The CPU refuses every sample of these cases.
NOTHING_TO_COMPARE = re.compile(
    r"view_as_complex-.*-(strided|channels)|(equal|histogramdd|_batch_norm_with_update)-.*-out"
    r"|float_power-float32-in place|(chalf|nn.functional.ctc_loss)-.*-twice"
    r"|_foreach_(zero|addcdiv)-.*-plain"
)
NOT_IN_COMMON = re.compile(
    r"linalg.(matrix_sqrth|polar)|.*inter-area|cholesky-"
    r"|_foreach_(clone|mm)-"  # Some versions lack these.
    r"|matrix_exp"  # Its samples' gradients reach 1e7, and versions round them differently.
)
NEEDS_CUBLAS = re.compile(r".*linear_cross_entropy.chunked.*float16")  # For `out_dtype=`.
DTYPES_BY_DEVICE = "native_layer_norm-bfloat16-plain", "native_batch_norm-bfloat16-plain"
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def pytest_generate_tests(metafunc):
    if metafunc.function is test_operator:
        cases = {
            f"{op.full_name}-{str(dtype)[6:]}-{form}": (op, dtype, form)
            for op, dtype, form in itertools.product([*op_db, *foreach_db], DTYPES, FORMS)
            if applies(op, dtype, form)
        }
        cases = {name: case for name, case in cases.items() if not NOTHING_TO_COMPARE.match(name)}
        for option, left_out in ("--worker-python", NOT_IN_COMMON), ("--as-cuda", NEEDS_CUBLAS):
            if metafunc.config.getoption(option):
                cases = {name: case for name, case in cases.items() if not left_out.match(name)}
        parametrize_with_slice(
            metafunc, cases, None, always={*DTYPES_BY_DEVICE, *one_of_each(cases)}
        )


def one_of_each(cases):
    """The dtype and form vary from operator to operator, and stay the same from run to run."""
    by_operator = itertools.groupby(cases, lambda name: cases[name][0])
    return [min(names, key=lambda name: zlib.crc32(name.encode())) for _, names in by_operator]


def applies(op, dtype, form):
    if dtype not in op.supported_dtypes("cpu") or op.name.startswith("jiterator"):
        return False
    if op.name.endswith("attention_for_cpu") and form == "channels last":
        return False  # Local torch gives garbage.
    if op in foreach_db:
        return dtype == torch.float32 and (
            form == "plain" or (form == "in place" and op.inplace_variant)
        )
    return {
        "plain": True,
        "strided": dtype == torch.float32 and can_be_restrided(op),
        "channels last": dtype == torch.float32 and can_be_restrided(op),
        "in place": dtype in DTYPES[: 1 if op.promotes_int_to_float else 2] and op.inplace_variant,
        "out": dtype in DTYPES[:2] and op.supports_out,
        "inference": dtype == torch.float32,
        "twice": dtype == torch.float64 and op.supports_autograd and op.supports_gradgrad,
        "conjugate": dtype.is_complex and op.test_conjugated_samples and "resize" not in op.name,
    }[form]


@pytest.fixture
def limit(request):
    """How many samples of a case to compare."""
    return request.config.getoption("--samples") or (
        None if request.config.getoption("--full") else 3
    )


def gradients_of(outputs, leaves, form="plain"):
    roots = [out for out in tracked(outputs) if out.layout is torch.strided]
    if not (roots and tracked(leaves)):
        return ()
    if form == "strided":  # The gradients that arrive are then not contiguous either.
        seeds = [reordered(torch.randn(out.shape, dtype=out.dtype)).to(out.device) for out in roots]
    else:
        roots, seeds = [(out * out).abs().sum() for out in roots], None
    return torch.autograd.grad(
        roots, tracked(leaves), seeds, allow_unused=True, create_graph=form == "twice"
    )


def dense(values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.layout is torch.strided]


def versions(tensors):
    return [0 if x.is_inference() else x._version for x in tensors]


def strides(tensors):
    return [
        [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors if x.numel()
    ]


def outcome(op, sample, device, form, with_strides):
    first, args, kwargs = inputs = moved((sample.input, sample.args, sample.kwargs), device, form)
    args = sample.args if op.name == "tensor_split" else args  # Its indices stay on the CPU.
    if form == "out":
        kwargs = kwargs | {"out": tree_map(torch.ones_like, op(first, *args, **kwargs))}
    given = dense((first, args, kwargs))
    before = versions(given)
    torch.manual_seed(0)
    with torch.inference_mode(form == "inference"):
        outputs = tree_leaves(
            (op.inplace_variant if form == "in place" else op)(first, *args, **kwargs)
        )
    facts = {
        "written": [now != then for now, then in zip(versions(given), before, strict=True)],
        "shapes": [x.shape for x in (*dense(outputs), *given)],
        "strides": strides([*dense(outputs), *given]) if with_strides else None,
    }
    if "empty" in op.name:
        return facts, ()
    torch.manual_seed(0)
    found = () if form == "inference" else gradients_of(outputs, tree_leaves(inputs), form)
    second = gradients_of(found, tree_leaves(inputs)) if form == "twice" else ()
    results = outputs, found, second, first, tree_leaves(kwargs.get("out"))
    return facts, tree_map(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, results)


def compare(program, inputs, dev, limit, may_accept_more=False):
    """What the CPU refuses, the device must refuse too. Returns how many gave values."""
    compared = 0
    for sample in inputs:
        try:
            facts, values = program(sample, CPU)
        except Exception:
            if may_accept_more:
                continue
            with pytest.raises(Exception) as refusal:
                program(sample, dev)
                dev.synchronize()
            assert not isinstance(refusal.value, WorkerLost)
            continue
        # The first call of a kind may wait, and the next follows its lesson. By the fifth, the
        # compiled cores serve it at both ends, or on a worker with none an unrolled function.
        for _ in range(2 if compared else 5):
            our_facts, our_values = program(sample, dev)
            assert_same(our_values, values, **CLOSE)
            assert our_facts == facts
        if (compared := compared + 1) == limit:
            break
    return compared


def test_operator(request, dev, limit, case):
    op, dtype, form = case
    with_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    with_grad &= (dtype.is_floating_point or dtype.is_complex) and form not in ("in place", "out")
    with_strides, devices = not request.config.getoption("--worker-python"), [dev]
    if request.config.getoption("--full") or zlib.crc32(op.full_name.encode()) % 8 == 0:
        remotedev.spawn("coreless", threads=1, env={"REMOTEDEV_NATIVE": 0})
        devices += [RemoteDevice("coreless")] * with_strides
    for each in devices:
        assert compare(
            lambda sample, device: outcome(op, sample, device, form, with_strides),
            samples_of(op, dtype, with_grad),
            each,
            limit,
            op.name == "native_group_norm",  # It takes the layouts of every version.
        )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_module(dev, limit, info, training):
    def program(sample, device):
        made, called = sample.constructor_input, sample.forward_input
        torch.manual_seed(0)
        args, kwargs = copy.deepcopy((made.args, made.kwargs))
        kwargs = tree_map(lambda x: x.float() if torch.is_tensor(x) else x, kwargs)
        module = info.module_cls(*args, **kwargs).to(device).train(training)
        args, kwargs = moved((called.args, called.kwargs), device)
        torch.manual_seed(0)
        outputs = tree_leaves(module(*args, **kwargs))
        leaves = [*tree_leaves((args, kwargs)), *module.parameters()]
        return None, (outputs, gradients_of(outputs, leaves), dict(module.state_dict()))

    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": training}
    inputs = [each for each in info.module_inputs_func(info, **options) if each.forward_input]
    assert compare(program, inputs, dev, limit)


@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_optimizer(dev, limit, info):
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

        return None, ([optimizer.step(closure) for _ in range(3)], weight)

    kinds = [{}, *({name: True} for name in info.supported_impls if name != "differentiable")]
    if limit and info.optim_cls is torch.optim.LBFGS:  # Its 20 iterations take half a minute.
        kinds = [kind | {"max_iter": 4} for kind in kinds]
    inputs = [
        each.kwargs | kind for each in info.optim_inputs_func("cpu")[:limit] for kind in kinds
    ]
    assert compare(program, inputs, dev, None)
