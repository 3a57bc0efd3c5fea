"""What counts as a difference from native results."""

import pytest
import torch

from .comparing import Refused, compare, recorded
from .registry import Side

CPU, NULL = Side("cpu", "cpu", True, False), Side("cpu", "cpu", True, True)
X = torch.arange(1.0, 7.0).view(2, 3)


def compared(native, ours, side=CPU, tolerance=1e-4):
    runs = ([recorded({"x": run}, side) for run in each] for each in (native, ours))
    return compare(*runs, tolerance)


DIFFERENT = {
    "value": (X, X * 1.001),
    "NaN": (X, X.where(X < 6, torch.nan)),
    "NaN that is gone": (X.where(X < 6, torch.nan), X),
    "sign of infinity": (X * torch.inf, -X * torch.inf),
    "value beside an infinity": (X.where(X < 6, torch.inf), (X + 1).where(X < 6, torch.inf)),
    "value whose square overflows": (X.double() * 1e200, X.double() * 2e200),
    "imaginary part": (X * 1j, X * -1j),
    "large integer": (torch.tensor(2**60), torch.tensor(2**60 + 1)),
    "number": (1.0, 1.01),
    "dtype": (X, X.double()),
    "shape": (X, X.view(3, 2)),
    "strides": (X, X.t().contiguous().t()),
    "count": ([X, X], [X]),
    "missing gradient": (X, None),
    "error": (X, Refused("RuntimeError")),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_in_any_run_is_found(name):
    right, wrong = DIFFERENT[name]
    same = compared([right, right], [right, right])
    assert (same.compared, same.is_identical, same.differences) == (1, True, [])
    assert compared([right, right], [right, wrong]).differences[0].startswith("x, in run 2")


def test_rounding_passes_unless_the_check_is_exact():
    found = compared([X, X], [X * (1 + 1e-6)])
    assert (found.compared, found.is_identical, found.differences) == (1, False, [])
    assert compared([X, X], [X * (1 + 1e-6)], tolerance=0).differences


@pytest.mark.parametrize("native", [[X, X + 1], [Refused("RuntimeError")] * 2])
def test_what_torch_refuses_or_does_not_repeat_neither_fails_nor_counts(native):
    found = compared(native, [X + 2])
    assert (found.compared, found.differences) == (0, [])


def test_on_a_null_gpu_only_metadata_counts():
    assert not compared([X, X], [X + 1], NULL).differences
    assert compared([X, X], [X.half()], NULL).differences
