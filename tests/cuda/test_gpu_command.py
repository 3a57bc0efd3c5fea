"""`python -m tests.gpu` on a null GPU, which takes the paths that only CUDA has."""

import os

from ..gpu import command
from .null.build import environment


def test_every_check_agrees_and_the_report_claims_no_value(tmp_path):
    checks = *command.QUICK, "triton_kernels:launches"
    status, report, rows = command.run(tmp_path, *checks, env=os.environ | environment())
    assert status == 0, report
    assert rows["graphs"] == ["3 passed"] * 2
    assert rows["out_of_memory"] == ["2 passed"] * 2
    assert "Null A100" in report
    assert "no value was compared" in report
