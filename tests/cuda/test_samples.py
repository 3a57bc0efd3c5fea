"""Torch's operator and module samples: the same dtypes, shapes, strides and kernels as natively."""

import re

from ..samples import can_be_restrided, module_db, op_db, parametrize_with_slice
from . import samples
from .observing import there

# These size their work by what cuSOLVER or cuSPARSE answer, or need a compiler.
NEEDING_VALUES = re.compile(
    r"linalg|sparse|jiterator|triton|^(lu|qr|svd|cholesky|geqrf|ormqr|pca_|pinverse|logdet"
    r"|triangular_solve|matrix_exp|histogram|repeat_interleave|bincount|unique|nonzero|argwhere"
    r"|masked_select|torch\.ops)"
    # Every sample of these reads a value.
    r"|^(item|allclose|corrcoef|cov|masked_scatter)$|space.tensor_overload"
    r"|meshgrid"  # Its samples differ from process to process.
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
        if not NEEDING_VALUES.search(op.full_name) and modes_of(op)
    }
    for index, info in enumerate(module_db):
        ways = [(mode, True) for mode in samples.MODES] + [("float32", False), ("float16", False)]
        cases[info.name] = [("module", index, mode, (training,)) for mode, training in ways]
    parametrize_with_slice(metafunc, cases, 1)


def test_samples(gpu, case):
    differences, compared = [], 0
    for kind, index, mode, more in case:
        native = there(gpu, "samples:outcomes", kind, index, "cuda:0", mode, more)
        ours = samples.outcomes(kind, index, gpu, mode, more, native)
        compared += sum(map(bool, native))
        differences += [
            (mode, *more, describe(*pair))
            for pair in zip(native, ours, strict=True)
            if pair[0] != pair[1]
        ]
    assert not differences
    assert compared


def describe(native, ours):
    if ours is None or ours["results"] != native["results"]:
        return f"{native['results']} natively, but {ours and ours['results']}"
    lines = native["work"].keys() | ours["work"].keys()
    extra = {line: ours["work"].get(line, 0) - native["work"].get(line, 0) for line in lines}
    return " ".join(f"{number:+} {line[:160]}" for line, number in extra.items() if number)
