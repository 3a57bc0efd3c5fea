"""Turns a side's results into plain records, and compares them with the native ones."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# A result that should be zero is all rounding noise, which no share of its own norm would cover.
_SMALLEST_NORM = 1e-3
# Native runs must agree this much better than the tolerance, for their values to be a reference.
_MARGIN = 4


@dataclass
class Refused:
    """Stands for a result whose computation raised. Where torch refuses, nothing is compared."""

    error: str


@dataclass
class Record:
    metadata: str
    values: Any  # None where they mean nothing.


def metadata_of(tensor, side):
    text = f"{tensor.dtype} {list(tensor.shape)}"
    if tensor.layout is not torch.strided:
        text += f" {tensor.layout}"
    elif tensor.numel():  # The stride of a dimension of one element means nothing.
        strides = [s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
        text += f" with strides {strides}"
    return text + " on the host" * (tensor.is_cpu and side.hardware != "cpu")


def _record(value, side):
    if isinstance(value, torch.Tensor):
        metadata, values = metadata_of(value, side), value.detach().cpu()
        values = values if values.layout is torch.strided else values.to_dense()
        if values.dtype is torch.complex32:
            values = values.to(torch.complex64)
        values = values.resolve_conj().resolve_neg().clone()
    elif isinstance(value, (float, complex)):
        metadata, values = type(value).__name__, torch.tensor(value, dtype=torch.complex128)
    elif isinstance(value, int):
        metadata, values = type(value).__name__, torch.tensor(value)
    else:
        metadata, values = repr(value), None
    return Record(metadata, None if side.is_null else values)


def recorded(results, side):
    return {
        name: each if isinstance(each, Refused) else [_record(x, side) for x in tree_leaves(each)]
        for name, each in results.items()
    }


def distance(wanted, got):
    """As a share of the norm of `wanted`. Integers, infinities and NaNs must be the same."""
    if wanted is None or torch.equal(wanted, got):
        return 0
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return math.inf
    wanted, got = (torch.view_as_real(x.to(torch.complex128)) for x in (wanted, got))
    finite = wanted.isfinite()
    same = (wanted == got) | (wanted.isnan() & got.isnan())
    if not torch.where(finite, got.isfinite(), same).all():
        return math.inf
    wanted, got = wanted[finite], got[finite]
    scale = float(wanted.abs().max().clamp(min=1)) if len(wanted) else 1  # Squares may overflow.
    error, norm = ((wanted - got) / scale).norm(), (wanted / scale).norm()
    return float(error / (norm + _SMALLEST_NORM / scale))


def _mismatch(wanted, got):
    """What differs, apart from values."""
    if isinstance(got, Refused):
        return f"only remotedev raised {got.error}"
    if got is None or len(got) != len(wanted):
        return f"{len(wanted)} results natively, but {len(got or [])}"
    for index, (native, ours) in enumerate(zip(wanted, got, strict=True)):
        if native.metadata != ours.metadata:
            return f"result {index} is {native.metadata} natively, but {ours.metadata}"
    return None


def _distances(wanted, got):
    return [distance(a.values, b.values) for a, b in zip(wanted, got, strict=True)]


@dataclass
class Comparison:
    compared: int = 0
    is_identical: bool = True
    differences: list = field(default_factory=list)


def compare(native_runs, our_runs, tolerance):
    found = Comparison()
    for name, wanted in native_runs[0].items():
        repeats = [run.get(name) for run in native_runs[1:]]
        if isinstance(wanted, Refused) or any(_mismatch(wanted, each) for each in repeats):
            continue
        noise = max((d for each in repeats for d in _distances(wanted, each)), default=0)
        is_reference = noise <= tolerance / _MARGIN
        found.compared += is_reference
        for number, run in enumerate(our_runs, 1):
            problem = _mismatch(wanted, run.get(name))
            if not problem and is_reference:
                distances = _distances(wanted, run[name])
                found.is_identical &= not any(distances)
                if (worst := max(distances, default=0)) > tolerance:
                    problem = (
                        f"result {distances.index(worst)} is off by {worst:.2g} of its norm, "
                        f"and {tolerance:g} is allowed"
                    )
            if problem:
                found.differences.append(f"{name}, in run {number}: {problem}")
                break
    return found
