"""Torch's operator and module samples: the same dtypes, shapes, strides and kernels as natively."""

import re

from ..samples import can_be_restrided, module_db, op_db, parametrize_with_slice
from . import samples
from .observing import difference, there

LEFT_OUT = re.compile(
    samples.NEED_A_REAL_GPU.pattern
    + r"|^sgn$"  # Its gradient is a tensor of zeros that CUDA need not fill, and we do.
    + r"|meshgrid"  # Its samples differ from process to process.
)


def modes_of(op):
    return [
        mode
        for mode, (dtype, _, form) in samples.MODES.items()
        if op.supports_dtype(dtype, "cuda") and op.supports_dtype(dtype, "cpu")
        if form == "plain" or can_be_restrided(op)
    ]


def pytest_generate_tests(metafunc):
    cases = {
        op.full_name: [("operator", index, mode, ()) for mode in modes_of(op)]
        for index, op in enumerate(op_db)
        if not LEFT_OUT.search(op.full_name) and modes_of(op)
    }
    for index, info in enumerate(module_db):
        ways = [(mode, True) for mode in samples.MODES] + [("float32", False), ("float16", False)]
        if not LEFT_OUT.search(info.name):
            cases[info.name] = [("module", index, mode, (training,)) for mode, training in ways]
    parametrize_with_slice(metafunc, cases, 4)


def test_samples(gpu, case):
    differences, compared = [], 0
    for kind, index, mode, more in case:
        native = there(gpu, "samples:outcomes", kind, index, "cuda:0", mode, more)
        ours = samples.outcomes(kind, index, gpu, mode, more, native)
        compared += sum(map(bool, native))
        for wanted, got in zip(native, ours, strict=True):
            for pair in zip(wanted, got or [None] * 2, strict=True) if wanted else ():
                if kind == "operator" and op_db[index].name == "_batch_norm_with_update":
                    pair = tuple(map(without_workspace, pair))
                if pair[0] and pair[0] != pair[1]:
                    differences.append((mode, *more, describe(*pair)))
    assert not differences
    assert compared


def without_workspace(asked):
    """Only cuDNN knows the size of that result, and only the backward op reads it."""
    return asked and asked | {"results": asked["results"][:3]}


def describe(native, ours):
    if ours is None or ours["results"] != native["results"]:
        return f"{native['results']} natively, but {ours and ours['results']}"
    return difference(native["work"], ours["work"])
