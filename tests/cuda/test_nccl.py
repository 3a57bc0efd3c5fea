"""Collectives between two workers' GPUs go through NCCL, as they do between native ranks."""

import json
import os
import sys
from contextlib import ExitStack

from ..support import ROOT, running
from .null.build import built


def test_collectives_make_nccls_own_calls(tmp_path):
    built()  # Once, and not by each rank.
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with ExitStack() as stack:
        commands = ([sys.executable, "-m", "tests.cuda.ranks", n, tmp_path] for n in "01")
        ranks = [stack.enter_context(running(command, **options)) for command in commands]
        outputs = [rank.communicate(timeout=240) for rank in ranks]
    assert not any(rank.returncode for rank in ranks), "\n".join(errors for _, errors in outputs)
    for (output, _), swapped in zip(outputs, ([0, 1, 10, 11], [2, 3, 12, 13]), strict=True):
        native, ours = json.loads(output)
        assert ours == native
        assert len(ours["calls"]) == 5
        assert ours["values"] == [[10, 11, 12, 13], [0, 1, 2, 3, 10, 11, 12, 13], swapped]
