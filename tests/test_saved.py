"""Files that version 0.1.0 wrote, with torch 2.13, must open for good.

Their second device holds `arange(6.0)`, and a generator that was seeded with 11 and has drawn five
numbers. The model is `x @ [1, 2] + 3`, as a `DataParallel` over both devices.
"""

import sys
from pathlib import Path

from .support import run_command, run_script

SAVED = Path(__file__).with_name("saved")


def test_they_open_on_remote_devices():
    script = """
        for name in "ab":
            remotedev.spawn(name)
        a, b = RemoteDevice("a"), RemoteDevice("b")
        plain = torch.load("plain-0.1.0.pt")
        objects = torch.load("objects-0.1.0.pt", weights_only=False)
        plain["view"] += 10
        assert plain["tensor"].tolist() == [0, 1, 12, 13, 4, 5]
        assert plain["tensor"].device == plain["device"] == b
        expected = torch.rand(8, generator=torch.Generator().manual_seed(11))[5:].tolist()
        torch.remote.set_rng_state(plain["device state"], b)
        restored = torch.Generator(b).set_state(plain["generator state"])
        for generator in objects["generator"], restored:
            assert torch.rand(3, device=b, generator=generator).tolist() == expected
        assert type(objects["model"]) is remotedev.DataParallel
        assert objects["model"](torch.ones(4, 2)).tolist() == [[6]] * 4
    """
    run_script(script, cwd=SAVED)


def test_tensors_open_without_remotedev():
    script = "import torch; print(torch.load('plain-0.1.0.pt', 'cpu')['view'].tolist())"
    assert run_command([sys.executable, "-c", script], cwd=SAVED).stdout == "[2.0, 3.0]\n"
