"""Files that each release wrote, with torch 2.13, must open for good.

Their second device holds `arange(6.0)`, and a generator that was seeded with 11 and has drawn five
numbers. The model is `x @ [1, 2] + 3`, as a `DataParallel` over both devices.
"""

import os
import sys
from pathlib import Path

import pytest

from .support import run_command, run_script

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize(
    ("versions", "as_cuda"), [(["0.1.0", "0.2.0"], False), (["0.2.0-cuda"], True)]
)
def test_they_open_on_remote_devices(versions, as_cuda):
    script = f"""
        for name in "ab":
            remotedev.spawn(name)
        if {as_cuda}:
            remotedev.as_cuda("a/cpu,b/cpu")
        a, b = RemoteDevice("a/cpu"), RemoteDevice("b/cpu")
        for version in {versions}:
            plain = torch.load(f"plain-{{version}}.pt")
            objects = torch.load(f"objects-{{version}}.pt", weights_only=False)
            plain["view"] += 10
            assert plain["tensor"].tolist() == [0, 1, 12, 13, 4, 5]
            assert plain["tensor"].device == plain["device"] == b
            expected = torch.rand(8, generator=torch.Generator().manual_seed(11))[5:].tolist()
            torch.remote.set_rng_state(plain["device state"], b)
            restored = torch.Generator(b).set_state(plain["generator state"])
            for generator in objects["generator"], restored:
                assert torch.rand(3, device=b, generator=generator).tolist() == expected
            assert torch.equal(torch.remote.get_rng_state(b), plain["device state"])
            assert type(objects["model"]) is remotedev.DataParallel
            assert objects["model"](torch.ones(4, 2)).tolist() == [[6]] * 4
    """
    run_script(script, cwd=SAVED, env=os.environ | {"REMOTEDEV_NATIVE": "1"} if as_cuda else None)


def test_tensors_open_without_remotedev():
    script = """if True:
        import glob, sys, torch
        print([torch.load(name, "cpu")["view"].tolist() for name in glob.glob("plain-*")])
        assert "remotedev" not in sys.modules
    """
    assert run_command([sys.executable, "-c", script], cwd=SAVED).stdout == f"{[[2.0, 3.0]] * 3}\n"
